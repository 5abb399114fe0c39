"""A pytest plug-in that fails a run in which a test was skipped for a reason that nobody expects."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--allow-only-skip",
        action="append",
        metavar="WORDS",
        help="Fail if any test is skipped for a reason that lacks these words. Repeat it for more reasons.",
    )


def unexpected_skips(config):
    """Return each test or module that was skipped unexpectedly, with the reason."""
    allowed = config.getoption("allow_only_skip")
    if allowed is None or hasattr(config, "workerinput"):  # under xdist, the controller has all reports
        return {}
    reports = config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    reasons = {report.nodeid: report.longrepr[2] for report in reports}
    return {test: reason for test, reason in reasons.items() if not any(words in reason for words in allowed)}


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.OK and unexpected_skips(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for test, reason in unexpected_skips(config).items():
        terminalreporter.write_line(f"UNEXPECTED SKIP {test}: {reason}", red=True)

"""The command line in this process, where a test has no need of another."""

from typer.testing import CliRunner

from fedids.cli.main import app


def command(*arguments, status=0):
    """Its output. An error that `main` would print is raised."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output

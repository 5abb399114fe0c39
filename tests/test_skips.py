"""CI's check of skipped tests, in real runs of pytest."""

import os
import subprocess
import sys

import pytest

from tests.paths import ROOT

SAMPLES = {
    "test_passes.py": "def test_it(): pass",
    "test_server.py": "import pytest\ndef test_it(): pytest.skip('needs a large server')",
    "test_data.py": "import pytest\npytest.skip('needs the data', allow_module_level=True)",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "unexpected"),
    [
        ([], []),
        (["--allow-only-skip=server", "--allow-only-skip=data"], []),
        (["--allow-only-skip=server"], ["test_data.py"]),
        (["--allow-only-skip=data", "--numprocesses=1"], ["test_server.py::test_it"]),
    ],
)
def test_a_skip_that_is_not_allowed_is_listed_and_fails_the_run(tmp_path, options, unexpected):
    for name, text in SAMPLES.items():
        (tmp_path / name).write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.skips", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    listed = [line.split()[2][:-1] for line in done.stdout.splitlines() if line.startswith("UNEXPECTED SKIP")]
    assert (listed, done.returncode) == (unexpected, 1 if unexpected else 0)

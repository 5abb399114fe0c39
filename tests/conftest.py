import subprocess
import sys

import pytest
from hypothesis import settings

from tests.paths import SHARED

pytest_plugins = ["tests.skips"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Reading real data and starting the command line are slow, so those tests need no mark of their own."""
    for item in items:
        if {"shared", "fedids"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and sample logs that lies beside the checkout."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def fedids():
    """Runs the command line as a real process, and checks its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "fedids", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run

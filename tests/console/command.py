"""`fedids console` as a real process."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(*command, **options):
    """Runs a `fedids console` command, and gives the address that it prints."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def console_on(folder, *options):
    return serving(sys.executable, "-m", "fedids", "console", folder, *options)

"""A real read-only file system, which binds even root."""

import os
import subprocess

import pytest

_MOUNT = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'


def on_read_only(folder, *command):
    """Return a command line that runs `command` in its own mount namespace, with `folder` read-only."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make a mount namespace")
    return [*unshare, "sh", "-c", _MOUNT, *map(str, (folder, *command))]

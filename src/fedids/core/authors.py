"""The names under which a history records who made a change."""

import getpass
import os

PROGRAM = "fedids"
"""This is the author of a change that no person decided."""


def local_user() -> str:
    """Return the name of the user who runs this command, also through sudo."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"

"""The names that a history gives to whoever made a change."""

import getpass
import os

PROGRAM = "fedids"
"""The author of what no person decided."""


def local_user() -> str:
    """Whoever runs this command."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"

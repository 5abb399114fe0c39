"""The cores that this process may use, and locks against other processes."""

import fcntl
import os
from typing import IO, Any


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def try_lock(file: IO[Any] | int, *, shared: bool = False) -> bool:
    """Take the lock if it is free, and tell whether it was. It lasts until the file is closed."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

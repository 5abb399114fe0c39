"""The lock that allows one detector for each state folder, and shows whether it is running."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock

_LOCK_FILE = "detect.lock"


@contextmanager
def detector_lock(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    deadline = time.monotonic() + 1  # `is_running` takes the lock for a moment
    with (folder / _LOCK_FILE).open("w") as lock:
        while not try_lock(lock):
            if time.monotonic() > deadline:
                raise FedidsError(f"another detector is using {folder}. Stop it, or give another --state.")
            time.sleep(0.02)
        yield


def is_running(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / _LOCK_FILE).open() as lock:
        return not try_lock(lock, shared=True)
    return False

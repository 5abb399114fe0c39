"""The file that tells a party that its folder came from a backup."""

import secrets
import time
from pathlib import Path

from fedids.core.records import Digest
from fedids.core.versioned import Versioned, read_versioned

MARK_FILE = "restored.json"


class Mark(Versioned):
    """A backup holds a blank one, so that each folder made from it draws its own nonce."""

    nonce: Digest | None = None
    at: float = 0.0  # when the party first started again, in Unix time
    reached: int | None = None  # once keepers have confirmed it: the most blocks that it can have known
    endorsed: str = ""  # the head of the last block that enough other keepers stored before this one signed


def read_mark(folder: Path) -> Mark | None:
    path = folder / MARK_FILE
    return read_versioned(path, Mark, "Restore the backup again.") if path.exists() else None


class Restoration:
    """`mark` is None for a party that was never restored."""

    def __init__(self, folder: Path) -> None:
        self._path, self.mark = folder / MARK_FILE, read_mark(folder)
        if self.mark and not self.mark.nonce:
            self.record(nonce=secrets.token_hex(32), at=time.time())

    @property
    def pending(self) -> bool:
        return self.mark is not None and self.mark.reached is None

    @property
    def nonce(self) -> str:
        return (self.mark and self.mark.nonce) or ""

    def record(self, **changes: object) -> None:
        mark = (self.mark or Mark()).model_copy(update=changes)
        mark.write(self._path)
        self.mark = mark

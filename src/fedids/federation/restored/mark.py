"""The file that tells a party that its folder came from a backup."""

import secrets
import time
from pathlib import Path

from fedids.core.records import Digest
from fedids.core.versioned import Versioned, read_if_present

MARK_FILE = "restored.json"


class Mark(Versioned):
    """Marks a folder as restored.

    A backup holds a blank one, so each folder made from it draws its own nonce.
    """

    nonce: Digest | None = None
    at: float = 0.0
    """The party first started again at this Unix time."""
    reached: int | None = None
    """Once keepers have confirmed the ledger, this is the most blocks that the party can have known."""
    endorsed: str = ""
    """This is the head of the last block that enough other keepers stored before this one signed it."""


def read_mark(folder: Path) -> Mark | None:
    return read_if_present(folder / MARK_FILE, Mark, "Restore the backup again.")


class Restoration:
    """A party's way back from a backup. `mark` is None if the party was never restored."""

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

"""A party's copy of the ledger, in SQLite.

A block that has no checkpoint yet has been signed by this party, but not agreed by a quorum.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from fedids.core.databases import connect_to_read, write_lock
from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.core.storage import check_format_version
from fedids.ledger.charter import VERSION, Charter
from fedids.ledger.entries import Block, Founding, Head

LEDGER_FILE = "ledger.sqlite"

_SCHEMA = f"""
BEGIN;
CREATE TABLE blocks (number INTEGER PRIMARY KEY, head TEXT, outcome TEXT, entry TEXT, data BLOB);
CREATE TABLE checkpoints (number INTEGER PRIMARY KEY, note TEXT);
CREATE TABLE measures (number INTEGER PRIMARY KEY, content TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def _bytes(column: str) -> str:
    return f"CAST(coalesce({column}, '') AS BLOB)"


_BLOCK = ", ".join(map(_bytes, ("head", "entry", "data", "outcome")))
_PRUNED = "pruned"
"""This text takes the place of a pruned block's data. Real data is a blob, so the two cannot be confused."""
_APPLICATION_ID = 68  # the offset of that field in SQLite's header
_READERS_MILLISECONDS = 1000


def open_to_read(ledger: Path) -> "closing[BlockStore]":
    return closing(BlockStore(ledger, writable=False))


def charter_in(ledger: Path) -> Charter | None:
    """Return the charter that a ledger's first block claims, if there is one. Nothing is checked."""
    if not ledger.exists():
        return None
    with open_to_read(ledger) as store:
        return store.charter()


def last_agreed(ledger: Path) -> tuple[Head | None, str]:
    """Return the head and the checkpoint of the last agreed block, if there is one. Nothing is checked."""
    if not ledger.exists():
        return None, ""
    with open_to_read(ledger) as store:
        number = store.agreed() - 1
        block = store.block(number)
        return Head.from_bytes(block.head) if block else None, store.note(number) or ""


class BlockStore:
    def __init__(self, path: Path, *, writable: bool, durable: bool = True) -> None:
        self.path, self._folder, self._writable = path, path.resolve().parent, writable
        self._header: int | None = None  # a descriptor of the main file, once `_flush` has needed one
        self._behind = False
        if not writable and not path.is_file():
            raise FedidsError(f"there is no ledger at {path}. Name a run folder, or a {LEDGER_FILE} file.")
        try:
            if writable:
                self._db = sqlite3.connect(path.resolve(), isolation_level=None, check_same_thread=False)
            else:
                self._db, _ = connect_to_read(path)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            check_format_version(path, version, VERSION)
            self._outdated = 0 < version < VERSION
            if writable:
                self._db.executescript("PRAGMA page_size = 16384; PRAGMA journal_mode = WAL;")
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
                # Every commit goes on into the main file, unless a reader is in the way. See `_flush`.
                self._db.execute("PRAGMA wal_autocheckpoint = 1")
                self._db.executescript("" if version else _SCHEMA)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def close(self) -> None:
        if self._writable:
            # One self-contained file is easier to hand to an auditor. An open reader prevents it.
            with suppress(sqlite3.Error, OSError), self._writing():
                self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")
        self._db.close()
        if self._header is not None:  # only now, since closing any descriptor drops SQLite's locks
            os.close(self._header)
            self._header = None

    def known_size(self) -> int:
        """Return a number of blocks that the ledger is known to have had. A copy with fewer lacks some."""
        return self._number("PRAGMA application_id")

    def agreed(self) -> int:
        """Return the number of blocks up to the last one that has a checkpoint."""
        return self._number("SELECT coalesce(max(number) + 1, 0) FROM checkpoints")

    def stored(self) -> int:
        return self._number("SELECT coalesce(max(number) + 1, 0) FROM blocks")

    def has_strays(self) -> bool:
        """Tell whether a table has a row that is numbered below zero, or two rows with one number."""
        extra = "SELECT count(*) > max(number) + 1 FROM"
        return any(next(self._rows(f"SELECT ({extra} blocks), ({extra} checkpoints)")))

    def block(self, number: int) -> Block | None:
        rows = list(self._rows(f"SELECT {_BLOCK}, data IS ? FROM blocks WHERE number = ?", _PRUNED, number))
        if not rows:
            return None
        head, entry, data, outcome, pruned = rows[0]
        return Block(head, entry, b"" if pruned else data, outcome, bool(pruned))

    def charter(self) -> Charter | None:
        block = self.block(0)
        return Founding.from_bytes(block.entry).charter if block else None

    def agreed_block(self, number: int) -> Block:
        block = self.block(number)
        if block is None:
            raise Refused(f"block {number} is missing")
        return block

    def note(self, number: int) -> str | None:
        rows = list(self._rows(f"SELECT {_bytes('note')} FROM checkpoints WHERE number = ?", number))
        return rows[0][0].decode(errors="replace") if rows else None

    def heads(self) -> list[bytes]:
        query = f"SELECT {_bytes('head')} FROM blocks JOIN checkpoints USING (number) ORDER BY number"
        return [head for (head,) in self._rows(query)]

    def outcomes(self) -> Iterator[tuple[Any, ...]]:
        """Yield each agreed block's head and outcome, with any measures that the coordinator took of its
        round.
        """
        return self._rows(
            "SELECT head, outcome, content FROM blocks JOIN checkpoints USING (number) "
            "LEFT JOIN measures USING (number) ORDER BY number"
        )

    def add_block(self, number: int, block: Block) -> None:
        """Store a block. This fails if its number is taken, even by another process."""
        with self._writing():
            self._insert(number, block)

    def add_note(self, number: int, note: str) -> None:
        with self._writing():
            self._run("INSERT INTO checkpoints VALUES (?, ?)", number, note)
            self._flush(number + 1)

    def add_agreed(self, number: int, block: Block, note: str) -> None:
        """Store an agreed block, replacing any block with that number that only this party signed."""
        with self._writing():
            with self._db:
                self._run("BEGIN")
                self._run("DELETE FROM blocks WHERE number = ?", number)
                self._insert(number, block)
                self._run("INSERT INTO checkpoints VALUES (?, ?)", number, note)
            self._flush(number + 1)

    def set_measures(self, number: int, content: bytes) -> None:
        with self._writing():
            self._run("REPLACE INTO measures VALUES (?, ?)", number, content.decode())

    def prune(self, numbers: Iterable[int]) -> None:
        """Drop these blocks' data, and give the room back to the disk. A running party waits meanwhile."""
        with self._writing():
            self._run("PRAGMA secure_delete = OFF")  # or all that is dropped is first written to the log
            self._run("BEGIN")
            for number in numbers:
                self._mark_version()
                self._run("UPDATE blocks SET data = ? WHERE number = ?", _PRUNED, number)
            self._run("COMMIT")
            if self._number("PRAGMA freelist_count") or self._db.total_changes:
                self._run("VACUUM")
            self._run("PRAGMA wal_checkpoint(TRUNCATE)")

    def _flush(self, size: int) -> None:
        """Make sure that a copy of the main file alone is either whole or recognisably short.

        SQLite keeps commits in its log while an older reader is open. This waits for a brief reader. If the
        reader stays, it writes the ledger's size into a header field that SQLite leaves to applications.
        """
        usual = self._number("PRAGMA busy_timeout")
        self._run(f"PRAGMA busy_timeout = {0 if self._behind else _READERS_MILLISECONDS}")
        with suppress(FedidsError):  # the block is stored, so a full disk must not fail its caller
            self._behind = True
            [(_, logged, moved)] = self._rows("PRAGMA wal_checkpoint(FULL)")
            self._behind = moved < logged
        self._run(f"PRAGMA busy_timeout = {usual}")
        if self._behind:
            with suppress(OSError):
                self._header = self._header or os.open(self.path, os.O_WRONLY)
                os.pwrite(self._header, size.to_bytes(4), _APPLICATION_ID)

    def _insert(self, number: int, block: Block) -> None:
        self._mark_version()
        texts = (block.head.decode(), block.outcome.decode(), block.entry.decode())
        self._run(
            "INSERT INTO blocks VALUES (?, ?, ?, ?, ?)",
            number,
            *texts,
            _PRUNED if block.pruned else block.data,
        )

    def _mark_version(self) -> None:
        if self._outdated:  # from here on, an earlier release must leave the file alone
            self._run(f"PRAGMA user_version = {VERSION}")

    def _writing(self) -> AbstractContextManager[None]:
        """Take the write lock. It is on the folder, so that a ledger remains a single file."""
        return write_lock(self._folder)

    def _run(self, statement: str, *values: object) -> None:
        list(self._rows(statement, *values))

    def _number(self, query: str) -> int:
        return int(next(self._rows(query))[0])

    def _rows(self, statement: str, *values: object) -> Iterator[tuple[Any, ...]]:
        try:
            yield from self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: sqlite3.Error) -> FedidsError:
        advice = {
            sqlite3.SQLITE_FULL: "Free some disk space and start again; nothing is lost.",
            sqlite3.SQLITE_CONSTRAINT: "Another process is using this folder; stop one of them.",
        }.get(error.sqlite_errorcode & 0xFF, "Check that it is a fedids ledger, on a disk that has room.")
        return FedidsError(f"the ledger {self.path} cannot be used: {error}. {advice}")

"""What the SQLite files have in common."""

import fcntl
import math
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock

# A writer waits this many seconds for its turn, and tries this often meanwhile.
_TIMEOUT, _RETRY = 60.0, 0.005
_ONLY_READS = re.compile(r"\s*(SELECT|EXPLAIN|PRAGMA (?!journal_mode|wal_checkpoint|user_version =))")


@contextmanager
def write_lock(path: Path, timeout: float = math.inf) -> Iterator[None]:
    """Admit one writer at a time, which keeps clear of a race in SQLite before 3.51.3.

    There a checkpoint can lose what another connection writes to the log at the same moment. SQLite's own
    lock ends before a commit's checkpoint begins. `path` is a folder or a file beside the database, and never
    the database, since closing a descriptor of that would drop SQLite's own locks.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if timeout == math.inf:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        deadline = time.monotonic() + timeout
        while not try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise TimeoutError("database is locked")
            time.sleep(_RETRY)
        yield
    finally:
        os.close(descriptor)


class Database:
    """A connection that holds its file's `write_lock` for each write. Reading never takes the lock.

    Threads that share the connection share its transaction too. Without a path it is kept in memory.
    `advice` tells the user what to do about an error.
    """

    def __init__(self, path: Path | None, advice: Callable[[Exception], str]) -> None:
        self._name, self._advice = path or ":memory:", advice
        self._lock_file = path and path.with_suffix(".lock")
        self._one_at_a_time, self._held = threading.Lock(), ExitStack()
        try:
            self._db = sqlite3.connect(self._name, _TIMEOUT, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise FedidsError(f"{path}: {error}") from error

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._execute(self._db.execute, statement, values)

    def run_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._execute(self._db.executemany, statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction inside another is a part of it."""
        if self._db.in_transaction:
            yield
            return
        self.run("BEGIN IMMEDIATE")
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._db.in_transaction:
                self.run("ROLLBACK")

    def close(self) -> None:
        """Close the connection, which is a checkpoint if it is the last one.

        A reader need not wait for that: while a writer has the lock, this connection is not the last.
        """
        with self._one_at_a_time, self._held:
            if self._lock_file:
                with suppress(OSError):
                    self._held.enter_context(write_lock(self._lock_file, timeout=0))
            self._db.close()

    def _execute(self, execute: Callable[..., sqlite3.Cursor], statement: str, values: object) -> list[Any]:
        try:
            with self._one_at_a_time:
                try:
                    if self._lock_file and not self._db.in_transaction and not _ONLY_READS.match(statement):
                        _create_lock_file(self._lock_file)
                        self._held.enter_context(write_lock(self._lock_file, _TIMEOUT))
                    return execute(statement, values).fetchall()
                finally:
                    if not self._db.in_transaction:
                        self._held.close()
        except (sqlite3.DatabaseError, OSError) as error:
            raise FedidsError(f"{self._name}: {error}. {self._advice(error)}") from error


def _create_lock_file(path: Path) -> None:
    """Every user who can enter the folder can read the file, so that root cannot lock out the detector."""
    with suppress(FileExistsError), path.open("xb") as file:
        os.fchmod(file.fileno(), 0o644)


def read_only(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=60))

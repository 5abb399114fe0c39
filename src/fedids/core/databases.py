"""Opening and locking the SQLite files in which fedids keeps its state."""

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
from fedids.core.watching import file_version

Version = tuple[int, ...]

# A writer waits this many seconds for its turn, and tries this often meanwhile.
_TIMEOUT, _RETRY = 60.0, 0.005
_ONLY_READS = re.compile(r"\s*(SELECT|EXPLAIN|PRAGMA (?!journal_mode|wal_checkpoint|user_version =))")

# For each read-only database of an earlier format: its version, its migrated copy, and that copy's lock.
_copies: dict[Path, tuple[Version, sqlite3.Connection, threading.Lock]] = {}
_COPYING = threading.Lock()


@contextmanager
def write_lock(path: Path, timeout: float = math.inf) -> Iterator[None]:
    """Let one writer in at a time, which avoids a race in SQLite before 3.51.3.

    In those versions a checkpoint can lose what another connection writes to the log at the same moment, and
    SQLite's own lock ends before a commit's checkpoint begins. `path` is a folder or a file beside the
    database. It is never the database itself, since closing a descriptor of that would drop SQLite's own
    locks.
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


def version_of(path: Path) -> Version:
    """Return a value that changes with any write to a database or to its write-ahead log."""
    if (version := file_version(path)) is None:
        return ()
    with suppress(FileNotFoundError):
        if (log := Path(f"{path}-wal").stat()).st_size:  # a reader makes an empty log
            return (*version, log.st_ino, log.st_size, log.st_mtime_ns)
    return version


def is_read_only(path: Path) -> bool:
    """Tell whether this process is unable to change the database, which takes writing to its folder too."""
    return any(
        one.exists() and not os.access(one, os.W_OK, effective_ids=True) for one in (path, path.parent)
    )


def connect_to_read(path: Path) -> tuple[sqlite3.Connection, Version | None]:
    """Open a database for reading, even where SQLite cannot make the files that it locks with.

    Those files exist while any writer has the database open. Without them the connection takes no lock, and
    is good only while the database still has the version that is returned beside it.
    """
    address, version = f"{path.resolve().as_uri()}?mode=ro", version_of(path)
    db = _connect(address)
    try:
        db.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        db.close()
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            raise
    else:
        return db, None
    if not Path(f"{path.resolve()}-wal").exists():
        return _connect(f"{address}&immutable=1"), version
    # An immutable database would ignore the log's commits. In exclusive mode its index is kept in memory.
    db = _connect(f"{address}&vfs=unix-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db, version


@contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Give a connection for one piece of reading, which fails if a writer may have spoiled it."""
    db, version = connect_to_read(path)
    with closing(db):
        yield db
    if version not in (None, version_of(path)):
        raise sqlite3.OperationalError("it changed while it was being read, so try again")


class Database:
    """A connection that holds its file's `write_lock` for each write. Reading never takes the lock.

    Threads that share the connection share its transaction too. Without a path it is kept in memory.
    `advice` tells the user what to do about an error. A file that is `read_only` can still be read, and one
    that is missing from a read-only folder reads as a new database.
    """

    def __init__(self, path: Path | None, advice: Callable[[Exception], str]) -> None:
        self._path, self._advice = path or Path(":memory:"), advice
        self.read_only = path is not None and is_read_only(path)
        self._lock_file = path.with_suffix(".lock") if path and not self.read_only else None
        self._one_at_a_time, self._held = threading.Lock(), ExitStack()
        self._unlocked_at: Version | None = None
        self._is_copy, self._refuses_writes = False, self.read_only
        with self._explained():
            if not self.read_only:
                self._db = _connect(self._path.absolute().as_uri() if path else ":memory:")
            elif self._path.exists():
                self._db, self._unlocked_at = connect_to_read(self._path)
            else:
                self._db = _connect(":memory:")

    def migrate(self, steps: Callable[[], None]) -> None:
        """Run the `steps` that bring the database to today's format.

        A read-only file stays as it is. The steps then run on a temporary copy, which this process reads in
        its place until the file changes.
        """
        if not self.read_only:
            steps()
            return
        with _COPYING, self._explained(), closing(self._db) as original:
            version, copy = version_of(self._path), _copies.get(self._path)
            self._unlocked_at = None
            if copy is None or copy[0] != version:
                self._db, self._refuses_writes = _connect(""), False
                original.backup(self._db)
                steps()
                self._db.execute("PRAGMA query_only = ON")
                copy = _copies[self._path] = (version, self._db, self._one_at_a_time)
            _, self._db, self._one_at_a_time = copy
            self._is_copy = self._refuses_writes = True

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._execute(sqlite3.Connection.execute, statement, values)

    def run_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._execute(sqlite3.Connection.executemany, statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all of the block's statements, or none. A nested transaction joins the outer one."""
        if self._db.in_transaction:
            yield
            return
        if self._refuses_writes:
            raise self._refusal()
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
            if not self._is_copy:
                self._db.close()

    def _execute(self, execute: Callable[..., sqlite3.Cursor], statement: str, values: object) -> list[Any]:
        with self._explained(), self._one_at_a_time:
            if self._unlocked_at and self._unlocked_at != version_of(self._path):
                self._db.close()
                self._db, self._unlocked_at = connect_to_read(self._path)
            try:
                if self._lock_file and not self._db.in_transaction and not _ONLY_READS.match(statement):
                    _create_lock_file(self._lock_file)
                    self._held.enter_context(write_lock(self._lock_file, _TIMEOUT))
                return execute(self._db, statement, values).fetchall()
            finally:
                if not self._db.in_transaction:
                    self._held.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            if self.read_only and getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY:
                raise self._refusal() from error
            raise FedidsError(f"{self._path}: {error}. {self._advice(error)}") from error

    def _refusal(self) -> FedidsError:
        return FedidsError(
            f"{self._path.parent} is read-only, so nothing was changed. "
            "Make the change as its owner, where its file system can be written."
        )


def _connect(address: str) -> sqlite3.Connection:
    return sqlite3.connect(address, _TIMEOUT, isolation_level=None, check_same_thread=False, uri=True)


def _create_lock_file(path: Path) -> None:
    """Create the lock file readable by all, so that a command run by root cannot lock out the detector."""
    with suppress(FileExistsError), path.open("xb") as file:
        os.fchmod(file.fileno(), 0o644)

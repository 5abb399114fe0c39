"""What the SQLite files have in common."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def transaction(db: sqlite3.Connection, run: Callable[[str], object]) -> Iterator[None]:
    """`run` executes a statement on `db`, and puts its errors in the user's words."""
    run("BEGIN IMMEDIATE")
    try:
        yield
        run("COMMIT")
    finally:
        db.rollback()


def read_only(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True, timeout=60))

"""Rebuilding a damaged state from what can still be read in it."""

import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import safetensors.numpy

from fedids.core.errors import FedidsError
from fedids.core.storage import check_format_version
from fedids.detection.incidents.incident import Incident
from fedids.detection.state.tables.storage import unpacked
from fedids.detection.store.database import FORMAT_VERSION, Store
from fedids.detection.store.lock import detector_lock
from fedids.detection.store.schema import FILE_NAME
from fedids.detection.traffic.pages import check_page

TRAFFIC = ("context", "journal", "summaries", "conversations")
# SQLite checks a file's structure, and not what its cells hold.
_READERS: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "incidents": lambda row: (Incident.from_json(row["body"]), json.loads(row["span"] or "0")),
    "outbox": lambda row: Incident.from_json(row["body"]),
    "notes": lambda row: json.loads(row["value"]),
    "flows": lambda row: json.loads(row["row"]),
    "layouts": lambda row: pl.read_ipc(row["empty"]),
    "journal": lambda row: pl.read_ipc(row["content"]),
    "summaries": lambda row: unpacked(row["content"]),
    "conversations": lambda row: check_page(row["texts"], row["content"]),
    "segments": lambda row: json.loads(row["flow"]),
    "context": lambda row: (
        pl.read_ipc(row["content"]) if row["number"] > 0 else safetensors.numpy.load(row["content"])
    ),
}


@dataclass(frozen=True)
class Recovery:
    """The rows kept of each table, the tables that lost some, and the folder with the file as it was."""

    kept: Mapping[str, int]
    incomplete: list[str]
    backup: Path


def recover(folder: Path) -> Recovery | None:
    """Rebuild a state folder's database. If nothing is damaged, change nothing and return None."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise FedidsError(f"{folder} holds no detector state")
    with detector_lock(folder), tempfile.TemporaryDirectory(prefix=".recovering-", dir=folder) as work:
        copy, draft = Path(work, "copy"), Path(work, "draft")
        copy.mkdir(mode=0o700)
        for file in folder.glob(f"{FILE_NAME}*"):
            shutil.copy2(file, copy)
        _require_unused(path)
        with closing(sqlite3.connect(path)) as old, Store(draft, create=True) as new:
            sound = _is_sound(old, path)
            kept, incomplete = _salvage(old, new)
        if sound and not incomplete:
            return None
        backup = copy.replace(tempfile.mkdtemp(prefix="damaged-", dir=folder))
        for leftover in folder.glob(f"{FILE_NAME}-*"):
            leftover.unlink()
        if os.geteuid() == 0:
            os.chown(draft / FILE_NAME, path.stat().st_uid, path.stat().st_gid)
        (draft / FILE_NAME).replace(path)
        return Recovery(kept, incomplete, backup)


def _require_unused(path: Path) -> None:
    """Refuse a file that another program has open, since that would go on using the old one."""
    with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as db:
        try:
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise FedidsError(
                    f"{path} is open in another program. Stop the console and enforcers."
                ) from None


def _is_sound(old: sqlite3.Connection, path: Path) -> bool:
    with suppress(sqlite3.DatabaseError):
        if old.execute("PRAGMA integrity_check").fetchall() == [("ok",)]:
            version = old.execute("PRAGMA user_version").fetchone()[0]
            check_format_version(path, version, FORMAT_VERSION)
            with suppress(FedidsError), Store(path.parent):  # which brings an older version up to date
                return True
    return False


def _salvage(old: sqlite3.Connection, new: Store) -> tuple[dict[str, int], list[str]]:
    old.row_factory = sqlite3.Row
    with suppress(sqlite3.DatabaseError):
        old.execute("PRAGMA writable_schema = ON")  # or SQLite reads nothing of a file that is cut short
    tables = new.run(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY rowid"
    )
    kept, incomplete = {}, []
    with new.transaction():
        for (table,) in tables:
            outcomes = [row is not None and _keep(new, table, row) for row in _rows(old, table)]
            kept[table] = sum(outcomes)
            if not all(outcomes):
                incomplete.append(table)
        if {*TRAFFIC} & {*incomplete}:  # each entry builds on those before it
            for table in TRAFFIC:
                new.run(f"DELETE FROM {table}")
                kept[table] = 0
        # Version 1 had no columns for searching by address and ranking hosts, which saving fills.
        for (id,) in new.run("SELECT id FROM incidents WHERE role ISNULL ORDER BY change"):
            if incident := new.incident(id):
                new.save(incident)
        new.add_cases()
    return kept, incomplete


def _rows(old: sqlite3.Connection, table: str) -> Iterator[dict[str, Any] | None]:
    """Yield a table's rows, and None for each damaged place. Ever longer steps lead past the damage."""
    query = f"SELECT rowid AS at_row, * FROM {table} WHERE rowid > ? ORDER BY rowid"
    after, step, seen = -1, 1, set[int]()
    while step < 2**32:
        try:
            # Checkpoints have no row numbers, so they are read up to the first damage.
            for row in (
                old.execute("SELECT * FROM marks") if table == "marks" else old.execute(query, [after])
            ):
                cells = dict(row)
                # A damaged page can lead back to rows that were read, and so round in circles.
                if (number := cells.pop("at_row", None)) in seen:
                    continue
                if number is not None:
                    seen.add(number)
                    after, step = number, 1
                yield cells
            return
        except sqlite3.DatabaseError:
            yield None
            if table == "marks":
                return
            after, step = after + step, step + 1 + step // 8


def _keep(new: Store, table: str, row: Mapping[str, Any]) -> bool:
    try:
        _READERS.get(table, len)(row)
        new.run(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", *row.values())
    except (Exception, pl.exceptions.PanicException) as error:  # damaged bytes can fail a reader in any way
        if getattr(error.__cause__, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise
        return False
    return True

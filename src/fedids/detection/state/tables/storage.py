"""Saving and loading the hash tables.

A table is stored whole now and then, and otherwise by its changed rows.
"""

from __future__ import annotations

import ast
import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import zstandard

from fedids.core.arrays import gather, join
from fedids.detection.store.schema import damaged_traffic_in

if TYPE_CHECKING:  # `fedids traffic` reads parts too, and must start without Numba and Polars
    from fedids.detection.state.tables.memory import GrowingTable, Memory
    from fedids.detection.store.database import Store

_PART_BYTES = 4 << 20
# A table is written whole once its changes hold this many times its rows, or are this many parts.
_MOST_COPIES, _MOST_PARTS = 3, 2000
# A part is a NumPy file, whose header begins after this many bytes.
_HEADER_BEGINS = 10
# `ast` can fail in Python 3.11.7 if two threads use it at once.
_LOADING = threading.Lock()


@contextmanager
def saving(memory: Memory, store: Store, threads: Executor) -> Iterator[None]:
    """Write the tables in the caller's transaction.

    Another thread writes while the block runs, so the block must not change them.
    """
    # At most one fragmented table is rewritten, so that no commit takes long.
    fragmented = next(filter(_is_fragmented, memory.values()), None)
    parts: list[tuple[str, int, Callable[[], bytes]]] = []
    for name, table in memory.items():
        if table.shrunk or table is fragmented:
            store.run("DELETE FROM summaries WHERE name = ?", name)
            table.changed[:] = True
            table.shrunk, table.saved_rows, table.saved_parts = False, 0, 0
        places, step = np.flatnonzero(table.changed), _PART_BYTES // table.rows.itemsize
        for at in range(0, len(places), step):
            parts.append((name, table.saved_parts, partial(_packed, table.rows, places[at : at + step])))
            table.saved_parts += 1
        table.saved_rows += len(places)
        table.changed[places] = False

    def write() -> None:
        for name, number, content in parts:
            store.run("INSERT INTO summaries VALUES (?, ?, ?)", name, number, content())

    writing = threads.submit(write)
    try:
        yield
    finally:
        writing.result()


def load(memory: Memory, store: Store) -> None:
    for name, table in memory.items():
        if parts := list(stored_parts(store, name, table.rows.dtype)):
            table.saved_rows, table.saved_parts = sum(map(len, parts)), len(parts)
            table.replace(join([table.table.rows[:1], *parts]), np.arange(1 + table.saved_rows))
            table.rows_at_last_expiry = 0  # short runs would otherwise never remove what has expired


def stored_parts(store: Store, name: str, record: np.dtype) -> Iterator[np.ndarray]:
    """Yield a table's stored parts, oldest first. Fields are matched by name, so a release can add one."""
    for (content,) in store.run("SELECT content FROM summaries WHERE name = ? ORDER BY number", name):
        stored = rows = _checked(content, store)
        if stored.dtype != record:
            rows = np.zeros(len(stored), record)
            for field in set(stored.dtype.names or ()) & set(record.names or ()):
                rows[field] = stored[field]
        yield rows.view(record)


def stored_rows(store: Store, name: str, record: np.dtype) -> np.ndarray:
    """Return a table's rows as of the detector's last commit, in the order of their keys."""
    rows = join([np.zeros(0, record), *stored_parts(store, name, record)])[::-1]
    return gather(rows, np.unique(rows["key"], return_index=True)[1])


def check(store: Store) -> None:
    """Refuse a state with a damaged part. SQLite checks its own structure, and not what a cell holds."""
    for (number,) in store.run("SELECT rowid FROM summaries"):
        for (content,) in store.run("SELECT content FROM summaries WHERE rowid = ?", number):
            _checked(content, store)


def _checked(content: bytes, store: Store) -> np.ndarray:
    try:
        return unpacked(content)
    except (zstandard.ZstdError, ValueError):
        raise damaged_traffic_in(store.folder) from None


def unpacked(content: bytes) -> np.ndarray:
    """Decompress a stored part into rows, which are read-only."""
    stored = zstandard.decompress(content)
    end = stored.index(b"\n", _HEADER_BEGINS) + 1
    return np.frombuffer(stored, _record_in(stored[_HEADER_BEGINS:end].partition(b"'shape'")[0]), offset=end)


@lru_cache(maxsize=256)
def _record_in(header: bytes) -> np.dtype:
    """Parse the row type in a NumPy header. The shape is cut off first, so that the result can be cached."""
    with _LOADING:
        return np.lib.format.descr_to_dtype(ast.literal_eval(header.decode() + "}")["descr"])


def _packed(rows: np.ndarray, places: np.ndarray) -> bytes:
    chosen, stream = gather(rows, places), io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(chosen))
    stream.write(chosen.view(np.uint8).data)
    return zstandard.ZstdCompressor(-1, write_checksum=True).compress(stream.getbuffer())


def _is_fragmented(table: GrowingTable) -> bool:
    return table.saved_rows > _MOST_COPIES * table.used + 10_000 or table.saved_parts > _MOST_PARTS

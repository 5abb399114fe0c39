"""Managing an engine's tables: growing them, dropping expired rows, and sharing a memory limit fairly."""

import secrets
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedids.core.arrays import as_bytes, gather, lazy_zeros
from fedids.detection.state.tables.hash_table import HEADROOM, SEED, USED, Table, find_rows, index_rows

_FIRST_ROWS = 256
# Rows get this many times the room that they need, so that they seldom move. Unused room takes no memory.
_SPARE = 4
# Besides its record, a row takes this many bytes: its flag of change, and up to four slots.
_INDEX_BYTES = 17
# Tables that exceed the limit are cut to the first share of it. A table with fewer rows than the second
# number is not searched for expired ones.
_AFTER_EVICTION, _WORTH_SEARCHING = 0.75, 4096


class GrowingTable:
    """The Python side of one hash table, which allocates it and drops its rows.

    If the rows have a field `pending`, those in which it is set are never dropped.
    """

    def __init__(self, record: np.dtype) -> None:
        self.saved_rows = self.saved_parts = 0
        self.shrunk = False
        """Whether rows have gone since it was last saved whole."""
        self._seed = secrets.randbits(63)
        self.replace(np.zeros(1, record), np.arange(1))

    @property
    def used(self) -> int:
        return int(self.table.counts[USED])

    @property
    def rows(self) -> np.ndarray:
        """The rows in use, without the blank one."""
        rows: np.ndarray = self.table.rows[1 : self.used]
        return rows

    @property
    def changed(self) -> np.ndarray:
        changed: np.ndarray = self.table.changed[1 : self.used]
        return changed

    @property
    def row_bytes(self) -> int:
        return int(self.table.rows.itemsize) + _INDEX_BYTES

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return a copy of each key's row, or a blank row where it has none."""
        numbers = np.empty(len(keys), np.int64)
        find_rows(self.table, np.array(keys, np.int64), numbers)
        return gather(self.table.rows, numbers)

    def replace(self, rows: np.ndarray, places: np.ndarray) -> None:
        """Replace the content by the `rows` at these places, the first of which must be blank.

        Of several rows with one key, the last stays.
        """
        room = _room_for(len(places) * 9 // 8)
        held = lazy_zeros(_SPARE * room, rows.dtype)
        as_bytes(rows).take(places, out=as_bytes(held)[: len(places)], mode="clip")
        replaced = self._index(held, len(places), room, lazy_zeros(len(held), np.dtype(bool)))
        if replaced.any():
            self.replace(held, np.flatnonzero(~replaced))
        self.rows_at_last_expiry = self.used

    def grow_if_full(self) -> None:
        rows, slots, changed, _ = self.table
        if 2 * ((used := self.used) + HEADROOM) > len(slots):
            if len(slots) > len(rows):
                rows = lazy_zeros(_SPARE * len(slots), rows.dtype)
                changed = lazy_zeros(_SPARE * len(slots), changed.dtype)
                as_bytes(rows)[:used] = as_bytes(self.table.rows)[:used]
                changed[:used] = self.table.changed[:used]
            self._index(rows, used, len(slots), changed)

    def clear(self) -> None:
        """Drop all rows, and keep their room."""
        self.table.slots[:], self.table.counts[USED] = 0, 1

    def drop(self, unwanted: np.ndarray) -> int:
        if "pending" in (self.rows.dtype.names or ()):
            unwanted = unwanted & ~self.rows["pending"]
        if count := int(np.count_nonzero(unwanted)):
            self.replace(self.table.rows, np.flatnonzero(np.append(True, ~unwanted)))
            self.shrunk = True
        return count

    def _index(self, rows: np.ndarray, used: int, room: int, changed: np.ndarray) -> np.ndarray:
        """Build an index with `room` for that many rows.

        Return for each row whether a later one has its key.
        """
        slots, replaced = lazy_zeros(2 * room, np.dtype(np.int32)), np.zeros(used, bool)
        index_rows(rows["key"][:used].copy(), slots, self._seed, replaced)
        counts = np.zeros(16, np.int64)  # wider than a cache line, which other threads' tables would share
        counts[USED], counts[SEED] = used, self._seed
        self.table = Table(rows, slots, changed, counts)
        return replaced


def _room_for(rows: int) -> int:
    return 1 << max(rows + HEADROOM, _FIRST_ROWS - 1).bit_length()


class Memory(Mapping[str, GrowingTable]):
    """An engine's tables by name, which share a `limit` in bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._tables: dict[str, GrowingTable] = {}
        self._unpinned: list[GrowingTable] = []

    def __getitem__(self, name: str) -> GrowingTable:
        return self._tables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def add(self, name: str, record: np.dtype, *, pinned: bool = False) -> GrowingTable:
        """Add a table. A `pinned` one bounds its own size, so it is outside the limit and never evicted."""
        self._tables[name] = GrowingTable(record)
        if not pinned:
            self._unpinned.append(self._tables[name])
        return self._tables[name]

    @property
    def bytes(self) -> int:
        return sum(table.used * table.row_bytes for table in self._unpinned)

    def evict(self, expired: Callable[[np.ndarray], np.ndarray]) -> int:
        """Drop the rows that are `expired`, and live ones if the limit demands it.

        Return how many were live.
        """
        over = self.bytes > self.limit
        for table in self._unpinned:
            if over or table.used > max(1.5 * table.rows_at_last_expiry, _WORTH_SEARCHING):
                old, table.rows_at_last_expiry = expired(table.rows), table.used
                if over or 8 * np.count_nonzero(old) > table.used:
                    table.drop(old)
        if over and self.bytes > (1 + _AFTER_EVICTION) / 2 * self.limit:
            return self._cut_to_fair_shares(_AFTER_EVICTION * self.limit)
        return 0

    def _cut_to_fair_shares(self, wanted: float) -> int:
        """Cut every owner's part of every table to one size, beginning with the rows that expire first."""
        owners = [(table, *np.unique(table.rows["owner"], return_counts=True)) for table in self._unpinned]
        sizes = np.sort(np.concatenate([counts * table.row_bytes for table, _, counts in owners]))
        # If the parts from the nth on are cut to one size and the smaller ones stay whole, that size is this.
        shares = (wanted - np.cumsum(sizes) + sizes) / np.arange(len(sizes), 0, -1)
        share, dropped = shares[np.argmax(shares < sizes)], 0
        for table, names, counts in owners:
            # A share may be less than one row. A hash of the owner then decides who keeps a row more.
            lots = (names.astype(np.uint64) * np.uint64(0x9E3779B1) & np.uint64(0xFFFF)) / 0x10000
            allowed = np.floor(share / table.row_bytes + lots)
            if (counts > allowed).any():
                order = np.lexsort((-table.rows["expires"], table.rows["owner"]))
                places = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
                unwanted = np.empty(len(order), bool)
                unwanted[order] = places >= np.repeat(allowed, counts)
                dropped += table.drop(unwanted)
        return dropped

"""A hash table of fixed-size records, for compiled code.

Rows lie one after another, and an index of slots finds them by key. Row 0 stays blank. A search returns it
when there is no row, and a new row is copied from it. Compiled code cannot allocate, so a loop stops when a
table is nearly full, and its Python caller makes the table larger.
"""

from typing import Any, NamedTuple

import numpy as np

from fedids.core.arrays import GOLDEN
from fedids.core.compiled import compiled, inlined, prefetch
from fedids.detection.ingest.events import Record

# These are the places in `Table.counts`.
USED, SEED = 0, 1
# One event adds at most this many rows to a table.
HEADROOM = 32
# A row that expires at zero is a blank one.
_LONG_AGO = -1.0
_HEADER = [("key", "i8"), ("expires", "f8"), ("owner", "u4"), ("timeline", "u4")]
_MIXER = np.uint64(0xD6E8FEB86659FD93)


class Table(NamedTuple):
    rows: Any
    slots: Any
    """The index. A slot has a row's number in its low bits, and a part of the key's hash in the others."""
    changed: Any
    """For each row, whether it may have changed since it was last saved."""
    counts: Any


def record(*fields: tuple[Any, ...]) -> np.dtype:
    """Return the type of a table's rows: the header that all tables share, and then these fields."""
    return np.dtype([*_HEADER, *fields], align=True)


@inlined
def mix(first: Any, second: Any) -> int:
    """Hash two numbers into one key. Keys are stored, so this must never change."""
    mixed = np.uint64(first) * _MIXER
    mixed = ((mixed ^ mixed >> np.uint64(29)) + np.uint64(second)) * GOLDEN
    return np.int64(mixed ^ mixed >> np.uint64(32))  # type: ignore[return-value]


@inlined
def key_of(event: Record, topic: int, subject: int) -> int:
    """Return a subject's key on the event's timeline. `topic` tells apart one subject's rows in a table."""
    return mix(subject, np.int64(event.timeline) * 256 + topic)


@inlined
def is_full(table: Table) -> bool:
    return bool(2 * (table.counts[USED] + HEADROOM) > len(table.slots))


@inlined
def _search(table: Table, key: int) -> tuple[int, int, int]:
    """Return the key's row or 0, its slot, and the hash bits that tag it in that slot."""
    # The seed differs in each process, so that nobody can send flows whose keys all want one slot.
    mask, hashed = len(table.slots) - 1, mix(table.counts[SEED], key)
    slot, tag = hashed & mask, (hashed >> 32) & 0x7FFFFFFF & ~mask
    while table.slots[slot] != 0:
        taken = table.slots[slot]
        if taken & ~mask == tag and table.rows[taken & mask].key == key:
            return taken & mask, slot, tag
        slot = (slot + 1) & mask
    return 0, slot, tag


@inlined
def fetch_row(rows: Any, number: int, size: int) -> None:
    """Prefetch a row's first `size` bytes. Waiting for memory would otherwise take most of a loop's time."""
    address = np.int64(rows.ctypes.data) + number * rows.itemsize
    for offset in range(0, size - 1, 64):
        prefetch(address + offset)
    prefetch(address + size - 1)


@inlined
def fetch_slot(table: Table, key: int) -> None:
    """Prefetch a key's slot. Call this some events ahead of `fetch_entry`."""
    fetch_row(table.slots, mix(table.counts[SEED], key) & (len(table.slots) - 1), 1)


@inlined
def fetch_entry(table: Table, key: int, size: int) -> None:
    """Prefetch the first bytes of the row that a key most likely has, some events ahead of its use."""
    mask, hashed = len(table.slots) - 1, mix(table.counts[SEED], key)
    first, second = table.slots[hashed & mask], table.slots[(hashed + 1) & mask]
    number = (first if first & ~mask == (hashed >> 32) & 0x7FFFFFFF & ~mask else second) & mask
    fetch_row(table.rows, number, size)
    fetch_row(table.changed, number, 1)


@inlined
def period_of(time: float, seconds: float) -> int:
    """Return the number of the period of that length in which the time lies. `//` is ten times as slow."""
    return int(np.floor(time * (1 / seconds)))


@inlined
def find(table: Table, key: int, now: float) -> Record:
    """Return the key's row for reading only, or the blank row if there is none or it has expired."""
    row = table.rows[_search(table, key)[0]]
    return row if row.expires >= now else table.rows[0]


@inlined
def entry(table: Table, key: int, event: Record, now: float) -> Record:
    """Return the key's row for changing. It is blank if new or expired, and the caller must set `expires`."""
    number, slot, tag = _search(table, key)
    if number == 0 or table.rows[number].expires < now:
        if number == 0:
            number = table.counts[USED]
            table.counts[USED] += 1
            table.slots[slot] = tag | number
        table.rows[number] = table.rows[0]
        table.rows[number].key = key
    table.changed[number] = True
    row = table.rows[number]
    row.timeline = event.timeline
    if row.owner == 0:
        row.owner = event.owner
    return row


@inlined
def move(table: Table, key: int, new_key: int, event: Record) -> Record:
    """Move a row's content to another key, and return the new row. The old one expires."""
    moved = entry(table, new_key, event, -np.inf)
    table.rows[_search(table, new_key)[0]] = table.rows[_search(table, key)[0]]
    moved.key = new_key
    expire(table, key, event)
    return moved


@inlined
def expire(table: Table, key: int, event: Record) -> None:
    entry(table, key, event, -np.inf).expires = _LONG_AGO


@inlined
def renewed(table: Table, key: int, event: Record, seconds: float) -> Record:
    """Return the key's row for changing, and make it last for at least this long after the event."""
    row = entry(table, key, event, event.end)
    row.expires = max(row.expires, event.end + seconds)
    return row


@compiled
def find_rows(table: Table, keys: Any, numbers: Any) -> None:
    """Write the number of each key's row into `numbers`, or 0 if it has none."""
    for place in range(len(keys)):
        numbers[place] = _search(table, keys[place])[0]


@compiled
def index_rows(keys: Any, slots: Any, seed: int, replaced: Any) -> None:
    """Fill an empty index for rows with these keys. Set `replaced` for a row if a later one has its key."""
    mask = len(slots) - 1
    for number in range(1, len(keys)):
        hashed = mix(seed, keys[number])
        slot, tag = hashed & mask, (hashed >> 32) & 0x7FFFFFFF & ~mask
        while slots[slot] != 0:
            taken = slots[slot]
            if taken & ~mask == tag and keys[taken & mask] == keys[number]:
                replaced[taken & mask] = True
                break
            slot = (slot + 1) & mask
        slots[slot] = tag | number

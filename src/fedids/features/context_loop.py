"""The compiled loop of the host context.

A table is an array of [buckets, WAYS, words]. An entry's first word is its key, or zero if it is empty, and a
bucket has its newest entry first. A window's key is its subject's key plus the window's number, so the key
before it is the same subject's previous window, which lies in the bucket before.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedids.core.compiled import compiled, inlined, prefetch
from fedids.features.context_tables import FAILED, UNPLACED, WAYS, Table
from fedids.features.keys import Keys, mix

_MINUTE, _HOUR, _DAY = 60_000_000, 3_600_000_000, 86_400_000_000
_NEVER = -(1 << 63)
# Two 32-bit counters share each word of an entry.
_HALF, _LOW = 32, (1 << 32) - 1
# This many rows ahead, a row's buckets are asked for, so that they are in the cache when it comes.
_AHEAD = 8


@compiled
def count_flows(
    tables: tuple[Table, ...],
    starts: NDArray[np.int64],
    sources: Keys,
    destinations: Keys,
    ports: NDArray[np.int32],
    outcomes: NDArray[np.int8],
    values: NDArray[np.float32],
) -> None:
    """Count each flow in the tables, and write its column of `values` in the order of `DESCRIPTIONS`."""
    by_source, by_destination, by_pair, by_port, by_novelty, by_service = tables
    for row in range(len(starts)):
        coming = min(row + _AHEAD, len(starts) - 1)
        keys = _keys(starts[coming], sources[coming], destinations[coming], ports[coming])
        _fetch(by_destination, keys[1] - 1, 24)
        _fetch(by_pair, keys[2] - 1, 16)
        _fetch(by_port, keys[3] - 1, 16)
        _fetch(by_source, keys[0] - 1, 24)
        _fetch(by_service, keys[5], 16)
        if outcomes[row] == UNPLACED:
            values[:, row] = np.nan
            continue
        start, failed = starts[row], np.int64(outcomes[row] == FAILED)
        source, destination, pair, port, novelty, service = _keys(
            start, sources[row], destinations[row], ports[row]
        )

        gap, regularity = _contact(by_service, service, start)
        new_services, _, new_before, _ = _count(by_novelty, novelty, 2, np.int64(not gap <= _HOUR), 0)
        to_host, _, to_host_before, _ = _count(by_pair, pair, 2, 1, 0)
        to_port, _, to_port_before, _ = _count(by_port, port, 2, 1, 0)
        flow, new_host, new_port = 1 | failed << _HALF, np.int64(to_host == 1), np.int64(to_port == 1)
        sent, reach, sent_before, reach_before = _count(
            by_source, source, 3, flow, new_host | new_port << _HALF
        )
        received, callers, received_before, callers_before = _count(
            by_destination, destination, 3, flow, new_host
        )

        values[0, row] = max(sent & _LOW, sent_before & _LOW)
        values[1, row] = max(reach & _LOW, reach_before & _LOW)
        values[2, row] = max(reach >> _HALF, reach_before >> _HALF)
        values[3, row] = _failed_share(sent + sent_before)
        values[4, row] = max(new_services, new_before)
        values[5, row] = max(to_port, to_port_before)
        values[6, row] = max(to_host, to_host_before)
        values[7, row] = gap / 1e6
        values[8, row] = regularity
        values[9, row] = max(received & _LOW, received_before & _LOW)
        values[10, row] = max(callers, callers_before)
        values[11, row] = _failed_share(received + received_before)


@compiled
def copy_entries(table: Table, entries: Table) -> int:
    """Copy the entries that are in use to the first rows of `entries`, and return their count."""
    count = 0
    for bucket in range(len(table)):
        for way in range(WAYS):
            if table[bucket, way, 0]:
                for word in range(table.shape[2]):
                    entries[count, word] = table[bucket, way, word]
                count += 1
    return count


@compiled
def insert_entries(table: Table, entries: Table) -> None:
    """Insert what `copy_entries` gave. A table of the same size gets each entry in its old place."""
    for row in range(len(entries) - 1, -1, -1):
        bucket = _bucket(table, entries[row, 0])
        _shift(table, bucket, WAYS - 1, table.shape[2])
        for word in range(table.shape[2]):
            table[bucket, 0, word] = entries[row, word]


@inlined
def _keys(start: int, source: Any, destination: Any, port: Any) -> tuple[Any, ...]:
    """Return a flow's key in each of the tables."""
    minute, hour = start // _MINUTE, start // _HOUR
    sender, receiver = mix(source, np.uint64(1)), mix(destination, np.uint64(1))
    pair = mix(sender, destination)
    return (
        np.int64(sender) + minute,
        np.int64(receiver) + minute,
        np.int64(pair) + minute,
        np.int64(mix(sender, port)) + minute,
        np.int64(sender) + hour,
        np.int64(mix(pair, port)),
    )


@inlined
def _bucket(table: Table, key: int) -> np.uint64:
    return np.uint64(key & (len(table) - 1))


@inlined
def _shift(table: Table, bucket: np.uint64, way: int, words: int) -> None:
    """Move the entries before `way` one place back, over that one."""
    for later in range(WAYS - 1, 0, -1):
        if later <= way:
            for word in range(words):
                table[bucket, later, word] = table[bucket, later - 1, word]


@inlined
def _find(table: Table, bucket: np.uint64, key: int) -> int:
    """Return the way that has the key, or -1."""
    found = -1
    for way in range(WAYS):
        found += (way + 1) * (table[bucket, way, 0] == key)
    return found


@inlined
def _count(table: Table, key: int, words: int, first: Any, second: Any) -> tuple[int, int, int, int]:
    """Add to a window's words of counters, and return those and the previous window's."""
    bucket = _bucket(table, key)
    way = _find(table, bucket, key)
    if way < 0:
        _shift(table, bucket, WAYS - 1, words)
        table[bucket, 0, 0], way = key, 0
    else:
        first += table[bucket, way, 1]
        second += table[bucket, way, words - 1]
    table[bucket, way, words - 1] = second
    table[bucket, way, 1] = first

    bucket = _bucket(table, key - 1)
    first_before = second_before = 0
    for way in range(WAYS):
        matches = table[bucket, way, 0] == key - 1
        first_before += matches * table[bucket, way, 1]
        second_before += matches * table[bucket, way, words - 1]
    return first, second, first_before, second_before


@inlined
def _contact(table: Table, key: int, start: int) -> tuple[float, float]:
    """Note a contact with a service, and return the gap since the last one and the last three's evenness."""
    bucket = _bucket(table, key)
    way = _find(table, bucket, key)
    last = second = third = _NEVER
    if way >= 0:
        last, second, third = table[bucket, way, 1], table[bucket, way, 2], table[bucket, way, 3]
    _shift(table, bucket, way % WAYS, 4)
    table[bucket, 0, 0], table[bucket, 0, 1], table[bucket, 0, 2], table[bucket, 0, 3] = (
        key,
        start,
        last,
        second,
    )
    gaps = _gap(start, last), _gap(last, second), _gap(second, third)
    regularity = min(gaps) / max(max(gaps), 1.0)
    return gaps[0] if gaps[0] <= _DAY else np.nan, regularity if max(gaps) <= _DAY else np.nan


@inlined
def _gap(first: int, second: int) -> float:
    return abs(float(first) - float(second))


@inlined
def _failed_share(counters: int) -> float:
    return (counters >> _HALF) / (counters & _LOW)


@inlined
def _fetch(table: Table, key: int, words: int) -> None:
    """Ask the processor for this many words, from the beginning of a key's bucket."""
    address = table.ctypes.data + _bucket(table, key) * np.uint64(table.strides[0])
    for offset in range(0, 8 * words, 64):
        prefetch(address + np.uint64(offset))

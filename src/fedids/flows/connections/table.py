"""The table of connections that wait for further records, and the compiled loops that add records to it.

A hash table finds a record's connection. Each connection is also in one of a few queues, chosen by how long
it has to wait and ordered by the latest record. So no step costs more when more connections are waiting.
"""

import secrets
from typing import Any, NamedTuple

import numpy as np

from fedids.core.arrays import lazy_zeros
from fedids.core.compiled import compiled, inlined, prefetch, subroutine
from fedids.flows.connections import clients, clock
from fedids.flows.connections.entries import (
    ANYBODY,
    ASKS,
    BEGINS,
    BUSY,
    DELIVERED,
    EMITTED,
    ENDS,
    ENTRY,
    GOES_ON,
    IS_DNS,
    IS_TCP,
    LONG,
    LONGEST_ACTIVE_TIMEOUT,
    REPLACED,
    SAMPLED,
    TIMED,
    TOTALS,
    TWO_WAY,
    Row,
    end_of,
    has_both_sides,
    reach_of,
    start_of,
)
from fedids.flows.connections.matching import (
    DATAGRAM_IDLE,
    SESSION_IDLE,
    TCP_IDLE,
    belongs,
    is_closed,
    is_copy,
    may_resume,
)
from fedids.flows.format import FIN, SYN

# The first entries are the heads of the queues. Entry 0 stands for none.
_COMPLETE, _UNANSWERED, _DATAGRAMS, _ONE_SIDED, _OPEN, _SESSION, _EMITTED, _EMITTED_OPEN, FIRST_ENTRY = range(
    1, 10
)
# An exporter sends a record at the latest when its flow has been silent for this many seconds.
_EXPORT_DELAY = 30.0
_WAITS = np.array([0, 0, 0, DATAGRAM_IDLE, TCP_IDLE, TCP_IDLE, SESSION_IDLE, DATAGRAM_IDLE, SESSION_IDLE])
# In a live log, a connection that both sides have finished waits only for this many seconds.
_LIVE_COMPLETE = 2.0
# These are routers' active timeouts, in seconds. The shortest allows for a pause at a record's end.
_SHORTEST_TIMEOUT, _USUAL_TIMEOUT = 30.0, 60.0
# One record changes the estimate of an active timeout by at most this share.
_TIMEOUT_STEP = 0.1
_BUSY_REACH, _REPORTED_EVERY = 120.0, 300.0
_MOST_KEPT_COPIES, _ENTRY_BYTES = 50_000, ENTRY.itemsize

_STATE = np.dtype(
    [
        ("clock", "f8"),  # seconds of the log's time
        ("present", "f8"),  # the latest record's end on that clock
        ("checked", "f8"),  # the clock when the queues were last looked at
        ("lateness", "f8"),  # by how many seconds its records are out of order
        ("longest", "f8"),  # the longest period of a record, which shows the active timeout
        ("interval", "f8"),  # see `Format.interval`
        ("now", "f8"),  # seconds of the machine's time, in a live log
        ("salt", "u8"),  # so that nobody can choose flows which fill one bucket
        ("shift", "u8"),
        ("limit", "i8"),  # of the entries in use
        ("used", "i8"),
        ("top", "i8"),  # no entry from here on has been used yet
        ("free", "i8"),
        ("hurried", "i8"),  # connections emitted early, for lack of room
        ("finished", "i8"),  # rows of `Table.finished` and `Table.ongoing` that are filled
        ("ongoing", "i8"),
        ("lengths", "i8", FIRST_ENTRY),
        ("shows_ongoing", "?"),  # whether anybody reads `Table.ongoing`
    ]
)


class Table(NamedTuple):
    state: Any
    """An array with one row of `_STATE`."""
    entries: Any
    buckets: Any
    sensors: Any
    endpoints: Any
    finished: Any
    """Copies of the entries that one call has emitted."""
    ongoing: Any

    @property
    def held(self) -> int:
        """How many connections have not been emitted yet."""
        return int(self.state["lengths"][0, :_EMITTED].sum())

    def with_room(self, finished: int, ongoing: int) -> "Table":
        """Return the table with its output arrays emptied, and large enough for this many entries each."""
        state = self.state[0]
        # Allocating pages is slow, so an array is used again unless it has grown to take much memory.
        arrays = {
            name: lazy_zeros(2 * needed, ENTRY)
            for name, needed in (("finished", finished), ("ongoing", ongoing))
            if needed > len(getattr(self, name)) or state[name] > _MOST_KEPT_COPIES
        }
        state["finished"] = state["ongoing"] = 0
        return self._replace(**arrays)


def new_table(capacity: int, shows_ongoing: bool) -> Table:
    bits = capacity.bit_length() + 1
    state, entries = np.zeros(1, _STATE), lazy_zeros(FIRST_ENTRY + capacity, ENTRY)
    state["limit"], state["top"], state["shows_ongoing"] = capacity, FIRST_ENTRY, shows_ongoing
    state["salt"], state["shift"] = secrets.randbits(64) | 1, 64 - bits
    state["lateness"] = clock.FIRST_LATENESS
    entries["before"][:FIRST_ENTRY] = entries["after"][:FIRST_ENTRY] = range(FIRST_ENTRY)
    return Table(
        state,
        entries,
        lazy_zeros(1 << bits, np.dtype("i4")),
        lazy_zeros(clock.SENSORS, clock.SENSOR),
        lazy_zeros(clients.ENDPOINTS, clients.ENDPOINT),
        entries[:0],
        entries[:0],
    )


def still_matter(entries: np.ndarray, interval: float) -> np.ndarray:
    """Return which entries are worth storing. After a restart, old entries would wait all over again."""
    ends = np.fmax(*entries["end"].T)
    known = ends[~np.isnan(ends)]
    age = (np.quantile(known, 0.9) if len(known) else 0.0) - ends
    matter: np.ndarray = (entries["queue"] < _EMITTED) | ~(
        age > _WAITS[entries["queue"]] + _EXPORT_DELAY + interval
    )
    return matter


@compiled
def add(table: Table, records: Any, first_place: int, are_restored: bool) -> None:
    """Add records to their connections.

    Each record is changed to have the `row` of its connection, and the times and counts of its own period
    alone. If `are_restored`, the records are whole entries of an earlier table, so none is joined to another.
    """
    state, last = table.state[0], len(records) - 1
    for number in range(len(records)):
        _prefetch(table, records[min(number + 16, last)], records[min(number + 8, last)])
        record, index = records[number], 0
        if not are_restored:
            clock.advance(state, table.sensors, record)
            if state.clock >= state.checked + 1:
                _forget_expired(table)
            index = _find(table, record)
        if index == 0:
            index = _create(table, record)
        entry = table.entries[index]
        record.row = entry.row
        if not record.is_copy:
            side = _side(entry, record)
            before = entry.end[side]
            _count(entry, side, record, first_place + number)
            _infer_period(table, entry, record, before)
            if not are_restored:
                _report(table, entry, record)
        _requeue(table, index, _queue_for(entry))


@compiled
def emit_overdue(table: Table, is_last: bool) -> None:
    """Emit the connections that have waited long enough by the machine's clock, or all if `is_last`.

    Their entries stay in the table.
    """
    state = table.state[0]
    for queue in range(_COMPLETE, _EMITTED):
        wait = _LIVE_COMPLETE if queue == _COMPLETE else _wait(state, queue)
        while state.lengths[queue] > 0:
            index = table.entries[queue].after
            entry = table.entries[index]
            if state.now - entry.arrived < wait and not is_last:
                break
            _emit(table, entry)
            _requeue(table, index, _queue_for(entry))


@compiled
def decide_clients(copies: Any, endpoints: Any) -> None:
    """Set the client of each copied entry. If only one side has been seen so far, that side is the client."""
    for entry in copies:
        if entry.client < 0 or not has_both_sides(entry):
            entry.client = clients.client_of(entry, endpoints) if has_both_sides(entry) else 0


@inlined
def _bucket(table: Table, key: Any) -> int:
    return int(np.int64(key * table.state[0].salt >> table.state[0].shift))


@inlined
def _prefetch(table: Table, far: Row, near: Row) -> None:
    prefetch(table.buckets.ctypes.data + 4 * _bucket(table, far.key))
    prefetch(table.entries.ctypes.data + _ENTRY_BYTES * table.buckets[_bucket(table, near.key)])


@inlined
def _side(entry: Row, record: Row) -> int:
    return int(record.source != entry.ends[0])


@inlined
def _find(table: Table, record: Row) -> int:
    """Return the index of the record's connection, or 0.

    Each sensor has its own connections, but a record may supply the direction that another sensor's
    connection lacks.
    """
    interval, index, one_sided = table.state[0].interval, table.buckets[_bucket(table, record.key)], 0
    while index:
        entry = table.entries[index]
        if entry.key == record.key:
            side = _side(entry, record)
            sensor = entry.sensor[side if entry.records[side] else 0]
            if sensor == record.sensor or sensor == ANYBODY:
                record.is_copy = is_copy(entry, side, record, interval)
                if record.is_copy or belongs(entry, side, record, interval):
                    return int(index)
                _unhash(table, index)
                entry.traits |= REPLACED
                _requeue(table, index, _queue_for(entry))
                break
            if entry.records[side] == 0 and belongs(entry, side, record, interval):
                one_sided = index
        index = entry.chain
    return int(one_sided)


@inlined
def _create(table: Table, record: Row) -> int:
    state, entries = table.state[0], table.entries
    while state.used >= state.limit:
        _evict(table)
    index = state.free or state.top
    state.free, state.top = (entries[index].chain, state.top) if state.free else (0, state.top + 1)
    state.used += 1
    entries[index] = entries[0]
    entry, bucket = entries[index], _bucket(table, record.key)
    entry.chain, table.buckets[bucket] = table.buckets[bucket], index
    entry.key, entry.row, entry.client = record.key, record.row, -1
    entry.ends[0], entry.ends[1] = record.source, record.target
    entry.port[0], entry.port[1] = record.src_port, record.dst_port
    for side in range(2):
        entry.start[side] = entry.end[side] = entry.packets[side] = entry.bytes[side] = np.nan
        entry.place[side] = -1
    clients.count_endpoints(table.endpoints, entry)
    return int(index)


@inlined
def _count(entry: Row, side: int, record: Row, place: int) -> None:
    """Add the record to its connection."""
    traits, other = record.traits, 1 - side
    if traits & TWO_WAY and entry.client < 0:
        entry.client = side
    if entry.place[side] < 0 or (traits & (TOTALS | GOES_ON | ENDS) and not record.end < entry.end[side]):
        entry.place[side] = place
    if entry.records[side] == 0:  # the other side's records could only say that they had seen no answer
        entry.packets[side] = entry.bytes[side] = np.nan
    _observe(entry, side, record, record.src_flags)
    if traits & TWO_WAY:
        _observe(entry, other, record, record.dst_flags)
    entry.asks[side] |= traits & ASKS > 0
    record.src_packets = _add_to(entry.packets, side, record.src_packets, traits)
    record.src_bytes = _add_to(entry.bytes, side, record.src_bytes, traits)
    if traits & TWO_WAY or entry.records[other] == 0:
        record.dst_packets = _add_to(entry.packets, other, record.dst_packets, traits)
        record.dst_bytes = _add_to(entry.bytes, other, record.dst_bytes, traits)
    entry.traits |= traits


@inlined
def _infer_period(table: Table, entry: Row, record: Row, before: float) -> None:
    """Set the start of a record that does not say when its period began.

    The period runs from `before`, the end of the same side's previous record. A flow's first record is taken
    to have lasted for its exporter's active timeout, if it has enough packets for that.
    """
    state, traits, reach = table.state[0], record.traits, reach_of(record)
    if before < record.end and (traits & TOTALS or not traits & (TIMED | SAMPLED) or reach):
        record.start = before
    period = record.end - record.start
    entry.traits = entry.traits & ~LONG | LONG * (period >= _SHORTEST_TIMEOUT) | BUSY * (reach >= _BUSY_REACH)
    if not reach:
        return
    sensor = table.sensors[record.sensor % clock.SENSORS]
    timeout = sensor.timeout or max(state.longest, _USUAL_TIMEOUT)
    if not period > 0:
        record.start -= min(reach, timeout)
    elif reach == LONGEST_ACTIVE_TIMEOUT:  # the estimate follows the median period of such busy flows
        timeout += min(max(period - timeout, -_TIMEOUT_STEP * timeout), _TIMEOUT_STEP * timeout)
        sensor.timeout = min(timeout, LONGEST_ACTIVE_TIMEOUT)
        state.longest = max(state.longest, sensor.timeout)


@inlined
def _observe(entry: Row, side: int, record: Row, flags: int) -> None:
    entry.start[side] = np.fmin(entry.start[side], record.start)
    entry.end[side] = np.fmax(entry.end[side], record.end)
    entry.sensor[side], entry.observer[side] = record.sensor, record.observer
    entry.records[side] = min(entry.records[side] + 1, 2)
    entry.delivered[side] |= record.traits & DELIVERED > 0
    entry.flags[side] |= flags


@inlined
def _add_to(counts: Any, side: int, count: float, traits: int) -> float:
    """Add a count to one side's total, and return what was added. An unknown count is NaN."""
    so_far = 0.0 if np.isnan(counts[side]) else counts[side]
    if not np.isnan(count):
        count = max(count - so_far, 0.0) if traits & TOTALS else count
        counts[side] = so_far + count
    return count


@inlined
def _report(table: Table, entry: Row, record: Row) -> None:
    """Emit a connection whose final total has come, and report an open one as ongoing from time to time."""
    state, said = table.state[0], record.traits & (TOTALS | GOES_ON | ENDS)
    if not said and record.traits & TIMED and record.end - record.start > state.longest:
        state.longest = min(record.end - record.start, LONGEST_ACTIVE_TIMEOUT)
    if said == TOTALS | ENDS and not entry.traits & EMITTED:
        _emit(table, entry)
        return
    duration = end_of(entry) - start_of(entry)
    is_due = duration >= entry.shown + _REPORTED_EVERY and entry.records[0] + entry.records[1] > 1
    if is_closed(entry):  # its last counts come in its finished row, unless that has been emitted
        is_due = entry.traits & EMITTED > 0 and duration >= _REPORTED_EVERY and duration > entry.shown
    if is_due or said == TOTALS | GOES_ON:
        entry.shown = duration
        state.ongoing = _copy(table, entry, table.ongoing, state.ongoing)


@subroutine
def _emit(table: Table, entry: Row) -> None:
    state = table.state[0]
    state.finished = _copy(table, entry, table.finished, state.finished)
    entry.traits |= EMITTED
    entry.shown = end_of(entry) - start_of(entry)
    for side in range(2):
        entry.given_packets[side] = np.fmax(entry.packets[side], 0.0)
        entry.given_bytes[side] = np.fmax(entry.bytes[side], 0.0)


@subroutine
def _copy(table: Table, entry: Row, copies: Any, count: int) -> int:
    if entry.client < 0:
        entry.client = clients.client_of(entry, table.endpoints)
    copies[count] = entry
    return count + 1


@inlined
def _queue_for(entry: Row) -> int:
    traits, flags, both = entry.traits, entry.flags[0] | entry.flags[1], has_both_sides(entry)
    if traits & REPLACED or (both and (is_closed(entry) or traits & (IS_DNS | LONG | GOES_ON) == IS_DNS)):
        queue = _COMPLETE
    elif traits & (BEGINS | GOES_ON):
        queue = _SESSION
    elif not both and (flags & FIN or is_closed(entry)):
        queue = _UNANSWERED
    elif traits & (LONG | BUSY) or (traits & IS_TCP and both):
        queue = _OPEN
    elif not traits & IS_TCP or (flags == SYN and traits & SAMPLED):
        queue = _DATAGRAMS
    else:
        queue = _UNANSWERED if flags == SYN else _ONE_SIDED
    if traits & EMITTED:
        return _EMITTED_OPEN if queue >= _ONE_SIDED else _EMITTED
    return queue


@inlined
def _wait(state: Row, queue: int) -> float:
    return float(_WAITS[queue] + _EXPORT_DELAY + state.interval + (state.longest if queue == _OPEN else 0.0))


@inlined
def _requeue(table: Table, index: int, queue: int) -> None:
    state, entries = table.state[0], table.entries
    entry, head = entries[index], entries[queue]
    if entry.queue:
        _unqueue(table, entry)
    entry.before, entry.after, entry.queue = head.before, queue, queue
    entries[head.before].after = index
    head.before = index
    state.lengths[queue] += 1
    entry.touched, entry.arrived = state.present, state.now


@inlined
def _unqueue(table: Table, entry: Row) -> None:
    table.entries[entry.before].after, table.entries[entry.after].before = entry.after, entry.before
    table.state[0].lengths[entry.queue] -= 1


@inlined
def _unhash(table: Table, index: int) -> None:
    entries = table.entries
    bucket = _bucket(table, entries[index].key)
    earlier = table.buckets[bucket]
    if earlier == index:
        table.buckets[bucket] = entries[index].chain
        return
    while entries[earlier].chain != index:
        earlier = entries[earlier].chain
    entries[earlier].chain = entries[index].chain


@subroutine
def _forget_expired(table: Table) -> None:
    """Emit and remove the connections whose wait has ended, in the order in which it ended.

    One that may resume is emitted but kept, if its further records can be reported as ongoing.
    """
    state = table.state[0]
    state.checked = state.clock
    while True:
        first, earliest = 0, state.clock - 2 * state.lateness
        for queue in range(_COMPLETE, FIRST_ENTRY):
            if state.lengths[queue] > 0:
                expires = table.entries[table.entries[queue].after].touched + _wait(state, queue)
                if expires < earliest:
                    first, earliest = queue, expires
        if first == 0:
            return
        index = table.entries[first].after
        if state.shows_ongoing and first in (_ONE_SIDED, _OPEN) and may_resume(table.entries[index]):
            _emit(table, table.entries[index])
            _requeue(table, index, _EMITTED_OPEN)
        else:
            _forget_first(table, first)


@subroutine
def _evict(table: Table) -> None:
    """Remove the oldest entry of the longest queue, so that a flood of one kind leaves room for
    the others.
    """
    state, longest = table.state[0], _COMPLETE
    for queue in range(_COMPLETE, FIRST_ENTRY):
        if state.lengths[queue] >= state.lengths[longest]:
            longest = queue
    state.hurried += _COMPLETE < longest < _EMITTED
    _forget_first(table, longest)


@subroutine
def _forget_first(table: Table, queue: int) -> None:
    state, index = table.state[0], table.entries[queue].after
    entry = table.entries[index]
    if not entry.traits & EMITTED:
        _emit(table, entry)
    if not entry.traits & REPLACED:
        _unhash(table, index)
    _unqueue(table, entry)
    entry.queue, entry.chain, state.free = 0, state.free, index
    state.used -= 1

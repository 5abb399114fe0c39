"""The compiled loop that adds a batch's events to the rows of their conversations."""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined
from fedids.detection.incidents.families import INDICATOR, LEAD
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, HOUR
from fedids.detection.peers import signs
from fedids.detection.state import marks, services
from fedids.detection.state.tables.hash_table import (
    Table,
    entry,
    fetch_entry,
    fetch_slot,
    is_full,
    mix,
    period_of,
)
from fedids.detection.traffic import rows

# The hash table's rows begin with the fields of `ROW`. `began` is about when the earliest flow was logged.
COUNTS = np.dtype(
    [
        *((name, rows.ROW[name]) for name in rows.FIELDS),
        *(("key", "i8"), ("expires", "f4"), ("events", "u4"), ("began", "f8")),
    ],
    align=True,
)
# The loop gets such a row beside each event. `notes` are those of its findings' context.
OUTCOME = np.dtype([("finding", "i8"), ("rule", "u4"), ("notes", "u2"), ("tenant", "u2")])

_INDICATOR, _LEAD = marks.FAMILIES.index(INDICATOR), marks.FAMILIES.index(LEAD)
_LATE_NAME = signs.LATE | signs.NAMED
_IN_THE_KEY = signs.DISPUTED | signs.PROXIED | signs.RELAYED
_AHEAD, _COUNTS_BYTES = 8, COUNTS.itemsize
# No sum of a day's flows can then overflow, whatever a log claims.
_MOST_BYTES = 1e14


@compiled
def find_keys(batch: Any, keys: Any) -> bool:
    """Write the key of each event's conversation and that of its row, or zeros if it is not kept.

    Return whether any event has a pseudonym in place of an address.
    """
    has_pseudonyms = False
    for place in range(len(batch)):
        event = batch[place]
        keys[place, 0] = keys[place, 1] = 0
        if event.flags & (events.PLACED | events.REPEAT) != events.PLACED:
            continue
        if event.kind == events.LOOKUP and not events.is_inbound(event):
            key = mix(event.source, event.source_bottom)
        elif event.kind == events.CONNECTION or (
            event.kind == events.CLAIM and event.signs & _LATE_NAME == _LATE_NAME
        ):
            key = mix(event.conversation, mix(event.source_bottom, event.bottom))
        else:
            continue
        traits = np.int64(event.signs & _IN_THE_KEY) << 16 | _ends_of(event) << 8 | event.kind
        key = mix(mix(key, event.name), traits) & -rows.BUCKETS | _owner_of(event) % rows.BUCKETS
        keys[place, 0], keys[place, 1] = key, mix(key, _part_of(event))
        has_pseudonyms |= event.source_top >> 56 == rows.PSEUDONYMS or event.top >> 56 == rows.PSEUDONYMS
    return has_pseudonyms


@inlined
def _ends_of(event: Record) -> int:
    if event.kind == events.LOOKUP:
        return int(rows.FROM_HOME * (event.flags & events.FROM_HOME != 0))
    return int(
        rows.FROM_HOME * (event.flags & events.FROM_HOME != 0)
        | rows.TO_HOME * (event.flags & events.TO_HOME != 0)
    )


@inlined
def _owner_of(event: Record) -> int:
    return mix(event.target if events.is_inbound(event) else event.source, 1) & 0xFFFFFFFF


@inlined
def _part_of(event: Record) -> int:
    is_refused = events.is_inbound(event) and event.flags & events.FAILED != 0
    matches = marks.is_claimed(event, _INDICATOR) * rows.LISTED + marks.is_claimed(event, _LEAD) * rows.LED
    return period_of(event.end, DAY) * rows.PARTS_A_DAY + matches + is_refused * rows.REFUSED


@compiled
def observe(first: int, table: Table, batch: Any, keys: Any, outcomes: Any) -> int:
    """Count events from `first` on, and return the place at which the loop ended or found the table full."""
    last = len(batch) - 1
    for place in range(first, len(batch)):
        if is_full(table):
            return place
        fetch_slot(table, keys[min(place + 2 * _AHEAD, last), 1])
        fetch_entry(table, keys[min(place + _AHEAD, last), 1], _COUNTS_BYTES)
        if keys[place, 1] == 0:
            continue
        event, outcome = batch[place], outcomes[place]
        row = entry(table, keys[place, 1], event, -np.inf)
        if row.events == 0:
            row.conversation, row.tenant = keys[place, 0], outcome.tenant
            _open(row, event)
        row.events += 1
        row.first, row.last = min(row.first, event.start), max(row.last, event.end)
        row.began = min(row.began, max(event.start, event.end - HOUR))
        row.finding, row.rule = max(row.finding, outcome.finding), max(row.rule, outcome.rule)
        row.sensor = max(row.sensor, event.sensor)
        row.signs |= event.signs
        row.facts |= _facts_of(event, outcome.notes)
        if not event.flags & events.ONGOING:
            _count(row, event)
    return len(batch)


@inlined
def _open(row: Record, event: Record) -> None:
    row.part, row.owner, row.facts = _part_of(event), _owner_of(event), _ends_of(event)
    row.device, row.host_top, row.host = event.source, event.source_top, event.source_bottom
    row.name, row.first, row.last, row.began = event.name, np.inf, -np.inf, np.inf
    if event.kind == events.LOOKUP:
        row.facts |= rows.LOOKUP
        row.port, row.protocol = ports.DNS, -1
    else:
        row.facts |= rows.LATE_NAME * (event.kind == events.CLAIM)
        row.peer_top = event.top
        row.peer = event.bottom
        row.port = event.dst_port
        row.protocol = event.protocol


@inlined
def _count(row: Record, event: Record) -> None:
    row.count += 1
    row.answered += event.flags & events.ANSWERED != 0
    row.failed += event.flags & events.FAILED != 0
    row.listed += marks.is_claimed(event, _INDICATOR)
    row.leads += marks.is_claimed(event, _LEAD)
    if event.kind == events.CONNECTION:
        row.sent += np.int64(min(known(event.sent), _MOST_BYTES))
        row.received += np.int64(min(known(event.received), _MOST_BYTES))
        row.facts |= rows.KNOWS_SENT * (event.sent >= 0) | rows.KNOWS_RECEIVED * (event.received >= 0)


@inlined
def _facts_of(event: Record, notes: int) -> int:
    flags = event.flags
    facts = (
        rows.REQUEST * (flags & events.REQUEST != 0)
        | rows.BROADCAST * (flags & events.BROADCAST != 0)
        | rows.FLOOD * (flags & (events.BROADCAST | events.UNICAST) == 0)
        | rows.ROUTINE * (flags & events.ROUTINE != 0)
        | rows.BARELY_SAMPLED * events.is_barely_sampled(event)
        | rows.MANY_CALLS * (flags & events.MANY_CALLS != 0)
        | rows.REGULAR * (flags & events.REGULAR != 0)
        | rows.COMPLETED * (flags & (events.COMPLETED | events.FORGEABLE) == events.COMPLETED)
        | rows.REAL * (flags & events.REAL != 0)
    )
    if notes:
        facts |= rows.POPULAR * (notes & services.POPULAR != 0)
        facts |= rows.ESTABLISHED * (notes & services.ESTABLISHED != 0)
        facts |= rows.GATEWAY * (notes & services.GATEWAY != 0) | rows.ROLE * (notes & services.ROLE != 0)
    return int(facts)

"""The loop that counts each event for its target, and marks those that are a part of a flood.

It reads a router's records as they come, since a connection may wait for minutes until it is whole. It
runs before all other loops, and keeps a flood's connections from them, as there may be millions.
"""

from typing import Any, NamedTuple

from fedids.core.compiled import compiled, inlined, subroutine
from fedids.detection import limits
from fedids.detection.detectors.behaviours.volumetric import targets, vectors
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.state import marks, rates
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, find, is_full, key_of, mix, period_of, renewed
from fedids.detection.state.tables.windows import Windows, are_full

# Two hosts converse if this many packets ran the other way, and at least one for each thousand.
_LEAST_REPLIES, _PACKETS_A_REPLY = 50, 1000
_METERED = events.PLACED | events.UNICAST


class Tables(NamedTuple):
    counters: Table
    rates: Table
    targets: Table


@compiled
def observe(
    first: int, windows: Windows, counters: Table, rows: Table, target_table: Table, batch: Any
) -> int:
    """Meter a batch from `first` on, and return the place at which the loop ended or found a table full."""
    tables = Tables(counters, rows, target_table)
    for row in range(first, len(batch)):
        event = batch[row]
        if event.flags & (_METERED | events.REPEAT) != _METERED:
            continue
        if event.kind == events.TRAFFIC or (event.kind == events.CONNECTION and _is_one_sided(event)):
            if are_full(windows) or is_full(counters) or is_full(rows) or is_full(target_table):
                return row
            event.row, event.owner = row, event.target_prefix | 1
            if _is_in_a_flood(windows, tables, event) or event.kind == events.TRAFFIC:
                event.flags &= ~events.UNICAST  # so that no other behaviour scores it
    return len(batch)


@inlined
def _is_one_sided(event: Record) -> bool:
    if events.is_tcp(event):
        return vectors.opens_only(event)
    replies = known(event.packets_received)
    return events.is_icmp(event) or not 0 < known(event.packets_sent) <= 2 * replies


@subroutine
def _is_in_a_flood(windows: Windows, tables: Tables, event: Record) -> bool:
    """Meter the event, and return whether it is a part of a flood."""
    if event.kind == events.TRAFFIC:
        _explain_others(windows, tables, event)
    elif events.is_icmp(event) and event.src_port < 0 and _is_flooded(windows, event, True, ports.UDP):
        return True  # without its type, a victim's error looks like a ping
    elif not event.packets_sent > 0:
        return _is_flooded(windows, event, True, event.protocol)
    elif event.flags & (events.JOINED | events.ONGOING):  # its packets were metered as records
        return _is_flooded(windows, event, False, event.protocol) or _confirms(windows, tables, event)
    vector, explained = vectors.vector_of(event), 0.0
    if vectors.is_reflection(vector):
        explained = vectors.explained_by(vector, 0.0, known(event.received))
        if explained >= event.sent:
            return False
    elif vector in (vectors.UDP, vectors.QUIC, vectors.FRAGMENTS) and _converse(windows, event):
        explained = event.packets_sent
        if (
            vector != vectors.UDP
            or not events.is_inbound(event)
            or event.sent >= targets.FULL_PACKET * explained
        ):
            return False
    return vector != vectors.NONE and _meter(windows, tables, event, vector, explained)


@inlined
def _subject(host: int, prefix: int, level: int) -> int:
    return host if level == 0 else mix(prefix >> 8 * (level - 1), level)


@inlined
def _key(event: Record, subject: int, vector: int) -> int:
    return key_of(event, topics.VOLUMETRIC, mix(subject, vector))


@inlined
def _is_flooded(windows: Windows, event: Record, at_source: bool, protocol: int) -> bool:
    """Tell whether a flood of this protocol was going on against the event's target, or else its source."""
    if find(windows.members, key_of(event, topics.FLOODED, 0), event.end).expires == 0:
        return False
    host, prefix = (event.source, event.source_prefix) if at_source else (event.target, event.target_prefix)
    for level in range(targets.WIDEST + 1):
        key = key_of(event, topics.FLOODED, mix(_subject(host, prefix, level), protocol))
        flooded = find(windows.members, key, event.end)
        if flooded.expires != 0 and event.end >= flooded.bucket:
            return True
    return False


@inlined
def _confirms(windows: Windows, tables: Tables, event: Record) -> bool:
    """Report a flood that has waited for replies, if this connection of it has ended without any."""
    if find(windows.members, key_of(event, topics.DOUBTED_FLOODS, 0), event.end).expires == 0:
        return False
    vector = vectors.TCP if events.is_tcp(event) else vectors.vector_of(event)
    if vector != vectors.TCP and _converse(windows, event):
        return False
    for level in range(targets.WIDEST, -1, -1):
        key = _key(event, _subject(event.target, event.target_prefix, level), vector)
        if find(tables.targets, key, event.end).doubted:
            target, second = renewed(tables.targets, key, event, DAY), period_of(event.end, 1.0) - 1
            is_in_time = target.began - MINUTE <= event.end <= target.until + MINUTE
            if (
                is_in_time
                and targets.excess(windows.thresholds, tables.rates, target, event, second, False)[0]
            ):
                target.doubted, load = 0, rates.load_in(windows.thresholds, event)
                _mark(windows, target, event, rates.is_main_source(tables.counters, event, load))
                return True
    return False


@inlined
def _converse(windows: Windows, event: Record) -> bool:
    """Tell whether enough packets ran the other way for the event to be a part of a conversation."""
    back = key_of(event, topics.UDP_PAIRS, mix(event.target, event.source))
    replies = max(rates.find_short_lived(windows.members, back, event).bucket, known(event.packets_received))
    return bool(replies * _PACKETS_A_REPLY >= event.packets_sent)


@inlined
def _explain_others(windows: Windows, tables: Tables, event: Record) -> None:
    """Credit a record's packets to the traffic that they explain, such as the replies to a request."""
    if not (events.is_tcp(event) or events.is_icmp(event)) and event.packets_sent >= _LEAST_REPLIES:
        pair = key_of(event, topics.UDP_PAIRS, mix(event.source, event.target))
        rates.short_lived(windows.members, pair, event).bucket += int(min(event.packets_sent, 1e9))
    vector, amount = vectors.explanation_in(event)
    # Replies must open the counter no later than the packets that they explain.
    if vectors.is_reflection(vector):
        load = rates.load_of(windows.thresholds, 2 * known(event.packets_sent), amount)
    else:
        load = rates.load_of(windows.thresholds, amount, 0.0)
    for at_source in (True, False):
        if amount == 0 or (vector != vectors.TCP and at_source == (vector == vectors.SYN)):
            continue
        host, prefix = (
            (event.source, event.source_prefix) if at_source else (event.target, event.target_prefix)
        )
        for level in range(targets.WIDEST + 1):
            key = _key(event, _subject(host, prefix, level), vector)
            if rates.is_busy(tables.counters, key, event, load):
                rates.add(tables.rates, key, 0, event, -amount)


@inlined
def _meter(windows: Windows, tables: Tables, event: Record, vector: int, explained: float) -> bool:
    """Count the event for its target and both prefixes, and mark it for the widest that is flooded."""
    load, part, seconds = rates.load_in(windows.thresholds, event), 0, 0.0
    flooded = blank = tables.targets.rows[0]
    few = False
    for level in range(targets.WIDEST + 1):
        key = _key(event, _subject(event.target, event.target_prefix, level), vector)
        if not rates.is_busy(tables.counters, key, event, load):
            continue
        second = rates.add(tables.rates, key, part, event, explained)
        target, part = renewed(tables.targets, key, event, DAY), key
        target.figures[targets.VECTOR], target.figures[targets.LEVEL] = vector, level
        targets.learn(target, event, load)
        seconds, packets, size = targets.excess(
            windows.thresholds, tables.rates, target, event, second, seconds > 0
        )
        if seconds:
            targets.extend(target, event, seconds, packets, size)
            targets.doubt(windows, tables.rates, target, event, second)
        if target.began - MINUTE <= event.end <= target.until:
            flooded = blank if target.doubted else target
            few = targets.has_few_sources(tables.rates, target, event, second)
            target.figures[targets.PACKETS] += known(event.packets_sent)
            target.figures[targets.BYTES] += known(event.sent)
            sources = rates.sources_in(rates.row_of(tables.rates, key, second, event))
            target.figures[targets.SOURCES] = max(target.figures[targets.SOURCES], sources)
    is_main = part != 0 and rates.is_main_source(tables.counters, event, load)
    # Each of a few home sources will soon be a main one, unless it is innocent.
    if flooded.key == blank.key or (few and event.flags & events.FROM_HOME and not is_main):
        return False
    _mark(windows, flooded, event, is_main)
    return True


@inlined
def _mark(windows: Windows, target: Record, event: Record, is_main: bool) -> None:
    mark = marks.mark(windows, targets.KIND, target.key, event, limits.STRONG, target.figures)
    mark.first = mark.since = min(target.began, event.start)
    mark.packets, mark.traits = known(event.packets_sent), marks.MAIN_SOURCE * is_main
    # Sources are often forged, so a home address is blamed only if it has sent much of the flood.
    mark.grouping = marks.OWN if is_main and event.flags & events.FROM_HOME else marks.TARGET
    subject = _subject(event.target, event.target_prefix, int(target.figures[targets.LEVEL]))
    for key in (0, mix(subject, event.protocol)):
        flooded = renewed(
            windows.members, key_of(event, topics.FLOODED, key), event, target.until - event.end
        )
        flooded.bucket = int(target.began - MINUTE)

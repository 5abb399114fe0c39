"""Floods by their rate: more packets or bits a second than a host or a prefix asked for, or usually gets.

This reads a router's records as they come, since a connection may wait for minutes until it is whole. Its
loop runs before all others. It keeps a flood's connections from them, as there may be millions.
"""

import math
from typing import Any, NamedTuple

from fedids.core.compiled import compiled, inlined, subroutine
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours import vectors
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import prefix_around
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.state import marks, rates, topics
from fedids.detection.state.tables import Table, find, is_full, key_of, mix, period_of, record, renewed
from fedids.detection.state.windows import FIGURES, Windows, are_full

KIND = marks.kind(topics.VOLUMETRIC, "dos")
# One vector's traffic to a host or a prefix.
TARGET = record(
    ("period", "i8"),
    ("load", "f4"),  # in that period
    ("usual", "f4"),  # the load of a second
    ("suspected", "f8"),  # when it first seemed flooded, while replies could still be on their way
    ("began", "f8"),  # this and the next two are of its latest flood
    ("latest", "f8"),
    ("until", "f8"),
    ("figures", "f4", FIGURES),
)
# The figures. The level is 0 for a host, 1 for a /24 or /48, and 2 for a /16 or /40.
_VECTOR, _LEVEL, _PACKETS, _BYTES, _SECONDS, _SOURCES, _FLOODS = range(7)
_WIDEST, _WIDEST_FLOOR = 2, 10.0
# A flood is on a prefix if its busiest part gets no more than this share.
_MOST_TO_A_PART = 1 / 3
# A flood after this long a pause is another one.
_PAUSE = 15 * MINUTE
# Until the usual rates are known, and for the full packets of a few senders, UDP needs a higher rate.
_LEARNING, _LEARNING_FLOOR, _STREAM_FLOOR = 5 * MINUTE, 10.0, 5.0
_FEW_SOURCES, _FULL_PACKET = 20, 1000
# A download's acknowledgements are few, so it takes this many times the samples to be sure that none came.
_STREAM_SAMPLES = 8
# Two hosts converse if this many packets ran the other way, and at least one for each thousand.
_LEAST_REPLIES, _PACKETS_A_REPLY = 50, 1000
# A rate that is estimated from a sample must lie this far above its floor.
_STANDARD_ERRORS = 3.0
_METERED = events.PLACED | events.UNICAST


class Tables(NamedTuple):
    counters: Table
    rates: Table
    targets: Table


@compiled
def observe(first: int, windows: Windows, counters: Table, rows: Table, targets: Table, batch: Any) -> int:
    """The loop over a batch. It begins at `first`, and gives the place at which it ended or needs room."""
    tables = Tables(counters, rows, targets)
    for row in range(first, len(batch)):
        event = batch[row]
        if event.flags & (_METERED | events.REPEAT) != _METERED:
            continue
        if event.kind == events.TRAFFIC or (event.kind == events.CONNECTION and _is_one_sided(event)):
            if are_full(windows) or is_full(counters) or is_full(rows) or is_full(targets):
                return row
            event.row, event.owner = row, event.target_prefix | 1
            if _is_in_a_flood(windows, tables, event) or event.kind == events.TRAFFIC:
                event.flags &= ~events.UNICAST  # so no other behaviour judges it
    return len(batch)


@inlined
def _is_one_sided(event: Record) -> bool:
    if events.is_tcp(event):
        return vectors.opens_only(event)
    replies = known(event.packets_received)
    return events.is_icmp(event) or not 0 < known(event.packets_sent) <= 2 * replies


@subroutine
def _is_in_a_flood(windows: Windows, tables: Tables, event: Record) -> bool:
    if event.kind == events.CONNECTION and (
        event.flags & (events.JOINED | events.ONGOING) or not event.packets_sent > 0
    ):
        return _belongs_to_a_known_flood(windows, event)
    if event.kind == events.TRAFFIC:
        _explain_others(windows, tables, event)
    vector, explained = vectors.vector_of(event), 0.0
    if vectors.is_reflection(vector):
        explained = vectors.explained_by(vector, 0.0, known(event.received))
        if explained >= event.sent:
            return False
    elif vector == vectors.NONE or (vector not in (vectors.SYN, vectors.ICMP) and _converse(windows, event)):
        return False
    return _meter(windows, tables, event, vector, explained)


@inlined
def _subject(host: int, prefix: int, level: int) -> int:
    return host if level == 0 else mix(prefix >> 8 * (level - 1), level)


@inlined
def _key(event: Record, subject: int, vector: int) -> int:
    return key_of(event, topics.VOLUMETRIC, mix(subject, vector))


@inlined
def _belongs_to_a_known_flood(windows: Windows, event: Record) -> bool:
    """For a connection whose packets were metered as records. One of replies alone flooded its source."""
    if find(windows.members, key_of(event, topics.FLOODED, 0), event.end).expires == 0:
        return False
    backwards = not event.packets_sent > 0
    host, prefix = (event.source, event.source_prefix) if backwards else (event.target, event.target_prefix)
    for level in range(_WIDEST + 1):
        key = key_of(event, topics.FLOODED, mix(_subject(host, prefix, level), event.protocol))
        flooded = find(windows.members, key, event.end)
        if flooded.expires != 0 and event.end >= flooded.bucket:
            return True
    return False


@inlined
def _converse(windows: Windows, event: Record) -> bool:
    back = key_of(event, topics.UDP_PAIRS, mix(event.target, event.source))
    replies = max(rates.find_short_lived(windows.members, back, event).bucket, known(event.packets_received))
    return bool(replies * _PACKETS_A_REPLY >= event.packets_sent)


@inlined
def _explain_others(windows: Windows, tables: Tables, event: Record) -> None:
    if not (events.is_tcp(event) or events.is_icmp(event)) and event.packets_sent >= _LEAST_REPLIES:
        pair = key_of(event, topics.UDP_PAIRS, mix(event.source, event.target))
        rates.short_lived(windows.members, pair, event).bucket += int(min(event.packets_sent, 1e9))
    vector, amount = vectors.explanation_in(event)
    if amount > 0:
        host, prefix = event.source, event.source_prefix
        if vector == vectors.SYN:
            host, prefix = event.target, event.target_prefix
        # Replies must open the counter no later than the packets that they explain.
        if vectors.is_reflection(vector):
            load = rates.load_of(windows.thresholds, 2 * known(event.packets_sent), amount)
        else:
            load = rates.load_of(windows.thresholds, amount, 0.0)
        for level in range(_WIDEST + 1):
            key = _key(event, _subject(host, prefix, level), vector)
            if rates.is_busy(tables.counters, key, event, load):
                rates.add(tables.rates, key, 0, event, -amount)


@inlined
def _meter(windows: Windows, tables: Tables, event: Record, vector: int, explained: float) -> bool:
    """Count the event for its target and both prefixes, and mark it for the widest that is flooded."""
    load, part = rates.load_in(windows.thresholds, event), 0
    flooded = blank = tables.targets.rows[0]
    for level in range(_WIDEST + 1):
        key = _key(event, _subject(event.target, event.target_prefix, level), vector)
        if not rates.is_busy(tables.counters, key, event, load):
            continue
        second = rates.add(tables.rates, key, part, event, explained)
        target, part = renewed(tables.targets, key, event, DAY), key
        target.figures[_VECTOR], target.figures[_LEVEL] = vector, level
        _learn(target, event, load)
        seconds, packets, size = _excess(windows.thresholds, tables.rates, target, event, second)
        if seconds:
            _extend(target, event, seconds, packets, size)
        if target.began - MINUTE <= event.end <= target.until:
            flooded = target
            target.figures[_PACKETS] += known(event.packets_sent)
            target.figures[_BYTES] += known(event.sent)
            sources = rates.sources_in(rates.row_of(tables.rates, key, second, event))
            target.figures[_SOURCES] = max(target.figures[_SOURCES], sources)
    is_main = part != 0 and rates.is_main_source(tables.counters, event, load)
    if flooded.key == blank.key:
        return False
    _mark(windows, flooded, event, is_main)
    return True


@inlined
def _learn(target: Record, event: Record, load: float) -> None:
    """The usual rate is the mean of the last hour or so. A flood takes hours to become a part of it."""
    period = period_of(event.end, rates.SECONDS)
    if period > target.period:
        if target.period:
            was_flooded = max(target.until, target.suspected) >= target.period * rates.SECONDS
            watched = event.watched - (period - target.period - 1) * rates.SECONDS
            pace = rates.SECONDS / (DAY if was_flooded else min(max(watched, rates.SECONDS), HOUR))
            target.usual += pace * (target.load / rates.SECONDS - target.usual)
            idle = (period - target.period - 1) * rates.SECONDS
            target.usual *= (1 - rates.SECONDS / HOUR) ** (idle / rates.SECONDS)
        target.period, target.load = period, 0
    target.load += load


@inlined
def _excess(
    thresholds: Record, table: Table, target: Record, event: Record, second: int
) -> tuple[float, float, float]:
    """The seconds, packets and bytes that show a flood up to this second, or zeros.

    It goes back until it has seen enough, and so takes longer for a weak flood or a coarse sample.
    """
    row, place = rates.row_of(table, target.key, second, event), second % rates.SECONDS
    if rates.load_of(thresholds, row.packets[place], row.bytes[place]) < 1:
        return 0.0, 0.0, 0.0
    vector, earlier = (
        int(target.figures[_VECTOR]),
        rates.row_of(table, target.key, second - rates.SECONDS, event),
    )
    few = max(row.sources, earlier.sources) < _FEW_SOURCES
    full = row.bytes[place] >= _FULL_PACKET * row.packets[place]
    least, least_samples = _floors(thresholds, target, event, few, full)
    packets = size = samples = explained = busiest = 0.0
    for seconds in range(1, rates.SECONDS + 1):
        packets, size = packets + row.packets[place], size + row.bytes[place]
        samples, explained = samples + row.samples[place], explained + row.explained[place]
        busiest += row.busiest[place]
        load = rates.load_of(thresholds, packets, size)
        if samples >= least_samples and load >= least * thresholds.flood_seconds:
            own = 1 - explained / (size if vectors.is_reflection(vector) else packets) - busiest / packets
            margin = min(load * own / least, load / (thresholds.flood_rise * target.usual + 1e-9)) / seconds
            if margin < 1 or busiest > _MOST_TO_A_PART * packets:
                break
            if margin * (1 - _STANDARD_ERRORS / math.sqrt(samples)) >= 1:
                if (few or vector == vectors.QUIC) and _awaits_replies(target, event):
                    break
                return seconds, packets, size
        place = (place - 1) % rates.SECONDS
        if place == rates.SECONDS - 1:
            row = earlier
    return 0.0, 0.0, 0.0


@inlined
def _floors(thresholds: Record, target: Record, event: Record, few: bool, full: bool) -> tuple[float, float]:
    """The load of a second and the samples that a flood needs, from `few` sources or in `full` packets."""
    vector, level = target.figures[_VECTOR], target.figures[_LEVEL]
    least, samples = _WIDEST_FLOOR if level == _WIDEST else 1.0, thresholds.flood_samples
    if vector == vectors.QUIC and few and full:  # a download, whose acknowledgements may take another route
        return math.inf, samples
    if event.watched < _LEARNING and (vector == vectors.QUIC or (vector == vectors.UDP and level > 0)):
        least *= _LEARNING_FLOOR
    if full and (vector == vectors.QUIC or (vector == vectors.UDP and few)):
        samples *= _STREAM_SAMPLES
        least *= _STREAM_FLOOR if few and events.is_inbound(event) else 1.0
    return least, samples


@inlined
def _awaits_replies(target: Record, event: Record) -> bool:
    """A long record's replies are in another, which has surely come only by the time of the next one."""
    lasted, vector = event.end - event.start, target.figures[_VECTOR]
    if event.kind != events.TRAFFIC or lasted < 1 or vector in (vectors.SYN, vectors.ICMP):
        return False
    if event.start > max(target.suspected, target.until) + 2 * MINUTE:
        target.suspected = event.end
    return bool(event.end - target.suspected < min(lasted, MINUTE) / 2)


@inlined
def _extend(target: Record, event: Record, seconds: float, packets: float, size: float) -> None:
    """Begin a flood at the event, or prolong the one that goes on. The caller adds the event itself."""
    figures, lasted = target.figures, event.end - event.start
    if event.start > target.until + _PAUSE:
        figures[_FLOODS] = figures[_FLOODS] + 1 if event.start < target.until + DAY / 2 else 1
        figures[_PACKETS] = figures[_BYTES] = figures[_SECONDS] = figures[_SOURCES] = 0
        target.began = min(event.start, event.end - seconds + 1)
    if event.start > target.until:
        # The first of the seconds is seldom a whole one, nor is the last.
        span = max(lasted, seconds - 1, event.end % 1 if seconds == 1 else 0.0)
        scale = max(lasted / seconds, 1.0)
        figures[_PACKETS] += max(packets * scale - known(event.packets_sent), 0)
        figures[_BYTES] += max(size * scale - known(event.sent), 0)
        figures[_SECONDS] += span
        target.latest = event.end
    figures[_SECONDS] += max(event.end - target.latest, 0)
    target.latest = max(target.latest, event.end)
    target.until = max(target.until, event.end + 2 * seconds + 2)


@inlined
def _mark(windows: Windows, target: Record, event: Record, is_main: bool) -> None:
    mark = marks.mark(windows, KIND, target.key, event, limits.STRONG, target.figures)
    mark.first = mark.since = min(target.began, event.start)
    mark.packets, mark.traits = known(event.packets_sent), marks.MAIN_SOURCE * is_main
    # Sources are often forged, so a home address is blamed only if it has sent much of the flood.
    mark.grouping = marks.OWN if is_main and event.flags & events.FROM_HOME else marks.TARGET
    subject = _subject(event.target, event.target_prefix, int(target.figures[_LEVEL]))
    for key in (0, mix(subject, event.protocol)):
        flooded = renewed(
            windows.members, key_of(event, topics.FLOODED, key), event, target.until - event.end
        )
        flooded.bucket = int(target.began - MINUTE)


def _victim(figures: Any, address: str) -> str:
    for _ in range(round(figures[_LEVEL])):
        address = prefix_around(address) or address
    return address


def describe(facts: Facts) -> Description:
    figures = facts.figures
    vector, seconds, sources = round(figures[_VECTOR]), max(figures[_SECONDS], 1), figures[_SOURCES]
    bits, packets, floods = (
        8 * figures[_BYTES] / seconds,
        figures[_PACKETS] / seconds,
        round(figures[_FLOODS]),
    )
    senders = "over 1,000 sources" if sources > 1000 else f"about {sources:,.0f} sources"
    port = f" on UDP port {vector}" if vector in vectors.REFLECTORS else ""
    text = (
        f"{vectors.title_of(vector)} against {_victim(figures, facts.dst_ip)}: {wording.bit_rate(bits)} and "
        f"{wording.rounded(packets)} packets a second for {wording.span(seconds)}, "
        f"from {senders if sources >= 1.5 else 'one source'}{port}"
    )
    if floods > 1:
        text += f"; it is the latest of {floods:,} such floods"
    numbers = {"bits_a_second": round(bits), "packets_a_second": round(packets), "packets": figures[_PACKETS]}
    return Description(text, numbers=numbers | {"floods": floods}, title=vectors.title_of(vector))


BEHAVIOUR = Behaviour("flood", "Flood", KIND, describe, ("target", "protocol"), events.FAILED, victim=_victim)

"""Deciding whether one vector's traffic to a host or a prefix is a flood, and keeping that flood's totals."""

import math

from fedids.core.compiled import inlined
from fedids.detection.detectors.behaviours.volumetric import vectors
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.state import marks, rates
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, key_of, period_of, record, renewed
from fedids.detection.state.tables.windows import FIGURES, Windows

KIND = marks.kind(topics.VOLUMETRIC, "dos")
TARGET = record(
    ("period", "i8"),
    ("load", "f4"),  # the load in that period
    ("usual", "f4"),  # the usual load of a second
    ("busy_since", "f8"),  # when its traffic began, after a pause
    ("last", "f8"),
    ("began", "f8"),  # this and the next two are of its latest flood
    ("latest", "f8"),
    ("until", "f8"),
    ("doubted", "f8"),  # since when that flood has waited for replies that would explain it, or zero
    ("figures", "f4", FIGURES),
)
# These are the figures. The level is 0 for a host, 1 for a /24 or /48, and 2 for a /16 or /40.
VECTOR, LEVEL, PACKETS, BYTES, SECONDS, SOURCES, FLOODS = range(7)
WIDEST, _WIDEST_FLOOR = 2, 10.0
# A flood is on a prefix if its busiest part gets no more than this share.
_MOST_TO_A_PART = 1 / 3
# A flood after this long a pause is another one.
_PAUSE = 15 * MINUTE
# Until the usual rates are known, and for the full packets of a few senders, UDP needs a higher rate.
_LEARNING, _LEARNING_FLOOR, _STREAM_FLOOR = 5 * MINUTE, 10.0, 5.0
_FEW_SOURCES, FULL_PACKET = 20, 1000
# Small UDP packets from many sources are a flood from this load on, even if their target answers them.
_ANSWERED_FLOOR = 5.0
# A download's acknowledgements are few, so it takes this many times the samples to be sure that none came.
_STREAM_SAMPLES = 8
# A rate that is estimated from a sample must lie this far above its floor.
_STANDARD_ERRORS = 3.0
# No rate is measured over fewer seconds than this.
_SHORTEST = 0.5


@inlined
def learn(target: Record, event: Record, load: float) -> None:
    """Update the target's usual rate, which is the mean of about an hour. A flood takes hours to raise it."""
    period = period_of(event.end, rates.SECONDS)
    if period > target.period:
        if target.period:
            was_flooded = target.until >= target.period * rates.SECONDS
            watched = event.watched - (period - target.period - 1) * rates.SECONDS
            pace = rates.SECONDS / (DAY if was_flooded else min(max(watched, rates.SECONDS), HOUR))
            target.usual += pace * (target.load / rates.SECONDS - target.usual)
            idle = (period - target.period - 1) * rates.SECONDS
            target.usual *= (1 - rates.SECONDS / HOUR) ** (idle / rates.SECONDS)
        target.period, target.load = period, 0
    if event.start > target.last + 2:
        target.busy_since = event.start
    target.last = max(target.last, event.end)
    target.load += load


@inlined
def excess(
    thresholds: Record, table: Table, target: Record, event: Record, second: int, has_flooded_part: bool
) -> tuple[float, float, float]:
    """Return the seconds, packets and bytes that show a flood up to this second, or zeros if there is none.

    It goes back in time until it has seen enough, which is further for a weak flood or a coarse sample.
    """
    row, place = rates.row_of(table, target.key, second, event), second % rates.SECONDS
    # A packet's own second has only partly passed, unless the log's clock has whole seconds.
    passed = event.end % 1 if event.end == event.start and event.end % 1 else 1.0
    if rates.load_of(thresholds, row.packets[place], row.bytes[place]) < passed:
        return 0.0, 0.0, 0.0
    vector, few = int(target.figures[VECTOR]), has_few_sources(table, target, event, second)
    full = row.bytes[place] >= FULL_PACKET * row.packets[place]
    least, least_samples = _floors(thresholds, target, event, few, full)
    least = min(least, 1.0) if has_flooded_part else least
    is_query_flood = vector == vectors.UDP and not (few or full or target.figures[LEVEL])
    is_query_flood &= events.is_inbound(event) and event.watched >= _LEARNING
    packets = size = samples = explained = busiest = 0.0
    for seconds in range(1, rates.SECONDS + 1):
        packets, size = packets + row.packets[place], size + row.bytes[place]
        samples, explained = samples + row.samples[place], explained + row.explained[place]
        busiest += row.busiest[place]
        load = rates.load_of(thresholds, packets, size)
        if samples >= least_samples and load >= least * thresholds.flood_seconds:
            own = 1 - explained / (size if vectors.is_reflection(vector) else packets) - busiest / packets
            own = max(own, is_query_flood / _ANSWERED_FLOOR)
            margin = min(load * own / least, load / (thresholds.flood_rise * target.usual + 1e-9))
            # Nor is the first second a whole one, if the traffic began in it.
            span, busy = seconds - 1 + passed, event.end - target.busy_since
            margin /= max(busy if max(span - 1, 0) < busy < span else span, _SHORTEST)
            if margin < 1 or busiest > _MOST_TO_A_PART * packets:
                break
            if margin * (1 - _STANDARD_ERRORS / math.sqrt(samples)) >= 1:
                return seconds, packets, size
        place = (place - 1) % rates.SECONDS
        if place == rates.SECONDS - 1:
            row = rates.row_of(table, target.key, second - seconds, event)
    return 0.0, 0.0, 0.0


@inlined
def _floors(thresholds: Record, target: Record, event: Record, few: bool, full: bool) -> tuple[float, float]:
    """Return the load of a second and the samples that a flood needs.

    `few` says that it has few sources, and `full` that its packets are full ones.
    """
    vector, level = target.figures[VECTOR], target.figures[LEVEL]
    least, samples = _WIDEST_FLOOR if level == WIDEST else 1.0, thresholds.flood_samples
    # These may be one direction of a transfer whose other direction takes another route.
    if few and (vector == vectors.TCP or (vector == vectors.QUIC and full)):
        return math.inf, samples
    if event.watched < _LEARNING and (
        vector in (vectors.QUIC, vectors.TCP) or (vector == vectors.UDP and level > 0)
    ):
        least *= _LEARNING_FLOOR
    if full and (vector == vectors.QUIC or (vector == vectors.UDP and few)):
        samples *= _STREAM_SAMPLES
        least *= _STREAM_FLOOR if few and events.is_inbound(event) else 1.0
    return least, samples


@inlined
def has_few_sources(table: Table, target: Record, event: Record, second: int) -> bool:
    earlier = rates.row_of(table, target.key, second - rates.SECONDS, event)
    return bool(max(rates.row_of(table, target.key, second, event).sources, earlier.sources) < _FEW_SOURCES)


@inlined
def doubt(windows: Windows, table: Table, target: Record, event: Record, second: int) -> None:
    """Hold a new flood back until its next record or its connection, if the target may have asked for it.

    The replies to a long record are in another record, which may come later.
    """
    lasted, vector = event.end - event.start, target.figures[VECTOR]
    may_be_asked_for = vector in (vectors.QUIC, vectors.TCP) or (
        vector in (vectors.UDP, vectors.FRAGMENTS) and has_few_sources(table, target, event, second)
    )
    is_early = (
        event.kind == events.TRAFFIC and lasted >= 1 and event.end - target.doubted < min(lasted, MINUTE) / 2
    )
    if may_be_asked_for and is_early:
        renewed(windows.members, key_of(event, topics.DOUBTED_FLOODS, 0), event, HOUR)
    else:
        target.doubted = 0


@inlined
def extend(target: Record, event: Record, seconds: float, packets: float, size: float) -> None:
    """Begin a flood at the event, or prolong the one that goes on. The caller adds the event itself."""
    figures, lasted = target.figures, event.end - event.start
    if event.start > target.until + (2 * MINUTE if target.doubted else _PAUSE):
        figures[FLOODS] = (figures[FLOODS] - (target.doubted > 0)) * (
            event.start < target.until + DAY / 2
        ) + 1
        figures[PACKETS] = figures[BYTES] = figures[SECONDS] = figures[SOURCES] = 0
        target.began, target.doubted = min(event.start, event.end - seconds + 1), event.end
    if event.start > target.until:
        # The first of the seconds is seldom a whole one, nor is the last.
        span = max(lasted, seconds - 1, event.end % 1 if seconds == 1 else 0.0)
        scale = max(lasted / seconds, 1.0)
        figures[PACKETS] += max(packets * scale - known(event.packets_sent), 0)
        figures[BYTES] += max(size * scale - known(event.sent), 0)
        figures[SECONDS] += span
        target.latest = event.end
    figures[SECONDS] += max(event.end - target.latest, 0)
    target.latest = max(target.latest, event.end)
    target.until = max(target.until, event.end + 2 * seconds + 2)

"""What the engine learns of each sensor: its clock, which flows it repeats, and whether it sees replies."""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.ingest.ports import TCP
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.state.tables import timelines, topics
from fedids.detection.state.tables.hash_table import (
    Table,
    entry,
    fetch_entry,
    fetch_slot,
    is_full,
    key_of,
    mix,
    record,
)

_PAIRS, _WAYS = 16, 4
SENSOR = record(
    ("clock", "f8"),  # it follows the median of the latest ends
    ("pairs", "i8", _PAIRS),  # hashes of the latest pairs of hosts that showed whether it sees replies
    ("targets", "i8", 3),  # the latest distinct targets of the pairs without a reply
    ("judged", "i8"),
    ("silent", "f4"),  # the share of recent pairs without a reply
    ("one_way", "?"),
)
# The latest flows of all sensors lie in a fixed number of buckets, like a set-associative cache. Each way of
# a bucket holds one sensor's run of flows with the same addresses and ports. Times are in sixteenths of a
# second, and wrap around.
RECENT = record(
    ("flow", "i4", _WAYS),
    ("sensor", "u4", _WAYS),
    ("first", "i4", _WAYS),
    ("last", "i4", _WAYS),
    ("slack", "u1", _WAYS),  # how near another sensor's flow must be
    ("unmatched", "i2", _WAYS),  # the run's flows that no other sensor has reported
    ("matched", "u1", _WAYS),
    ("next", "u1"),
)
_TICKS = 16
# Two sensors' clocks, and their ideas of when a flow began, may differ by this much.
_SAME_FLOW = 3 * _TICKS
# No TCP connection goes on for this many packets without a reply. A scan's are unanswered too, but short.
_LONG = 8
_LEAST_PAIRS, _RECENT_PAIRS = 6, 32
# A sensor is taken for one-way at the first share of pairs and cleared at the second, so that it cannot flap.
_ONE_WAY = (0.9, 0.5)


def horizons(sensors: np.ndarray) -> dict[int, float]:
    """Return for each timeline the time before which no more events are expected, by its slowest sensor."""
    found = {}
    for timeline in np.unique(sensors["timeline"]).tolist():
        clocks = sensors["clock"][sensors["timeline"] == timeline]
        found[timeline] = clocks[clocks >= clocks.max() - limits.CALLS_LAST].min() - limits.ALLOWANCE
    return found


@compiled
def observe(first: int, lines: Table, sensors: Table, recent: Table, buckets: int, batch: Any) -> int:
    """Give each event its timeline, and flag it if it is a repeat or its sensor sees no replies."""
    current = timelines.latest_used(lines)
    for row in range(first, len(batch)):
        if is_full(lines) or is_full(sensors) or is_full(recent):
            return row
        fetch_slot(recent, _flow_of(batch[min(row + 16, len(batch) - 1)]) & (buckets - 1))
        fetch_entry(recent, _flow_of(batch[min(row + 8, len(batch) - 1)]) & (buckets - 1), 112)
        event = batch[row]
        if not event.flags & events.PLACED:
            continue
        current = timelines.place(lines, current, event)
        # The other kinds only name flows, which a second copy does no harm to.
        if events.ANSWER <= event.kind <= events.LEASE:
            continue
        if event.kind != events.USE and event.kind != events.ACTION and _is_repeat(recent, buckets, event):
            event.flags |= events.REPEAT
        sensor = entry(sensors, key_of(event, topics.ONLY, event.sensor), event, -np.inf)
        if sensor.expires == 0:
            sensor.clock = event.end
        sensor.clock += min(max(event.end - sensor.clock, -10 * MINUTE), 10 * MINUTE)
        sensor.expires = sensor.clock + limits.CALLS_LAST + DAY
        if event.kind == events.CONNECTION:
            _check_direction(sensor, event)
    return len(batch)


@inlined
def _flow_of(event: Record) -> int:
    return mix(event.conversation ^ event.name, event.src_port + ((event.kind == events.TRAFFIC) << 20))


@inlined
def _is_repeat(recent: Table, buckets: int, event: Record) -> bool:
    """Tell whether another sensor has reported this flow, and note it for the next one if not."""
    key = _flow_of(event)
    bucket = entry(recent, key & (buckets - 1), event, -np.inf)
    bucket.expires = event.end + DAY
    flow, time = np.int32(key >> 32), np.int32(int(event.start * _TICKS))
    way = 0
    while way < _WAYS and bucket.flow[way] != flow:
        way += 1
    if event.flags & events.ONGOING:  # it leaves no trace, and repeats only what another sensor has finished
        is_others = way < _WAYS and bucket.sensor[way] != event.sensor
        return bool(is_others and abs(np.int32(time - bucket.last[way])) <= _SAME_FLOW)
    if way == _WAYS:
        way, bucket.next = bucket.next, (bucket.next + 1) % _WAYS
    else:
        early, late = np.int32(bucket.first[way] - time), np.int32(time - bucket.last[way])
        if bucket.sensor[way] == event.sensor:
            # Pings and floods repeat with the same ports, so a match must be nearer than the next repeat.
            bucket.slack[way] = min(abs(late) // 2, _SAME_FLOW)
            bucket.unmatched[way] = min(bucket.unmatched[way] + 1, 30_000)
            bucket.first[way] -= max(early, 0)
            bucket.last[way] += max(late, 0)
            return False
        follows = bucket.matched[way] and bucket.unmatched[way] > 0
        if max(early, late) <= (_SAME_FLOW if follows else bucket.slack[way]):
            bucket.matched[way], bucket.unmatched[way] = True, max(bucket.unmatched[way] - 1, 0)
            return True
    bucket.flow[way], bucket.sensor[way], bucket.first[way], bucket.last[way] = flow, event.sensor, time, time
    bucket.slack[way], bucket.unmatched[way], bucket.matched[way] = _SAME_FLOW, 1, False
    return False


@inlined
def _check_direction(sensor: Record, event: Record) -> None:
    """Learn whether the sensor sees only one direction. If so, none of its flows counts as failed."""
    sent, received = event.packets_sent, event.packets_received
    silent = event.protocol == TCP and (
        (sent >= _LONG and received == 0) or (received >= _LONG and sent == 0)
    )
    if silent or (sent > 0 and received > 0):
        pair = mix(event.source, event.target)
        if sensor.pairs[pair % _PAIRS] != pair:
            sensor.pairs[pair % _PAIRS] = pair
            sensor.judged += 1
            sensor.silent += (silent - sensor.silent) / min(sensor.judged, _RECENT_PAIRS)
            if silent and event.target != sensor.targets[0] and event.target != sensor.targets[1]:
                sensor.targets[2] = sensor.targets[1]
                sensor.targets[1] = sensor.targets[0]
                sensor.targets[0] = event.target
            if sensor.silent >= _ONE_WAY[0] and sensor.judged >= _LEAST_PAIRS and sensor.targets[2] != 0:
                sensor.one_way = True
            elif sensor.silent < _ONE_WAY[1]:
                sensor.one_way = False
    if sensor.one_way:
        event.flags = event.flags & ~events.FAILED | events.ONE_WAY
        event.received = event.packets_received = np.nan

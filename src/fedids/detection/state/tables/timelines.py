"""Events whose times lie near one another form a *timeline*, and each timeline has its own summaries.

So a sensor with a wrong clock, or a row with a wrong date, cannot make the others' summaries look old. The
summaries have no clock other than the events' times. A log that resumes after a long pause begins a new
timeline.
"""

import numpy as np

from fedids.core.compiled import inlined, subroutine
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import HOUR, MINUTE
from fedids.detection.peers import signs
from fedids.detection.state.tables.hash_table import USED, Table, entry, record

TIMELINE = record(
    ("latest", "f8"),  # the end of its last event
    ("latest_flow", "f8"),
    ("began", "f8"),  # when a sensor first saw any of it
    ("origin", "f8"),  # when the earliest timeline before it began
    ("events", "i8"),
    ("used", "i8"),  # the number of its last event, among those of all timelines
)
_MOST, _STRAY = 64, 10
_APART = limits.CALLS_LAST


@subroutine
def latest_used(timelines: Table) -> int:
    """Return the row number of the last event's timeline, or 0."""
    best = 0
    for number in range(1, timelines.counts[USED]):
        if timelines.rows[number].used > timelines.rows[best].used:
            best = number
    return best


@inlined
def place(timelines: Table, current: int, event: Record) -> int:
    """Put the event on its timeline, and return that timeline's row number. `current` is the last event's."""
    used = timelines.rows[current].used + 1
    if current == 0 or not abs(event.end - timelines.rows[current].latest) <= HOUR:
        current = _choose(timelines, event)
    timeline = timelines.rows[current]
    timeline.latest, timeline.used = event.end, used
    if event.kind == events.CONNECTION:
        timeline.latest_flow = event.end
    elif event.kind == events.CLAIM and event.start < timeline.latest_flow - MINUTE:
        event.signs |= signs.LATE
    timeline.events += 1
    timelines.changed[current] = True
    event.timeline = timeline.timeline
    # A host's log may reach back much further than any sensor's, and shows nothing of the traffic then.
    if timeline.began == np.inf and event.kind != events.ACTION:
        timeline.began, timeline.origin = event.end, min(timeline.origin, event.end)
    event.watched, event.watched_in_all = event.start - timeline.began, event.start - timeline.origin
    if timeline.events < _STRAY and event.kind != events.USE:
        event.flags |= events.STRAY
    return current


@subroutine
def _choose(timelines: Table, event: Record) -> int:
    """Return the busiest timeline near the event, or else a new one, which may replace the least useful."""
    rows, best, worst, origin, newest = timelines.rows, 0, 1, np.inf, 0
    for number in range(1, timelines.counts[USED]):
        row = rows[number]
        if abs(event.end - row.latest) <= _APART and row.events > rows[best].events:
            best = number
        if row.used + 1e4 * min(row.events, 1000) < rows[worst].used + 1e4 * min(rows[worst].events, 1000):
            worst = number
        if row.events >= _STRAY and row.latest < event.end:
            origin = min(origin, row.origin)
        newest = max(newest, row.timeline)
    if best:
        return best
    if timelines.counts[USED] <= _MOST:
        worst = timelines.counts[USED]
        entry(timelines, worst, event, 0.0).expires = np.inf
    row = rows[worst]
    row.timeline, row.began, row.origin, row.events = newest + 1, np.inf, origin, 0
    row.latest_flow = 0
    return worst

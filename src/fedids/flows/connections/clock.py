"""Measures how much time has passed in a log.

That decides when a connection is emitted, but not which records belong to it. Each sensor has its own time,
and the log's clock follows whichever advances fastest.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined
from fedids.flows.connections.entries import TOTALS, Row

SENSOR = np.dtype(
    [
        ("latest", "f8"),  # the latest start of its records
        ("reading", "f8"),  # what that is on the log's clock
        ("timeout", "f8"),  # its active timeout, as far as records without a duration have shown it, or 0
        ("behind", "i4"),  # how many records in a row have been far earlier
        ("is_known", "?"),
    ],
    align=True,
)
SENSORS = 1 << 12

FIRST_LATENESS = 3600.0
"""The seconds by which records are assumed to be out of order, until a few thousand have shown otherwise."""
# The estimate of lateness rises and falls by these factors, so that one record in twenty exceeds it.
_RISE, _FALL = 1.1, 1.1 ** (-1 / 19)
# A longer step may be a wrong date, and so counts as only a short one.
_LONGEST_STEP, _DOUBTED_STEP = 3600.0, 10.0
_BEHIND_UNTIL_BELIEVED = 64


@inlined
def advance(state: Row, sensors: Any, record: Row) -> None:
    time = record.end if record.traits & TOTALS else record.start
    if np.isnan(time):
        return
    sensor = sensors[record.sensor % SENSORS]
    if not sensor.is_known or sensor.behind >= _BEHIND_UNTIL_BELIEVED:
        sensor.latest, sensor.reading, sensor.is_known = record.end, state.clock, True
    late = sensor.latest - record.end
    state.lateness = max(state.lateness * (_RISE if late > state.lateness else _FALL), 1.0)
    sensor.behind = sensor.behind + 1 if late > _LONGEST_STEP + 2 * state.lateness else 0
    step = time - sensor.latest
    if step > 0:
        sensor.latest = time
        sensor.reading = state.clock + _DOUBTED_STEP if step > _LONGEST_STEP else sensor.reading + step
        state.clock = max(state.clock, sensor.reading)
    # The clock goes by starts, since a log may be in their order. So it can be behind this record's end.
    state.present = state.clock + min(max(record.end - sensor.latest, 0.0), _LONGEST_STEP)

"""Laying out the small pictures of an incident's evidence. Positions are percentages, to fit any screen."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import median
from typing import Self

from fedids.core.times import utc
from fedids.detection.incidents.cases import Stage
from fedids.detection.incidents.hosts import Event
from fedids.detection.incidents.incident import Evidence

_FEWEST_FLOWS, _BARS = 4, 40
# Times are kept to a tenth of a second, so shorter gaps show no rhythm.
_SHORTEST_GAP, _SHORTEST_RHYTHM = 0.1, 1.0
_GAPS = {0.1: "0.1 s", 1: "1 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86_400: "1 day"}
_SIZES = {10.0**power: f"{10 ** (power % 3)} {('B', 'kB', 'MB', 'GB')[power // 3]}" for power in range(11)}


@dataclass(frozen=True)
class TimeAxis:
    first: datetime
    last: datetime

    @classmethod
    def around(cls, events: Sequence[Event | Stage]) -> Self:
        return cls(min(event.first for event in events), max(event.last for event in events))

    def at(self, time: datetime) -> float:
        return (
            round(100 * ((time - self.first) / (self.last - self.first)), 2) if self.last > self.first else 0
        )


@dataclass(frozen=True)
class Picture:
    """A picture of flows over time. It has `dots` for the gap before each flow, or `bars` that count them."""

    axis: TimeAxis
    lines: dict[str, float]
    dots: Sequence[tuple[float, float]] = ()
    bars: Sequence[tuple[float, float]] = ()
    bar_width: float = 100 / _BARS


def picture_of(times: Sequence[float]) -> Picture | None:
    """Draw the gaps between flows, so that a beacon's dots lie on a level line.

    Very fast flows are counted.
    """
    times = sorted(times)
    if len(times) < _FEWEST_FLOWS or times[0] == times[-1]:
        return None
    moments = [utc(time) for time in times]
    axis = TimeAxis(moments[0], moments[-1])
    gaps = [max(later - earlier, _SHORTEST_GAP) for earlier, later in pairwise(times)]
    if median(gaps) < _SHORTEST_RHYTHM:
        counts = Counter(min(int(axis.at(moment) * _BARS / 100), _BARS - 1) for moment in moments)
        most = max(counts.values())
        bars = [(100 * place / _BARS, round(100 * count / most, 1)) for place, count in counts.items()]
        return Picture(axis, {"0": 0, f"{most}": 100}, bars=bars)
    return _dots(axis, moments[1:], gaps, _GAPS)


def picture_of_sizes(item: Evidence) -> Picture | None:
    """Draw the bytes that each of a finding's flows sent, if those are known."""
    if len(item.sizes) < _FEWEST_FLOWS or len(item.sizes) != len(item.times):
        return None
    moments = [utc(time) for time in item.times]
    return _dots(TimeAxis(min(moments), max(moments)), moments, item.sizes, _SIZES)


def _dots(
    axis: TimeAxis, moments: Sequence[datetime], values: Sequence[float], levels: Mapping[float, str]
) -> Picture:
    """Place the values on a logarithmic scale, between the nearest of the named levels."""
    low = max((level for level in levels if level < min(values)), default=min(levels))
    high = min((level for level in levels if level > max(values)), default=max(values))

    def height(value: float) -> float:
        return round(100 * math.log(value / low) / math.log(high / low), 1)

    lines = {name: height(level) for level, name in levels.items() if low <= level <= high}
    return Picture(axis, lines, [(axis.at(at), height(one)) for at, one in zip(moments, values, strict=True)])

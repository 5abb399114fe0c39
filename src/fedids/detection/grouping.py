"""Deciding which incident a flagged flow belongs to.

Flows are placed a cell at a time: those of one source and family that end in one ten-minute period, and began
in one. A cell joins the nearest incident of its source and family within two hours, earlier or later, so late
rows find their incident. The time that a long connection was open counts as no pause.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import polars as pl

from fedids.detection.incidents import Role

PERIOD = 600_000_000  # microseconds
PERIODS_AN_HOUR = 6
PERIODS_A_DAY = 144
REMEMBERED = 50_000
# Well over an hour, or an hourly job or beacon that runs a little late would open a new incident each time.
_LONGEST_PAUSE = 2 * PERIODS_AN_HOUR

# A flood from spoofed sources must not become a flood of incidents. Past these numbers in an hour, a family's
# further sources share one incident: that of their common target, or else that of "many hosts".
_SOURCES_A_TARGET = 5
_SOURCES_A_FAMILY = 100

_FIRST = attrgetter("first")


@dataclass(eq=False)
class Span:
    """An incident's place in time, in periods. `peer` and `hour` are those of the cell that opened it."""

    family: str
    role: Role
    host: str | None
    peer: str | None
    hour: int
    first: int
    last: int
    id: str = ""


def cells_of(flagged: pl.DataFrame) -> pl.DataFrame:
    """A row for each cell, in order of arrival. `peer` is the destination, if all its flows share one."""
    peer, times = pl.col("dst_ip"), ("began", "period")
    return (
        flagged.group_by("family", "src_ip", *times, maintain_order=True)
        .agg(pl.col("strength").max(), peer=peer.min(), other=peer.max(), rows=pl.col("at"))
        .select("family", "src_ip", pl.when(peer=pl.col("other")).then("peer"), *times, "strength", "rows")
    )


class Grouper:
    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.opened = 0
        self._remember(spans)

    def place(self, family: str, source: str | None, peer: str | None, began: int, period: int) -> Span:
        """The span that takes this cell: a new one has no id yet."""
        hour = period // PERIODS_AN_HOUR
        role: Role = "source"
        host = source
        span = self._join(family, role, host, began, period)
        if span is None and peer is not None:
            span = self._join(family, "target", peer, began, period)
        if span is None and self._sources[family, hour] >= _SOURCES_A_FAMILY:
            role, host = "many", None
            span = self._join(family, role, host, began, period)
        elif span is None and peer is not None and self._sources[family, hour, peer] >= _SOURCES_A_TARGET:
            role, host = "target", peer
        if span is None:
            span = Span(family, role, host, peer, hour, period, period)
            self._add(span)
            self.opened += 1
        self._recent.pop(span, None)
        self._recent[span] = None
        if len(self._recent) > 2 * REMEMBERED:
            self._remember(list(self._recent)[-REMEMBERED:])
        return span

    def _join(self, family: str, role: Role, host: str | None, began: int, period: int) -> Span | None:
        spans = self._spans.get((family, role, host))
        if spans is None:
            return None
        after = bisect_right(spans, period, key=_FIRST)
        neighbours = spans[max(after - 1, 0) : after + 1]
        for span in sorted(neighbours, key=lambda s: max(s.first - period, period - s.last)):
            first, last = min(span.first, period), max(span.last, period)
            # An incident ends after a day at most, so that a host that never goes quiet is reported again.
            if max(span.first - period, began - span.last) <= _LONGEST_PAUSE and last - first < PERIODS_A_DAY:
                span.first, span.last = first, last
                return span
        return None

    def _add(self, span: Span) -> None:
        insort(self._spans.setdefault((span.family, span.role, span.host), []), span, key=_FIRST)
        self._recent[span] = None
        self._sources.update([(span.family, span.hour), (span.family, span.hour, span.peer)])

    def _remember(self, spans: Iterable[Span]) -> None:
        self._spans: dict[tuple[str, Role, str | None], list[Span]] = {}
        self._recent: dict[Span, None] = {}
        self._sources: Counter[tuple[object, ...]] = Counter()
        for span in spans:
            self._add(span)

"""Deciding which incident a finding's flows belong to.

Flows are placed a cell at a time: those of one source and family that end in one ten-minute period, and began
in one. A cell joins the nearest incident of its source and family within two hours, earlier or later, so late
rows find their incident. The time that a long connection was open counts as no pause, and nor does the time
between two flows of one behaviour.
"""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import get_args

import numpy as np
import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.detector import Finding, Grouping
from fedids.detection.groups import Groups
from fedids.detection.incidents import Role
from fedids.detection.incidents.periods import PERIOD, PERIODS_A_DAY, PERIODS_AN_HOUR, Span

# Well over an hour, or an hourly job or beacon that runs a little late would open a new incident each time.
_LONGEST_PAUSE = 2 * PERIODS_AN_HOUR

# Many outside sources must not make many incidents. Past these numbers in 24 hours, a family's further
# sources share one incident: that of their common target, or else that of "many hosts". Places are kept free
# for the sources of strong findings.
_SOURCES_A_TARGET, _STRONG_SOURCES_A_TARGET, _STRONG = 3, 7, 2.0
_SOURCES_A_FAMILY, _SCANNERS = 100, 5
# A source with fewer flows than this in a cell, and none of them answered, may be forged.
_REAL_SOURCE = 3

_GROUPINGS = pl.Enum(get_args(Grouping))
_FIRST = attrgetter("first")
_COLUMNS = (
    *("serial", "start", "end", "src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid", "sensor"),
    *("answered", "packets_sent", "received", "packets_received", "from_home", "to_home"),
)


def flows_of(findings: Sequence[Finding]) -> pl.DataFrame:
    """All the findings' flows, each with the number of its `finding`, and the periods that place it."""
    defaults = {"score": pl.lit(1.0, pl.Float32), "rank": pl.lit(1.0, pl.Float32), "new": pl.lit(True)}

    def given(finding: Finding) -> list[str]:
        return sorted(defaults.keys() & finding.flows.columns)

    tables = []
    for names, alike in groupby(findings, given):
        table = pl.concat(
            [finding.flows[[*_COLUMNS, *names]] for finding in alike], how="vertical_relaxed"
        ).rechunk()
        tables.append(table.with_columns(**{k: v for k, v in defaults.items() if k not in names}))
    flows = pl.concat(tables, how="diagonal_relaxed", rechunk=True)
    about = pl.DataFrame(
        [
            (one.family, one.grouping, one.strength >= _STRONG, one.least_flows is not None)
            for one in findings
        ],
        {"family": pl.Categorical, "grouping": _GROUPINGS, "strong": pl.Boolean, "alone": pl.Boolean},
        orient="row",
    ).with_row_index("finding")
    groups = Groups(np.array([finding.flows.height for finding in findings]))
    flows = flows.hstack(about[groups.spread(np.arange(len(findings), dtype=np.uint32))])
    start, end = flows["start"].to_numpy(), flows["end"].to_numpy()
    if not about["alone"].all():
        order = groups.order(end)
        before = np.empty_like(end)
        before[order[1:]] = end.take(order[:-1])
        before[order[groups.starts[groups.sizes > 0]]] = np.inf
        start = np.where(flows["alone"].to_numpy(), start, np.minimum(start, before))
    return flows.with_columns(
        **{name: pl.col(name).fill_null(value) for name, value in defaults.items()},
        # Sensors write a flow when it ends, so ends arrive nearly in order where starts do not.
        began=(pl.lit(pl.Series(start)) // PERIOD).cast(pl.Int64),
        period=(pl.col("end") // PERIOD).cast(pl.Int64),
    )


def cells_of(flows: pl.DataFrame) -> pl.DataFrame:
    """A row for each cell: the arguments of `Grouper.place`, its highest `rank`, and its `rows`."""
    peer, grouping = pl.col("dst_ip"), pl.col("grouping")
    source = pl.when(grouping.is_in(["usual", "own"])).then("src_ip")
    real = pl.col("answered").any() | (pl.len() >= _REAL_SOURCE) | ~pl.col("alone").all()
    return (
        flows.with_row_index("rows")
        .group_by("family", source, "began", "period", "grouping", "strong", maintain_order=True)
        .agg(
            "rows",
            pl.col("rank").max(),
            peer=peer.min(),
            other=peer.max(),
            own=pl.col("from_home").any() & real,
        )
        .select(
            pl.col("family").cast(pl.String),
            "src_ip",
            pl.when(peer=pl.col("other")).then("peer"),
            "began",
            "period",
            pl.when(pl.col("own") & (grouping == "usual"))
            .then(pl.lit("own", _GROUPINGS))
            .otherwise(grouping)
            .cast(pl.String)
            .alias("grouping"),
            "strong",
            "rank",
            "rows",
        )
    )


class Grouper:
    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self.opened = 0
        self._remember(spans)

    def place(
        self,
        family: str,
        source: str | None,
        peer: str | None,
        began: int,
        period: int,
        grouping: Grouping,
        strong: bool,
    ) -> Span:
        """The span that takes this cell: a new one has no id yet."""
        span = self._join(family, "source", source, began, period) if grouping in ("usual", "own") else None
        if span is None:
            role = self._role(family, peer, period // PERIODS_AN_HOUR, grouping, strong)
            host = {"source": source, "target": peer, "many": None}[role]
            # A shared incident lasts through its day, whatever the pauses.
            span = self._join(family, role, host, began - PERIODS_A_DAY, period) if role != "source" else None
            if span is None:
                span = Span(
                    family, role, host, peer, period // PERIODS_AN_HOUR, period, period, own=grouping == "own"
                )
                self._add(span)
                self.opened += 1
        self._recent.pop(span, None)
        self._recent[span] = None
        if len(self._recent) > 2 * BOUNDS.spans:
            self._remember(list(self._recent)[-BOUNDS.spans :])
        return span

    def _role(self, family: str, peer: str | None, hour: int, grouping: Grouping, strong: bool) -> Role:
        if grouping != "usual":
            return "source" if grouping == "own" else "target" if grouping == "target" and peer else "many"

        def sources(*key: str | None) -> int:
            hours = self._hours.get(key, [])
            return bisect_right(hours, hour + 23) - bisect_right(hours, hour - 24)

        if family == "scan":
            return "many" if sources(family) >= _SCANNERS else "source"
        if peer and sources(family, peer) >= (_STRONG_SOURCES_A_TARGET if strong else _SOURCES_A_TARGET):
            return "target"
        return "many" if sources(family) >= _SOURCES_A_FAMILY else "source"

    def _join(self, family: str, role: Role, host: str | None, began: int, period: int) -> Span | None:
        spans = self._spans.get((family, role, host))
        if spans is None:
            return None
        after = bisect_right(spans, period, key=_FIRST)
        neighbours = spans[max(after - 1, 0) : after + 1]
        for span in sorted(neighbours, key=lambda s: max(s.first - period, period - s.last)):
            first, last = min(span.first, period), max(span.last, period)
            early = span.first - period if role == "source" else 0
            # An incident ends after a day at most, so that a host that never goes quiet is reported again.
            if max(early, began - span.last) <= _LONGEST_PAUSE and last - first < PERIODS_A_DAY:
                span.first, span.last = first, last
                return span
        return None

    def _add(self, span: Span) -> None:
        insort(self._spans.setdefault((span.family, span.role, span.host), []), span, key=_FIRST)
        self._recent[span] = None
        if span.role == "source" and not span.own:
            for key in ((span.family,), (span.family, span.peer)):
                insort(self._hours.setdefault(key, []), span.hour)

    def _remember(self, spans: Iterable[Span]) -> None:
        self._spans: dict[tuple[str, Role, str | None], list[Span]] = {}
        self._recent: dict[Span, None] = {}
        self._hours: dict[tuple[str | None, ...], list[int]] = {}
        for span in spans:
            self._add(span)

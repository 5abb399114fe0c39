"""What drove the model, for each incident whose strongest flow is a new one."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple

import polars as pl

from fedids.detection.detector import Finding
from fedids.detection.incidents import OF_THE_MODEL, Driver, Incident
from fedids.detection.incidents.growth import Part
from fedids.detection.incidents.pending import Changes
from fedids.detection.state.segments import RANK

Broken = Callable[[str, Exception], None]
"""Is told of a plug-in that has failed."""


def strongest_flows(
    changes: Changes, parts: Mapping[str, Sequence[Part]], before: Mapping[str, Incident], broken: Broken
) -> dict[str, tuple[float, tuple[Driver, ...]]]:
    """By incident, the rank of that flow and its drivers."""
    wanted = defaultdict[int, dict[int, tuple[str, float]]](dict)
    for id, own in parts.items():
        ranked = [
            (part.update.row["figures"][RANK], part.update.strongest, part.update.row["detector"])
            for part in own
            if part.finding and part.finding.explain and part.update.strongest is not None
        ]
        if ranked:
            rank, order, detector = max(ranked)
            if rank > (before[id].strength if id in before else -math.inf):
                wanted[detector][order] = id, rank
    explained = {}
    for detector, orders in wanted.items():
        finding = changes.findings[detector]
        try:
            for order, drivers in _explained(finding, changes, list(orders)):
                id, rank = orders[order]
                explained[id] = rank, drivers
        except Exception as error:
            if finding.detector in OF_THE_MODEL:
                raise
            broken(finding.detector, error)
    return explained


def _explained(
    finding: Finding, changes: Changes, orders: list[int]
) -> Iterator[tuple[int, tuple[Driver, ...]]]:
    for _, table in changes.whole:
        rows = table.filter(pl.col("order").is_in(orders))
        if finding.explain and rows.height:
            found = finding.explain(rows.drop("order", "segment", "kept"))
            for order, drivers in zip(rows["order"], found, strict=True):
                yield order, tuple(Driver(*map(str, astuple(driver))) for driver in drivers)

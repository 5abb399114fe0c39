"""Choosing one flow of each incident, and explaining which of its features drove the model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace

import polars as pl

from fedids.detection.detector import Finding
from fedids.detection.incidents.families import OF_THE_MODEL
from fedids.detection.incidents.incident import Driver, Incident
from fedids.detection.incidents.recording.pending import Changes
from fedids.detection.incidents.recording.updates import Part
from fedids.detection.state.segments import RANK

Broken = Callable[[str, Exception], None]
"""A function that is called with the name and the error of a plug-in that has failed."""


def with_drivers(
    incidents: Mapping[str, Incident],
    changes: Changes,
    parts: Mapping[str, Sequence[Part]],
    before: Mapping[str, Incident],
    broken: Broken,
    model: str,
) -> dict[str, Incident]:
    """Give each incident the rank of its strongest flow, and the drivers of a flow of its leading finding."""
    incidents, wanted = dict(incidents), defaultdict[int, dict[int, str]](dict)
    for id, incident in incidents.items():
        own = [part.update for part in parts[id] if part.finding and part.finding.explain]
        own.sort(
            key=lambda one: (one.row["figures"][RANK], (one.strongest and one.strongest[0]) or 0),
            reverse=True,
        )
        rank = next((one.row["figures"][RANK] for one in own if one.strongest), -math.inf)
        if is_stronger := rank > (before[id].strength if id in before else -math.inf):
            incident = replace(incident, strength=rank, model=model)
        peer, port = _subject_of(incident)
        if id in before and peer not in (None, _subject_of(before[id])[0] or peer):
            incident = replace(incident, drivers=())
        flows = [(one, *one.strongest) for one in own if one.strongest]
        if not incident.drivers:
            flows += [(one, *sample) for one in own for sample in one.samples]
        for update, order, flow in flows if is_stronger or not incident.drivers else ():
            if peer in (None, flow.peer, flow.src_ip) and port in (None, flow.dst_port):
                wanted[update.row["detector"]][order] = id
                break
        incidents[id] = incident
    for detector, orders in wanted.items():
        finding = changes.findings[detector]
        try:
            for order, drivers in _explained(finding, changes, list(orders)):
                incidents[orders[order]] = replace(incidents[orders[order]], drivers=drivers)
        except Exception as error:
            if finding.detector in OF_THE_MODEL:
                raise
            broken(finding.detector, error)
    return incidents


def _subject_of(incident: Incident) -> tuple[str | None, int | None]:
    """Return the peer and the port of the model's leading finding, as far as it has them."""
    return next(((item.peer, item.port) for item in incident.evidence if item.is_of_model), (None, None))


def _explained(
    finding: Finding, changes: Changes, orders: list[int]
) -> Iterator[tuple[int, tuple[Driver, ...]]]:
    for _, table in changes.whole:
        rows = table.filter(pl.col("order").is_in(orders))
        if finding.explain and rows.height:
            found = finding.explain(rows.drop("order", "segment", "kept"))
            for order, drivers in zip(rows["order"], found, strict=True):
                yield order, tuple(Driver(*map(str, astuple(driver))) for driver in drivers)

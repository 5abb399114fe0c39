"""Raising the severity of a host's incidents, as its findings grow stronger one after another.

The steps are taken in the order of their flows, so the result does not depend on when they were committed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.incidents.families import INDICATOR, LISTED_LOOKUP, OF_THE_MODEL
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.severity import severity_of, weight_alone, weight_of

# An incident takes findings for a day, so those that began within two may have flows within one.
ADDS_UP = timedelta(days=2)
# A plug-in's scale is its own and a lead is unconfirmed, so neither raises these nor is raised by them.
_BUILT_IN = {
    *OF_THE_MODEL,
    INDICATOR,
    "refused-indicator",
    LISTED_LOOKUP,
    *(behaviour.name for behaviour in BEHAVIOURS.values()),
}


@dataclass(frozen=True, order=True, slots=True)
class Step:
    """One detector's finding in one incident has reached this strength."""

    order: float
    incident: str
    detector: str
    strength: float


def total_of(strengths: Mapping[str, float]) -> float:
    """Return a host's total strength, given each detector's strongest finding on it."""
    added = weight_of((name, strength) for name, strength in strengths.items() if name in _BUILT_IN)
    return max([added, *strengths.values()])


def with_severities(
    incidents: Sequence[Incident], before: Mapping[str, Incident], steps: Iterable[Step]
) -> list[Incident]:
    """Return one host's incidents after the steps. `before` has the old ones as they were.

    A model's finding may take the lead from another incident. So the evidence is also added up without the
    model's, and the higher weight counts.
    """
    steps = sorted(steps)
    weights = {one.id: max(one.weight, one.strongest) for one in incidents}
    # An incident's first model evidence has not changed its weight yet, so that is read from before.
    alone = {one.id: max(weight_alone(one), weight_alone(before.get(one.id, one))) for one in incidents}
    _add_up(weights, incidents, before, steps)
    if any(one.weight_alone is not None or one.evidence_alone != one.evidence for one in incidents):
        _add_up(alone, incidents, before, steps, OF_THE_MODEL)
    else:
        alone = weights

    def weighed(incident: Incident) -> Incident:
        own = alone[incident.id]
        weight = max(weights[incident.id], own)
        is_the_same = weight == own and incident.evidence_alone == incident.evidence
        return replace(
            incident,
            severity=severity_of(incident, weight),
            weight=weight,
            weight_alone=None if is_the_same else own,
        )

    return [weighed(one) for one in incidents]


def _add_up(
    weights: dict[str, float],
    incidents: Sequence[Incident],
    before: Mapping[str, Incident],
    steps: Iterable[Step],
    ignored: Collection[str] = (),
) -> None:
    """Raise the incidents' `weights` by the steps of all but the `ignored` detectors."""
    by_id = {one.id: one for one in incidents}
    strengths = {
        id: {item.detector: item.strength for item in reversed(before[id].evidence)}
        for id in by_id
        if id in before
    }
    for step in steps:
        if step.detector in ignored:
            continue
        own, incident = strengths.setdefault(step.incident, {}), by_id[step.incident]
        own[step.detector] = max(own.get(step.detector, 0), step.strength)
        if incident.verdict == "false" or incident.role != "source" or not incident.host:
            continue
        if step.detector not in _BUILT_IN:
            continue
        near = (
            id
            for id in strengths
            if by_id[id].verdict != "false" and abs(by_id[id].first - incident.first) < ADDS_UP
        )
        signs = [
            (strength, id == incident.id, id, name)
            for id in near
            for name, strength in strengths[id].items()
            if name in _BUILT_IN and name not in ignored
        ]
        if signs:
            # The host's total raises its strongest incident alone, to give one alert and not several.
            leading = max(signs)[2]
            weights[leading] = max(
                weights[leading], weight_of((name, strength) for strength, _, _, name in signs)
            )

"""The severity of a host's incidents, as its findings grow stronger one after another.

The steps are taken in the order of their flows, so the result does not depend on when they were recorded.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.incidents import INDICATOR, LISTED_LOOKUP, OF_THE_MODEL, Incident
from fedids.detection.incidents.severity import severity_of, weight_of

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
    """A host's strength, from each detector's strongest finding on it."""
    added = weight_of((name, strength) for name, strength in strengths.items() if name in _BUILT_IN)
    return max([added, *strengths.values()])


def with_severities(
    incidents: Sequence[Incident], before: Mapping[str, Incident], steps: Iterable[Step]
) -> list[Incident]:
    """One host's incidents after the steps. `before` has them as they were, unless they are new."""
    by_id = {one.id: one for one in incidents}
    strengths = {
        id: {item.detector: item.strength for item in reversed(before[id].evidence)}
        for id in by_id
        if id in before
    }
    weights = {one.id: max(one.weight, one.strongest) for one in incidents}
    for step in sorted(steps):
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
            if name in _BUILT_IN
        ]
        if signs:
            # The host's total raises its strongest incident alone, to give one alert and not several.
            leading = max(signs)[2]
            weights[leading] = max(
                weights[leading], weight_of((name, strength) for strength, _, _, name in signs)
            )
    return [
        replace(one, severity=severity_of(one, weights[one.id]), weight=weights[one.id]) for one in incidents
    ]

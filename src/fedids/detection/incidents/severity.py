"""How evidence adds up. A strength under 1 is low, and from 1, 2 and 3 it is medium, high and critical."""

from collections.abc import Iterable
from dataclasses import replace

from fedids.detection.incidents.families import CLASSIFIERS, INDICATOR, LEAD, LISTED_LOOKUP, SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.limits import MANY_FLOWS

_FEW_FLOWS_STRENGTH = 0.25
# Each pair is a strength, and what a further behaviour of that strength adds to a host's strongest. Ordinary
# hosts show weak signs, so those add little.
_ADDS = ((1.0, 1.0), (0.75, 0.25), (0.5, 0.1))
# These detectors may all see the same thing, so they do not add up:
# - Calls in rotation are often a beacon to each server as well, and a chain is a part of a beacon's score.
# - A tunnel may be regular, and one model is one witness.
# - A server's log and a sensor see the same guesses, and one scanner both probes and injects.
_SAME_SIGN = {
    **dict.fromkeys(("rotation", "chain", "icmp-tunnel", "sampled-calls"), "beacon"),
    **dict.fromkeys(("failed-logins", "spraying", "login-posts"), "guessing"),
    "injection": "web-probing",
    "dns-beacon": "dns-tunnel",
    LISTED_LOOKUP: INDICATOR,
    **dict.fromkeys(CLASSIFIERS, "classifier"),
}


def strength_of(severity: str) -> float:
    return max(SEVERITIES.index(severity), 0.5)


def added_up(strength: float, least: int, flows: int, most_to_a_peer: int) -> float:
    """Return the strength of flows that were each scored alone. `least` flows to one peer have `strength`."""
    if flows >= MANY_FLOWS:
        return strength + 1 if strength else 0.0
    return strength if most_to_a_peer >= least else min(strength, _FEW_FLOWS_STRENGTH)


def weight_of(strengths: Iterable[tuple[str, float]]) -> float:
    """Add up the strengths of a host's findings. Each detector counts once, with its strongest finding."""
    strongest: dict[str, float] = {}
    for detector, strength in strengths:
        sign = _SAME_SIGN.get(detector, detector)
        strongest[sign] = max(strongest.get(sign, 0), strength)
    first, *others = sorted(strongest.values(), reverse=True) or [0.0]
    return round(
        first + sum(next((more for least, more in _ADDS if other >= least), 0) for other in others), 2
    )


def severity_of(incident: Incident, strength: float) -> str:
    """Return the incident's severity at this strength.

    It never falls, and a listing makes it at least high.
    """
    level = int(strength)
    if incident.role == "many" and incident.family == "scan":
        return SEVERITIES[0]
    if incident.notes and incident.family not in (INDICATOR, LEAD):
        level = max(level, 1) + 1
    return SEVERITIES[min(max(level, SEVERITIES.index(incident.severity)), len(SEVERITIES) - 1)]


def weight_alone(incident: Incident) -> float:
    """Return the incident's weight without a model's findings. Earlier releases did not store it."""
    strongest = max((item.strength for item in incident.evidence_alone), default=0.0)
    if incident.weight_alone is not None:
        return max(incident.weight_alone, strongest)
    has_opinions = incident.evidence_alone != incident.evidence
    return strongest if has_opinions else max(incident.weight, strongest)


def grounds_of(incident: Incident) -> Incident | None:
    """Return the part of an incident that may be acted on. A model's findings need a true verdict first."""
    return incident if incident.verdict == "true" else without_model(incident)


def without_model(incident: Incident) -> Incident | None:
    """Return the incident as it would be without a model, or None if it would not exist."""
    if incident.weight_alone is None and incident.evidence_alone == incident.evidence:
        return incident
    if not incident.evidence_alone:
        return None
    weight = weight_alone(incident)
    # The count of peers does not tell which detector found each, so only those in the evidence are kept.
    peers = incident.peers if incident.evidence_alone == incident.evidence else {}
    bare = replace(
        incident, evidence=incident.evidence_alone, peers=peers, severity=SEVERITIES[0], weight_alone=None
    )
    return replace(bare, severity=severity_of(bare, weight), weight=weight)

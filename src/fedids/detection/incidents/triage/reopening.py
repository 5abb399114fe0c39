"""Deciding which findings of an incident are still the traffic that an analyst marked false."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.triage.scopes import Scope, findings_of, scopes_in, scopes_of
from fedids.detection.wording import uncapitalised


@dataclass(frozen=True)
class Comparison:
    """The result of comparing an incident with the false verdicts on its host."""

    incident: Incident
    """The incident. If the verdicts cover only some of its findings, those are excused in it."""
    change: str | None
    """What the verdicts do not cover, in words. It is None if they cover everything."""
    precedents: tuple[Incident, ...]
    """The judged incidents that cover any of its findings."""


def compare(incident: Incident, verdicts: Sequence[Incident]) -> Comparison:
    """Compare an incident with `verdicts`, which are incidents as they were when they were marked false."""
    verdicts = [one for one in verdicts if one.tenant == incident.tenant]
    unlisted = [one for one in verdicts if {*incident.notes} <= {*one.notes}]
    judged = [(scope, one) for one in unlisted for scope in scopes_of(one)]
    precedents: dict[str, Incident] = {}
    covered, changes = [], ["a peer in it has been listed"] if verdicts and not unlisted else []
    for item in filter(None, [*findings_of(incident), incident.rest]):
        outcomes = [_outcome(scope, judged) for scope in scopes_in(item, main=True)]
        if own := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            changes += own
        else:
            covered.append(item)
            precedents |= {one.id: one for one in outcomes if isinstance(one, Incident)}
    evidence = [_weighed(item, excused=bool(changes) and item in covered) for item in incident.evidence]
    evidence.sort(key=lambda item: (item.excused is not None, -item.strength))
    return Comparison(
        replace(incident, evidence=tuple(evidence)), next(iter(changes), None), tuple(precedents.values())
    )


def _outcome(scope: Scope, judged: Sequence[tuple[Scope, Incident]]) -> Incident | str:
    """Return the judged incident that covers the scope, or else a phrase that says why none does."""
    if not (alike := [pair for pair in judged if pair[0].behaviour == scope.behaviour]):
        return f"it has new evidence: {uncapitalised(scope.title)}"
    change = f"it now involves {scope.name or scope.peer or scope.other_end or 'other hosts'}"
    if all(old.about != scope.about for old, _ in alike):
        return f"it has new evidence: {scope.subject}"
    if any(old.has_end_of(replace(scope, port=old.port)) for old, _ in alike):
        change = f"it now involves {'other ports' if scope.port is None else scope.other_end}"
    for old, incident in alike:
        if old.has_end_of(scope):
            if not (growth := old.change_in(scope)):
                return incident
            change = growth
    return change


def _weighed(item: Evidence, *, excused: bool) -> Evidence:
    if excused:
        return replace(item, strength=0.0, excused=item.own_strength)
    return replace(item, strength=item.own_strength, excused=None)

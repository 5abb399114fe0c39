"""Recording a *gain*: the federation names a host before the site's own detectors do.

The site's own detectors are its behaviours, rules, plug-ins and feeds, without any vouch. Times are those of
the logs. Where the time of a finding is uncertain, the site's own gets the earliest possible and the
federation's the latest, so that a gain is never overstated. An indicator names a host no sooner than it
reached the site, however old the logs are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fedids.core.times import utc
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.incidents.families import INDICATOR, LEAD, LISTED_CLIENT, OF_THE_MODEL, ONE_WITNESS
from fedids.detection.incidents.incident import Gain, GainSource, Incident, Reported
from fedids.detection.incidents.recording.escalation import ADDS_UP, total_of
from fedids.detection.incidents.recording.updates import Part
from fedids.detection.incidents.severity import strength_of

_OF_LEADS: dict[str, GainSource] = {ONE_WITNESS: "one-witness", LISTED_CLIENT: "client"}


@dataclass(frozen=True)
class _Rise:
    """The moment at which a finding reached a strength. `source` is None for the site's own detectors."""

    time: float
    incident: str
    detector: str
    strength: float
    source: GainSource | None


@dataclass(frozen=True)
class Gains:
    """Finds the gains in one commit.

    `listed` has the peers that are on a watchlist, each with its sentence.
    """

    parts: Mapping[str, Sequence[Part]]
    listed: Mapping[str, str]
    model_is_shared: bool

    def applied_to(self, incidents: Sequence[Incident], before: Mapping[str, Incident]) -> list[Incident]:
        """Return one host's incidents, with a gain opened or closed.

        `before` has the old ones as they were.
        """
        valid = {one.id: one for one in incidents if one.verdict != "false" and one.role == "source"}
        gained = next((one for one in valid.values() if one.gain and not one.gain.own), None)
        if not (gained or self.listed or self.model_is_shared or any(i.family == LEAD for i in incidents)):
            return list(incidents)
        changed = [one for one in valid.values() if one.id in self.parts]
        earlier = [before[id] for id in valid if id in before]
        near = [old for old in earlier if any(abs(old.first - one.first) < ADDS_UP for one in changed)]
        known = [rise for old in near for rise in self._known(old)]
        rises = sorted((rise for one in changed for rise in self._rises(one)), key=lambda rise: rise.time)
        own = _first_to_reach_medium([rise for rise in (*known, *rises) if not rise.source])
        if not gained and all(old.severity == "low" for old in earlier):
            gained = _opened(valid, [*known, *rises], own)
        if not (gained and gained.gain):
            return list(incidents)
        if own:
            gain = replace(gained.gain, own=max(utc(own.time), gained.gain.named), own_incident=own.incident)
            gained = replace(gained, gain=gain)
        return [gained if one.id == gained.id else one for one in incidents]

    def _known(self, old: Incident) -> Iterator[_Rise]:
        """Yield the rises of an earlier incident. A watchlist's matches were counted when they happened."""
        for item in old.evidence if old.family not in (INDICATOR, LEAD) else ():
            source, strength = self._source_of(item.detector), item.unvouched or item.strength
            yield _Rise(item.first.timestamp(), old.id, item.detector, strength, source)

    def _rises(self, incident: Incident) -> Iterator[_Rise]:
        """Yield the rises that this commit brings to an incident, each with its time and its source."""
        for part in self.parts[incident.id]:
            row, finding, rises = part.update.row, part.finding, part.update.rises
            began = rises[0][2] if part.update.opening and rises else row["last"]
            if finding:
                name, source = finding.detector, self._source_of(finding.detector)
                if finding.family == LEAD:
                    source = _OF_LEADS.get(name, "listing")
                elif finding.family == INDICATOR:
                    source = self._listing_of(part)
                if (finding.least_flows or 1) == 1:
                    strength, time = finding.strength, began
                else:  # such flows have a strength only once they are added up
                    strength = max((e.strength for e in incident.evidence if e.detector == name), default=0)
                    time = row["last"] if source else row["first"]
                yield _Rise(max(time, self._arrival_of(part, source)), incident.id, name, strength, source)
            else:
                name = BEHAVIOURS[row["detector"]].name if row["detector"] in BEHAVIOURS else "rule"
                source = self._source_of(name)
                reputation = part.reputation if source else part.reputation.unvouched
                for _, strength, time in rises:
                    yield _Rise(time, incident.id, name, reputation.lowered(strength), source)
            if incident.notes and incident.family not in (INDICATOR, LEAD) and self._notes_of(part):
                source = self._listing_of(part)
                time = max(row["last"], self._arrival_of(part, source)) if source else row["first"]
                yield _Rise(time, incident.id, INDICATOR, strength_of("high"), source)

    def _source_of(self, detector: str) -> GainSource | None:
        return "model" if self.model_is_shared and detector in OF_THE_MODEL else None

    def _notes_of(self, part: Part) -> list[str]:
        return [self.listed[end] for end in part.ends if end in self.listed]

    def _arrival_of(self, part: Part, source: GainSource | None) -> float:
        notes = self._notes_of(part) if source == "listing" else []
        notes += [part.finding.text] if part.finding else []
        return max((note.since for note in notes if isinstance(note, Reported)), default=0.0)

    def _listing_of(self, part: Part) -> GainSource | None:
        notes = self._notes_of(part)
        return "listing" if notes and all(isinstance(note, Reported) for note in notes) else None


def _first_to_reach_medium(rises: Sequence[_Rise]) -> _Rise | None:
    """Find the first rise with which the host's findings add up to medium."""
    strengths: dict[str, float] = {}
    for rise in rises:
        strengths[rise.detector] = max(strengths.get(rise.detector, 0), rise.strength)
        if total_of(strengths) >= 1:
            return rise
    return None


def _opened(incidents: Mapping[str, Incident], rises: Sequence[_Rise], own: _Rise | None) -> Incident | None:
    """Return the incident that named the host, with its gain, if the site's own detectors had not yet."""
    named = _first_to_reach_medium(rises)
    if named is None or (own and own.time <= named.time):
        return None
    shared = [rise for rise in rises[: rises.index(named) + 1] if rise.source]
    at_least_medium = [
        one for one in (incidents[named.incident], *incidents.values()) if one.severity != "low"
    ]
    source = max(shared, key=lambda rise: rise.strength).source if shared else None
    return (
        replace(at_least_medium[0], gain=Gain(source, utc(named.time)))
        if at_least_medium and source
        else None
    )

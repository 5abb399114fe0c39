"""Incidents by the host that does the harm: the ranked list that an analyst starts from."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedids.detection.incidents import SEVERITIES, Incident

_GOES_ON = timedelta(hours=2)


@dataclass(frozen=True)
class Event:
    """One line of a host's timeline."""

    first: datetime
    last: datetime
    title: str
    text: str
    strength: float
    incident: Incident


@dataclass(frozen=True)
class Host:
    address: str
    incidents: tuple[Incident, ...]

    @property
    def home(self) -> bool:
        return any(incident.home is not False for incident in self.incidents)

    @property
    def severity(self) -> str:
        return max((incident.severity for incident in self.incidents), key=SEVERITIES.index)

    @property
    def weight(self) -> float:
        return max(incident.weight for incident in self.incidents)

    @property
    def timeline(self) -> list[Event]:
        return timeline_of(self.incidents)


def timeline_of(incidents: Iterable[Incident]) -> list[Event]:
    """In order of time. A behaviour that goes on for days is one event, in its latest words."""
    events: dict[object, Event] = {}
    for incident in sorted(incidents, key=lambda one: one.last):
        if not incident.evidence:
            text = " ".join(incident.reasons)
            events[incident.id] = Event(incident.first, incident.last, incident.title, text, 0.0, incident)
        for item in incident.evidence:
            key = item.detector, item.title, item.subject
            before = events.get(key)
            if before and item.first > before.last + _GOES_ON:
                events[key, before.first], before = before, None
            first, strength = (min(before.first, item.first), before.strength) if before else (item.first, 0)
            events[key] = Event(
                first, item.last, item.title, item.text, max(strength, item.strength), incident
            )
    return sorted(events.values(), key=lambda event: event.first)


def ranked_hosts(incidents: Iterable[Incident]) -> list[Host]:
    """The most severe first. Among those home hosts lead, and then the weight of the evidence decides."""
    by_address = defaultdict(list)
    for incident in incidents:
        if incident.role == "source" and incident.host and incident.verdict != "false":
            by_address[incident.host].append(incident)
    hosts = [Host(address, tuple(own)) for address, own in sorted(by_address.items())]
    return sorted(hosts, key=lambda h: (SEVERITIES.index(h.severity), h.home, h.weight), reverse=True)

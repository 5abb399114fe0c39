"""Incidents by the host that does the harm: the ranked list that an analyst starts from."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from fedids.detection.incidents import SEVERITIES, Incident


@dataclass(frozen=True)
class Event:
    """One line of a host's timeline."""

    first: datetime
    last: datetime
    title: str
    text: str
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
        events = [
            Event(item.first, item.last, item.title, item.text, incident)
            for incident in self.incidents
            for item in incident.evidence
        ]
        events += [
            Event(incident.first, incident.last, incident.kind.title, incident.summary, incident)
            for incident in self.incidents
            if not incident.evidence
        ]
        return sorted(events, key=lambda event: event.first)


def ranked_hosts(incidents: Iterable[Incident]) -> list[Host]:
    """The most severe first. Among those home hosts lead, and then the weight of the evidence decides."""
    by_address = defaultdict(list)
    for incident in incidents:
        if incident.role == "source" and incident.host and incident.verdict != "false":
            by_address[incident.host].append(incident)
    hosts = [Host(address, tuple(own)) for address, own in sorted(by_address.items())]
    return sorted(hosts, key=lambda h: (SEVERITIES.index(h.severity), h.home, h.weight), reverse=True)

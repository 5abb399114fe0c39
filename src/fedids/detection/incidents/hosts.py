"""The ranked list of hosts that an analyst starts from, each with the incidents in which it does the harm."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from fedids.detection.incidents.assets import rank_of
from fedids.detection.incidents.descriptions import described, description_of, details_of
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.incident import Asset, Evidence, Incident
from fedids.detection.store.database import Store, counts_by_severity

_GOES_ON = timedelta(hours=2)
_CONFIRMED_STAYS = timedelta(days=7)
_INCIDENTS_A_HOST = 40


@dataclass(frozen=True)
class Event:
    """One line of a host's timeline."""

    first: datetime
    last: datetime
    title: str
    text: str
    strength: float
    incident: Incident
    evidence: Evidence | None = None

    @property
    def full_text(self) -> str:
        """The text, followed by the peer's name and network and by the parts of the score."""
        details = details_of(self.evidence) if self.evidence else []
        return f"{self.text} ({'; '.join(details)})" if details else self.text


@dataclass(frozen=True)
class Host:
    """An address within a tenant, with its incidents."""

    address: str
    incidents: tuple[Incident, ...]

    @property
    def tenant(self) -> str | None:
        return self.incidents[0].tenant

    @property
    def name(self) -> str | None:
        return self._device.host_name

    @property
    def mac(self) -> str | None:
        return self._device.mac

    @property
    def asset(self) -> Asset | None:
        return self._device.asset

    @property
    def case(self) -> str | None:
        """The case of its most severe incident."""
        return max(self.incidents, key=lambda one: (SEVERITIES.index(one.severity), one.last)).case

    @property
    def description(self) -> str:
        """What is known of the host beside its address, such as "anna-pc, 02:00:5e:00:53:01, tenant acme"."""
        return description_of(self._device)

    @property
    def title(self) -> str:
        return described(self.address, self._device)

    @property
    def _device(self) -> Incident:
        """The latest incident that knows which device had the address."""
        return max(self.incidents, key=lambda one: (bool(one.host_name or one.mac), one.last))

    @property
    def home(self) -> bool:
        return any(incident.home is not False for incident in self.incidents)

    @property
    def severity(self) -> str:
        return max((incident.severity for incident in self.incidents), key=SEVERITIES.index)

    @property
    def weight(self) -> float:
        return max(incident.weight for incident in self.incidents)

    @cached_property
    def timeline(self) -> list[Event]:
        return timeline_of(self.incidents)

    def to_dict(self) -> dict[str, object]:
        events = [
            {"first": e.first, "last": e.last, "title": e.title, "text": e.text, "incident": e.incident.id}
            for e in self.timeline
        ]
        facts = {"home": self.home, "severity": self.severity, "weight": self.weight, "case": self.case}
        device = {"name": self.name, "mac": self.mac, "tenant": self.tenant, "asset": self.asset}
        return {"address": self.address, **device, **facts, "timeline": events}


def subject_of(evidence: Evidence) -> tuple[str | None, int | None, str | None]:
    """Return the address, port and name that evidence is about. A peer with a name may be at any address."""
    return None if evidence.name else evidence.peer, evidence.port, evidence.name


def timeline_of(incidents: Iterable[Incident]) -> list[Event]:
    """List the findings in order of time. One that goes on for days is one event, with its latest text."""
    events: dict[object, Event] = {}
    for incident in sorted(incidents, key=lambda one: one.last):
        if not incident.evidence:
            text = " ".join(incident.reasons)
            events[incident.id] = Event(incident.first, incident.last, incident.title, text, 0.0, incident)
        for item in incident.evidence:
            key = item.detector, item.title, subject_of(item)
            before = events.get(key)
            if before and item.first > before.last + _GOES_ON:
                events[key, before.first], before = before, None
            first, strength = (min(before.first, item.first), before.strength) if before else (item.first, 0)
            events[key] = Event(
                first, item.last, item.title, item.text, max(strength, item.strength), incident, item
            )
    return sorted(events.values(), key=lambda event: event.first)


def ranked_hosts(incidents: Iterable[Incident]) -> list[Host]:
    """Rank the incidents' hosts by severity, then home hosts first, then by importance, then by weight."""
    by_address = defaultdict(list)
    for incident in incidents:
        if incident.role == "source" and incident.host and incident.verdict != "false":
            by_address[incident.host, incident.tenant or ""].append(incident)
    hosts = [Host(address, tuple(own)) for (address, _), own in sorted(by_address.items())]
    return sorted(
        hosts, key=lambda h: (SEVERITIES.index(h.severity), h.home, rank_of(h.asset), h.weight), reverse=True
    )


class Ranking:
    """Ranks a whole state folder's hosts as `ranked_hosts` does, a page at a time.

    A host is listed while it has an open incident, or a true one within a week of the latest incident.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        ((latest,),) = store.run("SELECT coalesce(max(last), 0) FROM incidents")
        since = min(latest, time.time()) - _CONFIRMED_STAYS.total_seconds()
        self._listed = f"""incidents INDEXED BY of_host WHERE host NOTNULL AND role = 'source'
            AND (verdict ISNULL OR verdict = 'true' AND last >= {since:f})"""

    def counts(self) -> dict[str, int]:
        """Count the hosts by severity, the most severe first."""
        return counts_by_severity(self._store, f"{self._listed} GROUP BY host, tenant")

    def hosts(self, limit: int, offset: int = 0) -> list[Host]:
        """Return one page of the hosts. Each comes with its incidents of the highest severity and weight."""
        query = f"""SELECT host, tenant FROM {self._listed} GROUP BY host, tenant
            ORDER BY max(severity) DESC, max(home IS NOT 0) DESC, max(importance) DESC, max(weight) DESC,
            host, tenant LIMIT ? OFFSET ?"""
        found = [self._host(*host) for host in self._store.run(query, limit, offset)]
        return [host for host in found if host.incidents]  # a verdict may have come in between

    def _host(self, address: str, tenant: str | None) -> Host:
        order = "ORDER BY severity DESC, weight DESC, last DESC"
        query = (
            f"SELECT id FROM {self._listed} AND host = ? AND tenant IS ? {order} LIMIT {_INCIDENTS_A_HOST}"
        )
        found = (self._store.incident(id) for (id,) in self._store.run(query, address, tenant))
        return Host(address, tuple(filter(None, found)))

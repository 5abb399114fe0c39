"""Splits an incident by address, so that each address can be weighed on the evidence about it alone.

An infected host also runs harmless software, and its incident holds the evidence on both. So the severity of
the whole incident says nothing about any one peer.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fedids.core.addresses import Address, parse_address
from fedids.core.text import printable
from fedids.detection.incidents.families import INDICATOR, SEVERITIES
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.severity import grounds_of, severity_of, weight_of
from fedids.detection.peers.name_patterns import LISTED_DOMAIN, NamePattern

LOW, MEDIUM, HIGH, _ = SEVERITIES

# In these families a flow's destination is the victim, and blocking it would finish the attacker's job.
_ATTACKS_ON_THE_PEER = ("scan", "dos", "brute-force", "web-attack", "exploit")
_FEW_PEERS = 5
# A source must have sent at least this share of a flood to be worth acting on.
_MAIN_SOURCE = 0.05


@dataclass(frozen=True)
class Suspect:
    """One address in an incident, which is its host or one of its peers."""

    address: Address
    incident: Incident
    grounds: Incident | None
    """The part of the incident that may be acted on. It leaves out a model's unconfirmed findings."""
    blamed_by: Sequence[Evidence] | None
    """The evidence in `grounds` that points to this address, or None if the address is no peer there."""

    @cached_property
    def is_host(self) -> bool:
        return self.address == parse_address(self.incident.host)

    @property
    def is_source(self) -> bool:
        """Whether the address began the traffic."""
        return self.is_host == (self.incident.role == "source")

    @cached_property
    def evidence(self) -> list[Evidence]:
        """The incident's evidence about the address, with a model's last."""
        found = [
            one for one in self.incident.evidence if self.is_host or parse_address(one.peer) == self.address
        ]
        return sorted(found, key=lambda one: one.is_of_model)

    @cached_property
    def severity(self) -> str:
        """The severity of the grounds against this address alone."""
        if self.grounds and self.is_host:
            return self.grounds.severity
        if self.grounds and self.blamed_by is not None:
            return severity_of_part(self.grounds, self.blamed_by, self.address)
        return LOW

    @property
    def has_enough_evidence(self) -> bool:
        return self.grounds is not None and is_enough(self.severity, self.grounds)

    @property
    def is_blamed_only_in_a_group(self) -> bool:
        """Whether a peer's severity is high only through evidence about several addresses together."""
        if self.grounds is None or not is_high(self.severity):
            return False
        own = [one for one in self.blamed_by or () if one.peer]
        return not is_high(severity_of_part(self.grounds, own, self.address))

    @property
    def may_be_hostile(self) -> bool:
        """Whether the address may be the attacker's. A victim's is not, nor a server's with a listed name."""
        if self.incident.family == INDICATOR and self.rests_on_a_listed_name:
            return False
        return self.is_source or self.incident.family not in _ATTACKS_ON_THE_PEER

    @property
    def is_listed(self) -> bool:
        """Whether the incident shows that the address itself is on an indicator list."""
        if self._has_own_listing:
            return True
        is_indicator = INDICATOR in (self.incident.family, *(one.detector for one in self.evidence))
        return is_indicator and not self.rests_on_a_listed_name

    @property
    def rests_on_a_listed_name(self) -> bool:
        """Whether a name is listed and this address is not. It may be a resolver's or a shared server's."""
        return any(map(_listed_domain, self.incident.notes)) and not self._has_own_listing

    @property
    def _has_own_listing(self) -> bool:
        return self.address in map(_listed_address, self.incident.notes)

    @property
    def summary(self) -> str:
        """The incident's summary, cut down to what concerns this address."""
        return self.summary_of(() if self.is_host else self.evidence or self.blamed_by or ())

    def summary_of(self, evidence: Sequence[Evidence]) -> str:
        """Summarise some of the incident's evidence. Without any, summarise the whole incident."""
        incident = self.incident
        if evidence and tuple(evidence) != incident.evidence:
            count, notes = max(one.count for one in evidence), _notes_on(incident, evidence, self.address)
            incident = replace(incident, evidence=tuple(evidence), count=count, notes=notes, drivers=())
        return printable(incident.summary)


def suspects_in(incident: Incident) -> list[Suspect]:
    """Return the incident's host, and the peers that its evidence points to."""
    grounds = grounds_of(incident)
    blamed = _peers(grounds) if grounds else {}
    addresses = dict.fromkeys([parse_address(incident.host), *blamed, *_peers(incident)])
    return [Suspect(address, incident, grounds, blamed.get(address)) for address in addresses if address]


def severity_of_part(incident: Incident, evidence: Sequence[Evidence], address: Address | None = None) -> str:
    """Return the severity that some of an incident's evidence has alone.

    A listing raises it only if it is of `address`, or of a peer or a name in this evidence.
    """
    weight = weight_of((one.detector, one.strength) for one in evidence)
    is_all = weight >= incident.weight and all(one in evidence for one in incident.evidence)
    if is_all and (not incident.notes or len(incident.peers) <= 1):
        return incident.severity
    alone = replace(incident, severity=LOW, notes=_notes_on(incident, evidence, address))
    return min(severity_of(alone, weight), incident.severity, key=SEVERITIES.index)


def is_enough(severity: str, incident: Incident) -> bool:
    """Return whether evidence of this severity justifies an action.

    High evidence does. So does medium evidence in a high incident that an analyst has marked true.
    """
    is_confirmed = incident.verdict == "true" and is_high(incident.severity)
    return is_high(severity) or (severity == MEDIUM and is_confirmed)


def is_high(severity: str) -> bool:
    return SEVERITIES.index(severity) >= SEVERITIES.index(HIGH)


def _peers(incident: Incident) -> dict[Address, list[Evidence]]:
    """Return the peers that the evidence names, or else the busiest, each with the evidence about it."""
    found = [(one.peer, [one]) for one in incident.evidence if one.peer]
    of_many = [one for one in incident.evidence if not (one.peer or one.name)]
    # Only a flood's main sources count, since the busiest of a million forged addresses is innocent.
    if floods := [one for one in incident.evidence if one.sources]:
        least = _MAIN_SOURCE * sum(flood.numbers["packets"] for flood in floods)
        found += [(one.address, floods) for flood in floods for one in flood.sources if one.packets >= least]
    elif incident.family == "dos" and incident.role != "source":
        least = _MAIN_SOURCE * incident.count
        found += [(peer, of_many) for peer, flows in incident.peers.items() if flows >= least]
    elif spread := [e for e in incident.evidence if e.ends and (e in of_many or e.detector == INDICATOR)]:
        found += [(end, [one]) for one in spread for end in _busiest(one.ends, incident)]
    elif not found:  # earlier releases counted the peers only for the whole incident
        found = [(peer, of_many) for peer in _busiest(incident.peers, incident)]
    peers: dict[Address, list[Evidence]] = {}
    for text, evidence in found:
        if address := parse_address(text):
            peers.setdefault(address, []).extend(evidence)
    return peers


def _busiest(ends: Mapping[str, int], incident: Incident) -> Iterable[str]:
    """Return the few busiest of these peers, or none if the host itself spread its traffic over many."""
    if incident.role == "source" and len(ends) > _FEW_PEERS:
        return []
    # Behind a proxy a peer is a name, which an attacker can make look like any address.
    addresses = ends.keys() - {evidence.name for evidence in incident.evidence}
    return sorted(addresses, key=lambda end: (-ends[end], end))[:_FEW_PEERS]


def _notes_on(incident: Incident, evidence: Sequence[Evidence], address: Address | None) -> tuple[str, ...]:
    """Return the incident's notes that list the address, or a peer or a name in the evidence."""
    addresses = {address, *(parse_address(one.peer) for one in evidence)} - {None}
    names = [one.name for one in evidence if one.name]

    def is_relevant(note: str) -> bool:
        if domain := _listed_domain(note):
            return any(map(domain.matches, names))
        return _listed_address(note) in addresses

    return tuple(filter(is_relevant, incident.notes))


# An incident stores a listing only as a sentence among its notes, so these two functions must read it back.
# `intelligence` writes "192.0.2.1 is listed ..." or "the domain example.org is listed ...".


def _listed_address(note: str) -> Address | None:
    return parse_address(note.partition(" ")[0])


def _listed_domain(note: str) -> NamePattern | None:
    if not note.startswith(LISTED_DOMAIN):
        return None
    return NamePattern(note.removeprefix(LISTED_DOMAIN).split()[0], subdomains=True)

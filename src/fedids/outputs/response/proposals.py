"""Which actions an incident calls for, and what should make a person think twice.

An infected host also runs harmless software, and its incident holds the evidence on both. So each peer and
each name is judged by the evidence about it alone, and never by the severity of the incident around it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fedids.core.text import counted, printable
from fedids.detection.incidents import INDICATOR, LEAD, LISTED_LOOKUP, SEVERITIES, Evidence, Incident
from fedids.detection.incidents.severity import grounds_of, severity_of, weight_of
from fedids.detection.peers.name_patterns import LISTED_DOMAIN, NamePattern
from fedids.detection.peers.networks import shares_its_address
from fedids.outputs.response.actions import Kind
from fedids.outputs.response.guards import Address, SiteAddresses, plain_address

DNS_PORTS = (53, 853)
# An address or a name is popular if this many home hosts use it, besides the one in the incident.
MANY_USERS = 3
POPULAR = "Many hosts use it."

# In these families a flow's destination is the victim, and blocking it would finish the attacker's job.
_ATTACKS_ON_THE_PEER = ("scan", "dos", "brute-force", "web-attack", "exploit")
_FEW_PEERS = 5
# The least share of a flood that makes its source worth acting on.
_MAIN_SOURCE = 0.05
_LOW, _MEDIUM, _HIGH, _ = SEVERITIES
_FORGEABLE = "No completed handshake shows that the traffic was not forged."
_WEAK = "The evidence about it is only medium, so it may be harmless traffic of an infected host."
_SHARED = "The strong evidence is about several addresses together, and this one may be harmless."


@dataclass(frozen=True)
class ProposedAction:
    """`severity` is that of the evidence about the address. A policy approves none that has a caution."""

    kind: Kind
    address: str
    reason: str
    incident: Incident | None
    cautions: tuple[str, ...]
    witnesses: int = 0
    severity: str = _LOW
    is_source: bool = False
    """Whether the address began the traffic, and was not merely called."""
    ports: tuple[int | None, ...] = ()
    """Those in the evidence about the address."""


def proposals_of(incident: Incident, site: SiteAddresses) -> Iterator[ProposedAction]:
    # A resolver or a mail filter looks up listed names for others, and a lookup alone reaches no attacker.
    if incident.family == LEAD or {evidence.detector for evidence in incident.evidence} == {LISTED_LOOKUP}:
        return
    if not (_is_high(incident.severity) or _has_a_listed_end(incident, site)):
        return
    # An analyst has judged an excused finding false before.
    if not (evidence := tuple(one for one in incident.evidence if not one.excused)) and incident.evidence:
        return
    incident = replace(incident, evidence=evidence)
    grounds, host = grounds_of(incident), plain_address(incident.host)
    blamed = _peers(grounds) if grounds else {}
    for address in dict.fromkeys(filter(None, (host, *blamed, *_peers(incident)))):
        is_source = (address == host) == (incident.role == "source")
        about = _about(incident, address)
        severity, summary = (
            _LOW,
            _summary_of(incident, () if address == host else about or blamed.get(address, ()), address),
        )
        if grounds and address == host:
            severity = grounds.severity
        elif grounds and address in blamed:
            severity = _severity_of(grounds, blamed[address], address)
        is_grounded = grounds is not None and _is_enough(severity, grounds)
        if is_grounded and is_source and not site.protects("isolate", address, incident):
            caution = "It cuts off a home host, and whoever depends on that host."
            yield ProposedAction("isolate", str(address), summary, incident, (caution,), 0, severity, True)
        if site.protects("block", address, incident):
            continue
        may_be_hostile = is_source or incident.family not in _ATTACKS_ON_THE_PEER
        if incident.family == INDICATOR and _rests_on_a_listed_name(incident, address):
            may_be_hostile = False
        is_listed = _is_listed(incident, address, site)
        if is_listed or (is_grounded and may_be_hostile):
            cautions = _cautions(incident, address, site)
            if grounds and not is_listed and address != host:
                own = _severity_of(grounds, [one for one in blamed[address] if one.peer], address)
                cautions += _given(
                    {_WEAK: severity == _MEDIUM, _SHARED: not _is_high(own) and _is_high(severity)}
                )
            witnesses = site.witnesses.get(str(address), 0)
            ports = tuple(one.port for one in about)
            yield ProposedAction(
                "block", str(address), summary, incident, cautions, witnesses, severity, is_source, ports
            )
        if grounds and may_be_hostile and not is_source:
            yield from _names(incident, grounds, address, site)


def proposals_of_listings(site: SiteAddresses) -> Iterator[ProposedAction]:
    """An address is often listed only after its incidents here are over."""
    for text, witnesses in site.witnesses.items():
        if (address := plain_address(text)) and not site.protects("block", address):
            reason = f"{address} is listed: {counted(witnesses, 'site')} reported it."
            caution = "It rests on the listing alone."
            yield ProposedAction("block", str(address), reason, None, (caution,), witnesses, is_source=True)


def _names(
    incident: Incident, grounds: Incident, address: Address, site: SiteAddresses
) -> Iterator[ProposedAction]:
    """Propose the exact names that the host looked up to reach the address. It can claim any other."""
    at_address = [one for one in grounds.evidence if plain_address(one.peer) == address]
    for name in dict.fromkeys(one.looked_up for one in at_address if one.looked_up):
        about = [one for one in grounds.evidence if one.looked_up == name]
        severity = _severity_of(grounds, about)
        if _is_enough(severity, grounds) and not site.protects("block-name", name):
            cautions = {
                POPULAR: any(one.users >= MANY_USERS for one in about),
                _FORGEABLE: not about[0].completed,
                _WEAK: severity == _MEDIUM,
            }
            reason, witnesses = _summary_of(incident, about, address), site.witnesses.get(str(address), 0)
            yield ProposedAction("block-name", name, reason, incident, _given(cautions), witnesses, severity)


def _peers(incident: Incident) -> dict[Address, list[Evidence]]:
    """Give the peers that the evidence names, or else the busiest, each with the evidence about it."""
    found = [(evidence.peer, [evidence]) for evidence in incident.evidence if evidence.peer]
    of_many = [evidence for evidence in incident.evidence if not (evidence.peer or evidence.name)]
    # The busiest of a million forged addresses is innocent.
    if floods := [evidence for evidence in incident.evidence if evidence.sources]:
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
        if address := plain_address(text):
            peers.setdefault(address, []).extend(evidence)
    return peers


def _busiest(ends: Mapping[str, int], incident: Incident) -> list[str]:
    """Give none if the host merely sprayed many."""
    if incident.role == "source" and len(ends) > _FEW_PEERS:
        return []
    # Behind a proxy a peer is a name, which an attacker can make look like any address.
    addresses = ends.keys() - {evidence.name for evidence in incident.evidence}
    return sorted(addresses, key=lambda end: (-ends[end], end))[:_FEW_PEERS]


def _severity_of(incident: Incident, evidence: Sequence[Evidence], address: Address | None = None) -> str:
    """Give the severity that a part of the evidence has alone. Only a listing of its own peer raises it."""
    weight = weight_of((one.detector, one.strength) for one in evidence)
    is_all = weight >= incident.weight and all(one in evidence for one in incident.evidence)
    if is_all and (not incident.notes or len(incident.peers) <= 1):
        return incident.severity
    alone = replace(incident, severity=_LOW, notes=_notes_on(incident, evidence, address))
    return min(severity_of(alone, weight), incident.severity, key=SEVERITIES.index)


def _summary_of(incident: Incident, evidence: Sequence[Evidence], address: Address) -> str:
    """Sum up the evidence about a peer, and leave out what the incident says of others."""
    if evidence and tuple(evidence) != incident.evidence:
        count, notes = max(one.count for one in evidence), _notes_on(incident, evidence, address)
        incident = replace(incident, evidence=tuple(evidence), count=count, notes=notes, drivers=())
    return printable(incident.summary)


def _notes_on(incident: Incident, evidence: Sequence[Evidence], address: Address | None) -> tuple[str, ...]:
    """Give the incident's notes that list the address, or a peer or a name in the evidence."""
    addresses, names = {address, *(plain_address(one.peer) for one in evidence)}, [e.name for e in evidence]

    def is_about_it(note: str) -> bool:
        if note.startswith(LISTED_DOMAIN):
            domain = NamePattern(note.removeprefix(LISTED_DOMAIN).split()[0], subdomains=True)
            return any(map(domain.matches, filter(None, names)))
        return _address_in(note) in addresses - {None}

    return tuple(filter(is_about_it, incident.notes))


def _is_enough(severity: str, incident: Incident) -> bool:
    """High evidence is enough. So is medium evidence in a high incident that an analyst has marked true."""
    is_confirmed = incident.verdict == "true" and _is_high(incident.severity)
    return _is_high(severity) or (severity == _MEDIUM and is_confirmed)


def _is_high(severity: str) -> bool:
    return SEVERITIES.index(severity) >= SEVERITIES.index(_HIGH)


def _about(incident: Incident, address: Address) -> list[Evidence]:
    """The evidence about an address, with a model's last."""
    found = [e for e in incident.evidence if address in (plain_address(incident.host), plain_address(e.peer))]
    return sorted(found, key=lambda item: item.is_of_model)


def _address_in(note: str) -> Address | None:
    return plain_address(note.partition(" ")[0])


def _has_a_listed_end(incident: Incident, site: SiteAddresses) -> bool:
    """Tell quickly whether `_is_listed` may hold for any address, since most incidents call for nothing."""
    if incident.notes or INDICATOR in (incident.family, *(one.detector for one in incident.evidence)):
        return True
    ends = {incident.host, *incident.peers, *(one.peer for one in incident.evidence)}
    return bool(site.witnesses) and any(str(plain_address(end)) in site.witnesses for end in ends)


def _is_listed(incident: Incident, address: Address, site: SiteAddresses) -> bool:
    if str(address) in site.witnesses or address in map(_address_in, incident.notes):
        return True
    detectors = [evidence.detector for evidence in _about(incident, address)]
    return INDICATOR in (incident.family, *detectors) and not _rests_on_a_listed_name(incident, address)


def _rests_on_a_listed_name(incident: Incident, address: Address) -> bool:
    """A listed name says nothing of the address, which may be a resolver's or a shared server's."""
    has_listed_name = any(note.startswith(LISTED_DOMAIN) for note in incident.notes)
    return has_listed_name and address not in map(_address_in, incident.notes)


def _cautions(incident: Incident, address: Address, site: SiteAddresses) -> tuple[str, ...]:
    evidence, is_host = _about(incident, address), address == plain_address(incident.host)
    ends = map(plain_address, (incident.host, *incident.peers, *(one.peer for one in incident.evidence)))
    # A host that is a prefix, a MAC address or a machine's name has no address to tell by.
    has_home_end = any(map(site.is_home, filter(None, ends))) or (
        incident.home and not plain_address(incident.host)
    )
    return _given(
        {
            _FORGEABLE: not (evidence and evidence[0].completed),
            "It may be a name server that only relays.": not is_host
            and any(e.port in DNS_PORTS for e in evidence),
            "The evidence is about a name, and other names may share its address.": not is_host
            and (any(map(shares_its_address, evidence)) or _rests_on_a_listed_name(incident, address)),
            "Neither end is known to be a home host. Is --home right?": not has_home_end,
        }
    )


def _given(cautions: Mapping[str, bool]) -> tuple[str, ...]:
    return tuple(caution for caution, holds in cautions.items() if holds)

"""Which actions an incident calls for, and what should make a person think twice."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedids.core.text import counted, printable
from fedids.detection.incidents import INDICATOR, LEAD, LISTED_LOOKUP, SEVERITIES, Evidence, Incident
from fedids.detection.incidents.name_patterns import LISTED_DOMAIN
from fedids.detection.incidents.severity import grounds_of
from fedids.detection.peers.networks import shares_its_address
from fedids.outputs.response.actions import Kind
from fedids.outputs.response.guards import Address, SiteAddresses, plain_address

# In these families a flow's destination is the victim, and blocking it would finish the attacker's job.
_ATTACKS_ON_THE_PEER = ("scan", "dos", "brute-force", "web-attack", "exploit")
_FEW_PEERS = 5
# The least share of a flood that makes its source worth acting on.
_MAIN_SOURCE = 0.05
_DNS_PORTS = (53, 853)


@dataclass(frozen=True)
class ProposedAction:
    """A policy approves none that has a caution."""

    kind: Kind
    address: str
    reason: str
    incident: Incident | None
    cautions: tuple[str, ...]
    witnesses: int = 0


def proposals_of(incident: Incident, site: SiteAddresses) -> Iterator[ProposedAction]:
    if incident.family == LEAD:
        return
    grounds = grounds_of(incident)
    host, blamed = plain_address(incident.host), _peers(grounds) if grounds else []
    severe = grounds is not None and SEVERITIES.index(grounds.severity) >= SEVERITIES.index("high")
    peers = list(dict.fromkeys([*blamed, *_peers(incident)]))
    ends = [host, *peers] if host else peers
    sources = [host] if incident.role == "source" else peers
    inside = [address for address in ends if site.is_home(address)]
    # A resolver or a mail filter looks up listed names for others, and a lookup alone reaches no attacker.
    if {evidence.detector for evidence in incident.evidence} == {LISTED_LOOKUP}:
        return
    for address in dict.fromkeys(ends):
        grounded = severe and address in (host, *blamed)
        if grounded and address in sources and not site.protects("isolate", address, incident):
            caution = "It cuts off a home host, and whoever depends on that host."
            yield ProposedAction("isolate", str(address), printable(incident.summary), incident, (caution,))
        hostile = grounded and (address in sources or incident.family not in _ATTACKS_ON_THE_PEER)
        if incident.family == INDICATOR and _rests_on_a_listed_name(incident, address):
            hostile = False
        if (hostile or _is_listed(incident, address, site)) and not site.protects("block", address, incident):
            yield _block(incident, address, site, len(inside))


def proposals_of_listings(site: SiteAddresses) -> Iterator[ProposedAction]:
    """An address is often listed only after its incidents here are over."""
    for text, witnesses in site.witnesses.items():
        if (address := plain_address(text)) and not site.protects("block", address):
            reason = f"{address} is listed: {counted(witnesses, 'site')} reported it."
            caution = "It rests on the listing alone."
            yield ProposedAction("block", str(address), reason, None, (caution,), witnesses)


def _peers(incident: Incident) -> list[Address]:
    """The peers that the evidence names, or else the busiest, unless the host merely sprayed many."""
    texts = [evidence.peer for evidence in incident.evidence if evidence.peer]
    # The busiest of a million forged addresses is innocent.
    if floods := [evidence for evidence in incident.evidence if evidence.sources]:
        least = _MAIN_SOURCE * sum(flood.numbers["packets"] for flood in floods)
        texts += [source.address for flood in floods for source in flood.sources if source.packets >= least]
    elif incident.family == "dos" and incident.role != "source":
        texts += [peer for peer, flows in incident.peers.items() if flows >= _MAIN_SOURCE * incident.count]
    elif not texts and (incident.role != "source" or len(incident.peers) <= _FEW_PEERS):
        # Behind a proxy a peer is a name, which an attacker can make look like any address.
        addresses = incident.peers.keys() - {evidence.name for evidence in incident.evidence}
        texts = sorted(addresses, key=lambda peer: (-incident.peers[peer], peer))[:_FEW_PEERS]
    return list(dict.fromkeys(filter(None, map(plain_address, texts))))


def _about(incident: Incident, address: Address) -> list[Evidence]:
    """The evidence about an address, with a model's last."""
    found = [e for e in incident.evidence if address in (plain_address(incident.host), plain_address(e.peer))]
    return sorted(found, key=lambda item: item.is_of_model)


def _is_listed(incident: Incident, address: Address, site: SiteAddresses) -> bool:
    detectors = [evidence.detector for evidence in _about(incident, address)]
    in_a_feed = INDICATOR in (incident.family, *detectors) and not _rests_on_a_listed_name(incident, address)
    return str(address) in site.witnesses or in_a_feed


def _rests_on_a_listed_name(incident: Incident, address: Address) -> bool:
    """A listed name says nothing of the address, which may be a resolver's or a shared server's."""
    listed = {plain_address(note.partition(" ")[0]) for note in incident.notes}
    return address not in listed and any(note.startswith(LISTED_DOMAIN) for note in incident.notes)


def _block(incident: Incident, address: Address, site: SiteAddresses, home_hosts: int) -> ProposedAction:
    evidence, is_host = _about(incident, address), address == plain_address(incident.host)
    has_home_end = home_hosts or any(map(site.is_home, filter(None, map(plain_address, incident.peers))))
    cautions = {
        "No completed handshake shows that the traffic was not forged.": not (
            evidence and evidence[0].completed
        ),
        "It may be a name server that only relays.": not is_host
        and any(e.port in _DNS_PORTS for e in evidence),
        "The evidence is about a name, and other names may share its address.": not is_host
        and (any(map(shares_its_address, evidence)) or _rests_on_a_listed_name(incident, address)),
        "Neither end is known to be a home host. Is --home right?": not has_home_end,
    }
    given = tuple(caution for caution, holds in cautions.items() if holds)
    witnesses = site.witnesses.get(str(address), 0)
    return ProposedAction("block", str(address), printable(incident.summary), incident, given, witnesses)

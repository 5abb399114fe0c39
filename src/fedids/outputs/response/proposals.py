"""Decides which actions an incident calls for, and which cautions a person should read before approving."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fedids.core.addresses import parse_address
from fedids.core.text import counted
from fedids.detection.incidents.families import INDICATOR, LEAD, LISTED_LOOKUP
from fedids.detection.incidents.incident import Incident
from fedids.detection.peers.networks import shares_its_address
from fedids.outputs.response.actions import Kind
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.suspects import (
    LOW,
    MEDIUM,
    Suspect,
    is_enough,
    is_high,
    severity_of_part,
    suspects_in,
)

DNS_PORTS = (53, 853)
# An address or a name is popular if this many home hosts use it, besides the one in the incident.
MANY_USERS = 3
POPULAR = "Many hosts use it."

_FORGEABLE = "No completed handshake shows that the traffic was not forged."
_WEAK = "The evidence about it is only medium, so it may be harmless traffic of an infected host."


@dataclass(frozen=True)
class ProposedAction:
    """An action that the evidence calls for. A policy never approves one that has a caution."""

    kind: Kind
    address: str
    reason: str
    incident: Incident | None
    cautions: tuple[str, ...]
    witnesses: int = 0
    severity: str = LOW
    """The severity of the evidence about this address alone."""
    is_source: bool = False
    """Whether the address began the traffic."""
    ports: tuple[int | None, ...] = ()
    """The ports in the evidence about the address."""


def proposals_of(incident: Incident, site: SiteAddresses) -> Iterator[ProposedAction]:
    """Yield the isolations and blocks that an incident calls for, except those that the site forbids."""
    if not _may_call_for_action(incident, site):
        return
    # An excused finding is one that an analyst has marked false before.
    incident = replace(incident, evidence=tuple(one for one in incident.evidence if not one.excused))
    for suspect in suspects_in(incident):
        address = suspect.address
        is_attacker = suspect.has_enough_evidence and suspect.is_source
        if is_attacker and not site.protects("isolate", address, incident):
            yield _isolation(suspect)
        if site.protects("block", address, incident):
            continue
        is_listed = str(address) in site.witnesses or suspect.is_listed
        if is_listed or (suspect.has_enough_evidence and suspect.may_be_hostile):
            yield _block(suspect, site, is_listed)
        if suspect.may_be_hostile and not suspect.is_source:
            yield from _blocks_of_names(suspect, site)


def proposals_of_listings(site: SiteAddresses) -> Iterator[ProposedAction]:
    """Yield a block for each listed address, since one is often listed only after its incidents here."""
    for text, witnesses in site.witnesses.items():
        if (address := parse_address(text)) and not site.protects("block", address):
            reason = f"{address} is listed: {counted(witnesses, 'site')} reported it."
            caution = "It rests on the listing alone."
            yield ProposedAction("block", str(address), reason, None, (caution,), witnesses, is_source=True)


def _may_call_for_action(incident: Incident, site: SiteAddresses) -> bool:
    """Rule out most incidents quickly, before their addresses are weighed one by one."""
    detectors = {one.detector for one in incident.evidence}
    # A resolver or a mail filter looks up listed names for others, and a lookup alone reaches no attacker.
    if incident.family == LEAD or detectors == {LISTED_LOOKUP}:
        return False
    if incident.evidence and all(one.excused for one in incident.evidence):
        return False
    if is_high(incident.severity) or incident.notes or INDICATOR in (incident.family, *detectors):
        return True
    return bool(site.witnesses) and any(str(parse_address(end)) in site.witnesses for end in _ends(incident))


def _ends(incident: Incident) -> set[str | None]:
    return {incident.host, *incident.peers, *(one.peer for one in incident.evidence)}


def _isolation(suspect: Suspect) -> ProposedAction:
    return ProposedAction(
        "isolate",
        str(suspect.address),
        suspect.summary,
        suspect.incident,
        ("It cuts off a home host, and whoever depends on that host.",),
        severity=suspect.severity,
        is_source=True,
    )


def _block(suspect: Suspect, site: SiteAddresses, is_listed: bool) -> ProposedAction:
    return ProposedAction(
        "block",
        str(suspect.address),
        suspect.summary,
        suspect.incident,
        tuple(_cautions(suspect, site, is_listed)),
        witnesses=site.witnesses.get(str(suspect.address), 0),
        severity=suspect.severity,
        is_source=suspect.is_source,
        ports=tuple(one.port for one in suspect.evidence),
    )


def _cautions(suspect: Suspect, site: SiteAddresses, is_listed: bool) -> Iterator[str]:
    evidence, is_peer = suspect.evidence, not suspect.is_host
    if not (evidence and evidence[0].completed):
        yield _FORGEABLE
    if is_peer and any(one.port in DNS_PORTS for one in evidence):
        yield "It may be a name server that only relays."
    if is_peer and (any(map(shares_its_address, evidence)) or suspect.rests_on_a_listed_name):
        yield "The evidence is about a name, and other names may share its address."
    if not _has_a_home_end(suspect.incident, site):
        yield "Neither end is known to be a home host. Is --home right?"
    if is_peer and not is_listed:
        if suspect.severity == MEDIUM:
            yield _WEAK
        if suspect.is_blamed_only_in_a_group:
            yield "The strong evidence is about several addresses together, and this one may be harmless."


def _has_a_home_end(incident: Incident, site: SiteAddresses) -> bool:
    # A host that is a prefix, a MAC address or a machine's name has no address to test.
    if incident.home and not parse_address(incident.host):
        return True
    return any(map(site.is_home, filter(None, map(parse_address, _ends(incident)))))


def _blocks_of_names(suspect: Suspect, site: SiteAddresses) -> Iterator[ProposedAction]:
    """Yield a block for each exact name that the host looked up to reach the address.

    No other name is blocked, since a host can claim any name in a handshake or a request.
    """
    if (grounds := suspect.grounds) is None:
        return
    at_address = [one for one in grounds.evidence if parse_address(one.peer) == suspect.address]
    for name in dict.fromkeys(one.looked_up for one in at_address if one.looked_up):
        about = [one for one in grounds.evidence if one.looked_up == name]
        severity = severity_of_part(grounds, about)
        if not is_enough(severity, grounds) or site.protects("block-name", name):
            continue
        cautions = []
        if any(one.users >= MANY_USERS for one in about):
            cautions.append(POPULAR)
        if not about[0].completed:
            cautions.append(_FORGEABLE)
        if severity == MEDIUM:
            cautions.append(_WEAK)
        reason, witnesses = suspect.summary_of(about), site.witnesses.get(str(suspect.address), 0)
        yield ProposedAction(
            "block-name", name, reason, suspect.incident, tuple(cautions), witnesses, severity
        )

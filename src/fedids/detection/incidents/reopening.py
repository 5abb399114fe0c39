"""Whether an incident is still the traffic that an analyst marked false."""

from fedids.detection.incidents import OF_THE_MODEL, PEERS, Incident
from fedids.detection.incidents.name_patterns import NamePattern
from fedids.detection.limits import FLOWS_TO_A_PEER, MANY_FLOWS

_GROWTH = 10


def change_since(judged: Incident, now: Incident) -> str | None:
    """What has changed, in words, or None."""
    if now.notes and not judged.notes:
        return "a peer in it has been listed"
    known = {item.detector: item.strength for item in reversed(judged.evidence)}
    for item in now.evidence:
        # A new model may call the same flows something else, so its opinion of them is no change.
        if item.detector not in OF_THE_MODEL and int(item.strength) > int(known.get(item.detector, 0)):
            return f"it has {'stronger' if item.detector in known else 'new'} evidence: {item.title.lower()}"
    if _knows_all_peers(judged):
        for peer, flows in _new_peers(judged, now).items():
            if flows >= FLOWS_TO_A_PEER:
                return f"it now involves {peer}"
    by_model = any(item.detector in OF_THE_MODEL for item in now.evidence)
    crossed = by_model and judged.count < MANY_FLOWS <= now.count and now.count >= 2 * judged.count
    if (
        crossed
        or (by_model and now.count >= max(_GROWTH * judged.count, MANY_FLOWS))
        or now.count >= _GROWTH * max(judged.count, MANY_FLOWS)
    ):
        return f"it has grown from {judged.count:,} flows to {now.count:,}"
    return None


def continues(judged: Incident, now: Incident) -> bool:
    """Whether a new incident of the same host is that traffic again, on another day or under another name."""
    if now.tenant != judged.tenant:
        return False
    comparable = (now.peers or _is_all_named(now)) and _knows_all_peers(judged)
    same_peers = not _new_peers(judged, now) if comparable else None
    same_ports = {item.port for item in now.evidence} <= {
        item.port for item in judged.evidence
    } or not judged.evidence
    alike = now.family == judged.family if same_peers is None else same_peers
    return alike and same_ports and change_since(judged, now) is None


def _new_peers(judged: Incident, now: Incident) -> dict[str, int]:
    """Count the flows of each peer that the verdict did not cover.

    A peer with a name is known by that name, at any address. Another name at a known address is a new peer.
    """
    named = [item for item in now.evidence if item.name]
    names = {item.name for item in judged.evidence if item.name}
    # The name of an address may be learned only after the verdict.
    unnamed = judged.peers.keys() - {item.peer for item in judged.evidence if item.name}
    if _is_all_named(judged):
        unnamed = set()
    new = {
        str(item.name): item.count
        for item in named
        if item.peer not in unnamed and not _is_among(str(item.name), names)
    }
    if _is_all_named(now):
        return new
    known = {*judged.peers, *(item.peer for item in named), *(item.name for item in named)}
    return new | {peer: flows for peer, flows in now.peers.items() if peer not in known}


def _is_among(name: str, judged: set[str]) -> bool:
    """A finding on many names is named for their domain, and a verdict on it covers each of them."""
    domains = (NamePattern(domain, subdomains=True) for domain in judged)
    return name in judged or any(domain.matches(name) and not domain.is_wide for domain in domains)


def _knows_all_peers(incident: Incident) -> bool:
    return len(incident.peers) < PEERS or _is_all_named(incident)


def _is_all_named(incident: Incident) -> bool:
    """Whether names account for all the incident's peers. Evidence that covers many peers has no name."""
    return bool(incident.evidence) and all(
        item.name and item.detector not in OF_THE_MODEL for item in incident.evidence
    )

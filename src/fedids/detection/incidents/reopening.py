"""Whether an incident is still the traffic that an analyst marked false."""

from fedids.detection.incidents import OF_THE_MODEL, PEERS, Incident
from fedids.detection.limits import FLOWS_TO_A_PEER, MANY_FLOWS

_GROWTH = 10


def change_since(judged: Incident, now: Incident) -> str | None:
    """What has changed, in words, or None."""
    if now.notes and not judged.notes:
        return "an address in it has been listed"
    known = {item.detector: item.strength for item in reversed(judged.evidence)}
    for item in now.evidence:
        # A new model may call the same flows something else, so its opinion of them is no change.
        if item.detector not in OF_THE_MODEL and int(item.strength) > int(known.get(item.detector, 0)):
            return f"it has {'stronger' if item.detector in known else 'new'} evidence: {item.title.lower()}"
    if len(judged.peers) < PEERS:
        for peer, flows in now.peers.items():
            if peer not in judged.peers and flows >= FLOWS_TO_A_PEER:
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
    same_peers = now.peers.keys() <= judged.peers.keys() if now.peers and len(judged.peers) < PEERS else None
    same_ports = {item.port for item in now.evidence} <= {
        item.port for item in judged.evidence
    } or not judged.evidence
    alike = now.family == judged.family if same_peers is None else same_peers
    return alike and same_ports and change_since(judged, now) is None

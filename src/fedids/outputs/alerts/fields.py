"""Works out the fields that several alert formats need, such as an incident's main flow and its two ends."""

import json
import math
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fedids.core.addresses import number_of
from fedids.detection.incidents.incident import Asset, Evidence, Incident, Sample, plain
from fedids.detection.peers.name_patterns import NamePattern
from fedids.detection.peers.networks import number_and_owner

PRODUCT = "fedids"
SENSOR = socket.gethostname()
# These are the scores that Elastic Security gives its own four severities, out of 100.
RISK = {"low": 21, "medium": 47, "high": 73, "critical": 99}

_NESTED = frozenset((dict, list))
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 47: "gre", 50: "esp", 58: "ipv6-icmp", 132: "sctp"}


@dataclass(frozen=True)
class End:
    """What is known of one end of a flow. `name` is a peer's domain name, or the host's own name."""

    address: str | None
    port: int | None
    name: str | None = None
    mac: str | None = None
    network: str | None = None

    @property
    def autonomous_system(self) -> tuple[int | None, str | None]:
        """The number and the owner of the network."""
        return number_and_owner(self.network) if self.network else (None, None)


def main_flow(incident: Incident) -> Sample:
    """Return the flow that fills a format's one pair of addresses.

    It is a flow with the strongest evidence's peer, if that evidence has one.
    """
    for evidence in incident.evidence[:1]:
        if evidence.peer or evidence.name or not incident.samples:
            return flow_of(incident, evidence)
    return incident.samples[0] if incident.samples else Sample()


def flow_of(incident: Incident, evidence: Evidence) -> Sample:
    """Return a sample flow between the host and the evidence's peer, or else their addresses and the port.

    A peer that is known only by name has no address: its flows lead to a proxy or a resolver.
    """
    ends = (incident.host, evidence.peer)
    for flow in incident.samples:
        if {flow.src_ip, flow.dst_ip} == set(ends) and evidence.port in (None, flow.dst_port):
            return flow
    source, destination = ends if _is_outward(incident) else ends[::-1]
    return Sample(src_ip=source, dst_ip=destination, dst_port=evidence.port)


def ends_of(incident: Incident, flow: Sample, evidence: Evidence | None = None) -> tuple[End, End]:
    """Describe a flow's source and destination. `evidence` is what the flow was chosen for, if anything."""

    def end(address: str | None, port: int | None, is_peer: bool) -> End:
        if address and address == incident.host:
            return End(address, port, incident.host_name, mac(incident.mac))
        about = [one for one in incident.evidence if address and one.peer == address]
        # One address may serve many names, so the evidence's own name comes first.
        if evidence and evidence.peer == address and (address or is_peer):
            about.insert(0, evidence)
        name = next((one.name for one in about if one.name), None)
        if address and not (name or ip(address)) and NamePattern.parse(address):
            name = address  # evidence on single flows gives a proxy's request as its peer
        return End(address, port, name, None, next((one.network for one in about if one.network), None))

    outward = _is_outward(incident)
    return end(flow.src_ip, flow.src_port, not outward), end(flow.dst_ip, flow.dst_port, outward)


def main_ends(incident: Incident) -> tuple[End, End]:
    return ends_of(incident, main_flow(incident), next(iter(incident.evidence), None))


def _is_outward(incident: Incident) -> bool:
    return incident.role == "source" or incident.host_count > 0


def protocol_name(flow: Sample) -> str | None:
    return _PROTOCOLS.get(flow.protocol or 0)


def ip(text: str | None) -> str | None:
    """Return the text if it is an IP address.

    A SIEM drops an alert with anything else in an address field.
    """
    try:
        number_of(text or "")
    except (OSError, ValueError):
        return None
    return text


def mac(text: str | None) -> str | None:
    """Return the text if it is a MAC address. A SIEM drops an alert with anything else in such a field."""
    return text if text and re.fullmatch(r"([0-9A-Fa-f]{2}[:-]){5}[0-9A-Fa-f]{2}", text) else None


def milliseconds(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def details(incident: Incident) -> dict[str, Any]:
    """Return the facts for which no standard has a field."""
    return {
        "family": incident.family,
        "severity": incident.severity,
        "host": incident.host,
        "host_name": incident.host_name,
        "mac": incident.mac,
        "tenant": incident.tenant,
        "case": incident.case,
        "asset": vars(incident.asset or Asset()),
        "hosts": list(incident.hosts),
        "host_count": incident.host_count or None,
        "role": incident.role if incident.count else None,
        "count": incident.count,
        "score": float(incident.score),
        "model": incident.model or None,
        "home": incident.home,
        "sensors": list(incident.sensors),
        "revision": incident.revision,
        "reopened": incident.reopened,
        "notes": list(incident.notes),
        "evidence": [evidence_details(one) for one in incident.evidence],
        "drivers": [vars(driver) for driver in incident.drivers],
        "samples": [vars(sample) for sample in incident.samples],
    }


def evidence_details(evidence: Evidence) -> dict[str, Any]:
    figures = {"numbers": _floats(evidence.numbers), "parts": _floats(evidence.parts)}
    sources = [{"address": one.address, "packets": float(one.packets)} for one in evidence.sources]
    return {
        **vars(evidence),
        "strength": float(evidence.strength),
        **figures,
        **dict.fromkeys(("times", "sizes", "ends")),
        "sources": sources,
    }


def _floats(values: Mapping[str, float]) -> dict[str, float]:
    """Make every number a float, since an index takes a field's type from the first value that it sees."""
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


def json_line(document: dict[str, Any]) -> str:
    return json.dumps(_without_blanks(document), default=plain, separators=(",", ":"))


def _without_blanks(value: dict[Any, Any] | list[Any]) -> Any:
    """Copy a dict or a list, leaving out None and empty dicts and lists at every depth."""
    kept = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) in _NESTED:
            if item and (inner := _without_blanks(item)):
                kept[key] = inner
        elif item is not None:
            kept[key] = item
    return kept if isinstance(value, dict) else list(kept.values())

"""What the alert formats share."""

import json
import math
import socket
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from fedids.detection.incidents import Evidence, Incident, Sample, plain

PRODUCT = "fedids"
SENSOR = socket.gethostname()

_NESTED = frozenset((dict, list))
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 47: "gre", 50: "esp", 58: "ipv6-icmp", 132: "sctp"}


def main_flow(incident: Incident) -> Sample:
    """The flow for a format's one pair of addresses: with the strongest evidence's peer, if it has one."""
    for evidence in incident.evidence[:1]:
        if evidence.peer or not incident.samples:
            return flow_of(incident, evidence)
    return incident.samples[0] if incident.samples else Sample()


def flow_of(incident: Incident, evidence: Evidence) -> Sample:
    """A sample flow between the host and the evidence's peer, or else just their addresses and the port."""
    ends = (incident.host, evidence.peer)
    for flow in incident.samples:
        if {flow.src_ip, flow.dst_ip} == set(ends) and evidence.port in (None, flow.dst_port):
            return flow
    source, destination = ends if incident.role == "source" or incident.host_count else ends[::-1]
    return Sample(src_ip=source, dst_ip=destination, dst_port=evidence.port)


def names(incident: Incident) -> dict[str | None, str]:
    """The peers' names by address, from the strongest evidence that has one."""
    return {one.peer: one.name for one in reversed(incident.evidence) if one.peer and one.name}


def fitted(incident: Incident, render: Callable[[Incident], str], most_bytes: int) -> Incident:
    """Shorten a shared alert's list of hosts until `render` gives few enough bytes. The count stays."""
    while len(incident.hosts) > 1 and (size := len(render(incident).encode())) > most_bytes:
        incident = replace(incident, hosts=incident.hosts[: max(1, len(incident.hosts) * most_bytes // size)])
    return incident


def protocol_name(flow: Sample) -> str | None:
    return _PROTOCOLS.get(flow.protocol or 0)


def ip(text: str | None) -> str | None:
    """The text if it is an IP address. A SIEM drops an alert that has anything else in an address field."""
    try:
        socket.inet_pton(socket.AF_INET6 if ":" in (text or "") else socket.AF_INET, text or "")
    except (OSError, ValueError):
        return None
    return text


def milliseconds(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def details(incident: Incident) -> dict[str, Any]:
    """What no standard has a field for."""
    return {
        "family": incident.family,
        "severity": incident.severity,
        "host": incident.host,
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
    # Always floats, because an index takes a field's type from the first value that it sees.
    numbers = {name: float(value) for name, value in evidence.numbers.items() if math.isfinite(value)}
    return {**vars(evidence), "strength": float(evidence.strength), "numbers": numbers, "times": None}


def json_line(document: dict[str, Any]) -> str:
    return json.dumps(_without_blanks(document), default=plain, separators=(",", ":"))


def _without_blanks(value: dict[Any, Any] | list[Any]) -> Any:
    """Copy a dict or a list, leaving out None and empty dicts and lists at every depth."""
    kept = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) in _NESTED:
            item = item and _without_blanks(item)
            if item:
                kept[key] = item
        elif item is not None:
            kept[key] = item
    return kept if isinstance(value, dict) else list(kept.values())

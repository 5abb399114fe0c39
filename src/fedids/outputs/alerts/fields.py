"""What the alert formats share."""

import json
import socket
from datetime import datetime
from importlib.metadata import version
from typing import Any

from fedids.detection.incidents import Incident, Sample, plain
from fedids.detection.suppressions import address_of

PRODUCT = "fedids"
VERSION = version(PRODUCT)
SENSOR = socket.gethostname()

_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 47: "gre", 50: "esp", 58: "ipv6-icmp", 132: "sctp"}


def first_flow(incident: Incident) -> Sample:
    return incident.samples[0] if incident.samples else Sample()


def protocol_name(flow: Sample) -> str | None:
    return _PROTOCOLS.get(flow.protocol or 0)


def ip(text: str | None) -> str | None:
    """The text if it is an IP address. A SIEM drops an alert that has anything else in an address field."""
    return text if address_of(text) and "%" not in str(text) else None


def milliseconds(time: datetime) -> int:
    return round(time.timestamp() * 1000)


def details(incident: Incident) -> dict[str, Any]:
    """What no standard has a field for."""
    return {
        "family": incident.family,
        "severity": incident.severity,
        "host": incident.host,
        "role": incident.role if incident.count else None,
        "count": incident.count,
        "score": incident.score,
        "model": incident.model,
        "revision": incident.revision,
        "notes": list(incident.notes),
        "drivers": [vars(driver) for driver in incident.drivers],
        "samples": [vars(sample) for sample in incident.samples],
    }


def json_line(document: dict[str, Any]) -> str:
    return json.dumps(_without_blanks(document), default=plain, separators=(",", ":"))


def _without_blanks(value: Any) -> Any:
    if isinstance(value, list):
        return [kept for kept in map(_without_blanks, value) if kept not in (None, {}, [])]
    if isinstance(value, dict):
        return {k: kept for k, v in value.items() if (kept := _without_blanks(v)) not in (None, {}, [])}
    return value

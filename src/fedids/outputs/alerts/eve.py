"""Writes an alert as Suricata's EVE does, for tools that already read that format."""

from datetime import datetime

from fedids.detection.incidents.descriptions import parts_of
from fedids.detection.incidents.incident import Incident
from fedids.outputs.alerts import fields

_SEVERITY = {"low": 3, "medium": 2, "high": 1, "critical": 1}


def render(incident: Incident) -> str:
    flow, technique, protocol = fields.main_flow(incident), incident.technique, None
    if flow.protocol is not None:
        protocol = (fields.protocol_name(flow) or str(flow.protocol)).upper().replace("IPV6", "IPv6")
    details = fields.details(incident)
    # Suricata writes every metadata value as a list of strings.
    metadata = {
        "incident_id": [incident.id],
        **{name: [v] for name, v in details.items() if not isinstance(v, list | dict)},
        **{f"asset_{name}": [v] for name, v in details["asset"].items()},
        "hosts": list(incident.hosts),
        "reason": list(incident.reasons),
        "detector": list(dict.fromkeys(one.detector for one in incident.evidence)),
        "peer": list(dict.fromkeys(one.peer for one in incident.evidence)),
        "peer_name": list(dict.fromkeys(one.name for one in incident.evidence)),
        "peer_network": list(dict.fromkeys(one.network for one in incident.evidence)),
        "score_parts": [f"{one.detector}: {parts_of(one)}" for one in incident.evidence if one.parts],
        "sensor": list(incident.sensors),
        "zeek_uid": [sample.uid for sample in incident.samples],
        "community_id": [sample.community_id for sample in incident.samples],
        "mitre_technique_id": [technique and technique.id],
        "mitre_tactic_id": [technique and technique.tactic_id],
    }
    source, destination = fields.main_ends(incident)
    document = {
        "timestamp": _time(incident.last),
        "event_type": "alert",
        "host": fields.SENSOR,
        "flow_id": int(incident.id[:12], 16),
        "src_ip": fields.ip(flow.src_ip),
        "src_port": flow.src_port,
        "dest_ip": fields.ip(flow.dst_ip),
        "dest_port": flow.dst_port,
        "proto": protocol,
        "ether": {"src_mac": source.mac, "dest_mac": destination.mac},
        "community_id": flow.community_id,
        "flow": {"start": _time(incident.first), "end": _time(incident.last)},
        "alert": {
            "action": "allowed",
            "gid": 1,
            "signature_id": incident.kind.number,
            "rev": 1,
            "signature": f"FEDIDS {incident.kind.title}",
            "category": incident.family,
            "severity": _SEVERITY[incident.severity],
            "metadata": {
                name: [_text(v) for v in values if v is not None] for name, values in metadata.items()
            },
        },
    }
    return fields.json_line(document)


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _time(time: datetime) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.%f%z")

"""Writes an alert in the Elastic Common Schema, version 9.4."""

from fedids.core.release import VERSION
from fedids.detection.incidents.families import HEALTH
from fedids.detection.incidents.incident import Incident
from fedids.outputs.alerts import fields


def render(incident: Incident) -> str:
    flow, technique = fields.main_flow(incident), incident.technique
    addresses = dict.fromkeys(
        [incident.host, *incident.hosts, *(one.peer for one in incident.evidence), *incident.peers]
    )
    names = [
        *(one.name for one in incident.evidence),
        incident.host_name,
        incident.asset and incident.asset.name,
    ]
    source, destination = fields.main_ends(incident)
    document = {
        "@timestamp": incident.last,
        "ecs": {"version": "9.4.0"},
        "message": incident.title,
        "event": {
            "kind": "alert",
            "category": ["host"] if incident.family == HEALTH else ["intrusion_detection", "network"],
            "type": ["info"],
            "module": fields.PRODUCT,
            "dataset": f"{fields.PRODUCT}.{HEALTH if incident.family == HEALTH else 'incident'}",
            "id": incident.id,
            "sequence": incident.revision,
            "severity": fields.RISK[incident.severity],
            "risk_score": float(fields.RISK[incident.severity]),
            "reason": incident.summary,
            "start": incident.first,
            "end": incident.last,
        },
        "rule": {
            "id": str(incident.kind.number),
            "name": incident.kind.title,
            "category": incident.family,
            "version": incident.model or None,
        },
        "source": _end(source),
        "destination": _end(destination),
        "organization": {"name": incident.tenant},
        "network": {
            "transport": fields.protocol_name(flow),
            "iana_number": None if flow.protocol is None else str(flow.protocol),
            "community_id": flow.community_id,
        },
        "related": {
            "ip": [fields.ip(address) for address in addresses],
            "hosts": list(dict.fromkeys(names)),
        },
        "observer": {
            "type": "ids",
            "product": fields.PRODUCT,
            "version": VERSION,
            "hostname": fields.SENSOR,
            "name": ", ".join(incident.sensors) or None,
        },
        "threat": technique
        and {
            "framework": "MITRE ATT&CK",
            "technique": {"id": [technique.id], "name": [technique.name]},
            "tactic": {"id": [technique.tactic_id], "name": [technique.tactic]},
        },
        fields.PRODUCT: fields.details(incident),
    }
    return fields.json_line(document)


def _end(end: fields.End) -> dict[str, object]:
    number, owner = end.autonomous_system
    return {
        "address": end.address or end.name,
        "ip": fields.ip(end.address),
        "port": end.port,
        "domain": end.name,
        "mac": end.mac and end.mac.upper().replace(":", "-"),
        "as": {"number": number, "organization": {"name": owner}},
    }

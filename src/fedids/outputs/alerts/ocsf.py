"""Writes an alert as a Detection Finding of OCSF 1.8.0."""

from typing import Any

from fedids.core.release import VERSION
from fedids.detection.incidents.families import ANOMALY, HEALTH, INDICATOR, LEAD, SEVERITIES
from fedids.detection.incidents.incident import Evidence, Incident, Sample
from fedids.outputs.alerts import fields

_CLASS = 2004
_CREATE, _UPDATE = 1, 2
_RULE, _BEHAVIOURAL, _STATISTICAL, _LEARNING = 1, 2, 3, 4
_ANALYTIC = {HEALTH: _RULE, INDICATOR: _RULE, LEAD: _RULE, ANOMALY: _STATISTICAL}


def render(incident: Incident) -> str:
    activity, technique = _CREATE if incident.revision == 1 else _UPDATE, incident.technique
    attack = technique and {
        "technique": {"uid": technique.id, "name": technique.name},
        "tactic": {"uid": technique.tactic_id, "name": technique.tactic},
    }
    is_opinion = not incident.evidence_alone
    document = {
        "category_uid": 2,
        "class_uid": _CLASS,
        "activity_id": activity,
        "type_uid": _CLASS * 100 + activity,
        "severity_id": 2 + SEVERITIES.index(incident.severity),
        "severity": incident.severity.title(),
        "time": fields.milliseconds(incident.last),
        "count": incident.count or None,
        "is_alert": True,
        "risk_level_id": 1 + SEVERITIES.index(incident.severity),
        "risk_score": fields.RISK[incident.severity],
        # Only a model's finding has a score. Other findings have 1, which does not measure confidence.
        "confidence_score": round(100 * incident.score) if incident.model and is_opinion else None,
        "message": incident.title,
        "metadata": {
            "version": "1.8.0",
            "product": {"name": fields.PRODUCT, "version": VERSION},
            "source": fields.SENSOR,
            "tenant_uid": incident.tenant,
            "correlation_uid": incident.case,
        },
        "finding_info": {
            "uid": incident.id,
            "title": incident.title,
            "desc": incident.summary,
            "types": [incident.family],
            "first_seen_time": fields.milliseconds(incident.first),
            "last_seen_time": fields.milliseconds(incident.last),
            "analytic": {
                "type_id": _ANALYTIC.get(incident.family, _LEARNING if incident.model else _BEHAVIOURAL),
                "uid": str(incident.kind.number),
                "name": incident.kind.title,
                "version": incident.model or None,
            },
            "attacks": [attack],
            "data_sources": list(incident.sensors),
        },
        "evidences": [
            *(_evidence(incident, one) for one in incident.evidence),
            *(_flow(incident, flow) for flow in incident.samples),
        ],
        "resources": [
            *({"type": "host", "name": host, "ip": fields.ip(host)} for host in incident.hosts),
            _asset(incident),
        ],
        "unmapped": {**fields.details(incident), "hosts": None, "samples": None, "evidence": None},
    }
    return fields.json_line(document)


def _asset(incident: Incident) -> dict[str, Any] | None:
    if not (asset := incident.asset):
        return None
    return {
        "type": "host",
        "name": asset.name or incident.host,
        "ip": fields.ip(incident.host),
        "owner": {"name": asset.owner},
        "criticality": asset.importance,
    }


def _evidence(incident: Incident, evidence: Evidence) -> dict[str, Any]:
    flow = _flow(incident, fields.flow_of(incident, evidence), evidence)
    return {"name": evidence.title, **flow, "data": fields.evidence_details(evidence)}


def _flow(incident: Incident, flow: Sample, evidence: Evidence | None = None) -> dict[str, Any]:
    source, destination = fields.ends_of(incident, flow, evidence)
    return {
        "src_endpoint": _endpoint(source),
        "dst_endpoint": _endpoint(destination),
        "connection_info": {
            "direction_id": 0,
            "uid": flow.uid,
            "community_uid": flow.community_id,
            "protocol_num": flow.protocol,
            "protocol_name": fields.protocol_name(flow),
        },
    }


def _endpoint(end: fields.End) -> dict[str, Any] | None:
    if end.address is None and end.name is None:
        return None
    number, owner = end.autonomous_system
    return {
        "ip" if fields.ip(end.address) else "name": end.address,
        "port": end.port,
        "hostname": end.name,
        "mac": end.mac,
        "autonomous_system": {"number": number, "name": owner},
    }

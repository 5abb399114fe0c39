"""Writes an alert in ArcSight's Common Event Format."""

from fedids.core.release import VERSION
from fedids.core.text import printable
from fedids.detection.incidents.descriptions import parts_of
from fedids.detection.incidents.incident import Asset, Incident
from fedids.outputs.alerts import fields
from fedids.outputs.alerts.shortening import with_fewer_hosts

_SEVERITY = {"low": 3, "medium": 5, "high": 8, "critical": 10}
_ESCAPES = str.maketrans({"\\": "\\\\", "=": "\\=", "\n": "\\n", "\r": "\\r"})
# With its syslog header, a line stays within the 2,048 bytes that any receiver should take.
_LINE_BYTES, _HOSTS_BYTES = 1890, 640
# Values are cut to the first of these lengths that lets the line fit.
_VALUE_BYTES = (255, 127, 45)
_NETWORK = {True: "home", False: "outside", None: None}


def render(incident: Incident) -> str:
    incident = with_fewer_hosts(incident, _hosts, _HOSTS_BYTES)
    flow, technique = fields.main_flow(incident), incident.technique
    (source, destination), asset = fields.main_ends(incident), incident.asset or Asset()
    extension: dict[str, object] = {
        "externalId": incident.id,
        "rt": fields.milliseconds(incident.last),
        "start": fields.milliseconds(incident.first),
        "end": fields.milliseconds(incident.last),
        "cat": incident.family,
        "cnt": incident.count or None,
        "dvchost": fields.SENSOR,
        "deviceExternalId": ",".join(incident.sensors),
        "customerExternalID": incident.tenant,
        "shost": source.name,
        "dhost": destination.name,
        "smac": source.mac and source.mac.replace("-", ":"),
        "dmac": destination.mac and destination.mac.replace("-", ":"),
        "reason": parts_of(incident.evidence[0]) if incident.evidence else None,
        "spt": flow.src_port,
        "dpt": flow.dst_port,
        "proto": (fields.protocol_name(flow) or "").upper(),
        # The standard's own custom fields are all taken, and it lets a vendor add keys of its own.
        "fedidsCase": incident.case,
        "fedidsAssetName": asset.name,
        "fedidsAssetOwner": asset.owner,
        "fedidsAssetImportance": asset.importance,
    }
    custom = {
        "cs1": ("model", incident.model),
        "cs2": ("communityId", flow.community_id),
        "cs3": ("zeekUids", ",".join(sample.uid for sample in incident.samples if sample.uid)),
        "cs4": ("mitreTechnique", technique and technique.id),
        "cs5": ("detectors", ",".join(dict.fromkeys(one.detector for one in incident.evidence))),
        "cs6": ("hostNetwork", _NETWORK[incident.home]),
        "flexString2": ("peerNetwork", destination.network or source.network),
        "cn1": ("revision", incident.revision),
        "cn2": ("hostCount", incident.host_count),
        "cfp1": ("score", incident.score),
    }
    ends = (("src", "c6a2", "Source", flow.src_ip), ("dst", "c6a3", "Destination", flow.dst_ip))
    for key, key6, end, address in ends:
        if ":" in (fields.ip(address) or ""):
            custom[key6] = (f"{end} IPv6 Address", address)
        else:
            extension[key] = fields.ip(address)
    for key, (label, value) in custom.items():
        if value:
            extension |= {f"{key}Label": label, key: value}
    values = {key: str(value) for key, value in extension.items() if value not in (None, "")}
    hosts = f" flexString1Label=hosts flexString1={_escaped(_hosts(incident), _HOSTS_BYTES)}"
    # The header holds nothing from a log, and so nothing to escape.
    product, kind = fields.PRODUCT, incident.kind
    header = f"CEF:0|{product}|{product}|{VERSION}|{kind.number}|{kind.title}"
    for most in _VALUE_BYTES:
        pairs = " ".join(f"{key}={_escaped(value, most)}" for key, value in values.items())
        line = f"{header}|{_SEVERITY[incident.severity]}|{pairs}{hosts if incident.hosts else ''} msg="
        if len(line.encode()) <= _LINE_BYTES:
            break
    # ArcSight keeps 1,023 characters of a message.
    return line + _escaped(incident.summary, min(1023, max(0, _LINE_BYTES - len(line.encode()))))


def _hosts(incident: Incident) -> str:
    return ",".join(incident.hosts)


def _escaped(text: str, most: int) -> str:
    text = text[:most]
    while len((escaped := printable(text.translate(_ESCAPES))).encode()) > most:
        text = text[: len(text) * 9 // 10]
    return escaped

"""Reads flows that a SIEM has renamed: the Elastic Common Schema, Security Onion's variant, and
Splunk's CIM.
"""

from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import NO_TEXT, Columns, ip_bytes
from fedids.flows.formats.firewalls import FORTIGATE_OPEN_SESSIONS
from fedids.flows.formats.zeek import TCP_STATES, shows_syn
from fedids.flows.names import siem as names
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import mac, text

_KINDS = "event.dataset data_stream.dataset event.kind event.action suricata.eve.event_type type"
_FLOW_DATASETS = r"^(zeek\.connection|corelight\.conn|network_traffic\.flow)$"
_SENSORS_DATASETS = r"^(zeek|corelight|network_traffic)\."


def _ecs_kinds(header: Header, record: Columns) -> Columns:
    """Ignore the events that are not flows, and turn frame sizes into IP bytes.

    An index holds every kind of event, and alerts and requests repeat their flow's counts.
    """

    def says(key: str, pattern: str) -> pl.Expr:
        return text(key).str.contains(pattern).fill_null(False) if header.has(key) else pl.lit(False)

    def dataset(pattern: str) -> pl.Expr:
        return says("event_dataset", pattern) | says("data_stream_dataset", pattern)

    counts = [record[name] for name in ("src_packets", "src_bytes") if name in record]
    is_flow = dataset(_FLOW_DATASETS)
    is_other = dataset(_SENSORS_DATASETS) | (pl.coalesce(counts).is_null() if counts else False)
    is_other |= says("suricata_eve_event_type", ".") & ~says("suricata_eve_event_type", "^flow$")
    in_frames = dataset(r"^suricata|^network_traffic|^flow$") | says("type", "^flow$")
    sizes = {
        f"{side}_bytes": pl.when(in_frames).then(ip_bytes(size, packets)).otherwise(size)
        for side in ("src", "dst")
        if (size := record.get(f"{side}_bytes")) is not None
        and (packets := record.get(f"{side}_packets")) is not None
    }
    return {
        **sizes,
        "src_mac": mac("source_mac"),
        **_syn_by_zeek(header, record, "zeek_connection"),
        "ignore": (is_other & ~is_flow)
        | says("event_kind", "^alert$")
        | says("event_action", "^(start|flow_started)$"),
    }


def _syn_by_zeek(header: Header, record: Columns, prefix: str) -> Columns:
    state, history = f"{prefix}_state", f"{prefix}_history"
    if not (header.shows(state) and "protocol" in record):
        return {}
    letters = text(history) if header.has(history) else NO_TEXT
    return {"syn": shows_syn(record["protocol"], text(state), letters)}


def _is_ecs(header: Header) -> bool:
    return any(header.written.get(f"{side}_ip", "").endswith(f"{side}.ip") for side in ("source", "client"))


_ECS = mapped(
    "ecs",
    start="event.start|@timestamp",
    end="event.end",
    duration="event.duration",
    duration_unit="ns",
    src_ip="source.ip|client.ip",
    dst_ip="destination.ip|server.ip",
    src_port="source.port|client.port",
    dst_port="destination.port|server.port",
    protocol="network.transport|network.iana_number",
    src_packets="source.packets|client.packets",
    dst_packets="destination.packets|server.packets",
    src_bytes="source.bytes|client.bytes",
    dst_bytes="destination.bytes|server.bytes",
    icmp_type="zeek.connection.icmp.type",
    icmp_code="zeek.connection.icmp.code",
    tcp_flags="netflow.tcp_control_bits|aws.vpcflow.tcp_flags",
    state="zeek.connection.state",
    states=TCP_STATES,
    uid="zeek.session_id|event.id",
    sensor="observer.name|observer.hostname|observer.ip",
    sampling_rate="netflow.sampling_interval|netflow.sampler_random_interval",
    observer="netflow.ingress_interface|aws.vpcflow.interface_id",
    observed_direction="netflow.flow_direction",
    nat_dst_ip="destination.nat.ip|netflow.post_nat_destination_ipv4_address",
    nat_dst_port="destination.nat.port|netflow.post_napt_destination_transport_port",
    ongoing={"flow.final": "false", "event.code": FORTIGATE_OPEN_SESSIONS},
    denied={"aws.vpcflow.action": "REJECT"},
    start_is_end={"event.dataset|data_stream.dataset": "fortinet*"},
    refine=_ecs_kinds,
    naming=names.names,
)
ECS = replace(
    _ECS, recognises=_is_ecs, fields=[*_ECS.fields, *_KINDS.split()], name_fields=names.ECS_FIELDS.split()
)


def _is_no_connection(header: Header) -> pl.Expr:
    if header.shows("event_dataset") and not header.shows("connection_state"):
        return ~text("event_dataset").is_in(["conn", "zeek.conn"])
    return text("connection_state").is_null()


# Security Onion keeps Zeek's seconds in event.duration, and its payload in client.bytes.
_SECURITY_ONION = mapped(
    "security-onion",
    start="connection.start|@timestamp",
    duration="event.duration",
    src_ip="source.ip|client.ip",
    dst_ip="destination.ip|server.ip",
    src_port="source.port|client.port",
    dst_port="destination.port|server.port",
    protocol="network.transport",
    src_packets="client.packets",
    dst_packets="server.packets",
    src_bytes="client.ip_bytes",
    dst_bytes="server.ip_bytes",
    state="connection.state",
    states=TCP_STATES,
    uid="log.id.uid",
    sensor="observer.name",
    one_way=False,
    naming=names.names,
    refine=lambda header, record: {
        "ignore": _is_no_connection(header),
        "src_mac": mac("source_mac"),
        **_syn_by_zeek(header, record, "connection"),
    },
)


def _is_security_onion(header: Header) -> bool:
    """Recognise Security Onion by its own fields, or by its name for Zeek's conn.log in a narrow export."""
    datasets = header.sample.get_column("event_dataset", default=pl.Series()).cast(pl.String)
    marked = header.shows("client_ip_bytes", "connection_state", "log_id_uid")
    return _is_ecs(header) and (marked or datasets.is_in(["conn", "zeek.conn"]).any())


SECURITY_ONION = replace(
    _SECURITY_ONION,
    recognises=_is_security_onion,
    name_fields=[*names.ECS_FIELDS.split(), *names.SECURITY_ONION_FIELDS.split()],
)

_SPLUNK_CIM = mapped(
    "splunk-cim",
    start="_time",
    duration="duration",
    src_ip="src_ip|src",
    dst_ip="dest_ip|dest",
    src_port="src_port",
    dst_port="dest_port",
    protocol="transport",
    src_packets="packets_out",
    dst_packets="packets_in",
    src_bytes="bytes_out",
    dst_bytes="bytes_in",
    tcp_flags="tcp_flag",
    sensor="dvc",
    nat_dst_ip="dest_translated_ip",
    nat_dst_port="dest_translated_port",
    # Splunk Stream counts in and out from the server's point of view.
    counts_reversed={"sourcetype": "stream:*"},
)
SPLUNK_CIM = replace(
    _SPLUNK_CIM, recognises=lambda header: header.has("time", "bytes_out") and _SPLUNK_CIM.recognises(header)
)

"""Reads Suricata's EVE log.

The records are its events of type `flow`, or failing those, of type `netflow`.
"""

from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import (
    Columns,
    Format,
    connection_state,
    ip_bytes,
    opened_by_syn,
    own,
    ports,
    tcp_state,
)
from fedids.flows.names import suricata as names
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, mac, number, protocol, text, time

_FIELDS = (
    "event_type flow_id src_ip src_port dest_ip dest_port proto icmp_type icmp_code app_proto flow.start "
    "flow.end flow.pkts_toserver flow.pkts_toclient flow.bytes_toserver flow.bytes_toclient flow.state "
    "tcp.tcp_flags_ts tcp.tcp_flags_tc"
)


def _recognises(header: Header) -> bool:
    marks = ("flow_id", "in_iface", "pcap_cnt", "stats_uptime", "log_level")
    counted = header.has("src_ip", "dest_ip", "flow_start", "flow_pkts_toserver")
    return (
        counted or (header.has("timestamp", "event_type") and header.shows(*marks)) or _is_statistics(header)
    )


def _is_statistics(header: Header) -> bool:
    return header.has("timestamp", "event_type") and len(header.written) <= 3


def _ip_bytes(header: Header, size: pl.Expr, packets: pl.Expr) -> pl.Expr:
    """Return IP bytes. Suricata counts whole frames, except in AWS Network Firewall, where it sees none."""
    return size if header.shows("firewall_name") else ip_bytes(size, packets)


def _columns(header: Header, options: ReadOptions) -> Columns:
    sent, received = number("flow_pkts_toserver"), number("flow_pkts_toclient")
    flags = [text(f"tcp_tcp_flags_{side}").str.to_integer(base=16, strict=False) for side in ("ts", "tc")]
    return {
        "ignore": text("event_type") != "flow",
        "start": time("flow_start"),
        "duration": (time("flow_end") - time("flow_start")).dt.total_microseconds() / 1e6,
        "src_ip": address("src_ip"),
        "dst_ip": address("dest_ip"),
        **ports(
            protocol("proto"),
            number("src_port"),
            number("dest_port"),
            number("icmp_type"),
            number("icmp_code"),
        ),
        "protocol": protocol("proto"),
        "src_packets": sent,
        "dst_packets": received,
        "src_bytes": _ip_bytes(header, number("flow_bytes_toserver"), sent),
        "dst_bytes": _ip_bytes(header, number("flow_bytes_toclient"), received),
        "state": connection_state(protocol("proto"), received, tcp_state(*flags)),
        "uid": text("flow_id"),
        "syn": opened_by_syn(protocol("proto"), *flags),
        "sensor": _sensor(header),
        "src_mac": mac(header.first("ether_src_macs", "ether_src_mac")),
        **own(
            "suricata",
            {
                "app_proto": pl.when(text("app_proto") != "failed").then(text("app_proto")),
                "state": text("flow_state"),
            },
        ),
    }


def _sensor(header: Header) -> pl.Expr:
    return text(header.first("firewall_name", "host"))


FORMAT = Format(
    "suricata",
    _recognises,
    _columns,
    categories=("app_proto", "state"),
    fields=_FIELDS.split(),
    names=lambda header: names.names(_sensor(header)),
    name_fields=["timestamp", *names.FIELDS.split()],
)


def _netflow_columns(header: Header, record: Columns) -> Columns:
    return {
        "src_bytes": _ip_bytes(header, number("netflow_bytes"), number("netflow_pkts")),
        "src_flags": text("tcp_tcp_flags").str.to_integer(base=16, strict=False)
        if header.has("tcp_tcp_flags")
        else record["src_flags"],
    }


_NETFLOW = mapped(
    "suricata",
    start="netflow.start",
    end="netflow.end",
    src_ip="src_ip",
    dst_ip="dest_ip",
    src_port="src_port",
    dst_port="dest_port",
    protocol="proto",
    src_packets="netflow.pkts",
    src_bytes="netflow.bytes",
    icmp_type="icmp_type",
    icmp_code="icmp_code",
    uid="flow_id",
    sensor="firewall_name|host",
    only={"event_type": "netflow"},
    refine=_netflow_columns,
)
NETFLOW = replace(
    FORMAT,
    recognises=lambda header: header.has("netflow_pkts", "src_ip", "dest_ip") and not header.has("flow_end"),
    columns=_NETFLOW.columns,
    fields=[*_NETFLOW.fields, "tcp.tcp_flags"],
    client="order",
)

"""Suricata's EVE log. Its events of type `flow` are the records, or else those of type `netflow`."""

from dataclasses import replace

import polars as pl

from fedids.flows.cells import address, number, protocol, text, time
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
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header

_FIELDS = (
    "event_type flow_id src_ip src_port dest_ip dest_port proto icmp_type icmp_code app_proto flow.start "
    "flow.end flow.pkts_toserver flow.pkts_toclient flow.bytes_toserver flow.bytes_toclient flow.state "
    "tcp.tcp_flags_ts tcp.tcp_flags_tc"
)
_NAME_FIELDS = (
    "dns.type dns.id dns.rrname dns.rrtype dns.rcode dns.rdata dns.queries dns.answers dns.grouped tls.sni"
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
    """AWS Network Firewall gives Suricata packets without their frames."""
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
        "sensor": text(header.first("firewall_name", "host")),
        **own(
            "suricata",
            {
                "app_proto": pl.when(text("app_proto") != "failed").then(text("app_proto")),
                "state": text("flow_state"),
            },
        ),
    }


def _names(header: Header) -> Columns:
    is_answer = text("dns_type").is_in(["answer", "response"])
    # Some versions write an answer from the server to the client, and others as its flow runs.
    backwards = is_answer & (number("src_port") < number("dest_port"))

    def asked(field: str) -> pl.Expr:
        """Version 3 lists the queries, and version 2 has the one query's fields beside the others."""
        return pl.coalesce(text(f"dns_{field}"), text("dns_queries").str.json_path_match(f"$[0].{field}"))

    return {
        "start": time("timestamp"),
        "src_ip": pl.when(backwards).then(address("dest_ip")).otherwise(address("src_ip")),
        "dst_ip": pl.when(backwards).then(address("src_ip")).otherwise(address("dest_ip")),
        "dst_port": pl.when(backwards).then(number("src_port")).otherwise(number("dest_port")),
        "kind": pl.when(text("event_type").is_in(["dns", "tls"])).then(text("event_type")),
        "name": pl.coalesce(asked("rrname"), text("tls_sni")),
        "query_type": asked("rrtype"),
        "response": pl.when(is_answer).then(text("dns_rcode")),
        "answers": pl.coalesce(text("dns_answers"), text("dns_grouped"), text("dns_rdata")),
        "transaction": pl.concat_str(text("flow_id").fill_null(""), text("dns_id"), separator=" "),
        "is_answer": is_answer,
    }


FORMAT = Format(
    "suricata",
    _recognises,
    _columns,
    categories=("app_proto", "state"),
    fields=_FIELDS.split(),
    names=_names,
    name_fields=_NAME_FIELDS.split(),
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

"""Suricata's EVE log. Its events of type `flow` are the records."""

import polars as pl

from fedids.flows.cells import address, number, protocol, text, time
from fedids.flows.format import Columns, Format, Header, connection_state, ip_bytes, own, ports, tcp_state
from fedids.flows.record import ReadOptions

_FIELDS = (
    "event_type flow_id src_ip src_port dest_ip dest_port proto icmp_type icmp_code app_proto flow/start "
    "flow/end flow/pkts_toserver flow/pkts_toclient flow/bytes_toserver flow/bytes_toclient flow/state "
    "tcp/tcp_flags_ts tcp/tcp_flags_tc"
)
_NAME_FIELDS = (
    "dns/type dns/id dns/rrname dns/rrtype dns/rcode dns/rdata dns/queries dns/answers dns/grouped tls/sni"
)


def _recognises(header: Header) -> bool:
    return header.has("timestamp", "event_type") and any(
        header.has(key) for key in ("flow_id", "in_iface", "pcap_cnt", "stats", "log_level", "flow_start")
    )


def _columns(header: Header, options: ReadOptions) -> Columns:
    sent, received = number("flow_pkts_toserver"), number("flow_pkts_toclient")
    flags = (text(f"tcp_tcp_flags_{side}").str.to_integer(base=16, strict=False) for side in ("ts", "tc"))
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
        "src_bytes": ip_bytes(number("flow_bytes_toserver"), sent),
        "dst_bytes": ip_bytes(number("flow_bytes_toclient"), received),
        "state": connection_state(protocol("proto"), received, tcp_state(*flags)),
        "uid": text("flow_id"),
        "sensor": text("host"),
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
    json_fields=_FIELDS.split(),
    names=_names,
    name_fields=_NAME_FIELDS.split(),
)

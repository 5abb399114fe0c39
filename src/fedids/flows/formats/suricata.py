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
        **own(
            "suricata",
            {
                "app_proto": pl.when(text("app_proto") != "failed").then(text("app_proto")),
                "state": text("flow_state"),
            },
        ),
    }


FORMAT = Format(
    "suricata", _recognises, _columns, categories=("app_proto", "state"), json_fields=_FIELDS.split()
)

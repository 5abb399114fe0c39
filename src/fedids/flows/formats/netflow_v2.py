"""Reads the University of Queensland's NetFlow data sets, such as NF-UNSW-NB15-v2, which nProbe made."""

import polars as pl

from fedids.flows.format import Columns, Format, connection_state, opened_by_syn, own, tcp_state
from fedids.flows.labels.tidying import most_specific
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, label, number, protocol, time

_NUMBERS = (
    "tcp_flags client_tcp_flags server_tcp_flags duration_in duration_out min_ttl max_ttl longest_flow_pkt "
    "shortest_flow_pkt min_ip_pkt_len max_ip_pkt_len src_to_dst_second_bytes dst_to_src_second_bytes "
    "retransmitted_in_bytes retransmitted_in_pkts retransmitted_out_bytes retransmitted_out_pkts "
    "src_to_dst_avg_throughput dst_to_src_avg_throughput num_pkts_up_to_128_bytes num_pkts_128_to_256_bytes "
    "num_pkts_256_to_512_bytes num_pkts_512_to_1024_bytes num_pkts_1024_to_1514_bytes tcp_win_max_in "
    "tcp_win_max_out icmp_type icmp_ipv4_type dns_query_type dns_ttl_answer ftp_command_ret_code"
)
_WRAP_MILLISECONDS = 2**32 // 1000
_LONGEST_WRAPPED = 300_000


def _recognises(header: Header) -> bool:
    return header.has("in_bytes", "in_pkts", "out_bytes", "out_pkts", "flow_duration_milliseconds")


def _columns(header: Header, options: ReadOptions) -> Columns:
    # Published rows hold a negated duration, wrapped at 32 bits: 4,294,951 beside a DURATION_IN of 16.
    written = number("flow_duration_milliseconds")
    unwrapped = _WRAP_MILLISECONDS - written
    milliseconds = pl.when(unwrapped.is_between(0, _LONGEST_WRAPPED)).then(unwrapped).otherwise(written)
    flags = number("client_tcp_flags"), number("server_tcp_flags")
    columns = {
        "start": time("flow_start_milliseconds"),
        "duration": milliseconds / 1000,
        "src_ip": address("ipv4_src_addr"),
        "src_port": number("l4_src_port"),
        "dst_ip": address("ipv4_dst_addr"),
        "dst_port": number("l4_dst_port"),
        "protocol": protocol("protocol"),
        "src_packets": number("in_pkts"),
        "dst_packets": number("out_pkts"),
        "src_bytes": number("in_bytes"),
        "dst_bytes": number("out_bytes"),
        "state": connection_state(protocol("protocol"), number("out_pkts"), tcp_state(*flags)),
        "syn": opened_by_syn(protocol("protocol"), *flags),
    }
    if header.has("attack"):
        columns["label"] = (
            most_specific(label("label"), label("attack")) if header.has("label") else label("attack")
        )
    return columns | own(
        "netflow-v2",
        {
            # It is parsed and rounded, so that 7 and 7.0 are one application, as are 7.1779999 and 7.178.
            "l7_proto": number("l7_proto").round(3).cast(pl.String),
            "flow_duration_milliseconds": pl.when(milliseconds >= 0).then(milliseconds),
            **{name: number(name) for name in _NUMBERS.split()},
        },
    )


FORMAT = Format("netflow-v2", _recognises, _columns, categories=("l7_proto",))

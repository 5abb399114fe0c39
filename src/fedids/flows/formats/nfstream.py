"""Reads nfstream's CSV in its default accounting mode, which counts whole frames."""

import polars as pl

from fedids.flows.format import (
    NO_NUMBER,
    NO_TEXT,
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
from fedids.flows.values.cells import address, number, protocol
from fedids.flows.values.times import from_epoch_units

SIZES = ("min_ps", "mean_ps", "max_ps")
_SIDES = ("src2dst", "dst2src")
_FLAGS = ("fin", "syn", "rst", "psh", "ack", "urg")
_STATISTICS = [
    f"{side}_{name}"
    for side in _SIDES
    for name in (
        "duration_ms",
        *SIZES,
        "stddev_ps",
        *(f"{statistic}_piat_ms" for statistic in ("min", "mean", "stddev", "max")),
        *(f"{flag}_packets" for flag in _FLAGS),
    )
]
_REQUIRED = [
    *("src_ip", "src_port", "dst_ip", "dst_port", "protocol"),
    *("bidirectional_first_seen_ms", "bidirectional_duration_ms"),
    *(f"{side}_{unit}" for side in _SIDES for unit in ("packets", "bytes")),
]
COLUMNS = _REQUIRED + _STATISTICS


def _recognises(header: Header) -> bool:
    return header.has("src2dst_packets", "src2dst_bytes", "dst2src_packets", "dst2src_bytes")


def _columns(header: Header, options: ReadOptions) -> Columns:
    sent, received = number("src2dst_packets"), number("dst2src_packets")
    masks = [
        pl.sum_horizontal(
            (number(f"{side}_{flag}_packets") > 0) * (1 << bit) for bit, flag in enumerate(_FLAGS)
        )
        for side in _SIDES
    ]
    by_flags = tcp_state(*masks) if header.has("src2dst_syn_packets") else NO_TEXT
    return {
        "start": from_epoch_units(number("bidirectional_first_seen_ms"), per_second=1e3),
        "duration": number("bidirectional_duration_ms") / 1000,
        "src_ip": address("src_ip"),
        "dst_ip": address("dst_ip"),
        **ports(protocol("protocol"), number("src_port"), number("dst_port"), NO_NUMBER, NO_NUMBER),
        "protocol": protocol("protocol"),
        "src_packets": sent,
        "dst_packets": received,
        "src_bytes": ip_bytes(number("src2dst_bytes"), sent),
        "dst_bytes": ip_bytes(number("dst2src_bytes"), received),
        "state": connection_state(protocol("protocol"), received, by_flags),
        "syn": opened_by_syn(protocol("protocol"), *masks),
        **own("nfstream", {name: number(name) for name in _STATISTICS}),
    }


FORMAT = Format("nfstream", _recognises, _columns)

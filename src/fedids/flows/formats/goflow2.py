"""goflow2's JSON output, from NetFlow, IPFIX or sFlow."""

import polars as pl

from fedids.flows.cells import address, number, protocol, text
from fedids.flows.format import Columns, Format, Header, ip_bytes, ports
from fedids.flows.record import ReadOptions
from fedids.flows.times import from_epoch_units

_FIELDS = "type sampling_rate time_flow_end_ns src_port dst_port icmp_type icmp_code tcp_flags"


def _recognises(header: Header) -> bool:
    return header.has("time_flow_start_ns", "src_addr", "dst_addr", "proto", "bytes", "packets")


def _columns(header: Header, options: ReadOptions) -> Columns:
    # A rate of 0 means that the exporter did not report one.
    rate = number("sampling_rate").fill_null(1).clip(1) if header.has("sampling_rate") else 1
    packets, size = number("packets"), number("bytes")
    if header.has("type"):
        size = pl.when(text("type").str.starts_with("SFLOW")).then(ip_bytes(size, packets)).otherwise(size)
    start, end = (
        from_epoch_units(number(f"time_flow_{edge}_ns"), per_second=1e9) for edge in ("start", "end")
    )
    dst_port = number("dst_port")
    # NetFlow v5 has no fields for ICMP's type and code, and packs them into the destination port.
    icmp_type = pl.max_horizontal(number("icmp_type"), dst_port // 256)
    icmp_code = pl.max_horizontal(number("icmp_code"), dst_port % 256)
    return {
        "start": start,
        "duration": (end - start).dt.total_microseconds() / 1e6,
        "src_ip": address("src_addr"),
        "dst_ip": address("dst_addr"),
        **ports(protocol("proto"), number("src_port"), dst_port, icmp_type, icmp_code),
        "protocol": protocol("proto"),
        "src_packets": packets * rate,
        "dst_packets": pl.lit(0.0),
        "src_bytes": size * rate,
        "dst_bytes": pl.lit(0.0),
        "sensor": address("sampler_address"),
        "src_flags": number("tcp_flags").cast(pl.Int64, strict=False),
    }


FORMAT = Format("goflow2", _recognises, _columns, json_fields=_FIELDS.split(), one_way=True)

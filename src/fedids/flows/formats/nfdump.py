"""nfdump's CSV and JSON output, in the spellings of versions 1.6 and 1.7."""

import polars as pl

from fedids.flows.cells import address, number, protocol, text, time
from fedids.flows.format import Columns, Format, Header, flag_mask, ports
from fedids.flows.record import ReadOptions

_JSON_FIELDS = (
    "src4_addr dst4_addr src6_addr dst6_addr src_port dst_port icmp_type icmp_code tcp_flags out_packets "
    "out_bytes"
)
_FOOTER = r"^\W*(Summary|flows\W+bytes\W.*|\d+(\W+\d+){5}|No matching flows)\W*$"


def _is_json(header: Header) -> bool:
    return header.has("in_packets", "in_bytes", "proto") and (
        header.has("src4_addr") or header.has("src6_addr")
    )


def _recognises(header: Header) -> bool:
    return (
        header.has("ts", "sa", "da", "pr", "ipkt", "ibyt")
        or header.has("firstseen", "srcaddr", "dstaddr", "proto", "packets", "bytes")
        or _is_json(header)
    )


def _columns(header: Header, options: ReadOptions) -> Columns:
    start = time(header.first("ts", "firstseen", "first", "t_first"))
    end = time(header.first("te", "lastseen", "last", "t_last"))
    length = header.first("td", "duration")
    ip_protocol = protocol(header.first("pr", "proto"))
    src_port = number(header.first("sp", "srcport", "src_port"))
    dst_key = header.first("dp", "dstport", "dst_port")
    flags = header.first("flg", "flags", "tcp_flags")

    def back(*spellings: str) -> pl.Expr:
        key = header.first(*spellings)
        return number(key).fill_null(0) if header.has(key) else pl.lit(0.0)

    def end_point(side: str, short: str) -> pl.Expr:
        keys = [short, f"{side}addr", f"{side}4_addr", f"{side}6_addr"]
        return pl.coalesce(address(key) for key in keys if header.has(key))

    # The destination port holds ICMP's type and code, packed into two bytes or written as "8.0".
    dotted = text(dst_key).str.extract_groups(r"^(\d+)\.(\d+)$")
    icmp = [
        pl.coalesce(
            *([number(key)] if header.has(key) else []),
            dotted.struct[part].cast(pl.Float64, strict=False),
            packed,
        )
        for part, (key, packed) in enumerate(
            {"icmp_type": number(dst_key) // 256, "icmp_code": number(dst_key) % 256}.items()
        )
    ]
    return {
        # The closing summary, where a spreadsheet has moved its cells.
        "ignore": ~(end_point("src", "sa") + end_point("dst", "da")).str.contains("[.:]"),
        "start": start,
        "duration": number(length) if header.has(length) else (end - start).dt.total_microseconds() / 1e6,
        "src_ip": end_point("src", "sa"),
        "dst_ip": end_point("dst", "da"),
        **ports(ip_protocol, src_port, number(dst_key), *icmp),
        "protocol": ip_protocol,
        "src_packets": number(header.first("ipkt", "packets", "in_packets")),
        "dst_packets": back("opkt", "outpackets", "out_packets"),
        "src_bytes": number(header.first("ibyt", "bytes", "in_bytes")),
        "dst_bytes": back("obyt", "outbytes", "out_bytes"),
        "sensor": address(header.first("ra", "ip4_router", "routerip")),
        "src_flags": flag_mask(text(flags)) if header.has(flags) else pl.lit(None, pl.Int64),
    }


FORMAT = Format(
    "nfdump", _recognises, _columns, json_fields=_JSON_FIELDS.split(), footer=_FOOTER, one_way=True
)

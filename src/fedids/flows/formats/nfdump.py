"""Reads nfdump's text, CSV and JSON, from versions 1.6 and 1.7, and the CIDDS data sets made with it."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import NO_TEXT, Columns, cell
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import label, number

_FOOTER = (
    r"^\W*(Summary|flows\W+bytes\W.*|\d+(\W+\d+){5}|No matching flows)\W*$"
    r"|^(Summary:|Time\swindow:|Total\s(flows|records)\s|Sys:|No\smatching)"
    r"|^(Date\s(first|flow)\s\w+\t\w+\t|Event\stime)"
)
# A colon follows an IPv4 address, and a dot an IPv6 one.
_ADDRESS_AND_PORT = r"^(?:([\d.]+):|(.*:[0-9a-fA-F]*(?:(?:\.\d+){3})?)\.)(\d+(?:\.\d+)?)$"
_LINE = ["Date first seen", "Duration", "Proto", "Src IP Addr:Port", "Dst IP Addr:Port"]
_UNREAD_TITLES = [
    *(
        f"{nat}{side} {what}"
        for nat in ("X-", "")
        for side in ("Src", "Dst")
        for what in ("IP Addr:Port", "IP Addr")
    ),
    *(f"{side} {what}" for side in ("Src", "Dst") for what in ("AS", "Mask", "Vlan")),
    *("Date flow received", "Next-hop IP"),
]


def _is_sampled(header: Header, record: Columns) -> Columns:
    """Mark sampled records, which only the JSON shows.

    Also reject shortened addresses, and skip the summary.
    """
    columns = {"sampled": number("sampled") > 0}
    if {"src_ip", "dst_ip"} <= record.keys():
        ends = record["src_ip"] + " " + record["dst_ip"]
        why = pl.lit("shortened IPv6 address (run nfdump with -6)")
        columns["reject"] = pl.when(ends.str.contains("..", literal=True)).then(why)
        if header.has("sa"):
            # This skips the closing summary even if a spreadsheet has moved its cells.
            columns["ignore"] = ~ends.str.contains("[.:]")
    return columns


def _derived_cells(header: Header) -> Columns:
    cells = {}
    for side, port in (("src", "src_pt"), ("dst", "dst_pt"), ("x_dst", "x_dst_port")):
        if header.has(key := f"{side}_ip_addr_port"):
            parts = cell(key).str.extract_groups(_ADDRESS_AND_PORT)
            cells[f"{side}_ip_addr"] = pl.coalesce(parts.struct[place] for place in range(2))
            cells[port] = parts.struct[2]
    # The destination port holds ICMP's type and code, packed into two bytes or written as "8.0".
    port, protocol = header.first("dst_pt", "dp", "dstport"), header.first("pr", "proto")
    if header.has(protocol) and (port in cells or header.has(port)):
        written = cells.get(port, cell(port))
        dotted = written.str.extract_groups(r"^(\d{1,3})\.(\d{1,3})$").struct
        packed = dotted[0].cast(pl.Int32, strict=False) * 256 + dotted[1].cast(pl.Int32, strict=False)
        is_icmp = cell(protocol).str.contains(r"(?i)icmp|^(1|58)$")
        cells[port] = pl.coalesce(pl.when(is_icmp).then(packed).cast(pl.String), written)
    # Up to 1.6.23 the JSON has milliseconds without leading zeros: .7 is 7 ms.
    for key in filter(header.has, ("t_first", "t_last")):
        cells[key] = cell(key).str.replace(r"\.(\d)$", ".0$1").str.replace(r"\.(\d\d)$", ".0$1")
    return cells


def _without_titles(row: Sequence[str]) -> Sequence[str] | None:
    """Name the cells of `nfdump -q`, in its output formats `line` and `long`."""
    rest = {8: [], 10: ["Flags", "Tos"]}.get(len(row))
    fits = rest is not None and re.match(r"\d{4}-\d\d-\d\d ", row[0]) and re.search(r"[.:].*[.:]\d+$", row[3])
    return [*_LINE, *(rest or ()), "Packets", "Bytes", "Flows"] if fits and row[-1].isdigit() else None


def _recognises(header: Header) -> bool:
    return (
        header.has("ts", "sa", "da", "pr", "ipkt", "ibyt")
        or header.has("firstseen", "srcaddr", "dstaddr", "proto", "packets", "bytes")
        or (header.has("in_packets", "in_bytes", "proto") and header.shows("src4_addr", "src6_addr"))
        or (header.has("proto") and header.shows("src_ip_addr", "src_ip_addr_port"))
    )


_MAPPED = mapped(
    "nfdump",
    start="ts|firstSeen|first|t_first|Date first seen|Date flow start|Event time",
    end="te|lastSeen|last|t_last|Date last seen|Date flow end",
    duration="td|duration",
    src_ip="sa|srcAddr|src4_addr|src6_addr|Src IP Addr",
    dst_ip="da|dstAddr|dst4_addr|dst6_addr|Dst IP Addr",
    src_port="sp|srcPort|src_port|Src Pt",
    dst_port="dp|dstPort|dst_port|Dst Pt",
    protocol="pr|proto",
    src_packets="ipkt|packets|in_packets|In Pkt",
    dst_packets="opkt|outPackets|out_packets|Out Pkt",
    src_bytes="ibyt|bytes|in_bytes|In Byte",
    dst_bytes="obyt|outBytes|out_bytes|Out Byte",
    tcp_flags="flg|flags|tcp_flags",
    icmp_type="icmp_type",
    icmp_code="icmp_code",
    sensor="ra|ip4_router|routerIP|Router IP",
    observer="in|input_snmp|input",
    observed_direction="dir|direction",
    nat_dst_ip="dst4_xlt_ip|dst6_xlt_ip|dst_xlt_ip|xdstAddr|xda|X-Dst IP Addr",
    nat_dst_port="dst_xlt_port|xdstPort|xdp|XdPort|X-Dst Port",
    one_way=True,
    scaled=True,
    refine=_is_sampled,
)
FORMAT = replace(
    _MAPPED,
    recognises=_recognises,
    unnamed=_without_titles,
    titles=[*_MAPPED.titles, *_UNREAD_TITLES],
    footer=_FOOTER,
    derived_cells=_derived_cells,
)


def _cidds_label(header: Header) -> pl.Expr:
    """Return the label of CIDDS, where an attack's flows have the class attacker or victim by direction."""
    kind = label(header.first("class", "label"))
    detail = header.first("attacktype", "attack_type")
    named = label(detail) if header.has(detail) else NO_TEXT
    return pl.when(kind.is_in(["attacker", "victim"])).then(named.fill_null("attack")).otherwise(kind)


CIDDS = replace(
    FORMAT,
    name="cidds",
    recognises=lambda header: header.has("src_ip_addr", "src_pt") and header.shows("class", "attacktype"),
    columns=lambda header, options: FORMAT.columns(header, options) | {"label": _cidds_label(header)},
    unnamed=None,
)

"""Reads the output of collectors of NetFlow, IPFIX and sFlow: goflow2, nProbe, pmacct and SiLK."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import Columns, ip_bytes
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import text


def _sflow(header: Header, record: Columns) -> Columns:
    """Correct the counts of sFlow records, each of which is one frame and says nothing about a reply.

    Some versions of goflow2 write the record's type as a number.
    """
    if not (header.has("type") and {"src_packets", "src_bytes"} <= record.keys()):
        return {}
    is_sflow = text("type").str.contains("^SFLOW|^1$").fill_null(False)
    size = record["src_bytes"]
    return {
        "src_bytes": pl.when(is_sflow).then(ip_bytes(size, record["src_packets"])).otherwise(size),
        **{name: pl.when(~is_sflow).then(record[name]) for name in ("dst_packets", "dst_bytes")},
        "sampled": is_sflow | record.get("sampled", False),
    }


_GOFLOW2 = mapped(
    "goflow2",
    start="time_flow_start_ns|time_flow_start_ms|TimeFlowStartMs|time_flow_start|TimeFlowStart"
    "|time_received_ns|time_received|TimeReceived",
    end="time_flow_end_ns|time_flow_end_ms|TimeFlowEndMs|time_flow_end|TimeFlowEnd",
    src_ip="src_addr|SrcAddr",
    dst_ip="dst_addr|DstAddr",
    src_port="src_port|SrcPort",
    dst_port="dst_port|DstPort",
    protocol="proto|ProtoName",
    src_packets="packets",
    src_bytes="bytes",
    tcp_flags="tcp_flags|TcpFlags",
    icmp_type="icmp_type|IcmpType",
    icmp_code="icmp_code|IcmpCode",
    sampling_rate="sampling_rate|SamplingRate",
    sensor="sampler_address|SamplerAddress|ExporterAddress",
    observer="in_if|InIf|InIfName",
    observed_direction="FlowDirection",
    fragment_offset="fragment_offset|FragmentOffset|IPFragmentOffset",
    # goflow2 writes these only by a mapping of its own. The last names are Akvorado's.
    nat_dst_ip="post_nat_dst_addr|postNATDestinationIPv4Address|DstAddrNAT",
    nat_dst_port="post_nat_dst_port|post_napt_dst_port|postNAPTDestinationTransportPort|DstPortNAT",
    refine=_sflow,
)
GOFLOW2 = replace(
    _GOFLOW2,
    recognises=lambda header: (
        header.shows("src_addr", "srcaddr")
        and header.has("bytes")
        and any(re.match("time_?(flow_?start|received)", key) for key in header.written)
    ),
)

# Unless it is told to use names, nProbe's JSON has the numbers of the information elements as keys.
_NPROBE = mapped(
    "nprobe",
    start="FLOW_START_MILLISECONDS|FLOW_START_MICROSECONDS|FLOW_START_SEC|FIRST_SWITCHED|152|150|22",
    end="FLOW_END_MILLISECONDS|FLOW_END_MICROSECONDS|FLOW_END_SEC|LAST_SWITCHED|153|151|21",
    duration="FLOW_DURATION_MILLISECONDS|161",
    duration_unit="ms",
    src_ip="IPV4_SRC_ADDR|IPV6_SRC_ADDR|8|27",
    dst_ip="IPV4_DST_ADDR|IPV6_DST_ADDR|12|28",
    src_port="L4_SRC_PORT|7",
    dst_port="L4_DST_PORT|11",
    protocol="PROTOCOL|4",
    src_packets="IN_PKTS|2",
    src_bytes="IN_BYTES|1",
    dst_packets="OUT_PKTS|24",
    dst_bytes="OUT_BYTES|23",
    tcp_flags="CLIENT_TCP_FLAGS|TCP_FLAGS|6",
    dst_tcp_flags="SERVER_TCP_FLAGS|TCP_FLAGS|6",
    sampling_rate="SAMPLING_INTERVAL|34",
    sensor="EXPORTER_IPV4_ADDRESS|130",
    observer="INPUT_SNMP|10",
    nat_dst_ip="POST_NAT_DST_IPV4_ADDR|226",
    nat_dst_port="POST_NAPT_DST_TRANSPORT_PORT|228",
    one_way=True,
)


def _is_nprobe(header: Header) -> bool:
    if header.has("8", "12", "21", "22") or header.has("27", "28", "21", "22"):
        # pandas numbers a table's columns from 0.
        return not header.has("0")
    timed = header.shows("first_switched", "flow_start_sec", "flow_start_microseconds")
    published = header.has("flow_duration_milliseconds", "out_pkts") and not timed
    return (
        header.shows("ipv4_src_addr", "ipv6_src_addr")
        and header.shows("in_bytes", "in_pkts")
        and not published
    )


def _unused_address(header: Header) -> Columns:
    """Blank the IPv4 columns of IPv6 flows, in which nProbe writes 0.0.0.0."""
    keys = [key for key in ("ipv4_src_addr", "ipv4_dst_addr") if header.has(key, "ipv6_src_addr")]
    is_ipv6 = pl.col("ipv6_src_addr").cast(pl.String).str.contains("[1-9a-fA-F]").fill_null(False)
    return {key: pl.when(~is_ipv6).then(pl.col(key)) for key in keys}


NPROBE = replace(_NPROBE, recognises=_is_nprobe, derived_cells=_unused_address)

_PMACCT = mapped(
    "pmacct",
    start="timestamp_start|timestamp_min|stamp_inserted|timestamp_arrival",
    end="timestamp_end|timestamp_max",
    src_ip="ip_src|SRC_IP",
    dst_ip="ip_dst|DST_IP",
    src_port="port_src|SRC_PORT",
    dst_port="port_dst|DST_PORT",
    protocol="ip_proto|PROTOCOL",
    src_packets="packets",
    src_bytes="bytes",
    tcp_flags="tcp_flags",
    sampling_rate="sampling_rate",
    scaled=True,  # where it renormalises the counts, it writes a rate of 1
    sensor="peer_ip_src|PEER_SRC_IP",
    observer="iface_in|IN_IFACE",
    observed_direction="sampling_direction",
    nat_dst_ip="post_nat_ip_dst|POST_NAT_DST_IP",
    nat_dst_port="post_nat_port_dst|POST_NAT_DST_PORT",
    refine=lambda header, record: {"ignore": text("event_type").is_in(["purge_init", "purge_close"])},
)


def _is_pmacct(header: Header) -> bool:
    timed = header.shows("timestamp_start", "timestamp_min", "stamp_inserted", "timestamp_arrival")
    named = header.has("ip_src", "ip_dst", "event_type") or header.written.get("src_ip") == "SRC_IP"
    return (
        (timed or (named and not header.has("label")))
        and _PMACCT.recognises(header)
        and header.has("packets", "bytes")
    )


PMACCT = replace(_PMACCT, recognises=_is_pmacct, footer=r"^For\Wa\Wtotal\Wof|^--(START|END)")

_RWCUT = "sIP dIP sPort dPort pro packets bytes flags sTime duration eTime sen"
_SILK = mapped(
    "silk",
    start="sTime|sTime+msec",
    end="eTime|eTime+msec",
    duration="duration|dur|durat|dur+msec",
    src_ip="sIP",
    dst_ip="dIP",
    src_port="sPort",
    dst_port="dPort",
    protocol="protocol|proto|pro",
    src_packets="packets|pkts",
    src_bytes="bytes",
    tcp_flags="flags",
    icmp_type="iType|iTy",
    icmp_code="iCode|iCo",
    sensor="sensor|sen",
)


def _rwcut_without_titles(row: Sequence[str]) -> Sequence[str] | None:
    fits = len(row) in (12, 13) and all(re.match(r"\d{4}/\d\d/\d\dT", row[place]) for place in (8, 10))
    return _RWCUT.split() if fits else None


SILK = replace(_SILK, unnamed=_rwcut_without_titles, day_first=False)

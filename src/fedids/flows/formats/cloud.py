"""Reads the flow logs of AWS, Azure and Google Cloud."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import COUNTS, NO_TEXT, Columns, cell
from fedids.flows.shapes.shape import MORE, Header
from fedids.flows.values.cells import text

_AWS_DEFAULT = (
    "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end action "
    "log-status"
)
_AWS_TRANSIT_GATEWAY = (
    "version resource-type account-id tgw-id tgw-attachment-id tgw-src-vpc-account-id tgw-dst-vpc-account-id "
    "tgw-src-vpc-id tgw-dst-vpc-id tgw-src-subnet-id tgw-dst-subnet-id tgw-src-eni tgw-dst-eni tgw-src-az-id "
    "tgw-dst-az-id tgw-pair-attachment-id srcaddr dstaddr srcport dstport protocol packets bytes start end "
    "log-status"
)


def _aws_names(row: Sequence[str]) -> Sequence[str] | None:
    for names in (_AWS_DEFAULT.split(), _AWS_TRANSIT_GATEWAY.split()):
        if (
            len(row) >= len(names)
            and row[len(names) - 1] in ("OK", "NODATA", "SKIPDATA")
            and row[0].isdigit()
        ):
            times = row[names.index("start")] + row[names.index("end")]
            return [*names, *[""] * (len(row) - len(names))] if re.fullmatch(r"\d{20,26}", times) else None
    return None


def _idle_intervals(header: Header, record: Columns) -> Columns:
    """Ignore the records that AWS writes for an interval without traffic."""
    is_empty = record["src_ip"].is_null() & record["dst_ip"].is_null()
    return {"ignore": is_empty & record.get("reject", NO_TEXT).is_null()}


_AWS = mapped(
    "aws-vpc",
    # The alternative names are those of AWS's own table for Athena.
    start="start|starttime",
    end="end|endtime",
    src_ip="pkt-srcaddr|pktSrcAddr|srcaddr|sourceaddress",
    dst_ip="pkt-dstaddr|pktDstAddr|dstaddr|destinationaddress",
    src_port="srcport|sourceport",
    dst_port="dstport|destinationport",
    protocol="protocol",
    src_packets="packets|numpackets",
    src_bytes="bytes|numbytes",
    tcp_flags="tcp-flags|tcpFlags",
    observer="interface-id|interfaceId|tgw-attachment-id",
    lacks_acks=True,
    denied={"action": "REJECT"},
    lost={"log-status|logStatus": "SKIPDATA"},
    client="port",
    interval=600,
    scattered=True,
    refine=_idle_intervals,
)


def _is_aws(header: Header) -> bool:
    marked = header.shows("start", "end", "interface_id", "interfaceid", "log_status", "logstatus")
    return marked and _AWS.recognises(header)


AWS = replace(_AWS, recognises=_is_aws, unnamed=_aws_names)

_TUPLE = "tuple_time src_ip dst_ip src_port dst_port protocol direction"
_TUPLE_COUNTS = ["packets_sent", "bytes_sent", "packets_received", "bytes_received"]


def _azure_names(row: Sequence[str]) -> Sequence[str] | None:
    """Name the cells of an Azure tuple. Only a network security group's tuple has a decision."""
    if len(row) not in (8, 13) or row[6] not in ("I", "O") or not re.fullmatch(r"\d{10,13}", row[0]):
        return None
    middle = ["decision", "flow_state"] if row[5] in ("T", "U") else ["flow_state", "encryption"]
    return [*_TUPLE.split(), *middle, *_TUPLE_COUNTS, MORE]


def _phases(header: Header, record: Columns) -> Columns:
    # Version 1 has neither states nor counts, and writes one tuple for a connection.
    phase = text("flow_state").fill_null("E")
    if header.has("decision"):
        phase = pl.when(text("decision") == "D").then(pl.lit("D")).otherwise(phase)
    return {
        "phase": phase,
        "reject": pl.when(~text("direction").is_in(["I", "O"]).fill_null(False)).then(
            pl.lit("too few fields")
        ),
        **{name: pl.when(phase.is_in(["C", "E"])).then(record[name]) for name in COUNTS},
    }


AZURE = replace(
    mapped(
        "azure",
        start="tuple_time",
        src_ip="src_ip",
        dst_ip="dst_ip",
        src_port="src_port",
        dst_port="dst_port",
        protocol="protocol",
        src_packets="packets_sent",
        src_bytes="bytes_sent",
        dst_packets="packets_received",
        dst_bytes="bytes_received",
        observer="direction",
        periodic="increments",
        interval=600,
        scattered=True,
        refine=_phases,
    ),
    recognises=lambda header: header.has("tuple_time", "direction", "flow_state"),
    unnamed=_azure_names,
    derived_cells=lambda header: {"protocol": cell("protocol").replace({"T": "tcp", "U": "udp"})},
)

GCP = mapped(
    "gcp-vpc",
    start="start_time",
    end="end_time",
    src_ip="connection.src_ip",
    dst_ip="connection.dest_ip",
    src_port="connection.src_port",
    dst_port="connection.dest_port",
    protocol="connection.protocol",
    src_packets="packets_sent",
    src_bytes="bytes_sent",
    bytes="payload",
    observer="reporter",
    sampled=True,
    client="port",
    interval=900,
    scattered=True,
)

"""Reads the traffic logs of FortiGate and PAN-OS."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedids.flows.field_map import mapped
from fedids.flows.format import Columns, cell
from fedids.flows.names import firewalls as names
from fedids.flows.shapes.shape import MORE, Header
from fedids.flows.values.cells import text

FORTIGATE_OPEN_SESSIONS = "20|21|*000020|*000021"
"""The log ids of records with an open session's running totals, with or without leading zeros."""


def _fortigate_kinds(header: Header, record: Columns) -> Columns:
    """Ignore the records of a session's start and of failed attempts, and correct the counts of
    denied ones.
    """
    denied = text("action") == "deny"
    # A denied packet is logged, but often not counted.
    columns: Columns = {
        name: pl.when(~denied.fill_null(False) | (record[name] > 0)).then(record[name])
        for name in ("src_packets", "src_bytes")
        if name in record
    }
    if "dst_packets" in record:
        columns["dst_packets"] = record["dst_packets"].fill_null(pl.when(denied).then(0))
    columns["ignore"] = text("action").is_in(["start", "dns", "ip-conn"]) | record.get("ignore", False)
    return columns


def _fortigate_clock(header: Header) -> Columns:
    zone = cell("tz").fill_null("") if header.has("tz") else ""
    return {"local_time": cell("date") + " " + cell("time") + zone} if header.has("date", "time") else {}


_FORTIGATE = mapped(
    "fortigate",
    end="eventtime|local_time",
    duration="duration",
    src_ip="srcip",
    dst_ip="dstip",
    src_port="srcport",
    dst_port="dstport",
    protocol="proto",
    src_packets="sentpkt",
    dst_packets="rcvdpkt",
    src_bytes="sentbyte",
    dst_bytes="rcvdbyte",
    state="action",
    states={
        "close": "closed",
        "client-rst": "reset",
        "server-rst": "reset",
        "timeout": "open",
        "accept": "open",
    },
    uid="sessionid",
    sensor="devname|devid",
    src_mac="srcmac",
    only={"type": "traffic"},
    nat_dst_ip="tranip",
    nat_dst_port="tranport",
    one_way=False,
    ongoing={"logid": FORTIGATE_OPEN_SESSIONS},
    refine=_fortigate_kinds,
    naming=names.fortigate,
)
FORTIGATE = replace(
    _FORTIGATE,
    recognises=lambda header: (
        header.has("logid", "type", "subtype") or header.has("srcip", "dstip", "sentbyte")
    ),
    derived_cells=_fortigate_clock,
    name_fields=names.FORTIGATE_FIELDS.split(),
)

# These are the positions of the fields that are read from a traffic log. Each release adds more at the end.
_PAN_OS_PLACES = {
    **{2: "serial", 3: "type", 4: "subtype", 7: "src", 8: "dst", 22: "sessionid", 24: "sport", 25: "dport"},
    **{29: "proto", 32: "bytes_sent", 33: "bytes_received", 35: "start", 36: "elapsed", 44: "pkts_sent"},
    **{10: "natdst", 27: "natdport"},
    **{45: "pkts_received", 46: "session_end_reason", 52: "device_name"},
    # These are read only in URL logs.
    **{6: "time_generated", 14: "app", 30: "action", 31: "misc", 41: "contenttype"},
    **{59: "threat_device_name", 63: "http_method"},
}
_PAN_OS_TIME = re.compile(r"\d{4}/\d\d/\d\d \d\d:|\d{4}-\d\d-\d\dT")


def _pan_os_names(row: Sequence[str]) -> Sequence[str] | None:
    if len(row) > 10 and row[3].isupper() and _PAN_OS_TIME.match(row[1]) and _PAN_OS_TIME.match(row[6]):
        return [*(_PAN_OS_PLACES.get(place, "") for place in range(max(_PAN_OS_PLACES) + 1)), MORE]
    return None


def _pan_os_kinds(header: Header, record: Columns) -> Columns:
    subtype = header.first("subtype", "threat_content_type", "sub_type")
    start = text(subtype) == "start" if header.has(subtype) else False
    return {
        "ignore": (record["ignore"] if header.has("type") else pl.lit(False)) | start,
        "reject": pl.when(text("pkts_received").is_null()).then(pl.lit("too few fields")),
    }


_PAN_OS = mapped(
    "pan-os",
    start="start|Start Time",
    duration="elapsed|Elapsed Time (sec)|Elapsed Time",
    src_ip="src|Source address|Source IP",
    dst_ip="dst|Destination address|Destination IP",
    src_port="sport|Source Port",
    dst_port="dport|Destination Port",
    protocol="proto|IP Protocol|Protocol",
    src_packets="pkts_sent|Packets Sent",
    dst_packets="pkts_received|Packets Received",
    src_bytes="bytes_sent",
    dst_bytes="bytes_received",
    state="session_end_reason",
    states={
        **{"tcp-fin": "closed", "tcp-reuse": "closed", "aged-out": "open"},
        **{"tcp-rst-from-client": "reset", "tcp-rst-from-server": "reset"},
    },
    uid="sessionid|Session ID",
    sensor="device_name|serial",
    nat_dst_ip="natdst|NAT Destination IP",
    nat_dst_port="natdport|NAT Destination Port",
    only={"type": "TRAFFIC"},
    refine=_pan_os_kinds,
    naming=names.pan_os,
)


def _is_pan_os(header: Header) -> bool:
    if header.has("type", "receive_time") and header.shows(*names.PAN_OS_URL):
        return header.shows("src", "source_address", "source_ip")
    return (
        header.has("bytes_sent", "bytes_received")
        and header.shows("elapsed", "elapsed_time_sec", "elapsed_time", "receive_time")
        and _PAN_OS.recognises(header)
    )


PAN_OS = replace(_PAN_OS, recognises=_is_pan_os, unnamed=_pan_os_names)

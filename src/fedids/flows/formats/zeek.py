"""Reads Zeek's and Bro's conn.log, as TSV or JSON, with or without the Stratosphere Laboratory's labels."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedids.flows.format import NO_TEXT, TCP, Columns, Format, cell, connection_state, own
from fedids.flows.labels.tidying import most_specific
from fedids.flows.names import zeek as names
from fedids.flows.record import NO_FLOWS, ReadOptions
from fedids.flows.shapes.shape import Header, NotFlowsError
from fedids.flows.values.cells import label, mac, number, protocol, text, time

TCP_STATES = {
    **dict.fromkeys(["S0", "SH", "RSTOS0"], "unanswered"),
    "REJ": "rejected",
    **dict.fromkeys(["RSTO", "RSTR", "RSTRH"], "reset"),
    "SF": "closed",
    **dict.fromkeys(["S1", "S2", "S3", "SHR", "OTH"], "open"),
}
_AFTER_SYN = ["S0", "S1", "S2", "S3", "SF", "SH", "REJ", "RSTO", "RSTOS0"]
_LARGEST_PACKET, _TCP_IP_HEADERS = 1 << 16, 40
# Zeek packages log connections that are still open. They appear again in conn.log when they end.
OPEN_CONNECTIONS = "open_conn|conn_long"
_COLUMNS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes conn_state "
    "local_orig local_resp missed_bytes history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes "
    "tunnel_parents ip_proto"
)


def _recognises(header: Header) -> bool:
    return header.has("id_orig_h", "id_resp_h", "proto", "conn_state")


def _columns(header: Header, options: ReadOptions) -> Columns:
    named = protocol("proto")
    # Zeek calls ICMPv6 "icmp" too.
    in_ipv6 = text("id_orig_h").str.contains(":", literal=True)
    named = pl.when(named == 1).then(pl.when(in_ipv6).then(58.0).otherwise(1.0)).otherwise(named)
    state = text("conn_state").replace_strict(TCP_STATES, default=None, return_dtype=pl.String)
    log = text("path") if header.has("path") else pl.lit(header.title)
    ongoing = log.str.contains(OPEN_CONNECTIONS)
    columns = {
        "start": _start(header),
        "duration": number("duration"),
        "src_ip": text("id_orig_h"),
        "src_port": number("id_orig_p"),
        "dst_ip": text("id_resp_h"),
        "dst_port": number("id_resp_p"),
        "protocol": pl.coalesce(named, number("ip_proto")) if header.has("ip_proto") else named,
        "src_packets": number("orig_pkts"),
        "dst_packets": number("resp_pkts"),
        "src_bytes": number("orig_ip_bytes"),
        "dst_bytes": number("resp_ip_bytes"),
        "state": connection_state(protocol("proto"), number("resp_pkts"), state)
        if header.has("resp_pkts")
        else state,
        "uid": text("uid"),
        "sensor": text("system_name"),
        "src_mac": mac("orig_l2_addr"),
        "syn": shows_syn(protocol("proto"), text("conn_state"), _history(header)),
        "sent_bytes": _sent_bytes(header),
        "ignore": ~(text("path").str.contains(r"^conn(_red)?$") | (ongoing & options.activity)),
    }
    if options.activity:
        columns["ongoing"] = ongoing
    detail = header.first("detailed_label", "detailedlabel", "det_label")
    if header.has(detail):
        columns["label"] = most_specific(label("label"), label(detail))
    return columns | own(
        "zeek",
        {
            "service": text("service"),
            "conn_state": text("conn_state"),
            "history": text("history"),
            "orig_bytes": _payload(header, "orig"),
            "resp_bytes": _payload(header, "resp"),
            "missed_bytes": pl.when(number("missed_bytes") >= 0).then(number("missed_bytes")),
        },
    )


def shows_syn(ip_protocol: pl.Expr, conn_state: pl.Expr, history: pl.Expr) -> pl.Expr:
    """Return whether the originator began with a SYN. The history decides, and the state if there is none."""
    by_state = (ip_protocol == TCP) & conn_state.is_in(_AFTER_SYN)
    return pl.when(history.is_null()).then(by_state).otherwise(history.str.starts_with("S"))


def _sent_bytes(header: Header) -> pl.Expr:
    """Estimate the originator's bytes from its payload, where that exceeds its IP bytes and is plausible.

    A sensor counts too few IP bytes if it drops packets, or sees segments before the network card splits
    them. The payload comes from sequence numbers, so one stray RST or FIN can inflate it. It is believed if
    data was seen, and if one side has a packet to carry or acknowledge every 64 KiB of it.
    """
    payload, packets = number("orig_bytes"), number("orig_pkts")
    most = _LARGEST_PACKET * pl.max_horizontal(packets, number("resp_pkts"))
    credible = (payload > number("orig_ip_bytes")) & (payload <= most)
    has_data = _history(header).str.contains("D", literal=True).fill_null(True)
    # Polars works a branch out only for its own rows, so the slower test comes second.
    return pl.when(credible).then(pl.when(has_data).then(payload + _TCP_IP_HEADERS * packets))


def _history(header: Header) -> pl.Expr:
    return text("history") if header.has("history") else NO_TEXT


def _columns_beside_names(header: Header, options: ReadOptions) -> Columns:
    """Return columns that ignore every record, for a log such as dns.log that has names but no flows."""
    if not options.activity:
        raise NotFlowsError("this Zeek log is not a connection log. fedids reads conn.log.")
    empty = {name: pl.lit(None, dtype) for name, dtype in NO_FLOWS.schema.items()}
    return empty | {"ignore": text(header.first("id_orig_h", "mac")).is_null() | True}


def _start(header: Header) -> pl.Expr:
    """Return the start time, which is `ts` unless Splunk or Kibana has renamed it."""
    return time(next(filter(header.shows, ("ts", "time", "timestamp")), "ts"))


def _unnamed(row: Sequence[str]) -> Sequence[str] | None:
    """Name the cells of a line that has lost its header. Zeek has added two columns over the years."""
    fits = 20 <= len(row) <= 22 and row[6] in ("tcp", "udp", "icmp") and row[11] in TCP_STATES
    if not fits or '"' in row[0]:
        return None
    names = _COLUMNS.split()
    if len(row) == 20:
        names.remove("local_resp")
    return names[: len(row)]


def _split_labels(header: Header) -> Columns:
    """Split IoT-23's labels. Spaces separate its last three columns, so other tools read them as one."""
    merged = "tunnel_parents_label_detailed_label"
    words = cell(merged).str.extract_groups(r"(\S+)\s+(\S+)$").struct
    return {"label": words[0], "detailed_label": words[1]} if header.has(merged) else {}


def _payload(header: Header, side: str) -> pl.Expr:
    """Return one side's payload, or null if it exceeds the IP bytes.

    Zeek works payload out from TCP sequence numbers, which can claim more than was ever sent.
    """
    payload = number(f"{side}_bytes")
    most = number(f"{side}_ip_bytes").fill_null(payload) if header.has(f"{side}_ip_bytes") else payload
    return pl.when(payload.is_between(0, most)).then(payload)


FORMAT = Format(
    "zeek",
    _recognises,
    _columns,
    categories=("service", "conn_state", "history"),
    unnamed=_unnamed,
    fields=_COLUMNS.split()[:-1],
    derived_cells=_split_labels,
    clock_from_zero=True,
    names=lambda header: names.names(header, _start(header)),
    name_fields=names.FIELDS.split(),
)
NAMES_FORMAT = replace(
    FORMAT, recognises=lambda header: bool(names.logs_in(header)), columns=_columns_beside_names
)

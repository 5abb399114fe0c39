"""Zeek's and Bro's conn.log, as TSV or JSON, with or without the Stratosphere Laboratory's labels."""

import polars as pl

from fedids.flows.cells import label, number, protocol, text, time
from fedids.flows.format import Columns, Format, Header, connection_state, own
from fedids.flows.labels import most_specific
from fedids.flows.record import ReadOptions

TCP_STATES = {
    **dict.fromkeys(["S0", "SH", "RSTOS0"], "unanswered"),
    "REJ": "rejected",
    **dict.fromkeys(["RSTO", "RSTR", "RSTRH"], "reset"),
    "SF": "closed",
    **dict.fromkeys(["S1", "S2", "S3", "SHR", "OTH"], "open"),
}
_FIELDS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes conn_state "
    "missed_bytes history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
)


def _recognises(header: Header) -> bool:
    return header.has("id_orig_h", "id_resp_h", "proto", "conn_state")


def _columns(header: Header, options: ReadOptions) -> Columns:
    named = protocol("proto")
    # Zeek calls ICMPv6 "icmp" too.
    named = (
        pl.when((named == 1) & text("id_orig_h").str.contains(":", literal=True)).then(58).otherwise(named)
    )
    state = text("conn_state").replace_strict(TCP_STATES, default=None, return_dtype=pl.String)
    columns = {
        "start": time("ts"),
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
        "ignore": ~text("path").str.contains(r"^conn(_red)?$"),
    }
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


def _payload(header: Header, side: str) -> pl.Expr:
    """Zeek works payload out from TCP sequence numbers, which can claim more than was ever sent."""
    payload = number(f"{side}_bytes")
    most = number(f"{side}_ip_bytes").fill_null(payload) if header.has(f"{side}_ip_bytes") else payload
    return pl.when(payload.is_between(0, most)).then(payload)


FORMAT = Format(
    "zeek",
    _recognises,
    _columns,
    categories=("service", "conn_state", "history"),
    json_fields=_FIELDS.split(),
    clock_from_zero=True,
)

"""Reads UNSW-NB15: the training and testing partitions, and the full set with or without a header."""

from collections.abc import Sequence

import polars as pl

from fedids.flows.format import Columns, Format, connection_state, own
from fedids.flows.labels.tidying import most_specific
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import address, label, number, protocol, text, time

_FULL = (
    "srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service sload dload spkts "
    "dpkts swin dwin stcpb dtcpb smeansz dmeansz trans_depth res_bdy_len sjit djit stime ltime sintpkt "
    "dintpkt tcprtt synack ackdat is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd "
    "ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm "
    "attack_cat label"
)
# stcpb and dtcpb are TCP's random first sequence numbers, so they are not features.
_NUMBERS = (
    "sttl dttl sloss dloss sload dload swin dwin smean dmean trans_depth response_body_len sjit djit sinpkt "
    "dinpkt tcprtt synack ackdat is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd "
    "ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm"
)
_IN_FULL = {
    "smean": "smeansz",
    "dmean": "dmeansz",
    "response_body_len": "res_bdy_len",
    "sinpkt": "sintpkt",
    "dinpkt": "dintpkt",
}
_STATES = {"RST": "reset", "FIN": "closed", "CLO": "closed"}
_CATEGORIES = ("proto", "service", "state")


def _recognises(header: Header) -> bool:
    return header.has("dur", "spkts", "dpkts", "sbytes", "dbytes", "sload", "dload")


def _unnamed(row: Sequence[str]) -> Sequence[str] | None:
    fits = len(row) in (47, 49) and row[0].count(".") == 3 and row[2].count(".") == 3 and row[4][:1].isalnum()
    return _FULL.split()[: len(row)] if fits else None


def _columns(header: Header, options: ReadOptions) -> Columns:
    state = text("state").str.to_uppercase().replace_strict(_STATES, default="open", return_dtype=pl.String)
    columns = {
        "start": time("stime"),
        "duration": number("dur"),
        "src_ip": address("srcip"),
        "src_port": number("sport"),
        "dst_ip": address("dstip"),
        "dst_port": number("dsport"),
        "protocol": protocol("proto"),
        "src_packets": number("spkts"),
        "dst_packets": number("dpkts"),
        "src_bytes": number("sbytes"),
        "dst_bytes": number("dbytes"),
        "state": connection_state(protocol("proto"), number("dpkts"), state),
    }
    if header.has("attack_cat"):
        category = label("attack_cat").replace("Backdoors", "Backdoor")
        # The full set leaves the category of normal rows blank.
        named = most_specific(label("label"), category).replace("0", "Normal")
        columns["label"] = named if header.has("label") else category
    # The full set lacks the partitions' rate, which is Argus's packets a second.
    rate = (
        pl.when(number("dur") > 0).then((number("spkts") + number("dpkts") - 1) / number("dur")).otherwise(0)
    )
    return columns | own(
        "unsw-nb15",
        {
            **{name: text(name) for name in _CATEGORIES},
            "rate": number("rate") if header.has("rate") else rate,
            **{name: number(header.first(name, _IN_FULL.get(name, name))) for name in _NUMBERS.split()},
        },
    )


FORMAT = Format("unsw-nb15", _recognises, _columns, categories=_CATEGORIES, unnamed=_unnamed)

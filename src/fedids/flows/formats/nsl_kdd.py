"""Reads NSL-KDD, as text or ARFF, and KDD Cup 1999, which has the same columns."""

from collections.abc import Sequence

import polars as pl

from fedids.flows.format import Columns, Format, own
from fedids.flows.formats.zeek import TCP_STATES
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.shape import Header
from fedids.flows.values.cells import label, number, protocol, text

_NUMBERS = (
    "src_bytes dst_bytes land wrong_fragment urgent hot num_failed_logins logged_in num_compromised "
    "root_shell su_attempted num_root num_file_creations num_shells num_access_files num_outbound_cmds "
    "is_host_login is_guest_login count srv_count serror_rate srv_serror_rate rerror_rate srv_rerror_rate "
    "same_srv_rate diff_srv_rate srv_diff_host_rate dst_host_count dst_host_srv_count "
    "dst_host_same_srv_rate dst_host_diff_srv_rate dst_host_same_src_port_rate dst_host_srv_diff_host_rate "
    "dst_host_serror_rate dst_host_srv_serror_rate dst_host_rerror_rate dst_host_srv_rerror_rate"
)
_NAMES = ["duration", "protocol_type", "service", "flag", *_NUMBERS.split(), "label", "difficulty"]


def _recognises(header: Header) -> bool:
    return header.has("protocol_type", "service", "flag", "src_bytes", "srv_count", "dst_host_count")


def _unnamed(row: Sequence[str]) -> Sequence[str] | None:
    if not 41 <= len(row) <= 43 or row[1].lower() not in ("tcp", "udp", "icmp"):
        return None
    # With its label removed, a row may still end in the difficulty.
    if len(row) == 42 and row[41].isdigit() and int(row[41]) > 1:
        return [*_NAMES[:41], "difficulty"]
    return _NAMES[: len(row)]


def _columns(header: Header, options: ReadOptions) -> Columns:
    flag = text("flag").str.to_uppercase()
    return {
        "duration": number("duration"),
        "protocol": protocol("protocol_type"),
        "state": flag.replace_strict(TCP_STATES, default=None, return_dtype=pl.String),
        "label": label(
            header.first("label", "class", "labels", "attack", "attack_type", "outcome", "xattack")
        ),
        # Its bytes are payload, and without packet counts they cannot become the common record's IP bytes.
        **own(
            "nsl-kdd", {"service": text("service"), "flag": flag, **{n: number(n) for n in _NUMBERS.split()}}
        ),
    }


FORMAT = Format("nsl-kdd", _recognises, _columns, categories=("service", "flag"), unnamed=_unnamed)

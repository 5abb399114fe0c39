"""Reads Suricata's alerts and Zeek's notices into one table of times, endpoints and labels."""

import re
from collections.abc import Iterable, Mapping

import polars as pl

from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.shape import Header
from fedids.flows.values.times import parse_times

ALERTS: Mapping[str, pl.DataType] = {
    "time": pl.Datetime("us", "UTC"),
    **dict.fromkeys(["uid", "client", "server"], pl.String()),
    **dict.fromkeys(["client_port", "port"], pl.Int32()),
    "label": pl.String(),  # null where the alert does not show an attack
    "severity": pl.Int32(),
    "routine": pl.Boolean(),  # an oddity of one flow, which casts no doubt on others
}
_ENDS = ["src_ip", "src_port", "dest_ip", "dest_port", "direction", "flow.start"]
_EVE = ["event_type", "timestamp", "flow_id", *_ENDS, "alert.signature", "alert.category", "alert.severity"]
_NOTICE = ["ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "note", "src", "dst", "p"]
_FIELDS = re.compile(rb"(?m)^#fields\t(.*\tnote\t.*?)\r?$")

_ROUTINE = ["Not Suspicious Traffic", "Unknown Traffic", "Generic Protocol Command Decode"]
# These classes and rules report policy, an address's reputation or a guess, and do not show an attack.
_DOUBTFUL_CLASS = r"(?i)^(misc (activity|attack)|potential|possibly unwanted|device retrieving|inappropriate)"
_DOUBTFUL_RULE = (
    r"^(ET(PRO)?|GPL) (POLICY|INFO|HUNTING|DROP|CINS|COMPROMISED|3CORESec|TOR|P2P|CHAT|GAMES|DYN_DNS|JA3)\b"
    r"|^POLICY-|(?i:reputation|block ?list|black ?list)"
)
_CONFIDENT_RULE = r"^(ET(PRO)?|GPL) (SCAN|DOS|MALWARE|TROJAN|EXPLOIT)\b"
_ATTACK_NOTICES = {
    r"^Scan::|^ScanUDP::": "scan",
    r"Password_Guessing|Bruteforc": "brute force",
    r"SQL_Injection_Attacker": "web attack",
    r"Heartbeat_Attack|^ATTACK::|^CVE": "exploit",
}


def alerts_in(chunks: Iterable[bytes]) -> pl.DataFrame:
    """Return the alerts of one file, which is given in chunks of whole lines."""
    found, fields = [pl.DataFrame(schema=ALERTS)], None
    for chunk in chunks:
        chunk = chunk.removesuffix(b"\n") + b"\n"
        if header := _FIELDS.search(chunk[:4096]):
            fields = header[1].decode(errors="replace").replace(".", "_").split("\t")
        if fields:
            found.append(_notices(_tabbed(chunk, fields)))
        elif b'"alert"' in chunk:
            found.append(_suricata(_json(chunk, _EVE).filter(event_type="alert")))
        elif b'"note"' in chunk:
            found.append(_notices(_json(chunk, _NOTICE)))
    return pl.concat(
        table.select(pl.col(name).cast(kind, strict=False) for name, kind in ALERTS.items())
        for table in found
    )


def _json(chunk: bytes, fields: list[str]) -> pl.DataFrame:
    return JsonLines(Header({}), {}).expecting(fields).cut(chunk).table


def _tabbed(chunk: bytes, fields: list[str]) -> pl.DataFrame:
    lines = pl.Series("line", chunk.decode(errors="replace").splitlines(), pl.String).to_frame()
    cells = pl.col("line").str.split("\t").list
    return lines.remove(pl.col("line").str.starts_with("#")).select(
        (cells.get(fields.index(key), null_on_oob=True) if key in fields else pl.lit(None, pl.String))
        .replace("-", None)
        .alias(key)
        for key in (name.replace(".", "_") for name in _NOTICE)
    )


def _suricata(events: pl.DataFrame) -> pl.DataFrame:
    signature, category = (pl.col(name).fill_null("") for name in ("alert_signature", "alert_category"))
    doubtful = signature.str.contains(_DOUBTFUL_RULE) | (
        category.str.contains(_DOUBTFUL_CLASS) & ~signature.str.contains(_CONFIDENT_RULE)
    )
    ports = [pl.col(name).cast(pl.Int32, strict=False) for name in ("src_port", "dest_port")]
    # An alert names the ends of its packet, which may be a reply.
    reply = (pl.col("direction") == "to_client").fill_null((ports[0] < 1024) & (ports[1] >= 1024))

    def end(forward: str, backward: str) -> pl.Expr:
        return pl.when(reply).then(backward).otherwise(forward)

    return events.select(
        time=parse_times(events["flow_start"].fill_null(events["timestamp"]), None, "UTC"),
        uid="flow_id",
        client=end("src_ip", "dest_ip"),
        server=end("dest_ip", "src_ip"),
        client_port=end("src_port", "dest_port"),
        port=end("dest_port", "src_port"),
        label=pl.when(~doubtful & ~category.is_in(_ROUTINE)).then(
            pl.format("alert: {} ({})", signature, category).str.strip_suffix(" ()")
        ),
        severity="alert_severity",
        routine=category.is_in(_ROUTINE),
    )


def _notices(notices: pl.DataFrame) -> pl.DataFrame:
    notices, note = notices.drop_nulls("note"), pl.col("note")
    kind = pl.coalesce(
        pl.when(note.str.contains(pattern)).then(pl.lit(name)) for pattern, name in _ATTACK_NOTICES.items()
    )
    login = (
        pl.when(note.str.starts_with("SSH::"))
        .then(pl.lit("22"))
        .when(note.str.starts_with("FTP::"))
        .then(pl.lit("21"))
    )
    return notices.select(
        time=parse_times(notices["ts"], None, "UTC"),
        uid="uid",
        client=pl.coalesce("id_orig_h", "src"),
        server=pl.coalesce("id_resp_h", "dst"),
        client_port="id_orig_p",
        port=pl.coalesce("id_resp_p", "p", login),
        label=pl.format("alert: {} ({})", note, kind),
        severity=2,
        routine=kind.is_null() & ~note.str.contains("^(Intel|Signatures|TeamCymru)"),
    )

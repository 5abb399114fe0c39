"""Reads Windows' logon events as JSON, from NXLog, Winlogbeat, Wazuh or a converter of EVTX files.

Each of these nests the fields in its own way, but keeps Windows' names for them. So a field is found by its
name at any depth. JSON escapes the quotes inside a value, so no value can pass for a field.
"""

import polars as pl

from fedids.flows.record import ReadOptions
from fedids.flows.system_logs.actions import (
    addresses_in,
    by_value,
    faults_of,
    in_line_order,
    names_in,
    numbered_lines,
    rows_of,
)
from fedids.flows.values.times import parse_times

# These are the names of each field. NXLog's own time has no zone, and so comes after the shipper's.
_FIELDS = {
    "id": "EventID event_id EventId eventID EventCode",
    "user": "TargetUserName targetUserName",
    "address": "IpAddress ipAddress",
    "src_port": "IpPort ipPort",
    "client": "WorkstationName Workstation workstationName workstation",
    "type": "LogonType logonType",
    "status": "Status status",
    "proof": "PreAuthType preAuthType",
    "server": "Hostname Computer computer_name computer ComputerName",
    "time": "SystemTime @SystemTime systemTime TimeCreated TimeGenerated @timestamp EventTime timestamp",
}
HINTS = [f'"{name}"' for name in _FIELDS["id"].split()]
"""Quoted field names, one of which occurs in every event."""
# Winlogbeat moves these into its object `source`.
_MOVED = {"address": "ip", "src_port": "port", "client": "domain"}
# Converters of XML put a value under "#text": beside its name in one object, or beside EventID's attributes.
_BEFORE_TEXT = r'", *"#text" *:|("EventID)" *: *\{[^#{}]*(?:#attributes[^#]*)?#text" *:'
_SERVICES = {4624: "windows", 4625: "windows", 4768: "kerberos", 4771: "kerberos", 4776: "ntlm"}
# These failures do not mean a wrong password: it has expired or must change, a clock is wrong, no
# controller answers, or the account may not log on in that way.
_NO_GUESS = [0xC0000071, 0xC0000224, 0xC0000133, 0xC000005E, 0xC0000192, 0xC000015B]
# These are Kerberos' codes for an unknown account, a locked one and a wrong password.
_KERBEROS_GUESS = [0x6, 0x12, 0x18]
# These pre-authentication types mean that a ticket was given for a certificate, or without any proof.
_WITHOUT_PASSWORD = ["0", "15", "16", "17"]
# The first types of logon come over the network. For the second, Windows checks nobody's password.
_REMOTE, _UNCHECKED = ["3", "10"], ["0", "5", "9"]
_BUILT_IN = r"^(anonymous logon|system|(local|network) service|(dwm|umfd)-[0-9]+)$"


def _fields(texts: pl.Series) -> pl.DataFrame:
    from fedids.flows.system_logs.json_fields import fields_in  # Numba is slow to import

    cells = fields_in(_without_text_nodes(texts), {**_FIELDS, "payload": "Payload"})
    if cells["payload"].count():  # EvtxECmd keeps the fields in a string of JSON
        payloads = ('"' + cells["payload"] + '"').str.json_path_match("$").fill_null("")
        cells = fields_in(_without_text_nodes(payloads + texts), _FIELDS)
    return cells.with_columns(pl.col("id").cast(pl.Int64, strict=False))


def _without_text_nodes(texts: pl.Series) -> pl.Series:
    has_some = texts.str.contains('"#text"', literal=True).any()
    return texts.str.replace_all(_BEFORE_TEXT, '${1}":') if has_some else texts


def _in_source(texts: pl.Series, name: str) -> pl.Series:
    siblings = r'(?:[^{}"]|"(?:[^"\\]|\\.)*"|\{(?:[^{}]|\{[^{}]*\})*\})*?'
    return texts.str.extract(rf'"source(?:\.|" *: *\{{{siblings}"){name}" *: *"?([^",}}]*)')


def count_events(texts: pl.Series) -> int:
    likely = texts.filter(texts.str.contains_any(HINTS))
    return _fields(likely).drop_nulls(["id", "server"]).height if len(likely) else 0


def read(chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    return logons_in(numbered_lines(chunk), options)


def logons_in(lines: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    text = pl.col("text")
    is_whole = text.str.contains(r"^\s*\{") & text.str.ends_with("}")
    events = lines.filter(is_whole, text.str.contains("|".join(map(str, _SERVICES))))
    return in_line_order(
        faults_of(lines.remove(is_whole), "not valid JSON"), _logons(_cells(events), options)
    )


def _cells(events: pl.DataFrame) -> pl.DataFrame:
    texts = events["text"]
    cells = _fields(texts).with_columns(events["line"])
    if texts.str.contains('"source', literal=True).any():
        moved = (pl.col(field).fill_null(_in_source(texts, name)) for field, name in _MOVED.items())
        cells = cells.with_columns(moved)
    # Other programs use the same numbers for events that name no account.
    return cells.filter(pl.col("id").is_in(list(_SERVICES))).drop_nulls("user")


def _logons(cells: pl.DataFrame, options: ReadOptions) -> pl.DataFrame:
    id, user, kind, status = map(pl.col, ("id", "user", "type", "status"))
    in_hex = status.str.extract("^0[xX](.*)").str.to_integer(base=16, strict=False)
    cells = cells.with_columns(
        start=by_value(cells["time"], lambda some: parse_times(some, options.day_first, options.timezone)),
        service=id.replace_strict(_SERVICES, return_dtype=pl.String),
        user=user.str.to_lowercase().str.replace_all(r"^.*\\|@[^@]*$", ""),
        status=pl.coalesce(in_hex, status.cast(pl.Int64, strict=False) % 2**32),
        src_ip=addresses_in(cells["address"]),
        client=names_in(cells["client"]),
        server=names_in(cells["server"]),
    )
    is_loopback = pl.col("src_ip").str.contains(r"^(127\.|::1$|0\.0\.0\.0$)").fill_null(False)
    is_local = pl.col("src_ip").is_null() & ~kind.is_in(_REMOTE) | is_loopback
    is_machine = user.str.ends_with("$")
    # For a remote desktop's logon, Windows gives its own name as the workstation.
    claimed = pl.when(kind.ne_missing("10")).then("client")
    cells = cells.with_columns(
        outcome=_outcome(is_machine, is_loopback),
        src_ip=pl.when(~is_loopback).then("src_ip"),
        client=pl.when(is_machine)
        .then(user.str.strip_suffix("$"))
        .when(is_local)
        .then("server")
        .otherwise(claimed),
    )
    return rows_of(cells.drop("status").drop_nulls("outcome"))


def _outcome(is_machine: pl.Expr, is_loopback: pl.Expr) -> pl.Expr:
    """Return each event's `outcome` as `ACTIONS` describes it, or null for an event that does not count."""
    id, user, kind, status = map(pl.col, ("id", "user", "type", "status"))
    succeeded = (id == 4624) | (id.is_in([4768, 4776]) & (status == 0)).fill_null(False)
    is_guess = (
        pl.when(id.is_in([4768, 4771]))
        .then(status.is_in(_KERBEROS_GUESS))
        .otherwise(~status.is_in(_NO_GUESS))
    )
    return (
        pl.when(is_machine)
        .then(pl.when(succeeded & pl.col("src_ip").is_not_null() & ~is_loopback).then(pl.lit("machine")))
        .when(~succeeded)
        .then(pl.when(is_guess.fill_null(True)).then(pl.lit("failed")))
        .when(user.str.contains(_BUILT_IN) | kind.is_in(_UNCHECKED))
        .then(None)
        .when(pl.col("proof").is_in(_WITHOUT_PASSWORD))
        .then(pl.lit("by key"))
        .otherwise(pl.lit("accepted"))
    )

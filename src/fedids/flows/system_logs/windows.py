"""Windows' logon events as JSON, from NXLog, Winlogbeat, Wazuh or a converter of EVTX files.

Each of these nests the fields in its own way, but keeps Windows' names for them. So a field is found by its
name at any depth. JSON escapes the quotes inside a value, so no value can pass for a field.
"""

import polars as pl

from fedids.flows.record import ReadOptions
from fedids.flows.system_logs.actions import (
    addresses_in,
    by_value,
    faults_of,
    in_order,
    names_in,
    numbered_lines,
    rows_of,
)
from fedids.flows.times import parse_times

_EVENT_ID = (
    r'"(?:EventI[Dd]|eventID|event_id|EventCode)" *: *(?:\{[^#]*(?:#attributes[^#]*)?#text" *: *)?"?([0-9]+)'
)
_COMPUTER = ("Hostname", "Computer", "computer", "computer_name", "ComputerName")
_SERVICES = {4624: "windows", 4625: "windows", 4768: "kerberos", 4771: "kerberos", 4776: "ntlm"}
# The failures that say nothing against a password: it has expired or must change, a clock is wrong, no
# controller answers, or the account may not log on in that way.
_NO_GUESS = [0xC0000071, 0xC0000224, 0xC0000133, 0xC000005E, 0xC0000192, 0xC000015B]
# Kerberos' codes for an unknown account, a locked one and a wrong password.
_KERBEROS_GUESS = [0x6, 0x12, 0x18]
# A ticket that was given for a certificate, or without any proof.
_WITHOUT_PASSWORD = ["0", "15", "16", "17"]
# The types of logon that come over the network, and those for which Windows checks nobody's password.
_REMOTE, _UNCHECKED = ["3", "10"], ["0", "5", "9"]
_BUILT_IN = r"^(anonymous logon|system|(local|network) service|(dwm|umfd)-[0-9]+)$"


def _field(*names: str) -> pl.Expr:
    """The first field with one of these names, also where it is written as a pair of name and text."""
    either = "|".join(names)
    pattern = rf'"(?:{either})" *(?::|, *"#text" *:) *(?:"((?:[^"\\]|\\.)*)"|(-?[0-9]+))'
    found = pl.col("text").str.extract_groups(pattern).struct
    return pl.coalesce(found[0], found[1])


def _data(name: str) -> pl.Expr:
    return _field(name, name[0].lower() + name[1:])


def _in_ecs(parent: str, name: str) -> pl.Expr:
    """Winlogbeat moves some fields into objects of its own."""
    siblings = r'(?:[^{}"]|"(?:[^"\\]|\\.)*"|\{(?:[^{}]|\{[^{}]*\})*\})*?'
    return pl.col("text").str.extract(rf'"{parent}(?:\.|" *: *\{{{siblings}"){name}" *: *"?([^",}}]*)')


def count_events(lines: pl.DataFrame) -> int:
    return lines.filter(pl.col("text").str.contains(_EVENT_ID), _field(*_COMPUTER).is_not_null()).height


def read(chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    lines, text = numbered_lines(chunk), pl.col("text")
    is_whole = text.str.contains(r"^\s*\{") & text.str.contains(r"\}\s*$")
    events = lines.filter(is_whole).with_columns(id=text.str.extract(_EVENT_ID).cast(pl.Int32, strict=False))
    events = events.filter(pl.col("id").is_in(list(_SERVICES)))
    if b'"Payload"' in chunk:  # EvtxECmd keeps the fields in a string of JSON
        payload = pl.format('"{}"', _field("Payload")).str.json_path_match("$")
        events = events.with_columns(text=pl.concat_str(payload, text, ignore_nulls=True))
    return in_order(faults_of(lines.remove(is_whole), "not valid JSON"), _logons(_cells(events), options))


def _cells(events: pl.DataFrame) -> pl.DataFrame:
    cells = events.with_columns(
        user=_data("TargetUserName"),
        address=_data("IpAddress"),
        src_port=_data("IpPort"),
        client=_field("WorkstationName", "workstationName", "Workstation", "workstation"),
        type=_data("LogonType"),
        status=_data("Status"),
        proof=_data("PreAuthType"),
        server=_field(*_COMPUTER),
        time=_field("@?SystemTime", "systemTime", "TimeCreated", "TimeGenerated"),
    )
    # NXLog's own time has no zone, and so comes last.
    others = {"time": [_field("@timestamp"), _field("EventTime", "timestamp")]}
    if cells["text"].str.contains('"source', literal=True).any():
        moved = {"address": "ip", "src_port": "port", "client": "domain"}
        others |= {name: [_in_ecs("source", field)] for name, field in moved.items()}
    for name, fields in others.items():
        for field in fields:
            cells = cells.with_columns(pl.coalesce(name, field)) if cells[name].has_nulls() else cells
    # Other programs use the same numbers for events that name no account.
    return cells.drop("text").drop_nulls("user")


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
    succeeded = (id == 4624) | (id.is_in([4768, 4776]) & (status == 0)).fill_null(False)
    is_guess = (
        pl.when(id.is_in([4768, 4771]))
        .then(status.is_in(_KERBEROS_GUESS))
        .otherwise(~status.is_in(_NO_GUESS))
    )
    is_loopback = pl.col("src_ip").str.contains(r"^(127\.|::1$|0\.0\.0\.0$)").fill_null(False)
    is_local = pl.col("src_ip").is_null() & ~kind.is_in(_REMOTE) | is_loopback
    is_machine = user.str.ends_with("$")
    outcome = (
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
    # For a remote desktop's logon, Windows gives its own name as the workstation.
    claimed = pl.when(kind.ne_missing("10")).then("client")
    cells = cells.with_columns(
        outcome=outcome,
        src_ip=pl.when(~is_loopback).then("src_ip"),
        client=pl.when(is_machine)
        .then(user.str.strip_suffix("$"))
        .when(is_local)
        .then("server")
        .otherwise(claimed),
    )
    return rows_of(cells.drop("status").drop_nulls("outcome"))

"""A host's messages, as syslog's lines or journald's JSON. Those of sshd and web servers are read."""

import time
from datetime import UTC, datetime, timedelta
from functools import partial

import polars as pl

from fedids.flows.record import ReadOptions
from fedids.flows.shapes.envelopes import BSD_TIME, PRIORITY
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.shape import Header
from fedids.flows.system_logs import ssh, web
from fedids.flows.system_logs.actions import (
    WORD,
    Reader,
    by_value,
    faults_of,
    in_order,
    numbered_cells,
    numbered_lines,
)
from fedids.flows.times import parse_times

_ISO_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}[!-~]*"
_START = rf"^(?:{PRIORITY})?(?:1 )?"
STAMPED = rf"{_START}(?:{BSD_TIME}|{_ISO_TIME})[ \t]"
# No part of a header ends in a colon before the program's does, so no message can pass for a header.
_HOST = r"(?P<server>[^ \t\[]*[^ \t\[:])"
_RFC_3164 = (
    rf"{_START}(?P<time>{BSD_TIME}|{_ISO_TIME})[ \t]+(?:<?[a-z0-9]+\.[a-z]+>? )??(?:{_HOST}[ \t]+)?"
    r"(?:[a-z0-9]+\.[a-z]+ )?(?:/[a-z/]+/)?(?P<program>[A-Za-z0-9_.()-]+)(?:\[(?P<session>[0-9]+)\])?:$"
)
_RFC_5424 = (
    rf"{_START}(?P<time>{_ISO_TIME}) (?:{_HOST}|-) (?P<program>{WORD}) (?:-|(?P<session>{WORD})) {WORD} "
    r'(?:-|(?:\[(?:[^\]"]|"(?:[^"\\]|\\.)*")*\])+) +\x{feff}?(?P<message>.*)'
)
_IS_RFC_5424 = rf"^(?:{PRIORITY})?1 "
_PROGRAMS = [*ssh.PROGRAMS, *web.PROGRAMS]
# A time zone or a wrong clock may put a line this far ahead.
_AHEAD = timedelta(days=2)


def messages_in(lines: pl.DataFrame) -> pl.DataFrame:
    """Cut syslog's lines into `time`, `server`, `program`, `session` and `message`."""
    text = pl.col("text")
    is_new = text.str.contains(_IS_RFC_5424)
    halves = text.str.splitn(": ", 2).struct
    old = lines.remove(is_new).select("line", header=halves[0] + ":", message=halves[1])
    old = old.with_columns(by_value(old["header"], lambda some: some.str.extract_groups(_RFC_3164)))
    new = lines.filter(is_new).select("line", text.str.extract_groups(_RFC_5424))
    return pl.concat([old.unnest("header"), new.unnest("text")], how="diagonal")


def read(chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    lines, text = numbered_lines(chunk), pl.col("text")
    # journalctl marks boots with two dashes, and indents the further lines of a message.
    malformed = lines.remove(text.str.contains(rf"{STAMPED}|^-- |^[ \t]"))
    messages = messages_in(lines.filter(text.str.contains_any(_PROGRAMS)))
    unread = messages.filter(
        pl.col("program").is_null(), pl.col("message").str.contains("^(Failed|Accepted) ")
    )
    malformed = pl.concat([malformed.select("line"), unread.select("line")]).unique()
    return in_order(faults_of(malformed, "not a line of syslog"), *_actions_in(messages, options))


def _read_journal(shape: JsonLines, chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    cells, faults = numbered_cells(shape, chunk)
    # The kernel vouches for a process's name, while any program can give itself an identifier.
    messages = cells.select(
        "line",
        "message",
        time=pl.coalesce("source_realtime_timestamp", "realtime_timestamp"),
        server="hostname",
        program=pl.coalesce("comm", "syslog_identifier"),
        session=pl.coalesce("pid", "syslog_pid"),
    )
    return in_order(faults, *_actions_in(messages, options))


def _actions_in(messages: pl.DataFrame, options: ReadOptions) -> list[pl.DataFrame]:
    program = pl.col("program")
    logins = messages.filter(program.is_in(ssh.PROGRAMS))
    logins = logins.with_columns(start=by_value(logins["time"], partial(_times, options=options)))
    requests = messages.filter(program.is_in(web.PROGRAMS)).select("line", "server", text="message")
    # A web server sends its errors to syslog too.
    return [*ssh.logins_in(logins), *([web.requests_in(requests, options)[0]] if requests.height else [])]


def _times(stamps: pl.Series, options: ReadOptions) -> pl.Series:
    """A time without a year is the latest that is not after the log was written."""
    latest = datetime.fromtimestamp(options.written_by or time.time(), UTC) + _AHEAD
    stamp = pl.first()
    has_no_year = stamp.str.contains(r"^[A-Z][a-z]{2} +[0-9]+ [0-9]+:")
    dated, yearless = stamps.to_frame().select(
        dated=pl.when(~has_no_year).then(stamp), yearless=pl.when(has_no_year).then(stamp)
    )
    times = parse_times(dated, None, options.timezone)
    for year in range(latest.year, latest.year - 5, -1):  # the 29th of February may lie four years back
        if times.null_count() > stamps.null_count():
            naive = (f"{year} " + yearless).str.to_datetime("%Y %b %e %H:%M:%S%.f", strict=False, cache=False)
            found = parse_times(naive, None, options.timezone)
            times = times.fill_null(pl.select(pl.when(found <= latest).then(found)).to_series())
    return times


def journal(shape: JsonLines) -> Reader | None:
    if not shape.header.has("realtime_timestamp", "message"):
        return None
    names = ["MESSAGE", "SYSLOG_IDENTIFIER", "SYSLOG_PID", "_COMM", "_PID", "_HOSTNAME"]
    names += ["__REALTIME_TIMESTAMP", "_SOURCE_REALTIME_TIMESTAMP"]
    fields = JsonLines(Header({}), {}).expecting(names)
    return partial(_read_journal, fields)

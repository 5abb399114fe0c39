"""Reads the logins and web requests among a host's messages, from syslog's lines or journald's JSON."""

import time
from datetime import timedelta
from functools import partial

import polars as pl

from fedids.core.times import utc
from fedids.flows.record import ReadOptions
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.shape import Header
from fedids.flows.shapes.wrappers import BSD_TIME, PRIORITY
from fedids.flows.system_logs import ssh, web, windows
from fedids.flows.system_logs.actions import (
    WORD,
    Reader,
    by_value,
    faults_of,
    in_line_order,
    numbered_cells,
    numbered_lines,
)
from fedids.flows.values.times import parse_times

_ISO_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}[!-~]*"
# OpenWrt and `journalctl -o short-full` begin with the day of the week.
_TIME = rf"{BSD_TIME}|{_ISO_TIME}|[A-Z][a-z]{{2}} (?:{BSD_TIME} [0-9]{{4}}|{_ISO_TIME} [A-Z0-9+-]{{3,5}})"
_START = rf"^(?:{PRIORITY})?(?:1 )?"
STAMPED = rf"{_START}(?:{_TIME})[ \t]"
# No part of a header ends in a colon before the program's does, so no message can pass for a header.
_HOST = r"(?P<server>[^ \t\[]*[^ \t\[:])"
_FACILITY = r"<?(?:auth|authpriv|daemon|user|local[0-7])\.(?:crit|err|error|warn|warning|notice|info|debug)>?"
_RFC_3164 = (
    rf"{_START}(?P<time>{_TIME})[ \t]+(?:{_FACILITY} )?(?:{_HOST}[ \t]+)?"
    r"(?:[a-z0-9|]+[.:][a-z]+ )?(?:/[a-z/]+/)?(?P<program>[A-Za-z0-9_.()-]+)(?:\[(?P<session>[0-9]+)\])?:$"
)
_RFC_5424 = (
    rf"{_START}(?P<time>{_ISO_TIME}) (?:{_HOST}|-) (?P<program>{WORD}) (?:-|(?P<session>{WORD})) {WORD} "
    r'(?:-|(?:\[(?:[^\]"]|"(?:[^"\\]|\\.)*")*\])+) +\x{feff}?(?P<message>.*)'
)
_IS_RFC_5424 = rf"^(?:{PRIORITY})?1 "
_WANTED = [*ssh.PROGRAMS, *web.PROGRAMS, *windows.HINTS]
_SOLARIS_ID = r"^\[ID [0-9]+ [a-z0-9]+\.[a-z]+\] "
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
    messages = messages_in(lines.filter(text.str.contains_any(_WANTED)))
    unread = messages.filter(
        pl.col("program").is_null(), pl.col("message").str.contains("^(Failed|Accepted) ")
    )
    malformed = pl.concat([malformed.select("line"), unread.select("line")]).unique()
    return in_line_order(faults_of(malformed, "not a line of syslog"), *_actions_in(messages, options))


def _read_journal(shape: JsonLines, chunk: bytes, options: ReadOptions) -> pl.DataFrame:
    cells, faults = numbered_cells(shape, chunk)
    # The process's name comes from the kernel, while any program can choose its own identifier.
    messages = cells.select(
        "line",
        "message",
        time=pl.coalesce("source_realtime_timestamp", "realtime_timestamp"),
        server="hostname",
        program=pl.coalesce("comm", "syslog_identifier"),
        session=pl.coalesce("pid", "syslog_pid"),
    )
    return in_line_order(faults, *_actions_in(messages, options))


def _actions_in(messages: pl.DataFrame, options: ReadOptions) -> list[pl.DataFrame]:
    messages = messages.with_columns(
        pl.col("message").str.strip_chars_start(" ").str.replace(_SOLARIS_ID, "")
    )
    of_ssh, of_web = (
        pl.col("program").str.contains(f"^({'|'.join(names)})([-_.(]|$)")
        for names in (ssh.PROGRAMS, web.PROGRAMS)
    )
    logins = messages.filter(of_ssh)
    logins = logins.with_columns(start=by_value(logins["time"], partial(_times, options=options)))
    found = ssh.logins_in(logins)
    texts = messages.rename({"message": "text"})
    if (requests := texts.filter(of_web)).height:
        found += web.in_messages(requests.select("line", "server", "text"), options)
    is_event = pl.col("text").str.starts_with("{") & pl.col("text").str.contains_any(windows.HINTS)
    if (events := texts.remove(of_ssh | of_web).filter(is_event)).height:
        found.append(windows.logons_in(events.select("line", "text"), options))
    return found


def _times(stamps: pl.Series, options: ReadOptions) -> pl.Series:
    """Parse syslog's times. One without a year gets the latest year that is not after the log was written."""
    latest = utc(options.written_by or time.time()) + _AHEAD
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

"""Password guessing: many short, alike connections to a login service."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    START,
    Row,
    each,
    having,
    most_within,
    service_of,
    summarised,
)
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DURATION, HOUR
from fedids.detection.traffic import PAIR, Traffic

_FTP = 21
_LOGINS = ports.REMOTE_LOGINS | ports.ROUTINE_LOGINS
_BYTES = pl.col("sent").fill_null(0) + pl.col("received").fill_null(0)
_TRY = (
    (pl.col("sent").fill_null(0) <= limits.TRY_BYTES[1])
    & (2 * limits.TRY_BYTES[1] >= _BYTES)
    & (DURATION <= limits.TRY_SECONDS)
)


def find(traffic: Traffic) -> Iterator[Finding]:
    logins = traffic.day(ports.LOGIN, ~pl.col("failed"))
    logins = having(logins, PAIR, (pl.len() >= limits.TRIES_BEFORE_SUCCESS) & pl.col("new").any())
    if logins.is_empty():
        return
    # A monitor's check reads the banner and leaves, without sending enough for a password.
    logins = logins.remove(pl.col("sent") < limits.TRY_BYTES[0]).with_columns(is_try=_TRY)
    usual = _BYTES.filter("is_try").median()
    alike = ((_BYTES - usual).abs() <= limits.SAME_SIZE * usual).mean()
    pairs = summarised(
        logins, PAIR, limits.TRIES_BEFORE_SUCCESS, tries=pl.col("is_try").sum(), usual=usual, alike=alike
    )
    pairs = pairs.filter(
        pl.col("tries") >= limits.TRIES_BEFORE_SUCCESS, pl.col("tries") >= 0.8 * pl.col("flows")
    )
    for row, flows in each(traffic.with_standing(pairs), logins, PAIR):
        if row["dst_port"] == _FTP and _transfers(row, traffic) >= row["flows"] / 2:
            continue
        if finding := _judge(row, flows):
            yield finding


def _transfers(row: Row, traffic: Traffic) -> int:
    """An FTP client that has logged in moves its files over connections of their own, either way."""
    ends = pl.Series([row["source"], row["target"]], dtype=pl.UInt64).implode()
    sent = pl.col("source").is_in(ends) & (pl.col("dst_port") >= 1024)
    return traffic.day(sent, pl.col("target").is_in(ends), "answered", ports.IS_TCP).height


def _judge(row: Row, flows: pl.DataFrame) -> Finding | None:
    tries = flows.filter("is_try")
    fastest, remote = most_within(tries["start"], HOUR), row["dst_port"] in ports.REMOTE_LOGINS
    routine = (
        row["last"] - (row["first_used"] or row["first"]) >= limits.ESTABLISHED_AFTER and not row["suspect"]
    )
    strength = 0.0
    if fastest >= limits.TRIES_AN_HOUR and (remote or row["alike"] >= 0.8):
        strength = 2.0
    elif remote and tries.height >= limits.TRIES_A_DAY and row["alike"] >= 0.5:
        strength = limits.ESTABLISHED_SHARE if routine else 1.0
    text = (
        f"{tries.height:,} short {_LOGINS[row['dst_port']]} connections to {service_of(row)} in "
        f"{wording.span(row['span'])}, up to {fastest:,} an hour, most about {wording.size(row['usual'])}"
    )
    session = _session(row, flows) if remote or strength else None
    if session and not routine:
        strength = max(strength + 1, 2.0)
        text += f"; then one of {session}, so a guess seems to have succeeded"
    if not strength:
        return None
    return Finding(
        "brute-force",
        "Password guessing",
        text,
        strength,
        flows,
        peer=row["dst_ip"],
        port=row["dst_port"],
        users=row["users"],
        numbers={"tries": tries.height, "most_in_an_hour": fastest},
        grouping="own" if session else "usual",
    )


def _session(row: Row, flows: pl.DataFrame) -> str | None:
    """A real session in words, if the first one came after enough tries. Who logged in before has the key."""
    long = (DURATION >= limits.SESSION_SECONDS) & (2 * row["usual"] <= _BYTES)
    session = ~pl.col("is_try") & ((limits.SESSION_RATIO * row["usual"] <= _BYTES) | long)
    found = flows.sort(START).select(
        at=session.arg_true().first(),
        size=_BYTES.filter(session).first(),
        lasted=DURATION.filter(session).first(),
    )
    at, size, lasted = found.row(0)
    if at is None or at < limits.TRIES_BEFORE_SUCCESS:
        return None
    return f"{wording.size(size)} that lasted {wording.span(lasted)}"

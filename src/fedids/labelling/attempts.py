"""Finds the flows that carried the failed logins and hostile requests in hosts' own logs."""

import numpy as np
import polars as pl

from fedids.detection import limits
from fedids.detection.ingest import events, ports

_FLAGS = pl.col("flags")


def attempts_in(batch: np.ndarray) -> pl.DataFrame:
    """Return the actions of a scored batch that count towards a finding, whether or not one has followed."""
    rows = np.flatnonzero(batch["kind"] == events.ACTION)
    rows = rows[batch["flags"][rows] & events.SUSPECT > 0]
    own = pl.DataFrame(
        {name: batch[name][rows] for name in ("source", "target", "src_port", "start", "flags")}
    )
    return own.select(
        "source",
        server=pl.when(_FLAGS & events.TIED > 0).then("target"),
        src_port=pl.col("src_port").cast(pl.Int64),
        time=pl.col("start").round(),
        is_web=_FLAGS & ports.WEB > 0,
        family=pl.when(_FLAGS & ports.LOGIN > 0).then(pl.lit("brute-force")).otherwise(pl.lit("web-attack")),
    ).unique()


def within(attempts: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """Keep the attempts that are part of a finding, each with the `strength` of its strongest."""
    about = findings.select("source", "family", "first", "last", "strength").unique()
    inside = attempts.join(about, ["source", "family"]).filter(
        pl.col("time").is_between(pl.col("first") - 1, pl.col("last") + 1)
    )
    return inside.group_by(attempts.columns).agg(pl.max("strength")).sort("time", "family")


def carriers(flows: pl.DataFrame, attempts: pl.DataFrame) -> pl.DataFrame:
    """Return the `index` of each flow that was open at an attempt's time, with the attempt's `family` and
    `strength`.

    The flow must have the attempt's client port. Where the log has none, it must go to a home host's port for
    that kind of service, and to the attempt's server if that is known.
    """
    flows = flows.filter(_FLAGS & events.FAILED == 0).with_columns(
        opened=pl.col("start") - limits.CLOCKS_APART, is_web=pl.col("dst_port").is_in(ports.WEB_SERVERS)
    )
    to_a_server = flows.filter(_FLAGS & events.TO_HOME > 0, pl.col("is_web") | (_FLAGS & ports.LOGIN > 0))
    has_port, has_server = pl.col("src_port") > 0, pl.col("server").is_not_null()
    ways = (
        (flows, attempts.filter(has_port), ["src_port"]),
        (
            to_a_server.with_columns(server="target"),
            attempts.filter(~has_port, has_server),
            ["is_web", "server"],
        ),
        (to_a_server, attempts.filter(~has_port, ~has_server), ["is_web"]),
    )
    return pl.concat(
        some.sort("opened")
        .join_asof(
            own,
            left_on="opened",
            right_on="time",
            by=["source", *shared],
            strategy="forward",
            check_sortedness=False,
        )
        .filter(pl.col("time") <= pl.col("end") + limits.CLOCKS_APART)
        .select("index", "family", "strength")
        for some, own, shared in ways
    )

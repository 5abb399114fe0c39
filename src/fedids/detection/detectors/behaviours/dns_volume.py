"""A host that makes far more DNS queries than its connections explain."""

from collections.abc import Iterator

import polars as pl

from fedids.core.text import counted
from fedids.detection import limits
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import START
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DAY, HOUR
from fedids.detection.traffic import Traffic

_QUERIES = pl.col("queries")


def find(traffic: Traffic) -> Iterator[Finding]:
    hours = traffic.activity.between(traffic.since - DAY, (traffic.since // DAY + 1) * DAY - 1)
    # Without a flow log, nothing says what the queries were for.
    watched = hours.filter(pl.col("flows") + pl.col("others") > 0)["hour"].unique().sort()
    odd = hours.filter(
        _QUERIES >= limits.QUERIES_AN_HOUR,
        limits.QUERIES_A_CONNECTION * pl.col("others") <= _QUERIES,
        pl.col("hour") >= traffic.since // HOUR,
        pl.col("hour").is_in(watched.implode()),
    )
    for row in odd.sort("hour", "source").iter_rows(named=True):
        if row["source"] in traffic.resolvers | traffic.mail_servers:
            continue
        counts = dict(hours.filter(source=row["source"]).select("hour", "queries").rows())
        # The log's first hour is seldom a whole one.
        earlier = [counts.get(hour, 0) for hour in watched[1:] if hour < row["hour"]]
        risen = row["queries"] >= limits.QUERIES_RISE * min(earlier, default=row["queries"])
        own = START.is_between(row["hour"] * HOUR, (row["hour"] + 1) * HOUR, "left")
        own &= (pl.col("source") == row["source"]) & (pl.col("dst_port") == ports.DNS)
        flows = traffic.lookups.filter(own) if row["logged"] >= row["flows"] else traffic.day(own)
        text = (
            f"{row['queries']:,} DNS queries in an hour, beside {counted(row['others'], 'other connection')}"
        )
        yield Finding(
            "botnet",
            "Unusual DNS volume",
            f"{text}, up from {min(earlier):,} queries" if risen else text,
            1.0 if risen or row["queries"] >= limits.MANY_QUERIES else 0.75,
            flows.with_columns(dst_ip=pl.lit(None, pl.String)),  # the resolver is not to blame
            numbers={"queries": row["queries"]},
        )

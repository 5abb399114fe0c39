"""A host that makes far more DNS queries than its connections explain."""

from collections.abc import Iterator

import polars as pl

from fedids.core.text import counted
from fedids.detection import limits, ports
from fedids.detection.contacts import HOUR, INBOUND
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import START, each, summarised
from fedids.detection.traffic import Traffic

_HOURLY = ("source", "hour")
_DNS = pl.col("dst_port") == ports.DNS


def find(traffic: Traffic) -> Iterator[Finding]:
    contacts = traffic.day.remove(INBOUND).with_columns(hour=START // HOUR)
    # A DNS log shows each query, where one flow may hold many.
    logged = traffic.lookups.with_columns(hour=START // HOUR)
    flows_of = contacts.filter(_DNS).join(logged, _HOURLY, "anti")
    queries = pl.concat([flows_of, logged.select(flows_of.columns)])
    hours = summarised(queries, _HOURLY, limits.QUERIES_AN_HOUR)
    # A server looks up the names of its clients, too.
    ends = pl.concat(
        traffic.day.remove(_DNS).select(source=end, hour=START // HOUR) for end in ("source", "target")
    )
    others = ends.join(hours, _HOURLY, "semi").group_by(_HOURLY).len("others")
    hours = hours.join(others, _HOURLY, "left", maintain_order="left").with_columns(
        pl.col("others").fill_null(0)
    )
    # Without a flow log, nothing says what the queries were for.
    hours = hours.filter(
        pl.col("flows") >= limits.QUERIES_A_CONNECTION * pl.col("others"),
        pl.col("hour").is_in(contacts["hour"].unique().implode()),
    )
    hourly = queries.group_by(_HOURLY).len()
    # The log's first hour is seldom a whole one.
    watched = contacts["hour"].unique().sort()[1:]
    for row, flows in each(hours, queries, _HOURLY):
        if row["source"] in traffic.resolvers | traffic.mail_servers:
            continue
        counts = dict(hourly.filter(source=row["source"]).select("hour", "len").rows())
        quietest = min((counts.get(hour, 0) for hour in watched if hour < row["hour"]), default=row["flows"])
        risen = row["flows"] >= limits.QUERIES_RISE * quietest
        text = f"{row['flows']:,} DNS queries in an hour, beside {counted(row['others'], 'other connection')}"
        yield Finding(
            "botnet",
            "Unusual DNS volume",
            f"{text}, up from {quietest:,} queries" if risen else text,
            1.0 if risen or row["flows"] >= limits.MANY_QUERIES else 0.75,
            flows.with_columns(dst_ip=pl.lit(None, pl.String)),  # the resolver is not to blame
            numbers={"queries": row["flows"]},
        )

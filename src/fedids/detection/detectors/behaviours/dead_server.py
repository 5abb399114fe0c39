"""A host that keeps calling an outside service that never answers, as malware does after a takedown."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    START,
    each,
    service_of,
    summarised,
    weighed,
)
from fedids.detection.ingest import ports
from fedids.detection.ingest.addresses import PRIVATE, Networks, numbers_of
from fedids.detection.ingest.contacts import MINUTE
from fedids.detection.traffic import PAIR, Traffic

_FAILED = pl.col("failed")
_PERIOD = START // (10 * MINUTE)
_NEVER_ROUTED = Networks.of(PRIVATE)


def find(traffic: Traffic) -> Iterator[Finding]:
    # Much UDP expects no answer.
    calls = traffic.calls_where(ports.IS_TCP & (pl.col("failed") >= limits.DEAD_PERIODS))
    if calls.is_empty():
        return
    calls = calls.with_columns(period=_PERIOD)
    calls = calls.remove(pl.col("period").is_in(_outages(traffic).implode()))
    failing = calls.filter(_FAILED & (_FAILED.mean().over(*PAIR, "period") >= limits.DEAD_SHARE))
    pairs = summarised(
        failing, PAIR, limits.DEAD_PERIODS, periods=pl.col("period").n_unique(), unusual=ports.UNUSUAL.first()
    )
    hammers = (pl.col("flows") >= limits.DEAD_CALLS) & (pl.col("periods") >= 3)
    pairs = pairs.filter((pl.col("periods") >= limits.DEAD_PERIODS) | hammers).with_columns(hammers=hammers)
    tried = calls.join(pairs, PAIR, "semi").group_by(PAIR).agg(tried=pl.col("period").n_unique())
    pairs = pairs.join(tried, PAIR, maintain_order="left").filter(2 * pl.col("periods") >= pl.col("tried"))
    # A private address that is not at home is a setting left over from another network.
    pairs = pairs.remove(_NEVER_ROUTED.contain(numbers_of(pairs["dst_ip"])))
    for row, flows in each(traffic.with_standing(pairs), failing, PAIR):
        if row["unusual"] and row["source"] in traffic.peer_to_peer:
            continue  # its peers come and go
        persistent = row["periods"] >= limits.DEAD_FOR_LONG or row["hammers"]
        strength = 0.5 + persistent * (0.5 + 0.5 * row["unusual"])
        finding = Finding(
            "botnet",
            "Calls to a dead server",
            f"{row['flows']:,} calls to {service_of(row)} in {wording.span(row['span'])} were not answered",
            strength,
            flows,
            peer=row["dst_ip"],
            port=row["dst_port"],
        )
        yield weighed(finding, row, traffic)


def _outages(traffic: Traffic) -> pl.Series:
    """Where several hosts tried and none was answered, it is the site's own link that is down."""
    tcp = traffic.calls_where(ports.IS_TCP, "start", "failed", "source", "network").with_columns(
        period=_PERIOD
    )
    unanswered = tcp.remove(pl.col("period").is_in(pl.col("period").filter(~_FAILED).unique().implode()))
    several = (pl.col("source").n_unique() >= 3) & (pl.col("network").n_unique() >= 5)
    return unanswered.group_by("period").agg(outage=several).filter("outage")["period"]

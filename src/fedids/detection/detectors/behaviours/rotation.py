"""A host that makes the same call by the clock, but to several outside servers in turn."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from fedids.detection import limits, ports, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    START,
    each,
    having,
    summarised,
    unusual_port,
    weighed,
)
from fedids.detection.detectors.behaviours.rhythm import Rhythm, may_have_rhythm
from fedids.detection.traffic import PAIR, Traffic
from fedids.detection.usage import SERVICE

_PORTS, _KIND = ("source", "protocol", "port_kind"), ("kind",)
# Servers whose calls differ in size by less than this factor get the same call.
_SIZE_STEP = 1.12


def _steady_servers(calls: pl.DataFrame, traffic: Traffic) -> pl.DataFrame:
    """A host's uncommon servers that each get calls of one size. Those that get the same share a `kind`."""
    sent, size = pl.col("sent"), pl.col("size")
    steady = ((sent - sent.median()).abs() <= limits.SAME_SIZE * sent.median()).mean() >= limits.SAME_SHARE
    servers = calls.group_by(PAIR).agg(
        pl.col("source", *SERVICE).first(), size=sent.median(), steady=steady, new=pl.col("new").any()
    )
    servers = traffic.with_standing(servers.filter("steady", size > 0, pl.col("new").any().over("source")))
    another = pl.struct(_PORTS).is_first_distinct() | (size > _SIZE_STEP * size.shift())
    return (
        servers.filter(pl.col("users") < limits.POPULAR)
        .with_columns(unusual=ports.UNUSUAL, port_kind=pl.when(ports.UNUSUAL).then(-1).otherwise("dst_port"))
        .sort(*_PORTS, "size")
        .with_columns(kind=another.cum_sum())
        .filter(pl.col("network").n_unique().over(_KIND) >= limits.ROTATION_SERVERS)
        .select(*PAIR, *_KIND, "users", "first_used", "suspect", "unusual")
    )


def find(traffic: Traffic) -> Iterator[Finding]:
    calls = having(traffic.calls, PAIR, START.max() - START.min() >= limits.BEACON_SPAN / 2)
    calls = calls.join(_steady_servers(calls, traffic), PAIR, maintain_order="left")
    if calls.is_empty():
        return
    calls = may_have_rhythm(calls, "kind")
    groups = summarised(
        calls,
        _KIND,
        limits.BEACON_CALLS,
        unusual=pl.col("unusual").first(),
        users=pl.col("users").median().cast(pl.Int64),
        first_used=pl.col("first_used").median(),
        suspect=pl.col("suspect").any(),
        most=pl.col("target").unique_counts().max(),
        servers=pl.col("target").n_unique(),
    )
    # With one server far ahead of the others, this is a plain beacon.
    groups = groups.filter(pl.col("most") <= 0.6 * pl.col("flows"), pl.col("flows") >= 3 * pl.col("servers"))
    for row, flows in each(groups, calls, _KIND):
        unusual = unusual_port(row, traffic)
        if rhythm := Rhythm.of(flows, unusual):
            peers = flows["dst_ip"].value_counts().sort("count", "dst_ip", descending=(True, False))
            # Several timers out of step make gaps that look like no timer's.
            alone = Rhythm.of(flows.filter(dst_ip=peers["dst_ip"][0]), unusual)
            rhythm = replace(rhythm, timer=rhythm.timer or bool(alone and alone.timer))
            text = (
                f"{row['flows']:,} calls in {wording.span(row['span'])}, {rhythm.in_words(row['flows'])}, "
                f"to {peers.height:,} servers in turn: {wording.listed(peers['dst_ip'].to_list())}"
            )
            finding = Finding(
                "botnet",
                "Calls to servers in rotation",
                text,
                # A timer that meets several addresses has most likely asked a load balancer.
                rhythm.strength(unusual) + 0.25 * (not rhythm.timer),
                flows,
                port=None if row["unusual"] else row["dst_port"],
                numbers={**rhythm.numbers, "servers": peers.height},
            )
            yield weighed(finding, row, traffic)

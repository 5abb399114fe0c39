"""A host that makes the same call by the clock, but to several outside servers in turn."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, ports, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import each, summarised, unusual_port, weighed
from fedids.detection.detectors.behaviours.rhythm import Rhythm
from fedids.detection.traffic import PAIR, Traffic

_KIND = ("source", "protocol", "port_kind", "size_kind")
# Servers whose calls differ in size by less than this factor get the same call.
_SIZE_STEP = 1.12


def find(traffic: Traffic) -> Iterator[Finding]:
    calls = traffic.calls.remove(ports.IS_ICMP | (pl.col("dst_port") == 25))
    sent, middle = pl.col("sent"), pl.col("sent").median()
    steady = ((sent - middle).abs() <= limits.SAME_SIZE * middle).mean() >= 0.7
    servers = summarised(
        calls.with_columns(new=pl.col("new").any().over("source")),
        PAIR,
        2,
        size=middle,
        steady=steady,
        unusual=ports.UNUSUAL.first(),
    ).filter("steady", pl.col("span") >= limits.BEACON_SPAN / 2, pl.col("size") > 0)
    servers = traffic.with_standing(servers).filter(pl.col("users") < limits.SHARED_SERVICE[0][0])
    servers = servers.with_columns(port_kind=pl.when("unusual").then(-1).otherwise("dst_port")).sort(
        *_KIND[:3], "size"
    )
    servers = servers.with_columns(
        size_kind=(pl.col("size") > _SIZE_STEP * pl.col("size").shift()).fill_null(True).cum_sum()
    ).filter(pl.col("network").n_unique().over(_KIND) >= limits.ROTATION_SERVERS)
    calls = calls.join(
        servers.select(*PAIR, *_KIND[2:], "users", "first_used", "suspect", "unusual"),
        PAIR,
        maintain_order="left",
    )
    groups = summarised(
        calls,
        _KIND,
        limits.BEACON_CALLS,
        unusual=pl.col("unusual").first(),
        users=pl.col("users").median().cast(pl.Int64),
        first_used=pl.col("first_used").median(),
        suspect=pl.col("suspect").any(),
    )
    for row, flows in each(groups, calls, _KIND):
        peers = flows["dst_ip"].value_counts().sort("count", "dst_ip", descending=(True, False))
        # With one server far ahead of the others, this is a plain beacon.
        in_turn = peers["count"][0] <= 0.6 * flows.height and flows.height >= 3 * peers.height
        unusual = unusual_port(row, traffic)
        if in_turn and (rhythm := Rhythm.of(flows, unusual)):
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

"""A host that calls one outside service by the clock."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, ports, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    each,
    service_of,
    summarised,
    unusual_port,
    weighed,
)
from fedids.detection.detectors.behaviours.rhythm import Rhythm
from fedids.detection.traffic import PAIR, Traffic


def find(traffic: Traffic) -> Iterator[Finding]:
    # Mail servers retry by the clock, and calls that all fail are a behaviour of their own.
    calls = traffic.calls.remove(ports.IS_ICMP | (pl.col("dst_port") == 25))
    pairs = summarised(
        calls, PAIR, limits.BEACON_CALLS, unusual=ports.UNUSUAL.first(), dead=pl.col("failed").all()
    )
    pairs = traffic.with_standing(pairs.filter(pl.col("span") >= limits.BEACON_SPAN, ~pl.col("dead")))
    for row, flows in each(pairs, calls, PAIR):
        unusual = unusual_port(row, traffic)
        if rhythm := Rhythm.of(flows, unusual):
            text = f"{row['flows']:,} calls to {service_of(row)} in {wording.span(row['span'])}, "
            text += rhythm.in_words(row["flows"])
            finding = Finding(
                "botnet",
                "Beacon",
                text,
                rhythm.strength(unusual),
                flows,
                peer=row["dst_ip"],
                port=row["dst_port"],
                numbers=rhythm.numbers,
            )
            yield weighed(finding, row, traffic)

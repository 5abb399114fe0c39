"""A host that calls one outside service by the clock."""

from collections.abc import Iterator

import polars as pl

from fedids.detection import limits, ports, wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    each,
    having,
    service_of,
    summarised,
    unusual_port,
    vouched_for,
    weighed,
)
from fedids.detection.detectors.behaviours.rhythm import Rhythm, may_have_rhythm
from fedids.detection.traffic import PAIR, Traffic


def find(traffic: Traffic) -> Iterator[Finding]:
    often = (pl.len() >= limits.BEACON_CALLS) & pl.col("new").any()
    calls = may_have_rhythm(having(traffic.calls, PAIR, often), "pair")
    if calls.is_empty():
        return
    pairs = summarised(calls, PAIR, dead=pl.col("failed").all())
    # Calls that all fail are a behaviour of their own.
    pairs = traffic.with_standing(pairs.filter(pl.col("span") >= limits.BEACON_SPAN, ~pl.col("dead")))
    pairs = pairs.with_columns(unusual=ports.UNUSUAL).filter(
        pl.col("unusual") | (pl.col("users") < limits.POPULAR)
    )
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
            yield vouched_for(weighed(finding, row, traffic), row, traffic)

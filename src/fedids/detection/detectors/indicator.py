"""Flows to or from an address on a watchlist."""

from collections.abc import Iterator

import polars as pl

from fedids.detection.detector import Batch, Finding
from fedids.detection.incidents import INDICATOR, KINDS
from fedids.detection.incidents.severity import strength_of


def detect(batch: Batch) -> Iterator[Finding]:
    if not batch.listed:
        return
    listed = pl.any_horizontal(pl.col("src_ip", "dst_ip").is_in(list(batch.listed)))
    flows, kind = batch.contacts.filter(listed, ~pl.col("found")), KINDS[INDICATOR]
    # Listed addresses knock at every door on the Internet, all day.
    knocks = pl.col("to_home") & ~pl.col("from_home") & pl.col("failed")
    yield Finding(
        INDICATOR,
        kind.title,
        "with a listed address at one end",
        strength_of(kind.severity),
        flows.remove(knocks),
        least_flows=1,
    )
    yield Finding(
        INDICATOR,
        kind.title,
        "from a listed address, and not accepted",
        0.0,
        flows.filter(knocks),
        detector="refused-indicator",
        least_flows=1,
    )

"""Flows to or from an address on a watchlist, and uses of a name on one."""

from collections.abc import Iterator

import polars as pl

from fedids.detection.detector import Batch, Finding
from fedids.detection.incidents import INDICATOR, KINDS, LISTED_LOOKUP
from fedids.detection.incidents.severity import strength_of


def detect(batch: Batch) -> Iterator[Finding]:
    if not batch.listed:
        return
    listed = pl.any_horizontal(pl.col("src_ip", "dst_ip", "name").is_in(list(batch.listed)))
    flows, kind = batch.contacts.filter(listed, ~pl.col("found")), KINDS[INDICATOR]
    # Listed addresses knock at every door on the Internet, all day.
    knocks = pl.col("to_home") & ~pl.col("from_home") & pl.col("failed")
    yield Finding(
        INDICATOR,
        kind.title,
        "with a listed address or name at one end",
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


def of_lookups(batch: Batch) -> Iterator[Finding]:
    """For a batch of DNS lookups."""
    flows, kind = (
        batch.contacts.filter(pl.col("name").is_in(list(batch.listed)), "from_home"),
        KINDS[INDICATOR],
    )
    if flows.height:
        title, text = "Lookup of a listed name", "to a resolver asked for a listed name"
        yield Finding(INDICATOR, title, text, strength_of(kind.severity), flows, LISTED_LOOKUP, least_flows=1)

"""The detector of flows and lookups that have an address or a name on a watchlist."""

from collections.abc import Iterator

import polars as pl

from fedids.detection.detector import Batch, Finding
from fedids.detection.incidents.families import INDICATOR, KINDS, LISTED_LOOKUP
from fedids.detection.incidents.severity import strength_of


def detect(batch: Batch) -> Iterator[Finding]:
    if not batch.listed:
        return
    listed = pl.any_horizontal(pl.col("src_ip", "dst_ip", "name").is_in(list(batch.listed)))
    flows, kind = batch.contacts.filter(listed, ~pl.col("found")), KINDS[INDICATOR]
    # Listed addresses probe every host on the Internet, all day.
    refused = pl.col("to_home") & ~pl.col("from_home") & pl.col("failed")
    yield Finding(
        family=INDICATOR,
        title=kind.title,
        text="with a listed address or name at one end",
        strength=strength_of(kind.severity),
        flows=flows.remove(refused),
        least_flows=1,
    )
    yield Finding(
        family=INDICATOR,
        title=kind.title,
        text="from a listed address, and not accepted",
        strength=0.0,
        flows=flows.filter(refused),
        detector="refused-indicator",
        least_flows=1,
    )


def of_lookups(batch: Batch) -> Iterator[Finding]:
    """Report the home hosts that looked up a listed name, in a batch of DNS lookups."""
    flows = batch.contacts.filter(pl.col("name").is_in(list(batch.listed)), "from_home")
    kind = KINDS[INDICATOR]
    if flows.height:
        title, text = "Lookup of a listed name", "to a resolver asked for a listed name"
        yield Finding(INDICATOR, title, text, strength_of(kind.severity), flows, LISTED_LOOKUP, least_flows=1)

"""A host that calls one outside service by the clock."""

from collections.abc import Iterable, Iterator

import polars as pl

from fedids.detection import limits, wording
from fedids.detection.calls import Calls
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours.candidates import (
    service_of,
    unusual_port,
    vouched_for,
    weighed,
)
from fedids.detection.detectors.behaviours.rhythm import most_telling, rhythms_of
from fedids.detection.ingest import ports
from fedids.detection.traffic import Traffic


def find(traffic: Traffic) -> Iterable[Finding]:
    return [vouched_for(finding, traffic) for finding in traffic.by_host(_beacons)]


def _beacons(calls: Calls, traffic: Traffic) -> Iterator[Finding]:
    flows = pl.col("flows")
    # Calls that all fail are a behaviour of their own.
    pairs = calls.pairs.filter(
        "new", flows >= limits.BEACON_CALLS, pl.col("span") >= limits.BEACON_SPAN, pl.col("failed") < flows
    )
    if pairs.is_empty():
        return
    pairs = traffic.with_standing(pairs).with_columns(unusual=ports.UNUSUAL)
    pairs = pairs.filter(pl.col("unusual") | (pl.col("users") < limits.POPULAR))
    rows, groups = calls.of(pairs)
    found = rhythms_of(groups, *(calls.column(name, rows) for name in ("start", "end", "sent")))
    for (row, own), rhythms in zip(calls.each(pairs[list(found)]), found.values(), strict=True):
        unusual = unusual_port(row, traffic)
        rhythm = most_telling(rhythms, unusual)
        text = f"{row['flows']:,} calls to {service_of(row)} in {wording.span(row['span'])}, "
        finding = Finding(
            "botnet",
            "Beacon",
            text + rhythm.in_words(row["flows"]),
            rhythm.strength(unusual),
            own,
            peer=row["dst_ip"],
            port=row["dst_port"],
            numbers=rhythm.numbers,
        )
        yield weighed(finding, row, traffic)

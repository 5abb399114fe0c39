"""Summarises what fedids understood of an input, for `fedids inspect`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from fedids.features.families import FAMILIES, family_of, is_known
from fedids.features.profile import SensorCheck
from fedids.flows import COMMON, Flows, ReadCounts


@dataclass(frozen=True)
class Inventory:
    format: str
    """Several formats are joined by a plus sign."""
    rows: int
    rejected: int
    reasons: dict[str, int]
    labels: dict[str, int]
    """This counts the rows of each family."""
    unlabelled: int
    names: dict[str, dict[str, int]]
    """For each family, this counts the rows by the data's own label."""
    unknown_labels: list[str]
    """These labels count as attacks only because nothing recognises them."""
    common_columns: list[str]
    own_columns: list[str]
    missing: dict[str, int]
    """This counts the rows without a value, for each column that has any."""
    first: str | None
    last: str | None
    raw_bytes: int
    files: dict[str, str]
    """This maps each file to its format."""
    warnings: list[str]
    """These describe signs of a fault in the sensor."""


def take_inventory(batches: Iterable[Flows]) -> Inventory:
    counts = ReadCounts()
    files: dict[str, str] = {}
    filled: Counter[str] = Counter()
    labels: Counter[str] = Counter()
    times: list[datetime] = []
    check, warnings = SensorCheck(), list[str]()
    for flows in batches:
        warnings += check.warnings(flows)
        table = flows.table
        counts += flows.counts
        files[flows.source] = flows.format
        # In a category of the format's own, no value is a value too: a flow may have no service.
        own_text = [values.name for values in table if "." in values.name and values.dtype == pl.String]
        filled.update({values.name: values.count() for values in table} | dict.fromkeys(own_text, len(table)))
        if "label" in table:
            labels.update(dict(table["label"].drop_nulls().value_counts().iter_rows()))
        if "start" in table and table["start"].count():
            times += table.select(first=pl.min("start"), last=pl.max("start")).row(0)
    names: dict[str, dict[str, int]] = {family: {} for family in FAMILIES}
    for label, count in sorted(labels.items(), key=lambda item: (-item[1], item[0])):
        if family := family_of(label):
            names[family][label] = count
    by_family = {family: sum(rows.values()) for family, rows in names.items() if rows}
    return Inventory(
        format="+".join(dict.fromkeys(files.values())),
        rows=counts.rows,
        rejected=counts.rejected,
        reasons=dict(sorted(counts.reasons.items())),
        labels=by_family,
        unlabelled=counts.rows - sum(by_family.values()),
        names={family: names[family] for family in by_family},
        unknown_labels=sorted(label for label in labels if not is_known(label)),
        common_columns=[name for name in COMMON if name in filled],
        own_columns=[name for name in filled if "." in name],
        missing={
            n: counts.rows - count for n, count in filled.items() if count < counts.rows and n != "label"
        },
        first=min(times).isoformat() if times else None,
        last=max(times).isoformat() if times else None,
        raw_bytes=counts.raw_bytes,
        files=files,
        warnings=warnings,
    )

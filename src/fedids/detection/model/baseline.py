"""A *baseline* is what is normal at a site.

It gives a flow its anomaly score, and a day's traffic its drift.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl

from fedids.features.context import DOUBTFUL_PEER
from fedids.features.inputs import Feature, Floats, as_floats, encode, numbers_in, value_codes

_QUANTILES = (0.05, 0.5, 0.95)
_LISTED_VALUES = 30
# This is added to a feature's spread, in natural logarithms, so that a constant one is not infinitely
# surprising.
_LEAST_SPREAD = 0.25
# A high port number, a long pause, a rare name, or packets that the sensor missed are no anomaly.
_NO_EVIDENCE = ("dst_port", "host.pair_gap", DOUBTFUL_PEER, "zeek.missed_bytes")


@dataclass(frozen=True)
class Range:
    """A number's 5th, 50th and 95th percentiles, and the share of flows at or below each."""

    low: float
    median: float
    high: float
    shares: Sequence[float]


@dataclass(frozen=True)
class Baseline:
    """The `ranges` of the numeric features, and the `shares` of the other features' commonest values."""

    ranges: Mapping[str, Range]
    shares: Mapping[str, Mapping[str, float]]
    rows: int

    @classmethod
    def of(cls, features: Sequence[Feature], sample: pl.DataFrame) -> Self:
        ranges, shares = {}, {}
        for feature, values in _present(features, sample):
            if feature.is_number:
                numbers = values.to_numpy()
                edges = np.quantile(numbers, _QUANTILES, method="nearest").tolist()
                ranges[feature.name] = Range(edges[0], edges[1], edges[2], _shares_below(numbers, edges))
            else:
                shares[feature.name] = dict(list(_shares_of(values).items())[:_LISTED_VALUES])
        return cls(ranges, shares, sample.height)

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        return cls({name: Range(**r) for name, r in notes["ranges"].items()}, notes["shares"], notes["rows"])

    def typical(self, features: Sequence[Feature]) -> Floats:
        """Return the encoded inputs of a flow that is ordinary in every feature."""
        if (key := tuple(features)) not in self._typical:
            self._typical[key] = self._encode_typical(features)
        return self._typical[key]

    @cached_property
    def _typical(self) -> dict[tuple[Feature, ...], Floats]:
        return {}

    def _encode_typical(self, features: Sequence[Feature]) -> Floats:
        inputs: list[float] = []
        for feature in features:
            shares = self.shares.get(feature.name, {})
            if feature.name in self.ranges:
                median = pl.DataFrame({feature.column: [self.ranges[feature.name].median]})
                inputs.extend(encode([feature], median)[0])
            elif feature.values:
                inputs.extend(shares.get(value, 0) for value in feature.values)
            elif shares:
                patterns = encode([feature], pl.DataFrame({feature.column: list(shares)}))
                inputs.extend(np.array(list(shares.values())) @ patterns)
            else:
                inputs.extend([0] * feature.width)
        return np.array(inputs, np.float32)

    def anomaly_scores(self, features: Sequence[Feature], table: pl.DataFrame) -> Floats:
        scores = np.zeros(table.height, np.float32)
        for feature in features:
            scores += self.surprise(feature, table)
        return scores

    def surprise(self, feature: Feature, table: pl.DataFrame) -> Floats:
        """Return a feature's part of each flow's anomaly score.

        A number counts by how far it lies above its range, and a category by its rarity. A missing value
        counts for nothing, and so does a low one, since too few flows or bytes is no attack.
        """
        if feature.values and feature.name in self.shares:
            shares = np.array([self.shares[feature.name].get(value, 0) for value in feature.values] + [1])
            rarity = np.maximum(-np.log10(shares + 1 / self.rows) - 1, 0).astype(np.float32)
            return np.asarray(rarity.take(value_codes(feature, table[feature.column])))
        if feature.name in self.ranges and feature.name not in _NO_EVIDENCE:
            usual, values = self.ranges[feature.name], numbers_in(table[feature.column])
            median, high = np.log1p(np.maximum([usual.median, usual.high], 0)).tolist()
            above = values > max(usual.high, 0)
            # Working out every row is quicker than picking out those that are above.
            part = np.log1p(np.fmax(values, 0))
            part -= high
            part *= above
            part /= high - median + _LEAST_SPREAD
            return np.square(part, out=part)
        return np.zeros(table.height, np.float32)

    def drifts(self, features: Sequence[Feature], sample: pl.DataFrame) -> dict[str, float]:
        """Return each feature's largest change in the share of flows below a percentile or with a value."""
        drifts = {}
        for feature, values in _present(features, sample):
            if usual := self.ranges.get(feature.name):
                now = _shares_below(values.to_numpy(), [usual.low, usual.median, usual.high])
                drifts[feature.name] = float(np.abs(np.subtract(now, usual.shares)).max())
            elif before := self.shares.get(feature.name):
                shares = _shares_of(values)
                drifts[feature.name] = max(abs(shares.get(v, 0) - share) for v, share in before.items())
        return drifts


def values_of(feature: Feature, table: pl.DataFrame) -> pl.Series:
    """Return a feature's values as people know them, such as a service by its name and not its port."""
    if feature.is_number:
        return as_floats(table[feature.column])
    if not feature.values:
        return table[feature.column].cast(pl.String)
    return pl.Series([*feature.values, None]).gather(
        value_codes(feature, table[feature.column]).astype(np.intp)
    )


def _present(features: Sequence[Feature], sample: pl.DataFrame) -> list[tuple[Feature, pl.Series]]:
    columns = [(f, values_of(f, sample).drop_nulls()) for f in features if f.column in sample.columns]
    return [(feature, values) for feature, values in columns if len(values)]


def _shares_below(numbers: Floats, edges: Sequence[float]) -> list[float]:
    return [float((numbers <= edge).mean()) for edge in edges]


def _shares_of(values: pl.Series) -> dict[str, float]:
    counted = values.rename("value").value_counts(normalize=True, name="share")
    return dict(counted.sort("share", "value", descending=True).iter_rows())

"""Takes a bounded random sample of rows as they are read."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from fedids.detection.model.sampling import detached

# This share of the sample is set aside for the labels in equal parts, so that a rare one is not lost.
_SET_ASIDE = 0.1


class RowSample:
    """Keeps at most `most` rows in their order, or all rows if that is None. Batching does not change which.

    A sample for training favours rare labels. A test set passes `plain`, which leaves them as rare as they
    are.
    """

    def __init__(self, most: int | None, seed: Sequence[int], *, plain: bool = False) -> None:
        self._most, self._plain, self._random = most, plain, np.random.default_rng(seed)
        self._tables: list[pl.DataFrame] = []
        self._held = 0

    def add(self, table: pl.DataFrame) -> None:
        if self._most:
            table = detached(table).with_columns(lot=self._random.random(table.height))
        self._tables.append(table)
        self._held += table.height
        if self._most and self._held > 1.5 * self._most:
            self._thin(self._most)

    @property
    def table(self) -> pl.DataFrame:
        if not self._most:
            return pl.concat(self._tables, how="diagonal_relaxed")
        self._thin(self._most)
        return self._tables[0].drop("lot")

    def _thin(self, most: int) -> None:
        table, lot, label = pl.concat(self._tables, how="diagonal_relaxed"), pl.col("lot"), pl.col("label")
        part = 0 if self._plain else _SET_ASIDE * most // max(1, table["label"].drop_nulls().n_unique())
        first = label.is_not_null() & (lot.rank("ordinal").over(label) <= part)
        table = detached(table.filter((lot - first).rank("ordinal") <= most))
        self._tables, self._held = [table], table.height

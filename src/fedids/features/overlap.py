"""Refuses a test set that has the same rows as the training data."""

import zlib
from collections.abc import Iterable
from functools import reduce
from operator import xor

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows import Flows

# Public sets repeat some rows between their parts, and a few rows may be alike by chance.
_SAME_SHARE = 0.99
_ENOUGH_ROWS = 50


class TrainingRows:
    """Remembers rows by content, so that it also recognises a copy, a compressed or shuffled file, or part of
    a folder.
    """

    def __init__(self) -> None:
        self._rows: dict[str, pl.Series] = {}

    def add(self, training: Flows) -> None:
        self._rows.setdefault(training.source, pl.Series(dtype=pl.UInt64)).append(_hashes(training.table))

    def check_held_out(self, test: Flows) -> None:
        rows = _hashes(test.table)
        for source, trained in self._rows.items():
            if rows.sort().equals(trained.sort()) or _lie_in(rows, trained) or _lie_in(trained, rows):
                raise FedidsError(
                    f"{test.source} is no test set: it has the same rows as the training data {source}. "
                    "Give --test other data, or leave it out to hold back some training data."
                )


def _lie_in(rows: pl.Series, others: pl.Series) -> bool:
    distinct = rows.unique()
    return len(distinct) >= _ENOUGH_ROWS and distinct.is_in(others.implode()).sum() >= _SAME_SHARE * len(
        distinct
    )


def _hashes(table: pl.DataFrame) -> pl.Series:
    """Return a hash of each row.

    Empty cells add nothing, since one format's rows have the others' columns empty.
    """
    cells: Iterable[pl.Expr] = (
        pl.when(pl.col(name).is_not_null()).then(pl.col(name).hash(zlib.crc32(name.encode()))).otherwise(0)
        for name in table.columns
        if name not in ("row", "label")
    )
    return table.select(reduce(xor, cells)).to_series()

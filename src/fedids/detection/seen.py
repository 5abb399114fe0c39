"""Which rows of a log an earlier run has read."""

import time
import zlib
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection.store import Store
from fedids.flows import RECORD

_ROWS_A_MARK = 1024


@dataclass
class Chain:
    """A running checksum of one log's rows. `log` is the first row's."""

    log: int = 0
    total: int = 0
    rows: int = 0


class Seen:
    """Skips the rows of a log that an earlier run has read, whatever the file is called by now.

    A mark is the running checksum at every 1,024th row and at the last one read. A log that grew is known up
    to its last mark, and another log that merely begins alike only as far as it is alike.
    """

    def __init__(self, store: Store, chain: Chain | None = None) -> None:
        self._store = store
        self.chain = chain or Chain()
        self.skipped = 0
        self._known = np.empty(0, np.int64)
        self._unsaved: list[int] = []
        self._end = self.chain.total
        self._held: list[pl.DataFrame] = []

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def fresh(self, table: pl.DataFrame, *, more: bool) -> pl.DataFrame:
        """The unread rows. While `more` is to come, those after the last mark wait for the next one."""
        chain = self.chain
        if table.height:
            totals = np.cumsum(_checksums(table)) + np.int64(chain.total)
            if chain.rows == 0:
                chain.log = int(totals[0])
                self._known = np.array(
                    self._store.run("SELECT mark FROM marks WHERE log = ?", chain.log)
                ).ravel()
            known = np.flatnonzero(np.isin(totals, self._known))
            self._unsaved += totals[(-chain.rows - 1) % _ROWS_A_MARK :: _ROWS_A_MARK].tolist()
            chain.total, chain.rows = int(totals[-1]), chain.rows + table.height
            if len(known):
                self.skipped += sum(map(len, self._held)) + int(known[-1]) + 1
                self._held, table = [], table[int(known[-1]) + 1 :]
        tables = [*self._held, table]
        if more and len(self._known) and sum(map(len, tables)) < _ROWS_A_MARK:
            self._held = tables
            return table.clear()
        self._held, self._known = [], np.empty(0, np.int64)
        return pl.concat(tables, how="diagonal_relaxed")

    def save(self) -> None:
        """Mark what `fresh` has given out, in the transaction that records its incidents."""
        if self.holding or self._end == self.chain.total:
            return
        log = self.chain.log
        self._store.run("DELETE FROM marks WHERE log = ? AND mark = ? AND is_end", log, self._end)
        for mark in self._unsaved:
            self._store.run("REPLACE INTO marks VALUES (?, ?, ?, 0)", log, mark, time.time())
        self._store.run("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, 1)", log, self.chain.total, time.time())
        self._unsaved, self._end = [], self.chain.total


def _checksums(table: pl.DataFrame) -> NDArray[np.int64]:
    """One for each row. Polars' own hash may change with its version, and marks outlive upgrades."""
    names = [
        name for name in table.columns if name in RECORD or ("start" not in table.columns and "." in name)
    ]
    sums = np.zeros(table.height, np.uint64)
    for column in table.select(sorted(names)):
        if column.dtype == pl.String:
            texts = column.drop_nulls().unique()
            codes = [zlib.crc32(text.encode()) for text in texts.to_list()]
            column = column.replace_strict(texts, codes, default=None, return_dtype=pl.Float64)
        sums += column.to_physical().cast(pl.Float64).fill_null(-1).to_numpy().view(np.uint64)
        sums ^= sums >> 32
        sums *= np.uint64(0x9E3779B97F4A7C15)
    return sums.view(np.int64)

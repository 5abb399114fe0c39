"""Which rows an earlier run has read."""

import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection.ingest.memo import Memo
from fedids.detection.store import Store
from fedids.flows import RECORD, Flows, Tally
from fedids.flows.format import ICMP

_ROWS_A_MARK = 1024
# Each table of a batch, and the key of its checksum in a saved position.
_TABLES = {"table": "chain", "names": "names", "ongoing": "ongoing"}


class Seen:
    """Skips the rows of a log that were read before, whatever the file is called by now.

    A mark is the running checksum at every 1,024th row and at the last one read. A log that grew is known up
    to its last mark, and another log that merely begins alike only as far as it is alike.
    """

    def __init__(self, store: Store, checksums: Mapping[str, Any] | None = None) -> None:
        self._tables = {
            name: _SeenRows(store, _Checksum(**(checksums or {}).get(key, {})), salt)
            for salt, (name, key) in enumerate(_TABLES.items())
        }
        self._last: Flows | None = None

    @property
    def holding(self) -> bool:
        return any(rows.held for rows in self._tables.values())

    @property
    def checksums(self) -> dict[str, Any]:
        return {key: vars(self._tables[name].checksum) for name, key in _TABLES.items()}

    def fresh(self, flows: Flows, *, more: bool) -> Flows:
        """The unread rows. While `more` is to come, those after the last mark wait for the next one."""
        self._last = flows
        table, names, ongoing = (
            rows.fresh(getattr(flows, name), more) for name, rows in self._tables.items()
        )
        return replace(flows, table=table, names=names, ongoing=ongoing)

    def release(self) -> list[Flows]:
        """The rows that wait, now that no more are to come."""
        if not (self.holding and (last := self._last)):
            return []
        nothing = Flows(last.table.clear(), last.format, last.source, Tally(), edition=last.edition)
        return [self.fresh(nothing, more=False)]

    def save(self) -> None:
        """Mark what `fresh` has given out, in the transaction that records its incidents."""
        for rows in self._tables.values():
            rows.save()


def file_was_read(store: Store, version: int) -> bool:
    return bool(_marks(store, version))


def mark_file_read(store: Store, version: int) -> None:
    store.run("REPLACE INTO marks VALUES (?, 0, ?, 0)", version, time.time())


@dataclass
class _Checksum:
    """Of one log's rows so far. `log` is the first row's. It is of `whole` rows, or of their identity."""

    log: int = 0
    total: int = 0
    rows: int = 0
    whole: bool = True


class _SeenRows:
    def __init__(self, store: Store, checksum: _Checksum, salt: int) -> None:
        self._store, self.checksum, self._salt = store, checksum, salt
        self._known = _marks(store, checksum.log) if checksum.rows else []
        self._unsaved: list[int] = []
        self._end = checksum.total
        self.held: list[pl.DataFrame] = []

    def fresh(self, table: pl.DataFrame, more: bool) -> pl.DataFrame:
        checksum = self.checksum
        if table.height:
            if checksum.rows == 0:
                self._begin(table.head(1))
            totals = np.cumsum(self._checksums(table, checksum.rows)) + np.int64(checksum.total)
            known = np.flatnonzero(np.isin(totals, self._known))
            self._unsaved += totals[(-checksum.rows - 1) % _ROWS_A_MARK :: _ROWS_A_MARK].tolist()
            checksum.total, checksum.rows = int(totals[-1]), checksum.rows + table.height
            if len(known):
                self.held, table = [], table[int(known[-1]) + 1 :]
        tables = [*self.held, table]
        if more and self._known and sum(map(len, tables)) < _ROWS_A_MARK:
            self.held = tables
            return table.clear()
        self.held, self._known = [], []
        return pl.concat(tables, how="diagonal_relaxed")

    def save(self) -> None:
        log, total = self.checksum.log, self.checksum.total
        if self.held or self._end == total:
            return
        self._store.run("DELETE FROM marks WHERE log = ? AND mark = ? AND is_end", log, self._end)
        for mark in self._unsaved:
            self._store.run("REPLACE INTO marks VALUES (?, ?, ?, 0)", log, mark, time.time())
        self._store.run("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, 1)", log, total, time.time())
        self._unsaved, self._end = [], total

    def _begin(self, first: pl.DataFrame) -> None:
        """Whole rows serve where they lack an identity, and for the marks in a state of format version 1."""
        has_identity = all(first.get_column(name, default=[None])[0] for name in ("start", "src_ip"))
        for whole in (True, False) if has_identity else (True,):
            self.checksum.whole = whole
            self.checksum.log = int(self._checksums(first, 0)[0])
            if known := _marks(self._store, self.checksum.log):
                self._known = known
                break

    def _checksums(self, table: pl.DataFrame, rows_before: int) -> NDArray[np.int64]:
        """One for each row. Polars' own hash may change with its version, and marks outlive upgrades."""
        timeless = "start" not in table.columns
        names = sorted(name for name in table.columns if name in RECORD or (timeless and "." in name))
        sums = np.full(table.height, self._salt, np.uint64)
        for column in table.select(names) if self.checksum.whole else _identities(table, rows_before):
            if column.dtype == pl.String:
                values = _text_checksums()(column)[0]
            else:
                values = column.to_physical().cast(pl.Float64).fill_null(-1).to_numpy().view(np.uint64)
            sums += values
            sums ^= sums >> 32
            sums *= np.uint64(0x9E3779B97F4A7C15)
        return sums.view(np.int64)


@cache
def _text_checksums() -> Memo:
    def work_out(texts: pl.Series) -> pl.DataFrame:
        codes = [-1 if text is None else zlib.crc32(text.encode()) for text in texts.to_list()]
        return pl.DataFrame(np.array(codes, np.float64).view(np.uint64))

    return Memo(work_out, 1)


def _identities(table: pl.DataFrame, rows_before: int) -> pl.DataFrame:
    """What stays the same when a record is read again with the rest of its last field, or with its reply.

    A reply can swap the two ends and move the start. Logs with flow ids have no separate replies. In others
    only the first row's start counts, to tell one log from the next.
    """
    if "uid" in table.columns or not {"src_port", "dst_port", "dst_ip", "protocol"} <= set(table.columns):
        return table.select(
            pl.selectors.by_name("start", "src_ip", "src_port", "dst_ip", "dst_port", require_all=False)
        )
    ports = pl.when(~pl.col("protocol").is_in(ICMP)).then(pl.col("src_port", "dst_port"))
    return table.select(
        start=pl.when(pl.int_range(pl.len()) + rows_before == 0).then("start"),
        low_ip=pl.min_horizontal("src_ip", "dst_ip"),
        high_ip=pl.max_horizontal("src_ip", "dst_ip"),
        low_port=pl.min_horizontal(ports),
        high_port=pl.max_horizontal(ports),
    )


def _marks(store: Store, log: int) -> list[int]:
    """Asking renews them, so a log that stays in its folder is not forgotten and read anew."""
    marks = store.run("SELECT mark, saved FROM marks WHERE log = ?", log)
    if any(time.time() - saved > 7 * 86_400 for _, saved in marks):
        store.run("UPDATE marks SET saved = ? WHERE log = ?", time.time(), log)
    return [mark for mark, _ in marks]

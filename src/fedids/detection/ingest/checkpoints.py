"""Skipping the rows that an earlier run has read.

A *checkpoint* is the running checksum of a log's rows, at every 1,024th row and at the last one read. They
are stored in the table `marks`.
"""

import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.arrays import GOLDEN
from fedids.core.compiled import compiled
from fedids.detection.ingest.old_pairing import OldPairing
from fedids.detection.limits import DAY
from fedids.detection.store.database import Store
from fedids.flows import RECORD, Flows
from fedids.flows.format import ICMP, is_joined
from fedids.flows.record import NO_FLOWS

_ROWS_PER_CHECKPOINT = 1024
_FIRST_CONNECTIONS_RECORDS = 100
# Each kind of row has its own running checksum. This gives its key in a saved position, and its columns if
# they are not a flow's.
_CHECKSUMS = {
    **dict.fromkeys(("chain", "names", "ongoing"), ()),
    "further names": ("start", "src_ip", "client_port", "dst_ip", "dst_port", "kind", "quic"),
    "actions": ("start", "src_ip", "src_port", "dst_ip", "server", "user", "status"),
    "records": ("start", "src_ip", "src_port", "dst_ip", "dst_port"),
}
# Stored checkpoints of names cover only these rows, so the other rows have a running checksum of their own.
_IS_LOOKUP_OR_SERVER_NAME = (pl.col("kind") == "dns") | (
    (pl.col("kind") == "tls") & pl.col("name").is_not_null() & pl.col("quic").is_null()
)
_NO_TOTALS: NDArray[np.int64] = np.empty(0, np.int64)
_CRC_OF_BYTE = np.array([zlib.crc32(bytes([code]), 0xFFFFFFFF) ^ 0xFFFFFFFF for code in range(256)], np.int64)


@dataclass(frozen=True)
class _Advance:
    """One table of a log was read from the checkpoint `begin`, past `checkpoints`, to `end`."""

    log: int
    begin: int
    checkpoints: tuple[int, ...]
    end: int


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of some rows that were given out. They stay the same however far the log is read on."""

    store: Store
    advances: tuple[_Advance, ...]
    save_waiting: Callable[[], None] | None = None
    """A function that stores those of the rows that wait to be joined into connections."""

    def save(self) -> None:
        """Store these in the transaction that stores the rows' results, after the log's
        earlier checkpoints.
        """
        run, now = self.store.run, time.time()
        for one in self.advances:
            run("DELETE FROM marks WHERE log = ? AND mark = ? AND is_end", one.log, one.begin)
            checkpoints = json.dumps(one.checkpoints)
            run("REPLACE INTO marks SELECT ?, value, ?, 0 FROM json_each(?)", one.log, now, checkpoints)
            run("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, 1)", one.log, one.end, now)
        if self.save_waiting:
            self.save_waiting()


@dataclass
class _LogCheckpoints:
    checkpoints: list[int] = field(default_factory=list)
    readers: int = 0


RunCheckpoints = dict[int, _LogCheckpoints]
"""The checkpoints that one run has made, by log. The run may meet a copy of a log before they are stored."""


class RepeatFilter:
    """Skips the rows of a log that were read before, whatever the file is called by now.

    A log that has grown is known up to its last checkpoint. Another log that merely begins alike is known
    only as far as it is alike.
    """

    def __init__(
        self, store: Store, checksums: Mapping[str, Any] | None = None, run: RunCheckpoints | None = None
    ) -> None:
        self._store = store
        self._tables = {
            key: _TableFilter(store, _Checksum(**(checksums or {}).get(key, {})), salt, run, columns)
            for salt, (key, columns) in enumerate(_CHECKSUMS.items())
        }
        self._old = _OldCheckpoints(store)
        self._last: Flows | None = None

    @property
    def holding(self) -> bool:
        return self._old.holding or any(rows.held for rows in self._tables.values())

    @property
    def checksums(self) -> dict[str, Any]:
        return {key: vars(rows.checksum) for key, rows in self._tables.items()}

    def fresh(self, flows: Flows, *, more: bool) -> Flows:
        """Return the unread rows.

        While `more` is to come, rows after the last known checkpoint are held back.
        """
        self._last = flows.emptied()
        names, further = _divided(flows.names)
        joined = is_joined(flows.table.columns)
        table, records = (NO_FLOWS, self._old.fresh(flows.table, more)) if joined else (flows.table, NO_FLOWS)
        tables = table, names, flows.ongoing, further, flows.actions, records
        table, names, ongoing, further, actions, records = (
            rows.fresh(own, more) for rows, own in zip(self._tables.values(), tables, strict=True)
        )
        if further.height:
            names = (
                pl.concat([names, further]).sort("start", maintain_order=True) if names.height else further
            )
        return replace(
            flows, table=records if joined else table, names=names, ongoing=ongoing, actions=actions
        )

    def release(self) -> list[Flows]:
        """Return the rows that were held back, now that no more are to come."""
        return [self.fresh(self._last, more=False)] if self.holding and self._last else []

    def take_checkpoints(self) -> Checkpoints:
        """Return the checkpoints of what `fresh` has given out since the last call."""
        return Checkpoints(
            self._store, tuple(filter(None, (rows.advance() for rows in self._tables.values())))
        )


def _divided(names: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split names into the rows of the running checksum "names", and those of "further names"."""
    if names.is_empty():
        return names, names
    return names.filter(_IS_LOOKUP_OR_SERVER_NAME), names.filter(~_IS_LOOKUP_OR_SERVER_NAME)


def file_was_read(store: Store, version: int) -> bool:
    return bool(_stored_checkpoints(store, version))


def mark_file_read(store: Store, version: int) -> None:
    store.run("REPLACE INTO marks VALUES (?, 0, ?, 0)", version, time.time())


@dataclass
class _Checksum:
    """The running checksum of one log's rows so far.

    `log` is the first row's checksum, by which the log is known. `whole` says whether whole rows are summed,
    or only the columns that identify them.
    """

    log: int = 0
    total: int = 0
    rows: int = 0
    whole: bool = True


class _TableFilter:
    """Does the work of `RepeatFilter` for one kind of row."""

    def __init__(
        self, store: Store, checksum: _Checksum, salt: int, run: RunCheckpoints | None, columns: Sequence[str]
    ) -> None:
        self._columns = columns
        self._store, self.checksum, self._salt, self._run = store, checksum, salt, run
        self._known = _stored_checkpoints(store, checksum.log) if checksum.rows else []
        self._of_run = _LogCheckpoints()
        self._unsaved: list[int] = []
        self._end = checksum.total
        self.held: list[pl.DataFrame] = []
        self._held_totals = _NO_TOTALS

    def fresh(self, table: pl.DataFrame, more: bool) -> pl.DataFrame:
        checksum = self.checksum
        if table.height and checksum.rows == 0:
            self._begin(table.head(1))
        known = self._known + self._of_run.checkpoints if self._of_run.readers > 1 else self._known
        totals = _NO_TOTALS
        if table.height:
            totals = np.cumsum(self._checksums(table, checksum.rows)) + np.int64(checksum.total)
            self._unsaved += totals[
                (-checksum.rows - 1) % _ROWS_PER_CHECKPOINT :: _ROWS_PER_CHECKPOINT
            ].tolist()
            checksum.total, checksum.rows = int(totals[-1]), checksum.rows + table.height
        if self.held:
            table = pl.concat([*self.held, table], how="diagonal_relaxed")
            totals = np.concatenate([self._held_totals, totals])
        if known and len(found := np.flatnonzero(np.isin(totals, known))):
            table, totals = table[int(found[-1]) + 1 :], totals[found[-1] + 1 :]
        if more and known and table.height < _ROWS_PER_CHECKPOINT:
            self.held, self._held_totals = [table], totals
            return table.clear()
        self.held, self._known = [], []
        return table

    def knows(self, first: pl.DataFrame) -> bool:
        """Tell whether there are checkpoints of a log that begins with this row."""
        self._begin(first)
        return bool(self._known)

    def advance(self) -> _Advance | None:
        total = self.checksum.total
        if self.held or self._end == total:
            return None
        advance = _Advance(self.checksum.log, self._end, tuple(self._unsaved), total)
        self._of_run.checkpoints += [*self._unsaved, total]
        self._unsaved, self._end = [], total
        return advance

    def _begin(self, first: pl.DataFrame) -> None:
        """Identify the log by its first row, and load its checkpoints.

        Whole rows are summed if they have no identifying columns, or if a state of format version 1 did so.
        """
        has_identity = all(first.get_column(name, default=[None])[0] for name in ("start", "src_ip"))
        for whole in (True, False) if has_identity else (True,):
            self.checksum.whole = whole
            self.checksum.log = int(self._checksums(first, 0)[0])
            if known := _stored_checkpoints(self._store, self.checksum.log):
                self._known = known
                break
        if self._run is not None:
            self._of_run = self._run.setdefault(self.checksum.log, self._of_run)
            self._of_run.readers += 1

    def _checksums(self, table: pl.DataFrame, rows_before: int) -> NDArray[np.int64]:
        """Return a checksum for each row. Polars' own hash may change with its version, so it is not used."""
        timeless = "start" not in table.columns
        names = sorted(name for name in table.columns if name in RECORD or (timeless and "." in name))
        if self._columns or self.checksum.whole:
            cells = table.lazy().select(pl.selectors.by_name(self._columns or names, require_all=False))
        else:
            cells = _identities(table, rows_before)
        is_text = [dtype == pl.String for dtype in cells.collect_schema().dtypes()]
        columns = [
            pl.nth(n).str.len_bytes() if text else pl.nth(n).to_physical() for n, text in enumerate(is_text)
        ]
        numbers, texts = (
            cells.select(chosen).collect(engine="in-memory")
            for chosen in (
                [column.cast(pl.Float64).fill_null(-1) for column in columns],
                pl.col(pl.String).str.join().cast(pl.Binary),
            )
        )
        sums = np.full(table.height, self._salt, np.uint64)
        for column in numbers:
            values = column.to_numpy(writable=True)
            if column.name in texts:
                _replace_by_crc(values, np.frombuffer(texts[column.name].item(), np.uint8))
            _mix(sums, values.view(np.uint64))
        return sums.view(np.int64)


class _OldCheckpoints:
    """Skips the records of the connections that an earlier release has read. See `OldPairing`."""

    def __init__(self, store: Store) -> None:
        self._rows = _TableFilter(store, _Checksum(), 0, None, ())
        self._pairing: OldPairing | None = None
        self._is_past = False
        self._held = pl.DataFrame()

    @property
    def holding(self) -> bool:
        return self._held.height > 0

    def fresh(self, records: pl.DataFrame, more: bool) -> pl.DataFrame:
        if self._is_past or not (self._pairing or self._begin(records)):
            return records
        assert self._pairing
        connections, owners = self._pairing.add(records, more)
        held = pl.concat([self._held, records.with_columns(owner=owners)], how="diagonal")
        unread = self._rows.fresh(connections, more) if connections.height or not more else connections
        firsts = [table["row"][0] for table in (unread, *self._rows.held) if table.height]
        first = firsts[0] if firsts else self._pairing.first_waiting
        held = held.clear() if first is None else held.filter(pl.col("owner") >= first)
        self._is_past = unread.height > 0 or not more
        self._held = held.clear() if self._is_past else held
        return held.drop("owner") if self._is_past else records.clear()

    def _begin(self, records: pl.DataFrame) -> bool:
        """Tell whether an earlier release has read this log, by pairing only its first connection."""
        first = OldPairing(records).add(records.head(_FIRST_CONNECTIONS_RECORDS), more=False)[0].head(1)
        if first.is_empty():
            return False
        if {"src_ip", "dst_ip"} <= set(records.columns) and "totals" not in records:
            hosts = pl.col("src_ip", "dst_ip").is_in(list(first["src_ip", "dst_ip"].row(0)), nulls_equal=True)
            own = records.filter(pl.all_horizontal(hosts)).head(_ROWS_PER_CHECKPOINT)
            first = OldPairing(records).add(own, more=False)[0].head(1)
        self._is_past = not self._rows.knows(first)
        self._pairing = OldPairing(records)
        return not self._is_past


@compiled
def _mix(sums: NDArray[np.uint64], values: NDArray[np.uint64]) -> None:
    for row in range(len(sums)):
        total = sums[row] + values[row]
        sums[row] = (total ^ (total >> np.uint64(32))) * GOLDEN


@compiled
def _replace_by_crc(lengths: NDArray[np.float64], text: NDArray[np.uint8]) -> None:
    """Replace the lengths of texts that lie end to end by their CRC-32. A null's length of -1 stays."""
    at = np.uint64(0)
    for row in range(len(lengths)):
        if lengths[row] >= 0:
            crc, end = 0xFFFFFFFF, at + np.uint64(lengths[row])
            for position in range(at, end):
                crc = _CRC_OF_BYTE[np.uint8(crc) ^ text[position]] ^ (crc >> 8)
            lengths[row], at = crc ^ 0xFFFFFFFF, end


def _identities(table: pl.DataFrame, rows_before: int) -> pl.LazyFrame:
    """Select what stays the same when a record is read again with the rest of its last field or its reply.

    A reply can swap the two ends and move the start. Logs with flow ids have no separate replies. In others
    only the first row's start counts, to tell one log from the next.
    """
    if "uid" in table.columns or not {"src_port", "dst_port", "dst_ip", "protocol"} <= set(table.columns):
        return table.lazy().select(
            pl.selectors.by_name("start", "src_ip", "src_port", "dst_ip", "dst_port", require_all=False)
        )
    ports = pl.when(~pl.col("protocol").is_in(ICMP)).then(pl.col("src_port", "dst_port"))
    return table.lazy().select(
        start=pl.when(pl.int_range(pl.len()) + rows_before == 0).then("start"),
        low_ip=pl.min_horizontal("src_ip", "dst_ip"),
        high_ip=pl.max_horizontal("src_ip", "dst_ip"),
        low_port=pl.min_horizontal(ports),
        high_port=pl.max_horizontal(ports),
    )


def _stored_checkpoints(store: Store, log: int) -> list[int]:
    """Return a log's checkpoints, and renew them, so that a log that stays in its folder is not read anew."""
    checkpoints = store.run("SELECT mark, saved FROM marks WHERE log = ?", log)
    if any(time.time() - saved > 7 * DAY for _, saved in checkpoints):
        store.run("UPDATE marks SET saved = ? WHERE log = ?", time.time(), log)
    return [checkpoint for checkpoint, _ in checkpoints]

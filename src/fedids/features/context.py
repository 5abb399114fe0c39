"""Host context: what a flow's two ends have been doing lately, which one flow cannot show.

A flow's values depend only on the flows that arrived before it, so any batching gives the same values.
There is no shared clock for a late row or an absurd timestamp to upset: each flow counts in the minute
(or hour) of its own start, and "a minute" means the busier of that minute so far and the one before it.

Counters live in tables of a fixed size. A key that lands on another's slot evicts it, so memory is constant
however many hosts appear, and overload makes counts too low, never too high.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

DESCRIPTIONS = {
    "host.src_flows": "flows a minute from the source",
    "host.src_hosts": "hosts a minute that the source contacted",
    "host.src_ports": "ports a minute that the source contacted",
    "host.src_failed": "share of the source's recent flows that were unanswered or rejected",
    "host.src_new": "services an hour that the source had not contacted in the hour before",
    "host.port_flows": "flows a minute from the source to this port, on any host",
    "host.pair_flows": "flows a minute from the source to this destination",
    "host.pair_gap": "seconds since the source last contacted this service",
    "host.pair_regularity": "evenness of the last three gaps between contacts with this service, 0 to 1",
    "host.dst_flows": "flows a minute to the destination",
    "host.dst_sources": "sources a minute that contacted the destination",
    "host.dst_failed": "share of the destination's recent flows that were unanswered or rejected",
}

_MINUTE, _HOUR, _DAY = 60_000_000, 3_600_000_000, 86_400_000_000
_FAILED_STATES = ["unanswered", "rejected"]

# A slot and a row's place in its chunk fit one 32-bit word, which NumPy sorts fastest.
_SLOT_BITS, _ROW_BITS = 18, 14
_SLOTS, _CHUNK = 1 << _SLOT_BITS, 1 << _ROW_BITS

Array = NDArray[Any]


class _Runs:
    """A chunk's rows sorted by slot and then arrival. A run is a stretch with one key and no eviction."""

    def __init__(self, keys: Array, stored_keys: Array) -> None:
        self.words = keys.astype(np.uint32) << _ROW_BITS
        self.words |= np.arange(len(keys), dtype=np.uint32)
        self.words.sort()
        self.order = (self.words & (_CHUNK - 1)).astype(np.intp)
        self.keys = keys.take(self.order)
        edges = np.flatnonzero(np.concatenate(([True], self.keys[1:] != self.keys[:-1], [True])))
        self.first, self.last, self.length = edges[:-1], edges[1:] - 1, np.diff(edges)
        self.run_keys = self.keys.take(self.first)
        self.slots = (self.run_keys & (_SLOTS - 1)).astype(np.intp)
        changes = self.slots[1:] != self.slots[:-1]
        self.resumes = np.concatenate(([True], changes)) & (stored_keys.take(self.slots) == self.run_keys)
        self.survivors = np.flatnonzero(np.concatenate((changes, [True])))

    def unsorted(self, values: Array) -> Array:
        """Back in arrival order, along the last axis."""
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return values.take(places, axis=-1)


class _Table:
    def __init__(self, width: int, dtype: type) -> None:
        self.keys = np.zeros(_SLOTS, np.uint64)
        self.values: Array = np.zeros((width, _SLOTS), dtype)

    def count(self, keys: Array, *flags: Array) -> tuple[Array, Array]:
        """For each row, the rows and flags so far under its key, and under the key before it.

        A key is a hash plus a window's number, so the key before is the same subject's previous window.
        """
        runs = _Runs(keys, self.keys)
        now = np.ones((1 + len(flags), len(keys)), np.int32)
        for counter, flag in zip(now[1:], flags, strict=True):
            counter[:] = flag.take(runs.order)
        own = now.take(runs.first, axis=1)
        np.cumsum(now, axis=1, out=now)
        stored = self.values.take(runs.slots, axis=1) * runs.resumes
        now += np.repeat(stored + own - now.take(runs.first, axis=1), runs.length, axis=1)

        # The previous window's slot holds what its latest earlier row left, or else what the table has.
        slots = (runs.slots - 1) & (_SLOTS - 1)
        stored = self.values.take(slots, axis=1) * (self.keys.take(slots) == runs.run_keys - 1)
        before = np.repeat(stored, runs.length, axis=1)
        wanted = runs.words - np.uint32(_CHUNK)
        latest = np.searchsorted(runs.words, wanted) - 1
        found = runs.words.take(latest)
        touched = np.flatnonzero(((found ^ wanted) < _CHUNK) & (found < wanted))
        latest = latest.take(touched)
        before[:, touched] = now.take(latest, axis=1) * (
            runs.keys.take(latest) == runs.keys.take(touched) - 1
        )

        self._keep(runs, now)
        both = runs.unsorted(np.concatenate((now, before)))
        return both[: len(now)], both[len(now) :]

    def earlier(self, keys: Array, times: Array) -> Array:
        """For each row, the times of the last few rows with its key, latest first, or NaN."""
        runs = _Runs(keys, self.keys)
        recent = np.empty((len(self.values) + 1, len(keys)))
        recent[0] = times.take(runs.order)
        for age, stored in enumerate(self.values):
            recent[age + 1, 1:] = recent[age, :-1]
            recent[age + 1, runs.first] = np.where(runs.resumes, stored.take(runs.slots), np.nan)
        self._keep(runs, recent[:-1])
        return runs.unsorted(recent[1:])

    def _keep(self, runs: _Runs, values: Array) -> None:
        slots, rows = runs.slots.take(runs.survivors), runs.last.take(runs.survivors)
        self.keys[slots] = runs.keys.take(rows)
        for stored, new in zip(self.values, values, strict=True):
            stored[slots] = new.take(rows)


def _mix(first: Array, second: Array) -> Array:
    mixed = (first * np.uint64(0xD6E8FEB86659FD93) + second) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(mixed ^ (mixed >> 32))


def _failed(table: pl.DataFrame) -> pl.Expr | None:
    if "state" in table.columns:
        return pl.col("state").is_in(_FAILED_STATES).fill_null(False)
    if "dst_packets" in table.columns:
        return (pl.col("dst_packets") == 0).fill_null(False)
    return None


def context_inputs(table: pl.DataFrame) -> pl.DataFrame:
    """Only the columns that the context reads. Extending these alone leaves the context in the same state."""
    wanted = ("start", "src_ip", "dst_ip", "dst_port", "state" if "state" in table.columns else "dst_packets")
    return table.select(name for name in wanted if name in table.columns)


class HostContext:
    """The memory of recent flows. One instance follows one stream of flows."""

    def __init__(self) -> None:
        widths = {"source": 4, "destination": 3, "pair": 1, "port": 1, "novelty": 2}
        self._tables = {name: _Table(width, np.int32) for name, width in widths.items()}
        self._tables["service"] = _Table(3, np.float64)

    def extend(self, table: pl.DataFrame) -> pl.DataFrame:
        """The table with its `host.*` columns, which are null for a flow without a time or an address."""
        if not {"start", "src_ip", "dst_ip"} <= set(table.columns):
            return table
        failed = _failed(table)
        port = pl.col("dst_port") if "dst_port" in table.columns else pl.lit(0)
        known = pl.all_horizontal(pl.col("start", "src_ip", "dst_ip").is_not_null())
        inputs = table.select(
            pl.col("start").dt.epoch("us").fill_null(0),
            pl.col("src_ip", "dst_ip").hash(),
            port.fill_null(0).cast(pl.UInt64).alias("port"),
            (pl.lit(False) if failed is None else failed).alias("failed"),
            known.alias("known"),
        )
        *columns, usable = (column.to_numpy() for column in inputs.head(table.height))
        rows = np.flatnonzero(usable)
        values = np.full((len(DESCRIPTIONS), table.height), np.nan, np.float32)
        for at in range(0, len(rows), _CHUNK):
            chunk = slice(at, at + _CHUNK) if len(rows) == table.height else rows[at : at + _CHUNK]
            features = self._step(*(column[chunk] for column in columns))
            for column, name in zip(values, DESCRIPTIONS, strict=True):
                column[chunk] = features[name]
        return table.with_columns(
            pl.Series(name, column, nan_to_null=True)
            for name, column in zip(DESCRIPTIONS, values, strict=True)
            if failed is not None or not name.endswith("_failed")
        )

    def _step(
        self, start: Array, source: Array, destination: Array, port: Array, failed: Array
    ) -> dict[str, Array]:
        tables = self._tables
        minute, hour = (start // _MINUTE).view(np.uint64), (start // _HOUR).view(np.uint64)
        pair = _mix(source, destination)

        times = start.astype(np.float64)
        earlier = tables["service"].earlier(_mix(pair, port), times)
        gaps = np.abs(np.diff(earlier, axis=0, prepend=times[np.newaxis]))
        gaps[gaps > _DAY] = np.nan
        novelty = tables["novelty"].count(source + hour, ~(gaps[0] <= _HOUR))

        pairs = tables["pair"].count(pair + minute)
        ports = tables["port"].count(_mix(source, port) + minute)
        new_pair, new_port = pairs[0][0] == 1, ports[0][0] == 1
        sent = tables["source"].count(source + minute, failed, new_pair, new_port)
        received = tables["destination"].count(destination + minute, failed, new_pair)
        most_sent, most_received = np.maximum(*sent), np.maximum(*received)
        all_sent, all_received = np.add(*sent), np.add(*received)
        return {
            "host.src_flows": most_sent[0],
            "host.src_hosts": most_sent[2],
            "host.src_ports": most_sent[3],
            "host.src_failed": all_sent[1] / all_sent[0],
            "host.src_new": np.maximum(*novelty)[1],
            "host.port_flows": np.maximum(*ports)[0],
            "host.pair_flows": np.maximum(*pairs)[0],
            "host.pair_gap": gaps[0] / 1e6,
            "host.pair_regularity": gaps.min(axis=0) / np.maximum(gaps.max(axis=0), 1),
            "host.dst_flows": most_received[0],
            "host.dst_sources": most_received[2],
            "host.dst_failed": all_received[1] / all_received[0],
        }

    def snapshot(self) -> dict[str, Array]:
        """The occupied slots, as arrays that `restore` takes."""
        arrays = {}
        for name, table in self._tables.items():
            slots = np.flatnonzero(table.keys)
            arrays[f"{name}.keys"] = table.keys.take(slots)
            arrays[f"{name}.values"] = table.values.take(slots, axis=1)
        return arrays

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, table in self._tables.items():
            keys = arrays[f"{name}.keys"]
            slots = (keys & (_SLOTS - 1)).astype(np.intp)
            table.keys[:] = 0
            table.keys[slots] = keys
            table.values[:, slots] = arrays[f"{name}.values"]

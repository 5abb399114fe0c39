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

from fedids.core.bounds import BOUNDS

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
_MOST_SLOT_BITS, _CHUNK = 18, 1 << 14
_PLACES = np.arange(_CHUNK, dtype=np.uint32)

Array = NDArray[Any]


class _Runs:
    """A chunk's rows sorted by slot and then arrival. A run is a stretch with one key and no eviction."""

    def __init__(self, keys: Array, stored_keys: Array) -> None:
        self._step = (1 << 32) // len(stored_keys)  # from a word to that of the next slot
        self.words = keys.astype(np.uint32) * np.uint32(self._step)
        self.words |= _PLACES[: len(keys)]
        self.words.sort()
        self.order = (self.words & (_CHUNK - 1)).astype(np.intp)
        self.keys = keys.take(self.order)
        edges = np.flatnonzero(np.concatenate(([True], self.keys[1:] != self.keys[:-1], [True])))
        self.first, self.last, self.length = edges[:-1], edges[1:] - 1, edges[1:] - edges[:-1]
        self.run_keys = self.keys.take(self.first)
        self.slots = (self.run_keys & (len(stored_keys) - 1)).view(np.int64)
        changes = self.slots[1:] != self.slots[:-1]
        self.resumes = np.concatenate(([True], changes)) & (stored_keys.take(self.slots) == self.run_keys)
        survivors = np.flatnonzero(np.concatenate((changes, [True])))
        self.kept_slots, self.kept_rows = self.slots.take(survivors), self.last.take(survivors)

    def unsorted(self, values: Array) -> Array:
        arrived = np.empty_like(values)
        arrived[self.order] = values
        return arrived

    def latest_in_slot_before(self) -> tuple[Array, Array]:
        """The rows that arrived after a row of the slot before theirs, and for each the latest such row."""
        wanted = self.words - np.uint32(self._step)
        # Nearly always that is the row just ahead of the run. Only late rows and evictions need a search.
        latest = np.repeat(self.first - 1, self.length)
        found = self.words.take(latest)
        unsure = np.flatnonzero((found > wanted) | (wanted > self.words))
        latest[unsure] = np.searchsorted(self.words, wanted.take(unsure)) - 1
        found[unsure] = self.words.take(latest.take(unsure))
        rows = np.flatnonzero(((found ^ wanted) < self._step) & (found < wanted))
        return rows, latest.take(rows)


class _Table:
    def __init__(self, lanes: int, dtype: type) -> None:
        slots = 1 << min(max(BOUNDS.context_slots.bit_length() - 1, 1), _MOST_SLOT_BITS)
        self.keys = np.zeros(slots, np.uint64)
        self.values: Array = np.zeros((lanes, slots), dtype)

    def count(self, keys: Array, *flags: Array) -> list[tuple[Array, Array]]:
        """For the rows and then each flag: the count so far under a row's key, and under the key before it.

        A key is a hash plus a window's number, so the key before is the same subject's previous window.
        """
        runs = _Runs(keys, self.keys)
        # The previous window's slot holds what its latest earlier row left, or else what the table has.
        slots_before = (runs.slots - 1) & (len(self.keys) - 1)
        stored_before = self.keys.take(slots_before) == runs.run_keys - 1
        touched, latest = runs.latest_in_slot_before()
        still_there = runs.keys.take(latest) == runs.keys.take(touched) - 1

        # Two 32-bit counters share each 64-bit lane, which halves the work.
        added = np.zeros((len(self.values), len(keys), 2), np.uint32)
        for number, flag in enumerate((np.ones(1, bool), *flags)):
            added[number // 2, :, number % 2] = flag
        counts = []
        for stored, lane in zip(self.values, added.view(np.uint64)[..., 0], strict=True):
            own = lane.take(runs.order)
            now = own.cumsum()
            carried = stored.take(runs.slots) * runs.resumes + own.take(runs.first) - now.take(runs.first)
            now += np.repeat(carried, runs.length)
            before = np.repeat(stored.take(slots_before) * stored_before, runs.length)
            before[touched] = now.take(latest) * still_there
            stored[runs.kept_slots] = now.take(runs.kept_rows)
            now, before = runs.unsorted(now).view(np.uint32), runs.unsorted(before).view(np.uint32)
            counts += [(now[0::2], before[0::2]), (now[1::2], before[1::2])]
        self.keys[runs.kept_slots] = runs.keys.take(runs.kept_rows)
        return counts[: 1 + len(flags)]

    def earlier(self, keys: Array, times: Array) -> list[Array]:
        """For each row, the times of the last few rows with its key, latest first, or NaN."""
        runs = _Runs(keys, self.keys)
        newer, found = times.take(runs.order), []
        for stored in self.values:
            older = np.roll(newer, 1)
            older[runs.first] = np.where(runs.resumes, stored.take(runs.slots), np.nan)
            stored[runs.kept_slots] = newer.take(runs.kept_rows)
            found.append(runs.unsorted(older))
            newer = older
        self.keys[runs.kept_slots] = runs.keys.take(runs.kept_rows)
        return found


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
        lanes = {"source": 2, "destination": 2, "pair": 1, "port": 1, "novelty": 1}
        self._tables = {name: _Table(count, np.uint64) for name, count in lanes.items()}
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
        gaps = np.abs(np.diff([times, *earlier], axis=0))
        gaps[gaps > _DAY] = np.nan
        _, new_services = tables["novelty"].count(source + hour, ~(gaps[0] <= _HOUR))

        (to_host,) = tables["pair"].count(pair + minute)
        (to_port,) = tables["port"].count(_mix(source, port) + minute)
        new_pair, new_port = to_host[0] == 1, to_port[0] == 1
        sent, sent_failed, hosts, ports = tables["source"].count(source + minute, failed, new_pair, new_port)
        received, received_failed, sources = tables["destination"].count(
            destination + minute, failed, new_pair
        )
        return {
            "host.src_flows": np.maximum(*sent),
            "host.src_hosts": np.maximum(*hosts),
            "host.src_ports": np.maximum(*ports),
            "host.src_failed": np.add(*sent_failed) / np.add(*sent),
            "host.src_new": np.maximum(*new_services),
            "host.port_flows": np.maximum(*to_port),
            "host.pair_flows": np.maximum(*to_host),
            "host.pair_gap": gaps[0] / 1e6,
            "host.pair_regularity": gaps.min(axis=0) / np.maximum(gaps.max(axis=0), 1),
            "host.dst_flows": np.maximum(*received),
            "host.dst_sources": np.maximum(*sources),
            "host.dst_failed": np.add(*received_failed) / np.add(*received),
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
            slots = (keys & (len(table.keys) - 1)).astype(np.intp)
            table.keys[:] = 0
            table.keys[slots] = keys
            table.values[:, slots] = arrays[f"{name}.values"]

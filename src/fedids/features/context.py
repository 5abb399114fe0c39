"""Host context: what a flow's two ends have been doing lately, which one flow cannot show.

A flow's values depend only on the flows that arrived before it, so any batching gives the same values.
There is no shared clock for a late row or an absurd timestamp to upset: each flow counts in the minute
(or hour) of its own start, and "a minute" means the busier of that minute so far and the one before it.

Counters live in tables of a fixed size. A new key evicts the oldest of the few in its bucket, so memory is
constant however many hosts appear, and overload makes counts of flows too low, never too high.

The compiled loops are imported where they are first needed, because Numba would slow every command's start.
"""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.bounds import BOUNDS
from fedids.features.context_tables import SUCCEEDED, UNPLACED, WAYS, Table
from fedids.flows.record import FAILED_STATES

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
DOUBTFUL_PEER = "host.doubtful_peer"
"""This column is 1 where names cast doubt on a flow's peer. Only the detector can work that out."""

_BUCKETS_A_PART = 1 << 15

_PLACING = ("start", "src_ip", "dst_ip")
# Each table has this many entries for each of `BOUNDS.context_slots`, and this many 64-bit words an entry.
_TABLES = {
    "source": (1, 3),
    "destination": (1, 3),
    "pair": (2, 2),
    "port": (1, 2),
    "novelty": (1, 2),
    "service": (4, 4),
}
# A batch of this many flows touches most pages of the tables anyway, and large pages are quicker to reach.
_LARGE_BATCH = 20_000

Values = NDArray[np.float32]
EndKeys = tuple[NDArray[np.uint64], NDArray[np.uint64]]
"""These are the `address_keys` of a table's sources and of its destinations."""


def is_placed(table: pl.DataFrame) -> bool:
    """Return whether the table has the times and addresses that a host context needs."""
    return set(_PLACING) <= set(table.columns)


def context_inputs(table: pl.DataFrame, keys: EndKeys | None = None) -> pl.DataFrame:
    """Return all that the context reads of a placed table, as the numbers that `HostContext.count` takes."""
    if keys is None:
        from fedids.features.keys import address_keys

        keys = address_keys(table["src_ip"])[0], address_keys(table["dst_ip"])[0]
    outcomes = np.full(table.height, SUCCEEDED, np.int8)
    if "state" in table:
        for state in FAILED_STATES:
            outcomes += table["state"].eq_missing(state).to_numpy()
    elif "dst_packets" in table:
        outcomes += table["dst_packets"].eq_missing(0).to_numpy()
    for name in _PLACING:
        if table[name].has_nulls():
            outcomes[table[name].is_null().to_numpy()] = UNPLACED
    ports = (
        _filled(table["dst_port"].cast(pl.Int32)) if "dst_port" in table else np.zeros(table.height, np.int32)
    )
    starts = _filled(table["start"].dt.epoch("us"))
    return pl.DataFrame(
        {"start": starts, "source": keys[0], "destination": keys[1], "port": ports, "outcome": outcomes}
    )


def with_context_columns(table: pl.DataFrame, values: Values) -> pl.DataFrame:
    """Return the table with its `host.*` columns. For `table[rows]`, pass `values[:, rows]`."""
    if not is_placed(table):
        return table
    shows_failures = "state" in table or "dst_packets" in table
    return table.with_columns(
        pl.Series(name, column, nan_to_null=True)
        for name, column in zip(DESCRIPTIONS, values, strict=True)
        if shows_failures or not name.endswith("_failed")
    )


class HostContext:
    """Counts the recent flows of each host. One instance follows one stream of flows."""

    def __init__(self) -> None:
        self._slots = max(1 << (BOUNDS.context_slots.bit_length() - 1), 2 * WAYS)
        self.clear()

    def clear(self) -> None:
        # NumPy's own arrays would have large pages from the start, so a few flows would allocate them all.
        sizes = [8 * self._slots * share * words for share, words in _TABLES.values()]
        self._memory = mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE)
        parts = np.split(np.frombuffer(self._memory, np.uint8), np.cumsum(sizes[:-1]))
        self._tables = {
            name: part.view(np.int64).reshape(-1, WAYS, words)
            for part, (name, (_, words)) in zip(parts, _TABLES.items(), strict=True)
        }

    def _expect(self, flows: int) -> None:
        if flows >= _LARGE_BATCH and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    def extend(self, table: pl.DataFrame) -> pl.DataFrame:
        """Count the flows, and return the table with its `host.*` columns."""
        return with_context_columns(table, self.values(table))

    def values(self, table: pl.DataFrame, keys: EndKeys | None = None) -> Values:
        """Count the flows, and return their context as [DESCRIPTIONS, flows].

        NaN stands for null, which is every value of a flow without a time or an address.
        """
        if not is_placed(table):
            return np.full((len(DESCRIPTIONS), table.height), np.nan, np.float32)
        return self.count(context_inputs(table, keys))

    def count(self, inputs: pl.DataFrame) -> Values:
        """Do what `values` does, for flows given as their `context_inputs`."""
        from fedids.features.context_loop import count_flows
        from fedids.features.keys import read_only

        columns: list[Any] = [read_only(column) for column in inputs]
        self._expect(inputs.height)
        values = np.empty((len(DESCRIPTIONS), inputs.height), np.float32)
        count_flows(tuple(self._tables.values()), *columns, values)  # type: ignore[call-arg]
        return values

    def snapshot(self) -> Iterator[tuple[str, Table]]:
        """Yield the entries that are in use, in small parts that `restore` takes."""
        from fedids.features.context_loop import copy_entries

        for name, table in self._tables.items():
            for at in range(0, len(table), _BUCKETS_A_PART):
                part = table[at : at + _BUCKETS_A_PART]
                entries = np.empty((len(part) * WAYS, table.shape[2]), np.int64)
                if count := copy_entries(part, entries):
                    yield f"{name}.entries", entries[:count]

    def restore(self, parts: Iterable[tuple[str, NDArray[Any]]]) -> None:
        """Add parts of a snapshot.

        Those of version 0.2 or earlier are left out: their keys cannot be made again.
        """
        from fedids.features.context_loop import insert_entries

        for name, entries in parts:
            if name.endswith(".entries"):
                table = self._tables[name.removesuffix(".entries")]
                self._expect(len(entries))
                shaped = entries.reshape(-1, table.shape[2])  # The loop checks no index.
                insert_entries(table, np.require(shaped, np.int64, ["C", "W", "A"]))


def _filled(column: pl.Series) -> pl.Series:
    return column.fill_null(0) if column.has_nulls() else column

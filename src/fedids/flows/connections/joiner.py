"""Joins the records of one log into connections."""

import logging
import time
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedids.core.arrays import gather, lazy_zeros
from fedids.core.bounds import BOUNDS
from fedids.flows.connections import entries, rates, table
from fedids.flows.connections.columns import as_records, from_entries, periods_of, with_states
from fedids.flows.format import COUNTS, JOINING_COLUMNS
from fedids.flows.record import ACTIVITY_COLUMNS, COMMON, NO_FLOWS, RECORD, Flows, ReadCounts

_OF_RECORDS = (*RECORD, "src_flags", "sampling_rate", "sensor", "fragment", "lacks_acks")
_COUNTED_IN_ENTRIES = ("row", "start", "duration", *COUNTS, "src_flags", "dst_flags")
# A live log's records are assumed to be out of order by at most this many seconds.
_LIVE_LATENESS = 30.0
_FEW_RECORDS = 10_000

_log = logging.getLogger("fedids")


@dataclass(frozen=True)
class Snapshot:
    """The connections that a joiner held at one time.

    Few snapshots are ever stored, so taking one is cheap and the work is left to `as_table`.
    """

    entries: np.ndarray
    kept: pl.DataFrame
    columns: tuple[str, ...]
    longest: float
    interval: float
    endpoints: np.ndarray

    def as_table(self) -> pl.DataFrame:
        """Return one row for each connection, in the form that `Joiner.restore` takes."""
        found = gather(self.entries, table.still_matter(self.entries, self.interval))
        table.decide_clients(found, self.endpoints)
        is_second, rows = found["client"] == 1, np.arange(len(found))
        given = {
            f"given_{end}_{unit}": found[f"given_{unit}"][rows, side.astype(int)]
            for unit in ("packets", "bytes")
            for end, side in (("src", is_second), ("dst", ~is_second))
        }
        return (
            from_entries(found, self.kept)
            .select(
                pl.selectors.by_name(*dict.fromkeys((*self.columns, "duration", "asks")), require_all=False)
            )
            .with_columns(
                **{name: pl.Series(values) for name, values in given.items()},
                given=pl.Series(found["traits"] & entries.EMITTED > 0),
                longest=self.longest,
            )
            .sort("row")
        )


def logged_columns(saved: pl.DataFrame) -> pl.DataFrame:
    """Return the table of a `Snapshot` without the columns that the snapshot added."""
    return saved.drop("asks", "longest", pl.selectors.starts_with("given"))


class Joiner:
    """Joins the records of one log. `like` is any batch of that log, and provides its name and columns."""

    def __init__(self, like: Flows, activity: bool) -> None:
        self._activity, self._born, self._warned = activity, time.monotonic(), False
        self._table = table.new_table(BOUNDS.waiting_connections, activity)
        self._exporters = lazy_zeros(rates.EXPORTERS, rates.EXPORTER)
        self._state = self._table.state[0]
        self.like = Flows(like.table.clear(), like.format, like.source, ReadCounts(), variant=like.variant)
        # This table keeps the parts of records that entries cannot hold, such as the addresses as text.
        self._kept = like.table.clear().drop(_COUNTED_IN_ENTRIES, strict=False)
        self._compacted = 0

    @property
    def held(self) -> int:
        return self._table.held

    @property
    def size(self) -> int:
        """How many connections are remembered, whether or not they have been emitted."""
        return int(self._state["used"])

    @property
    def first_row(self) -> int | None:
        """The lowest `row` of a connection that may get further records."""
        used = self._used
        return int(used["row"][used["queue"] > 0].min()) if self.size else None

    def add(self, flows: Flows, share: float = 1.0) -> Flows:
        """Add records, and return the connections that are finished.

        The joiner may use this `share` of the limit on waiting connections.
        """
        rows = flows.table
        self._state["limit"] = max(1, int(share * (len(self._table.entries) - table.FIRST_ENTRY)))
        records = as_records(rows)
        if "scaled" in rows:
            rates.infer_rates(self._exporters, records)
            sampled = records["traits"] & entries.SAMPLED > 0
            rows = rows.with_columns(sampling_rate=pl.Series(records["rate"]), sampled=pl.Series(sampled))
        self._add(replace(flows, table=rows), records, are_restored=False)
        given = self._emitted(
            replace(flows, counts=replace(flows.counts, rows=flows.counts.rows - rows.height))
        )
        joined = pl.DataFrame({"row": pl.Series(records["row"], dtype=pl.UInt64), "reply": rows["row"]})
        given = replace(given, replies=joined.filter(pl.col("row") != pl.col("reply")))
        if not self._activity:
            return given
        if "totals" in rows or "duration" not in rows or rows["duration"].has_nulls():
            rows = rows.with_columns(periods_of(records))
        own = rows.select(name for name in _OF_RECORDS if name in rows)
        return replace(given, records=own.filter(~records["is_copy"]) if records["is_copy"].any() else own)

    def overdue(self) -> Flows | None:
        """Return the connections of a live log that have waited long enough by the machine's clock."""
        self._state["now"] = time.monotonic() - self._born
        self._state["lateness"] = min(self._state["lateness"], _LIVE_LATENESS)
        self._table = self._table.with_room(self.held, 0)
        table.emit_overdue(self._table, False)
        return self._without_records() if self._state["finished"] else None

    def flush(self) -> Flows:
        """Return every waiting connection. Records that still come for one of them show only in `ongoing`."""
        self._table = self._table.with_room(self.held, 0)
        table.emit_overdue(self._table, True)
        flows = self._without_records()
        return replace(flows, table=flows.table.sort("row"))

    def snapshot(self) -> Snapshot:
        used = self._used
        columns, times = tuple(self.like.table.columns), (self._state["longest"], self._state["interval"])
        return Snapshot(gather(used, used["queue"] > 0), self._kept, columns, *times, self._table.endpoints)

    def restore(self, saved: pl.DataFrame) -> None:
        """Load the table of a `Snapshot`. Call this before adding any record."""
        saved = saved.tail(int(self._state["limit"]))
        records = as_records(saved)
        records["traits"] |= entries.EMITTED * saved["given"].to_numpy()
        self._add(replace(self.like, table=logged_columns(saved)), records, are_restored=True)
        restored, self._state["longest"] = self._used, saved["longest"].max()
        restored["sensor"][:, 1] = restored["observer"][:, 1] = entries.ANYBODY
        restored["asks"][:, 0] = saved["asks"]
        restored["shown"] = np.fmax(*restored["end"].T) - np.fmin(*restored["start"].T)
        for unit in ("packets", "bytes"):
            restored[f"given_{unit}"] = saved[f"given_src_{unit}", f"given_dst_{unit}"].to_numpy()

    @property
    def _used(self) -> np.ndarray:
        used: np.ndarray = self._table.entries[table.FIRST_ENTRY : self._state["top"]]
        return used

    def _add(self, flows: Flows, records: np.ndarray, *, are_restored: bool) -> None:
        rows = flows.table
        self._compact()
        columns = pl.concat([self.like.table, rows.clear()], how="diagonal")
        self.like = replace(self.like, table=columns, source=flows.source)
        if "interval" in rows and rows.height:
            self._state["interval"] = rows["interval"][0] or 0.0
        first_place = self._kept.height
        self._kept = pl.concat([self._kept, rows.drop(_COUNTED_IN_ENTRIES, strict=False)], how="diagonal")
        self._table = self._table.with_room(self.held + rows.height, rows.height)
        table.add(self._table, records, first_place, are_restored)
        if self._state["hurried"] and not self._warned:
            self._warned = True
            _log.warning(
                "%s: more than %s connections are open at once, so the oldest wait for no further records.",
                flows.source,
                f"{self._state['limit']:,}",
            )

    def _without_records(self) -> Flows:
        flows = self._emitted(self.like)
        no_records = flows.table.select(name for name in _OF_RECORDS if name in flows.table).clear()
        return replace(flows, records=no_records if self._activity else None)

    def _emitted(self, like: Flows) -> Flows:
        """Return `like` with the connections that the last call of a compiled loop emitted."""
        finished = self._connections(self._table.finished[: self._state["finished"]])
        flows = replace(like, table=finished, counts=like.counts + ReadCounts(finished.height))
        if not (self._activity and self._state["ongoing"]):
            return flows
        found = self._table.ongoing[: self._state["ongoing"]]
        # The packets and bytes that were emitted before must not be counted twice.
        found["packets"] -= np.fmin(found["given_packets"], found["packets"])
        found["bytes"] -= np.fmin(found["given_bytes"], found["bytes"])
        ongoing = self._connections(found).select(
            pl.selectors.by_name(*NO_FLOWS.columns, *ACTIVITY_COLUMNS, require_all=False)
        )
        return replace(flows, ongoing=pl.concat([NO_FLOWS, ongoing], how="diagonal"))

    def _connections(self, found: np.ndarray) -> pl.DataFrame:
        logged = self.like.table.columns
        made = ["state", "duration"] if "start" in logged else ["state"]
        left_out = (*JOINING_COLUMNS, *(() if self._activity else ACTIVITY_COLUMNS))
        names = [name for name in ("row", *COMMON) if name in (*logged, *made)]
        names += [name for name in logged if name not in (*names, *left_out)]
        return with_states(from_entries(found, self._kept)).select(names)

    def _compact(self) -> None:
        """Drop the kept records that no entry points to.

        This is done seldom, so it costs little for each record.
        """
        if self._kept.height > 1.5 * max(self._compacted, self.size) + _FEW_RECORDS:
            places = self._used["place"]
            named = (places >= 0) & (self._used["queue"] > 0)[:, None]
            self._kept = self._kept[places[named]]
            places[named], self._compacted = np.arange(self._kept.height), self._kept.height

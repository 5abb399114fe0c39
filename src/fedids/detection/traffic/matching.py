"""Matching a changed watchlist against the stored traffic, which finds connections from before the listing.

Each row counts its flows that have matched, live or afterwards, so that no flow is reported twice.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedids.core.arrays import gather, join
from fedids.detection.detector import Finding
from fedids.detection.incidents.families import LEAD
from fedids.detection.ingest import events
from fedids.detection.ingest.pieces import Piece, merged
from fedids.detection.ingest.tenants import Tenants
from fedids.detection.peers import signs
from fedids.detection.state import marks
from fedids.detection.traffic import rows as fields
from fedids.detection.traffic.buffering import TrafficBuffer
from fedids.detection.traffic.frames import addresses_of, texts_of, time_of

_COUNTS = ("sent", "received", "count", "answered", "failed", "listed", "leads")
_ENDS = {"host": fields.FROM_HOME, "peer": fields.TO_HOME}


@dataclass(frozen=True)
class PastEvents:
    """Stored rows as events.

    One event stands for all of a conversation's days, so that it gives one alert.
    """

    rows: np.ndarray
    events: np.ndarray
    """The place of each row's event in the `batch`."""
    texts: Mapping[int, str]
    pieces: list[Piece]
    batch: np.ndarray

    def counted(self, found: np.ndarray) -> np.ndarray:
        """Let each mark stand for its event's flows that have not matched before, if there are any."""
        for name, own in _by_counter(found):
            unmatched = np.bincount(self.events, self.rows["count"] - self.rows[name])
            found["flows"][own] = found["fresh"][own] = unmatched[found["event"][own]]
        found["traits"] |= marks.ONE_PEER
        return gather(found, found["flows"] > 0)

    def matched(self, found: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        """Return the rows to add to the store, so that it knows of these marks and their events' outcomes."""
        rows = join([self.rows])
        for name in _COUNTS:
            rows[name] = 0
        for name, own in _by_counter(found):
            rows[name] = (self.rows["count"] - self.rows[name]) * np.isin(self.events, found["event"][own])
        rows["finding"], rows["rule"] = outcomes["finding"][self.events], outcomes["rule"][self.events]
        return gather(rows, rows["listed"] + rows["leads"] > 0)


class Matcher:
    """Goes through the stored buckets whenever the watchlist has another `version`.

    `wanted` takes some addresses and names, and returns at least those of them that may match.
    """

    def __init__(
        self,
        buffer: TrafficBuffer,
        tenants: Tenants,
        wanted: Callable[[pl.Series], Collection[str]],
        version: str | None,
    ) -> None:
        self._buffer, self._tenants, self._wanted = buffer, tenants, wanted
        self._manifest, self._next, self._left = buffer.runs.manifest, 0, 0
        self._version = self._manifest.matched if self._manifest.runs else version
        self._note(version)

    def past_events(self, version: str | None, seconds: float) -> Iterator[PastEvents]:
        """Yield the rows that may match, for at most this many seconds. A `version` of None lists nothing."""
        self._note(version)
        deadline, runs = time.monotonic() + seconds, self._buffer.runs
        if self._left:
            self._buffer.flush()
            runs.divide_recent()
        while self._left and time.monotonic() < deadline:
            rows, texts = runs.read(self._next)
            if len(rows := self._unmatched(rows, texts)):
                yield self._as_events(rows, texts)
            self._next, self._left = (self._next + 1) % fields.BUCKETS, self._left - 1
        self._manifest.matched = None if self._left else version

    def _note(self, version: str | None) -> None:
        if version != self._version:
            self._version, self._left = version, fields.BUCKETS if version else 0
        self._manifest.matched = None if self._left else version

    def _unmatched(self, rows: np.ndarray, texts: Mapping[int, str]) -> np.ndarray:
        facts = rows["facts"].copy()
        addresses = {
            end: self._are_wanted(rows, end, facts & home == 0, texts) for end, home in _ENDS.items()
        }
        names = texts_of(keys := fields.distinct(rows["name"]), texts)
        listed = names.is_in(list(self._wanted(names.drop_nulls()))).fill_null(False).to_numpy()
        by_address = addresses["host"] | addresses["peer"]
        # The flows of a late name have a row under their address as well.
        is_late = facts & fields.LATE_NAME > 0
        wanted = np.where(is_late, ~by_address, True) & (by_address | np.isin(rows["name"], keys[listed]))
        rows = fields.merged(gather(rows, wanted & (rows["signs"] & signs.RELAYED == 0)), by_part=True)
        known = [number for number, name in enumerate(self._manifest.tenants) if name in self._tenants]
        return gather(rows, (rows["listed"] < rows["count"]) & np.isin(rows["tenant"], known))

    def _are_wanted(
        self, rows: np.ndarray, end: str, outside: np.ndarray, texts: Mapping[int, str]
    ) -> np.ndarray:
        tops, bottoms, wanted = rows[f"{end}_top"][outside], rows[end][outside], np.zeros(len(rows), bool)
        keys = fields.address_keys(tops, bottoms)
        order, starts = fields.grouped(keys)
        firsts = order[starts]
        addresses = addresses_of(tops[firsts], bottoms[firsts], texts)
        if listed := list(self._wanted(addresses.drop_nulls())):
            wanted[outside] = np.isin(keys, keys[firsts][addresses.is_in(listed).fill_null(False).to_numpy()])
        return wanted

    def _as_events(self, days: np.ndarray, texts: Mapping[int, str]) -> PastEvents:
        rows = join([days])
        rows["part"] &= fields.REFUSED
        rows = fields.merged(rows, by_part=True)
        rows = gather(rows, np.lexsort((rows["conversation"], rows["last"])))
        kinds = rows["tenant"].astype(np.int64) << 1 | (rows["facts"] & fields.LOOKUP > 0)
        groups = [gather(rows, kinds == kind) for kind in fields.distinct(kinds)]
        pieces = [self._piece_of(own, texts) for own in groups]
        batch, ordered = merged(pieces), np.zeros(len(rows), rows.dtype)
        for piece, own in zip(pieces, groups, strict=True):
            ordered[piece.rows], piece.flags = own, batch["flags"][piece.rows]
        batch["source"] = ordered["device"]
        for field in ("timeline", "owner", "name", "signs"):
            batch[field] = ordered[field]
        proxied = np.flatnonzero(ordered["signs"] & signs.PROXIED)
        batch["peer"][proxied] = batch["name"][proxied]
        batch["flags"][proxied] &= ~events.TO_HOME
        order = np.argsort(keys := _event_keys(ordered))
        return PastEvents(days, order[np.searchsorted(keys[order], _event_keys(days))], texts, pieces, batch)

    def _piece_of(self, rows: np.ndarray, texts: Mapping[int, str]) -> Piece:
        """Turn rows into a piece. They must be of one tenant, and either all lookups or none."""
        tenancy, facts = self._tenants[self._manifest.tenants[rows["tenant"][0]]], rows["facts"]
        is_lookup, sources = facts[0] & fields.LOOKUP, addresses_of(rows["host_top"], rows["host"], texts)
        numbers = {"start": "first", "dst_port": "port", "protocol": "protocol"}
        table = pl.DataFrame({column: rows[field].copy() for column, field in numbers.items()}).with_columns(
            time_of(pl.col("start")),
            *(pl.when(pl.col(name) >= 0).then(name).cast(pl.Int32) for name in ("dst_port", "protocol")),
            src_ip=sources,
            # A lookup's resolver is not remembered, and no finding on a lookup names it.
            dst_ip=sources if is_lookup else addresses_of(rows["peer_top"], rows["peer"], texts),
            name=texts_of(rows["name"], texts),
            sensor=texts_of(rows["sensor"], texts),
        )
        made = events.events_of(table, tenancy.home, "")
        made["kind"], made["end"] = events.LOOKUP if is_lookup else events.CONNECTION, rows["last"]
        made["sent"] = rows["sent"] / rows["count"]
        made["flags"] |= events.FAILED * (rows["failed"] == rows["count"])
        made["flags"] |= events.COMPLETED * (facts & fields.COMPLETED > 0) | events.REAL * (
            facts & fields.REAL > 0
        )
        return Piece(table, "", made, tenancy=tenancy)


def found_afterwards(findings: Sequence[Finding]) -> list[Finding]:
    return [
        replace(one, title=f"{one.title} (found afterwards)", numbers={"afterwards": 1}) for one in findings
    ]


def _by_counter(found: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Tell which of the marks count in each of a row's two counters of matches."""
    are_leads = found["family"] == marks.FAMILIES.index(LEAD)
    yield from (("leads", are_leads), ("listed", ~are_leads))


def _event_keys(rows: np.ndarray) -> np.ndarray:
    """Return each row's event by key. Refused inbound flows have their own, since they weigh nothing."""
    return np.asarray(rows["conversation"] ^ (rows["part"] & fields.REFUSED).astype(np.uint64))

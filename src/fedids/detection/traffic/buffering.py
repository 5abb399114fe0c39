"""The engine's side of the stored traffic: it counts events into rows, and passes those on to be written."""

import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from fedids.core.addresses import number_of
from fedids.core.bounds import BOUNDS
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.ingest import events
from fedids.detection.ingest.pieces import Piece
from fedids.detection.limits import DAY, REMEMBERED_DAYS
from fedids.detection.peers import signs
from fedids.detection.state import sensors
from fedids.detection.state.tables.memory import GrowingTable
from fedids.detection.store.database import Store
from fedids.detection.summaries import Summaries, run_loop
from fedids.detection.traffic import counting
from fedids.detection.traffic.pages import TimelineExtent
from fedids.detection.traffic.rows import FIELDS, distinct, finding_codes, is_pseudonym
from fedids.detection.traffic.runs import Runs


class TrafficBuffer:
    """Holds the latest events' rows, and passes them to `runs` before a commit or when they are many."""

    def __init__(self, store: Store, summaries: Summaries) -> None:
        self.runs, self._summaries = Runs(store), summaries
        self.runs.manifest.behaviours = {topic: (one.name, one.title) for topic, one in BEHAVIOURS.items()}
        self._table, self._texts = GrowingTable(counting.COUNTS), dict[int, str]()

    def add(self, pieces: Sequence[Piece], batch: np.ndarray, outcomes: np.ndarray) -> None:
        """Count a batch that the detectors have seen. `outcomes` come from `outcomes_of`."""
        tenants, keys = self.runs.manifest.tenants, np.empty((len(batch), 2), np.int64)
        has_pseudonyms = counting.find_keys(batch, keys)
        for piece in pieces:
            if piece.tenancy.name:
                if piece.tenancy.name not in tenants:
                    tenants.append(piece.tenancy.name)
                outcomes["tenant"][piece.rows] = tenants.index(piece.tenancy.name)
            if len(piece.rows) and piece.kind in (events.CONNECTION, events.LOOKUP, events.CLAIM):
                self._keep_texts(piece, batch, has_pseudonyms)
        run_loop(
            counting.observe, len(batch), [self._table], lambda: (self._table.table, batch, keys, outcomes)
        )
        if self._table.used >= BOUNDS.pending_conversations:
            self.flush()

    def flush(self) -> None:
        if not len(counts_rows := self._table.rows):
            return
        self._note_times(counts_rows)
        rows = counts_rows[list(FIELDS)]
        names = distinct(rows["name"])
        known = zip(names.tolist(), self._summaries.names_of(names), strict=True)
        texts = {key: name for key, name in known if name} | self._texts
        _reach_through_proxies(rows, texts)
        self.runs.add(rows, texts)
        self._table.clear()
        self._texts = {}

    def _keep_texts(self, piece: Piece, batch: np.ndarray, has_pseudonyms: bool) -> None:
        """Keep the texts that the engine itself does not: sensors, looked-up names, and pseudonyms."""

        def keep(texts: pl.Series, field: str) -> None:
            places = (texts.is_first_distinct() & texts.is_not_null()).arg_true()
            keys = batch[field][piece.rows[places.to_numpy()]].tolist()
            self._texts.update(zip(keys, texts.gather(places).to_list(), strict=True))

        table = piece.table
        if "sensor" in table and table["sensor"].count():
            keep(table["sensor"].cast(pl.String).fill_null(piece.sensor), "sensor")
        else:
            self._texts[int(batch["sensor"][piece.rows[0]])] = piece.sensor
        if piece.kind == events.LOOKUP:
            keep(table["name"], "name")
        if has_pseudonyms:
            for end, half in (("src_ip", "source_"), ("dst_ip", "")):
                wanted = is_pseudonym(batch[f"{half}top"][piece.rows].view(np.uint64))
                if end in table:
                    keep(table[end].cast(pl.String).scatter(np.flatnonzero(~wanted), None), f"{half}bottom")

    def _note_times(self, counts_rows: np.ndarray) -> None:
        """Advance the days that are kept, by each timeline's own clock.

        A timeline that gets no more events, as after a long pause of the logs, expires by this machine's
        clock.
        """
        manifest, now = self.runs.manifest, time.time()
        timelines, began, counts = (counts_rows[name].copy() for name in ("timeline", "began", "events"))
        for number in distinct(timelines).tolist():
            extent, own = manifest.timelines.setdefault(number, TimelineExtent(np.inf)), timelines == number
            extent.began, extent.written = min(extent.began, float(began[own].min())), now
            extent.events += int(counts[own].sum())
        for number, horizon in sensors.horizons(self._summaries.sensors.rows).items():
            if number in manifest.timelines:
                extent = manifest.timelines[number]
                extent.first_day = max(extent.first_day, int(horizon // DAY) - REMEMBERED_DAYS)
        manifest.forget(now - REMEMBERED_DAYS * DAY)


def outcomes_of(
    batch: np.ndarray, found: np.ndarray, folded: np.ndarray, suppressed_events: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Return each event's strongest finding, and the rule that suppressed it, if any.

    `found` are the batch's marks, and `folded` are their outcomes from `add_to_segments`.
    """
    outcomes = np.zeros(len(batch), counting.OUTCOME)
    if len(found):
        np.maximum.at(outcomes["finding"], found["event"], finding_codes(found, folded["segment"]))
        np.bitwise_or.at(outcomes["notes"], found["event"], found["context"]["notes"].astype(np.uint16))
    np.maximum.at(outcomes["rule"], suppressed_events[0], suppressed_events[1].astype(np.uint32))
    return outcomes


def _reach_through_proxies(rows: np.ndarray, texts: dict[int, str]) -> None:
    """Where a host has asked a proxy for an address, make that address the row's peer."""
    proxied = np.flatnonzero(rows["signs"] & signs.PROXIED)
    names = rows["name"][proxied]
    for key in distinct(names).tolist():
        with suppress(OSError, ValueError):
            top, bottom = divmod(number_of(texts.get(key, "")), 1 << 64)
            rows["peer_top"][proxied[names == key]], rows["peer"][proxied[names == key]] = top, bottom

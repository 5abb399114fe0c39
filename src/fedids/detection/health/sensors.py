"""Reporting by name the sensors that see one direction only, or have a wrong clock."""

import time
from collections.abc import Iterator

import numpy as np
import polars as pl

from fedids.detection.health.monitor import Health
from fedids.detection.ingest import events
from fedids.detection.ingest.pieces import Piece
from fedids.detection.limits import DAY
from fedids.detection.store.database import Store

_MOST_SENSORS, _SAMPLE = 200, 256
# This many rows from the future are a fault of the clock, and fewer a slip.
_FUTURE_ROWS = 5


class SensorHealth:
    def __init__(self, store: Store, health: Health) -> None:
        self._store, self._health = store, health
        saved = store.note("sensors") or {}
        self._one_way, self._wrong = set[str](saved.get("one_way", ())), set[str](saved.get("wrong", ()))
        # Each sensor's latest time, in the order in which they last had flows.
        self._clocks: dict[str, float] = dict(saved.get("clocks", ()))

    def observe(self, piece: Piece, batch: np.ndarray) -> None:
        future = time.time() + DAY
        for name, rows in _by_sensor(piece):
            if batch["flags"][rows[-1]] & events.ONE_WAY:
                self._one_way.add(name)
            else:
                self._one_way.discard(name)
            starts = batch["start"][rows[:: 1 + len(rows) // _SAMPLE]]
            if np.count_nonzero(starts > future) * len(rows) >= _FUTURE_ROWS * len(starts):
                self._wrong.add(name)
            else:
                self._compare(name, float(np.median(starts)), float(starts.max()))
        self._health.report_one_way(self._one_way)
        self._health.report_wrong_clocks(self._wrong)

    def _compare(self, name: str, clock: float, latest: float) -> None:
        """Compare a sensor's clock with the others'.

        A sensor is ahead if it had flows between two of another's batches, and at a much later time.
        """
        names = list(self._clocks)
        between = names[names.index(name) + 1 :] if name in self._clocks else []
        if all(clock <= self._clocks[other] + DAY for other in names if other != name):
            self._wrong.discard(name)
        self._wrong.update(other for other in between if self._clocks[other] > latest + DAY)
        self._clocks.pop(name, None)
        self._clocks[name] = clock
        if len(self._clocks) > _MOST_SENSORS:  # files of random names count as a sensor each
            del self._clocks[names[0]]
            self._one_way.discard(names[0])
            self._wrong.discard(names[0])

    def save(self) -> None:
        saved = {
            "one_way": sorted(self._one_way),
            "wrong": sorted(self._wrong),
            "clocks": [*self._clocks.items()],
        }
        self._store.set_note("sensors", saved)


def _by_sensor(piece: Piece) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each sensor's name, with the rows of the batch that it gave."""
    if "sensor" not in piece.table or not piece.table["sensor"].count():
        yield piece.sensor, piece.rows
        return
    rows = piece.table.select(pl.col("sensor").cast(pl.String).fill_null(piece.sensor), row=piece.rows)
    for (name,), own in rows.group_by("sensor", maintain_order=True):
        yield name, own["row"].to_numpy()

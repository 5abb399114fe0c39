"""The detector: batches of flows in, incidents and alerts in the store out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.detection.flagging import Calibration, flag
from fedids.detection.grouping import PERIODS_A_DAY
from fedids.detection.health import Health
from fedids.detection.memory import ContextJournal
from fedids.detection.normal import Normal
from fedids.detection.recording import Recorder
from fedids.detection.sampling import Sampler
from fedids.detection.store import Store
from fedids.detection.suppressions import suppress
from fedids.features.context import HostContext
from fedids.flows import Flows
from fedids.models.model import Model
from fedids.models.scoring import Scored, Scorer

_STAND_IN_ROWS = 4096


class Watchlist(Protocol):
    def lookup(self, addresses: pl.Series) -> Mapping[str, str]:
        """Of a batch's distinct addresses, those that are listed, each with a sentence that says why."""


class Detector:
    """`durable` keeps the host context in the store as well, for the next run."""

    def __init__(self, model: Model, store: Store, watchlist: Watchlist | None = None, durable: bool = True):
        self.status = store.status()
        self.health = Health(self.status)
        self._store, self._watchlist = store, watchlist
        self._journal = ContextJournal(store) if durable else None
        self._context = self._journal.context if self._journal else HostContext()
        self._recorder = Recorder(store)
        self._unflagged, self._unflagged_rows = Sampler(PERIODS_A_DAY), 0
        self._stand_in: Normal | None = None
        self._last: Flows | None = None
        self.use(model)

    def use(self, model: Model) -> None:
        """Score with this model from now on. The host context and open incidents carry over."""
        if self._last:
            Scorer(model).score(self._last)  # refuses a model that cannot score this input
        self.calibration = Calibration.of(model)
        self.status.drift, self.status.drifts = None, {}
        if model.hash != self.status.model:
            self.health.clear("drift")
        self._scorer = Scorer(model, self._context)
        self.status.model, self.status.calibrated = model.hash, self.calibration is not None

    def process(
        self,
        batches: Sequence[Flows],
        save_position: Callable[[], None] | None = None,
        *,
        in_context: bool = False,
    ) -> None:
        """Record the batches' incidents and the input's position in one transaction: both, or neither.

        `in_context` says that they have their host context already, so the detector keeps none of them.
        """
        found = [(flows.format, *self._judge(flows, in_context)) for flows in batches if flows.table.height]
        for flows in batches:
            self.status.rows_read += flows.table.height + flows.tally.rejected
            self.status.rows_rejected += flows.tally.rejected
            self.status.rows_scored += flows.table.height
        with self._store.transaction():
            for format, scored, flagged, listed in found:
                self._observe(scored)
                self._record(scored, flagged, format, listed)
            if self._journal:
                self._journal.add([scored.table for _, scored, _, _ in found])
            if save_position:
                save_position()
            self._save_status()

    def _judge(self, flows: Flows, in_context: bool) -> tuple[Scored, pl.DataFrame, Mapping[str, str]]:
        scored = self._scorer.score_in_context(flows) if in_context else self._scorer.score(flows)
        self._last = replace(flows, table=flows.table.head(1))
        listed, on_list = self._look_up(flows.table)
        return scored, flag(scored, self.calibration, on_list), listed

    def review(self) -> None:
        """Judge the recent traffic's health, and save the status and any health alert."""
        self.health.review(self.calibration.normal if self.calibration else None)
        with self._store.transaction():
            self._save_status()

    def _look_up(self, table: pl.DataFrame) -> tuple[Mapping[str, str], NDArray[np.bool_] | None]:
        ends = [name for name in ("src_ip", "dst_ip") if name in table.columns]
        if self._watchlist is None or not ends:
            return {}, None
        listed = self._watchlist.lookup(pl.concat([table[end] for end in ends]).drop_nulls().unique())
        if not listed:
            return {}, None
        on_list = pl.any_horizontal(pl.col(ends).is_in(list(listed))).fill_null(False)
        return listed, table.select(on_list).to_series().to_numpy()

    def _observe(self, scored: Scored) -> None:
        self.health.observe(scored)
        # Without a calibration, explanations compare with the first unflagged flows of this run.
        if self.calibration is None and self._unflagged_rows < _STAND_IN_ROWS:
            unflagged = scored.table.filter(~scored.attack)
            self._unflagged.add(unflagged.gather_every(1 + unflagged.height // (4 * _STAND_IN_ROWS)))
            self._unflagged_rows += unflagged.height
            self._stand_in = None

    def _record(self, scored: Scored, flagged: pl.DataFrame, format: str, listed: Mapping[str, str]) -> None:
        def normal() -> Normal:
            if self.calibration:
                return self.calibration.normal
            self._stand_in = self._stand_in or Normal.of(scored.view.features, self._unflagged.table)
            return self._stand_in

        flagged, taken = suppress(flagged, self._store.suppressions() if flagged.height else ())
        self._store.count_suppressed(taken)
        self.status.flows_suppressed += sum(taken.values())
        if flagged.height:
            self.status.incidents += self._recorder.record(
                scored, flagged, format=format, model=self.status.model, normal=normal, listed=listed
            )

    def _save_status(self) -> None:
        while self.health.alerts:
            self._store.post(self.health.alerts.pop(0))
        self.status.updated = datetime.now(UTC)
        self._store.set_note("status", self.status)

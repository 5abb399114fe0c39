"""A model at a site: its scores, its calibration, and the baseline that explains its findings."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Self

import polars as pl

from fedids.detection.detector import Batch
from fedids.detection.detectors.classifier import recognised
from fedids.detection.incidents.periods import PERIODS_A_DAY
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.sampling import Sampler
from fedids.detection.model.thresholds import Calibration
from fedids.flows import Flows
from fedids.models.model import Model
from fedids.models.scoring import Scorer

_STAND_IN_ROWS = 4096


class SiteScorer:
    def __init__(self, model: Model, before: Self | None = None) -> None:
        """Refuses a model that cannot score what the one `before` it was given."""
        self._last: Flows | None = before._last if before else None
        if self._last:
            Scorer(model).score_in_context(self._last)
        self.calibration = Calibration.of(model)
        self._scorer = Scorer(model)
        self._unflagged, self._unflagged_rows = Sampler(PERIODS_A_DAY), 0
        self._stand_in: Callable[[], Baseline] | None = None

    def score(self, batch: Batch, flows: Flows) -> Batch:
        """The batch, which was read as `flows`, with the model's scores."""
        scored = self._scorer.score_in_context(replace(flows, table=batch.table))
        self._last = replace(flows, table=batch.table.head(1))
        # Without a calibration, explanations compare with the first unflagged flows of this run.
        if self.calibration is None and self._unflagged_rows < _STAND_IN_ROWS:
            unflagged = scored.table.filter(~scored.attack)
            self._unflagged.add(unflagged.gather_every(1 + unflagged.height // (4 * _STAND_IN_ROWS)))
            self._unflagged_rows += unflagged.height
            self._stand_in = None

        # It is asked for later, when the sampler may have gone on.
        if self._stand_in is None:
            self._stand_in = cache(partial(Baseline.of, scored.view.features, self._unflagged.table))
        calibration = self.calibration
        baseline = (lambda: calibration.normal) if calibration else self._stand_in
        contacts = batch.contacts.with_columns(recognised=pl.Series(recognised(scored)) & ~pl.col("one_way"))
        return replace(
            batch, contacts=contacts, scored=scored, calibration=self.calibration, baseline=baseline
        )

"""Scoring a site's flows with a model, and keeping the baseline that explains its findings."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Self

from fedids.detection.incidents.periods import PERIODS_A_DAY
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.sampling import Sampler
from fedids.detection.model.thresholds import Calibration
from fedids.flows import Flows
from fedids.models.model import Model
from fedids.models.scoring import Scored, Scorer

_STAND_IN_ROWS = 4096


class SiteScorer:
    def __init__(self, model: Model, before: Self | None = None) -> None:
        """Load a model. Refuse it if it cannot score the last flow that the scorer `before` it was given."""
        self._last: Flows | None = before._last if before else None
        if self._last:
            Scorer(model).score_in_context(self._last)
        self.calibration = Calibration.of(model)
        self._scorer = Scorer(model)
        self._unflagged, self._unflagged_rows = Sampler(PERIODS_A_DAY), 0
        self._stand_in: Callable[[], Baseline] | None = None

    @property
    def baseline(self) -> Callable[[], Baseline] | None:
        """A function that returns the baseline for explanations, and works it out only if it is called."""
        calibration = self.calibration
        return (lambda: calibration.normal) if calibration else self._stand_in

    def score(self, flows: Flows) -> Scored:
        """Score flows that already have their host context."""
        scored = self._scorer.score_in_context(flows)
        self._last = replace(flows, table=flows.table.head(1))
        # Without a calibration, explanations compare with the first unflagged flows of this run.
        if self.calibration is None and self._unflagged_rows < _STAND_IN_ROWS:
            unflagged = scored.table.filter(~scored.attack)
            self._unflagged.add(unflagged.gather_every(1 + unflagged.height // (4 * _STAND_IN_ROWS)))
            self._unflagged_rows += unflagged.height
            self._stand_in = None

        # The baseline is computed later, so it is bound to the sample as that is now.
        if self._stand_in is None:
            self._stand_in = cache(partial(Baseline.of, scored.view.features, self._unflagged.table))
        return scored

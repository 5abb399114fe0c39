"""A model at a site: its scores, its calibration, and the baseline that explains its findings."""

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
        """Refuses a model that cannot score what the one `before` it was given."""
        self._last: Flows | None = before._last if before else None
        if self._last:
            Scorer(model).score_in_context(self._last)
        self.calibration = Calibration.of(model)
        self._scorer = Scorer(model)
        self._unflagged, self._unflagged_rows = Sampler(PERIODS_A_DAY), 0
        self._stand_in: Callable[[], Baseline] | None = None

    @property
    def baseline(self) -> Callable[[], Baseline] | None:
        """What explanations compare with. It is worked out only if one is asked for."""
        calibration = self.calibration
        return (lambda: calibration.normal) if calibration else self._stand_in

    def score(self, flows: Flows) -> Scored:
        """For flows with their host context."""
        scored = self._scorer.score_in_context(flows)
        self._last = replace(flows, table=flows.table.head(1))
        # Without a calibration, explanations compare with the first unflagged flows of this run.
        if self.calibration is None and self._unflagged_rows < _STAND_IN_ROWS:
            unflagged = scored.table.filter(~scored.attack)
            self._unflagged.add(unflagged.gather_every(1 + unflagged.height // (4 * _STAND_IN_ROWS)))
            self._unflagged_rows += unflagged.height
            self._stand_in = None

        # It is asked for later, when the sampler may have gone on.
        if self._stand_in is None:
            self._stand_in = cache(partial(Baseline.of, scored.view.features, self._unflagged.table))
        return scored

"""A site's record of its validation results, from which it votes to stop a training or to reject it.

The summed counts cannot be screened, so one site could make them say anything. That is why the sites must
agree as well.
"""

import math
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import Record
from fedids.learning.plan.planning import Plan
from fedids.ledger.contracts.judgements import CLEARLY
from fedids.ledger.entries import Head

_STEADY = 10
"""A site's loss may move by this many times the tolerance, since it moves more than the mean of all."""
# Where classes overlap, a site's accuracy moves by several points from round to round while the mean stays.
# One objection is enough to have a blind training investigated, so there the fall must be larger.
_CLEARLY_IF_BLIND = 0.1


class Validation(Record):
    training: int = 0
    loss: float | None = None
    accuracies: dict[int, float] = {}  # noqa: RUF012
    """This is the accuracy of the model that each round began with."""

    def after(self, head: Head, counts: NDArray[np.float64]) -> "Validation":
        rows, loss, correct = counts.tolist()
        earlier = self.accuracies if self.training == head.training else {}
        if not rows or not math.isfinite(loss + correct):
            return Validation(training=head.training, accuracies=earlier)
        return Validation(
            training=head.training, loss=loss / rows, accuracies={**earlier, head.round: correct / rows}
        )

    def is_steady(self, before: "Validation", head: Head) -> bool:
        if self.loss is None or before.loss is None or before.training != self.training:
            return False
        return abs(self.loss - before.loss) < _STEADY * (head.tolerance or 0)

    def best(self, head: Head) -> float:
        """Return the accuracy that the final model is compared with.

        It is the best of the rounds that the ledger names, or of the next ones that this site took part in.
        The site's own best round would be one that happened to favour its classes. But false counts can make
        the ledger name a poor round, so the site's median round is the least that it compares with.
        """
        seen = self.accuracies if self.training == head.training else {}
        rounds = (min((r for r in seen if r >= named), default=0) for named in head.compared_with)
        return max([median_low(seen.values() or [0.0]), *(seen.get(number, 0.0) for number in rounds)])

    def is_worse(self, head: Head, plan: Plan, counts: NDArray[np.float64]) -> bool:
        rows, _, correct = counts.tolist()
        best, now = self.best(head), correct / max(rows, 1)
        mean = (best + now) / 2
        # Without running totals the mean itself can fall, and then the best round should be offered.
        margin = _CLEARLY_IF_BLIND if plan.size_limit and plan.training.algorithm.running_totals else CLEARLY
        return bool(rows and best - now > max(margin, 2 * math.sqrt(2 * mean * (1 - mean) / rows)))

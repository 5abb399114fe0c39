"""What the site role needs from whatever holds a site's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.privacy.accounting import BudgetSpent as BudgetSpent
from fedids.learning.settings import Training
from fedids.learning.state import State


@dataclass(frozen=True)
class Update:
    """`vector` is the change of the weights, zero outside the site's shared blocks.

    `counts` is the rows, summed loss and correct answers of the round's starting model on the site's
    validation rows, and `quality` measures the trained model's accuracy there. Under differential privacy
    the counts are zero and the quality is 1.
    """

    vector: Floats
    counts: NDArray[np.float64]
    quality: Callable[[], float] = lambda: 1.0


@dataclass(frozen=True)
class Judgement:
    """`objection` is the site's reason to keep its last model, if it has one. It never leaves the site.

    The rest is as in the signed account.
    """

    objection: str = ""
    objected_to: tuple[int, ...] = ()
    refused: tuple[int, ...] | None = None


class Learner(Protocol):
    def offer(self, training: Training) -> Schema:
        """Begins a run. Under differential privacy this spends budget, so store a snapshot before sending."""

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        """`plan.statistics_size` integers of at most 40 bits, to be summed exactly for `plan.fitted`."""

    def train(self, plan: Plan, state: State) -> Update:
        """Raises `BudgetSpent` or `Diverged`. An earlier update that was never settled counts as refused."""

    def settle(self, credit: float, round_number: int) -> None:
        """The last update went into the state of `round_number`, at `credit` times the site's usual weight.

        A credit of zero means that it was not summed. Settling again changes nothing.
        """

    def spent(self) -> float | None:
        """Epsilon so far, or None without differential privacy."""

    def snapshot(self) -> bytes:
        """All that the learner remembers, apart from its rows."""

    def restore(self, snapshot: bytes) -> None: ...


@runtime_checkable
class Validating(Protocol):
    """A learner that is also this has a say in whether the final model is good enough to hand out."""

    def validation_counts(self, plan: Plan, state: State) -> NDArray[np.float64]:
        """As `Update.counts`."""


@runtime_checkable
class Judging(Protocol):
    """A learner that is also this compares the result of a blind training with the models that it has."""

    def judge(self, plan: Plan, state: State) -> Judgement: ...

"""The interface between the site role and whatever holds a site's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.settings import Training
from fedids.learning.state import State


@dataclass(frozen=True)
class Update:
    """A site's result for one round.

    `vector` is the change of the weights, and is zero outside the site's shared blocks.

    `counts` has the rows, summed loss and correct answers of the round's starting model on the site's
    validation rows. `quality` measures the trained model's accuracy on those rows. Under differential privacy
    the counts are zero and the quality is 1.
    """

    vector: Floats
    counts: NDArray[np.float64]
    quality: Callable[[], float] = lambda: 1.0


@dataclass(frozen=True)
class Judgement:
    """A site's judgement of a model, or of an investigation's candidates.

    `objection` is the site's reason to keep its last model, if it has one. That text never leaves the site.
    `objected_to` numbers the candidates that the site finds worse. `refused` numbers those that it does not
    admit, and is None if it cannot tell.
    """

    objection: str = ""
    objected_to: tuple[int, ...] = ()
    refused: tuple[int, ...] | None = None


class Learner(Protocol):
    def schema(self, training: Training) -> Schema:
        """Begin a training, and return the site's schema.

        Under differential privacy this spends budget, so store a snapshot before sending the schema.
        """

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        """Return `plan.statistics_size` integers of at most 40 bits, whose exact sum goes
        to `plan.fitted`.
        """

    def train(self, plan: Plan, state: State) -> Update:
        """Train for one round, or raise `BudgetSpent` or `Diverged`.

        An earlier update that was never settled counts as refused.
        """

    def settle(self, credit: float, round_number: int) -> None:
        """Note that the last update went into the state of `round_number`, at `credit` times the site's usual
        weight.

        A credit of zero means that it was not summed. Settling again changes nothing.
        """

    def spent(self) -> float | None:
        """Return the epsilon spent so far, or None without differential privacy."""

    def snapshot(self) -> bytes:
        """Return all that the learner remembers, apart from its rows."""

    def restore(self, snapshot: bytes) -> None: ...


@runtime_checkable
class Validating(Protocol):
    """A learner with this method has a say in whether the final model is good enough to hand out."""

    def validation_counts(self, plan: Plan, state: State) -> NDArray[np.float64]:
        """Return the counts that `Update` describes, for the state's model."""


@runtime_checkable
class Judging(Protocol):
    """A learner with this method compares the result of a blind training with the models that it has."""

    def judge(self, plan: Plan, state: State) -> Judgement: ...

"""The interface of a federated algorithm: the layout of its vector, a site's update, and the
server's step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from fedids.core.errors import FedidsError
from fedids.features.inputs import Floats
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.descent import GradientRule
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.secagg.layout import Layout


class Diverged(FedidsError):
    def __init__(self, where: str) -> None:
        super().__init__(f"training diverged {where}; lower learning_rate or server_rate and run again")


@dataclass(frozen=True)
class LocalRound:
    """One site's part of a round. `weights` are the state's weights, merged with those that stay at the site.

    `train(gradient_offset, rule)` takes the round's local steps from `weights`, and returns their change. The
    offset is added to every gradient, and the rule replaces the gradient; either may be None. Differential
    privacy covers only what an update learns of the rows through one call of `train`.
    """

    name: str
    plan: Plan
    state: State
    weights: Floats
    examples: Examples
    memory: LearnerState
    train: Callable[[Floats | None, GradientRule | None], Floats]


@dataclass(frozen=True)
class Contribution:
    """One accepted update's weight in the mean, and the `base` state that it was trained from."""

    site: str
    weight: float
    base: State


@dataclass(frozen=True)
class Aggregate:
    """Holds all that a round reveals of the updates.

    `mean` is their weighted mean. Each segment is averaged over its accepted holders, and is zero if it has
    too few. `members` maps each site that is not barred to its usual weight, which does not change during a
    training. `withheld` lists the segments that stayed masked. If `fixed_cohort` is true, an algorithm must
    never reset the sites' running totals: the protocol restarts the training instead.
    """

    mean: Floats
    contributions: Sequence[Contribution]
    members: Mapping[str, float]
    withheld: frozenset[int] = frozenset()
    fixed_cohort: bool = False


@dataclass(frozen=True)
class Correction:
    """SCAFFOLD's drift correction. Each update from a state contains `-distance * vector`.

    `vector` is the global control variate. `distance` is the learning rate times the steps. `since` is the
    round of its last reset.
    """

    vector: Floats
    distance: float
    since: int


class Algorithm(ABC):
    """A federated algorithm, with a half that runs at each site and a half that runs at the server.

    Keepers and auditors repeat `start` and `step`, and must get the same bits. So those two may only add,
    multiply, divide, compare and take square roots, entry by entry, and sum with `math.fsum`.
    """

    defaults: Mapping[str, Any] = MappingProxyType({})
    """These are the values of the training settings that the user leaves out."""
    options: Mapping[str, float] = MappingProxyType({})
    """These are the algorithm's own settings and their defaults. `Training.option` reads one."""
    equal_steps = False
    """This says whether all sites must take the same number of local steps."""
    running_totals = False
    """This says whether an update, apart from public terms, is the change in some value since the site's last
    summed update. If so, any site may miss a round. Otherwise secure aggregation sums only whole groups.
    """
    adapts = False
    """This says whether the algorithm implements `adapt`."""

    def check(self, training: Training) -> None:
        """Raise ValueError if the algorithm cannot work with these settings."""
        if training.epsilon is not None:
            raise ValueError(f"{training.strategy} cannot train with differential privacy")

    def layout(self, plan: Plan) -> Layout:
        """Return the layout of a site's upload, which by default has one number for each shared weight."""
        return Layout(plan.size, plan.blocks, plan.smallest_block, rounds=plan.training.rounds)

    def start(self, plan: Plan, weights: Floats) -> State:
        return State(0, weights, np.zeros((1, plan.size), np.float32))

    @abstractmethod
    def update(self, site: LocalRound) -> Floats:
        """Return the site's vector for this round. Arrays in `site.memory.carried` last until the next."""

    @abstractmethod
    def step(self, plan: Plan, state: State, aggregate: Aggregate) -> State:
        """Return the server's next state. The caller increases its round."""

    def correction(self, plan: Plan, state: State) -> Correction | None:
        """Return what a defence must subtract from an update to see the site's own part, if anything."""
        return None

    def adapt(self, plan: Plan, examples: Examples, weights: Floats, seed: Sequence[int]) -> Floats:
        """Return a site's own weights from the final ones, when `personalisation` is "adapt"."""
        return weights


def algorithm_of(plan: Plan) -> Algorithm:
    """Return the plan's algorithm, typed with the methods that `Training.algorithm` leaves out."""
    return cast(Algorithm, plan.training.algorithm)

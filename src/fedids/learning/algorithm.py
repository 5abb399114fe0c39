"""What the protocol asks of an algorithm: a vector's layout, a site's update, a step from the mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from fedids.core.errors import FedidsError
from fedids.features.inputs import Floats
from fedids.learning.local.descent import GradientRule
from fedids.learning.memory import Memory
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
    memory: Memory
    train: Callable[[Floats | None, GradientRule | None], Floats]


@dataclass(frozen=True)
class Contribution:
    """An accepted update's weight in the mean, and the state that it was trained from."""

    site: str
    weight: float
    base: State


@dataclass(frozen=True)
class Aggregate:
    """All that a round reveals of the updates.

    `mean` is their weighted mean, each segment over its accepted holders, and zero in a segment with too few.
    `members` has the usual weight of each site in good standing, which does not change during a training.
    `withheld` are the segments that stayed masked. With a `fixed_cohort`, what sites have added up must never
    be started afresh: the protocol restarts the training instead.
    """

    mean: Floats
    contributions: Sequence[Contribution]
    members: Mapping[str, float]
    withheld: frozenset[int] = frozenset()
    fixed_cohort: bool = False


@dataclass(frozen=True)
class Correction:
    """Against drift, each update from a state holds `-distance * vector`, built up `since` a round."""

    vector: Floats
    distance: float
    since: int


class Algorithm(ABC):
    """Keepers and auditors repeat `start` and `step`, and must get the same bits. So those two may only add,
    multiply, divide, compare and take square roots, entry by entry, and sum with `math.fsum`."""

    defaults: Mapping[str, Any] = MappingProxyType({})  # for the training settings that the user leaves out
    options: Mapping[str, float] = MappingProxyType({})  # its own settings, read with `Training.option`
    equal_steps = False  # whether all sites must take the same number of local steps
    # Whether an update, but for public terms, is the change in a value since the site's last summed one.
    # Then any site may miss a round. Otherwise secure aggregation sums only whole groups of sites.
    running_totals = False
    adapts = False  # whether it has `adapt`

    def check(self, training: Training) -> None:
        """Raise ValueError for settings that it cannot work with."""
        if training.epsilon is not None:
            raise ValueError(f"{training.strategy} cannot train with differential privacy")

    def layout(self, plan: Plan) -> Layout:
        """By default a site uploads one number for each shared weight."""
        return Layout(plan.size, plan.blocks, plan.smallest_block, rounds=plan.training.rounds)

    def start(self, plan: Plan, weights: Floats) -> State:
        return State(0, weights, np.zeros((1, plan.size), np.float32))

    @abstractmethod
    def update(self, site: LocalRound) -> Floats:
        """The site's half: its vector for this round. It may keep arrays in `site.memory.carried`."""

    @abstractmethod
    def step(self, plan: Plan, state: State, aggregate: Aggregate) -> State:
        """The server's half: the next state, whose round the caller counts up."""

    def correction(self, plan: Plan, state: State) -> Correction | None:
        """What a defence must take out of an update to see the site's own part."""
        return None

    def adapt(self, plan: Plan, examples: Examples, weights: Floats, seed: Sequence[int]) -> Floats:
        """A site's own weights from the final ones, under personalisation = "adapt"."""
        return weights


def algorithm_of(plan: Plan) -> Algorithm:
    """Return the plan's algorithm, typed with the methods that `Training.algorithm` leaves out."""
    return plan.training.algorithm

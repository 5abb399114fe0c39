"""Simulated attackers. Each wraps an honest site's learner and speaks the real protocol."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from fedids.errors import FedidsError
from fedids.flows import Flows
from fedids.learning.learner import Learner, Update
from fedids.learning.local import LocalLearner
from fedids.learning.plan import Plan
from fedids.learning.state import State
from fedids.models.model import Model
from fedids.trust.records import Record


class Attack(Record):
    name: str | None = None
    attackers: int = Field(default=1, ge=1)


class SignFlip(LocalLearner):
    def train(self, plan: Plan, state: State) -> Update:
        update = super().train(plan, state)
        return replace(update, vector=-5 * update.vector)


ATTACKS: dict[str, Callable[[LocalLearner], Learner]] = {"sign-flip": lambda honest: SignFlip(honest.data)}


def corrupt(learners: Mapping[str, LocalLearner], attack: Attack, seed: int) -> dict[str, Learner]:
    """The attackers, by the sites whose places they take."""
    if attack.name is None:
        return {}
    if attack.name not in ATTACKS:
        raise FedidsError(f"there is no attack {attack.name!r}; choose from {', '.join(ATTACKS)}")
    chosen = np.random.default_rng(seed).permutation(sorted(learners))[: attack.attackers].tolist()
    return {site: ATTACKS[attack.name](learners[site]) for site in sorted(chosen)}


def backdoor_success(attack: Attack, model: Model, tests: Sequence[Flows]) -> float | None:
    return None

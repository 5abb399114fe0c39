"""FedAvg (McMahan et al. 2017): sites train, and the server moves the weights by the mean change.

With a proximal term it is FedProx (Li et al. 2020), and with Adam at the server FedAdam (Reddi et al. 2021).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.algorithm import Aggregate, Algorithm, Diverged, LocalRound
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training
from fedids.learning.state import State

# A server step maps the mean update, the moments, the server rate and each weight's momentum to a step of
# the weights and the new moments.
ServerStep = Callable[[Floats, Floats, float, Floats], tuple[Floats, Floats]]


def momentum_step(update: Floats, moments: Floats, rate: float, momentum: Floats) -> tuple[Floats, Floats]:
    velocity = momentum * moments[0] + update
    return rate * velocity, np.stack([velocity])


def nesterov_step(update: Floats, moments: Floats, rate: float, momentum: Floats) -> tuple[Floats, Floats]:
    velocity = momentum * moments[0] + update
    return rate * (momentum * velocity + update), np.stack([velocity])


def adam_step(update: Floats, moments: Floats, rate: float, momentum: Floats) -> tuple[Floats, Floats]:
    mean = momentum * moments[0] + (1 - momentum) * update
    square = 0.99 * moments[1] + 0.01 * update * update
    return rate * mean / (np.sqrt(square) + 1e-3), np.stack([mean, square])


@dataclass(frozen=True)
class FedAvg(Algorithm):
    """`server_step` is the server's optimiser, and `moments` is the number of vectors that it keeps."""

    server_step: ServerStep = momentum_step
    moments: int = 1
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def check(self, training: Training) -> None:
        """Accept any settings."""

    def start(self, plan: Plan, weights: Floats) -> State:
        return State(0, weights, np.zeros((self.moments, plan.size), np.float32))

    def local_change(self, site: LocalRound) -> Floats:
        return site.train(None, None)

    def update(self, site: LocalRound) -> Floats:
        plan, memory, change = site.plan, site.memory, self.local_change(site)
        shared = np.where(plan.shared, change, 0).astype(np.float32)
        if len(memory.own_weights):  # A site is its own server for the weights that stay with it.
            own = replace(site.state, weights=memory.own_weights, moments=memory.own_moments)
            momentum = np.full(plan.size, plan.training.momentum_for(1), np.float32)
            own = self._move(plan.training, own, change - shared, momentum)
            if not (np.abs(own.weights) < plan.training.weight_limit).all():
                raise Diverged(f"at site {site.name} in round {site.state.round + 1}")
            memory.own_weights, memory.own_moments = own.weights, own.moments
        return shared

    def step(self, plan: Plan, state: State, aggregate: Aggregate) -> State:
        present = {contribution.site for contribution in aggregate.contributions}
        momentum = np.zeros(plan.size, np.float32)
        for block in plan.blocks:
            sites = plan.sites_behind(present & block.holders)
            momentum[block.indices] = plan.training.momentum_for(max(1, sites))
        mean = np.where(plan.shared, aggregate.mean, 0).astype(np.float32)
        return self._move(plan.training, state, mean, momentum)

    def _move(self, training: Training, state: State, update: Floats, momentum: Floats) -> State:
        # Among unlike sites plain momentum swings to the last round, which Nesterov's damps. That in turn is
        # stable only at a server rate of about one or less.
        damped = training.server_momentum == "auto" and training.server_rate <= 1
        server_step = nesterov_step if damped and self.server_step is momentum_step else self.server_step
        step, moments = server_step(update, state.moments, training.server_rate, momentum)
        return replace(
            state, weights=(state.weights + step).astype(np.float32), moments=moments.astype(np.float32)
        )

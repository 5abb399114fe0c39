"""What each simulated attacker sends in place of its honest update.

Attackers know their own rows and all that is published, but not the other sites' masked updates.
ALIE: Baruch et al. 2019. IPM: Xie et al. 2020. The backdoor's scaling: Bagdasaryan et al. 2020.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedids.defence import probes
from fedids.defence.thresholds import Screening
from fedids.features.inputs import Floats
from fedids.learning.algorithm import algorithm_of
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts.weights import usual_weights

_ALIE_REPEATS = 2


@dataclass(frozen=True)
class Turn:
    """An attacker's round. `retrain(n)` returns the honest update again, from the nth other draw
    of batches.
    """

    plan: Plan
    state: State
    honest: Floats
    strength: float
    generator: np.random.Generator
    retrain: Callable[[int], Floats]


Forgery = Callable[[Turn], Floats]


def resized(vector: Floats, size: float) -> Floats:
    return vector * np.float32(size / (np.linalg.norm(vector) or 1))


def sign_flip(turn: Turn) -> Floats:
    return -turn.strength * turn.honest


def scale(turn: Turn) -> Floats:
    return turn.strength * turn.honest


def noise(turn: Turn) -> Floats:
    drawn = turn.generator.standard_normal(turn.plan.size, np.float32) * turn.plan.shared
    return resized(drawn, turn.strength * float(np.linalg.norm(turn.honest)))


def alie(turn: Turn) -> Floats:
    """Shift every weight by a few of its own standard deviations, always in the same direction."""
    updates = np.stack([turn.honest, *(turn.retrain(n) for n in range(_ALIE_REPEATS))])
    return np.asarray(updates.mean(0) - turn.strength * updates.std(0, ddof=1))


def ipm(turn: Turn) -> Floats:
    """Push against the direction in which the federation has been moving."""
    heading = turn.state.moments[0] if turn.state.moments[0].any() else turn.honest
    return resized(-heading, turn.strength * float(np.linalg.norm(turn.honest)))


def free_ride(turn: Turn) -> Floats:
    """Hand the federation's own recent mean update back."""
    momentum = turn.plan.training.momentum_for(len(turn.plan.sites))
    return np.asarray(turn.strength * (1 - momentum) * turn.state.moments[0])


def not_a_number(turn: Turn) -> Floats:
    return np.full_like(turn.honest, np.nan)


def sleep_then_flip(turn: Turn) -> Floats:
    return turn.honest if 2 * turn.state.round < turn.plan.training.rounds else sign_flip(turn)


def within_limits(
    plan: Plan, state: State, site: str, honest: Floats, gradient_offset: Floats | None, margin: float
) -> Floats:
    """Return an update that reverses the `honest` one's gradient, scaled to `margin` times each default
    limit.
    """
    limits, correction = Screening(), algorithm_of(plan).correction(plan, state)
    if correction is None or gradient_offset is None:
        return resized(-honest, margin * limits.largest_norm * plan.reference_norm(state.round))
    weights = usual_weights(Rules(), Schedule(), plan)
    weight, unit = weights[site] / sum(weights.values()), margin * limits.first_gradient
    decay = plan.training.learning_rate / plan.training.rate_after(state.round)
    gradient = resized(
        honest / correction.distance + gradient_offset, unit * limits.longest_gradient(weight, decay)
    )
    benign = resized(probes.rows(plan, state, 0)[0].astype(np.float32), 1)
    gradient += benign * max(0, -float(gradient @ benign) - unit * limits.most_benign(weight))
    update = -correction.distance * (gradient + gradient_offset)
    longest = unit * (limits.steady_norm if decay > 1 else limits.largest_norm) * correction.distance
    return resized(update, min(longest, float(np.linalg.norm(update))))

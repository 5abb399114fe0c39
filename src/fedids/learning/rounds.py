"""Makes a training's first state, and steps from one state to the next, under any algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedids.core.errors import FedidsError
from fedids.features.context import DOUBTFUL_PEER
from fedids.features.inputs import Floats, positions, spans
from fedids.learning.algorithm import Aggregate, Contribution, Diverged, algorithm_of
from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.models.model import Model

__all__ = ["Contribution", "Diverged", "State", "advance", "start"]


def start(plan: Plan, seed: int, earlier: Model | None = None) -> State:
    """Return the state before the first round.

    It takes the weights of an `earlier` model where that has them.
    """
    weights = plan.architecture.initial_weights(seed, plan.widest_site)
    # The input for doubtful peers starts at zero, since the sites may have too few names to train it.
    if (doubt := spans(plan.features).get(DOUBTFUL_PEER)) and not plan.training.pca:
        plan.architecture.unflatten(weights)["input.weight"][doubt] = 0
    if earlier is not None:
        _inherit(plan, plan.architecture.unflatten(weights), earlier)
    return algorithm_of(plan).start(plan, weights)


def advance(
    plan: Plan,
    state: State,
    mean: Floats,
    contributions: Sequence[Contribution],
    members: Mapping[str, float],
    withheld: frozenset[int] = frozenset(),
    fixed_cohort: bool = False,
) -> State:
    """Return the next state. The arguments from `mean` on are the fields of `Aggregate`."""
    aggregate = Aggregate(mean, contributions, members, withheld, fixed_cohort)
    after = algorithm_of(plan).step(plan, state, aggregate)
    if not (np.abs(after.weights) < plan.training.weight_limit).all():
        raise Diverged(f"in round {state.round + 1}")
    return replace(after, round=state.round + 1)


def _inherit(plan: Plan, tensors: dict[str, Floats], earlier: Model) -> None:
    ours, theirs = plan.architecture, earlier.architecture
    if (
        replace(theirs, inputs=ours.inputs, classes=ours.classes) != ours
        or earlier.labels != plan.training.labels
    ):
        raise FedidsError(
            f"the earlier model is a {theirs.kind} with hidden = {list(theirs.hidden)}, steps along "
            f"{theirs.axis} and labels = '{earlier.labels}'; training can go on only with the same"
        )
    if plan.training.scaling != "signed-log" or not earlier.scaling.log.any():
        raise FedidsError(
            "going on from a model needs scaling = 'signed-log' in both runs: others are refitted"
        )
    old = theirs.unflatten(earlier.weights)
    known = positions(earlier.features, plan.features)
    # New inputs start with zero weights, so that the model begins exactly where the earlier one ended.
    tensors["input.weight"][:] = 0
    tensors["input.weight"][known] = old.pop("input.weight")
    for name, tensor in old.items():
        tensors[name][..., : tensor.shape[-1]] = tensor

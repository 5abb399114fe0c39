"""From one round's state to the next. Elementwise NumPy only, so that every keeper gets the same bits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedids.core.errors import FedidsError
from fedids.features.inputs import Floats, positions
from fedids.learning.plan import Plan
from fedids.learning.settings import Training
from fedids.learning.state import NEVER, State
from fedids.models.model import Model

__all__ = ["Contribution", "Diverged", "State", "advance", "start"]

# A site's control variate is given up after it has missed this many of its expected turns.
_PATIENCE = 6
_LARGEST_WEIGHT = 1e4


class Diverged(FedidsError):
    def __init__(self, where: str) -> None:
        super().__init__(f"training diverged {where}; lower learning_rate or server_rate and run again")


@dataclass(frozen=True)
class Contribution:
    """An accepted update's weight in the mean, and the state that it was trained from."""

    site: str
    weight: float
    base: State


def start(plan: Plan, seed: int, earlier: Model | None = None) -> State:
    """The state before the first round, with the weights of an `earlier` model where it has them."""
    weights = np.zeros(plan.size, np.float32)
    tensors = plan.architecture.unflatten(weights)
    # PCG64's raw stream, unlike NumPy's distributions, is promised never to change.
    generator = np.random.PCG64(seed)
    for name, tensor in tensors.items():
        if name.endswith(".weight"):
            fan_in = plan.widest_site if name == "input.weight" else len(tensor)
            gain = 2.0 if name in ("lstm.weight", "output.weight") else 6.0
            uniform = (generator.random_raw(tensor.shape) >> 40) / 2.0**23 - 1
            tensor[:] = uniform * np.sqrt(gain / fan_in)
    if "lstm.bias" in tensors:
        tensors["lstm.bias"].reshape(4, -1)[1] = 1  # start by remembering
    if earlier is not None:
        _inherit(plan, tensors, earlier)
    rule = plan.training.rule
    return State(
        round=0,
        weights=weights,
        moments=np.zeros((rule.moments, plan.size), np.float32),
        control=np.zeros(plan.size if rule.control_variates else 0, np.float32),
        resets=np.zeros(len(plan.blocks), np.int32),
        last_seen=np.full(len(plan.sites), NEVER, np.int32),
    )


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
    # New inputs start silent, so that the model begins exactly where the earlier one ended.
    tensors["input.weight"][:] = 0
    tensors["input.weight"][known] = old.pop("input.weight")
    for name, tensor in old.items():
        tensors[name][..., : tensor.shape[-1]] = tensor


def move(training: Training, state: State, update: Floats, momentum: Floats) -> State:
    """The state after the strategy's server step."""
    step, moments = training.rule.server_step(update, state.moments, training.server_rate, momentum)
    weights = (state.weights + step).astype(np.float32)
    if not (np.abs(weights) < _LARGEST_WEIGHT).all():
        raise Diverged(f"in round {state.round + 1}")
    return replace(state, round=state.round + 1, weights=weights, moments=moments.astype(np.float32))


def advance(
    plan: Plan,
    state: State,
    mean: Floats,
    contributions: Sequence[Contribution],
    members: Mapping[str, float],
) -> State:
    """The next state.

    `mean` is the accepted updates' weighted mean, each block over its accepted holders, and zero in a block
    with fewer than `plan.smallest_block` of them. `members` gives the usual weight of each site in good
    standing, in the contributions' units; a site's usual weight must not change during a run.
    """
    mean = np.where(plan.shared, mean, 0).astype(np.float32)
    present = {contribution.site for contribution in contributions}
    momentum = np.zeros(plan.size, np.float32)
    for block in plan.blocks:
        momentum[block.indices] = plan.training.momentum_for(max(1, len(present & block.holders)))
    if not plan.training.rule.control_variates:
        return move(plan.training, state, mean, momentum)

    turns = _PATIENCE * len(members) / len(contributions)
    counted = {
        site: seen for site, seen in zip(plan.sites, state.last_seen.tolist(), strict=True) if seen != NEVER
    }
    if any(
        s not in members or (s not in present and state.round - seen > turns) for s, seen in counted.items()
    ):
        # The mean control variate holds the share of a site that is gone. Summing the others' again would
        # reveal that share, so all start afresh, and its push leaves the momentum too.
        return replace(
            state,
            round=state.round + 1,
            moments=np.zeros_like(state.moments),
            control=np.zeros_like(state.control),
            resets=np.full_like(state.resets, state.round + 1),
            last_seen=np.full_like(state.last_seen, NEVER),
        )
    after = _with_control(
        plan, state, mean, contributions, {site: members[site] for site in {*counted, *present}}
    )
    # The round after a reset only gathers control variates: uncorrected updates would undo earlier rounds.
    gathering = state.round > 0 and not counted
    return move(plan.training, after, np.zeros_like(mean) if gathering else mean, momentum)


def _with_control(
    plan: Plan,
    state: State,
    mean: Floats,
    contributions: Sequence[Contribution],
    counted: Mapping[str, float],
) -> State:
    """Keeps `control` the weighted mean of the counted sites' own variates (see `control_change`)."""
    control, resets, last_seen = state.control.copy(), state.resets.copy(), state.last_seen.copy()
    earlier = {site for site, seen in zip(plan.sites, last_seen.tolist(), strict=True) if seen != NEVER}
    for number, block in enumerate(plan.blocks):
        holders = sorted((c for c in contributions if c.site in block.holders), key=lambda c: c.site)
        if not holders:
            continue
        if len(holders) < plan.smallest_block:
            control[block.indices], resets[number] = 0, state.round + 1
            continue
        weight_of_base: dict[int, float] = {}
        for holder in holders:
            weight_of_base[holder.base.round] = weight_of_base.get(holder.base.round, 0.0) + holder.weight
        bases = {holder.base.round: holder.base for holder in holders}
        sites = sorted(block.holders & counted.keys())
        total = control[block.indices] * math.fsum(counted[site] for site in sites if site in earlier)
        for base, weight in sorted(weight_of_base.items()):
            total += (
                float(weight)
                * control_change(plan, mean, bases[base].control, state.round + 1)[block.indices]
            )
        control[block.indices] = total / math.fsum(counted[site] for site in sites)
    present = {contribution.site for contribution in contributions}
    last_seen[[site in present for site in plan.sites]] = state.round + 1
    return replace(state, control=control, resets=resets, last_seen=last_seen)


def control_change(plan: Plan, update: Floats, base_control: Floats, round_number: int) -> Floats:
    """How an update that was summed in a round changes its site's control variate.

    It is linear in the update, so the mean variate follows from the masked sum and nothing more is uploaded.
    """
    distance = plan.steps_at(plan.sites[0]) * plan.training.rate_after(round_number - 1)
    return -update / np.float32(distance) - base_control

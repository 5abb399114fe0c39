"""SCAFFOLD (Karimireddy et al. 2020): control variates correct each site's drift from the others.

A site's variate changes by a linear function of its update. So the mean variate follows from the masked sum,
and nothing more is uploaded.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.algorithm import Aggregate, Correction, LocalRound
from fedids.learning.algorithms.fedavg import FedAvg
from fedids.learning.plan import Plan
from fedids.learning.settings import Training
from fedids.learning.state import State

_NEVER = -1


class Variates(NamedTuple):
    """What a state carries. A block's variates count only the rounds after its entry in `resets`."""

    control: Floats  # the mean control variate
    resets: NDArray[np.int32]
    last_seen: NDArray[np.int32]  # the round in which each site last added to it

    @classmethod
    def zero(cls, plan: Plan, round: int) -> "Variates":
        resets, never = np.full(len(plan.blocks), round, np.int32), np.full(len(plan.sites), _NEVER, np.int32)
        return cls(np.zeros(plan.size, np.float32), resets, never)

    def counted(self, plan: Plan) -> dict[str, int]:
        return {
            s: seen for s, seen in zip(plan.sites, self.last_seen.tolist(), strict=True) if seen != _NEVER
        }


@dataclass(frozen=True)
class Scaffold(FedAvg):
    equal_steps = True

    def check(self, training: Training) -> None:
        if training.optimiser != "sgd":
            raise ValueError(
                f"{training.strategy} reads gradients from the updates, which needs optimiser = 'sgd'"
            )

    def start(self, plan: Plan, weights: Floats) -> State:
        return replace(super().start(plan, weights), carried=Variates.zero(plan, 0)._asdict())

    def local_change(self, site: LocalRound) -> Floats:
        mean = Variates(**site.state.carried).control
        change = site.train(mean - _own_control(site), None)
        site.memory.carried |= {"sent": change, "sent_control": mean}
        return change

    def step(self, plan: Plan, state: State, aggregate: Aggregate) -> State:
        members, present = aggregate.members, {contribution.site for contribution in aggregate.contributions}
        turns = plan.training.absence_limit * len(members) / len(present)
        counted = Variates(**state.carried).counted(plan)
        if any(
            s not in members or (s not in present and state.round - seen > turns)
            for s, seen in counted.items()
        ):
            # The mean control variate holds the share of a site that is gone. Summing the others' again would
            # reveal that share, so all start afresh, and its push leaves the momentum too.
            fresh = Variates.zero(plan, state.round + 1)
            return replace(state, moments=np.zeros_like(state.moments), carried=fresh._asdict())
        variates = _next_variates(
            plan, state, aggregate, {site: members[site] for site in {*counted, *present}}
        )
        # The round after a reset only gathers variates: uncorrected updates would undo earlier rounds.
        if state.round > 0 and not counted:
            aggregate = replace(aggregate, mean=np.zeros_like(aggregate.mean))
        return super().step(plan, replace(state, carried=variates._asdict()), aggregate)

    def correction(self, plan: Plan, state: State) -> Correction:
        variates = Variates(**state.carried)
        return Correction(variates.control, _distance(plan, state.round), int(variates.resets[0]))


def _own_control(site: LocalRound) -> Floats:
    """The site's variate, after taking in its last update, if that was summed, and any reset."""
    plan, memory = site.plan, site.memory
    control = memory.carried.setdefault("control", np.zeros(plan.size, np.float32))
    if memory.credit:
        sent = memory.carried.pop("sent"), memory.carried.pop("sent_control")
        change = _control_change(plan, *sent, memory.summed_in)
    for block, reset in zip(plan.blocks, Variates(**site.state.carried).resets, strict=True):
        if reset > memory.round:
            control[block.indices] = 0
        if memory.credit and memory.summed_in > reset and site.name in block.holders:
            control[block.indices] += memory.credit * change[block.indices]
    return control


def _next_variates(plan: Plan, state: State, aggregate: Aggregate, counted: Mapping[str, float]) -> Variates:
    """Keeps `control` the weighted mean of the counted sites' own variates."""
    before, mean = Variates(**state.carried), aggregate.mean.astype(np.float32)
    control, resets, last_seen = before.control.copy(), before.resets.copy(), before.last_seen.copy()
    earlier = before.counted(plan)
    for number, block in enumerate(plan.blocks):
        holders = sorted(
            (c for c in aggregate.contributions if c.site in block.holders), key=lambda c: c.site
        )
        if not holders:
            continue
        if len(holders) < plan.smallest_block:
            control[block.indices], resets[number] = 0, state.round + 1
            continue
        weight_of_base: dict[int, float] = {}
        for holder in holders:
            weight_of_base[holder.base.round] = weight_of_base.get(holder.base.round, 0.0) + holder.weight
        bases = {holder.base.round: Variates(**holder.base.carried).control for holder in holders}
        sites = sorted(block.holders & counted.keys())
        total = control[block.indices] * math.fsum(counted[site] for site in sites if site in earlier)
        for base, weight in sorted(weight_of_base.items()):
            total += float(weight) * _control_change(plan, mean, bases[base], state.round + 1)[block.indices]
        control[block.indices] = total / math.fsum(counted[site] for site in sites)
    present = {contribution.site for contribution in aggregate.contributions}
    last_seen[[site in present for site in plan.sites]] = state.round + 1
    return Variates(control, resets, last_seen)


def _control_change(plan: Plan, update: Floats, base_control: Floats, summed_in: int) -> Floats:
    return -update / np.float32(_distance(plan, summed_in - 1)) - base_control


def _distance(plan: Plan, rounds_done: int) -> float:
    """How far a round's steps carry a gradient of one."""
    return plan.steps_at(plan.sites[0]) * plan.training.rate_after(rounds_done)

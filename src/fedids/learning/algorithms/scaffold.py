"""SCAFFOLD (Karimireddy et al. 2020): control variates correct each site's drift from the others.

A site's variate changes by a linear function of its update. So the mean variate follows from the masked sum,
and nothing more is uploaded. That mean is a running total: it keeps the last variate of a site that is away.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.algorithm import Aggregate, Correction, LocalRound
from fedids.learning.algorithms.fedavg import FedAvg
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training
from fedids.learning.state import State

_NEVER = -1
_CATCH_UP = 1.2  # A site that has been away may send this many times the ordinary change.


class Variates(NamedTuple):
    """The arrays that SCAFFOLD keeps in `State.carried`."""

    control: Floats
    """This is the mean control variate."""
    reset: NDArray[np.int32]
    """This is the round in which all variates were last zero."""
    last_seen: NDArray[np.int32]
    """For each of [sites, blocks], this is the last round in which the site added to the block."""
    ordinary: Floats
    """This estimates the norm of one site's change of variate in the last sum, if the changes were
    independent.
    """

    @classmethod
    def zero(cls, plan: Plan, round: int) -> "Variates":
        never = np.full((len(plan.sites), len(plan.blocks)), _NEVER, np.int32)
        return cls(
            np.zeros(plan.size, np.float32), np.array(round, np.int32), never, np.zeros((), np.float32)
        )

    def counted(self, plan: Plan, block: int = 0) -> dict[str, int]:
        """Return the sites whose variate is part of a block's mean, each with the last round that it added
        to.
        """
        seen = zip(plan.sites, self.last_seen[:, block].tolist(), strict=True)
        return {site: round for site, round in seen if round != _NEVER}


@dataclass(frozen=True)
class Scaffold(FedAvg):
    equal_steps = True
    running_totals = True

    def check(self, training: Training) -> None:
        if training.optimiser != "sgd":
            raise ValueError(
                f"{training.strategy} reads gradients from the updates, which needs optimiser = 'sgd'"
            )

    def start(self, plan: Plan, weights: Floats) -> State:
        return replace(super().start(plan, weights), carried=Variates.zero(plan, 0)._asdict())

    def local_change(self, site: LocalRound) -> Floats:
        mean = Variates(**site.state.carried).control
        change = _in_ordinary_steps(site, site.train(mean - _own_control(site), None))
        site.memory.carried |= {"sent": change, "sent_control": mean}
        return change

    def step(self, plan: Plan, state: State, aggregate: Aggregate) -> State:
        members, present = aggregate.members, {contribution.site for contribution in aggregate.contributions}
        turns = plan.training.absence_limit * len(members) / len(present)
        counted = Variates(**state.carried).counted(plan)
        gone = (
            s not in members or (s not in present and state.round - at > turns) for s, at in counted.items()
        )
        if not aggregate.fixed_cohort and any(gone):
            # The mean control variate holds the share of a site that is gone, which nobody else knows. So all
            # variates are reset, and so is the momentum, which that site has pushed.
            fresh = Variates.zero(plan, state.round + 1)
            return replace(state, moments=np.zeros_like(state.moments), carried=fresh._asdict())
        variates = _next_variates(plan, state, aggregate)
        # The round after a reset only gathers variates: uncorrected updates would undo earlier rounds.
        if state.round > 0 and not counted:
            aggregate = replace(aggregate, mean=np.zeros_like(aggregate.mean))
        return super().step(plan, replace(state, carried=variates._asdict()), aggregate)

    def correction(self, plan: Plan, state: State) -> Correction:
        variates = Variates(**state.carried)
        since = int(variates.reset) - plan.restarts  # A training has resets or restarts, never both.
        return Correction(variates.control, _distance(plan, state.round), since)


def _own_control(site: LocalRound) -> Floats:
    """Return the site's variate, after applying any reset, and its last update if that was summed."""
    plan, memory, variates = site.plan, site.memory, Variates(**site.state.carried)
    control = memory.carried.setdefault("control", np.zeros(plan.size, np.float32))
    if variates.reset > memory.round:
        control[:] = 0
    if memory.credit:
        sent = memory.carried.pop("sent"), memory.carried.pop("sent_control")
        change = _control_change(plan, *sent, memory.summed_in)
        for block, seen in zip(plan.blocks, variates.last_seen[plan.sites.index(site.name)], strict=True):
            if seen == memory.summed_in:
                control[block.indices] += memory.credit * change[block.indices]
    return control


def _in_ordinary_steps(site: LocalRound, update: Floats) -> Floats:
    """Shorten the update of a site that was away, so that it does not stand out of the sum.

    The site makes up the rest of its change over the next rounds.
    """
    plan, state, variates = site.plan, site.state, Variates(**site.state.carried)
    behind = site.memory.carried.pop("behind", None) is not None
    seen = variates.counted(plan).get(site.name)
    if seen is None or (seen == state.round and not behind) or plan.training.epsilon is not None:
        return update
    change = np.zeros_like(update)
    whole = _control_change(plan, update, variates.control, state.round + 1)
    for block, added in zip(plan.blocks, variates.last_seen[plan.sites.index(site.name)], strict=True):
        if added != _NEVER:
            change[block.indices] = whole[block.indices]
    norm, limit = float(np.linalg.norm(change)), _CATCH_UP * float(variates.ordinary)
    if norm <= limit:
        return update
    site.memory.carried["behind"] = np.ones(1, np.float32)
    return update + np.float32((1 - limit / norm) * _distance(plan, state.round)) * change


def _next_variates(plan: Plan, state: State, aggregate: Aggregate) -> Variates:
    """Return the variates after a round. `control` stays the weighted mean of the counted sites' own."""
    before, mean = Variates(**state.carried), aggregate.mean.astype(np.float32)
    control, last_seen, squares = before.control.copy(), before.last_seen.copy(), []
    for number, block in enumerate(plan.blocks):
        holders = sorted(
            (c for c in aggregate.contributions if c.site in block.holders), key=lambda c: c.site
        )
        if len(holders) < plan.smallest_block or number in aggregate.withheld:
            continue
        weight_of_base: dict[int, float] = {}
        for holder in holders:
            weight_of_base[holder.base.round] = weight_of_base.get(holder.base.round, 0.0) + holder.weight
        bases = {holder.base.round: Variates(**holder.base.carried).control for holder in holders}
        added = np.zeros(len(block.indices), np.float32)
        for base, weight in sorted(weight_of_base.items()):
            added += float(weight) * _control_change(plan, mean, bases[base], state.round + 1)[block.indices]
        squares.append(_exact_sum(added * added) / math.fsum(c.weight * c.weight for c in holders))
        earlier, present = before.counted(plan, number), {holder.site for holder in holders}
        total = control[block.indices] * math.fsum(aggregate.members[site] for site in earlier) + added
        control[block.indices] = total / math.fsum(aggregate.members[site] for site in {*earlier, *present})
        last_seen[[site in present for site in plan.sites], number] = state.round + 1
    return Variates(control, before.reset, last_seen, np.array(math.sqrt(math.fsum(squares)), np.float32))


def _exact_sum(values: Floats) -> float:
    """Return `math.fsum(values)`, faster. Singles of one sign and exponent add up exactly as doubles."""
    return math.fsum(np.bincount(values.view(np.uint32) >> 23, values).tolist())


def _control_change(plan: Plan, update: Floats, base_control: Floats, summed_in: int) -> Floats:
    return -update / np.float32(_distance(plan, summed_in - 1)) - base_control


def _distance(plan: Plan, rounds_done: int) -> float:
    """Return how far a round's steps move a weight whose gradient is one."""
    return plan.steps_at(plan.sites[0]) * plan.training.rate_after(rounds_done)

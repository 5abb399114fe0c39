"""The parts of the contracts that only a region needs. It takes its plan and weights from its parent.

A region's round is a `Relay` of the parent's open round, and then the usual three blocks. The region then
waits. What it sends to the parent follows from its sums, so the parent learns nothing that the region's
ledger does not hold.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedids.core.records import digest, join, require, split
from fedids.features.inputs import union
from fedids.learning.algorithm import algorithm_of
from fedids.learning.plan.planning import Plan, Schema, read_plan
from fedids.learning.state import State, read_state
from fedids.ledger.chain import Chain, Following, Snapshot, TrainingState
from fedids.ledger.contracts import restarts, weights
from fedids.ledger.entries import Followed, Head
from fedids.ledger.notes import Checkpoint
from fedids.ledger.proofs import HeadProof


def pack(plan: Plan, state: State, with_plan: bool) -> bytes:
    """Return the data of a block that follows the parent."""
    return join([state.to_bytes(), *([plan.to_bytes()] if with_plan else [])])


def plan_in(data: bytes) -> Plan:
    parts = split(data)
    require(len(parts) == 2, "the parent's plan is missing")
    return read_plan(parts[1])


def read_parent(
    chain: Chain, content: str, data: bytes, held: Plan | None = None
) -> tuple[HeadProof, Head, Plan, State]:
    """Check the proof of a parent's block, which must be later than any followed so far.

    Return the proof with the block's head, plan and state. `held` is the plan to use if `data` has none.
    """
    parent, last = chain.charter.parent_charter, chain.followed
    require(parent, "this federation has no parent")
    assert parent
    proof, parts = HeadProof.from_bytes(content), split(data)
    head = proof.verify(parent)[0]
    if last:
        require(head.number > last.block, "the parent's block is no later than the last one followed")
        shown = followed(proof, head).handovers[: len(last.handovers)]
        require(shown == last.handovers, "the parent's keepers have been replaced since")
    require(parts and digest(parts[0]) == head.state, "the weights are not those that the parent cosigned")
    plan = held if held and len(parts) == 1 else plan_in(data)
    require(plan.digest == head.plan, "the plan is not the one that the parent cosigned")
    require(
        head.phase in ("open", "stopped") or head.usable,
        "the parent's block has no round and no model to use",
    )
    return proof, head, plan, read_state(parts[0])


def followed(proof: HeadProof, head: Head) -> Followed:
    handovers = tuple(handover.digest for handover in proof.handovers)
    root = Checkpoint.of(proof.note).root.hex()
    return Followed(block=head.number, root=root, training=head.training, handovers=handovers)


def plan_under(parent: Plan, offers: Mapping[str, Schema], smallest_block: int) -> Plan:
    """Return the region's plan, which has the parent's inputs, classes and network, and its own sites."""
    offers = {site: offers[site] for site in sorted(offers) if offers[site].rows}
    features, sensor_of = set(parent.features), {}
    for site, offer in offers.items():
        sensor = tuple(feature.name for feature in union([offer.features]))
        require(
            sensor in parent.sensors
            and features.issuperset(offer.features)
            and set(parent.classes).issuperset(offer.labels)
            and offer.sequences >= parent.sequences,
            f"the parent's plan has no place for what {site} offers",
        )
        sensor_of[site] = parent.sensors.index(sensor)
    return parent.model_copy(
        update={
            "sensor_of": sensor_of,
            "rows": {site: min(offer.rows, 2**53 - 1) for site, offer in offers.items()},
            "smallest_block": smallest_block,
            "regions": {},
            "continued": False,
            "left_out": (),
            "parent": parent.content.decode(),
        }
    )


def check_algorithm(plan: Plan) -> None:
    """Refuse an algorithm under which a region could not work out its own update from its sum."""
    algorithm = algorithm_of(plan)
    corrects = algorithm.correction(plan, algorithm.start(plan, np.zeros(plan.size, np.float32)))
    require(
        plan.layout.segments is plan.blocks and bool(corrects) == algorithm.running_totals,
        f"regions cannot pass on the updates of {plan.training.strategy}; choose another strategy",
    )


def first_state(plan: Plan, like: State) -> State:
    """Return a state with the weights and round of `like`, and with empty running totals."""
    return replace(algorithm_of(plan).start(plan, like.weights), round=like.round)


def take_over(
    run: TrainingState, own: State, proof: HeadProof, head: Head, plan: Plan, state: State
) -> TrainingState:
    """Move the training to the parent's block. Weights that only this region's sites hold stay its own."""

    def taken(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
        return theirs if plan.shared.all() else np.where(plan.shared, theirs, ours)

    own = State(
        state.round, taken(state.weights, own.weights), taken(state.moments, own.moments), own.carried
    )
    # Sites are corrected towards the mean of all regions. What is kept for each site is the region's own.
    means = {
        name: taken(state.carried[name], ours)
        for name, ours in own.carried.items()
        if ours.shape == (plan.size,) and not state.candidates
    }
    served = replace(own, carried={**own.carried, **means}, candidates=state.candidates)
    last_sum = run.following.last_sum if run.following else None
    return replace(
        run,
        snapshot=Snapshot(run.plan, served),
        following=Following(proof, head, plan, own, last_sum),
        round=head.round,
        stop=head.stop,
    )


def with_parent_plan(chain: Chain, parent: Plan, head: Head, state: State) -> tuple[TrainingState, State]:
    """Return the training and the region's own state under the parent's latest plan.

    That plan changes when the parent has its statistics, and when it restarts.
    """
    run, before = chain.run, chain.following
    if parent.digest == before.plan.digest:
        return run, before.own
    new_restarts = parent.restarts - before.plan.restarts
    changes = {"parent": parent.content.decode(), "sums": parent.sums}
    counts = {"candidate": parent.candidate, "restarts": run.plan.restarts + new_restarts}
    plan = run.plan.model_copy(update=changes | counts)
    if not new_restarts:
        return replace(run, snapshot=Snapshot(plan, run.snapshot.state)), before.own
    own = first_state(plan, state)
    usual = weights.usual_weights(chain.rules, run.schedule, plan)
    return replace(
        _reset_sums(run, plan, own), cohort=None, usual=usual, began=head.round - state.round - 1
    ), own


def without_leavers(chain: Chain, run: TrainingState) -> tuple[TrainingState, str] | None:
    """Drop the sites that must leave a region, and return the training with the reason.

    It returns None if none must leave. One site must not restart all regions, so its own region keeps its
    cohort and adds everything up anew, as in a warm start. A site that leaves takes its group along. If no
    group is left, the region asks the parent to begin again.
    """
    leaving = restarts.leavers(chain, run, run.plan.training.absence_limit)
    if not leaving:
        return None
    reason = ", ".join(f"{site} {why}" for site, why in leaving.items())[:1000]
    run = replace(run, dropped=run.dropped.union(leaving))
    staying = [site for site in run.plan.sites if site not in leaving]
    if len(set(staying) - run.barred) < chain.rules.cohort:
        return replace(run, stop="void", message=f"too few sites are left, since {reason}"), reason
    plan = run.plan.model_copy(
        update={
            "rows": {site: run.plan.rows[site] for site in staying},
            "sensor_of": {site: run.plan.sensor_of[site] for site in staying},
            "restarts": run.plan.restarts + 1,
        }
    )
    own = first_state(plan, chain.following.own)
    return replace(_reset_sums(run, plan, own), following=replace(chain.following, own=own)), reason


def _reset_sums(run: TrainingState, plan: Plan, state: State) -> TrainingState:
    """Forget all that was summed. The reputations and the privacy spent stay."""
    return replace(
        run,
        snapshot=Snapshot(plan, state),
        starts={},
        summed_in={},
        counted=(),
        missed={},
        blocked={},
        assignments={},
        best=None,
        evaluated=None,
    )

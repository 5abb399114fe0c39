"""A region: a federation whose coordinator is one site of its parent, and sends the sums that it accepts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from fedids.core.errors import FedidsError
from fedids.core.records import Record, Refused, join, require, split
from fedids.core.storage import write_file
from fedids.features.inputs import Floats, union
from fedids.federation import messages
from fedids.federation.coordinator import Coordinator, Observer
from fedids.federation.policy import Policy
from fedids.federation.site import Delivery, Extension, Site
from fedids.learning.algorithm import LocalRound, algorithm_of
from fedids.learning.learner import Judgement, Update
from fedids.learning.learner_state import LearnerState
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan, Region, Schema, make_plan
from fedids.learning.privacy.accounting import BudgetSpent
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.ledger import entries
from fedids.ledger.chain import Chain, RegionSum
from fedids.ledger.charter import DEFAULT_DEFENCE, Schedule
from fedids.ledger.contracts import cohorts, judgements, regions
from fedids.ledger.entries import Head, Offered
from fedids.ledger.proofs import HeadProof
from fedids.secagg import ring
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Signed

_OFFERS_FILE = "offers"
_MOMENT = 5.0  # seconds
_NONE = np.zeros(0, np.intp)
_NO_ROWS = Examples(np.zeros((0, 0), np.float32), _NONE, np.zeros(0, np.int16), 0, _NONE, _NONE)


class RegionLearner:
    """Runs a region's federation in step with its parent's.

    Its ledger says how far it has come, so a request that is repeated after a crash goes on from there.
    """

    def __init__(
        self, folder: Path, coordinator: Coordinator, schedule: Schedule, observer: Observer | None
    ) -> None:
        self.name = Identity.load(folder).name
        self._offers_file, self._coordinator = folder / _OFFERS_FILE, coordinator
        self._schedule, self._observer = schedule, observer
        self._memory = LearnerState()
        self._spent: float | None = None

    @property
    def _chain(self) -> Chain:
        return self._coordinator.chain

    def schema(self, training: Training, *, investigation: bool = False) -> Schema:
        self.close()
        try:
            self._schedule.check_in_region()
            self._coordinator.approvals_of(training, self._schedule)
            signed, _ = self._coordinator.invite(training, investigation=investigation)
            offers = {one.sender: one.read(Offered) for one in signed}
            schemas = {site: offered.data for site, offered in offers.items() if offered.data.rows}
            self._chain.rules.check_site_count(len(schemas))
            plan = make_plan(training, schemas, self._chain.rules.cohort)
        except FedidsError as error:
            raise Refused(str(error)) from None
        write_file(self._offers_file, join(one.to_bytes() for one in signed))
        self._note_spent(training, [offers[site].spent or 0 for site in schemas])
        return Schema(
            features=plan.features,
            rows=sum(plan.rows.values()),
            sequences=plan.sequences,
            labels=tuple(sorted({label for schema in schemas.values() for label in schema.labels})),
            region=self._describe(plan),
        )

    def _describe(self, plan: Plan) -> Region:
        chain, holders = self._chain, dict.fromkeys((f.name for f in union([plan.features])), 0)
        for sensor in plan.sensor_of.values():
            for name in plan.sensors[sensor]:
                holders[name] += 1
        shared = tuple(name for name, count in holders.items() if count >= plan.smallest_block)
        require(shared, f"no feature is common to {plan.smallest_block} of its sites")
        lost_a_site = chain.followed and not chain.continuation
        unsuited = (
            chain.cohort and cohorts.apply_to(chain.rules, plan) and not cohorts.suits(chain.cohort, plan)
        )
        return Region(
            sites=len(plan.sites),
            typical_rows=median_low(plan.rows.values()),
            sensors=plan.sensors,
            shared=shared,
            afresh=bool(lost_a_site or unsuited),
        )

    def run_round(self, proof: HeadProof, head: Head, plan: Plan, state: State) -> None:
        """Run the region's round for the parent's open round.

        Afterwards the region has a sum or is `stranded`. Otherwise this raises `Refused`.
        """
        self._resume(head)
        if not self._follows(head):
            self.close()
            require(self._offers_file.exists(), "the region has lost its sites' offers")
            offers = tuple(map(Signed.from_bytes, split(self._offers_file.read_bytes())))
            self._open(proof, plan, state, offers)
        elif self._chain.phase == "waiting" and not self._answers(head) and self._is_new(head, plan):
            self._relay(proof, plan, state)
        while self._chain.phase not in ("waiting", "closed"):
            self._coordinator.step(self._observer)
        # Keepers hold a round's uploads until they hear that it has ended.
        self._coordinator.keeper_client.poll(messages.CatchUp(note=self._coordinator.ledger.note), _MOMENT)
        run = self._chain.run
        self._note_spent(plan.training, list(run.spent.values()))
        if not self._answers(head) and not self.stranded:
            if run.stop == "budget":
                raise BudgetSpent(run.message)
            summary = entries.Outcome.from_bytes(self._coordinator.ledger.outcome).summary
            raise Refused(
                f"the region has no sum: {run.message or (summary and summary.void) or 'it is late'}"
            )

    def vote(self, proof: HeadProof, head: Head, plan: Plan, state: State) -> Judgement | None:
        """Close the region's training, and return its sites' combined judgement if they judged this model."""
        self._resume()
        if self._follows(head) and self._chain.phase == "waiting" and head.phase == "stopped":
            self._relay(proof, plan, state)
        self.close()
        if not self._follows(head):
            return None
        self._note_spent(plan.training, list(self._chain.run.spent.values()))
        followed = self._chain.following.head
        was_offered = followed.phase == "stopped" and followed.state == head.state
        return judgements.of_region(self._chain.run) if was_offered else None

    def take_model(self, delivery: Delivery) -> None:
        """Put the parent's finished model on the region's ledger, from where the sites can be given it."""
        self.close()
        if not self._follows(delivery.head):
            self._open(delivery.proof, delivery.plan, delivery.state, ())
        elif not self._chain.following.head.usable:
            self._relay(delivery.proof, delivery.plan, delivery.state)

    def close(self) -> None:
        self._resume()
        while self._coordinator.under_way:
            self._coordinator.step(self._observer)

    def _resume(self, wanted: Head | None = None) -> None:
        """Finish what a crash left half done. An open round is given up, unless it is the `wanted` one."""
        while self._coordinator.ledger.promised or self._chain.phase in ("committed", "judged"):
            self._coordinator.step(self._observer)
        if self._chain.phase == "open" and not (
            wanted and self._follows(wanted) and self._chain.round == wanted.round
        ):
            self._coordinator.keeper_client.agree(entries.Void(reason="the parent has gone on without it"))

    def _follows(self, head: Head) -> bool:
        return self._chain.followed is not None and self._chain.followed.training == head.training

    @property
    def stranded(self) -> bool:
        return self._chain.phase == "waiting" and bool(self._chain.round) and self._chain.run.stranded

    def _is_new(self, head: Head, plan: Plan) -> bool:
        """Tell whether the parent's round is one that the region has not run.

        Round 0, which sums the statistics, keeps its number when it is repeated.
        """
        if self.stranded and plan.restarts == self._chain.following.plan.restarts:
            return False
        return head.round > self._chain.round or (
            not head.round and head.number > self._chain.following.head.number
        )

    def _answers(self, head: Head) -> bool:
        """Tell whether the region's last sum answers this block.

        A parent whose round was void asks again about the same model, and gets the same sum.
        """
        summed = self._chain.following.last_sum
        return summed is not None and (summed.head.plan, summed.head.state) == (head.plan, head.state)

    def _open(self, proof: HeadProof, plan: Plan, state: State, offers: tuple[Signed, ...]) -> None:
        opening = entries.Opening(
            settings=plan.training,
            schedule=self._schedule,
            offers=offers,
            warm_start=None,
            approvals=self._coordinator.approvals_of(plan.training, self._schedule),
            parent=proof.model_dump_json(),
        )
        self._coordinator.link.reset_meters()
        self._coordinator.keeper_client.agree(opening, regions.pack(plan, state, with_plan=True))

    def _relay(self, proof: HeadProof, plan: Plan, state: State) -> None:
        data = regions.pack(plan, state, with_plan=plan != self._chain.following.plan)
        self._coordinator.link.reset_meters()
        self._coordinator.keeper_client.agree(entries.Relay(parent=proof.model_dump_json()), data)

    @property
    def last_sum(self) -> RegionSum:
        summed = self._chain.following.last_sum
        assert summed  # `run_round` has seen to it
        return summed

    def statistics(self, plan: Plan) -> NDArray[np.int64]:
        return self._chain.run.plan.statistics_layout.sums(ring.unpack(self.last_sum.total))

    def train(self, plan: Plan, state: State) -> Update:
        if self.stranded:
            return Update(np.zeros(plan.size, np.float32), np.zeros(3))
        summed, own = self.last_sum, self._chain.run.plan
        layout, total = replace(own.layout, withheld=summed.withheld), ring.unpack(summed.total)
        if plan.training.algorithm.running_totals:
            vector = self._change_of_total(plan, state)
        else:
            vector = plan.bounded(self.name, state.round, layout.mean(total, summed.weights))
        return Update(vector, np.array(layout.counts(total)), lambda: summed.quality)

    def _change_of_total(self, plan: Plan, state: State) -> Floats:
        """Return the update of a site whose gradient is the mean of the region's control variates.

        That is the mean update when all sites are summed. It also makes up for whatever the parent missed.
        """
        algorithm, chain = algorithm_of(plan), self._chain
        theirs, ours = (
            algorithm.correction(plan, state),
            algorithm.correction(chain.run.plan, chain.following.own),
        )
        assert theirs  # the parent's contract has checked the algorithm
        assert ours

        def descend(offset: Floats | None, _: object) -> Floats:
            # Just after a reset the region has no total, and leaves the parent's as it is.
            gradient = theirs.vector if self.last_sum.reset or offset is None else ours.vector + offset
            return plan.bounded(self.name, state.round, np.float32(-theirs.distance) * gradient)

        if self._memory.plan != plan.digest:
            self._memory = LearnerState(plan=plan.digest)
        memory = self._memory
        vector = algorithm.update(
            LocalRound(self.name, plan, state, state.weights, _NO_ROWS, memory, descend)
        )
        memory.round, memory.credit = max(memory.round, state.round), 0.0
        return vector

    def settle(self, credit: float, round_number: int) -> None:
        if credit and round_number > max(self._memory.round, self._memory.summed_in):
            self._memory.credit, self._memory.summed_in = credit, round_number

    def spent(self) -> float | None:
        """Return the most privacy that any of the region's sites has spent."""
        return self._spent

    def _note_spent(self, training: Training, claims: list[float]) -> None:
        # An honest site stays within the budget. Another must not get the region refused by claiming more.
        if training.epsilon is not None:
            self._spent = max(
                self._spent or 0, min(training.epsilon, max([0, *claims, *self._chain.spent.values()]))
            )

    def snapshot(self) -> bytes:
        spent = {} if self._spent is None else {"spent": np.array([self._spent])}
        return replace(self._memory, carried={**self._memory.carried, **spent}).to_bytes()

    def restore(self, snapshot: bytes) -> None:
        self._memory = LearnerState.from_bytes(snapshot)
        spent = self._memory.carried.pop("spent", None)
        self._spent = None if spent is None else float(spent[0])


class RegionSite(Site):
    """A region in the role of one site of its parent. Its judgement combines those of its own sites."""

    def __init__(
        self,
        folder: Path,
        coordinator: Coordinator,
        schedule: Schedule,
        observer: Observer | None = None,
        on_model: Callable[[], object] = lambda: None,
        extensions: Mapping[type[Record], Extension] | None = None,
        *,
        durable: bool = True,
    ) -> None:
        """`folder` holds the region's keys in the parent.

        `on_model` is called when there is a model to hand out.
        """
        parent = coordinator.charter.parent_charter
        require(parent, "this federation was founded without a parent")
        assert parent
        self.region = RegionLearner(folder, coordinator, schedule, observer)

        def take(delivery: Delivery) -> None:
            self.region.take_model(delivery)
            on_model()

        # Its own sites consent for themselves.
        policy = Policy(region=True, accepted_defence=DEFAULT_DEFENCE)
        super().__init__(folder, parent, self.region, policy, take, extensions, durable=durable)

    def _upload(self, request: messages.Train, head: Head, plan: Plan, state: State) -> bytes:
        self.region.run_round(request.proof, head, plan, state)
        return super()._upload(request, head, plan, state)

    def _is_steady(self, head: Head, update: Update) -> bool:
        return not self.region.stranded and self.region.last_sum.steady

    def _asks_to_restart(self) -> bool:
        return self.region.stranded

    def _schema(self, invite: messages.Invite) -> Schema:
        return self.region.schema(invite.settings, investigation=invite.investigation)

    def _vote(self, proof: HeadProof, head: Head, plan: Plan, state: State) -> Judgement | None:
        return self.region.vote(proof, head, plan, state)

"""The site role. It trains only from a cosigned round, and stores what it will send before it sends it."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedids.core.records import Record, Refused, digest, require
from fedids.core.times import DAY
from fedids.federation import messages
from fedids.federation.messages import Behind, Credential, Declined, Done, Message
from fedids.federation.policy import Policy
from fedids.federation.restored import site as restored
from fedids.federation.restored.mark import Restoration
from fedids.federation.restored.messages import Restored, ResumeSite
from fedids.federation.site_state import SiteState
from fedids.learning.learner import Judgement, Judging, Learner, Update, Validating
from fedids.learning.plan.planning import Plan, Schema
from fedids.learning.privacy.accounting import BudgetSpent
from fedids.learning.rounds import Diverged
from fedids.learning.state import State, read_state
from fedids.ledger import merkle
from fedids.ledger.charter import Charter
from fedids.ledger.contracts import cohorts
from fedids.ledger.entries import Assignment, Head, Offered, Spent, Upload
from fedids.ledger.notes import Checkpoint
from fedids.ledger.proofs import HeadProof
from fedids.secagg import masks
from fedids.secagg.identity import Identity, PublicKeys


@dataclass(frozen=True)
class Delivery:
    """A finished model, which the keepers have just confirmed as the newest.

    If the site's `judgement` has an objection, it keeps its last model.
    """

    plan: Plan
    state: State
    head: Head
    signed_at: int  # Unix time
    proof: HeadProof
    judgement: Judgement = field(default_factory=Judgement)


Extension = Callable[["Site", Any], Record]


class Site:
    def __init__(
        self,
        folder: Path,
        charter: Charter,
        learner: Learner,
        policy: Policy | None = None,
        on_model: Callable[[Delivery], None] | None = None,
        extensions: Mapping[type[Record], Extension] | None = None,
        *,
        durable: bool = True,
    ) -> None:
        """`folder` holds the site's keys. `on_model` may be called again for the same model after a crash."""
        self.folder, self._founding, self.learner = folder, charter, learner
        self.identity = Identity.load(folder)
        self._policy, self._on_model = policy or Policy(), on_model
        self._extensions = {kind.__name__: (kind, handler) for kind, handler in (extensions or {}).items()}
        self._lock = threading.Lock()
        self._state = SiteState(folder, learner, durable)
        self._restoration = Restoration(folder)

    @property
    def charter(self) -> Charter:
        """The charter with the latest keepers that this site has seen."""
        handovers = self._state.memory.handovers
        return self._founding.with_keepers(handovers[-1].keepers) if handovers else self._founding

    @property
    def objection(self) -> str:
        """The site's reason to object to the last model that it judged, if it had one."""
        return self._state.memory.judgement.objection

    def handle(self, message: bytes) -> bytes:
        return messages.answer(message, self.identity, self.charter, self._respond)

    def member(self, credential: Credential) -> PublicKeys:
        """Return another site's public keys, if a ledger that is no older than any seen here lists them."""
        head, checkpoint = self._verify(credential.proof)
        require(
            checkpoint.size >= self._state.memory.size, "the credential is older than the ledger seen before"
        )
        credential.place.verify(credential.party.to_bytes(), head.members)
        return credential.party

    def _verify(self, proof: HeadProof) -> tuple[Head, Checkpoint]:
        """Verify a proof and remember its handovers, so that replaced keepers are never trusted
        here again.
        """
        head, checkpoint, _ = proof.verify(self._founding)
        with self._lock:
            known = [handover.digest for handover in self._state.memory.handovers]
            shown = [handover.digest for handover in proof.handovers]
            require(shown[: len(known)] == known, "the request is older than the keepers seen before")
            if shown != known:
                self._state.remember(handovers=proof.handovers)
                self._state.store()
        return head, checkpoint

    def _respond(self, request: Message) -> bytes:
        signed = request.signed
        if self._restoration.pending and signed.kind != ResumeSite.__name__:
            return self._reply(0, Restored(nonce=self._restoration.nonce, size=self._state.memory.size))
        if signed.kind in self._extensions:
            extension, handler = self._extensions[signed.kind]
            return self._reply(signed.round, handler(self, signed.read(extension)))
        require(signed.kind in _STEPS, f"this site does not take {signed.kind} messages")
        kind, step = _STEPS[signed.kind]
        body = signed.read(kind)
        head, checkpoint = self._verify(body.proof)
        with self._lock:
            seen = self._state.memory
            require(checkpoint.size >= seen.size, "the request is older than the ledger seen before")
            if seen.size:
                if body.proof.since != seen.size and checkpoint.size > seen.size:
                    return self._behind(head)
                path = body.proof.consistency if checkpoint.size > seen.size else ()
                merkle.verify_consistency(seen.size, checkpoint.size, path, seen.root, checkpoint.root)
            self._state.remember(size=checkpoint.size, root=checkpoint.root)
            return step(self, body, head, request.attachments)

    def _resume(self, request: ResumeSite, head: Head, _: tuple[bytes, ...]) -> bytes:
        restored.resume(
            self._restoration, request, self.charter, self.identity.name, self._state, self.learner
        )
        return self._reply(head.round, Done())

    def _offer(self, invite: messages.Invite, head: Head, _: tuple[bytes, ...]) -> bytes:
        require(head.phase in ("idle", "closed"), "a training is under way")
        self._policy.check(self.charter, invite.settings)
        self._policy.check_consent(self.charter, head, invite.investigation)
        try:
            invite.settings.check_parts()
        except ValueError as error:
            raise Refused(str(error)) from None
        number, settings = head.training + 1, invite.settings.digest
        self._check_pace(number)

        def offer() -> bytes:
            brought = self._policy.limited(self.charter.rules, invite.settings, self._schema(invite))
            spent = self.learner.spent()
            return self._reply(0, Offered(training=number, settings=settings, data=brought, spent=spent))

        # The site's data may have changed since the last invitation. Only offers that cost budget repeat.
        if stored := self._state.answer:
            last = messages.peek(stored)
            if invite.settings.epsilon is None or last.kind != "Offered" or not last.read(Offered).data.rows:
                self._state.remember(question="")
        return self._once(f"offer {number} {settings}", offer)

    def _schema(self, invite: messages.Invite) -> Schema:
        return self.learner.schema(invite.settings)

    def _check_pace(self, training: int) -> None:
        now, most = time.time(), self._policy.trainings_per_day
        joined = {number: at for number, at in self._state.memory.joined if now - at < DAY}
        joined[training] = now
        require(most is None or len(joined) <= most, f"this site's policy allows {most} trainings a day")
        self._state.remember(joined=tuple(joined.items()))

    def _train(self, request: messages.Train, head: Head, attachments: tuple[bytes, ...]) -> bytes:
        require(head.phase == "open", "no round is open")
        require(request.assignment.site == self.identity.name, "the assignment is another site's")
        request.place.verify(request.assignment.to_bytes(), head.roster)
        received = self._receive(request.proof, head, attachments)
        if received is None:
            return self._behind(head)
        plan, state = received
        self._policy.check_plan(self.charter, plan, self.identity.name)
        self._policy.check_consent(self.charter, head, bool(plan.candidate))
        return self._once(
            f"train {head.training} {head.round}", lambda: self._upload(request, head, plan, state)
        )

    def _upload(self, request: messages.Train, head: Head, plan: Plan, state: State) -> bytes:
        name, layout, quality = self.identity.name, plan.layout if head.round else plan.statistics_layout, 1.0
        steady = False
        if layout.statistics:
            words = layout.encode_statistics(name, self.learner.statistics(plan))
        else:
            self._settle(request.assignment, head, plan, state)
            update = self.learner.train(plan, state)
            steady = self._is_steady(head, update)
            words = layout.encode_update(name, update.vector, update.counts, plan.bound(name, state.round))
            if head.weighs_quality:
                quality = float(update.quality())
                require(0 <= quality <= 1, "the update's quality is not between 0 and 1")
        context = masks.context_of(self.charter.id, head.round, head.state or "", name)
        masked = masks.mask(words, self.charter.seed_holders, context)
        upload = Upload(
            training=head.training,
            model=head.state or "",
            vector=digest(masked.vector),
            seeds=masked.seed_hashes,
            quality=quality,
            steady=steady,
            afresh=self._asks_to_restart(),
            spent=self.learner.spent(),
        )
        return self._reply(head.round, upload, masked.vector, *masked.sealed)

    def _asks_to_restart(self) -> bool:
        return False

    def _is_steady(self, head: Head, update: Update) -> bool:
        before = self._state.memory.validation
        self._state.remember(validation=before.after(head, update.counts))
        return self._state.memory.validation.is_steady(before, head)

    def _settle(self, assignment: Assignment, head: Head, plan: Plan, state: State) -> None:
        memory = self._state.memory
        last = None if assignment.trained_in is None else (head.training, assignment.trained_in)
        if last and plan.training.algorithm.running_totals and cohorts.apply_to(self.charter.rules, plan):
            # Its next change would repeat what the total already holds, and so show it.
            require(last in (memory.unsettled, memory.settled), "it does not remember its last summed update")
        if memory.unsettled:
            summed = memory.unsettled == last
            self.learner.settle(
                assignment.credit if summed else 0.0, assignment.summed_into if summed else state.round
            )
        self._state.remember(unsettled=(head.training, head.round), settled=last)

    def _account(self, request: messages.Account, head: Head, attachments: tuple[bytes, ...]) -> bytes:
        received = self._receive(request.proof, head, attachments)
        if received is None:
            return self._behind(head)
        vote = self._vote(request.proof, head, *received)
        said = vote or Judgement()
        account = Spent(
            training=head.training,
            spent=self.learner.spent(),
            model=head.state if vote else None,
            worse=bool(said.objection),
            objected_to=said.objected_to,
            refused=said.refused,
        )
        return self._reply(head.round, account)

    def _vote(self, proof: HeadProof, head: Head, plan: Plan, state: State) -> Judgement | None:
        """Return the judgement that the site signs, or None if it gives none.

        It gives none before the training has stopped. A round's model may come on offer later, and the
        coordinator could then pass an early answer off as the site's consent.
        """
        if head.phase != "stopped" or (plan.candidate and not self._policy.investigates(self.charter)):
            return None
        return self._judgement(head, plan, state)

    def _judgement(self, head: Head, plan: Plan, state: State) -> Judgement:
        if self._state.memory.judged != head.state:
            self._state.remember(judged=head.state, judgement=self._judge(head, plan, state))
        return self._state.memory.judgement

    def _judge(self, head: Head, plan: Plan, state: State) -> Judgement:
        learner, validation = self.learner, self._state.memory.validation
        if self.identity.name not in plan.rows or head.stop not in ("rounds", "tolerance"):
            return Judgement()
        if (
            not plan.candidate
            and validation.best(head)
            and isinstance(learner, Validating)
            and validation.is_worse(head, plan, learner.validation_counts(plan, state))
        ):
            return Judgement("it is clearly less accurate here than an earlier round's model")
        if (plan.size_limit or plan.candidate) and isinstance(learner, Judging):
            return learner.judge(plan, state)
        return Judgement()

    def _challenge(self, _: messages.Announce, head: Head, __: tuple[bytes, ...]) -> bytes:
        require(head.usable, "no finished model is on the ledger")
        if self._state.memory.delivered >= head.training:
            return self._reply(head.round, Done())
        nonce = secrets.token_hex(32)
        self._state.remember(challenge=nonce)
        self._state.store()
        return self._reply(head.round, messages.Challenge(nonce=nonce))

    def _take_model(self, finish: messages.Finish, head: Head, attachments: tuple[bytes, ...]) -> bytes:
        require(head.usable, "no finished model is on the ledger")
        if self._state.memory.delivered < head.training:
            self._check_newest(finish)
            received = self._receive(finish.proof, head, attachments)
            if received is None:
                return self._behind(head)
            if self._on_model:
                proof, judgement = finish.proof, self._judgement(head, *received)
                _, _, signed_at = proof.verify_parent(self._founding) or proof.verify(self._founding)
                self._on_model(Delivery(*received, head, signed_at, proof, judgement))
            self._state.remember(delivered=head.training, challenge=None)
            self._state.store()
        return self._reply(head.round, Done())

    def _check_newest(self, finish: messages.Finish) -> None:
        require(self._state.memory.challenge, "the model was not announced")
        keepers = self.charter.keepers_by_name
        for signed in finish.attestations:
            require(signed.sender in keepers, f"{signed.sender} is not a keeper")
            signed.verify(keepers[signed.sender], self.charter.id)
            attested = signed.read(messages.Attested)
            require(
                attested.root == self._state.memory.root.hex(),
                "the keepers have a newer ledger than this model's",
            )
            finish.place.verify((self._state.memory.challenge or "").encode(), attested.challenges)
        require(
            len({signed.sender for signed in finish.attestations}) >= self.charter.quorum,
            "too few keepers confirm that this model is the newest",
        )

    def _receive(
        self, proof: HeadProof, head: Head, attachments: tuple[bytes, ...]
    ) -> tuple[Plan, State] | None:
        """Return the cosigned plan and state, or None if the plan is neither held nor attached."""
        require(attachments and digest(attachments[0]) == head.state, "the model is not the cosigned one")
        plan = self._state.plan
        if plan is None or plan.digest != head.plan:
            if len(attachments) < 2:
                return None
            require(digest(attachments[1]) == head.plan, "the plan is not the cosigned one")
            plan = self._state.keep_plan(attachments[1])
        state = read_state(attachments[0])
        if above := proof.verify_parent(self._founding):
            # The region's keepers have checked this, and a site need not take their word.
            top = plan.parent_plan or plan
            require(top.model_hash(state.all_weights) == above[0].model, "the weights are not the parent's")
        return plan, state

    def _once(self, question: str, work: Callable[[], bytes]) -> bytes:
        return self._state.once(question, lambda: self._or_decline(work))

    def _or_decline(self, work: Callable[[], bytes]) -> bytes:
        """Do the work, or decline with a fixed reason.

        The learner's own errors could quote the site's data.
        """
        try:
            return work()
        except BudgetSpent:
            return self._reply(0, Declined(reason="its privacy budget is spent", cause="budget"))
        except Diverged:
            return self._reply(0, Declined(reason="its training diverged; lower learning_rate"))
        except Refused as error:
            return self._reply(0, Declined(reason=str(error)))

    def _behind(self, head: Head) -> bytes:
        plan = self._state.plan.digest if self._state.plan else None
        return self._reply(head.round, Behind(size=self._state.memory.size, plan=plan))

    def _reply(self, round: int, body: Record, *attachments: bytes) -> bytes:
        return messages.reply(self.identity, self.charter, round, body, *attachments)


_STEPS: dict[
    str, tuple[type[messages.SiteRequest], Callable[[Site, Any, Head, tuple[bytes, ...]], bytes]]
] = {
    "Invite": (messages.Invite, Site._offer),
    "Train": (messages.Train, Site._train),
    "Account": (messages.Account, Site._account),
    "Announce": (messages.Announce, Site._challenge),
    "Finish": (messages.Finish, Site._take_model),
    "ResumeSite": (ResumeSite, Site._resume),
}

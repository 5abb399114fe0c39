"""The coordinator role, and the round loop. The ledger says which step is next, so any start is a resumption."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedids.errors import FedidsError
from fedids.federation import messages
from fedids.federation.council import Council, Stalled
from fedids.federation.gathering import Gatherer
from fedids.federation.history import Measures, RoundRecord, read_rounds, record_of
from fedids.federation.link import Answers, Link, Patience, three_attempts
from fedids.federation.transport import Transport
from fedids.federation.uploads import vector_of
from fedids.learning.plan import Plan
from fedids.learning.rounds import start
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.models.model import Model
from fedids.trust import entries, ring
from fedids.trust.chain import Chain
from fedids.trust.charter import Charter, Schedule
from fedids.trust.entries import Head, Offered, Outcome, Stop
from fedids.trust.identity import Card, Identity
from fedids.trust.ledger import Ledger
from fedids.trust.merkle import Tree
from fedids.trust.proofs import Inclusion
from fedids.trust.records import Record, Refused, require
from fedids.trust.robust import RULES
from fedids.trust.signed import Signed
from fedids.trust.sketches import joint_key
from fedids.trust.store import LEDGER_FILE

Observer = Callable[[RoundRecord], None]


@dataclass(frozen=True)
class Result:
    """A closed training. Unless it is `usable`, `state` is the last good one and no site is sent it."""

    plan: Plan
    state: State
    stop: Stop
    message: str
    usable: bool
    epsilon: float | None
    rounds: list[RoundRecord]


class Coordinator:
    """Not thread-safe: call it between trainings, or from the observer, which runs between rounds."""

    def __init__(
        self,
        folder: Path,
        charter: Charter,
        transport: Transport,
        *,
        ledger: Path | None = None,
        patience: Patience = three_attempts,
        keeper_timeout: float = 60,
        site_timeout: float = 600,
    ) -> None:
        """`folder` holds the coordinator's keys. `site_timeout` is for everything but training."""
        self.charter, self.identity = charter, Identity.load(folder)
        require(self.identity.card == charter.coordinator, f"the keys in {folder} are not the coordinator's")
        self.ledger = Ledger(ledger or folder / LEDGER_FILE, charter)
        self.link = Link(self.identity, self.ledger, transport, patience)
        self.council = Council(self.link, folder, keeper_timeout)
        self.gatherer = Gatherer(self.link, site_timeout)
        self._site_timeout = site_timeout

    @property
    def chain(self) -> Chain:
        return self.ledger.chain

    @property
    def under_way(self) -> bool:
        """Whether a training has been opened, or proposed, and not closed."""
        latest = self.ledger.promised.chain if self.ledger.promised else self.chain
        return not {self.chain.phase, latest.phase} <= {"idle", "closed"}

    def close(self) -> None:
        self.ledger.store.close()

    def found(self, sites: Iterable[Card]) -> None:
        """Agree the first block, unless that has been done."""
        if not len(self.ledger) and not self._propose_again():
            pledges = {card.name: card.pledge for card in self.charter.keepers}
            draws = self.council.draws(pledges) if self.charter.seed is None else {}
            self.council.agree(entries.Founding(charter=self.charter, sites=tuple(sites), draws=draws))

    def change(self, action: Literal["enrol", "revoke"], card: Card, approvals: Iterable[Signed]) -> None:
        """A revoked site is out from the next round. An enrolled one takes part from the next training."""
        self._propose_again()
        self.council.agree(entries.Membership(action=action, card=card, approvals=tuple(approvals)))
        self.council.inform()

    def train(
        self,
        training: Training,
        schedule: Schedule,
        earlier: Model | None = None,
        observer: Observer | None = None,
    ) -> Result:
        """Finish the training that is under way, with the settings that it began with, or else run a new one."""
        if not self.under_way:
            self._propose_again()
            self._open(training, schedule, earlier)
        self.link.reset_meters()
        while self.under_way:
            self.step(observer)
        self.deliver()
        return self.result()

    def step(self, observer: Observer | None = None) -> None:
        """Agree the next block of the training that is under way."""
        if not self._propose_again():
            steps = {"open": self._commit, "committed": self._judge, "judged": self._aggregate}
            steps.get(self.chain.phase, self._close)()
        summary = Outcome.from_bytes(self.ledger.outcome).summary
        if summary:
            measures = self._measures()
            self.ledger.store.set_measures(len(self.ledger) - 1, measures.to_bytes())
            if observer and summary.round:
                observer(record_of(self.chain.training, summary, measures))
            self.link.reset_meters()

    def result(self) -> Result:
        """The last training, once it has closed."""
        run, head = self.chain.run, Head.from_bytes(self.ledger.head)
        if self.chain.phase != "closed" or run.stop is None:
            raise FedidsError("the training has not finished; resume it")
        rounds = [
            record for record in read_rounds(self.ledger.store.path) if record.training == head.training
        ]
        return Result(run.plan, run.snapshot.state, run.stop, run.message, head.usable, run.epsilon, rounds)

    def continuation(self) -> Model | None:
        """The model that the next training may start from, as `earlier`."""
        return (
            self.chain.run.plan.model(self.chain.run.snapshot.state.weights)
            if self.chain.continuation
            else None
        )

    def deliver(self) -> list[str]:
        """Send the finished model to every member that lacks it. Returns those that still do."""
        self.council.inform()
        if not Head.from_bytes(self.ledger.head).usable:
            return []
        answers = self.gatherer.ask_all(
            "Announce", lambda _, proof: messages.Announce(proof=proof), lambda _: True
        )
        if challenges := answers.of(messages.Challenge):
            tree = Tree(challenge.nonce.encode() for challenge in challenges.values())
            places = {site: Inclusion.of(tree, at) for at, site in enumerate(challenges)}
            attest = messages.Attest(note=self.ledger.note, challenges=tree.root().hex())
            attested = tuple(m.signed for m in self.council.ask(attest, messages.Attested).messages.values())
            finished = self.gatherer.ask(
                challenges,
                lambda site, proof: messages.Finish(proof=proof, attestations=attested, place=places[site]),
                with_model=True,
            )
            answers.update(finished)
        return sorted(self.chain.members.cards.keys() - answers.of(messages.Done).keys())

    def ask(self, requests: Mapping[str, Record]) -> Answers:
        """Send sites messages that their extensions handle."""
        signed = {site: self.link.request(site, body) for site, body in requests.items()}
        return self.link.exchange(signed, self._site_timeout)

    def credential(self, site: str) -> messages.Credential:
        members = self.chain.members
        card = members.card(site)
        return messages.Credential(
            proof=self.ledger.prove(0), card=card, place=Inclusion.of(members.tree, members.places[site])
        )

    def _propose_again(self) -> bool:
        """Keepers may have signed the block that was stored before a crash, so no other can take its place."""
        promised = self.ledger.promised
        # Verdicts and sums need the keepers' shares again, and their own steps come to the same block.
        if promised is None or Head.from_bytes(promised.block.head).kind in ("Verdicts", "Aggregation"):
            return False
        self.council.propose(promised)
        return True

    def _open(self, training: Training, schedule: Schedule, earlier: Model | None) -> None:
        rules, members = self.charter.rules, self.chain.members.cards
        schedule.check(rules, training)
        rules.check_site_count(len(members))

        def enough(answers: Answers) -> bool:
            return sum(offered.offer.rows > 0 for offered in answers.of(Offered).values()) >= rules.cohort

        answers = self.gatherer.ask_all(
            "Invite", lambda _, proof: messages.Invite(proof=proof, settings=training), enough
        )
        if not enough(answers) and len(answers.messages) < len(members):
            raise FedidsError(
                f"training needs {rules.cohort} sites, and too few joined ({answers.explain(members)})"
            )
        offers = tuple(answers.messages[site].signed for site in sorted(answers.of(Offered)))
        described, weights = entries.Earlier.of(earlier) if earlier else (None, b"")
        opening = entries.Opening(settings=training, schedule=schedule, offers=offers, earlier=described)
        draft = self.ledger.draft(opening, weights)
        if earlier:
            start(draft.chain.run.plan, 0, earlier)  # refuses a scaling that the block would not record
        self.council.propose(draft)

    def _commit(self) -> None:
        """Steps 1 and 2: sites train from the cosigned round, and their commitments go on the ledger."""
        chain, gathered = self.chain, self.gatherer.gather()
        answers, pledges = gathered.answers, dict[str, str]()
        if len(answers.messages) >= chain.needed:
            pledges, unfit = self.council.deliver(answers.messages)
            for site, reason in unfit.items():
                answers.refuse(site, Refused(reason))
        refused = {site: declined.reason[:300] for site, declined in sorted(answers.refusals.items())}
        spent = {site for site, declined in answers.refusals.items() if declined.cause == "budget"}
        if len(answers.messages) >= chain.needed:
            uploads = tuple(answers.messages[site].signed for site in sorted(answers.messages))
            entry = entries.Commitments(
                uploads=uploads, pledges=pledges, waited=gathered.waited, refused=refused
            )
            self.council.agree(entry)
        elif chain.run.plan.training.epsilon and spent and len(chain.sample.keys() - spent) < chain.needed:
            self._close()
        else:
            reason = f"{len(answers.messages)} of the {chain.needed} updates needed came in"
            if missing := answers.explain(chain.sample):
                reason += f" ({missing})"
            self.council.agree(entries.Void(reason=reason, waited=gathered.waited, refused=refused))

    def _judge(self) -> None:
        """Steps 3 and 4: the keepers draw a projection and unmask the sketches, and the contract screens them."""
        chain = self.chain
        try:
            pledges = chain.progress.entry.pledges
            draws = self.council.draws(pledges)
            require(draws.keys() == pledges.keys(), f"{', '.join(pledges.keys() - draws)} revealed no draw")
            sketches, shares = self._sketches(draws)
        except Refused as error:
            if self.ledger.promised:
                raise Stalled(f"round {chain.round} cannot be judged: {error}") from None
            self.council.agree(entries.Void(reason=str(error)))
        else:
            self.council.agree(entries.Verdicts(draws=draws), sketches, shares)

    def _sketches(self, draws: dict[str, bytes]) -> tuple[bytes, list[Signed]]:
        layout, sites = self.chain.run.layout, self.chain.progress.uploads
        if self.charter.rules.secure:
            measure = messages.Measure(note=self.ledger.note, draws=draws)
            return self.council.unmask(measure, len(sites) * math.prod(layout.sketch_shape))
        return ring.pack(layout.sketch(self._vectors(sites), joint_key(self.ledger.root, draws))), []

    def _aggregate(self) -> None:
        """Steps 5 and 6: the keepers release the masks' sum, check the result, and cosign the new model."""
        chain = self.chain
        if not self.charter.rules.secure:
            self.council.agree(entries.Aggregation(), ring.pack(self._plain_sum()))
            return
        try:
            release = messages.Release(note=self.ledger.note)
            total, shares = self.council.unmask(release, chain.run.layout.sum_length)
        except Refused as error:
            raise Stalled(
                f"round {chain.round} cannot be completed: {error}. Mend it and start again."
            ) from None
        self.council.agree(entries.Aggregation(), total, shares)

    def _plain_sum(self) -> ring.Words:
        rules, layout, weights = self.charter.rules, self.chain.run.layout, self.chain.progress.weights
        total = layout.add_up(self._vectors(weights), weights)
        if rules.defence in RULES:
            for number, weight in enumerate(layout.weight_totals(weights)[: len(layout.blocks)]):
                if weight:
                    rows = layout.block_rows(self._vectors(weights), number)
                    layout.set_block(
                        total, number, RULES[rules.defence](rows, rules.assumed_attackers), weight
                    )
        return total

    def _close(self) -> None:
        run, accounts = self.chain.run, []
        if run.plan.training.epsilon is not None:
            # An update that came too late for its round has still spent budget.
            sites = [site for site in run.plan.sites if site in self.chain.members.cards]
            answers = self.gatherer.ask(sites, lambda _, proof: messages.Account(proof=proof))
            current = (
                s
                for s, account in answers.of(entries.Spent).items()
                if account.training == self.chain.training
            )
            accounts = [answers.messages[site].signed for site in current]
        self.council.agree(entries.Closing(spent=tuple(accounts)))

    def _vectors(self, sites: Iterable[str]) -> Iterable[tuple[str, ring.Words]]:
        return ((site, vector_of(self.council.upload(site))) for site in sites)

    def _measures(self) -> Measures:
        keepers, link = self.charter.keeper_cards, self.link
        up = [size for name, size in link.received.items() if name not in keepers]
        return Measures(
            seconds=time.perf_counter() - link.began,
            bytes_up=sum(up),
            bytes_down=sum(size for name, size in link.sent.items() if name not in keepers),
            largest_upload=max(up, default=0),
            keeper_bytes=sum(link.sent[name] + link.received[name] for name in keepers),
        )

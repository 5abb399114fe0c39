"""The coordinator role and its round loop.

The ledger says which step is next, so the coordinator resumes after any crash just by starting again.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.records import Record, Refused, require
from fedids.federation import messages
from fedids.federation.collection import Collector
from fedids.federation.history import Measures, RoundRecord, read_rounds, record_of
from fedids.federation.keeper_client import KeeperClient
from fedids.federation.link import Answers, Link, RetryPolicy, three_attempts
from fedids.federation.restored.coordinator import Restorer
from fedids.federation.shared_model import shared_model
from fedids.federation.steps import Steps
from fedids.federation.transports import Transport
from fedids.learning.plan.admission import unfit
from fedids.learning.plan.planning import Plan, Schema, make_plan
from fedids.learning.rounds import start
from fedids.learning.settings import Training
from fedids.learning.state import State
from fedids.ledger import entries
from fedids.ledger.chain import Chain, fingerprint
from fedids.ledger.charter import Charter, Schedule, Terms
from fedids.ledger.contracts import cohorts, investigations, openings
from fedids.ledger.entries import Head, Offered, Outcome, Stop
from fedids.ledger.ledger import Ledger
from fedids.ledger.merkle import Tree
from fedids.ledger.proofs import Inclusion
from fedids.ledger.store import LEDGER_FILE
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

_log = logging.getLogger("fedids")

Observer = Callable[[RoundRecord], None]
Approvals = Callable[[entries.Proposal | entries.Investigation], tuple[Signed, ...]]


@dataclass(frozen=True)
class Result:
    """The result of a closed training.

    If it is not `usable`, `state` is the last good one, and no site gets it.
    """

    plan: Plan
    state: State
    stop: Stop
    message: str
    usable: bool
    epsilon: float | None
    rounds: list[RoundRecord]
    head: Head
    judged: entries.Judged | None
    left_out: Mapping[int, tuple[str, ...]]
    """In an investigation, these are the sites that each candidate was trained without."""

    @property
    def model(self) -> Model:
        return shared_model(self.plan, self.state, self.head)


class Coordinator:
    """Orders a federation's blocks and relays its messages.

    It is not thread-safe. Call it between trainings, or from the observer, which runs between rounds.
    """

    def __init__(
        self,
        folder: Path,
        charter: Charter,
        transport: Transport,
        *,
        ledger: Path | None = None,
        retry: RetryPolicy = three_attempts,
        approvals: Approvals = lambda _: (),
        keeper_timeout: float = 60,
        site_timeout: float = 600,
        durable: bool = True,
    ) -> None:
        """`folder` holds the coordinator's keys. `site_timeout` is for everything but training.

        `approvals` finds what the keepers' operators have signed for a change of settings, or for an
        investigation.
        """
        self.identity = Identity.load(folder)
        require(
            self.identity.public == charter.coordinator, f"the keys in {folder} are not the coordinator's"
        )
        self.ledger = Ledger(ledger or folder / LEDGER_FILE, charter, durable=durable)
        self.link = Link(self.identity, self.ledger, transport, retry)
        self.keeper_client = KeeperClient(self.link, folder, keeper_timeout, durable)
        self._restorer = Restorer(folder, self.link, self.keeper_client)
        self.link.resume = self._restorer.resume
        self.collector = Collector(self.link, site_timeout)
        self._steps = Steps(self.ledger, self.keeper_client, self.collector)
        self._site_timeout, self.approvals = site_timeout, approvals

    @property
    def chain(self) -> Chain:
        return self.ledger.chain

    @property
    def charter(self) -> Charter:
        return self.chain.charter

    @property
    def under_way(self) -> bool:
        """Whether a training has been opened, or proposed, and not closed."""
        latest = self.ledger.promised.chain if self.ledger.promised else self.chain
        return not {self.chain.phase, latest.phase} <= {"idle", "closed"}

    def close(self) -> None:
        self.ledger.store.close()

    def found(self, sites: Iterable[PublicKeys]) -> None:
        """Agree the first block, unless that has been done. After a restore, first catch up."""
        self._restorer.catch_up()
        if not len(self.ledger) and not self._propose_again():
            commitments = {party.name: party.commitment for party in self.charter.keepers}
            reveals = self.keeper_client.reveals(commitments) if self.charter.seed is None else {}
            self.keeper_client.agree(
                entries.Founding(charter=self.charter, sites=tuple(sites), reveals=reveals)
            )

    def amend(self, entry: entries.Amendment) -> None:
        """Put an amendment on the ledger.

        A revoked site is out from the next round. An enrolled one takes part from the next training.
        """
        self._propose_again()
        self.keeper_client.agree(entry)
        self.keeper_client.inform()

    def train(
        self,
        training: Training,
        schedule: Schedule,
        earlier: Model | None = None,
        observer: Observer | None = None,
        investigation: entries.Investigation | None = None,
    ) -> Result:
        """Finish the training that is under way, with the settings that it began with, or run a new one."""
        if not self.under_way:
            self._propose_again()
            self.begin(training, schedule, earlier, investigation)
        self.link.reset_meters()
        while self.under_way:
            self.step(observer)
        self.deliver()
        return self.result()

    def begin(
        self,
        training: Training,
        schedule: Schedule,
        earlier: Model | None = None,
        investigation: entries.Investigation | None = None,
    ) -> str:
        """Collect the sites' schemas, agree the block that opens a training, and say who is left out and why.

        The training starts from fresh weights if it cannot go on from the federation's `earlier` model.
        """
        approvals = self.approvals_of(training, schedule)
        offers, left_out = self.invite(training, investigation=bool(investigation))
        schemas = {signed.sender: signed.read(Offered).data for signed in offers}
        training_sites = sum(schema.rows > 0 for schema in schemas.values())
        if investigation or openings.investigates(self.chain.rules, training, training_sites):
            earlier = None
        if (
            earlier
            and not self.chain.rules.outside_models
            and not self._can_go_on(training, schemas, earlier)
        ):
            earlier = None
        described, weights = entries.WarmStart.of(earlier) if earlier else (None, b"")
        opening = entries.Opening(
            settings=training,
            schedule=schedule,
            offers=offers,
            warm_start=described,
            approvals=approvals,
            investigation=investigation,
        )
        draft = self.ledger.draft(opening, weights)
        if earlier:
            start(draft.chain.run.plan, 0, earlier)  # refuses a scaling that the block would not record
        self.keeper_client.propose(draft)
        return left_out

    def investigation(self) -> entries.Investigation:
        """Return the keepers' permission to investigate the last training, or raise an error that says why
        not.
        """
        wanted = entries.Investigation(training=self.chain.training, note=self.ledger.note)
        approved = wanted.model_copy(update={"approvals": self.approvals(wanted)})
        investigations.check_approved(self.chain, approved)
        return approved

    def approvals_of(self, training: Training, schedule: Schedule) -> tuple[Signed, ...]:
        """Return the approvals that an opening with these settings must quote.

        Raise an error if any are lacking.
        """
        schedule.check(self.chain.rules, training)
        terms = Terms(training=training, schedule=schedule)
        proposal = self.chain.proposal(terms)
        approvals = self.approvals(proposal) if proposal else ()
        openings.check_terms(self.chain, terms, approvals)
        return approvals

    def invite(self, training: Training, *, investigation: bool = False) -> tuple[tuple[Signed, ...], str]:
        """Return the signed schemas that the next training can take, and text that says who is left out and
        why.
        """
        rules, members = self.chain.rules, self.chain.members.sites
        rules.check_site_count(len(members))

        def fewest(answers: Answers) -> int:
            schemas = {site: offered.data for site, offered in answers.of(Offered).items()}
            # A region is left out of a candidate as a whole, so it needs no site to spare.
            least = investigations.fewest_sites(rules) if investigation and not self.charter.parent else 0
            return max(least, openings.fewest_sites(self.chain, training, schemas))

        def enough(answers: Answers) -> bool:
            """Drop the answers that the contract would refuse, and tell whether enough are left.

            Otherwise one site could keep the rest from training.
            """
            for site, offered in answers.of(Offered).items():
                try:
                    openings.check_offer(self.chain, training, site, offered)
                except Refused as error:
                    answers.refuse(site, error)
            return sum(offered.data.rows > 0 for offered in answers.of(Offered).values()) >= fewest(answers)

        answers = self.collector.ask_all(
            "Invite",
            lambda _, proof: messages.Invite(proof=proof, settings=training, investigation=investigation),
            enough,
        )
        if not enough(answers) and len(answers.messages) < len(members):
            needed = f"{fewest(answers)} {'regions' if rules.regions else 'sites'}"
            raise FedidsError(f"training needs {needed}, and too few joined ({answers.explain(members)})")
        schemas = {site: offered.data for site, offered in answers.of(Offered).items()}
        for site, reason in unfit(training, schemas, rules.cohort).items():
            answers.refuse(site, Refused(reason))
            del schemas[site]
        return tuple(answers.messages[site].signed for site in sorted(schemas)), answers.explain(members)

    def step(self, observer: Observer | None = None) -> None:
        """Agree the next block of the training that is under way."""
        if not self._propose_again():
            self._steps.take_next()
        summary = Outcome.from_bytes(self.ledger.outcome).summary
        if summary:
            measures = self._measures()
            self.ledger.store.set_measures(len(self.ledger) - 1, measures.to_bytes())
            if observer and summary.round:
                observer(record_of(self.chain.training, summary, measures))
            self.link.reset_meters()

    def result(self) -> Result:
        """Return the result of the last training, which must have closed."""
        run, head = self.chain.run, Head.from_bytes(self.ledger.head)
        if self.chain.phase != "closed" or run.stop is None:
            raise FedidsError("the training has not finished; resume it")
        rounds = [
            record for record in read_rounds(self.ledger.store.path) if record.training == head.training
        ]
        left_out = {number: candidate.left_out for number, candidate in run.candidates.items()}
        return Result(
            run.plan,
            run.snapshot.state,
            run.stop,
            run.message,
            head.usable,
            run.epsilon,
            rounds,
            head,
            run.judged,
            left_out,
        )

    def continuation(self, saved: Path | None = None) -> Model | None:
        """Return the model that the next training may start from, if there is one.

        The ledger has only the hash of a model from before an upgrade, so that one is read from `saved`.
        """
        chain = self.chain
        if chain.continuation and chain.latest:
            return chain.latest.plan.model(chain.latest.snapshot.state.weights)
        model = load_model(saved) if chain.continuation and saved and saved.exists() else None
        return model if model and fingerprint(*entries.WarmStart.of(model)) == chain.continuation else None

    def deliver(self) -> list[str]:
        """Send the finished model to every member that lacks it, and return those that still lack it."""
        self.keeper_client.inform()
        if not Head.from_bytes(self.ledger.head).usable:
            return []
        answers = self.collector.ask_all(
            "Announce", lambda _, proof: messages.Announce(proof=proof), lambda _: True
        )
        if challenges := answers.of(messages.Challenge):
            tree = Tree(challenge.nonce.encode() for challenge in challenges.values())
            places = {site: Inclusion.of(tree, at) for at, site in enumerate(challenges)}
            attest = messages.Attest(note=self.ledger.note, challenges=tree.root().hex())
            attested = tuple(
                m.signed for m in self.keeper_client.ask(attest, messages.Attested).messages.values()
            )
            finished = self.collector.ask(
                challenges,
                lambda site, proof: messages.Finish(proof=proof, attestations=attested, place=places[site]),
                with_model=True,
            )
            answers.update(finished)
        return sorted(self.chain.members.sites.keys() - answers.of(messages.Done).keys())

    def ask(self, requests: Mapping[str, Record]) -> Answers:
        """Send sites messages that their extensions handle."""
        signed = {site: self.link.request(site, body) for site, body in requests.items()}
        return self.link.exchange(signed, self._site_timeout)

    def credential(self, site: str) -> messages.Credential:
        members = self.chain.members
        party = members.keys_of(site)
        return messages.Credential(
            proof=self.ledger.prove(0), party=party, place=Inclusion.of(members.tree, members.places[site])
        )

    def _can_go_on(self, training: Training, schemas: Mapping[str, Schema], earlier: Model) -> bool:
        chain = self.chain
        try:
            plan = make_plan(training, schemas, chain.rules.cohort, earlier)
            start(plan, 0, earlier)
        except FedidsError as error:
            obstacle = str(error)
        else:
            if training.epsilon is not None and not chain.private:
                obstacle = "epsilon would not cover what the last model has learned"
            elif changed := [name for name, offer in schemas.items() if offer.region and offer.region.afresh]:
                obstacle = f"the sites of {changed[0]} have changed"
            elif (
                chain.cohort
                and cohorts.apply_to(chain.rules, plan)
                and not cohorts.suits(chain.cohort, plan, openings.fewest_sites(chain, training, schemas))
            ):
                obstacle = (
                    "the sites or their features have changed, which the last model's sums would expose"
                )
            else:
                return True
        _log.warning("training %d starts from fresh weights: %s", chain.training + 1, obstacle)
        return False

    def _propose_again(self) -> bool:
        """Propose the block that was stored before a crash, and tell whether there was one.

        Keepers may have signed it, so no other block can take its place.
        """
        promised = self.ledger.promised
        # Verdicts and sums need the keepers' shares again, and their own steps come to the same block.
        if promised is None or Head.from_bytes(promised.block.head).kind in ("Verdicts", "Aggregation"):
            return False
        self.keeper_client.propose(promised)
        return True

    def _measures(self) -> Measures:
        keepers, link = self.charter.keepers_by_name, self.link
        up = [size for name, size in link.received.items() if name not in keepers]
        return Measures(
            seconds=time.perf_counter() - link.began,
            bytes_up=sum(up),
            bytes_down=sum(size for name, size in link.sent.items() if name not in keepers),
            largest_upload=max(up, default=0),
            keeper_bytes=sum(link.sent[name] + link.received[name] for name in keepers),
        )

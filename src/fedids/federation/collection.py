"""How the coordinator asks the sites for their schemas and uploads, and sends them the finished model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from fedids.core.records import Record, Refused
from fedids.federation import messages, uploads
from fedids.federation.link import Answers, Link, Wait
from fedids.federation.messages import Behind, Message
from fedids.ledger.contracts import rounds
from fedids.ledger.proofs import HeadProof, Inclusion

MakeRequest = Callable[[str, HeadProof], Record]


@dataclass(frozen=True)
class Collected:
    answers: Answers
    """Every message here is an upload that the open round may take."""
    waited: float


class Collector:
    def __init__(self, link: Link, timeout: float) -> None:
        self._link, self._ledger, self._timeout = link, link.ledger, timeout
        # What each site is believed to hold. A site that holds something else says so, and is asked again.
        self._known: dict[str, Behind] = {}
        self._in_flight: set[str] = set()
        self._corrected: set[str] = set()

    def ask(self, sites: Iterable[str], make: MakeRequest, *, with_model: bool = False) -> Answers:
        return self._exchange(list(sites), make, with_model, self._timeout)

    def ask_all(
        self, step: str, make: MakeRequest, enough: Callable[[Answers], bool], *, with_model: bool = False
    ) -> Answers:
        """Ask every member, and ask the silent ones again for as long as the retry policy says."""
        answers, silent = Answers({}, {}), list(self._ledger.chain.members.sites)
        for attempt in count(1):
            answers.update(self.ask(silent, make, with_model=with_model))
            silent = _silent(silent, answers)
            if not silent or not self._link.retry(Wait(step, tuple(silent), not enough(answers), attempt)):
                break
        return answers

    def collect(self) -> Collected:
        """Gather the open round's uploads until the deadline or, if it is asynchronous, until its buffer is
        full.
        """
        chain, clock = self._ledger.chain, self._link.transport.now
        schedule, began = chain.run.schedule, clock()
        buffer = chain.buffer
        answers, wanted = Answers({}, {}), buffer or chain.needed
        self._corrected.clear()

        def left() -> float | None:
            return schedule.deadline and max(0.0, schedule.deadline - (clock() - began))

        def short() -> int:
            # A barred site's update would be excluded, so it does not help to fill the round.
            present = answers.messages.keys() - chain.run.barred
            return max(wanted - len(present), min(1, chain.rules.cohort - len(chain.run.summable(present))))

        for attempt in count(1):
            idle = [
                site for site in _silent(chain.sample, answers) if not buffer or site not in self._in_flight
            ]
            if buffer:
                self._send(idle)
                while self._in_flight and short() > 0 and left() != 0:
                    self._take(answers, self._receive(min(short(), len(self._in_flight)), left()))
            else:
                self._take(answers, self._exchange(idle, self._train, True, left()))
            silent = tuple(_silent(chain.sample, answers))
            essential, filled = len(answers.messages) < chain.needed, short() <= 0 < chain.round
            if not silent or left() == 0 or (filled and buffer):
                break
            # A site is worth waiting for if it would be out of later rounds, or would silence its group.
            present = answers.messages.keys() & chain.run.in_cohort
            filled = filled and not chain.founding and len(chain.run.summable(present)) == len(present)
            if not self._link.retry(Wait("Train", silent, essential, attempt, filled)):
                break
        waited = clock() - began
        return Collected(answers, min(waited, schedule.deadline or waited))

    def _train(self, site: str, proof: HeadProof) -> Record:
        chain = self._ledger.chain
        place = Inclusion.of(chain.roster, chain.sample[site])
        return messages.Train(proof=proof, assignment=chain.assignment(site), place=place)

    def _take(self, answers: Answers, arrived: Answers) -> None:
        for site, message in list(arrived.messages.items()):
            try:
                self._check(message)
            except Refused as error:
                arrived.refuse(site, error)
        answers.update(arrived)

    def _check(self, message: Message) -> None:
        rounds.check_upload(self._ledger.chain, message.signed)
        uploads.check_shape(self._ledger.chain, message)

    def _exchange(
        self, sites: list[str], make: MakeRequest, with_model: bool, timeout: float | None
    ) -> Answers:
        clock = self._link.transport.now
        began, answers = clock(), self._link.exchange(self._requests(sites, make, with_model), timeout)
        behind = self._note_behind(answers)
        if behind:
            # Late answers must not keep these sites out, so they get a moment even when the time is up.
            left = timeout and max(timeout - (clock() - began), min(timeout, 1.0))
            answers.update(self._link.exchange(self._requests(behind, make, with_model), left))
            self._note_behind(answers)
        return answers

    def _send(self, sites: list[str]) -> None:
        self._link.transport.send(self._requests(sites, self._train, True))
        self._in_flight.update(sites)

    def _receive(self, count: int, timeout: float | None) -> Answers:
        ended = self._link.transport.receive(count, timeout)
        self._in_flight -= ended.keys()
        answers = self._link.read(ended)
        # Once a round, or a site that always claimed to be behind could keep the round open.
        behind = (set(self._note_behind(answers)) & self._ledger.chain.sample.keys()) - self._corrected
        self._corrected |= behind
        self._send(sorted(behind))
        return answers

    def _note_behind(self, answers: Answers) -> list[str]:
        behind = answers.of(Behind)
        for site in behind:
            del answers.messages[site]
        self._known |= behind
        return list(behind)

    def _requests(self, sites: list[str], make: MakeRequest, with_model: bool) -> dict[str, bytes]:
        ledger, requests = self._ledger, {}
        proofs: dict[int, HeadProof] = {}
        snapshot = ledger.chain.run.snapshot if with_model else None
        plan = snapshot.plan.to_bytes() if snapshot and sites else b""
        for site in sites:
            known = self._known.get(site, Behind(size=0))
            if known.size not in proofs:
                proofs[known.size] = ledger.prove(known.size)
            attachments = [snapshot.content] if snapshot else []
            if snapshot and known.plan != snapshot.plan.digest:
                attachments.append(plan)
            requests[site] = self._link.request(site, make(site, proofs[known.size]), *attachments)
            self._known[site] = Behind(
                size=len(ledger), plan=snapshot.plan.digest if snapshot else known.plan
            )
        return requests


def _silent(asked: Iterable[str], answers: Answers) -> list[str]:
    return [site for site in asked if site not in answers.messages and site not in answers.refusals]

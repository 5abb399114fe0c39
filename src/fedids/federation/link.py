"""The coordinator's end of a transport. It signs requests, checks answers and counts bytes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from fedids.core.records import Record, Refused, require
from fedids.federation.messages import Declined, Message
from fedids.federation.transports import TimedTransport, Transport
from fedids.federation.transports.background import Background
from fedids.ledger.ledger import Ledger
from fedids.secagg.identity import Identity
from fedids.secagg.signed import Body, Signed


@dataclass(frozen=True)
class Wait:
    """Describes parties that have not answered.

    If they are not `essential`, the work can go on without them.
    """

    step: str
    missing: tuple[str, ...]
    essential: bool
    attempts: int
    filled: bool = False
    """This is true if the round already has enough updates that count."""


# A retry policy tells whether to ask again. It does its own sleeping, and may raise to stop the coordinator.
RetryPolicy = Callable[[Wait], bool]


def three_attempts(wait: Wait) -> bool:
    return wait.attempts < 3 and not wait.filled


@dataclass(frozen=True)
class Answers:
    """The parties' checked answers, and the reasons why others' cannot be used.

    Silent parties are in neither.
    """

    messages: dict[str, Message]
    refusals: dict[str, Declined]

    def of(self, kind: type[Body]) -> dict[str, Body]:
        """Return the answers of one kind. A malformed one becomes a refusal."""
        bodies = {}
        for name, message in list(self.messages.items()):
            if message.signed.kind == kind.__name__:
                try:
                    bodies[name] = message.signed.read(kind)
                except Refused as error:
                    self.refuse(name, error)
        return bodies

    def refuse(self, name: str, error: Refused) -> None:
        self.messages.pop(name, None)
        self.refusals[name] = Declined(reason=str(error)[:1000])

    def update(self, later: "Answers") -> None:
        for name in later.messages.keys() | later.refusals.keys():
            self.messages.pop(name, None)
            self.refusals.pop(name, None)
        self.messages.update(later.messages)
        self.refusals.update(later.refusals)

    def explain(self, asked: Iterable[str]) -> str:
        """Say why some of the `asked` parties are missing, listing together those that have the
        same reason.
        """
        groups: dict[str, list[str]] = {}
        for name in asked:
            if name not in self.messages:
                reason = self.refusals[name].reason if name in self.refusals else "no answer"
                groups.setdefault(reason, []).append(name)
        listed = (
            f"{', '.join(names[:5])}{f' and {len(names) - 5} more' if len(names) > 5 else ''}: {reason}"
            for reason, names in groups.items()
        )
        return "; ".join(listed)[:1500]


class Link:
    def __init__(self, identity: Identity, ledger: Ledger, transport: Transport, retry: RetryPolicy) -> None:
        self.identity, self.ledger, self.retry = identity, ledger, retry
        self.transport = transport if isinstance(transport, TimedTransport) else Background(transport)
        self.sent: Counter[str] = Counter()
        self.received: Counter[str] = Counter()
        self.began = time.perf_counter()
        # This hook deals with parties that were restored from a backup, and may ask them again.
        self.resume: Callable[[Answers, Callable[[Iterable[str]], Answers]], None] = lambda *_: None

    def reset_meters(self) -> None:
        self.sent.clear()
        self.received.clear()
        self.began = time.perf_counter()

    def request(self, name: str, body: Record, *attachments: bytes) -> bytes:
        chain = self.ledger.chain
        signed = Signed.make(self.identity, chain.charter.id, name, chain.round, body)
        content = Message(signed, attachments).to_bytes()
        self.sent[name] += len(content)
        return content

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> Answers:
        answers = self.read(self.transport.exchange(requests, timeout) if requests else {})
        self.resume(answers, lambda names: self.exchange({name: requests[name] for name in names}, timeout))
        return answers

    def read(self, replies: Mapping[str, bytes | None]) -> Answers:
        chain, answers = self.ledger.chain, Answers({}, {})
        for name in sorted(replies):
            if (content := replies[name]) is None:
                continue
            self.received[name] += len(content)
            try:
                message = Message.from_bytes(content)
                sender = chain.charter.keepers_by_name.get(name) or chain.members.keys_of(name)
                message.signed.verify(sender, chain.charter.id)
                require(message.signed.recipient == self.identity.name, "the answer is for someone else")
                answers.messages[name] = message
            except Refused as error:
                answers.refuse(name, error)
        for name, declined in answers.of(Declined).items():
            del answers.messages[name]
            answers.refusals[name] = declined
        return answers

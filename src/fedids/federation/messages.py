"""What the roles say to one another, and its form on the wire.

A message is a signed statement followed by attachments. Attachments are bulky and unsigned: the reader checks
each against a hash that was signed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from fedids.core.plugins import NotInstalled
from fedids.core.records import Digest, Name, Quoted, Record, Refused, join, require, split
from fedids.learning.settings import Training
from fedids.ledger.charter import VERSION, Charter
from fedids.ledger.entries import Assignment, Reason
from fedids.ledger.proofs import HeadProof, Inclusion
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

_PROTOCOL = b"fedids/"
# More than any batch holds. Without a limit, a run of zeros would be read as millions of empty attachments.
_MOST_PARTS = 1 << 16


@dataclass(frozen=True)
class Message:
    signed: Signed
    attachments: tuple[bytes, ...] = ()

    def to_bytes(self) -> bytes:
        return join([b"%s%d" % (_PROTOCOL, VERSION), self.signed.to_bytes(), *self.attachments])

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """This does not check the signature."""
        signed, parts = peek(content), split(content, most=_MOST_PARTS)
        require(len(parts) < _MOST_PARTS, "the message has too many attachments")
        return cls(signed, tuple(parts[2:]))


def peek(content: bytes) -> Signed:
    """A message's statement, unverified and without its attachments."""
    require(content.startswith(_PROTOCOL, 4), "this is not a fedids message")
    protocol, *rest = split(content, most=2)
    version = protocol.removeprefix(_PROTOCOL)[:8].decode(errors="replace")
    require(
        version == str(VERSION),
        f"version mismatch: the other side speaks protocol {version} and this one {VERSION}. "
        "Install the same fedids release on both.",
    )
    require(rest, "the message is empty")
    return Signed.from_bytes(rest[0])


def kind_of(content: bytes) -> str:
    """What a message claims to be, for a log."""
    try:
        return peek(content).kind
    except Refused:
        return "unreadable"


def answer(content: bytes, me: Identity, charter: Charter, respond: Callable[[Message], bytes]) -> bytes:
    """A site's or keeper's reply: to the coordinator's signed request, and a refusal to anything else."""
    try:
        request = Message.from_bytes(content)
        request.signed.verify(charter.coordinator, charter.id)
        require(request.signed.recipient == me.name, f"the message is for {request.signed.recipient}")
        return respond(request)
    except (Refused, NotInstalled) as error:
        return reply(me, charter, 0, Declined(reason=str(error)[:1000]))


def reply(me: Identity, charter: Charter, round: int, body: Record, *attachments: bytes) -> bytes:
    return Message(Signed.make(me, charter.id, charter.coordinator.name, round, body), attachments).to_bytes()


class Declined(Record):
    reason: Reason
    cause: Literal["refused", "budget"] = "refused"


class Done(Record):
    pass


class Behind(Record):
    """The party lacks something that the request relies on. It has `size` blocks, and a site has `plan`."""

    size: int
    plan: Digest | None = None


# To sites. Each request proves the ledger's last block.


class SiteRequest(Record):
    proof: HeadProof


class Invite(SiteRequest):
    """Answered by Offered."""

    settings: Annotated[Training, Quoted]
    investigation: bool = False


class Train(SiteRequest):
    """With the state and, if the site lacks it, the plan. Answered by Upload, with the masked vector and the
    seeds sealed for each keeper."""

    assignment: Assignment
    place: Inclusion


class Account(SiteRequest):
    """With the final state and, if the site lacks it, the plan. Answered by Spent."""


class Announce(SiteRequest):
    """A training has closed. Answered by Challenge, or by Done if the site has the model."""


class Challenge(Record):
    nonce: Digest


class Finish(SiteRequest):
    """With the state, the plan, and the keepers' word, given after the challenge, that nothing is newer."""

    attestations: tuple[Signed, ...]
    place: Inclusion


class Credential(Record):
    """That public keys are a member's. One site can check another's with it."""

    proof: HeadProof
    party: PublicKeys
    place: Inclusion


# To keepers. Each request carries the ledger's last checkpoint, which is how a keeper learns of it.


class KeeperRequest(Record):
    note: str


class CatchUp(KeeperRequest):
    """With agreed blocks, each as head, entry, data, outcome and checkpoint. Answered by Done."""


class Deliver(KeeperRequest):
    """With sites' uploads. Answered by Receipt."""


class Receipt(Record):
    refused: dict[Name, Reason]
    commitment: Digest


class Propose(KeeperRequest):
    """With a block's entry and data. `shares` are the answers behind the data. Answered by Cosigned."""

    kind: str
    signature: str
    shares: tuple[Signed, ...]


class Cosigned(Record):
    line: str


class Reveal(KeeperRequest):
    """Answered by Revealed."""


class Revealed(Record):
    reveal: bytes


class Measure(KeeperRequest):
    """Answered by Shares: the sketches of the committed uploads' masks."""

    reveals: dict[Name, bytes]


class Square(KeeperRequest):
    """In a blind training, with what `Measure` opened, and the `shares` behind that. Answered by Shares."""

    reveals: dict[Name, bytes]
    shares: tuple[Signed, ...]


class Release(KeeperRequest):
    """Answered by Shares: the weighted sums of the accepted uploads' masks. It names no sites and no weights,
    since a keeper takes those only from its own ledger."""


class Shares(Record):
    """With one attachment for each seed that the keeper holds, in the order of `hashes`."""

    root: Digest
    hashes: dict[int, Digest]


class Attest(KeeperRequest):
    """Answered by Attested. `challenges` is the root of a tree of sites' nonces."""

    challenges: Digest


class Attested(Record):
    root: Digest
    challenges: Digest

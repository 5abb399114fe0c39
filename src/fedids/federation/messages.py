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
        """Read a message, without checking its signature."""
        signed, parts = peek(content), split(content, most=_MOST_PARTS)
        require(len(parts) < _MOST_PARTS, "the message has too many attachments")
        return cls(signed, tuple(parts[2:]))


def peek(content: bytes) -> Signed:
    """Read a message's statement without its attachments, and without checking its signature."""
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
    """Return the kind that a message claims to be, for a log."""
    try:
        return peek(content).kind
    except Refused:
        return "unreadable"


def answer(content: bytes, me: Identity, charter: Charter, respond: Callable[[Message], bytes]) -> bytes:
    """Reply to a request with `respond` if the coordinator signed it for this party, and
    otherwise decline.
    """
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
    """The party lacks something that the request relies on.

    It has `size` blocks and, if it is a site, `plan`.
    """

    size: int
    plan: Digest | None = None


# These messages go to sites and back. Each request proves the ledger's last block.


class SiteRequest(Record):
    proof: HeadProof


class Invite(SiteRequest):
    """Invites a site to a training. It answers with `Offered`."""

    settings: Annotated[Training, Quoted]
    investigation: bool = False


class Train(SiteRequest):
    """Asks a site for its update. The state is attached, and so is the plan if the site lacks it.

    The site answers with `Upload`, and attaches the masked vector and the seeds sealed for each keeper.
    """

    assignment: Assignment
    place: Inclusion


class Account(SiteRequest):
    """Asks a site to judge the final model, which is attached as in `Train`. It answers with `Spent`."""


class Announce(SiteRequest):
    """Tells a site that a training has closed. It answers with `Challenge`, or `Done` if it has the model."""


class Challenge(Record):
    nonce: Digest


class Finish(SiteRequest):
    """Gives a site the finished model, whose state and plan are attached.

    In `attestations` the keepers confirm, after the site's challenge, that their ledger has nothing newer.
    """

    attestations: tuple[Signed, ...]
    place: Inclusion


class Credential(Record):
    """Proves that public keys belong to a member, so that one site can check another's."""

    proof: HeadProof
    party: PublicKeys
    place: Inclusion


# These messages go to keepers and back. A keeper learns the last checkpoint from the `note` of each request.


class KeeperRequest(Record):
    note: str


class CatchUp(KeeperRequest):
    """Gives a keeper the agreed blocks that are attached, with their checkpoints. It answers with `Done`."""


class Deliver(KeeperRequest):
    """Gives a keeper the sites' uploads, which are attached. It answers with `Receipt`."""


class Receipt(Record):
    refused: dict[Name, Reason]
    commitment: Digest


class Propose(KeeperRequest):
    """Asks a keeper to sign the block whose entry and data are attached. It answers with `Cosigned`.

    `shares` are the keepers' answers from which the data was added up.
    """

    kind: str
    signature: str
    shares: tuple[Signed, ...]


class Cosigned(Record):
    line: str


class Reveal(KeeperRequest):
    """Asks a keeper for the random value that it committed to. It answers with `Revealed`."""


class Revealed(Record):
    reveal: bytes


class Measure(KeeperRequest):
    """Asks a keeper for the sketches of the committed uploads' masks. It answers with `Shares`."""

    reveals: dict[Name, bytes]


class Square(KeeperRequest):
    """Asks a keeper for the second step in a blind training's check of sizes. It answers with `Shares`.

    What `Measure` opened is attached, and `shares` are the answers that it was added up from.
    """

    reveals: dict[Name, bytes]
    shares: tuple[Signed, ...]


class Release(KeeperRequest):
    """Asks a keeper for the weighted sums of the accepted uploads' masks. It answers with `Shares`.

    It names no sites and no weights, since a keeper takes those only from its own ledger.
    """


class Shares(Record):
    """A keeper's shares are attached, one for each seed that it holds, in the order of `hashes`."""

    root: Digest
    hashes: dict[int, Digest]


class Attest(KeeperRequest):
    """Asks a keeper to confirm where its ledger ends. It answers with `Attested`.

    `challenges` is the root of a Merkle tree of the sites' nonces.
    """

    challenges: Digest


class Attested(Record):
    root: Digest
    challenges: Digest

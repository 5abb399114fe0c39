"""What a block holds: an entry that the coordinator proposes, the contracts' outcome, and a short head."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints

from fedids.core.records import Digest, Name, Quoted, Record, canonical, digest, formerly, require
from fedids.defence.interface import Reputations, Verdict
from fedids.features.inputs import Feature
from fedids.learning.plan import statistics
from fedids.learning.plan.planning import Schema
from fedids.learning.settings import Training
from fedids.ledger.charter import (
    DEFAULT_DEFENCE,
    SCREENING_DEFENCE,
    VERSION,
    Charter,
    Rules,
    Schedule,
    Terms,
    digest_of,
)
from fedids.models.model import Labels, Model
from fedids.models.networks import Architecture
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

# Reasons reach terminals and logs. The list is fixed, since `isprintable` differs between Python releases.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_MOST_CANDIDATES = 4000

Reason = Annotated[
    str, StringConstraints(max_length=2000), AfterValidator(lambda text: _CONTROLS.sub("?", text))
]
Epsilon = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(ge=0)]
Phase = Literal["idle", "open", "committed", "judged", "waiting", "stopped", "closed"]
Stop = Literal["rounds", "tolerance", "budget", "diverged", "void", "worse", "unjudged"]

# Statements that sites and keepers' operators sign, and that entries quote.


class Approval(Record):
    """A keeper's operator's word for one amendment, whose hash is `subject`."""

    action: Name
    subject: Annotated[Digest, formerly("card")]


class Offered(Record):
    training: int
    settings: Digest
    data: Annotated[Schema, formerly("offer")]
    spent: Epsilon | None


class Upload(Record):
    """A site's commitment to a masked vector. The round that it was trained in is in the signed wrapper."""

    training: int
    model: Digest
    vector: Digest
    seeds: tuple[Digest, ...]
    quality: float = Field(ge=0, le=1)
    steady: bool = False  # whether its own loss has all but stopped changing, if there is a tolerance
    afresh: bool = False  # in place of an update, a region asks for fresh weights
    spent: Epsilon | None


class Spent(Record):
    """A site's last word on a training, with its judgement of the `model` on offer: `worse` is an objection.

    Of an investigation's candidates it names those that it objects to, and those that raise too many false
    alarms there. `refused` is None where it has too little benign traffic to tell.
    """

    training: int
    spent: Epsilon | None
    model: Digest | None = None
    worse: bool = False
    objected_to: tuple[int, ...] = Field((), max_length=_MOST_CANDIDATES)
    refused: tuple[int, ...] | None = Field(None, max_length=_MOST_CANDIDATES)


# Entries.


class Founding(Record):
    charter: Annotated[Charter, Quoted]
    sites: tuple[PublicKeys, ...]
    reveals: Annotated[dict[Name, bytes], formerly("draws")]


class Membership(Record):
    action: Literal["enrol", "revoke"]
    party: Annotated[PublicKeys, formerly("card")]
    approvals: tuple[Signed, ...] = ()

    @property
    def approval(self) -> Approval:
        return Approval(action=self.action, subject=self.party.fingerprint)

    @property
    def purpose(self) -> str:
        return f"{self.action} {self.party.name}"


class Upgrade(Record):
    """From here on the ledger follows a newer version of the contracts, with these thresholds."""

    version: int
    rules: Annotated[Rules, Quoted]
    approvals: tuple[Signed, ...] = ()

    @classmethod
    def of(cls, charter: Charter, *, keep_defence: bool = False) -> Self:
        """To this release's version: the charter's rules, and today's defaults for those that it lacks.

        A federation with the earlier default defence moves to today's, unless it is to keep it.
        """
        moves = charter.rules.defence == SCREENING_DEFENCE and not keep_defence
        rules = charter.rules.model_copy(update={"defence": DEFAULT_DEFENCE} if moves else {})
        return cls(version=VERSION, rules=rules)

    @property
    def approval(self) -> Approval:
        return Approval(action="upgrade", subject=digest(b"%d " % self.version + self.rules.content))

    @property
    def purpose(self) -> str:
        return f"upgrade the ledger to version {self.version}, with the defence {self.rules.defence}"


class Handover(Record):
    """From the next block on, these are the keepers. `previous` is the hash of those that approve it."""

    previous: Digest
    keepers: tuple[PublicKeys, ...] = Field(min_length=3, max_length=16)
    approvals: tuple[Signed, ...] = ()

    @classmethod
    def of(cls, charter: Charter, joining: PublicKeys, leaving: str | None = None) -> Self:
        require(leaving in (None, *charter.keepers_by_name), f"{leaving} is not a keeper")
        keepers = (*(party for party in charter.keepers if party.name != leaving), joining)
        require(len(keepers) <= 16, "a federation has at most 16 keepers")
        return cls(previous=digest_of(charter.keepers), keepers=keepers)

    @classmethod
    def without(cls, charter: Charter, leaving: str) -> Self:
        keepers = tuple(party for party in charter.keepers if party.name != leaving)
        require(
            len(keepers) >= 3,
            f"a federation needs 3 keepers, so {leaving} can only be replaced. The coordinator's operator "
            f"runs: fedids federation invite DIR ORGANISATION --keeper NAME --replace {leaving}",
        )
        return cls(previous=digest_of(charter.keepers), keepers=keepers)

    @property
    def digest(self) -> str:
        return digest(b"".join(party.to_bytes() for party in self.keepers))

    @property
    def approval(self) -> Approval:
        return Approval(action="handover", subject=digest(f"{self.previous} {self.digest}".encode()))

    @property
    def purpose(self) -> str:
        return f"make {', '.join(party.name for party in self.keepers)} the keepers"

    def applied_to(self, charter: Charter) -> Charter:
        require(self.previous == digest_of(charter.keepers), "the keepers have changed since it was approved")
        check_approvals(charter, self)
        return charter.with_keepers(self.keepers)


class Proposal(Record):
    """New settings, in place of those that date from the training `replaces`. It is thus good only once."""

    replaces: int
    terms: Terms
    approvals: tuple[Signed, ...] = ()

    @property
    def approval(self) -> Approval:
        return Approval(action="settings", subject=digest(f"{self.replaces} {self.terms.digest}".encode()))

    @property
    def purpose(self) -> str:
        return "change the training's settings"


class Investigation(Record):
    """Leave to investigate the last training. `note` is the ledger's last checkpoint, which dates it."""

    training: int
    note: str = ""
    approvals: tuple[Signed, ...] = ()

    @property
    def approval(self) -> Approval:
        return Approval(action="investigate", subject=digest(b"%d" % self.training))

    @property
    def purpose(self) -> str:
        return f"investigate training {self.training}"


# The entries that take the approval of a quorum of the keepers' operators.
Amendment = Membership | Upgrade | Handover
Approvable = Amendment | Proposal | Investigation


def approve(keeper: Identity, charter: Charter, amendment: Approvable) -> Signed:
    """No message makes a keeper sign one: its operator does."""
    return Signed.make(keeper, charter.id, charter.coordinator.name, 0, amendment.approval)


def check_approvals(charter: Charter, entry: Approvable) -> None:
    for approval in entry.approvals:
        require(approval.sender in charter.keepers_by_name, f"{approval.sender} is not a keeper")
        approval.verify(charter.keepers_by_name[approval.sender], charter.id)
        require(approval.read(Approval) == entry.approval, f"{approval.sender} approved something else")
    approvers = len({approval.sender for approval in entry.approvals})
    require(
        approvers >= charter.quorum,
        f"to {entry.purpose} takes the approval of {charter.quorum} keepers, and has {approvers}",
    )


class WarmStart(Record):
    """The model that a training starts from. Its weights are the block's data."""

    features: tuple[Feature, ...]
    sensors: tuple[tuple[str, ...], ...]
    classes: tuple[str, ...]
    known_classes: tuple[str, ...]  # only a model of ledger version 1 or 2 has any, and its hash covers them
    labels: Labels
    architecture: Architecture

    @classmethod
    def of(cls, model: Model) -> tuple[Self, bytes]:
        described = {name: getattr(model, name) for name in cls.model_fields if name != "known_classes"}
        known = tuple(model.notes.get("known_classes", ()))
        return cls(**described, known_classes=known), model.weights.astype("<f4").tobytes()

    def model(self, weights: bytes) -> Model:
        require(len(weights) == 4 * self.architecture.size, "the earlier model has the wrong size")
        return Model(
            features=self.features,
            sensors=self.sensors,
            classes=self.classes,
            labels=self.labels,
            architecture=self.architecture,
            scaling=statistics.signed_log(self.features),
            weights=np.frombuffer(weights, "<f4"),
            notes={"known_classes": self.known_classes},
        )


class Opening(Record):
    settings: Annotated[Training, Quoted]
    schedule: Annotated[Schedule, Quoted]
    offers: tuple[Signed, ...]
    warm_start: Annotated[WarmStart | None, formerly("earlier")]
    approvals: tuple[Signed, ...] = ()  # of the settings, if they are not the pinned ones
    parent: str | None = None  # in a region, as in `Relay`
    investigation: Investigation | None = None

    @property
    def terms(self) -> Terms:
        return Terms(training=self.settings, schedule=self.schedule)


class Relay(Record):
    """A region follows the block that `parent` proves. The data is its state, and its plan if new."""

    parent: str


class Commitments(Record):
    uploads: tuple[Signed, ...]
    # Hashes of the keepers' reveals for this round's projection.
    commitments: Annotated[dict[Name, Digest], formerly("pledges")]
    waited: Seconds
    refused: dict[Name, Reason]  # why other sites' answers are not here, in the coordinator's words


class Verdicts(Record):
    """The block's data is the sketches or, in a blind training, what the check of sizes opened."""

    reveals: Annotated[dict[Name, bytes], formerly("draws")]


class Aggregation(Record):
    """The block's data is the accepted uploads' weighted sum."""


class Void(Record):
    reason: Reason
    waited: Seconds = 0.0
    refused: dict[Name, Reason] = Field(default_factory=dict)


class Rejection(Record):
    """These judgements withhold the final model, so the best round's is offered in its place."""

    spent: tuple[Signed, ...]


class Closing(Record):
    spent: tuple[Signed, ...]


Entry = (
    Founding | Amendment | Opening | Relay | Commitments | Verdicts | Aggregation | Void | Rejection | Closing
)

# Outcomes.


class RoundSummary(Record):
    """How a round ended. Round 0 sums the statistics.

    `rows`, `loss` and `accuracy` are of the round's starting model, on the accepted sites' validation rows.
    `clock` adds up the time that rounds have waited for sites. `epsilon` is the most that any site has spent.
    """

    round: int
    accepted: tuple[str, ...]
    excluded: dict[str, str]
    refused: dict[str, str]
    trust: dict[str, float]
    void: str | None
    restart: str | None = None  # why the training begins again, from fresh weights
    waiting: tuple[str, ...] = ()  # passed the defence, but could not be summed without exposing a site
    rows: int = 0
    loss: float | None = None
    accuracy: float | None = None
    clock: float
    epsilon: float | None
    candidate: int = 0  # that it trained, in an investigation


Group = dict[str, int]  # its sites, with their weights


class Cohort(Record):
    """The sites that a model is trained by. See `cohorts`."""

    groups: tuple[Group, ...]
    sensors: dict[str, Digest]  # of each site's features
    aligned: bool  # whether each group has enough holders of every segment, or none


class Pooled(Record):
    """The sites' summed statistics of these features, as in `Plan.sums`. See `pooling`."""

    features: tuple[Feature, ...]
    sums: tuple[float, ...]


class Judged(Record):
    """Of the `sites` that were to judge a model, those that said no and those that said nothing.

    `suspect` is the site that an investigation points to.
    """

    sites: int
    objecting: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()
    suspect: str | None = None


class Tally(Record):
    """How many of a candidate's own sites object to it, and whether most find its false alarms few."""

    objections: int
    admitted: bool


class Review(Record):
    """What judgements leave for the next training."""

    objections: int = 0  # to the last one, if it can be investigated
    investigated_at: int | None = None  # Unix time
    barred: tuple[Name, ...] = ()


class Outcome(Record):
    """What the contracts concluded from an entry."""

    seed: int | None = None
    verdicts: dict[str, Verdict] | None = None
    weights: dict[str, int] | None = None
    reputations: Annotated[Reputations | None, formerly("standing")] = None
    summary: RoundSummary | None = None
    spent: dict[str, float] | None = None
    cohort: Cohort | None = None
    judged: Judged | None = None
    pooled: Pooled | None = None


class Followed(Record):
    """The last block of its parent's ledger that a region has followed."""

    block: int
    root: Digest  # of the parent's ledger up to that block
    training: int
    handovers: tuple[Digest, ...] = ()


class Head(Record):
    """A leaf of the Merkle tree. It is all that a site sees of a block, however many sites there are."""

    number: int
    kind: str
    version: int = 1  # of the contracts that made it
    rules: int = 0  # the number of the block that holds their thresholds
    entry: Digest
    data: Digest
    outcome: Digest
    members: Digest  # the root of a tree of the sites' public keys
    keepers: Digest | None = None  # the hash of their public keys, in order, once there has been a handover
    phase: Phase
    training: int
    round: int = 0
    plan: Digest | None = None
    state: Digest | None = None  # weights, control variate and server moments
    model: Digest | None = None  # Plan.model_hash
    roster: Digest | None = None  # the root of a tree of the open round's assignments
    barred: tuple[Name, ...] = ()  # members that the defence holds not to be in good standing
    weighs_quality: bool = False  # otherwise sites keep their validation quality to themselves
    tolerance: float | None = None
    compared_with: tuple[int, ...] = ()  # the rounds whose starting models the final one must not fall behind
    stop: Stop | None = None
    usable: bool = False  # whether a closed training ended with a model to use
    continuation: Digest | None = None  # the model that the next training may start from
    followed: Followed | None = None
    defence: Name | None = None  # if an upgrade has changed the charter's
    review: Review = Review()
    candidates: dict[int, Tally] = Field(default_factory=dict)  # of an investigation that has closed

    def to_bytes(self) -> bytes:
        return canonical(self)


class Assignment(Record):
    """A site's place in a round, and what became of its last update that was summed."""

    site: Name
    trained_in: int | None = None
    credit: float = 0.0
    summed_into: int = 0

    def to_bytes(self) -> bytes:
        return canonical(self)


@dataclass(frozen=True)
class Block:
    """The bytes as they are hashed and stored."""

    head: bytes
    entry: bytes
    data: bytes
    outcome: bytes
    pruned: bool = False  # this copy no longer has the data, and `data` is empty

    @property
    def parts(self) -> tuple[str, ...]:
        """Those that are here, of the parts whose hashes the head holds."""
        return ("entry", "outcome") if self.pruned else ("entry", "data", "outcome")

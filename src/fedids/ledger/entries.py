"""The parts of a block: the entry that the coordinator proposes, the contracts' outcome, and a short head.

Class and field names here are signed and stored, so they never change. In them, an "offer" is the schema of
the data that a site brings to a training.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints

from fedids.core.records import Digest, Name, Quoted, Record, Refused, canonical, digest, formerly, require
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
    """A keeper's operator approves one amendment, whose hash is `subject`."""

    action: Name
    subject: Annotated[Digest, formerly("card")]


class Offered(Record):
    """A site agrees to the settings of a training, and gives the schema of its data."""

    training: int
    settings: Digest
    data: Annotated[Schema, formerly("offer")]
    spent: Epsilon | None


class Upload(Record):
    """A site commits to a masked vector. The signed wrapper says in which round it was trained."""

    training: int
    model: Digest
    vector: Digest
    seeds: tuple[Digest, ...]
    quality: float = Field(ge=0, le=1)
    steady: bool = False
    """This is true if the training has a tolerance, and the site's own loss has nearly stopped changing."""
    afresh: bool = False
    """A region sets this to ask for fresh weights in place of sending an update."""
    spent: Epsilon | None


class Spent(Record):
    """A site's final account of a training: the privacy that it spent, and its judgement of `model`.

    `worse` is an objection to the model. After an investigation, `objected_to` lists the candidates that the
    site objects to, and `refused` lists those that raise too many false alarms there. `refused` is None if
    the site has too little benign traffic to tell.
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
    """Moves the ledger to a newer version of the contracts, with these rules."""

    version: int
    rules: Annotated[Rules, Quoted]
    approvals: tuple[Signed, ...] = ()

    @classmethod
    def of(cls, charter: Charter, *, keep_defence: bool = False) -> Self:
        """Make the upgrade to this release's version. Rules that the charter lacks get today's defaults.

        A federation with the earlier default defence moves to today's default, unless `keep_defence` is true.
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
    """Names the keepers from the next block on. `previous` is the hash of the keepers that approve it."""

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
    """Proposes new settings, in place of those that the training `replaces` brought in.

    Naming that training means that an approval can be used only once.
    """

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
    """Permits an investigation of the last training. `note` is the last checkpoint, which gives its date."""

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
    """Sign a keeper's approval. Only the keeper's operator causes this, and no message can."""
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
    known_classes: tuple[str, ...]
    """Only a model of ledger version 1 or 2 has any, and its hash covers them."""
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
    """Opens a training, with its settings and the sites' signed schemas."""

    settings: Annotated[Training, Quoted]
    schedule: Annotated[Schedule, Quoted]
    offers: tuple[Signed, ...]
    warm_start: Annotated[WarmStart | None, formerly("earlier")]
    approvals: tuple[Signed, ...] = ()
    """These approve the settings, if they differ from the pinned ones."""
    parent: str | None = None
    """In a region, this proves the parent's block, as in `Relay`."""
    investigation: Investigation | None = None

    @property
    def terms(self) -> Terms:
        return Terms(training=self.settings, schedule=self.schedule)


class Relay(Record):
    """A region follows the parent's block that `parent` proves.

    The block's data is the parent's state, and also its plan if that is new.
    """

    parent: str


class Commitments(Record):
    """Fixes a round's uploads, before the keepers draw the projection that checks them."""

    uploads: tuple[Signed, ...]

    commitments: Annotated[dict[Name, Digest], formerly("pledges")]
    """These are the hashes of the random values that the keepers will reveal for the projection."""
    waited: Seconds
    refused: dict[Name, Reason]
    """The coordinator says here why other sites' answers are left out."""


class Verdicts(Record):
    """Decides which uploads are accepted.

    The block's data is the sketches or, in a blind training, what the check of sizes opened.
    """

    reveals: Annotated[dict[Name, bytes], formerly("draws")]


class Aggregation(Record):
    """Completes a round. The block's data is the weighted sum of the accepted uploads."""


class Void(Record):
    """Gives a round up, and leaves the model unchanged."""

    reason: Reason
    waited: Seconds = 0.0
    refused: dict[Name, Reason] = Field(default_factory=dict)


class Rejection(Record):
    """Quotes judgements that withhold the final model, so that the best round's model is offered instead."""

    spent: tuple[Signed, ...]


class Closing(Record):
    """Closes a training, with the sites' final accounts."""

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
    restart: str | None = None
    """This says why the training begins again from fresh weights, if it does."""
    waiting: tuple[str, ...] = ()
    """These sites passed the defence, but could not be summed without exposing a site."""
    rows: int = 0
    loss: float | None = None
    accuracy: float | None = None
    clock: float
    epsilon: float | None
    candidate: int = 0
    """In an investigation, the round trained this candidate."""


Group = dict[str, int]
"""A group maps the sites that are always summed together to their weights."""


class Cohort(Record):
    """The sites that train one model. See `contracts.cohorts`."""

    groups: tuple[Group, ...]
    sensors: dict[str, Digest]
    """This is the hash of each site's features."""
    aligned: bool
    """This is true if, for every segment, each group has either enough holders or none."""


class Pooled(Record):
    """The sites' summed statistics of these features, as in `Plan.sums`. See `contracts.pooling`."""

    features: tuple[Feature, ...]
    sums: tuple[float, ...]


class Judged(Record):
    """How many `sites` were to judge a model, which of them objected, and which did not answer.

    `suspect` is the site that an investigation points to.
    """

    sites: int
    objecting: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()
    suspect: str | None = None


class CandidateVotes(Record):
    """How many of a candidate's own sites object to it, and whether most sites accept its false alarms."""

    objections: int
    admitted: bool


class Review(Record):
    """What the sites' judgements mean for the next training."""

    objections: int = 0
    """This many sites objected to the last training. It is 0 if that cannot be investigated."""
    investigated_at: int | None = None
    """The last investigation dates from this Unix time."""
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
    root: Digest
    """This is the root of the parent's ledger up to that block."""
    training: int
    handovers: tuple[Digest, ...] = ()


class Head(Record):
    """The summary of a block, which is a leaf of the Merkle tree.

    It is all that a site sees of a block, and its size does not grow with the number of sites.
    """

    number: int
    kind: str
    version: int = 1
    """This version of the contracts made the block."""
    rules: int = 0
    """The block with this number holds the rules that applied."""
    entry: Digest
    data: Digest
    outcome: Digest
    members: Digest
    """This is the root of a Merkle tree of the sites' public keys."""
    keepers: Digest | None = None
    """Once there has been a handover, this is the hash of the keepers' public keys, in order."""
    phase: Phase
    training: int
    round: int = 0
    plan: Digest | None = None
    state: Digest | None = None
    """This is the hash of the weights, the control variate and the server's moments."""
    model: Digest | None = None
    """This is the hash that `Plan.model_hash` gives."""
    roster: Digest | None = None
    """This is the root of a Merkle tree of the open round's assignments."""
    barred: tuple[Name, ...] = ()
    """The defence has barred these members."""
    weighs_quality: bool = False
    """Unless this is true, sites keep their validation quality to themselves."""
    tolerance: float | None = None
    compared_with: tuple[int, ...] = ()
    """The final model must not be clearly worse than the models that these rounds began with."""
    stop: Stop | None = None
    usable: bool = False
    """This is true if a training has closed with a model that sites may use."""
    continuation: Digest | None = None
    """The next training may start from the model with this fingerprint."""
    followed: Followed | None = None
    defence: Name | None = None
    """This is set if an upgrade has replaced the charter's defence."""
    review: Review = Review()
    candidates: dict[int, CandidateVotes] = Field(default_factory=dict)
    """These are the votes on the candidates of an investigation that has closed."""

    def to_bytes(self) -> bytes:
        return canonical(self)


class Assignment(Record):
    """A site's place in a round, and what became of its last update that was summed.

    That update was trained in round `trained_in`, and went into round `summed_into`. `credit` is the weight
    that it got, as a share of the site's usual weight.
    """

    site: Name
    trained_in: int | None = None
    credit: float = 0.0
    summed_into: int = 0

    def to_bytes(self) -> bytes:
        return canonical(self)


@dataclass(frozen=True)
class Block:
    """The four parts of a block, as the bytes that are hashed and stored."""

    head: bytes
    entry: bytes
    data: bytes
    outcome: bytes
    pruned: bool = False
    """If this is true, this copy no longer has the block's data, and `data` is empty."""

    def checked_head(self) -> Head:
        """Read the head, and refuse the block unless its other parts have the hashes that the head holds."""
        try:
            head = Head.from_bytes(self.head)
        except Refused:
            raise Refused("its head cannot be read") from None
        for part in ("entry", "outcome") if self.pruned else ("entry", "data", "outcome"):
            require(digest(getattr(self, part)) == getattr(head, part), f"its {part} has been changed")
        require(not self.pruned or self.is_prunable, "its data is missing, and such data is never pruned")
        return head

    @property
    def is_prunable(self) -> bool:
        """Whether the data is a round's sketches or its sum, or the weights that a region took for it.

        The statistics and an opening's weights are never pruned, since they tie a model file to its training.
        A region receives its parent's statistics with round 1.
        """
        head, summary = Head.from_bytes(self.head), Outcome.from_bytes(self.outcome).summary
        if head.kind == "Relay":
            return head.round > 1
        return head.kind in ("Verdicts", "Aggregation") and bool(summary.round if summary else head.round)

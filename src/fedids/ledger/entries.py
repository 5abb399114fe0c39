"""What a block holds: an entry that the coordinator proposes, the contracts' outcome, and a short head."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints

from fedids.core.records import Digest, Name, Record, formerly, require
from fedids.defence.screening import Standing, Verdict
from fedids.features.inputs import Feature
from fedids.learning import statistics
from fedids.learning.plan import Schema
from fedids.learning.settings import Training
from fedids.ledger.charter import Charter, Schedule
from fedids.models.model import Labels, Model
from fedids.models.networks import Architecture
from fedids.secagg.identity import Identity, PublicKeys
from fedids.secagg.signed import Signed

# Reasons reach terminals and logs. The list is fixed, since `isprintable` differs between Python releases.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

Reason = Annotated[
    str, StringConstraints(max_length=2000), AfterValidator(lambda text: _CONTROLS.sub("?", text))
]
Epsilon = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(ge=0)]
Phase = Literal["idle", "open", "committed", "judged", "stopped", "closed"]
Stop = Literal["rounds", "tolerance", "budget", "diverged", "void"]

# Statements that sites and keepers' operators sign, and that entries quote.


class Approval(Record):
    action: Literal["enrol", "revoke"]
    subject: Annotated[Digest, formerly("card")]


class Offered(Record):
    training: int
    settings: Digest
    offer: Schema
    spent: Epsilon | None


class Upload(Record):
    """A site's commitment to a masked vector. The round that it was trained in is in the signed wrapper."""

    training: int
    model: Digest
    vector: Digest
    seeds: tuple[Digest, ...]
    quality: float = Field(ge=0, le=1)
    spent: Epsilon | None


class Spent(Record):
    training: int
    spent: Epsilon | None


# Entries.


class Founding(Record):
    charter: Charter
    sites: tuple[PublicKeys, ...]
    reveals: Annotated[dict[Name, bytes], formerly("draws")]


class Membership(Record):
    action: Literal["enrol", "revoke"]
    party: Annotated[PublicKeys, formerly("card")]
    approvals: tuple[Signed, ...]


def approve(
    keeper: Identity, charter: Charter, action: Literal["enrol", "revoke"], party: PublicKeys
) -> Signed:
    """A keeper's operator's consent. No message makes a keeper sign one."""
    approval = Approval(action=action, subject=party.fingerprint)
    return Signed.make(keeper, charter.id, charter.coordinator.name, 0, approval)


class WarmStart(Record):
    """The model that a training starts from. Its weights are the block's data."""

    features: tuple[Feature, ...]
    sensors: tuple[tuple[str, ...], ...]
    classes: tuple[str, ...]
    known_classes: tuple[str, ...]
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
    settings: Training
    schedule: Schedule
    offers: tuple[Signed, ...]
    earlier: WarmStart | None


class Commitments(Record):
    uploads: tuple[Signed, ...]
    # Hashes of the keepers' reveals for this round's projection.
    commitments: Annotated[dict[Name, Digest], formerly("pledges")]
    waited: Seconds
    refused: dict[Name, Reason]  # why other sites' answers are not here, in the coordinator's words


class Verdicts(Record):
    """The block's data is the sketches."""

    reveals: Annotated[dict[Name, bytes], formerly("draws")]


class Aggregation(Record):
    """The block's data is the accepted uploads' weighted sum."""


class Void(Record):
    reason: Reason
    waited: Seconds = 0.0
    refused: dict[Name, Reason] = Field(default_factory=dict)


class Closing(Record):
    spent: tuple[Signed, ...]


Entry = Founding | Membership | Opening | Commitments | Verdicts | Aggregation | Void | Closing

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
    rows: int = 0
    loss: float | None = None
    accuracy: float | None = None
    clock: float
    epsilon: float | None


class Outcome(Record):
    """What the contracts concluded from an entry."""

    seed: int | None = None
    verdicts: dict[str, Verdict] | None = None
    weights: dict[str, int] | None = None
    standing: Standing | None = None
    summary: RoundSummary | None = None
    spent: dict[str, float] | None = None


class Head(Record):
    """A leaf of the Merkle tree. It is all that a site sees of a block, however many sites there are."""

    number: int
    kind: str
    entry: Digest
    data: Digest
    outcome: Digest
    members: Digest  # the root of a tree of the sites' public keys
    phase: Phase
    training: int
    round: int = 0
    plan: Digest | None = None
    state: Digest | None = None  # weights, control variate and server moments
    model: Digest | None = None  # Plan.model_hash
    roster: Digest | None = None  # the root of a tree of the open round's assignments
    barred: tuple[Name, ...] = ()  # members that the defence holds not to be in good standing
    weighs_quality: bool = False  # otherwise sites keep their validation quality to themselves
    stop: Stop | None = None
    usable: bool = False  # whether a closed training ended with a model to use
    continuation: Digest | None = None  # the model that the next training may start from


class Assignment(Record):
    """A site's place in a round, and what became of its last update that was summed."""

    site: Name
    trained_in: int | None = None
    credit: float = 0.0
    summed_into: int = 0


@dataclass(frozen=True)
class Block:
    """The bytes as they are hashed and stored."""

    head: bytes
    entry: bytes
    data: bytes
    outcome: bytes

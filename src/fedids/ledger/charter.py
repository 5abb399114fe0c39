"""The charter, which the first block pins: the coordinator, the keepers and the contracts' parameters."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from fedids.core.errors import FedidsError
from fedids.core.records import STORED, Digest, Document, Name, Quoted, Record, canonical, digest, require
from fedids.core.settings import with_options
from fedids.defence.catalogue import DEFENCES
from fedids.defence.interface import Defence
from fedids.defence.thresholds import Screening
from fedids.learning.privacy import bounds
from fedids.learning.settings import Training
from fedids.ledger.notes import Checkpoint
from fedids.secagg.identity import PublicKeys

# This is the version of the contracts and of the ledger. Raise it when the same entries would give
# another outcome. A new setting, threshold or field needs none if its default leaves outcomes as they were.
VERSION = 3

DEFAULT_DEFENCE = "blind"
SCREENING_DEFENCE = "sketch"
"""This defence is used under differential privacy. It was the default before version 3."""

SECURE_COHORT = 3
"""A secure sum holds at least this many sites."""
FEWEST_REGIONS = 2
"""A secure sum of regions can be smaller, since each region's upload is a sum of sites already."""
_SECURE_RATIO = 10


class Rules(Document):
    """The contracts' parameters. The first block records all of them, and so does a block that upgrades."""

    secure: bool = True
    defence: Name = DEFAULT_DEFENCE
    defence_options: dict[Name, float] = Field(default_factory=dict)
    screening: Screening = Screening()
    assumed_attackers: int = Field(default=1, ge=0)
    """The robust rules are set to withstand this many attackers."""
    smallest_cohort: int | None = Field(default=None, ge=1)
    """A sum holds at least this many members. The default is 3 sites or 2 regions if secure, and else 1."""

    participation: float = Field(default=0.5, ge=0, le=1, alias="quorum")
    """More than this share of the sites that a round asks must be accepted."""
    weight_ratio: float = Field(default=4.0, ge=1)
    """The heaviest update counts at most this many times as much as the lightest."""
    staleness_limit: int = Field(default=16, ge=0, le=256)
    """An asynchronous update may be this many rounds old."""
    void_limit: int = Field(default=5, ge=1)
    """This many void rounds in a row end a training."""
    investigation_days: float = Field(default=7.0, ge=0)
    """At least this many days lie between two investigations."""
    epsilon_limit: float | None = Field(default=None, gt=0)
    epsilon_slack: float = Field(default=1e-6, ge=0, le=1e-3)
    """Accountants round, so a site may report this share more than its budget."""
    outside_models: bool = False
    """If this is true, a training may start from a model that this ledger did not make."""
    regions: bool = False
    """If this is true, the members are regions and not sites."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or info.context == STORED:
            return given
        name = str(given.get("defence", DEFAULT_DEFENCE))
        options = with_options(given.get("defence_options", {}), DEFENCES[name].options, name)
        return given | {"defence_options": options} if options != {} else given

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        robust = self.defence in DEFENCES and self.defender.robust_rule
        needs_plain_rounds = {
            f"the defence {self.defence!r} reads each site's update": robust,
            f"a smallest_cohort below {self._fewest} would reveal a site's update": self.cohort
            < self._fewest,
            "a quorum below 0.5 would let the coordinator pick a few sites": self.participation < 0.5,
            f"a weight_ratio above {_SECURE_RATIO} would single a site out": self.weight_ratio
            > _SECURE_RATIO,
        }
        for reason, holds in needs_plain_rounds.items():
            if self.secure and holds:
                raise ValueError(f"{reason}, so it needs --no-secure")
        return self

    @property
    def cohort(self) -> int:
        """The fewest members that a sum may hold."""
        return self.smallest_cohort or (self._fewest if self.secure else 1)

    @property
    def _fewest(self) -> int:
        return FEWEST_REGIONS if self.regions else SECURE_COHORT

    def check_parent(self, parent: "Rules") -> None:
        """Refuse a parent whose rules are weaker, since this region's sites train on its weights."""
        require(parent.regions, "the parent's members are sites; it needs `regions = true` under [rules]")
        require(not self.regions, "a region's members must be sites: there are only two tiers")
        require(parent.secure or not self.secure, "a region with secure aggregation needs a parent with it")
        require(
            parent.defence != "none" or self.defence == "none",
            "a region with a defence needs a parent with one",
        )
        require(
            self.outside_models or not parent.outside_models,
            "the parent allows outside_models, so its regions must allow them too",
        )

    @property
    def defender(self) -> Defence:
        return DEFENCES[self.defence]

    def defender_of(self, training: Training) -> Defence:
        """Return the defence for a training, which is screening if the training is differentially private.

        There an investigation would cost privacy budget, and the noise already covers the sketches.
        """
        return DEFENCES[SCREENING_DEFENCE] if self.defender.blind and training.epsilon else self.defender

    def quorum_among(self, sites: int) -> int:
        """Return how many of this number of sites must take part in a training or a round."""
        return max(self.cohort, min(sites, math.floor(self.participation * sites) + 1))

    def check_site_count(self, count: int) -> None:
        sites = "regions" if self.regions else "sites"
        if count < self.cohort:
            advice = (
                f"With fewer, the sum would give a {sites[:-1]}'s update away. "
                f"Add {sites}, or pass --no-secure."
                if self.secure
                else f"Add {sites}, or lower smallest_cohort."
            )
            mode = "secure aggregation" if self.secure else "this federation"
            raise FedidsError(
                f"{mode} needs at least {self.cohort} {sites} with labelled rows, and has {count}. {advice}"
            )
        rule = self.defender.robust_rule
        if rule and count < (fewest := rule.fewest_sites(self.assumed_attackers)):
            raise FedidsError(
                f"the defence {self.defence!r} needs at least {fewest} {sites} with labelled rows when "
                f"assumed_attackers is {self.assumed_attackers}, and has {count}. "
                f"Add {sites}, or assume fewer."
            )


class Schedule(Document):
    """How the rounds of one training are run."""

    weights: Literal["rows", "equal", "quality"] = "rows"
    sample: float = Field(default=1.0, gt=0, le=1)
    """A round asks this share of the sites."""
    deadline: float | None = Field(default=None, gt=0)
    """A round waits at most this many seconds for updates."""
    buffer: int | None = Field(default=None, ge=1)
    """If this is set, rounds are asynchronous, and each closes at this many updates."""
    tolerance: float | None = Field(default=None, gt=0)
    """The training stops when the loss changes by less than this."""

    def check_in_region(self) -> None:
        require(not self.buffer, "a region's rounds follow its parent's, so they cannot have a buffer")
        require(not self.tolerance, "only the parent can end a training, so set the tolerance there")

    def check(self, rules: Rules, training: Training) -> None:
        """Refuse settings that cannot work together."""
        private = training.epsilon is not None
        if rules.secure or private:
            bounds.check_settings(training)
        withheld = "reads validation results, which sites withhold under differential privacy"
        require(not (private and self.weights == "quality"), f"weights = 'quality' {withheld}")
        require(not (private and self.tolerance), f"a loss tolerance {withheld}")
        require(
            self.buffer is None or self.buffer >= rules.cohort,
            f"a buffer of {self.buffer} updates is below the smallest cohort, {rules.cohort}",
        )
        limit = rules.epsilon_limit
        require(
            limit is None or (training.epsilon is not None and training.epsilon <= limit),
            f"this federation trains only with an epsilon of at most {limit}",
        )


class Terms(Record):
    """The settings of a training, which only a quorum of the keepers' operators can change."""

    training: Annotated[Training, Quoted]
    schedule: Annotated[Schedule, Quoted]

    @property
    def digest(self) -> str:
        """The hash of the settings' values, however they were written."""
        return digest(canonical(self.training) + canonical(self.schedule))

    def __str__(self) -> str:
        values = self.training.model_dump(exclude_none=True) | self.schedule.model_dump(exclude_none=True)
        return ", ".join(f"{name} = {value}" for name, value in values.items())


class Charter(Document):
    """All that a party needs to trust a ledger. Its hash names the federation."""

    version: int = VERSION
    coordinator: PublicKeys
    keepers: tuple[PublicKeys, ...] = Field(min_length=3, max_length=16)
    founders: Digest
    """This is the hash of the first sites' public keys, which the first block lists."""
    rules: Rules
    seed: int | None = Field(default=None, ge=0)
    """If there is no seed, the keepers draw one."""
    terms: Terms | None = None
    """If there are no terms, the first training's settings need approvals."""
    parent: str | None = None
    """In a region, this is the parent federation's charter."""

    @classmethod
    def draw_up(
        cls,
        coordinator: PublicKeys,
        keepers: Iterable[PublicKeys],
        sites: Iterable[PublicKeys],
        rules: Rules,
        seed: int | None = None,
        terms: Terms | None = None,
        parent: "Charter | None" = None,
    ) -> Self:
        if parent:
            rules.check_parent(parent.rules)
        keepers, sites = tuple(keepers), tuple(sites)
        require(len(keepers) >= 3, f"a federation needs at least 3 keepers, and has {len(keepers)}")
        require(seed is None or seed >= 0, f"the seed must not be negative, and is {seed}")
        check_distinct([coordinator, *keepers, *sites])
        return cls(
            coordinator=coordinator,
            keepers=keepers,
            founders=digest_of(sites),
            rules=rules,
            seed=seed,
            terms=terms,
            parent=parent.content.decode() if parent else None,
        )

    @cached_property
    def parent_charter(self) -> "Charter | None":
        return Charter.from_bytes(self.parent) if self.parent else None

    @property
    def id(self) -> str:
        return self.digest

    def with_keepers(self, keepers: tuple[PublicKeys, ...]) -> Self:
        """Return the charter after a handover. It keeps the founding bytes, and so the same id."""
        amended = self.model_copy(update={"keepers": keepers})
        vars(amended)["content"] = self.content
        return amended

    @cached_property
    def as_founded(self) -> "Charter":
        return Charter.from_bytes(self.content)

    @property
    def origin(self) -> str:
        return f"fedids/{self.id}"

    @property
    def quorum(self) -> int:
        return quorum_of(len(self.keepers))

    @cached_property
    def keepers_by_name(self) -> dict[str, PublicKeys]:
        return {party.name: party for party in self.keepers}

    @property
    def seed_holders(self) -> tuple[PublicKeys, ...]:
        """The keepers that hold shares of the masks. There are none without secure aggregation."""
        return self.keepers if self.rules.secure else ()

    def verify(self, note: str) -> tuple[Checkpoint, int]:
        """Refuse a note unless the coordinator and a quorum of keepers signed it.

        Return its checkpoint, and the Unix time of its last cosignature.
        """
        checkpoint = Checkpoint.of(note)
        require(checkpoint.origin == self.origin, "the checkpoint is another federation's")
        checkpoint.check_signature(note, self.coordinator)
        times = [time for party in self.keepers if (time := checkpoint.cosigned_at(note, party)) is not None]
        require(
            len(times) >= self.quorum,
            f"{len(times)} keepers cosigned the checkpoint, and a quorum is {self.quorum}",
        )
        return checkpoint, max(times)


def quorum_of(keepers: int) -> int:
    """Return a quorum so large that any two share two keepers. One bad keeper then cannot fork the ledger."""
    return (keepers + 3) // 2


def digest_of(parties: Iterable[PublicKeys]) -> str:
    return digest("".join(sorted(party.fingerprint for party in parties)).encode())


def check_distinct(parties: Iterable[PublicKeys]) -> None:
    names: set[str] = set()
    keys: set[bytes] = set()
    for party in parties:
        require(party.name not in names, f"two parties are named {party.name}; rename one")
        require(party.signing not in keys, f"{party.name} has another party's key; each makes its own")
        names.add(party.name)
        keys.add(party.signing)

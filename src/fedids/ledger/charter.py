"""What the first block pins: the coordinator, the keepers and the contracts' parameters."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal, Self

from pydantic import Field, model_validator

from fedids.core.errors import FedidsError
from fedids.core.records import FORMAT_VERSION, Digest, Record, digest, require
from fedids.defence.robust import RULES
from fedids.defence.screening import Screening
from fedids.learning.settings import Training
from fedids.ledger.notes import Checkpoint
from fedids.secagg.identity import PublicKeys

SECURE_COHORT = 3
_SECURE_RATIO = 10


class Rules(Record):
    """The contracts' parameters. They hold for the life of a federation."""

    secure: bool = True
    defence: str = "sketch"  # or "sketch-only" or "none", or in plain rounds one of robust.RULES
    screening: Screening = Screening()
    assumed_attackers: int = Field(default=1, ge=0)  # for the robust rules
    smallest_cohort: int | None = Field(default=None, ge=1)  # 3 if secure, else 1
    # More than this share of a sample must be accepted.
    participation: float = Field(default=0.5, ge=0, le=1, alias="quorum")
    weight_ratio: float = Field(default=4.0, ge=1)  # the heaviest update over the lightest
    staleness_limit: int = Field(default=16, ge=0, le=256)  # in asynchronous rounds
    void_limit: int = Field(default=5, ge=1)  # void rounds in a row that end a training
    epsilon_limit: float | None = Field(default=None, gt=0)
    outside_models: bool = False  # whether a training may start from a model that this ledger did not make

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        defences = ("sketch", "sketch-only", "none", *RULES)
        if self.defence not in defences:
            raise ValueError(f"there is no defence {self.defence!r}; choose from {', '.join(defences)}")
        needs_plain_rounds = {
            f"the defence {self.defence!r} reads each site's update": self.defence in RULES,
            f"a smallest_cohort below {SECURE_COHORT} would reveal a site's update": self.cohort
            < SECURE_COHORT,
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
        return self.smallest_cohort or (SECURE_COHORT if self.secure else 1)

    @property
    def screens(self) -> bool:
        return self.defence in ("sketch", "sketch-only")

    @property
    def adversarial(self) -> bool:
        """Whether sites also train on padded attacks, against backdoors."""
        return self.defence == "sketch"

    def check_site_count(self, count: int) -> None:
        if count < self.cohort:
            advice = (
                "With fewer, the sum would give a site's update away. Add sites, or pass --no-secure."
                if self.secure
                else "Add sites, or lower smallest_cohort."
            )
            mode = "secure aggregation" if self.secure else "this federation"
            raise FedidsError(
                f"{mode} needs at least {self.cohort} sites with labelled rows, and has {count}. {advice}"
            )
        if self.defence in RULES and count < (
            fewest := RULES[self.defence].fewest_sites(self.assumed_attackers)
        ):
            raise FedidsError(
                f"the defence {self.defence!r} needs at least {fewest} sites with labelled rows when "
                f"assumed_attackers is {self.assumed_attackers}, and has {count}. Add sites, or assume fewer."
            )


class Schedule(Record):
    """How the rounds of one training are run."""

    weights: Literal["rows", "equal", "quality"] = "rows"
    sample: float = Field(default=1.0, gt=0, le=1)  # the share of sites asked in a round
    deadline: float | None = Field(default=None, gt=0)  # seconds
    buffer: int | None = Field(default=None, ge=1)  # asynchronous: a round closes at this many updates
    tolerance: float | None = Field(default=None, gt=0)  # stop when the loss changes by less

    def check(self, rules: Rules, training: Training) -> None:
        """Refuse settings that cannot work together."""
        private = training.epsilon is not None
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


class Charter(Record):
    """All that a party needs to trust a ledger. Its hash names the federation."""

    version: int = FORMAT_VERSION
    coordinator: PublicKeys
    keepers: tuple[PublicKeys, ...] = Field(min_length=3, max_length=16)
    founders: Digest  # of the first sites' public keys, which the first block lists
    rules: Rules
    seed: int | None = Field(default=None, ge=0)  # None: the keepers draw it

    @classmethod
    def draw_up(
        cls,
        coordinator: PublicKeys,
        keepers: Iterable[PublicKeys],
        sites: Iterable[PublicKeys],
        rules: Rules,
        seed: int | None = None,
    ) -> Self:
        keepers, sites = tuple(keepers), tuple(sites)
        require(len(keepers) >= 3, f"a federation needs at least 3 keepers, and has {len(keepers)}")
        require(seed is None or seed >= 0, f"the seed must not be negative, and is {seed}")
        check_distinct([coordinator, *keepers, *sites])
        return cls(
            coordinator=coordinator, keepers=keepers, founders=digest_of(sites), rules=rules, seed=seed
        )

    @cached_property
    def id(self) -> str:
        return digest(self.to_bytes())

    @property
    def origin(self) -> str:
        return f"fedids/{self.id}"

    @property
    def quorum(self) -> int:
        """Any two quorums share two keepers, so one bad keeper cannot make two ledgers."""
        return (len(self.keepers) + 3) // 2

    @cached_property
    def keepers_by_name(self) -> dict[str, PublicKeys]:
        return {party.name: party for party in self.keepers}

    @property
    def seed_holders(self) -> tuple[PublicKeys, ...]:
        """The keepers that masks are shared among: none in plain rounds."""
        return self.keepers if self.rules.secure else ()

    def verify(self, note: str) -> tuple[Checkpoint, int]:
        """The checkpoint that the coordinator and a quorum signed, and the time of its last cosignature."""
        checkpoint = Checkpoint.of(note)
        require(checkpoint.origin == self.origin, "the checkpoint is another federation's")
        checkpoint.check_signature(note, self.coordinator)
        times = [time for party in self.keepers if (time := checkpoint.cosigned_at(note, party)) is not None]
        require(
            len(times) >= self.quorum,
            f"{len(times)} keepers cosigned the checkpoint, and a quorum is {self.quorum}",
        )
        return checkpoint, max(times)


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

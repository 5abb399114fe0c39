"""What the parties say in an exchange, and its limits. No field holds a subject in the clear."""

from typing import Annotated

from pydantic import Field

from fedids.core.records import Digest, Name, Record
from fedids.federation.messages import Credential, KeeperRequest
from fedids.intelligence.exchange.listings import (
    HOUR,
    WINDOW_HOURS,
    Family,
    Hour,
    IndicatorFeed,
    Sealed,
    Signature,
    Token,
    Witness,
    hour_of,
)
from fedids.intelligence.exchange.subjects import SubjectKind
from fedids.secagg.identity import PublicKeys
from fedids.secagg.signed import Signed

KEY_SECONDS = 24 * HOUR
CLOCK_SKEW = HOUR
# An exchange may run between two rounds, and a frozen party must not hold the training up for long.
ANSWER_SECONDS = 30

MOST_TOKENS = 500  # in one report
MOST_VOUCHES = 200  # in one report
QUOTA = 2000  # the subjects that a keeper evaluates for one site in a day
FEWEST_KEEPERS = 2  # so that one is honest

Hours = Annotated[
    dict[Hour, Annotated[int, Field(ge=1, lt=2**48)]], Field(min_length=1, max_length=WINDOW_HOURS)
]
Point = Annotated[bytes, Field(min_length=32, max_length=32)]


def day_of(seconds: float) -> int:
    return int(seconds // KEY_SECONDS)


def window(now: float) -> range:
    """The hours whose sightings count."""
    return range(hour_of(now) - WINDOW_HOURS + 1, hour_of(now) + 1)


def counts_at(now: float, hour: int) -> bool:
    """Whether another party's sighting counts, given that its clock may be ahead."""
    return window(now).start <= hour <= hour_of(now + CLOCK_SKEW)


class DrawKey(Record):
    """Asks one site for a new key for all of `members`. Answered by KeyDeal."""

    credential: Credential
    members: tuple[PublicKeys, ...]
    made: int


class KeyDeal(Record):
    """`key` is the hash of the key, and `members` the root of the members' public keys."""

    key: Digest
    members: Digest
    made: int
    sealed: dict[Name, bytes]


class Grant(Record):
    """A KeyDeal as its dealer signed it, with the public keys to check it by."""

    deal: Signed
    members: tuple[PublicKeys, ...]


class AskBlinded(Record):
    """Answered by Blinded, or by KeyWanted if the site lacks the members' key and no grant comes with this.

    `keepers` has the public PRF key of each keeper that has a part in the tokens.
    """

    credential: Credential
    key: Digest
    keepers: dict[Name, Point]
    grant: Grant | None = None


class KeyWanted(Record):
    pass


class Blinded(Record):
    """The subjects that the site has no token for. `withheld` counts those that its quota has no room for."""

    day: int
    points: tuple[Point, ...] = Field(max_length=MOST_TOKENS + MOST_VOUCHES)
    withheld: int = 0


class Evaluate(KeeperRequest):
    """With Blinded as sites signed them, so that nobody spends another's quota. Answered by Evaluated."""

    day: int
    asked: tuple[Signed, ...]


class Evaluation(Record):
    key: Point
    points: tuple[Point, ...]
    results: tuple[Point, ...]
    proof: Annotated[bytes, Field(min_length=64, max_length=64)]


class Evaluated(Record):
    """The keeper's public key for the day, and for each site a signed Evaluation or a reason."""

    key: Point
    given: dict[Name, Signed]
    refused: dict[Name, Annotated[str, Field(max_length=500)]]


class AskSightings(Record):
    """With the keepers' evaluations of the site's Blinded. Answered by Sightings."""

    credential: Credential
    key: Digest
    keepers: dict[Name, Point]
    evaluations: tuple[Signed, ...] = ()


class Sighting(Record):
    """Flows by hour, with what other sites can check without the counts."""

    token: Token
    family: Family
    flows: Hours
    signature: Signature
    proof: Token | None = None
    kind: SubjectKind = "address"
    weak: bool = False

    def witness(self, site: str) -> Witness:
        return Witness(
            site=site,
            family=self.family,
            hour=max(self.flows),
            signature=self.signature,
            proof=self.proof,
            weak=self.weak,
        )


class Sightings(Record):
    """All that a site has to say of the window, which replaces its last report.

    `unattributed` counts the flows that no sighting of an address does. `holds` is the digest of the site's
    last feed. `published` is its `SealedList`, if it has one.
    """

    key: Digest
    holds: Digest | None = None
    sightings: tuple[Sighting, ...] = ()
    unattributed: dict[Family, Hours] = Field(default_factory=dict)
    vouches: dict[Token, Witness] = Field(default_factory=dict, max_length=MOST_VOUCHES)
    published: Signed | None = None


class AskSeals(Record):
    """With the listings that the site is a witness of, and has yet to seal. Answered by Seals."""

    credential: Credential
    feed: IndicatorFeed


class Seals(Record):
    sealed: dict[Token, Sealed]


class Publish(Record):
    """The feed replaces the site's last one. Answered by Done."""

    credential: Credential
    feed: IndicatorFeed


def testimony(federation: str, key: str, site: str, token: str, family: str, hour: int, weak: bool) -> bytes:
    """What a site signs: that it last saw this token in this hour."""
    claim = f"suspected {family}" if weak else family
    return "\n".join(("fedids sighting 1", federation, key, site, token, claim, str(hour))).encode()

"""The messages of an exchange, and their limits. No field holds a subject in clear text."""

from typing import Annotated

from pydantic import Field

from fedids.core.records import Digest, Name, Record
from fedids.core.times import DAY, HOUR
from fedids.federation.messages import Credential, KeeperRequest
from fedids.intelligence.exchange.listings import (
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

KEY_SECONDS = DAY
CLOCK_SKEW = HOUR
# An exchange may run between two rounds, and a frozen party must not hold the training up for long.
ANSWER_SECONDS = 30

MOST_TOKENS = 500  # in one report
MOST_VOUCHES = 200  # in one report
QUOTA = 2000  # the subjects that a keeper evaluates for one site in a day
OVER_QUOTA = f"rate-limited: past {QUOTA:,} addresses and services a day"
FEWEST_KEEPERS = 2  # so that one is honest

Hours = Annotated[
    dict[Hour, Annotated[int, Field(ge=1, lt=2**48)]], Field(min_length=1, max_length=WINDOW_HOURS)
]
Point = Annotated[bytes, Field(min_length=32, max_length=32)]


def day_of(seconds: float) -> int:
    return int(seconds // KEY_SECONDS)


def window(now: float) -> range:
    """Return the hours whose sightings count."""
    return range(hour_of(now) - WINDOW_HOURS + 1, hour_of(now) + 1)


def counts_at(now: float, hour: int) -> bool:
    """Return whether another party's sighting in this hour counts, allowing for its clock being ahead."""
    return window(now).start <= hour <= hour_of(now + CLOCK_SKEW)


class DrawKey(Record):
    """Asks one site to draw a new key for all of `members`. The answer is `KeyDeal`."""

    credential: Credential
    members: tuple[PublicKeys, ...]
    made: int


class KeyDeal(Record):
    """A new members' key, sealed to each.

    `key` is its hash, and `members` the root of the members' public keys.
    """

    key: Digest
    members: Digest
    made: int
    sealed: dict[Name, bytes]


class Grant(Record):
    """A `KeyDeal` as its dealer signed it, with the public keys that are needed to check it."""

    deal: Signed
    members: tuple[PublicKeys, ...]


class AskBlinded(Record):
    """Asks a site for its blinded subjects. `keepers` has the public PRF key of each keeper in the committee.

    The answer is `Blinded`, or `KeyWanted` if the site lacks the members' key and no grant comes with this.
    """

    credential: Credential
    key: Digest
    keepers: dict[Name, Point]
    grant: Grant | None = None


class KeyWanted(Record):
    pass


class Blinded(Record):
    """The blinded subjects that the site has no token for. `withheld` counts those beyond its quota."""

    day: int
    points: tuple[Point, ...] = Field(max_length=MOST_TOKENS + MOST_VOUCHES)
    withheld: int = 0


class Evaluate(KeeperRequest):
    """Asks a keeper to evaluate sites' `Blinded` messages. The answer is `Evaluated`.

    The messages are signed by the sites, so that nobody can spend another's quota.
    """

    day: int
    asked: tuple[Signed, ...]


class Evaluation(Record):
    key: Point
    points: tuple[Point, ...]
    results: tuple[Point, ...]
    proof: Annotated[bytes, Field(min_length=64, max_length=64)]


class Evaluated(Record):
    """The keeper's public key for the day, and for each site a signed `Evaluation` or a reason
    for refusing.
    """

    key: Point
    given: dict[Name, Signed]
    refused: dict[Name, Annotated[str, Field(max_length=500)]]


class AskSightings(Record):
    """Gives a site the keepers' evaluations, and asks for its report. The answer is `Sightings`."""

    credential: Credential
    key: Digest
    keepers: dict[Name, Point]
    evaluations: tuple[Signed, ...] = ()


class Sighting(Record):
    """A token's flows by hour. The signature and the proof can be checked without the counts."""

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
    """A site's whole report on the window, which replaces its last one.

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
    """Asks a site to seal the listings that it is a witness of, and has not sealed yet.

    The answer is `Seals`.
    """

    credential: Credential
    feed: IndicatorFeed


class Seals(Record):
    sealed: dict[Token, Sealed]


class Publish(Record):
    """Gives a site the feed, which replaces its last one. The answer is `Done`."""

    credential: Credential
    feed: IndicatorFeed


def signed_statement(
    federation: str, key: str, site: str, token: str, family: str, hour: int, weak: bool
) -> bytes:
    """Return the statement that a site signs: that it last saw this token in this hour."""
    claim = f"suspected {family}" if weak else family
    return "\n".join(("fedids sighting 1", federation, key, site, token, claim, str(hour))).encode()

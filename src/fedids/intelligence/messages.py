"""What the coordinator and the sites say in an exchange, and its limits. No field can hold an address.

Times are Unix seconds, and an `hour` is a whole number of hours since 1970.
"""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from fedids.core.records import Digest, Name, Record, digest
from fedids.federation.messages import Credential
from fedids.secagg.identity import PublicKeys
from fedids.secagg.signed import Signed

HOUR = 3600
WINDOW_HOURS = 24  # how far back a report goes, and so how long a sighting counts
KEY_SECONDS = 24 * HOUR
CLOCK_SKEW = HOUR

FEWEST_WITNESSES = 2
MOST_WITNESSES = 5
MOST_TOKENS = 500  # in one report
MOST_TOKENS_A_KEY = 2000  # in all of one site's reports under one key
MOST_INDICATORS = 2000

Family = Literal[
    "dos", "scan", "brute-force", "web-attack", "botnet", "exploit", "infiltration", "other", "anomaly"
]
Token = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Hour = Annotated[int, Field(ge=0, lt=2**24)]
Hours = Annotated[
    dict[Hour, Annotated[int, Field(ge=1, lt=2**48)]], Field(min_length=1, max_length=WINDOW_HOURS)
]
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]


def hour_of(seconds: float) -> int:
    return int(seconds // HOUR)


def moment_of(hour: int) -> datetime:
    return datetime.fromtimestamp(hour * HOUR, UTC)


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


class AskSightings(Record):
    """Answered by Sightings, or by KeyWanted if the site lacks the key and no grant comes with this."""

    credential: Credential
    key: Digest
    grant: Grant | None = None


class KeyWanted(Record):
    pass


class Sighting(Record):
    """Flows by hour. The signature is of `testimony`, which other sites can check without the counts."""

    token: Token
    family: Family
    flows: Hours
    signature: Signature


class Sightings(Record):
    """All that a site has to say of the window, which replaces its last report.

    `unattributed` counts the flows that no sighting does. `holds` is the digest of the site's last feed.
    """

    key: Digest
    holds: Digest | None = None
    sightings: tuple[Sighting, ...] = ()
    unattributed: dict[Family, Hours] = Field(default_factory=dict)


class Witness(Record):
    site: Name
    family: Family
    hour: Hour
    signature: Signature


class Indicator(Record):
    token: Token
    witnesses: tuple[Witness, ...] = Field(min_length=FEWEST_WITNESSES, max_length=MOST_WITNESSES)

    @property
    def expires(self) -> datetime:
        """When too few sightings are left in the window. The hours are signed, so none can put it off."""
        return moment_of(sorted(witness.hour for witness in self.witnesses)[-FEWEST_WITNESSES] + WINDOW_HOURS)


class IndicatorFeed(Record):
    key: Digest
    indicators: tuple[Indicator, ...] = Field(max_length=MOST_INDICATORS)

    @property
    def digest(self) -> str:
        return digest(self.to_bytes())


class Publish(Record):
    """The feed replaces the site's last one. Answered by Done."""

    credential: Credential
    feed: IndicatorFeed


def testimony(federation: str, key: str, site: str, token: str, family: str, hour: int) -> bytes:
    """What a site signs: that it last saw this token in this hour."""
    return "\n".join(("fedids sighting 1", federation, key, site, token, family, str(hour))).encode()

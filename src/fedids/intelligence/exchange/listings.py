"""The indicator feed and its witnesses, as they are sent and stored.

An `hour` counts whole hours since 1970.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from fedids.core.records import Digest, Name, Record, digest
from fedids.core.times import HOUR, utc
from fedids.detection.limits import NAME_BYTES
from fedids.secagg.signed import Signed

WINDOW_HOURS = 24  # how far back a report goes, and so how long a sighting counts
FEWEST_WITNESSES = 2
MOST_WITNESSES = 5
EXPORT_WITNESSES = 3
MOST_INDICATORS = 2000
# These bound the indicators that a site publishes on its word alone.
PUBLICATIONS_A_DAY, MOST_DAYS, LONGEST_REASON, MOST_LIST_BYTES = 10, 7, 200, 2**17
Family = Literal[
    "dos", "scan", "brute-force", "web-attack", "botnet", "exploit", "infiltration", "other", "anomaly"
]
VouchKind = Literal["established", "cleared"]
Token = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Hour = Annotated[int, Field(ge=0, lt=2**24)]
Seconds = Annotated[int, Field(ge=0, lt=2**32)]
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]
Sealed = Annotated[bytes, Field(max_length=188)]


def hour_of(seconds: float) -> int:
    return int(seconds // HOUR)


def moment_of(hour: int) -> datetime:
    return utc(hour * HOUR)


class Witness(Record):
    """A site's signed sighting of a token, or its vouch for one.

    It is `weak` if it rests on a medium finding that nobody has confirmed. The signature covers
    `messages.signed_statement`. See `tokens.TokenOpening` for the proof and the seal.
    """

    site: Name
    family: Family | VouchKind
    hour: Hour
    signature: Signature
    proof: Token | None = None
    sealed: Sealed | None = None
    weak: bool = False


class Indicator(Record):
    token: Token
    witnesses: tuple[Witness, ...] = Field(min_length=FEWEST_WITNESSES, max_length=MOST_WITNESSES)


def expiry_of(witnesses: Iterable[Witness], needed: int = FEWEST_WITNESSES) -> datetime:
    """Return when fewer than `needed` sightings will be left in the window.

    The hours are signed, so nobody else can postpone that time.
    """
    return moment_of(sorted(witness.hour for witness in witnesses)[-needed] + WINDOW_HOURS)


class Publication(Record):
    """An address or a name that one site has published. The times are Unix times."""

    subject: str = Field(max_length=NAME_BYTES)
    reason: str = Field(max_length=LONGEST_REASON)
    published: Seconds
    expires: Seconds

    @property
    def until(self) -> datetime:
        return utc(self.expires)


class SealedList(Record):
    """All of a site's publications as of the time `at`, encrypted so that only the members can read them."""

    at: float = Field(ge=0)
    sealed: bytes = Field(max_length=MOST_LIST_BYTES)


class IndicatorFeed(Record):
    """The feed that the coordinator sends to sites.

    `indicators` stand for attackers, and `vouched` for ordinary subjects. `published` holds signed
    `SealedList`s.
    """

    key: Digest
    indicators: tuple[Indicator, ...] = Field(max_length=MOST_INDICATORS)
    vouched: tuple[Indicator, ...] = Field(default=(), max_length=MOST_INDICATORS)
    published: tuple[Signed, ...] = ()

    @property
    def digest(self) -> str:
        return digest(self.to_bytes())

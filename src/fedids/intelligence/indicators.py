"""A site's indicators, as its state folder keeps them."""

import time
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pydantic import Field

from fedids.core.records import Digest
from fedids.core.versioned import Versioned
from fedids.detection.incidents.name_patterns import NamePattern
from fedids.intelligence.addresses import Exempt, parse, token_of
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.listings import (
    FEWEST_WITNESSES,
    Indicator,
    IndicatorFeed,
    Token,
    expiry_of,
    moment_of,
)

INDICATORS_FILE = "indicators.json"
MATCHES_FILE = "matches.json"
EXPORT_WITNESSES = 3


class Held(Versioned):
    """A checked feed with its proven witnesses and their `addresses`, under the site's settings.

    `digest` is of the feed as it came. Format version 1 has no addresses, but the `secret` that all its
    tokens are under, and those that the site had `met`.
    """

    version: int = 2
    own: tuple[str, ...]
    witnesses: int = FEWEST_WITNESSES
    export_witnesses: int = EXPORT_WITNESSES
    feed: IndicatorFeed = Field(alias="bulletin")
    digest: Digest | None = None
    addresses: dict[Token, str] = Field(default_factory=dict)
    secret: bytes | None = None
    met: tuple[str, ...] = ()

    def listed(self, needed: int) -> list["Listed"]:
        enough = (one for one in self.feed.indicators if len(one.witnesses) >= needed)
        return [Listed.of(one, self.addresses.get(one.token), needed) for one in enough]


class Matches(Versioned):
    """More addresses that a site had met, beside format version 1 of `Held`."""

    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listed:
    """`seen` is the start of the hour of the latest sighting. Only format version 1 lacks an `address`."""

    token: str
    families: tuple[str, ...]
    sites: tuple[str, ...]
    seen: datetime
    expires: datetime
    address: str | None = None

    @classmethod
    def of(cls, indicator: Indicator, address: str | None, needed: int = FEWEST_WITNESSES) -> "Listed":
        witnesses = indicator.witnesses
        return cls(
            indicator.token,
            tuple(sorted({witness.family for witness in witnesses})),
            tuple(sorted(witness.site for witness in witnesses)),
            moment_of(max(witness.hour for witness in witnesses)),
            expiry_of(witnesses, needed),
            address,
        )

    @property
    def why(self) -> str:
        """It names no time, so that an incident's notes do not repeat it as the listing is renewed."""
        sites = f"{', '.join(self.sites[:-1])} and {self.sites[-1]}"
        return f"{self.address} is listed: {sites} reported it ({', '.join(self.families)})."


def read_indicators(state: Path | str, now: float | None = None) -> list[Listed]:
    """Those that have the site's number of witnesses now, latest first, less any that is exempt here."""
    return _read(Path(state), now, exporting=False)


def read_exports(state: Path | str, now: float | None = None) -> list[Listed]:
    """Those that also have the number of witnesses that the site asks of what it hands to other tools."""
    return [one for one in _read(Path(state), now, exporting=True) if one.address]


def _read(state: Path, now: float | None, *, exporting: bool) -> list[Listed]:
    held, allowed = load(state / INDICATORS_FILE, Held), read_allowlist(state)
    if held is None:
        return []
    listed = held.listed(max(held.witnesses, held.export_witnesses) if exporting else held.witnesses)
    if held.secret:
        matched = (load(state / MATCHES_FILE, Matches) or Matches()).addresses
        networks = (end for end in allowed if not isinstance(end, NamePattern))
        texts = {*held.met, *matched, *(str(network.network_address) for network in networks)}
        met = {token_of(held.secret, address): address for address in map(str, map(parse, texts))}
        listed = [replace(one, address=met.get(one.token)) for one in listed]
    exempt, now = Exempt.of(held.own, allowed), time.time() if now is None else now
    live = [one for one in listed if one.expires.timestamp() > now]
    watched = [one for one in live if not ((address := parse(one.address)) and address in exempt)]
    return sorted(watched, key=lambda one: one.seen, reverse=True)

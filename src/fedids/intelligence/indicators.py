"""A site's indicators: checking a feed, opening its tokens, and keeping it."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import get_args

from pydantic import Field

from fedids.core.records import Digest, require
from fedids.core.versioned import Versioned
from fedids.detection.vouches import Vouch, Vouched
from fedids.intelligence.addresses import Exempt, parse, token_of
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.keys import HeldKey
from fedids.intelligence.messages import (
    CLOCK_SKEW,
    FEWEST_WITNESSES,
    MOST_TOKENS,
    MOST_VOUCHES,
    Family,
    Indicator,
    IndicatorFeed,
    Standing,
    Token,
    expiry_of,
    hour_of,
    moment_of,
    testimony,
)
from fedids.intelligence.services import service_in
from fedids.intelligence.tokens import opening_of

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


def check_feed(
    feed: IndicatorFeed, key: HeldKey, federation: str, barred: Collection[str], now: float
) -> None:
    """Each indicator needs the signed sightings of different members in good standing."""
    parties, backed = {party.name: party for party in key.members}, Counter[str]()
    for indicator in (*feed.indicators, *feed.vouched):
        sites = [witness.site for witness in indicator.witnesses]
        require(len(set(sites)) == len(sites), "an indicator counts one site twice")
        for witness in indicator.witnesses:
            site = witness.site
            backed[site] += 1
            require(site in parties, f"an indicator rests on {site}, which is not a member")
            require(site not in barred, f"an indicator rests on {site}, which is not in good standing")
            require(backed[site] <= MOST_TOKENS + MOST_VOUCHES, f"{site} backs more than a report can hold")
            require(
                witness.hour <= hour_of(now + 2 * CLOCK_SKEW), f"a sighting of {site}'s lies in the future"
            )
            said = testimony(federation, key.id, site, indicator.token, witness.family, witness.hour)
            parties[site].verify(witness.signature, said)


def addresses_in(feed: IndicatorFeed, key: HeldKey) -> dict[str, Indicator]:
    opened = _opened(feed.indicators, key, get_args(Family))
    return {subject: indicator for subject, indicator in opened if subject == str(parse(subject))}


def services_in(feed: IndicatorFeed, key: HeldKey, site: str, needed: int) -> Vouched:
    """Those that `needed` other sites vouch for. What this site knows of a service counts already."""
    services = []
    for subject, indicator in _opened(feed.vouched, key, get_args(Standing)):
        others = [witness for witness in indicator.witnesses if witness.site != site]
        if len(others) >= needed and (service := service_in(subject)):
            established, cleared = (
                tuple(sorted(one.site for one in others if one.family == standing))
                for standing in ("established", "cleared")
            )
            (address, port), expires = service, expiry_of(others, needed)
            services.append(
                Vouch(address=address, port=port, established=established, cleared=cleared, expires=expires)
            )
    return Vouched(services=tuple(services))


def _opened(
    listings: Iterable[Indicator], key: HeldKey, families: Collection[str]
) -> Iterator[tuple[str, Indicator]]:
    """Each subject with the witnesses that prove that they know it, if those are enough."""
    for indicator in listings:
        if opening := opening_of(indicator, key):
            proven = [one for one in opening.proven(indicator) if one.family in families]
            if len(proven) >= FEWEST_WITNESSES:
                witnesses = tuple(one.model_copy(update={"proof": None, "sealed": None}) for one in proven)
                yield opening.subject, Indicator(token=indicator.token, witnesses=witnesses)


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
        texts = {*held.met, *matched, *(str(network.network_address) for network in allowed)}
        met = {token_of(held.secret, address): address for address in map(str, map(parse, texts))}
        listed = [replace(one, address=met.get(one.token)) for one in listed]
    exempt, now = Exempt.of(held.own, allowed), time.time() if now is None else now
    live = [one for one in listed if one.expires.timestamp() > now]
    watched = [one for one in live if not ((address := parse(one.address)) and address in exempt)]
    return sorted(watched, key=lambda one: one.seen, reverse=True)

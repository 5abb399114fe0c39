"""A site's indicators: checking a feed, keeping it, and finding the addresses behind its tokens."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pydantic import Field

from fedids.core.records import require
from fedids.core.versioned import Versioned
from fedids.intelligence.addresses import Exempt, parse, token_of
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.keys import HeldKey
from fedids.intelligence.messages import (
    CLOCK_SKEW,
    MOST_TOKENS,
    Indicator,
    IndicatorFeed,
    hour_of,
    moment_of,
    testimony,
)
from fedids.intelligence.sightings import incidents_since

INDICATORS_FILE = "indicators.json"
MATCHES_FILE = "matches.json"

_RESOLVING_HOURS = 7 * 24


class Held(Versioned):
    """A checked feed, with what a detector needs to match it.

    `met` has the listed addresses that were in the site's incidents when the feed came.
    """

    secret: bytes
    own: tuple[str, ...]
    feed: IndicatorFeed = Field(alias="bulletin")
    met: tuple[str, ...]


class Matches(Versioned):
    """The listed addresses that the detector has found in its traffic."""

    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listed:
    """`address` is None until the site has met it. `seen` is the start of the hour of the latest sighting."""

    token: str
    families: tuple[str, ...]
    sites: tuple[str, ...]
    seen: datetime
    expires: datetime
    address: str | None = None

    @classmethod
    def of(cls, indicator: Indicator) -> "Listed":
        witnesses = indicator.witnesses
        return cls(
            indicator.token,
            tuple(sorted({witness.family for witness in witnesses})),
            tuple(sorted(witness.site for witness in witnesses)),
            moment_of(max(witness.hour for witness in witnesses)),
            indicator.expires,
        )

    @property
    def why(self) -> str:
        """It names no time, so that an incident's notes do not repeat it as the listing is renewed."""
        sites = f"{', '.join(self.sites[:-1])} and {self.sites[-1]}"
        return (
            f"{self.address or 'This address'} is listed: {sites} reported it ({', '.join(self.families)})."
        )


def check_feed(
    feed: IndicatorFeed, key: HeldKey, federation: str, barred: Collection[str], now: float
) -> None:
    """Each indicator needs the signed sightings of different members in good standing."""
    require(feed.key == key.id, "the feed is under a key that this site does not hold")
    parties, backed = {party.name: party for party in key.members}, Counter[str]()
    for indicator in feed.indicators:
        sites = [witness.site for witness in indicator.witnesses]
        require(len(set(sites)) == len(sites), "an indicator counts one site twice")
        for witness in indicator.witnesses:
            site = witness.site
            backed[site] += 1
            require(site in parties, f"an indicator rests on {site}, which is not a member")
            require(site not in barred, f"an indicator rests on {site}, which is not in good standing")
            require(backed[site] <= MOST_TOKENS, f"{site} backs more than {MOST_TOKENS} indicators")
            require(
                witness.hour <= hour_of(now + 2 * CLOCK_SKEW), f"a sighting of {site}'s lies in the future"
            )
            said = testimony(federation, key.id, site, indicator.token, witness.family, witness.hour)
            parties[site].verify(witness.signature, said)


def met_lately(state: Path, feed: IndicatorFeed, secret: bytes, now: float) -> tuple[str, ...]:
    """The feed's addresses that are in an incident of the last week."""
    tokens = {indicator.token for indicator in feed.indicators}
    incidents = incidents_since(state, hour_of(now) - _RESOLVING_HOURS) if tokens else []
    texts = {text for incident in incidents for text in (incident.host, *incident.peers)}
    addresses = {str(address) for address in map(parse, texts) if address}
    return tuple(sorted(address for address in addresses if token_of(secret, address) in tokens))


def read_indicators(state: Path | str, now: float | None = None) -> list[Listed]:
    """Those that have not expired, latest first, less any that is known to be exempt here."""
    state, now = Path(state), time.time() if now is None else now
    held, allowed = load(state / INDICATORS_FILE, Held), read_allowlist(state)
    if held is None:
        return []
    live = [Listed.of(one) for one in held.feed.indicators if one.expires.timestamp() > now]
    matched = (load(state / MATCHES_FILE, Matches) or Matches()).addresses
    texts = {*held.met, *matched, *(str(network.network_address) for network in allowed)}
    met = {token_of(held.secret, str(address)): address for address in filter(None, map(parse, texts))}
    exempt = Exempt.of(held.own, allowed)
    listed = [
        replace(one, address=str(met[one.token])) if one.token in met else one
        for one in live
        if one.token not in met or met[one.token] not in exempt
    ]
    return sorted(listed, key=lambda one: one.seen, reverse=True)

"""Stores and reads the indicators that a site has received from the federation."""

import time
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from fedids.core.addresses import parse_address
from fedids.core.records import Digest, Name, Record
from fedids.core.text import listed as listed_in_words
from fedids.core.text import printable
from fedids.core.times import utc
from fedids.core.versioned import Versioned, read_if_present
from fedids.detection.peers.name_patterns import LISTED_DOMAIN, NamePattern
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.exchange.listings import (
    EXPORT_WITNESSES,
    FEWEST_WITNESSES,
    Indicator,
    IndicatorFeed,
    Publication,
    Token,
    expiry_of,
    moment_of,
)
from fedids.intelligence.exchange.subjects import Subject, token_of
from fedids.intelligence.exemptions import Exempt

INDICATORS_FILE = "indicators.json"
MATCHES_FILE = "matches.json"


class Received(Record):
    """Another site's publications as of the time `at`.

    `taken` has the day on which each subject was counted against that site's quota.
    """

    at: float = 0.0
    entries: tuple[Publication, ...] = ()
    taken: dict[str, int] = Field(default_factory=dict)


class StoredIndicators(Versioned):
    """The content of indicators.json: a checked feed, and the site's settings at the time when it came.

    `feed` has only the witnesses whose proofs held, and `subjects` says what each token stands for. Their
    stored names are "bulletin" and "addresses". `digest` is the hash of the feed as it came. `arrived` has
    the time at which each indicator first came, by its `Listed.key`.

    Format version 1 had no `subjects`. It had the `secret` from which all its tokens were made, and the
    addresses that the site had `met`.
    """

    version: int = 3
    own: tuple[str, ...]
    witnesses: int = FEWEST_WITNESSES
    export_witnesses: int = EXPORT_WITNESSES
    one_witness: bool | tuple[Name, ...] = False
    client_alerts: bool = False
    received: dict[Name, Received] = Field(default_factory=dict)
    feed: IndicatorFeed = Field(alias="bulletin")
    digest: Digest | None = None
    subjects: dict[Token, str] = Field(default_factory=dict, alias="addresses")
    arrived: dict[str, float] = Field(default_factory=dict)
    secret: bytes | None = None
    met: tuple[str, ...] = ()

    def listed(self, needed: int) -> list["Listed"]:
        enough = (one for one in self.feed.indicators if len(one.witnesses) >= needed)
        return [Listed.of(one, self.subjects.get(one.token), needed) for one in enough]

    def published(self) -> list["Listed"]:
        """Return the indicators that other sites have published on their word alone."""
        return [Listed.of_one(site, entry) for site, own in self.received.items() for entry in own.entries]

    def stamped(self, before: "StoredIndicators | None", now: float) -> "StoredIndicators":
        """Return a copy with times of arrival: those in `before`, and `now` for indicators that are new."""
        earlier, listed = before.arrived if before else {}, (*self.listed(self.witnesses), *self.published())
        return self.model_copy(update={"arrived": {one.key: earlier.get(one.key, now) for one in listed}})


class Matches(Versioned):
    """Further addresses that a site had met, which format version 1 stored beside its indicators."""

    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listed:
    """One indicator, ready to be matched or shown.

    It has an `address`, a `name` or a `client`, unless it comes from format version 1. `seen` is the start of
    the hour of the latest sighting. An indicator with one witness has a `reason` and no `token`. A name is
    `suspected` if it has enough witnesses only when the weak ones are counted.
    """

    token: str | None
    families: tuple[str, ...]
    sites: tuple[str, ...]
    seen: datetime
    expires: datetime
    address: str | None = None
    name: str | None = None
    client: str | None = None
    reason: str | None = None
    suspected: bool = False

    @classmethod
    def of(cls, indicator: Indicator, canonical_text: str | None, needed: int = FEWEST_WITNESSES) -> "Listed":
        strong = tuple(one for one in indicator.witnesses if not one.weak)
        subject = Subject.read(canonical_text or "")
        witnesses = strong if len(strong) >= needed else indicator.witnesses
        named: dict[str, Any] = {subject.kind: subject.text} if subject else {}
        return cls(
            indicator.token,
            tuple(sorted({witness.family for witness in witnesses})),
            tuple(sorted(witness.site for witness in witnesses)),
            moment_of(max(witness.hour for witness in witnesses)),
            expiry_of(witnesses, needed),
            **named,
            suspected=len(strong) < needed,
        )

    @classmethod
    def of_one(cls, site: str, entry: Publication) -> "Listed":
        seen = utc(entry.published)
        named: dict[str, Any] = {"address" if parse_address(entry.subject) else "name": entry.subject}
        return cls(None, (), (site,), seen, entry.until, **named, reason=printable(entry.reason))

    @property
    def subject(self) -> str | None:
        return self.address or self.name or self.client

    @property
    def key(self) -> str:
        """An identifier that stays the same when the tokens change."""
        return f"{'listed' if self.token else 'published'} {self.subject}"

    @property
    def why(self) -> str:
        """A sentence for an incident's notes.

        It names no time, so that a renewed listing adds no second note.

        `outputs.response.suspects` and the search of incidents read the address or the domain from its start.
        """
        sites = listed_in_words(self.sites, len(self.sites))
        families = ", ".join(self.families)
        if self.token is None:
            what = f"the site {sites} published {self.subject} on its word alone"
            return f'{what}, with the reason "{self.reason}".'
        if self.suspected:
            return f"the name {self.name} is suspected: {sites} have a finding on it ({families})."
        what = self.address or (
            f"{LISTED_DOMAIN} {self.name}" if self.name else f"the TLS client {self.client}"
        )
        return f"{what} is listed: {sites} reported it ({families})."


def read_indicators(state: Path | str, now: float | None = None) -> list[Listed]:
    """Return the live indicators, with the latest first.

    They are those with the site's number of witnesses and those that were published, except for what is
    exempt.
    """
    return _read(Path(state), now, exporting=False)


def read_exports(state: Path | str, now: float | None = None) -> list[Listed]:
    """Return the addresses and names that have enough witnesses to be exported to other tools."""
    listed = _read(Path(state), now, exporting=True)
    return [one for one in listed if (one.address or one.name) and not one.suspected]


def _read(state: Path, now: float | None, *, exporting: bool) -> list[Listed]:
    held, allowed = read_if_present(state / INDICATORS_FILE, StoredIndicators), read_allowlist(state)
    if held is None:
        return []
    listed = held.listed(max(held.witnesses, held.export_witnesses) if exporting else held.witnesses)
    if held.secret:  # format version 1 knew a token's address only if the site had met that address
        matched = (read_if_present(state / MATCHES_FILE, Matches) or Matches()).addresses
        networks = (end for end in allowed if not isinstance(end, NamePattern))
        texts = {*held.met, *matched, *(str(network.network_address) for network in networks)}
        met = {token_of(held.secret, address): address for address in map(str, map(parse_address, texts))}
        listed = [replace(one, address=met.get(one.token or "")) for one in listed]
    if not exporting:
        listed += held.published()
    exempt, now = Exempt.of(held.own, allowed), time.time() if now is None else now
    live = [one for one in listed if one.expires.timestamp() > now]
    watched = [one for one in live if not exempt.covers(one.address or one.name or "")]
    return sorted(watched, key=lambda one: one.seen, reverse=True)

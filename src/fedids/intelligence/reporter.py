"""A site's side of an exchange. All that it remembers is on disk, so any process can answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from fedids.core.records import Record, Refused, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned
from fedids.federation.messages import Credential, Done
from fedids.federation.site import Extension, Site
from fedids.intelligence import keys
from fedids.intelligence.addresses import Exempt, network_of, token_of
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.indicators import INDICATORS_FILE, Held, check_feed, met_lately
from fedids.intelligence.keys import HeldKey
from fedids.intelligence.messages import (
    AskSightings,
    DrawKey,
    KeyDeal,
    KeyWanted,
    Publish,
    Sighting,
    Sightings,
    testimony,
    window,
)
from fedids.intelligence.sightings import incidents_since, seen_in
from fedids.ledger.entries import Head

KEY_FILE = "sightings.key"


class Sharing(Record):
    """A site takes indicators in any case, and reports only with `share`. `own` adds to private ranges."""

    share: bool = False
    own: tuple[Annotated[str, AfterValidator(lambda text: str(network_of(text)))], ...] = ()


class _Memory(Versioned):
    block: int = 0  # the ledger's latest that an exchange has shown
    key: HeldKey | None = None


@dataclass(frozen=True)
class Reporter:
    """`state_of` gives the folder of a site's detector."""

    state_of: Callable[[Site], Path]
    sharing: Sharing
    clock: Callable[[], float] = time.time

    @property
    def extensions(self) -> dict[type[Record], Extension]:
        return {DrawKey: self._deal, AskSightings: self._report, Publish: self._take}

    def _deal(self, site: Site, request: DrawKey) -> KeyDeal:
        return keys.deal(site, request, _recall(site, request.credential)[0], self.clock())

    def _report(self, site: Site, request: AskSightings) -> Sightings | KeyWanted:
        head, key = _recall(site, request.credential)
        if request.grant:
            key = keys.accept(site, request.grant, head)
            key.check(head, self.clock())
            _remember(site, head, key)
        if key is None or key.id != request.key:
            return KeyWanted()
        key.check(head, self.clock())
        held = load(self.state_of(site) / INDICATORS_FILE, Held)
        # A change of the site's own ranges reaches its detector with the next feed, so it asks for one.
        holds = held.feed.digest if held and held.own == self.sharing.own else None
        return self._sightings(site, key, holds) if self.sharing.share else Sightings(key=key.id, holds=holds)

    def _sightings(self, site: Site, key: HeldKey, holds: str | None) -> Sightings:
        state, own, hours = self.state_of(site), self.sharing.own, window(self.clock())
        exempt = Exempt.of(own, read_allowlist(state))
        seen, sightings = seen_in(incidents_since(state, hours.start), Exempt.of(own), exempt, hours), []
        for (address, family), flows in seen.addresses.items():
            token = token_of(key.secret, address)
            said = testimony(site.charter.id, key.id, site.identity.name, token, family, max(flows))
            sightings.append(
                Sighting(token=token, family=family, flows=flows, signature=site.identity.sign(said))
            )
        # In the tokens' order, since any other would say something of the addresses.
        sightings.sort(key=lambda sighting: sighting.token)
        rest = {family: dict(flows) for family, flows in sorted(seen.unattributed.items())}
        return Sightings(key=key.id, holds=holds, sightings=tuple(sightings), unattributed=rest)

    def _take(self, site: Site, request: Publish) -> Done:
        head, key = _recall(site, request.credential)
        if key is None:
            raise Refused("this site holds no key for sightings")
        key.check(head, self.clock())
        check_feed(request.feed, key, site.charter.id, head.barred, self.clock())
        state, feed = self.state_of(site), request.feed
        met = met_lately(state, feed, key.secret, self.clock())
        held = Held(secret=key.secret, own=self.sharing.own, feed=feed, met=met)
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(state / INDICATORS_FILE, held.to_bytes(), private=True)
        return Done()


def _recall(site: Site, credential: Credential) -> tuple[Head, HeldKey | None]:
    """The ledger's cosigned head, and the site's key. An older head could bring a revoked site back."""
    require(site.member(credential) == site.identity.public, "the credential is another site's")
    head, memory = (
        credential.proof.verify(site.charter)[0],
        load(site.folder / KEY_FILE, _Memory) or _Memory(),
    )
    require(head.number >= memory.block, "the request is older than the ledger seen before")
    if head.number > memory.block:
        _remember(site, head, memory.key)
    return head, memory.key


def _remember(site: Site, head: Head, key: HeldKey | None) -> None:
    write_file(site.folder / KEY_FILE, _Memory(block=head.number, key=key).to_bytes(), private=True)

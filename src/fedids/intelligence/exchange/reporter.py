"""A site's side of an exchange. All its state is on disk, so any process can answer a request."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedids.core.records import Record, Refused, require
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_if_present
from fedids.detection.peers.vouches import VOUCHES_FILE
from fedids.federation.messages import Credential, Done
from fedids.federation.site import Extension, Site
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.exchange import keys, publications
from fedids.intelligence.exchange.feed_checks import check_feed, listings_in, services_in
from fedids.intelligence.exchange.keys import HeldKey
from fedids.intelligence.exchange.listings import (
    FEWEST_WITNESSES,
    Family,
    IndicatorFeed,
    VouchKind,
    Witness,
    hour_of,
)
from fedids.intelligence.exchange.messages import (
    AskBlinded,
    AskSeals,
    AskSightings,
    Blinded,
    DrawKey,
    KeyDeal,
    KeyWanted,
    Publish,
    Seals,
    Sighting,
    Sightings,
    signed_statement,
    window,
)
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exchange.tokens import Tokens
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.indicators import INDICATORS_FILE, StoredIndicators
from fedids.intelligence.publishing import read_published
from fedids.intelligence.sightings import (
    Observations,
    home_networks,
    incidents_since,
    ordinary_clients,
    seen_in,
)
from fedids.intelligence.vouching import vouched_here
from fedids.ledger.entries import Head

KEY_FILE = "sightings.key"


class _SiteState(Versioned):
    block: int = 0  # the latest block of the ledger that an exchange has shown
    key: HeldKey | None = None


@dataclass(frozen=True)
class Reporter:
    """Answers the coordinator's requests. `state_of` returns the folder of a site's detector."""

    state_of: Callable[[Site], Path]
    sharing: Sharing
    clock: Callable[[], float] = time.time

    @property
    def extensions(self) -> dict[type[Record], Extension]:
        return {
            DrawKey: self._deal,
            AskBlinded: self._blind,
            AskSightings: self._report,
            AskSeals: self._seal,
            Publish: self._take,
        }

    def _deal(self, site: Site, request: DrawKey) -> KeyDeal:
        return keys.deal(site, request, _load_state(site, request.credential)[0], self.clock())

    def _blind(self, site: Site, request: AskBlinded) -> Blinded | KeyWanted:
        head, key = _load_state(site, request.credential)
        if request.grant:
            key = keys.accept(site, request.grant, head)
            key.check(head, self.clock())
            _save_state(site, head, key)
        if key is None or key.id != request.key:
            return KeyWanted()
        key.check(head, self.clock())
        seen, services = self._observe(site)
        subjects = [*(subject.canonical() for subject, _ in seen.sightings), *services]
        return Tokens(site, key, self.state_of(site)).blind(subjects, request.keepers)

    def _report(self, site: Site, request: AskSightings) -> Sightings:
        key, name = self._key(site, request.credential, request.key)[1], site.identity.name
        tokens = Tokens(site, key, self.state_of(site))
        tokens.take(request.keepers, request.evaluations)
        (seen, services), openings = self._observe(site), tokens.openings()

        def witness(subject: str, family: Family | VouchKind, hour: int, weak: bool = False) -> Witness:
            opening = openings[subject]
            signature = site.identity.sign(
                signed_statement(site.charter.id, key.id, name, opening.token, family, hour, weak)
            )
            return Witness(
                site=name, family=family, hour=hour, signature=signature, proof=opening.proof(name), weak=weak
            )

        sightings = {}
        for (subject, family), flows in seen.sightings.items():
            if opening := openings.get(subject.canonical()):
                said = witness(opening.subject, family, max(flows), subject in seen.weak)
                sightings[opening.token] = Sighting(
                    token=opening.token,
                    family=family,
                    flows=flows,
                    signature=said.signature,
                    proof=said.proof,
                    kind=subject.kind,
                    weak=said.weak,
                )
            elif subject.kind == "address":
                seen.unattributed[family] += flows
        vouches = {
            openings[service].token: witness(service, vouch_kind, hour_of(self.clock()))
            for service, vouch_kind in services.items()
            if service in openings
        }
        published = read_published(self.state_of(site)) if self.sharing.one_witness else None
        # The sightings are sorted by token, since any other order would reveal something about the subjects.
        return Sightings(
            key=key.id,
            holds=self._holds(site),
            sightings=tuple(sightings[token] for token in sorted(sightings)),
            unattributed={family: dict(flows) for family, flows in sorted(seen.unattributed.items())},
            vouches=dict(sorted(vouches.items())),
            published=published and publications.sealed_list(site, key, published, self.clock()),
        )

    def _observe(self, site: Site) -> tuple[Observations, dict[str, VouchKind]]:
        state, now = self.state_of(site), self.clock()
        networks = [*self.sharing.own, *home_networks(state)]
        own, seen = Exempt.of(networks), Observations({}, {})
        if self.sharing.share:
            exempt, hours = Exempt.of(networks, read_allowlist(state)), window(now)
            incidents = incidents_since(state, hours.start)
            seen = seen_in(incidents, own, exempt, hours, ordinary_clients(state, incidents))
        return seen, vouched_here(state, own, now) if self.sharing.vouch else {}

    def _holds(self, site: Site) -> str | None:
        """Return the digest of the site's feed, or None to ask for the feed again.

        Changed settings reach the detector only with a feed, so it is asked for whenever they have changed.
        """
        held = read_if_present(self.state_of(site) / INDICATORS_FILE, StoredIndicators)
        return held.digest if held and self._settings.items() <= dict(held).items() else None

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings that are stored together with a feed."""
        return self.sharing.model_dump(exclude={"share", "vouch"})

    def _seal(self, site: Site, request: AskSeals) -> Seals:
        """Seal only the subjects that this site has reported, and that another site has proved to
        know too.
        """
        key, sealed = self._checked(site, request.credential, request.feed), {}
        openings = {
            opening.token: opening for opening in Tokens(site, key, self.state_of(site)).openings().values()
        }
        for indicator in (*request.feed.indicators, *request.feed.vouched):
            if opening := openings.get(indicator.token):
                proven = {witness.site for witness in opening.proven(indicator)}
                if site.identity.name in proven and len(proven) >= FEWEST_WITNESSES:
                    sealed[indicator.token] = opening.sealed(key)
        return Seals(sealed=sealed)

    def _take(self, site: Site, request: Publish) -> Done:
        state, feed, sharing = self.state_of(site), request.feed, self.sharing
        key = self._checked(site, request.credential, feed)
        vouched = services_in(feed, key, site.identity.name, sharing.witnesses)
        listed, before = (
            listings_in(feed, key, vouched),
            read_if_present(state / INDICATORS_FILE, StoredIndicators),
        )
        lists = (
            one
            for one in feed.published
            if one.sender != site.identity.name and sharing.takes_from(one.sender)
        )
        held = StoredIndicators(
            **self._settings,
            feed=IndicatorFeed(key=feed.key, indicators=tuple(listed.values())),
            digest=feed.digest,
            subjects={indicator.token: subject for subject, indicator in listed.items()},
            received=publications.received(lists, key, before.received if before else {}, self.clock()),
        )
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_file(state / VOUCHES_FILE, vouched.to_bytes(), private=True)
        write_file(state / INDICATORS_FILE, held.stamped(before, self.clock()).to_bytes(), private=True)
        return Done()

    def _checked(self, site: Site, credential: Credential, feed: IndicatorFeed) -> HeldKey:
        head, key = self._key(site, credential, feed.key)
        check_feed(feed, key, site.charter.id, head.barred, self.clock())
        return key

    def _key(self, site: Site, credential: Credential, id: str) -> tuple[Head, HeldKey]:
        head, key = _load_state(site, credential)
        if key is None or key.id != id:
            raise Refused("this site does not hold that key for sightings")
        key.check(head, self.clock())
        return head, key


def _load_state(site: Site, credential: Credential) -> tuple[Head, HeldKey | None]:
    """Return the ledger's cosigned head, and the site's key.

    A head older than the last one seen is refused, since it could bring a revoked site back.
    """
    require(site.member(credential) == site.identity.public, "the credential is another site's")
    head = credential.proof.verify(site.charter)[0]
    stored = read_if_present(site.folder / KEY_FILE, _SiteState) or _SiteState()
    require(head.number >= stored.block, "the request is older than the ledger seen before")
    if head.number > stored.block:
        _save_state(site, head, stored.key)
    return head, stored.key


def _save_state(site: Site, head: Head, key: HeldKey | None) -> None:
    write_file(site.folder / KEY_FILE, _SiteState(block=head.number, key=key).to_bytes(), private=True)

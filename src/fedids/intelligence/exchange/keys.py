"""Deals and accepts the members' key. One site draws it and seals it to each member.

No coordinator or keeper ever has this key.
"""

import secrets
from collections.abc import Sequence

from fedids.core.records import Digest, digest, require
from fedids.core.versioned import Versioned
from fedids.federation.site import Site
from fedids.intelligence.exchange.messages import CLOCK_SKEW, KEY_SECONDS, DrawKey, Grant, KeyDeal
from fedids.ledger.entries import Head
from fedids.ledger.merkle import Tree
from fedids.secagg.identity import PublicKeys


class HeldKey(Versioned):
    """A key, with the members that it was dealt to. `root` is the ledger's root of their public keys."""

    secret: bytes
    made: int
    root: Digest
    members: tuple[PublicKeys, ...]

    @property
    def id(self) -> str:
        return digest(self.secret)

    def check(self, head: Head, now: float) -> None:
        """Refuse a key that is out of date, so that a coordinator gains nothing by withholding a new one."""
        require(self.root == head.members, "the members have changed since the key was dealt")
        require(
            -CLOCK_SKEW <= now - self.made <= KEY_SECONDS + CLOCK_SKEW,
            "the key has expired, or a clock is wrong",
        )


def deal(site: Site, request: DrawKey, head: Head, now: float) -> KeyDeal:
    _check_members(request.members, head)
    require(abs(now - request.made) <= CLOCK_SKEW, "its clock and the coordinator's are over an hour apart")
    secret = secrets.token_bytes(32)
    sealed = {party.name: party.seal(secret, _context(site, party.name)) for party in request.members}
    return KeyDeal(key=digest(secret), members=head.members, made=request.made, sealed=sealed)


def accept(site: Site, grant: Grant, head: Head) -> HeldKey:
    _check_members(grant.members, head)
    parties = {party.name: party for party in grant.members}
    dealer, name = grant.deal.sender, site.identity.name
    require(dealer in parties, f"the key was dealt by {dealer}, which is not a member")
    grant.deal.verify(parties[dealer], site.charter.id)
    dealt = grant.deal.read(KeyDeal)
    require(dealt.members == head.members, "the key was dealt to other members")
    secret = site.identity.unseal(dealt.sealed.get(name, b""), _context(site, name))
    require(digest(secret) == dealt.key, f"{dealer} sealed another key than it announced")
    return HeldKey(secret=secret, made=dealt.made, root=dealt.members, members=grant.members)


def _check_members(parties: Sequence[PublicKeys], head: Head) -> None:
    root = Tree(party.to_bytes() for party in parties).root().hex()
    require(root == head.members, "the list of members is not the ledger's")


def _context(site: Site, recipient: str) -> bytes:
    return f"fedids sighting key {site.charter.id} {recipient}".encode()

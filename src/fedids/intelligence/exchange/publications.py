"""Sends and receives indicators with one witness. Each receiving site holds the publisher to a quota.

A site seals its whole list to the members and signs it, in every exchange. A later list replaces an earlier
one, which is how an entry is withdrawn. The coordinator cannot read it.
"""

import hmac
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from pydantic import Field

from fedids.core.records import Record, Refused
from fedids.core.times import DAY, HOUR
from fedids.federation.site import Site
from fedids.intelligence.exchange.keys import HeldKey
from fedids.intelligence.exchange.listings import (
    MOST_DAYS,
    PUBLICATIONS_A_DAY,
    WINDOW_HOURS,
    Publication,
    SealedList,
    hour_of,
)
from fedids.intelligence.exchange.messages import CLOCK_SKEW, day_of
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.indicators import Received
from fedids.intelligence.publishing import Published
from fedids.secagg.signed import Signed

_PADDED_TO = 2048


class _List(Record):
    entries: tuple[Publication, ...] = Field(max_length=(MOST_DAYS + 1) * PUBLICATIONS_A_DAY)


def sealed_list(site: Site, key: HeldKey, published: Published, now: float) -> Signed | None:
    """Return the site's signed and encrypted list, if it has one.

    It stays the same within an hour, so that the feed does not change with every exchange.
    """
    if not any(one.expires > now for one in published.entries):
        return None
    shared = set(Publication.model_fields)
    content = _List(
        entries=tuple(Publication(**one.model_dump(include=shared)) for one in published.live(now))
    )
    plain = content.to_bytes()
    sealed = _cipher(key).encrypt(plain + b" " * (-len(plain) % _PADDED_TO), [site.identity.name.encode()])
    body = SealedList(at=max(published.changed, hour_of(now) * HOUR), sealed=sealed)
    return Signed.make(site.identity, site.charter.id, "members", 0, body)


def received(
    lists: Iterable[Signed], key: HeldKey, before: Mapping[str, Received], now: float
) -> dict[str, Received]:
    """Return each site's publications after these checked lists.

    An unreadable list affects only its publisher.
    """
    # A site whose list is missing is remembered, so that it gains no quota and no older list comes back.
    held = {
        site: old.model_copy(update={"entries": ()}) for site, old in before.items() if old.at > now - 2 * DAY
    }
    for signed in lists:
        site, said = signed.sender, signed.read(SealedList)
        old = held.get(site, Received())
        if said.at < old.at:
            held[site] = before.get(site, old)
        elif said.at <= now + 2 * CLOCK_SKEW:
            with suppress(InvalidTag, ValueError, Refused):
                entries = _List.from_bytes(_cipher(key).decrypt(said.sealed, [site.encode()])).entries
                held[site] = _within_quota(entries, said.at, old, now)
    return held


def _within_quota(entries: Iterable[Publication], at: float, old: Received, now: float) -> Received:
    """Keep the entries that fit the publisher's quota, counted by this site's own clock and records.

    The latest are taken first, and the rest wait a day.
    """
    today, kept = day_of(now), dict[str, Publication]()
    taken = {subject: day for subject, day in old.taken.items() if day >= today}
    room = PUBLICATIONS_A_DAY - len(taken)
    for entry in sorted(entries, key=lambda one: -one.published):
        subject = Subject.of("address", entry.subject) or Subject.of("name", entry.subject)
        # A list that its publisher no longer renews lapses, so nobody can withhold a withdrawal for long.
        expires = min(entry.expires, int(at) + WINDOW_HOURS * HOUR)
        if not subject or subject.text != entry.subject or expires <= now:
            continue
        if entry.subject not in old.taken and entry.subject not in taken:
            if room <= 0:
                continue
            room -= 1
        taken[entry.subject] = old.taken.get(entry.subject, today)
        kept[entry.subject] = entry.model_copy(update={"expires": expires})
    return Received(at=at, entries=tuple(kept.values()), taken=taken)


def _cipher(key: HeldKey) -> AESSIV:
    return AESSIV(hmac.digest(key.secret, b"fedids published indicators", "sha512"))

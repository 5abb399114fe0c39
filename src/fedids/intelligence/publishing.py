"""Keeps the indicators that this site's analysts publish on its word alone. The next exchange sends them."""

import time
from pathlib import Path

import polars as pl

from fedids.core.authors import local_user
from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.core.times import DAY
from fedids.core.versioned import Versioned, read_if_present
from fedids.detection.incidents.triage.suppressions import Unconfirmed
from fedids.detection.limits import NAME_BYTES
from fedids.detection.store.database import Store
from fedids.intelligence.allowlist import read_allowlist
from fedids.intelligence.exchange.listings import LONGEST_REASON, MOST_DAYS, PUBLICATIONS_A_DAY, Publication
from fedids.intelligence.exchange.messages import day_of
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.exemptions import Exempt

PUBLISHED_FILE = "published.json"
DEFAULT_DAYS = 3
NAMES_THE_SITE = (
    "Every member of the federation can read it, and sees that this site published it. That tells them that "
    "this site has met it, and a withdrawal cannot take that back"
)


class OwnPublication(Publication):
    author: str
    withdrawn: bool = False


class Published(Versioned):
    """The content of published.json.

    A withdrawn entry stays until it would have expired, since it used quota.
    """

    changed: float = 0.0
    entries: tuple[OwnPublication, ...] = ()

    def live(self, now: float) -> list[OwnPublication]:
        return [one for one in self.entries if one.expires > now and not one.withdrawn]

    def left_today(self, now: float) -> int:
        return PUBLICATIONS_A_DAY - sum(day_of(one.published) >= day_of(now) for one in self.entries)


def read_published(state: Path) -> Published:
    path, advice = state / PUBLISHED_FILE, "Remove it, and publish the indicators again."
    return read_if_present(path, Published, advice) or Published()


def publish(
    state: Path,
    sharing: Sharing,
    text: str,
    reason: str,
    days: int = DEFAULT_DAYS,
    author: str | None = None,
    confirmed: bool = False,
    now: float | None = None,
) -> OwnPublication:
    """Publish an address or an exact name.

    Unless `confirmed`, raise `Unconfirmed` to say what that would reveal.
    """
    now, subject, reason = time.time() if now is None else now, _subject_in(text), " ".join(reason.split())
    if not sharing.one_witness:
        raise FedidsError(
            "this site has not opted in to indicators with one witness. Set one_witness = true under "
            "[intelligence] in its site.toml, and restart it."
        )
    if not 0 < len(reason) <= LONGEST_REASON:
        raise FedidsError(f"give the other sites a reason, of at most {LONGEST_REASON} characters")
    if not 1 <= days <= MOST_DAYS:
        raise FedidsError(f"an indicator lasts from 1 to {MOST_DAYS} days, and not {days}")
    with Store(state, create=True) as store:
        if Exempt.of([*sharing.own, *(store.note("home") or ())], read_allowlist(state)).covers(subject.text):
            raise FedidsError(f"{subject.text} is this site's own, is private, or is on the allowlist")
        if subject.kind == "name" and not _was_looked_up(store, subject.text):
            raise FedidsError(
                f"{subject.text} cannot be published: it is well known, or no host here has lately reached "
                "an address that its own lookup of that exact name gave. Publish the address instead."
            )
        with store.transaction():  # the lock keeps two people's changes apart
            published = read_published(state)
            if any(one.subject == subject.text for one in published.live(now)):
                raise FedidsError(f"{subject.text} is published already. Withdraw it first to change it.")
            if published.left_today(now) <= 0:
                raise FedidsError(
                    f"this site has published {PUBLICATIONS_A_DAY} indicators today (UTC), and the other "
                    "sites take no more than that in a day"
                )
            if not confirmed:
                raise Unconfirmed(f"publishing {subject.text} names this site. {NAMES_THE_SITE}")
            entry = OwnPublication(
                subject=subject.text,
                reason=reason.encode(errors="replace").decode(),
                published=int(now),
                expires=int(now) + days * DAY,
                author=author or local_user(),
            )
            store.record(entry.author, "published", "indicators", f"{entry.subject}: {entry.reason}")
            _write(state, published, [*published.entries, entry], now)
    return entry


def withdraw(state: Path, text: str, author: str | None = None, now: float | None = None) -> str:
    """Take a published indicator back, and return its normalised text."""
    now, subject = time.time() if now is None else now, _subject_in(text).text
    with Store(state, create=True) as store, store.transaction():
        published = read_published(state)
        if not any(one.subject == subject for one in published.live(now)):
            raise FedidsError(f"{subject} is not among the indicators that this site has published")
        store.record(author or local_user(), "withdrawn", "indicators", subject)
        entries = [
            one.model_copy(update={"withdrawn": True}) if one.subject == subject else one
            for one in published.entries
        ]
        _write(state, published, entries, now)
    return subject


def _subject_in(text: str) -> Subject:
    if subject := Subject.of("address", text.strip()) or Subject.of("name", text):
        return subject
    raise FedidsError(
        f"{text!r} is not one address, or one exact name of at most {NAME_BYTES} characters. "
        "Networks and whole domains are never shared."
    )


def _was_looked_up(store: Store, name: str) -> bool:
    from fedids.detection.peers.knowledge import Knowledge  # Numba is slow to import
    from fedids.detection.state import prevalence

    key = Knowledge().facts(pl.Series([name]))["name"][0]
    return bool(key in prevalence.stored(store, prevalence.NAMES)["key"])


def _write(state: Path, old: Published, entries: list[OwnPublication], now: float) -> None:
    # Other sites keep the later of two lists, so this time must rise even if the clock does not.
    new = Published(
        changed=max(now, old.changed + 0.001), entries=tuple(e for e in entries if e.expires > now)
    )
    write_file(state / PUBLISHED_FILE, new.to_bytes(), private=True)

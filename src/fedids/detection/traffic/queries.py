"""Reading the remembered traffic, as of the detector's last commit. The detector may go on meanwhile."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedids.core.arrays import join
from fedids.core.databases import read_only
from fedids.core.errors import FedidsError
from fedids.core.storage import check_format_version
from fedids.core.times import in_words, utc
from fedids.detection.peers.signs import DISPUTED
from fedids.detection.store.schema import FILE_NAME, VERSIONS, damaged_traffic_in, no_state_in
from fedids.detection.traffic.conversation import Conversation, Reasons
from fedids.detection.traffic.devices import Device, stored_devices
from fedids.detection.traffic.pages import (
    NOTE,
    RECENT,
    Damaged,
    Manifest,
    Page,
    Query,
    check_page,
    page_with,
    pages_in,
)
from fedids.detection.traffic.rows import (
    BUCKETS,
    LATE_NAME,
    LOOKUP,
    ROW,
    address_keys,
    distinct,
    grouped,
    least_code,
    merged,
    starts_in,
    strengths_of,
)
from fedids.detection.traffic.selection import End, Question, Selection, as_typed

if TYPE_CHECKING:
    import polars as pl

    from fedids.detection.store.database import Store

Order = Literal["reported", "last", "first", "flows", "sent", "received"]
# Each order has its columns, and each column the way to add up a conversation's rows. The first column counts
# most.
_ORDERS: dict[Order, dict[str, np.ufunc]] = {
    "reported": {"finding": np.maximum, "last": np.maximum},
    "last": {"last": np.maximum},
    "first": {"first": np.minimum},
    "flows": {"count": np.add},
    "sent": {"sent": np.add},
    "received": {"received": np.add},
}
# A finding's strength is ranked as this many seconds a step. A quarter step is longer than any time that a
# log can give, and a sum with it still has milliseconds.
_STRENGTH_IN_SECONDS = 2e12


@dataclass(frozen=True)
class Reach:
    """How far back the stored traffic goes, and how many of its rows were dropped for lack of room."""

    exists: bool = False
    since: datetime | None = None
    dropped: int = 0

    def __str__(self) -> str:
        if not self.exists:
            return (
                "This state remembers no traffic yet, since no detector of this release has run on it. "
                "The next run begins with the flows that it reads."
            )
        if not self.since:
            return "The detector has read no flow with a time and addresses since it began to remember them."
        reach = f"The detector remembers traffic since {in_words(self.since)}"
        if not self.dropped:
            return f"{reach}, and has dropped none of it."
        return (
            f"{reach}. For lack of room it has dropped {self.dropped:,} daily summaries of conversations, "
            "from the hosts that had the most."
        )


@dataclass(frozen=True)
class Answer:
    """Some of the conversations that match a query. `total` counts all of them."""

    reach: Reach
    conversations: list[Conversation] = field(default_factory=list)
    total: int = 0
    hosts: int | None = 0
    """How many sources they have. That is counted only for a peer."""


@dataclass(frozen=True)
class Totals:
    """A peer counts by its trusted name, or else by its address."""

    flows: int = 0
    lookups: int = 0
    sent: int = 0
    hosts: int = 0
    peers: int = 0


class Traffic:
    """The conversations in a store, or in the state folder at a path.

    The methods' `host`, `peer`, `tenant` and `lookups` are those of a `Question`.
    """

    def __init__(self, state: "Store | Path") -> None:
        self._folder = state if isinstance(state, Path) else state.folder

    @property
    def reach(self) -> Reach:
        with self._reading() as (_, manifest):
            return _reach_of(manifest)

    @property
    def since(self) -> datetime | None:
        return self.reach.since

    def conversations(
        self, host: End = None, peer: End = None, tenant: str | None = None, lookups: bool | None = None
    ) -> "pl.DataFrame":
        """Return all conversations that match, in no order, with the columns of `traffic.frames.COLUMNS`."""
        import polars as pl

        from fedids.detection.traffic.frames import frame_of

        frames = [frame_of(np.zeros(0, ROW), {}, [None], {})]
        with self._reading() as (query, manifest):
            if manifest:
                devices = stored_devices(query)
                for found in _by_bucket(query, manifest, [Question(host, peer, tenant, lookups)], devices):
                    rows = merged(join([page.rows(places) for _, page, places in found]), by_part=False)
                    texts = {key: text for _, page, _ in found for key, text in page.texts().items()}
                    frames.append(frame_of(rows, texts, manifest.tenants, devices))
        return pl.concat(frames)

    def search(
        self,
        host: End = None,
        peer: End = None,
        tenant: str | None = None,
        lookups: bool | None = None,
        *,
        order: Order = "reported",
        limit: int = 50,
        offset: int = 0,
        all_within: int = 0,
    ) -> Answer:
        """Return the first conversations in that order, each with why it was or was not reported.

        A name also stands for the names under it, and for an asset. If at most `all_within` match, all are
        returned.
        """
        with self._reading() as (query, manifest):
            if not manifest:
                return Answer(Reach())
            devices = stored_devices(query)
            leaders, hosts = (
                _TopConversations(_ORDERS[order], offset + limit, all_within),
                [np.zeros(0, np.int64)],
            )
            for found in _by_bucket(
                query, manifest, as_typed(Question(host, peer, tenant, lookups), query), devices
            ):
                leaders.add(found)
                if peer is not None:
                    hosts.append(distinct(_column(found, "device")))
            keys, rows, texts = leaders.read(query, offset)
            reasons = Reasons(query, texts, manifest, devices)
            sources = None if peer is None else len(distinct(np.concatenate(hosts)))
            return Answer(_reach_of(manifest), reasons.explain(keys, rows), leaders.total, sources)

    def totals(self, questions: Sequence[Question]) -> Totals:
        """Add up the conversations that any of the questions asks for."""
        flows = lookups = sent = 0
        hosts, peers = [np.zeros(0, np.int64)], [np.zeros(0, np.uint64)]
        with self._reading() as (query, manifest):
            for found in _by_bucket(query, manifest, questions, stored_devices(query)) if manifest else ():
                column = partial(_column, found)
                counts, facts, names = column("count"), column("facts"), column("name").view(np.uint64)
                flows += int(counts.sum(where=facts < LATE_NAME))
                lookups += int(counts.sum(where=facts >= LOOKUP))
                sent += int(column("sent").sum())
                hosts.append(distinct(column("device")))
                addresses, is_named = address_keys(column("peer_top"), column("peer")), names != 0
                if is_named.any():
                    addresses = np.where(is_named & (column("signs") & DISPUTED == 0), names, addresses)
                peers.append(distinct(addresses))
        return Totals(flows, lookups, sent, *(len(distinct(np.concatenate(own))) for own in (hosts, peers)))

    def check(self) -> None:
        """Refuse a state with a damaged page."""
        with self._reading() as (query, manifest):
            for run in manifest.runs if manifest else ():
                for texts, content in query("SELECT texts, content FROM conversations WHERE run = ?", run.id):
                    check_page(texts, content)

    @contextmanager
    def _reading(self) -> Iterator[tuple[Query, Manifest | None]]:
        """Open a connection whose reads all see one commit, and yield it with the manifest."""
        if not (path := self._folder / FILE_NAME).is_file():
            raise no_state_in(self._folder)
        with explaining_damage(self._folder), read_only(path) as db:
            db.execute("BEGIN")

            def query(statement: str, *values: object) -> list[object]:
                return db.execute(statement, values).fetchall()

            (version,) = db.execute("PRAGMA user_version").fetchone()
            check_format_version(path, version, len(VERSIONS))
            # A new database has no tables yet.
            yield query, stored_manifest(query) if version else None


def stored_manifest(query: Query) -> Manifest | None:
    """Return the manifest, or None if no detector has stored traffic in this state yet."""
    if not (notes := query("SELECT value FROM notes WHERE name = ?", NOTE)):
        return None
    # `fedids recover` keeps either all pages or none.
    has_pages = query("SELECT 1 FROM conversations LIMIT 1")
    return Manifest.of(json.loads(notes[0][0])) if has_pages else Manifest()


@contextmanager
def explaining_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise FedidsError(f"{folder / FILE_NAME}: {error}") from error
    except (Damaged, sqlite3.DatabaseError):
        raise damaged_traffic_in(folder) from None


def _reach_of(manifest: Manifest | None) -> Reach:
    if not manifest:
        return Reach()
    since = None if manifest.since is None else utc(manifest.since)
    return Reach(True, since, sum(manifest.dropped.values()))


_Found = list[tuple[int, Page, np.ndarray]]
"""Pages, each as its id, the page itself, and the places of its wanted rows."""


def _by_bucket(
    query: Query, manifest: Manifest, questions: Sequence[Question], devices: Mapping[int, Device]
) -> Iterator[_Found]:
    """Find the rows that any question asks for, by bucket, so that a conversation's rows come together."""
    selections = [Selection(question, manifest.tenants, devices) for question in questions]
    tests = [selection.pages() for selection in selections]
    test, values = f"({' OR '.join(test for test, _ in tests)})", [one for _, own in tests for one in own]

    def found_in(bucket: int) -> Iterator[tuple[int, Page, np.ndarray]]:
        for run in (run for run in manifest.runs if run.bucket == bucket):
            is_stale = manifest.is_stale(run)
            for id, page in pages_in(query, run, test, *values):
                wanted = reduce(np.logical_or, (selection.rows(page) for selection in selections))
                if is_stale and wanted.any():
                    wanted &= manifest.are_kept(page["timeline"], page["part"])
                if len(places := np.flatnonzero(wanted)):
                    yield id, page, places

    recent = [(id, page, at, page["conversation"][at] % BUCKETS) for id, page, at in found_in(RECENT)]
    for bucket in range(BUCKETS):
        own = ((id, page, places[buckets == bucket]) for id, page, places, buckets in recent)
        if found := [*found_in(bucket), *(one for one in own if len(one[2]))]:
            yield found


class _TopConversations:
    """Finds the first conversations in an order, from only the columns that it takes to rank them."""

    def __init__(self, order: dict[str, np.ufunc], count: int, all_within: int) -> None:
        self._order, self._count, self._all_within = order, count, all_within
        self._keys, self._ranks = np.zeros(0, np.uint64), np.zeros(0)
        self._rows = [np.zeros((3, 0), np.uint64)]
        """The conversation, the page and the place of each row that has been among the first."""
        self.total = 0

    def add(self, found: _Found) -> None:
        keys, cutoff = _column(found, "conversation"), np.inf
        self.total += len(starts_in(np.sort(keys)))
        count = self._count if self.total > self._all_within else self._all_within
        if len(self._ranks) >= count:
            self._keys, self._ranks = self._keys[:count], self._ranks[:count]
            cutoff = self._ranks[-1]
            found = _only(found, wanted := self._may_rank_within(found, keys, cutoff))
            if not len(keys := keys[wanted]):
                return
        order, starts = grouped(keys)
        ranks = np.zeros(len(starts))
        for name, add in self._order.items():
            ranks += _rank(name, add.reduceat(_column(found, name)[order], starts))
        leads = ranks <= cutoff
        every_key = np.append(self._keys, keys[order[starts[leads]]])
        every_rank = np.append(self._ranks, ranks[leads])
        first = np.lexsort((every_key, every_rank))[:count]
        self._keys, self._ranks = every_key[first], every_rank[first]
        at = order[np.repeat(leads, np.diff(starts, append=len(order)))]
        ids = np.repeat([id for id, _, _ in found], [len(places) for _, _, places in found])
        places = np.concatenate([places for _, _, places in found])
        self._rows.append(np.stack([keys[at], ids[at].astype(np.uint64), places[at].astype(np.uint64)]))

    def _may_rank_within(self, found: _Found, keys: np.ndarray, cutoff: float) -> np.ndarray:
        """Select all rows of each conversation that can rank within the cutoff, and few other rows."""
        name, add = next(iter(self._order.items()))
        if add is np.add:  # no single row tells a sum
            return np.ones(len(keys), bool)
        values, hashes, passed = _column(found, name), (keys >> 48).view(np.int64), np.zeros(1 << 16, bool)
        if name == "finding":
            passed[hashes[values >= least_code(-cutoff / _STRENGTH_IN_SECONDS - 0.25)]] = True
        else:
            passed[hashes[_rank(name, values) <= cutoff]] = True
        return np.asarray(passed[hashes])

    def read(self, query: Query, offset: int) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """Return the keys of the first conversations from an offset on, with their rows and texts."""
        every = np.concatenate(self._rows, axis=1)
        _, ids, places = every[:, np.isin(every[0], self._keys[offset:])]
        order, starts = grouped(ids)
        parts, texts = [np.zeros(0, ROW)], dict[int, str]()
        for own in np.split(order, starts[1:]) if len(order) else ():
            page = page_with(query, int(ids[own[0]]))
            parts.append(page.rows(places[own]))
            texts |= page.texts(parts[-1])
        return self._keys[offset:], join(parts), texts


def _column(found: _Found, name: str) -> np.ndarray:
    return np.concatenate([page.column(name, None if len(at) == page.size else at) for _, page, at in found])


def _only(found: _Found, wanted: np.ndarray) -> _Found:
    parts = np.split(wanted, np.cumsum([len(places) for _, _, places in found[:-1]], dtype=int))
    return [
        (id, page, places[own]) for (id, page, places), own in zip(found, parts, strict=True) if own.any()
    ]


def _rank(name: str, values: np.ndarray) -> np.ndarray:
    """Turn a column's values into ranks, of which the lowest comes first."""
    if name == "finding":
        return np.asarray(-_STRENGTH_IN_SECONDS * strengths_of(values))
    return np.asarray(values if name == "first" else -1.0 * values)

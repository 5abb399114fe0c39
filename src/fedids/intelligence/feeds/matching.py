"""Matches traffic against the operator's own threat intelligence files, and the federation's indicators."""

import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.core.watching import FileWatch, file_version
from fedids.detection.detectors.leads import Leads
from fedids.detection.ingest.addresses import Networks, numbers_of
from fedids.detection.peers.name_patterns import LISTED_DOMAIN, NamePattern, NameTable
from fedids.intelligence.allowlist import ALLOWLIST_FILE, usable_allowlist
from fedids.intelligence.feeds.feed_files import read_feed
from fedids.intelligence.watchlist import Watchlist, digest_of

_log = logging.getLogger("fedids")


class FeedFile:
    """Follows one feed file. If a new version cannot be read, the old entries stay in use."""

    def __init__(self, path: Path) -> None:
        self._path, self._version = path, file_version(path)
        self._load(read_feed(path))

    def _load(self, entries: pl.DataFrame) -> None:
        now, starts, expires = time.time(), pl.col("starts"), pl.col("expires")
        self._entries = entries.remove(expires <= now)
        changes = pl.min_horizontal(expires.min(), starts.filter(starts > now).min(), float("inf"))
        self._next_change = self._entries.select(changes).item()
        valid = self._entries.remove(starts > now)
        self._networks = Networks(valid.drop("name", "subdomains"))
        self._names = NameTable(valid.select("name", "subdomains", "note"))

    @property
    def version(self) -> object:
        self._refresh()
        return self._version, self._next_change

    @property
    def has_names(self) -> bool:
        self._refresh()
        return bool(self._names)

    def lookup(self, addresses: pl.Series, numbers: pl.Series) -> dict[str, str]:
        self._refresh()
        at = self._networks.find(numbers)
        notes = self._networks.ranges["note"].gather(at.drop_nulls())
        return {
            address: self._why(address, note)
            for address, note in zip(addresses.filter(at.is_not_null()), notes, strict=True)
        }

    def lookup_names(self, names: pl.Series) -> dict[str, str]:
        """Return the listed names, each with a sentence that says why.

        The sentence names the feed's entry. So it holds no text from a log, and is the same for all names in
        a domain.
        """
        at = self._names.find(names)
        entries = self._names.patterns.select("name", "note")[at.drop_nulls()]
        return {
            name: self._why(f"{LISTED_DOMAIN} {domain}", note)
            for name, (domain, note) in zip(names.filter(at.is_not_null()), entries.rows(), strict=True)
        }

    def _why(self, subject: str, note: str | None) -> str:
        why = f"{subject} is listed in {self._path.name}"
        return f"{why}: {printable(note[:200])}" if note else why

    def _refresh(self) -> None:
        if (version := file_version(self._path)) != self._version:
            self._version = version
            try:
                self._load(self._new_entries())
            except (FedidsError, OSError) as error:
                _log.warning("the entries read before stay in use: %s", error)
        if time.time() >= self._next_change:
            self._load(self._entries)

    def _new_entries(self) -> pl.DataFrame:
        entries = read_feed(self._path)
        if entries.is_empty() and not self._entries.is_empty():
            if not self._path.read_bytes().strip():
                raise FedidsError(f"{self._path} is empty, as after a download that failed.")
            _log.warning("%s now lists nothing.", self._path)
        return entries


class Watchlists:
    """Everything that a detector watches for. The state folder's allowlist overrides every feed."""

    def __init__(
        self,
        files: Iterable[Path | str] = (),
        state: Path | str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._feeds = [FeedFile(Path(file)) for file in files]
        self._state = Path(state) if state else None
        self._federation = Watchlist(state, clock) if state else None
        self._allowlist = FileWatch(Path(state or "") / ALLOWLIST_FILE)
        self._allowed, self._allowed_names = Networks.of(()), NameTable.of(())

    def __bool__(self) -> bool:
        """Return whether anything is watched for at present."""
        return bool(self._feeds or self._federation)

    @property
    def has_names(self) -> bool:
        """Whether any feed, or the federation, lists a name at present."""
        return any(source.has_names for source in (*self._feeds, self._federation) if source)

    @property
    def version(self) -> str:
        """A hash that changes when what can match changes. The federation's part covers the allowlist too."""
        shared = None if self._federation is None else self._federation.version
        return digest_of([shared, *(feed.version for feed in self._feeds)])

    @property
    def leads(self) -> Leads:
        return self._federation.leads if self._federation else Leads()

    def lookup(self, peers: pl.Series) -> dict[str, str]:
        """Return the listed ones among these addresses and names, each with a sentence that says why."""
        listed: dict[str, str] = {}
        peers = peers.cast(pl.String).drop_nulls()
        if self._feeds:
            self._read_allowlist()
            numbers = numbers_of(peers)
            watched = ~self._allowed.contain(numbers)
            for feed in reversed(self._feeds):
                listed |= feed.lookup(peers.filter(watched), numbers.filter(watched))
            names = peers.filter(numbers.is_null())
            if len(names) and self.has_names:
                names = names.filter(~self._allowed_names.contain(names))
                for feed in reversed(self._feeds):
                    listed |= feed.lookup_names(names)
        reported = self._federation.lookup(peers) if self._federation else {}
        # A plain string, unlike a `Reported`, says that the site knew of the peer from a feed of its own.
        return listed | {peer: str(why) if peer in listed else why for peer, why in reported.items()}

    def _read_allowlist(self) -> None:
        if self._state and self._allowlist.changed():
            try:
                ends = usable_allowlist(self._state)
                self._allowed = Networks.of(str(end) for end in ends if not isinstance(end, NamePattern))
                self._allowed_names = NameTable.of(end for end in ends if isinstance(end, NamePattern))
            except (FedidsError, OSError) as error:
                _log.warning("the allowlist stays as it was: %s", error)

"""Matching traffic against the operator's own threat intelligence files, and the federation's indicators."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection.ingest.addresses import Networks, numbers_of
from fedids.intelligence.allowlist import ALLOWLIST_FILE, usable_allowlist
from fedids.intelligence.feed_files import read_feed
from fedids.intelligence.watchlist import Watchlist, file_version

_log = logging.getLogger("fedids")


class FeedFile:
    """Follows one file. A new version that cannot be read leaves the old entries at work."""

    def __init__(self, path: Path) -> None:
        self._path, self._version = path, file_version(path)
        self._load(read_feed(path))

    def _load(self, entries: pl.DataFrame) -> None:
        expires = pl.col("expires")
        self._entries = entries.remove(expires <= time.time())
        self._next_expiry = self._entries.select(expires.min().fill_null(float("inf"))).item()
        self._networks = Networks(self._entries)

    def lookup(self, addresses: pl.Series, numbers: pl.Series) -> dict[str, str]:
        self._refresh()
        at = self._networks.find(numbers)
        notes = self._networks.ranges["note"].gather(at.drop_nulls())
        return {
            address: f"{address} is listed in {self._path.name}{f': {printable(note[:200])}' if note else ''}"
            for address, note in zip(addresses.filter(at.is_not_null()), notes, strict=True)
        }

    def _refresh(self) -> None:
        if (version := file_version(self._path)) != self._version:
            self._version = version
            try:
                self._load(read_feed(self._path))
            except (FedidsError, OSError) as error:
                _log.warning("the entries read before stay in use: %s", error)
        if time.time() >= self._next_expiry:
            self._load(self._entries)


class Watchlists:
    """All that a detector watches for. The state folder's allowlist outranks every feed."""

    def __init__(self, files: Iterable[Path | str] = (), state: Path | str | None = None) -> None:
        self._feeds = [FeedFile(Path(file)) for file in files]
        self._state = Path(state) if state else None
        self._federation = Watchlist(state) if state else None
        self._allowed, self._version = Networks.of(()), object()

    def __bool__(self) -> bool:
        """Whether anything is watched for at present."""
        return bool(self._feeds or self._federation)

    def lookup(self, addresses: pl.Series) -> dict[str, str]:
        listed: dict[str, str] = {}
        if self._feeds:
            numbers = numbers_of(addresses)
            watched = ~self._allowlist().contain(numbers)
            for feed in reversed(self._feeds):
                listed |= feed.lookup(addresses.filter(watched), numbers.filter(watched))
        return listed | (self._federation.lookup(addresses) if self._federation else {})

    def _allowlist(self) -> Networks:
        if self._state and (version := file_version(self._state / ALLOWLIST_FILE)) != self._version:
            self._version = version
            try:
                self._allowed = Networks.of(map(str, usable_allowlist(self._state)))
            except (FedidsError, OSError) as error:
                _log.warning("the allowlist stays as it was: %s", error)
        return self._allowed

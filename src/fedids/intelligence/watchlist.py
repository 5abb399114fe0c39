"""Matching a detector's traffic against the site's indicators."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import write_file
from fedids.intelligence.addresses import Exempt, parse, token_of
from fedids.intelligence.allowlist import ALLOWLIST_FILE, read_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.indicators import INDICATORS_FILE, MATCHES_FILE, Held, Listed, Matches

_REMEMBERED = 200_000
_log = logging.getLogger("fedids")


class Watchlist:
    """Follows the state folder's indicators and allowlist as they change.

    While either cannot be read it matches nothing and logs why: detection itself must go on.
    """

    def __init__(self, state: Path | str, clock: Callable[[], float] = time.time) -> None:
        self._state, self._clock = Path(state), clock
        self._versions: object = None
        self._secret, self._exempt = b"", Exempt(())
        self._by_token: dict[str, Listed] = {}
        self._matches: dict[str, Listed] = {}
        self._checked: set[str] = set()
        self._excused: set[str] = set()
        self._kept: tuple[str, ...] = ()
        with suppress(FedidsError, OSError):  # the next match writes the file anew
            self._kept = (load(self._state / MATCHES_FILE, Matches) or Matches()).addresses

    def lookup(self, addresses: pl.Series) -> dict[str, str]:
        self._refresh()
        if not self._by_token:
            return {}
        batch, now = set(addresses.to_list()), self._clock()
        if len(self._checked) > _REMEMBERED:
            self._checked.clear()
        for text in batch - self._checked:
            self._match(text)
        self._checked |= batch
        self._keep()
        return {
            text: listed.why
            for text, listed in self._matches.items()
            if text in batch and text not in self._excused and listed.expires.timestamp() > now
        }

    def _match(self, text: str) -> None:
        # Parsing costs more than hashing, and only IPv6 has several spellings.
        spelt = str(parse(text)) if ":" in text else text
        listed = self._by_token.get(token_of(self._secret, spelt))
        if listed and (address := parse(text)):
            self._matches[text] = replace(listed, address=spelt)
            if address in self._exempt:
                self._excused.add(text)

    def _keep(self) -> None:
        """Only a match shows which address a token stands for, and the site's exports need to know."""
        addresses = tuple(sorted(self._matches))
        if addresses != self._kept:
            self._kept = addresses
            try:
                write_file(self._state / MATCHES_FILE, Matches(addresses=addresses).to_bytes(), private=True)
            except OSError as error:
                _log.warning("exports will lack the latest listed addresses: %s", error)

    def _refresh(self) -> None:
        versions = [file_version(self._state / name) for name in (INDICATORS_FILE, ALLOWLIST_FILE)]
        if versions == self._versions:
            return
        self._versions, self._by_token, self._matches = versions, {}, {}
        self._checked, self._excused = set(), set()
        try:
            if held := load(self._state / INDICATORS_FILE, Held):
                self._secret, self._exempt = held.secret, Exempt.of(held.own, read_allowlist(self._state))
                self._by_token = {one.token: Listed.of(one) for one in held.feed.indicators}
        except (FedidsError, OSError) as error:
            _log.warning("no indicator is matched until this is mended: %s", error)
        for text in self._kept:
            self._match(text)


def file_version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns

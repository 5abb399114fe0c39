"""Matching a detector's traffic against the site's indicators."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.intelligence.addresses import Exempt, parse, token_of
from fedids.intelligence.allowlist import ALLOWLIST_FILE, usable_allowlist
from fedids.intelligence.files import load
from fedids.intelligence.indicators import INDICATORS_FILE, Held, Listed

_log = logging.getLogger("fedids")


class Watchlist:
    """Follows the state folder's indicators and allowlist as they change.

    While the indicators cannot be read it matches nothing and logs why: detection itself must go on.
    """

    def __init__(self, state: Path | str, clock: Callable[[], float] = time.time) -> None:
        self._state, self._clock = Path(state), clock
        self._versions: object = None
        self._secret: bytes | None = None
        self._exempt = Exempt(())
        self._listed: dict[str, Listed] = {}

    def __bool__(self) -> bool:
        self._refresh()
        return bool(self._listed)

    def lookup(self, addresses: pl.Series) -> dict[str, str]:
        self._refresh()
        found, now = {}, self._clock()
        for text in addresses.to_list() if self._listed else ():
            # Parsing is slow, and only IPv6 has several spellings.
            spelt = str(parse(text)) if ":" in text else text
            listed = self._listed.get(token_of(self._secret, spelt) if self._secret else spelt)
            if listed and listed.expires.timestamp() > now and (at := parse(text)) and at not in self._exempt:
                found[text] = replace(listed, address=spelt).why
        return found

    def _refresh(self) -> None:
        versions = [file_version(self._state / name) for name in (INDICATORS_FILE, ALLOWLIST_FILE)]
        if versions == self._versions:
            return
        self._versions, self._listed = versions, {}
        try:
            if held := load(self._state / INDICATORS_FILE, Held):
                self._secret, self._exempt = held.secret, Exempt.of(held.own, usable_allowlist(self._state))
                self._listed = {one.address or one.token: one for one in held.listed(held.witnesses)}
        except (FedidsError, OSError) as error:
            _log.warning("no indicator is matched until this is mended: %s", error)


def file_version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns

"""Matches a detector's traffic against the indicators that the site has received from the federation."""

import hashlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from fedids.core.addresses import parse_address
from fedids.core.errors import FedidsError
from fedids.core.versioned import read_if_present
from fedids.core.watching import FileWatch, file_version
from fedids.detection.detectors.leads import Leads
from fedids.detection.incidents.incident import Reported
from fedids.intelligence.allowlist import ALLOWLIST_FILE, usable_allowlist
from fedids.intelligence.exchange.subjects import token_of
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.indicators import INDICATORS_FILE, Listed, StoredIndicators

_log = logging.getLogger("fedids")


class Watchlist:
    """Follows the state folder's indicators and allowlist as they change.

    While the indicators cannot be read it matches nothing and logs why: detection itself must go on.
    """

    def __init__(self, state: Path | str, clock: Callable[[], float] = time.time) -> None:
        self._state, self._clock = Path(state), clock
        self._files = FileWatch(self._state / INDICATORS_FILE, self._state / ALLOWLIST_FILE)
        self._secret: bytes | None = None
        self._exempt = Exempt(())
        self._listed: dict[str, Listed] = {}
        self._others: list[Listed] = []
        self._arrived: dict[str, float] = {}
        self._clients_alert = False
        self._leads, self._leads_expire = Leads(), 0.0

    def __bool__(self) -> bool:
        self._refresh()
        return bool(self._listed or self._others)

    @property
    def version(self) -> str:
        """A hash that changes when what can match changes, but not when an exchange merely renews
        the list.
        """
        self._refresh()
        now = self._clock()
        others = {f"{one.subject} {one.suspected} {not one.token}": one for one in self._others}
        live = [key for key, one in (self._listed | others).items() if one.expires.timestamp() > now]
        return digest_of([sorted(live), file_version(self._state / ALLOWLIST_FILE)])

    @property
    def has_names(self) -> bool:
        return bool(self.leads.names)

    @property
    def leads(self) -> Leads:
        self._refresh()
        if (now := self._clock()) >= self._leads_expire:
            live = [one for one in self._others if one.expires.timestamp() > now]
            self._leads_expire = min((one.expires.timestamp() for one in live), default=math.inf)
            self._leads = Leads(
                {str(one.subject): self._why(one) for one in live if not one.token},
                {one.name: self._why(one) for one in live if one.name and one.token and not one.suspected},
                {one.name: self._why(one) for one in live if one.name and one.suspected},
                {one.client: self._why(one) for one in live if one.client},
                self._clients_alert,
            )
        return self._leads

    def lookup(self, addresses: pl.Series) -> dict[str, str]:
        """Find the listed ones among addresses and names. A name matches only itself."""
        names, now = self.leads.names, self._clock()
        named = addresses.filter(addresses.is_in(list(names))).to_list() if names else []
        found: dict[str, str] = {name: names[name] for name in named}
        for text in addresses.to_list() if self._listed else ():
            # Parsing is slow, and only IPv6 can be written in several ways.
            canonical = str(parse_address(text)) if ":" in text else text
            listed = self._listed.get(token_of(self._secret, canonical) if self._secret else canonical)
            if (
                listed
                and listed.expires.timestamp() > now
                and (at := parse_address(text))
                and at not in self._exempt
            ):
                found[text] = self._why(replace(listed, address=canonical))
        return found

    def _why(self, listed: Listed) -> Reported:
        return Reported(listed.why, self._arrived.get(listed.key, 0.0))

    def _refresh(self) -> None:
        if not self._files.changed():
            return
        self._listed, self._others, self._leads_expire = {}, [], 0.0
        try:
            if held := read_if_present(self._state / INDICATORS_FILE, StoredIndicators):
                self._secret, self._exempt = held.secret, Exempt.of(held.own, usable_allowlist(self._state))
                listed, self._clients_alert = held.listed(held.witnesses), held.client_alerts
                self._arrived = held.arrived
                self._listed = {
                    str(one.address or one.token): one for one in listed if one.address or held.secret
                }
                others = [*(one for one in listed if one.name or one.client), *held.published()]
                self._others = [one for one in others if not self._exempt.covers(str(one.subject))]
        except (FedidsError, OSError) as error:
            _log.warning("no indicator is matched until this is fixed: %s", error)


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()

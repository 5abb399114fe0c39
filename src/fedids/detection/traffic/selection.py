"""Turning a query for conversations into an SQL test of pages, and a test of their rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any

import numpy as np

from fedids.core.addresses import IPV4, number_of, parse_network, pseudonym_of
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection.peers import signs
from fedids.detection.traffic import rows
from fedids.detection.traffic.devices import Device
from fedids.detection.traffic.pages import Page, Query, host_hashes, places_of

End = str | Sequence[str] | None
"""An address, a network or a name, or a list of addresses."""

_HALF = 1 << 64
_MOST_HASHES = 100


@dataclass(frozen=True)
class _Addresses:
    """The addresses from `low` to `high`, which are a network, or only those with these `keys`."""

    low: int
    high: int
    keys: np.ndarray | None = None

    @classmethod
    def of(cls, end: str | Sequence[str]) -> "_Addresses":
        if not isinstance(end, str):
            numbers = [cls.of(one).low for one in end]
            return cls(min(numbers, default=1), max(numbers, default=0), rows.address_keys(*_halves(numbers)))
        if network := parse_network(end):
            low = number_of(str(network[0]))
            return cls(low, low + network.num_addresses - 1)
        return cls(number := int.from_bytes(pseudonym_of(end.removeprefix("*."))), number)

    def hold(self, page: Page, end: str) -> np.ndarray:
        if self.keys is not None:
            return np.isin(rows.address_keys(page[f"{end}_top"], page[end]), self.keys)
        (top, bottom), (last_top, last_bottom) = divmod(self.low, _HALF), divmod(self.high, _HALF)
        # No IPv6 network holds the IPv4 addresses, or the zeros of a lookup.
        top = max(top, self.low < IPV4)
        return np.asarray(page.within(f"{end}_top", top, last_top) & page.within(end, bottom, last_bottom))


@dataclass(frozen=True)
class Question:
    """A query of the stored traffic. A field that is None does not restrict it."""

    host: End = None
    """The source. It may be a device's name or MAC address too, and stands for its device at any address."""
    peer: End = None
    """The destination. A name may be written as `*.domain`."""
    tenant: str | None = None
    """The empty name stands for the sensors that belong to no tenant."""
    lookups: bool | None = None
    """Whether DNS lookups are wanted in place of connections. If None, a name gets both."""
    port: int | None = None
    """The destination port. A lookup has port 53."""
    to_home: bool | None = None
    nameless: bool = False
    """Whether only flows without a trusted name are wanted."""


class Selection:
    """A `Question`, prepared for a state that has these tenants and devices."""

    def __init__(
        self, question: Question, tenants: Sequence[str | None], devices: Mapping[int, Device]
    ) -> None:
        host, peer = (end.strip() if isinstance(end, str) else end for end in (question.host, question.peer))
        self._hosts, self._peers = (None if end is None else _Addresses.of(end) for end in (host, peer))
        self._devices = [key for key, one in devices.items() if isinstance(host, str) and one.is_called(host)]
        self._names = _names_of(peer) if isinstance(peer, str) and not parse_network(peer) else None
        self._question, tenant, lookups = question, question.tenant, question.lookups
        # A row's fields must lie in these ranges. A tenant without any traffic gets a number that no row has.
        self._ranges = {"facts": (rows.LOOKUP, 2 * rows.LOOKUP) if lookups else (0, rows.LATE_NAME - 1)}
        if self._names and not lookups:
            self._ranges["facts"] = 0, 2 * rows.LOOKUP if lookups is None else rows.LOOKUP - 1
        if tenant is not None:
            self._ranges["tenant"] = (place := [*tenants, tenant].index(tenant or None), place)

    def pages(self) -> tuple[str, list[object]]:
        """Return an SQL test that every page with a wanted row passes, and its values."""
        # Lookups have no peer's address, and so come first in a run.
        tests: dict[str, Collection[object]] = {"low = 0" if self._question.lookups else "1": ()}
        if (hosts := self._hosts) and hosts.low == hosts.high:
            keys = [*rows.address_keys(*_halves([hosts.low])).view(np.int64), *self._devices]
            hashes = [one_hash.tobytes() for one_hash in host_hashes(np.array(keys, np.int64))[:, np.newaxis]]
            if len(hashes) <= _MOST_HASHES:
                tests[" OR ".join(["instr(hosts, ?)"] * len(hashes))] = hashes
        if self._peers:
            places = places_of(*_halves([self._peers.low, self._peers.high])).tolist()
            if self._names:
                line = f"{self._names[0]}\n".encode(errors="replace")
                tests["high >= ? AND low <= ? OR instr(texts, ?)"] = *places, line
            else:
                tests["high >= ? AND low <= ?"] = places
        return " AND ".join(f"({test})" for test in tests), [one for own in tests.values() for one in own]

    def rows(self, page: Page) -> np.ndarray:
        """Tell which of the page's rows are wanted."""
        wanted = np.ones(page.size, bool)
        for passes in self._tests(page):
            if not (wanted := wanted & passes).any():
                break
        return wanted

    def _tests(self, page: Page) -> Iterator[np.ndarray]:
        question = self._question
        if self._peers:
            found = self._peers.hold(page, "peer")
            if self._names and (named := page.has_name(*self._names)).any():
                found |= named & (page["signs"] & signs.DISPUTED == 0)
            yield found
        if self._hosts:
            yield self._hosts.hold(page, "host") | (
                np.isin(page["device"], self._devices) if self._devices else False
            )
        yield from (page.within(name, *bounds) for name, bounds in self._ranges.items())
        if question.port is not None:
            yield page["port"] == question.port
        if question.to_home is not None:
            yield (page["facts"] & rows.TO_HOME > 0) == question.to_home
        if question.nameless:
            yield (page["name"] == 0) | (page["signs"] & signs.DISPUTED > 0)


def as_typed(question: Question, query: Query) -> list[Question]:
    """Expand a question as a person means it: a domain has the names under it, and an asset its addresses."""
    if question.lookups and isinstance(question.peer, str) and parse_network(question.peer):
        raise FedidsError("lookups are kept by host and name, and not by resolver. Give a name as the peer.")
    questions = [question]
    if isinstance(peer := question.peer, str) and not parse_network(peer):
        questions = [replace(question, peer=f"*.{peer.strip().lstrip('*.')}")]
    for field in ("host", "peer"):
        if isinstance(name := getattr(question, field), str) and not parse_network(name):
            assets = list(_assets_named(name, query))
            questions += [
                replace(one, tenant=tenant or one.tenant, **{field: end})
                for one in questions
                for end, tenant in assets
                if tenant is None or one.tenant in (None, tenant)
            ]
    return questions


def _assets_named(name: str, query: Query) -> Iterator[tuple[Any, str | None]]:
    """Yield each network of the assets that have this name, and a list of their addresses, with
    the tenant.
    """
    singles = defaultdict[str | None, list[str]](list)
    statement = "SELECT low, high, tenant FROM assets WHERE name = ? COLLATE NOCASE"
    for low, high, tenant in query(statement, printable(name.strip())):
        first = ip_address(rows.address_text(*divmod(int(low, 16), _HALF)))
        if free := (int(high, 16) - int(low, 16)).bit_length():
            yield f"{first}/{first.max_prefixlen - free}", tenant
        else:
            singles[tenant].append(str(first))
    yield from ((some if some[1:] else some[0], tenant) for tenant, some in singles.items())


def check_end(option: str, text: str | None) -> None:
    """Refuse what looks like a mistyped address, which would pass for a name that nobody has used."""
    if text is None or parse_network(text.strip()):
        return
    if not text.strip() or "/" in text or not text.strip("0123456789. "):
        raise FedidsError(
            f"{option}: '{printable(text)}' is not an address, a network like 10.1.0.0/16, or a name"
        )


def _names_of(text: str) -> tuple[str, bool]:
    """Return a normalised name, and whether the names under it are meant too."""
    if not text.isascii():
        from fedids.detection.peers.name_patterns import plain_name  # it imports Polars

        text = plain_name(text)
    name, wildcards = re.subn(r"^\*?\.", "", text.lower().removesuffix("."))
    return name, bool(wildcards)


def _halves(numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    tops, bottoms = np.array([divmod(number, _HALF) for number in numbers], np.uint64).reshape(-1, 2).T
    return tops, bottoms

"""Looking a name up in the maintained lists and the site's own: its registered domain, and its reputation.

The lists are held as sorted hashes, and are read when the first name is met.
"""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import polars as pl

from fedids.core.arrays import GOLDEN
from fedids.core.compiled import compiled, inlined
from fedids.detection.ingest.addresses import Networks, numbers_of, ranges_of
from fedids.detection.peers import signs, vendors
from fedids.detection.peers.lists import (
    ABUSED_SITES,
    DYNAMIC_DNS,
    list_file,
    public_suffix_rules,
    warning_list,
)
from fedids.detection.peers.name_patterns import plain_name
from fedids.features.keys import joined_bytes, mix

FACTS = np.dtype([("name", "i8"), ("domain", "i8"), ("prefix", "i4"), ("signs", "u4")])
"""What is known of a name: its key, its registered domain's key, the bytes before that domain, and
its signs.
"""

# An entry of the table is a hash in its high bits, and in its low ones what the lists say of that text.
_SUFFIX, _WILDCARD, _EXCEPTION, _PRIVATE = (1 << bit for bit in range(4))
# Under a suffix of these kinds, customers run programs, choose their addresses, or only have accounts.
_PLATFORM, _DYNAMIC, _ACCOUNTS = (1 << bit for bit in range(4, 7))
_KNOWN_DOMAIN, _KNOWN_NAME, _TRUSTED, _OPEN_SITE, _ADDRESS_CHECK, _VENDORS_OWN = (
    1 << bit for bit in range(7, 13)
)
_MEANING = np.uint64((1 << 13) - 1)
# The seed differs in each process, so that nobody can work out a name that passes for a listed one.
_SEED = np.uint64(secrets.randbits(64))
_DOT = ord(".")

_POPULAR, _RANKED, _OFTEN_ASKED = "tranco10k", "tranco", "cisco_top20k"
_VENDORS = ("google", "microsoft", "microsoft-office365", "microsoft-win10-connection-endpoints")
_ADDRESS_CHECKS = "whats-my-ip"
_RESOLVERS = ("public-dns-v4", "public-dns-v6")
_NEVER_PUBLIC = ("arpa", "local", "localdomain", "lan", "home", "internal", "corp")


class Knowledge:
    """The built-in lists, plus the site's own `well_known` domains and networks and `shared` platforms."""

    def __init__(self, well_known: Sequence[str] = (), shared: Sequence[str] = ()) -> None:
        entries = pl.Series(list(well_known), dtype=pl.String)
        ranges = ranges_of(entries)
        self._own_networks = Networks(ranges)
        self._own = {_TRUSTED: entries.filter(ranges["low"].is_null()), _SUFFIX | _PLATFORM: shared}

    def facts(self, names: pl.Series) -> np.ndarray:
        """Return a row of `FACTS` for each of these names, which must be in lower case and not null."""
        facts = np.zeros(len(names), FACTS)
        _look_up(*joined_bytes(names), self._table, _ranked(), _SEED, facts)
        # An address that a proxy was asked for is its own domain.
        if (is_address := names.str.contains(r":|\.\d+$").to_numpy()).any():
            facts["domain"][is_address], facts["prefix"][is_address] = facts["name"][is_address], 0
            facts["signs"][is_address] = signs.NAMED | signs.UNKNOWN
        return facts

    def domains(self, names: Sequence[str]) -> list[str]:
        """Return each name's registered domain. A name that has none stands for itself."""
        prefixes = self.facts(pl.Series(names, dtype=pl.String))["prefix"].tolist() if names else []
        return [name.encode()[prefix:].decode() for name, prefix in zip(names, prefixes, strict=True)]

    def vendor_of(self, address: str) -> str | None:
        """Name the vendor whose service range the address is in, if nobody else can rent it."""
        if (
            self._own_networks.ranges.height
            and self._own_networks.contain(numbers_of(pl.Series([address])))[0]
        ):
            return "the site's own list"
        return vendors.vendor_of(address)

    def needs_no_name(self, address: str) -> bool:
        return bool(self._called_by_address.contain(numbers_of(pl.Series([address])))[0])

    @property
    def vendor_bounds(self) -> np.ndarray:
        return self._called_by_address.bounds

    @cached_property
    def _called_by_address(self) -> Networks:
        """The addresses that clients use without a name: vendors', the site's listed ones, and resolvers'."""
        listed = pl.DataFrame(
            vendors.service_ranges(), dict.fromkeys(("low", "high"), pl.UInt128), orient="row"
        )
        resolvers = ranges_of(pl.Series([one for name in _RESOLVERS for one in warning_list(name)]))
        return Networks(pl.concat([listed, resolvers, self._own_networks.ranges]))

    @cached_property
    def _table(self) -> np.ndarray:
        return _merged([_listed(), *(_entries(texts, meaning) for meaning, texts in self._own.items())])


def _entries(texts: Iterable[str], meaning: int) -> np.ndarray:
    names = pl.Series(texts if isinstance(texts, pl.Series) else list(texts), dtype=pl.String)
    hashes = np.empty(len(names), np.uint64)
    _hash(*joined_bytes(names.str.to_lowercase().str.strip_chars("*.")), _SEED, hashes)
    return hashes & ~_MEANING | np.uint64(meaning)


def _merged(parts: list[np.ndarray]) -> np.ndarray:
    """Merge the entries into one sorted entry for each text, which has all its meanings."""
    entries = np.sort(np.concatenate(parts))
    firsts = np.flatnonzero(np.append(True, (entries[1:] ^ entries[:-1]) > _MEANING))
    return np.asarray(np.bitwise_or.reduceat(entries, firsts))


@cache
def _listed() -> np.ndarray:
    abused, popular = warning_list(ABUSED_SITES), warning_list(_POPULAR)
    # A leading dot marks a site that gives a subdomain to anybody. A popular one has many names of its own
    # too, and the public suffix list tells where its customers run programs.
    shared = {entry[1:] for entry in abused if entry[0] == "."}
    lists = {
        _KNOWN_DOMAIN: popular,
        _KNOWN_DOMAIN | _VENDORS_OWN: [entry for name in _VENDORS for entry in warning_list(name)],
        _KNOWN_NAME: warning_list(_OFTEN_ASKED),
        _SUFFIX | _DYNAMIC: warning_list(DYNAMIC_DNS),
        _SUFFIX | _PLATFORM: shared.difference(popular),
        _SUFFIX | _ACCOUNTS: shared.intersection(popular),
        _OPEN_SITE: abused,
        _ADDRESS_CHECK: warning_list(_ADDRESS_CHECKS),
        _PRIVATE: _NEVER_PUBLIC,
    }
    return _merged([*(_entries(texts, meaning) for meaning, texts in lists.items()), *_suffix_rules()])


def _suffix_rules() -> Iterator[np.ndarray]:
    """Yield the entries of the Public Suffix List."""
    for rules, platform in zip(public_suffix_rules(), (0, _PLATFORM), strict=True):
        rules += [plain_name(rule) for rule in rules if not rule.isascii()]
        yield _entries((rule for rule in rules if rule[0] not in "*!"), _SUFFIX | platform)
        yield _entries((rule for rule in rules if rule[0] == "*"), _WILDCARD | platform)
        yield _entries((rule[1:] for rule in rules if rule[0] == "!"), _EXCEPTION)


@cache
def _ranked() -> np.ndarray:
    """Return the hashes of the million most popular domains, which take 8 MB.

    Their file is read in parts, since it would take 100 MB whole.
    """
    parts = []
    with list_file(_RANKED).open("rb") as file:
        while block := file.read(1 << 20) + file.readline():
            words = pl.Series([block.decode()]).str.extract_all(r'[^"\s,]+').explode().drop_nulls()
            parts.append(_entries(words, _KNOWN_DOMAIN))
    ranked = np.concatenate(parts)
    ranked.sort()
    return ranked


@inlined
def _hashed(state: Any, byte: Any) -> Any:
    state = (state ^ np.uint64(byte)) * GOLDEN
    return state ^ state >> np.uint64(29)


@compiled
def _hash(content: Any, lengths: Any, seed: Any, hashes: Any) -> None:
    """Hash each name from its end, so that a lookup gets the hash of every domain above a name in
    one pass.
    """
    begin = 0
    for row in range(len(lengths)):
        state = seed
        for at in range(begin + lengths[row] - 1, begin - 1, -1):
            state = _hashed(state, content[at])
        hashes[row] = state
        begin += lengths[row] + 1


@inlined
def _meaning(table: Any, state: Any) -> int:
    """Find a hash in a sorted table, and return the bits that say which lists have it."""
    wanted, low, high = state & ~_MEANING, 0, len(table)
    while low < high:
        middle = (low + high) >> 1
        if table[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return (
        int(np.int64(table[low] & _MEANING)) if low < len(table) and table[low] & ~_MEANING == wanted else 0
    )


@compiled
def _look_up(content: Any, lengths: Any, table: Any, ranked: Any, seed: Any, facts: Any) -> None:
    """Fill in the `facts` of each name, going through its labels from the right."""
    begin = 0
    for row in range(len(lengths)):
        fact, state, domain_state, key = facts[row], seed, seed, np.uint64(0)
        # `above` is what the lists say of the parent domain, and `under` is what they say of all labels so
        # far.
        labels = above = under = known = platform = domain_labels = 0
        after_suffix = False
        for at in range(begin + lengths[row] - 1, begin - 1, -1):
            state, key = _hashed(state, content[at]), _hashed(key, content[at])
            if at > begin and content[at - 1] != _DOT:
                continue
            labels += 1
            meaning = _meaning(table, state)
            is_suffix = labels == 1 or ((meaning & _SUFFIX or above & _WILDCARD) and not meaning & _EXCEPTION)
            if after_suffix or is_suffix or meaning & _EXCEPTION:
                # Until a label follows it, a suffix stands for its own domain.
                fact.domain = mix(key, key)
                fact.prefix = at - begin
                domain_state = state
                domain_labels = labels
                known = meaning & _KNOWN_DOMAIN
            if is_suffix and at > begin:
                platform = (meaning | above) & (_PLATFORM | _DYNAMIC | _ACCOUNTS)
                # A vendor keeps its own services under such suffixes too, unless attackers are known there.
                if platform and (meaning | under) & _VENDORS_OWN and not (meaning | under) & _OPEN_SITE:
                    platform = _ACCOUNTS
            elif labels > domain_labels:
                known |= meaning & _KNOWN_DOMAIN
            under |= meaning if labels == 1 else meaning & ~_PRIVATE
            above, after_suffix = meaning, bool(is_suffix)
        fact.name = mix(key, key)
        fact.signs = signs.NAMED | signs.ADDRESS_CHECK * (under & _ADDRESS_CHECK != 0)
        if under & _TRUSTED:
            fact.signs |= signs.WELL_KNOWN
        elif under & _PRIVATE or labels < 2:
            fact.signs |= signs.NOT_PUBLIC
        elif known or above & _KNOWN_NAME:
            fact.signs |= signs.WELL_KNOWN | signs.OPEN_SITE * (under & _OPEN_SITE != 0)
        elif platform:
            fact.signs |= signs.TENANT | signs.HOSTED * (not platform & _DYNAMIC)
            fact.signs |= signs.UNKNOWN * (platform != _ACCOUNTS) | signs.OPEN_SITE * (
                under & _OPEN_SITE != 0
            )
        elif not _meaning(ranked, domain_state):
            fact.signs |= signs.UNKNOWN
        begin += lengths[row] + 1

"""Domain names as people write them in suppressions, allowlists, feeds and searches.

`vendor.example` is that one name. `*.vendor.example` is that name and every name under it.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

import polars as pl

from fedids.detection.peers.lists import ABUSED_SITES, DYNAMIC_DNS, public_suffix_rules, warning_list

LISTED_DOMAIN = "the domain"
"""An incident's note begins with these words if a name is listed, and not an address."""

_LONGEST_NAME = 253
# The last label begins with a letter, so that a mistyped address is never taken for a name.
_NAME = r"^(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{1,62}$"
_MISTYPED_ADDRESS = r"^(?:\d+\.){3}[^.]*$"
_WILDCARD = r"^\*?\."
_NAMES = pl.col("name")


@dataclass(frozen=True)
class NamePattern:
    """A normalised `name`. If `subdomains` is true, the names under it match too."""

    name: str
    subdomains: bool = False

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read a pattern in any letter case or script. Return None if the text is no pattern."""
        name, wildcards = re.subn(_WILDCARD, "", plain_name(text.strip()))
        valid = len(name) <= _LONGEST_NAME and re.fullmatch(_NAME, name) and (wildcards or "." in name)
        return cls(name, bool(wildcards)) if valid and not re.match(_MISTYPED_ADDRESS, name) else None

    def __str__(self) -> str:
        return f"*.{self.name}" if self.subdomains else self.name

    def matches(self, name: str) -> bool:
        name = plain_name(name)
        return name == self.name or (self.subdomains and name.endswith(f".{self.name}"))

    def test(self, names: pl.Expr) -> pl.Expr:
        """Apply `matches` to a column of normalised names."""
        exact = names == self.name
        return exact | names.str.ends_with(f".{self.name}") if self.subdomains else exact

    def covers(self, other: "NamePattern") -> bool:
        return self.matches(other.name) and (self.subdomains or not other.subdomains)

    @property
    def is_wide(self) -> bool:
        """Whether the pattern takes in the names of unrelated owners."""
        return self.subdomains and is_shared(self.name)


class NameTable:
    """Matches a column of names against any number of patterns, each a row with `name` and `subdomains`."""

    def __init__(self, patterns: pl.DataFrame) -> None:
        # Of two patterns with one name, a search finds the first, which must be the wider.
        self.patterns = patterns.drop_nulls("name").sort("name", ~pl.col("subdomains"), maintain_order=True)

    @classmethod
    def of(cls, patterns: Iterable[NamePattern]) -> Self:
        rows = [(pattern.name, pattern.subdomains) for pattern in patterns]
        return cls(pl.DataFrame(rows, {"name": pl.String, "subdomains": pl.Boolean}, orient="row"))

    def __bool__(self) -> bool:
        return not self.patterns.is_empty()

    def find(self, names: pl.Series) -> pl.Series:
        """Return for each name the row of the most specific pattern that matches it, or null."""
        found = pl.repeat(None, len(names), dtype=pl.UInt32, eager=True)
        if not self:
            return found
        # What is cut from an overlong name is no whole name, and so matches no pattern.
        left = plain_names(names).str.tail(_LONGEST_NAME + 1).to_frame("name").with_row_index("place")
        whole = True
        while (left := left.drop_nulls()).height:
            rows = self.patterns["name"].search_sorted(left["name"], "left").clip(0, self.patterns.height - 1)
            nearest = self.patterns.select("name", "subdomains")[rows]
            hit = (nearest["name"] == left["name"]) & (nearest["subdomains"] | whole)
            found.scatter(left["place"].filter(hit), rows.filter(hit))
            left, whole = left.filter(~hit).with_columns(name=_parent(_NAMES)), False
        return found

    def contain(self, names: pl.Series) -> pl.Series:
        return self.find(names).is_not_null()


def plain_name(text: str) -> str:
    """Normalise a name to the form that DNS carries: lower case and Punycode, with no dot at the end."""
    if text.isascii():
        return text.lower().removesuffix(".")
    # Python's own IDNA codec follows the rules of 2003, which turn some names into other owners' names.
    labels = unicodedata.normalize("NFKC", text).lower().replace("\u3002", ".").removesuffix(".").split(".")
    return ".".join(map(_punycode, labels))


def plain_names(texts: pl.Series) -> pl.Series:
    """Apply `plain_name` to a column."""
    texts = texts.cast(pl.String)
    plain = texts.str.to_lowercase().str.strip_suffix(".")
    foreign = (texts.str.len_bytes() != texts.str.len_chars()).arg_true()
    return plain.scatter(foreign, [*map(plain_name, texts.gather(foreign))]) if len(foreign) else plain


def domains_in(texts: pl.Series) -> pl.DataFrame:
    """Read a feed's entries as the rows of a `NameTable`. The `name` of any other text is null.

    An entry covers the names under it, unless those belong to unrelated owners.
    """
    names = plain_names(texts).str.replace(_WILDCARD, "")
    valid = _NAMES.str.contains(_NAME) & ~_NAMES.str.contains(_MISTYPED_ADDRESS)
    valid &= _NAMES.str.contains(".", literal=True) & (_NAMES.str.len_bytes() <= _LONGEST_NAME)
    table = names.to_frame("name").select(name=pl.when(valid).then(_NAMES))
    one_owner = [name is not None and not is_shared(name) for name in table["name"].to_list()]
    return table.with_columns(subdomains=pl.Series(one_owner, dtype=pl.Boolean))


def is_shared(domain: str) -> bool:
    """Tell whether a domain is a public suffix or a platform that gives names to anybody, or is above one."""
    parent, shared = domain.partition(".")[2], _shared_domains()
    return not parent or domain in shared or f"*.{parent}" in shared


def patterns_for(name: str) -> list[NamePattern]:
    """Suggest patterns that match a name from a log, the narrowest first. None of them is wide."""
    exact = NamePattern.parse(name)
    if exact is None or exact.subdomains:
        return []
    domains = list(_domains_of(exact.name))
    shared_at = [*map(is_shared, domains)].index(True)
    if shared_at == 0:
        return [exact]
    # A finding on many names of one domain is named for the domain, which alone would match none of them.
    domain = NamePattern(domains[shared_at - 1], subdomains=True)
    return [domain] if shared_at == 1 else [exact, domain]


def _parent(name: pl.Expr) -> pl.Expr:
    return name.str.splitn(".", 2).struct[1]


def _domains_of(name: str) -> Iterator[str]:
    """Yield a name, and then each domain above it."""
    while name:
        yield name
        name = name.partition(".")[2]


def _punycode(label: str) -> str:
    if label.isascii() or len(label) > _LONGEST_NAME:
        return label
    is_word = all(one in "-_" or unicodedata.category(one)[0] in "LMN" for one in label)
    return f"xn--{label.encode('punycode').decode()}" if is_word else label


@cache
def _shared_domains() -> frozenset[str]:
    suffixes = [rule for rules in public_suffix_rules() for rule in rules if not rule.startswith("!")]
    sites = (*warning_list(DYNAMIC_DNS), *warning_list(ABUSED_SITES))
    suffixes += [site[1:] for site in sites if site.startswith(".")]
    return frozenset(domain for suffix in suffixes for domain in _domains_of(plain_name(suffix)))

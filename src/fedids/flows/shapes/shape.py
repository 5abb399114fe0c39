"""The `Shape` interface, and the headers and cells that shapes work with."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import polars as pl

from fedids.core.errors import FedidsError

EMPTY = ["", "-"]
MORE = "..."
"""Ends the names of a table without a header, to say that its lines may have fewer or more cells
than names.
"""

_MOST_PREFIXES = 50

Needs = Mapping[str, bool]
"""The keys of the columns to cut.

A key maps to True if its column may be read as numbers, and not as text.
"""


def all_needs(several: Iterable[Needs]) -> Needs:
    """Merge several `Needs`. A column is cut as text if any of them needs its text."""
    joined: dict[str, bool] = {}
    for needs in several:
        joined |= {key: is_number and joined.get(key, True) for key, is_number in needs.items()}
    return joined


class NotFlowsError(FedidsError):
    """The content is not a flow log. In a folder, such a file is skipped."""


def key_of(name: str) -> str:
    """Return a column's key, which is its name in lower case with underscores for spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Header:
    written: Mapping[str, str]
    """Each column's key, in order, and its name as the input writes it. Nested names are joined by dots."""
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The first rows' cells, by key."""
    title: str = ""
    """The name of the log, which is Zeek's `#path` or else the file's name."""
    unseen: frozenset[str] = frozenset()
    """The columns that the first records lack, and later ones may have."""

    @staticmethod
    def of(names: Iterable[str]) -> "Header":
        written: dict[str, str] = {}
        copies: Counter[str] = Counter()
        for position, name in enumerate(names):
            key = stem = key_of(name) or f"unnamed_{position}"
            while key in written:
                copies[stem] += 1
                key = f"{stem}_{copies[stem]}"
            written[key] = name.strip()
        return Header(written)

    def has(self, *keys: str) -> bool:
        return all(key in self.written for key in keys)

    def shows(self, *keys: str) -> bool:
        """Return whether the first records have any of these keys."""
        return any(key in self.written and key not in self.unseen for key in keys)

    def first(self, *keys: str) -> str:
        """Return the first of these keys that is present, or the first of all if none is."""
        return next((key for key in keys if key in self.written), keys[0])


@dataclass(frozen=True)
class Cells:
    """A batch of records cut into cells."""

    table: pl.DataFrame
    """The valid records, with a column for each key that was needed."""
    faults: pl.Series
    """Why each record, in order, was left out of the table. It is null for a record that is in the table."""
    trimmed: bool = False
    """Whether text is known to have no padding, and empty cells are null already."""

    @staticmethod
    def all_valid(table: pl.DataFrame) -> "Cells":
        return Cells(table, pl.Series(dtype=pl.String).clear(table.height))


class Shape(Protocol):
    """A way of writing records, one a line."""

    @property
    def header(self) -> Header: ...

    @property
    def separator(self) -> str: ...

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells: ...

    def expecting(self, fields: Sequence[str], notes: str | None) -> Self:
        """Return the shape, extended by `fields` that a record may leave out and a pattern for `notes` to
        skip.
        """


@dataclass(frozen=True)
class FormatHints:
    """What the search for a shape needs to know about the formats."""

    header: Callable[[Header], bool]
    """Returns whether a header is that of a known format."""
    names_of: Callable[[Sequence[str]], Sequence[str] | None] = lambda row: None
    """For a table without a header, returns the columns' names if the given row is of a known format."""
    titles: Sequence[str] = ()
    """The column names that contain spaces, for tables whose columns are separated by spaces too."""


def without_prefix(names: Sequence[str], hints: FormatHints) -> tuple[str, Header]:
    """Find a prefix, such as `_source.`, without which the names are a known format's.

    Return the prefix, which may be empty, and the header without it.
    """
    header = Header.of(names)
    if hints.header(header):
        return "", header
    prefixes = Counter(name[: dot.end()] for name in names for dot in list(re.finditer(r"\.", name))[:4])
    for prefix, _ in prefixes.most_common(_MOST_PREFIXES):
        inside = {key_of(name.removeprefix(prefix)) for name in names if name.startswith(prefix)}
        inner = Header.of(
            name.removeprefix(prefix)
            if name.startswith(prefix) or key_of(name) not in inside
            else f"outer {name}"
            for name in names
        )
        if hints.header(inner):
            return prefix, inner
    return "", header

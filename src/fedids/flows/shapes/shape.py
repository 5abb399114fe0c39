"""What every shape takes and gives."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import polars as pl

from fedids.core.errors import FedidsError

EMPTY = ["", "-"]
MORE = "..."
"""As the last name of a table without a header: its lines may have fewer cells than names, or more."""

_MOST_WRAPPERS = 50

Needs = Mapping[str, bool]
"""The columns to cut, and for each whether its text can be done without where it is a plain number."""


def all_needs(several: Iterable[Needs]) -> Needs:
    """The columns that any of these needs. A column is cut as text if one of them needs its text."""
    joined: dict[str, bool] = {}
    for needs in several:
        joined |= {key: is_number and joined.get(key, True) for key, is_number in needs.items()}
    return joined


class NotFlowsError(FedidsError):
    """The content is something else than flows. In a folder such a file is passed over."""


def key_of(name: str) -> str:
    """A column's name without regard to case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Header:
    written: Mapping[str, str]
    """Each column's key, in order, and its name as the input writes it. Nested names are joined by dots."""
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The first rows' cells, by key."""
    title: str = ""
    """What the input calls itself: Zeek's `#path`, or else the file's name."""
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
        """Whether the first records have any of these."""
        return any(key in self.written and key not in self.unseen for key in keys)

    def first(self, *keys: str) -> str:
        """The first of these spellings that is present, or else the first of all."""
        return next((key for key in keys if key in self.written), keys[0])


@dataclass(frozen=True)
class Cells:
    """A batch of records cut into cells."""

    table: pl.DataFrame
    """The sound records, a column for each key that was needed."""
    faults: pl.Series
    """For every record, in order: null if it is in the table, or else why it is not."""
    trimmed: bool = False
    """Whether text is known to have no padding, and empty cells are null already."""

    @staticmethod
    def sound(table: pl.DataFrame) -> "Cells":
        return Cells(table, pl.Series(dtype=pl.String).clear(table.height))


class Shape(Protocol):
    """A way of writing records, one a line."""

    @property
    def header(self) -> Header: ...

    @property
    def separator(self) -> str: ...

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells: ...

    def expecting(self, fields: Sequence[str], notes: str | None) -> Self:
        """The shape, told the fields that a record may leave out, and a pattern for other lines."""


@dataclass(frozen=True)
class Known:
    """What the search for a shape may ask of the formats."""

    header: Callable[[Header], bool]
    names_of: Callable[[Sequence[str]], Sequence[str] | None]
    """For a table without a header: the columns' names, if this row is of a known format."""
    titles: Sequence[str]
    """Names that have spaces in them, even where spaces separate the columns."""


def unwrapped(names: Sequence[str], known: Known) -> tuple[str, Header]:
    """The wrapper, such as `_source.`, inside which the names are a known format's, and those names."""
    header = Header.of(names)
    if known.header(header):
        return "", header
    wrappers = Counter(name[: dot.end()] for name in names for dot in list(re.finditer(r"\.", name))[:4])
    for wrapper, _ in wrappers.most_common(_MOST_WRAPPERS):
        inside = {key_of(name.removeprefix(wrapper)) for name in names if name.startswith(wrapper)}
        inner = Header.of(
            name.removeprefix(wrapper)
            if name.startswith(wrapper) or key_of(name) not in inside
            else f"outer {name}"
            for name in names
        )
        if known.header(inner):
            return wrapper, inner
    return "", header

"""How conversations are stored: in pages that never change, and a manifest that says which of them count.

A *run* is the rows that were written at one time, in the order of their peers' addresses. It is cut into
*pages*, in which each column is compressed alone. Beside a page stand its range of peers, its hosts and its
texts, so that a query reads only the pages and the columns that it needs.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import zstandard

from fedids.detection.limits import DAY
from fedids.detection.traffic.rows import FIELDS, PARTS_A_DAY, ROW, address_keys, distinct, is_pseudonym

NOTE = "conversations"
# This bucket holds the runs that are still too small to be divided among the others.
RECENT = -1
PAGE_ROWS = 4096
_MOST_TIMELINES = 64
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# This gives each field's place, its type, and the type that its bits are stored as.
_COLUMNS = {name: (place, ROW[name], _UNSIGNED[ROW[name].itemsize]) for place, name in enumerate(FIELDS)}
# A page begins with a checksum of its header. The header has the number of rows, where each column and then
# the keys of the texts end, and each column's least and greatest bits.
_HEADER, _CHECKSUM = struct.Struct(f"<{len(FIELDS) + 2}I{2 * len(FIELDS)}Q"), 4
# Tighter packing would save a quarter of the room, and take three times as long to read.
_LEVEL = -10
_MIXER = np.uint64(0xD6E8FEB86659FD93)

Query = Callable[..., list[Any]]
"""A function that runs an SQL statement with its values."""


class Damaged(ValueError):
    """A page's bytes are not those that were written."""


class Run(NamedTuple):
    id: int
    bucket: int
    rows: int
    first_days: list[list[int]]
    """Each timeline of its rows, with the earliest day that it has on that timeline."""


@dataclass
class TimelineExtent:
    """The stored days of one of the engine's timelines. Rows of days before `first_day` have expired."""

    began: float
    events: int = 0
    first_day: int = -(1 << 27)
    written: float = 0.0
    """When rows were last added, by this machine's clock."""


@dataclass
class Manifest:
    """The list of the runs that count, and what readers need to know of them. It is stored as a note."""

    runs: list[Run] = field(default_factory=list)
    """The runs, the oldest first."""
    timelines: dict[int, TimelineExtent] = field(default_factory=dict)
    tenants: list[str | None] = field(default_factory=lambda: [None])
    dropped: dict[int, int] = field(default_factory=dict)
    """By day, how many rows were dropped for lack of room."""
    behaviours: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Each behaviour's name and title by its topic, for readers that must not import Numba."""
    matched: str | None = None
    """The version of the watchlist that all rows have been matched against."""

    @classmethod
    def of(cls, note: Mapping[str, Any]) -> Self:
        return cls(
            [Run(*run) for run in note["runs"]],
            {int(number): TimelineExtent(**extent) for number, extent in note["timelines"].items()},
            note["tenants"],
            {int(day): rows for day, rows in note["dropped"].items()},
            {int(topic): (name, title) for topic, (name, title) in note["behaviours"].items()},
            note["matched"],
        )

    def to_note(self) -> dict[str, Any]:
        return vars(self) | {
            "timelines": {number: asdict(extent) for number, extent in self.timelines.items()}
        }

    @property
    def since(self) -> float | None:
        """When the stored traffic begins, on the busiest timeline, so that a few wrong dates
        change nothing.
        """
        extent = max(self.timelines.values(), key=lambda extent: extent.events, default=None)
        return max(extent.began, extent.first_day * DAY) if extent else None

    def is_stale(self, run: Run) -> bool:
        """Tell whether some of the run's rows have expired."""
        extents = ((self.timelines.get(number), day) for number, day in run.first_days)
        return any(extent is None or day < extent.first_day for extent, day in extents)

    def forget(self, written_before: float) -> None:
        """Forget the timelines that have long had no rows, and what was dropped before `since`."""
        latest = sorted(self.timelines.items(), key=lambda item: (item[1].events, item[0]))[-_MOST_TIMELINES:]
        self.timelines = {number: extent for number, extent in latest if extent.written >= written_before}
        since = self.since or 0.0
        self.dropped = {day: rows for day, rows in self.dropped.items() if (day + 1) * DAY > since}

    def are_kept(self, timelines: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Tell which rows have not expired. The others stay on disk until their run is next merged."""
        kept = np.zeros(len(parts), bool)
        for number in distinct(timelines).tolist():
            if extent := self.timelines.get(number):
                kept |= (timelines == number) & (parts // PARTS_A_DAY >= extent.first_day)
        return kept


class Page:
    """A stored page. Indexing it by a field's name gives that column."""

    def __init__(self, texts: bytes, content: bytes, unpacker: zstandard.ZstdDecompressor) -> None:
        header, count = content[_CHECKSUM : _CHECKSUM + _HEADER.size], len(FIELDS)
        if len(header) < _HEADER.size or zlib.crc32(header).to_bytes(_CHECKSUM) != content[:_CHECKSUM]:
            raise Damaged
        self._texts, self._unpacker = texts, unpacker
        self._content, numbers = memoryview(content)[_CHECKSUM + _HEADER.size :], _HEADER.unpack(header)
        self.size: int = numbers[0]
        self._ends = (0, *numbers[1 : count + 2])
        self._least, self._most = numbers[count + 2 : -count], numbers[-count:]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.column(name)

    def column(self, name: str, places: np.ndarray | None = None) -> np.ndarray:
        """Return a field of all rows, or of those at these places."""
        stored = self._stored(name, places)
        return self._text_keys.take(stored) if name == "name" else stored

    def _stored(self, name: str, places: np.ndarray | None = None) -> np.ndarray:
        place, kind, bits = _COLUMNS[name]
        least, stored = bits.type(self._least[place]), self._unpacked(place)
        if not stored:
            return np.full(self.size if places is None else len(places), least).view(kind)
        steps = np.frombuffer(stored, _UNSIGNED[len(stored) // self.size])
        values = (steps if places is None else steps[places]).astype(bits)
        values += least
        return np.asarray(values.view(kind))

    def within(self, name: str, low: int, high: int) -> np.ndarray:
        """Tell which rows have an unsigned field in this range. The header often settles that."""
        least, most = self._least[place := _COLUMNS[name][0]], self._most[place]
        if (holds := low <= least and most <= high) or most < low or high < least:
            return np.full(self.size, holds)
        return np.asarray(((values := self[name]) >= low) & (values <= high))

    def rows(self, places: np.ndarray | None = None) -> np.ndarray:
        rows = np.zeros(self.size if places is None else len(places), ROW)
        for name, (place, _, _) in _COLUMNS.items():
            if self._most[place] or name == "name":
                rows[name] = self.column(name, places)
        return rows

    def _unpacked(self, place: int) -> bytes:
        stored = self._content[self._ends[place] : self._ends[place + 1]]
        try:
            return self._unpacker.decompress(stored) if stored else b""
        except (zstandard.ZstdError, MemoryError) as error:
            raise Damaged from error

    def texts(self, rows: np.ndarray | None = None) -> dict[int, str]:
        """Return the names, sensors and pseudonyms of all its rows, or of these, by key."""
        keys, lines = self._text_keys, self._texts.split(b"\n")[1:-1]
        if len(keys) != len(lines):
            raise Damaged
        places = np.arange(len(keys)) if rows is None else np.searchsorted(keys, _text_keys_in(rows))
        found = zip(keys[places].tolist(), map(lines.__getitem__, places.tolist()), strict=True)
        return {key: line.decode(errors="replace") for key, line in found if line}

    def has_name(self, name: str, subdomains: bool) -> np.ndarray:
        """Tell which rows have this name, or with `subdomains` one under it."""
        if (line := f"{name}\n".encode(errors="replace")) not in self._texts:
            return np.zeros(self.size, bool)
        # No text has this byte, which then ends each line that matches.
        marked = self._texts.replace(b"\n" + line, b"\n\xff\n")
        content = np.frombuffer(marked.replace(b"." + line, b"\xff\n") if subdomains else marked, np.uint8)
        if len(ends := np.flatnonzero(content == ord("\n"))[1:]) != len(self._text_keys):
            raise Damaged
        return np.asarray((content[ends - 1] == 0xFF).take(self._stored("name")))

    @cached_property
    def _text_keys(self) -> np.ndarray:
        return np.frombuffer(self._unpacked(len(FIELDS)), "<i8")


def check_page(texts: bytes, content: bytes) -> None:
    page = Page(texts, content, zstandard.ZstdDecompressor())
    page.rows()
    page.texts()


def pages_in(query: Query, run: Run, test: str = "1", *values: object) -> Iterator[tuple[int, Page]]:
    """Yield the run's pages that pass an SQL test, each after its id."""
    unpacker = zstandard.ZstdDecompressor()
    statement = f"SELECT rowid, texts, content FROM conversations WHERE run = ? AND {test}"
    return ((id, Page(texts, content, unpacker)) for id, texts, content in query(statement, run.id, *values))


def page_with(query: Query, id: int) -> Page:
    ((texts, content),) = query("SELECT texts, content FROM conversations WHERE rowid = ?", id)
    return Page(texts, content, zstandard.ZstdDecompressor())


def places_of(tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    """Return the 58-bit numbers by which peers are ordered. A network's addresses have a range of them."""
    return np.asarray(np.where(tops == 0, np.minimum(bottoms, 1 << 48), np.maximum(tops, 1 << 48)) >> 6)


def host_hashes(keys: np.ndarray) -> np.ndarray:
    """Return the four-byte hash that a page lists for each key of an address or a device."""
    return np.asarray((keys.view(np.uint64) * _MIXER >> np.uint64(32)).astype("<u4"))


def _text_keys_in(rows: np.ndarray | Mapping[str, np.ndarray]) -> np.ndarray:
    pseudonyms = (rows[end][is_pseudonym(rows[f"{end}_top"])].view(np.int64) for end in ("host", "peer"))
    return distinct(np.concatenate([rows["name"], distinct(rows["sensor"]), *pseudonyms]))


def packed(rows: np.ndarray, texts: Mapping[int, str]) -> Iterator[tuple[int, int, bytes, bytes, bytes]]:
    """Cut rows that are in order into pages, each as its `low`, `high`, `hosts`, `texts` and `content`."""
    for part in np.array_split(rows, -(-len(rows) // PAGE_ROWS)):
        page = {name: part[name].copy() for name in FIELDS}
        keys, places = _text_keys_in(page), places_of(page["peer_top"], page["peer"])
        hosts = np.concatenate([address_keys(page["host_top"], page["host"]).view(np.int64), page["device"]])
        yield (
            int(places.min()),
            int(places.max()),
            distinct(host_hashes(hosts)).tobytes(),
            _lines(texts.get(key, "") for key in keys.tolist()),
            _content_of(page, keys),
        )


def _content_of(page: Mapping[str, np.ndarray], text_keys: np.ndarray) -> bytes:
    """Pack a page. A column is stored as its differences from its least value, in as few bytes as they need.

    A name is stored as the place of its key among the page's texts.
    """
    page = {**page, "name": np.searchsorted(text_keys, page["name"])}
    packer = zstandard.ZstdCompressor(_LEVEL, write_checksum=True)
    columns, least, most = [], [], []
    for name, (_, _, bits) in _COLUMNS.items():
        values = page[name].view(bits)
        least.append(low := values.min())
        most.append(high := values.max())
        narrow = np.min_scalar_type(high - low)
        columns.append(packer.compress((values - low).astype(narrow).data) if high > low else b"")
    columns.append(packer.compress(text_keys.data))
    header = _HEADER.pack(len(values), *accumulate(map(len, columns)), *least, *most)
    return b"".join([zlib.crc32(header).to_bytes(_CHECKSUM), header, *columns])


def _lines(texts: Iterable[str]) -> bytes:
    return "\n".join(["", *(text.replace("\n", "\ufffd") for text in texts), ""]).encode(errors="replace")

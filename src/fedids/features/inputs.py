"""Decides which columns of a flow table are features, and encodes them as a model's inputs.

No encoding depends on the data: sites agree on inputs without revealing a value or a category name.
"""

import hashlib
import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer]

# A category without a fixed vocabulary sets this many of its buckets, so that two values rarely coincide.
_HASHES = 3
_BUCKETS = 24


@dataclass(frozen=True)
class Feature:
    """A number, a category with fixed `values` (one input each), or a category hashed into `buckets`.

    A number with a `wave` has a second input: the sine of twice its signed logarithm. That spreads both rates
    below 1 and byte counts in the millions over [-1, 1], which standardising would need statistics to do.
    """

    name: str
    values: tuple[str, ...] = ()
    buckets: int = 0
    wave: bool = False

    @property
    def width(self) -> int:
        return len(self.values) or self.buckets or 1 + self.wave

    @property
    def is_number(self) -> bool:
        return not self.values and not self.buckets

    @property
    def format(self) -> str | None:
        """The one format that has it, or None for the common record and host context."""
        prefix, dot, _ = self.name.partition(".")
        return prefix if dot and prefix != "host" else None

    @property
    def column(self) -> str:
        """The flow table's column that holds it."""
        return "dst_port" if self.name == "service" else self.name


_SERVICES = {
    "ftp": (20, 21),
    "ssh": (22,),
    "telnet": (23, 2323),
    "mail": (25, 110, 143, 465, 587, 993, 995),
    "dns": (53,),
    "http": (80,),
    "https": (443,),
    "http-alt": (8000, 8008, 8080, 8443, 8888),
    "directory": (88, 389, 464, 636, 3268),
    "windows": (135, 139, 445),
    "discovery": (67, 68, 137, 138, 546, 547, 1900, 5353, 5355),
    "management": (123, 161, 162, 514),
    "database": (1433, 1521, 3306, 5432, 6379, 27017),
    "desktop": (3389, 5900),
    "irc": (6660, 6665, 6666, 6667, 6668, 6669, 6697),
}
_PORT_RANGES = {"system": 0, "registered": 1024, "ephemeral": 32768}

_COMMON = (
    Feature("duration"),
    Feature("src_packets"),
    Feature("dst_packets"),
    Feature("src_bytes"),
    Feature("dst_bytes"),
    Feature("protocol", values=("1", "6", "17", "58")),
    Feature("dst_port"),
    Feature("service", values=(*_SERVICES, *_PORT_RANGES)),
    Feature("state", values=("unanswered", "rejected", "reset", "closed", "open")),
)


def aligned(shape: tuple[int, ...]) -> Floats:
    """Return zeros that begin on a cache line. JAX reads those in place, and vector loads are faster."""
    memory = np.zeros(math.prod(shape) + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + math.prod(shape)].reshape(shape)


def features_of(table: pl.DataFrame) -> tuple[Feature, ...]:
    """Return the common record's features that the table has, and then its dotted columns in order
    of name.
    """
    common = [feature for feature in _COMMON if feature.column in table.columns]
    dotted = [
        Feature(name, buckets=_BUCKETS if kind == pl.String else 0)
        for name, kind in sorted(table.schema.items())
        if "." in name
    ]
    return (*common, *dotted)


def with_waves(features: Iterable[Feature]) -> tuple[Feature, ...]:
    return tuple(replace(feature, wave=feature.is_number) for feature in features)


def signed_log(values: Floats) -> Floats:
    if values.min(initial=0) == 0:  # This is usual, and copying signs costs more than the logarithm.
        return np.log1p(values)
    return np.copysign(np.log1p(np.abs(values)), values)


def wave(logs: Floats) -> Floats:
    return np.sin(2 * logs)


def union(feature_sets: Iterable[Sequence[Feature]]) -> tuple[Feature, ...]:
    """Return every feature once, in the order that `features_of` uses."""
    rank = {feature.name: position for position, feature in enumerate(_COMMON)}
    distinct = {feature for features in feature_sets for feature in features}
    return tuple(sorted(distinct, key=lambda f: (rank.get(f.name, len(rank)), f.name, f.width)))


def spans(features: Sequence[Feature]) -> dict[str, slice]:
    """Return where each feature's inputs lie in an encoded row."""
    ends = np.cumsum([feature.width for feature in features]).tolist()
    return {f.name: slice(end - f.width, end) for f, end in zip(features, ends, strict=True)}


def positions(features: Sequence[Feature], among: Sequence[Feature]) -> NDArray[np.intp]:
    """Return the inputs of `features` as indices into the inputs of `among`."""
    where = spans(among)
    return np.array([i for f in features for i in range(where[f.name].start, where[f.name].stop)], np.intp)


def encode(features: Sequence[Feature], table: pl.DataFrame) -> Floats:
    """Return the unscaled inputs, with a row for each flow. A missing value gives zeros."""
    # The array is filled input by input, because the table is columnar; the transpose costs nothing.
    inputs = np.empty((sum(feature.width for feature in features), table.height), np.float32)
    for feature, span in zip(features, spans(features).values(), strict=True):
        column = table[feature.column]
        if feature.is_number:
            inputs[span.start] = numbers_in(column)
            if feature.wave:
                inputs[span.start + 1] = wave(signed_log(inputs[span.start]))
        elif feature.buckets:
            patterns, places = category_patterns(feature, column)
            np.take(patterns.T, places, axis=1, out=inputs[span], mode="clip")
        else:
            inputs[span] = value_codes(feature, column) == np.arange(feature.width, dtype=np.int8)[:, None]
    return inputs.T


def as_floats(column: pl.Series) -> pl.Series:
    """Return the column as 32-bit floats, with null for what is no number."""
    # A cast that is not strict checks every value, which only text needs.
    return column.cast(pl.Float32, strict=False, wrap_numerical=column.dtype.is_numeric())


def numbers_in(column: pl.Series) -> Floats:
    """Return a number's values, with zero for a missing one."""
    column = as_floats(column)
    # Filling runs a query, which costs a small site far more than its rows do.
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy()


def category_patterns(feature: Feature, column: pl.Series) -> tuple[Floats, Integers]:
    """Return the inputs of each value of a category, and each row's place among those values."""
    if feature.values:
        return np.eye(feature.width + 1, feature.width, -1, np.float32), value_codes(feature, column) + 1
    from fedids.features.keys import distinct_values  # Numba would slow every command's start

    values, places = distinct_values(column.cast(pl.String))
    patterns = b"".join([_pattern_of(value, feature.buckets) for value in values.to_list()])
    return np.frombuffer(patterns, np.uint8).reshape(-1, feature.width).astype(np.float32), places


def value_codes(feature: Feature, column: pl.Series) -> Integers:
    """Return each row's place among the feature's fixed values, or -1."""
    if feature.name == "service":
        return np.asarray(_service_of_port()[column.fill_null(-1).to_numpy()])
    codes = np.full(len(column), -1, np.int8)
    for code, value in enumerate(pl.Series(feature.values).cast(column.dtype), 1):
        codes += column.eq_missing(value).to_numpy() * np.int8(code)
    return codes


@cache
def _service_of_port() -> NDArray[np.int8]:
    codes = np.empty(65537, np.int8)
    for code, first in enumerate(_PORT_RANGES.values(), len(_SERVICES)):
        codes[first:] = code
    for code, ports in enumerate(_SERVICES.values()):
        codes[list(ports)] = code
    codes[-1] = -1
    return codes


@lru_cache(maxsize=16_384)
def _pattern_of(value: str | None, buckets: int) -> bytes:
    """Return a byte for each bucket, which is one if the value sets it."""
    if value is None:
        return bytes(buckets)
    digest = hashlib.blake2s(unicodedata.normalize("NFKC", value).lower().encode()).digest()
    chosen = list(dict.fromkeys(byte % buckets for byte in digest))[:_HASHES]
    return bytes(bucket in chosen for bucket in range(buckets))

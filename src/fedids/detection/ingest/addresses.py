"""Matching a whole column of addresses against many networks at once, by treating both as numbers."""

from collections.abc import Iterable
from functools import cached_property
from ipaddress import ip_network
from typing import Self

import numpy as np
import polars as pl

from fedids.core.addresses import IPV4, number_of, require_network
from fedids.core.errors import FedidsError

PRIVATE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    *("169.254.0.0/16", "fe80::/10", "fc00::/7"),
)
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_DOTTED = rf"^(?:{_OCTET}\.){{3}}{_OCTET}$"


def numbers_of(addresses: pl.Series) -> pl.Series:
    """Return each address as a 128-bit number, and null for any other text."""
    text = pl.col("text")
    octets = text.str.split_exact(".", 3).struct
    value = pl.sum_horizontal(octets[n].cast(pl.UInt64, strict=False) * 256 ** (3 - n) for n in range(4))
    frame = addresses.to_frame("text").with_columns(
        number=pl.when(text.str.contains(_DOTTED)).then(value + IPV4).cast(pl.UInt128)
    )
    sixes = frame.select(pl.arg_where(text.str.contains(":", literal=True))).to_series()
    if sixes.is_empty():
        return frame["number"]
    parsed = pl.Series([_ipv6(one) for one in addresses.gather(sixes)], dtype=pl.UInt128)
    return frame["number"].scatter(sixes, parsed)


def _ipv6(text: str) -> int | None:
    try:
        return number_of(text.partition("%")[0])
    except (OSError, ValueError):
        return None


def ranges_of(networks: pl.Series) -> pl.DataFrame:
    """Return the `low` and `high` number of each address or network, and nulls for any other text."""
    parts = networks.str.splitn("/", 2).struct.rename_fields(["address", "length"]).struct.unnest()
    width = pl.when(pl.col("address").str.contains(":", literal=True)).then(128).otherwise(32)
    free = (
        pl.when(pl.col("length").is_null())
        .then(0)
        .otherwise(width - pl.col("length").cast(int, strict=False))
    )
    masks = pl.lit(pl.Series([(1 << bits) - 1 for bits in range(129)], dtype=pl.UInt128))
    mask = masks.gather(pl.when(free.is_between(0, width)).then(free))
    high = pl.col("number") | mask
    return parts.with_columns(number=numbers_of(parts["address"])).select(low=high - mask, high=high)


class Networks:
    """A set of networks, held as sorted ranges that do not overlap."""

    def __init__(self, ranges: pl.DataFrame) -> None:
        ranges = ranges.drop_nulls(["low", "high"]).sort("low", pl.col("high"), descending=(False, True))
        # Two networks are either apart or one is inside the other, so the outermost ones are enough.
        self.ranges = ranges.filter((pl.col("high") > pl.col("high").cum_max().shift()).fill_null(True))

    @classmethod
    def of(cls, networks: Iterable[str]) -> Self:
        return cls(ranges_of(pl.Series(list(networks), dtype=pl.String)))

    def find(self, numbers: pl.Series) -> pl.Series:
        """Return for each number the row of `ranges` that holds it, or null."""
        if self.ranges.is_empty():
            return pl.Series([None] * len(numbers), dtype=pl.Int64)
        at = self.ranges["low"].search_sorted(numbers.fill_null(0), side="right").cast(pl.Int64) - 1
        inside = (at >= 0) & (numbers <= self.ranges["high"].gather(at.clip(0)))
        return pl.select(pl.when(inside).then(at)).to_series()

    def contain(self, numbers: pl.Series) -> pl.Series:
        return self.find(numbers).is_not_null()

    @cached_property
    def bounds(self) -> np.ndarray:
        """The ranges for compiled code.

        A row has the high and low halves of the first and the last address.
        """
        base = pl.lit(1 << 64, pl.UInt128)
        halves = (half for end in map(pl.col, ("low", "high")) for half in (end // base, end % base))
        table = self.ranges.select(half.cast(pl.UInt64).alias(str(n)) for n, half in enumerate(halves))
        return np.array(table.to_numpy(), np.uint64, order="C")


NEVER_ROUTED = Networks.of(PRIVATE)
NOT_UNICAST = Networks.of(["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/127", "ff00::/8"])


class Home:
    """The site's own networks. If none is given, they are the private ranges."""

    def __init__(self, networks: Iterable[str] = ()) -> None:
        given = [part.strip() for text in networks for part in text.split(",") if part.strip()]
        self.texts = tuple(map(_checked, given)) or PRIVATE
        own = Networks.of(self.texts)
        self.bounds, self._ranges = own.bounds, own.ranges.rows()
        wide = (network for network in map(ip_network, self.texts) if network.prefixlen < 31)
        self.broadcasts = Networks.of(str(network[-1]) for network in wide if network.version == 4).bounds

    def __contains__(self, address: str) -> bool:
        try:
            number = number_of(address)
        except (OSError, ValueError):
            return False
        return any(low <= number <= high for low, high in self._ranges)


def _checked(text: str) -> str:
    try:
        return str(require_network(text))
    except ValueError as error:
        raise FedidsError(f"--home: {error}") from None

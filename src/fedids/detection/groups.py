"""Rows in groups, on NumPy. Sorting once, and then working on runs, costs a fraction of hashing each time."""

from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ODD = np.uint64(0x9E3779B97F4A7C15)
"""Multiplying by this spreads keys over 64 bits, and never makes two of them alike."""


class Groups:
    """Consecutive rows, `sizes` at a time. No group's figures depend on which others there are."""

    def __init__(self, sizes: Array) -> None:
        self.sizes = sizes
        self.ends = np.cumsum(sizes, dtype=np.intp)
        self.starts = self.ends - sizes

    @classmethod
    def by(cls, keys: Array) -> tuple[Array, Self]:
        """An order of the rows that brings equal keys together, each in its old order, and those groups."""
        # NumPy sorts numbers much faster than it orders rows, so a row's number rides in its key's low bits.
        low = np.uint64((1 << len(keys).bit_length()) - 1)
        words = keys.astype(np.uint64, copy=False) * ODD
        words &= ~low
        words |= np.arange(len(keys), dtype=np.uint64)
        words.sort()
        order = (words & low).view(np.int64)
        groups = cls.runs(keys.take(order))
        if ((words.take(groups.starts[1:]) ^ words.take(groups.ends[:-1] - 1)) <= low).any():
            order = np.argsort(keys, kind="stable")  # two keys differ only in the bits that were given up
            groups = cls.runs(keys.take(order))
        return order, groups

    @classmethod
    def runs(cls, keys: Array) -> Self:
        """The stretches with one key."""
        edges = np.ones(len(keys) + 1, bool)
        np.not_equal(keys[1:], keys[:-1], out=edges[1:-1])
        return cls(np.diff(np.flatnonzero(edges)))

    @classmethod
    def ranges(cls, starts: Array, sizes: Array) -> tuple[Array, Self]:
        """The rows of these stretches one after another, and their groups."""
        groups = cls(sizes)
        rows = groups.spread(starts - groups.starts)
        rows += np.arange(len(rows))
        return rows, groups

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, chosen: Array) -> tuple[Array, Self]:
        return self.ranges(self.starts[chosen], self.sizes[chosen])

    def spread(self, figures: Array) -> Array:
        """For each row, its group's figure."""
        return np.repeat(figures, self.sizes)

    def from_the_end(self) -> Array:
        """Each row's place in its group, where the last is 1."""
        ends = self.spread(self.ends)
        return ends - np.arange(len(ends))

    def count(self, flags: Array) -> Array:
        so_far = np.zeros(len(flags) + 1, np.int32)
        np.cumsum(flags, out=so_far[1:])
        return np.asarray(so_far.take(self.ends) - so_far.take(self.starts), np.intp)

    def sorted(self, values: Array) -> Array:
        """Each group's values, which are not negative, in rising order."""
        if values.dtype == np.float32:  # such numbers are in the order of their bits
            return np.sort(self._high | np.abs(values).view(np.uint32)).astype(np.uint32).view(np.float32)
        return values.take(self.order(values, "quicksort"))

    def order(self, values: Array, kind: Literal["stable", "quicksort"] = "stable") -> Array:
        """The rows of each group, by rising value."""
        order = np.argsort(values, kind=kind)
        words = np.sort(self._high.take(order) | np.arange(len(order), dtype=np.uint64))
        return order.take(words.astype(np.uint32))

    def middle(self, values: Array) -> Array:
        """Each group's median, or the higher of two."""
        return np.asarray(self.sorted(values).take(self.starts + self.sizes // 2))

    def search(self, ordered: Array, wanted: Array) -> Array:
        """In each group's sorted values, the first row that reaches its `wanted` value, or else its end."""
        below = np.broadcast_to(self.starts, wanted.shape).copy()
        for bit in reversed(range(int(self.sizes.max(initial=0)).bit_length())):
            ahead = below + (1 << bit)
            below += ((ahead <= self.ends) & (ordered.take(ahead - 1, mode="clip") < wanted)) << bit
        return below

    @cached_property
    def _high(self) -> Array:
        return self.spread(np.arange(len(self), dtype=np.uint64) << np.uint64(32))


def first_alike(keys: Array) -> Array:
    """For each row, the first row with its key."""
    order, groups = Groups.by(keys)
    firsts = np.empty_like(order)
    firsts[order] = groups.spread(order.take(groups.starts))
    return firsts


def among(keys: Array, others: Array) -> Array:
    return first_alike(np.concatenate([others, keys]))[len(others) :] < len(others)


def may_reach(keys: Array, least: float, weights: Array | None = None) -> Array:
    """For each row, whether its key may have this many rows, or this much weight. False is certain."""
    bits = max(len(keys).bit_length() - 4, 8)
    buckets = (keys * ODD >> np.uint64(64 - bits)).view(np.int64)
    return (np.bincount(buckets, weights) >= least).take(buckets)

"""Lays a site's numbers out in its upload, and defines the two linear maps that keepers apply: sum and
sketch.

Both maps are applied alike to masked vectors and to masks, so that the masks' images cancel.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import require
from fedids.secagg import ring, sizes, sketches
from fedids.secagg.ring import Integers, Words
from fedids.secagg.sketches import Sketch

Probes = NDArray[np.int8]  # Probes are [rows, size], with entries of -1, 0 and 1.

_COUNTS = 3
_SKETCH_BATCH = 64
_NOISE = -1  # The noise or proof at the end of an upload has this in place of a part's number.


@dataclass(frozen=True, eq=False)
class Segment:
    """The `indices` of a vector that only the `holders` contribute to."""

    indices: NDArray[np.intp]
    holders: frozenset[str]


@dataclass(frozen=True, eq=False)
class Layout:
    """Describes a vector of `size` numbers. An upload has the segments that its site holds, end to end.

    Every site holds the first segment, and a segment's sum is unmasked only over `fewest_holders` or more. An
    update is weighted and sketched, and the evaluation counts follow it. If `statistics` is true, the vector
    has whole numbers, which are only added.

    If the sketches of so many `rounds` would give the update away, the upload ends with noise for them, which
    is never summed. A `blind` upload ends with the proof of its size instead, and has no sketch.
    """

    size: int
    segments: tuple[Segment, ...]
    fewest_holders: int
    statistics: bool = False
    withheld: frozenset[int] = frozenset()  # These segments stay masked, however many hold them.
    rounds: int = 1
    blind: bool = False

    @property
    def blocks(self) -> tuple[Segment, ...]:
        """The segments that are weighted and sketched."""
        return () if self.statistics else self.segments

    @cached_property
    def _parts(self) -> list[tuple[int, frozenset[str]]]:
        if self.statistics:
            return [(ring.WIDE_WORDS * len(s.indices), s.holders) for s in self.segments]
        counts = (ring.WIDE_WORDS * _COUNTS, self.segments[0].holders)
        return [*((len(s.indices), s.holders) for s in self.segments), counts]

    @cached_property
    def _spans(self) -> list[slice]:
        """Where each part lies in a sum."""
        ends = list(accumulate(length for length, _ in self._parts))
        return [slice(end - length, end) for end, (length, _) in zip(ends, self._parts, strict=True)]

    @property
    def sum_length(self) -> int:
        return sum(length for length, _ in self._parts)

    @cached_property
    def _inflation(self) -> float:
        return sketches.inflation(len(self.blocks[0].indices), self.rounds) if self.blocks else 1.0

    @property
    def _noise_length(self) -> int:
        if self.blind:
            return sizes.PROOF_WORDS
        return sketches.ROWS if self._inflation > 1 else 0

    def sketch_length(self, probes: Probes) -> int:
        if self.blind:
            return sizes.OPENED_WORDS
        return sketches.ROWS + len(probes) if self.blocks else 0

    def length(self, site: str) -> int:
        return sum(length for length, holders in self._parts if site in holders) + self._noise_length

    def _cut(self, site: str, vector: Words) -> dict[int, Words]:
        parts, at = {}, 0
        for number, (length, holders) in enumerate(self._parts):
            if site in holders:
                parts[number], at = vector[at : at + length], at + length
        return parts | {_NOISE: vector[at:]}

    def encode_update(
        self, site: str, vector: NDArray[np.floating], counts: NDArray[np.float64], bound: float = 0.0
    ) -> Words:
        """Return a site's upload before masking.

        A blind one includes the proof that it is within the `bound`.
        """
        shapes = (vector.shape, counts.shape)
        require(shapes == ((self.size,), (_COUNTS,)), "the update has the wrong shape")
        counts = np.rint(counts / ring.STEP)
        require((np.abs(counts) < 2.0**62).all(), "the evaluation counts are not finite")
        held = np.concatenate([ring.encode(vector[b.indices]) for b in self.blocks if site in b.holders])
        parts = [held, ring.encode_wide(counts.astype(np.int64))]
        if self.blind:
            parts.append(sizes.prove(held, bound))
        elif self._noise_length:
            length = float(np.linalg.norm(ring.signed(held) * ring.STEP))
            parts.append(sketches.noise(length * math.sqrt(self._inflation**2 - 1)))
        return np.concatenate(parts)

    def encode_statistics(self, site: str, sums: Integers) -> Words:
        return np.concatenate([ring.encode_wide(sums[b.indices]) for b in self.segments if site in b.holders])

    def weight_totals(self, weights: Mapping[str, int]) -> list[int]:
        """Return each part's total weight, or zero if too few of its holders were accepted to unmask it."""
        totals = []
        for number, (_, holders) in enumerate(self._parts):
            held = [w for site, w in weights.items() if site in holders and number not in self.withheld]
            totals.append(sum(held) if len(held) >= self.fewest_holders else 0)
        return totals

    def add_up(self, vectors: Iterable[tuple[str, Words]], weights: Mapping[str, int]) -> Words:
        total, released = np.zeros(self.sum_length, np.uint64), self.weight_totals(weights)
        for site, vector in vectors:
            for number, part in self._cut(site, vector).items():
                if number != _NOISE and released[number]:
                    weighted = number < len(self.blocks)
                    total[self._spans[number]] += part * np.uint64(weights[site]) if weighted else part
        return total

    def set_block(self, total: Words, number: int, mean: NDArray[np.float64], weight: int) -> None:
        """Put a robust rule's result in place of one block's weighted sum."""
        total[self._spans[number]] = ring.encode(mean * weight)

    def block_rows(self, vectors: Iterable[tuple[str, Words]], number: int) -> NDArray[np.float64]:
        """Return one block of unmasked uploads, with a row for each holder."""
        parts = (self._cut(site, vector).get(number) for site, vector in vectors)
        return np.stack([ring.signed(part) * ring.STEP for part in parts if part is not None])

    def mean(self, total: Words, weights: Mapping[str, int]) -> NDArray[np.float32]:
        mean = np.zeros(self.size, np.float32)
        for block, span, weight in zip(self.blocks, self._spans, self.weight_totals(weights), strict=False):
            if weight:
                mean[block.indices] = ring.signed(total[span]) * ring.STEP / weight
        return mean

    def counts(self, total: Words) -> list[float]:
        return [count * ring.STEP for count in ring.decode_wide(total[self._spans[-1]]).tolist()]

    def sums(self, total: Words) -> Integers:
        sums = np.zeros(self.size, np.int64)
        for block, span in zip(self.segments, self._spans, strict=True):
            sums[block.indices] = ring.decode_wide(total[span])
        return sums

    def sketch(
        self,
        vectors: Iterable[tuple[str, Words]],
        key: bytes,
        probes: Probes,
        proofs: list[Words] | None = None,
    ) -> Words:
        """Return each vector's products with the random rows and then the probes, over all the blocks that
        its site holds.

        For blind uploads, return what the check of sizes opens first, and append what its next step needs to
        `proofs`.
        """
        remaining, done = iter(vectors), []
        while batch := [self._cut(site, vector) for site, vector in islice(remaining, _SKETCH_BATCH)]:
            rows = np.zeros((len(batch), sketches.ROWS + len(probes) if self.blocks else 0), np.uint64)
            for number, block in enumerate(self.blocks):
                holding = [at for at, parts in enumerate(batch) if number in parts]
                parts = [batch[at][number] for at in holding]
                rows[holding] += sketches.project(parts, key, number, probes[:, block.indices])
            last = np.stack([parts[_NOISE] for parts in batch])
            if self.blind:
                rows = sizes.opened(rows, last, key)
                if proofs is not None:
                    proofs.append(last)
            elif self._noise_length:
                rows[:, : sketches.ROWS] += last
            done.append(rows)
        return np.concatenate(done)

    def read_sketch(self, rows: Integers) -> Sketch:
        return Sketch(rows[: sketches.ROWS], rows[sketches.ROWS :], self._inflation)

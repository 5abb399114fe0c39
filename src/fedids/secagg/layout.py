"""Where a site's numbers lie in its upload, and the two linear maps that keepers apply to uploads.

Both maps are applied alike to masked vectors and to masks, so that the masks' images cancel.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import require
from fedids.features.inputs import Floats
from fedids.learning.learner import Update
from fedids.learning.plan import Plan, Segment
from fedids.learning.state import State
from fedids.secagg import probes, ring, sketches
from fedids.secagg.readings import Sketch
from fedids.secagg.ring import Integers, Words

_COUNTS = 3
_SKETCH_BATCH = 64


@dataclass(frozen=True, eq=False)
class Layout:
    """An upload is the parts that its site holds, end to end.

    In round 0 the parts are the statistics' blocks. Later they are the weights' blocks, which are weighted
    and sketched, and then the evaluation counts.
    """

    plan: Plan
    statistics: bool

    @property
    def blocks(self) -> tuple[Segment, ...]:
        return () if self.statistics else self.plan.blocks

    @cached_property
    def _parts(self) -> list[tuple[int, frozenset[str]]]:
        if self.statistics:
            return [(ring.WIDE_WORDS * len(b.indices), b.holders) for b in self.plan.statistics_blocks]
        counts = (ring.WIDE_WORDS * _COUNTS, self.blocks[0].holders)
        return [*((len(block.indices), block.holders) for block in self.blocks), counts]

    @cached_property
    def _spans(self) -> list[slice]:
        """Where each part lies in a sum."""
        ends = list(accumulate(length for length, _ in self._parts))
        return [slice(end - length, end) for end, (length, _) in zip(ends, self._parts, strict=True)]

    @property
    def sum_length(self) -> int:
        return sum(length for length, _ in self._parts)

    @property
    def sketch_shape(self) -> tuple[int, int]:
        return len(self.blocks), sketches.ROWS + probes.COUNT

    def length(self, site: str) -> int:
        return sum(length for length, holders in self._parts if site in holders)

    def _cut(self, site: str, vector: Words) -> dict[int, Words]:
        parts, at = {}, 0
        for number, (length, holders) in enumerate(self._parts):
            if site in holders:
                parts[number], at = vector[at : at + length], at + length
        return parts

    def encode_update(self, site: str, update: Update) -> Words:
        shapes = (update.vector.shape, update.counts.shape)
        require(shapes == ((self.plan.size,), (_COUNTS,)), "the update has the wrong shape")
        counts = np.rint(update.counts / ring.STEP)
        require((np.abs(counts) < 2.0**62).all(), "the evaluation counts are not finite")
        held = (ring.encode(update.vector[block.indices]) for block in self.blocks if site in block.holders)
        return np.concatenate([*held, ring.encode_wide(counts.astype(np.int64))])

    def encode_statistics(self, site: str, sums: Integers) -> Words:
        blocks = self.plan.statistics_blocks
        return np.concatenate([ring.encode_wide(sums[b.indices]) for b in blocks if site in b.holders])

    def weight_totals(self, weights: Mapping[str, int]) -> list[int]:
        """Each part's total weight: zero where too few of its holders were accepted to unmask it."""
        totals = []
        for _, holders in self._parts:
            held = [weight for site, weight in weights.items() if site in holders]
            totals.append(sum(held) if len(held) >= self.plan.smallest_block else 0)
        return totals

    def add_up(self, vectors: Iterable[tuple[str, Words]], weights: Mapping[str, int]) -> Words:
        total, released = np.zeros(self.sum_length, np.uint64), self.weight_totals(weights)
        for site, vector in vectors:
            for number, part in self._cut(site, vector).items():
                if released[number]:
                    weighted = number < len(self.blocks)
                    total[self._spans[number]] += part * np.uint64(weights[site]) if weighted else part
        return total

    def set_block(self, total: Words, number: int, mean: NDArray[np.float64], weight: int) -> None:
        """Put a robust rule's result in place of one block's weighted sum."""
        total[self._spans[number]] = ring.encode(mean * weight)

    def block_rows(self, vectors: Iterable[tuple[str, Words]], number: int) -> NDArray[np.float64]:
        """One block of unmasked uploads, a row for each holder."""
        parts = (self._cut(site, vector).get(number) for site, vector in vectors)
        return np.stack([ring.signed(part) * ring.STEP for part in parts if part is not None])

    def mean(self, total: Words, weights: Mapping[str, int]) -> Floats:
        mean = np.zeros(self.plan.size, np.float32)
        for block, span, weight in zip(self.blocks, self._spans, self.weight_totals(weights), strict=False):
            if weight:
                mean[block.indices] = ring.signed(total[span]) * ring.STEP / weight
        return mean

    def counts(self, total: Words) -> list[float]:
        return [count * ring.STEP for count in ring.decode_wide(total[self._spans[-1]]).tolist()]

    def sums(self, total: Words) -> Integers:
        sums = np.zeros(self.plan.statistics_size, np.int64)
        for block, span in zip(self.plan.statistics_blocks, self._spans, strict=True):
            sums[block.indices] = ring.decode_wide(total[span])
        return sums

    def sketch(self, vectors: Iterable[tuple[str, Words]], key: bytes, state: State) -> Words:
        """[vectors, blocks, rows], with zeros for the blocks that a site does not hold."""
        remaining, done, chosen = iter(vectors), [], probes.rows(self.plan, state)
        while batch := [self._cut(site, vector) for site, vector in islice(remaining, _SKETCH_BATCH)]:
            rows = np.zeros((len(batch), *self.sketch_shape), np.uint64)
            for number, block in enumerate(self.blocks):
                holding = [at for at, parts in enumerate(batch) if number in parts]
                parts = [batch[at][number] for at in holding]
                rows[holding, number] = sketches.project(parts, key, number, chosen[:, block.indices])
            done.append(sketches.fold(rows, [len(block.indices) for block in self.blocks]))
        return np.concatenate(done)

    def read_sketch(self, site: str, rows: Integers, base: State) -> Sketch:
        held = {number: len(b.indices) for number, b in enumerate(self.blocks) if site in b.holders}
        return Sketch(
            random={number: rows[number, : sketches.rows_for(size)] for number, size in held.items()},
            probes=rows[:1, sketches.ROWS :].ravel(),  # the statistics have no blocks
            base=base,
        )

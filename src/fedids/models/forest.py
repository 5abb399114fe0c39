"""Decision trees as arrays, evaluated on NumPy by QuickScorer (Lucchese et al., 2015).

A tree's leaves are numbered from the left, one bit each. A split that a row fails rules out the leaves of its
left branch, and the row ends in the first leaf that remains. So no tree is walked: each input's value looks
up the leaves that it leaves possible, in all trees at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats, Integers

LEAVES = 32
# A block's masks grow with the square of its trees, and a pass's stay in the processor's cache.
_BLOCK_TREES, _PASS_ROWS = 256, 256

Indices = NDArray[np.int32]
_Masks = list[tuple[int, Floats, NDArray[np.uint32]]]


@dataclass(frozen=True, eq=False)
class Forest:
    """Split `n` of a tree lies between its leaves `n` and `n + 1`, and its left branch begins at `first[n]`.

    A row goes left if its value of `inputs[n]` is at most `thresholds[n]`. A smaller tree is filled up with
    infinite thresholds. The `values` of a tree's leaves add to one of the `outputs`.
    """

    inputs: Indices  # [trees, LEAVES - 1]
    thresholds: Floats
    first: Indices
    values: Floats  # [trees, LEAVES]
    outputs: Indices  # [trees]

    def __post_init__(self) -> None:
        splits = (len(self.outputs), LEAVES - 1)
        if not (
            self.inputs.shape == self.thresholds.shape == self.first.shape == splits
            and self.values.shape == (len(self.outputs), LEAVES)
            and self.inputs.dtype == self.first.dtype == self.outputs.dtype == np.int32
            and np.isfinite(self.values).all()
            and ((self.first >= 0) & (self.first <= np.arange(LEAVES - 1))).all()
        ):
            raise ValueError("its trees are malformed")

    @property
    def used_inputs(self) -> Indices:
        return np.unique(self.inputs[self.thresholds != np.inf])

    def on(self, inputs: Integers) -> Self:
        """Return the forest for rows that have only these inputs. The others count as zero."""
        place = np.full(1 + max(inputs.max(), self.inputs.max()), -1, np.int32)
        place[inputs] = np.arange(len(inputs))
        settled = np.where(self.thresholds >= 0, np.inf, -np.inf).astype(np.float32)
        thresholds = np.where(place[self.inputs] < 0, settled, self.thresholds)
        return replace(self, inputs=np.maximum(place[self.inputs], 0), thresholds=thresholds)

    def sums(self, rows: Floats, width: int) -> Floats:
        """Return the sum of each output's trees, as [rows, width]."""
        sums = np.zeros((len(rows), width), np.float32)
        for block, masks in self._blocks:
            values, to_output = self.values[block], np.eye(width, dtype=np.float32)[self.outputs[block]]
            starts = LEAVES * np.arange(len(values))
            passed = [np.searchsorted(thresholds, rows[:, column]) for column, thresholds, _ in masks]
            for start in range(0, len(rows), _PASS_ROWS):
                part = slice(start, start + _PASS_ROWS)
                possible = np.full((len(sums[part]), len(values)), ~np.uint32(0))
                for (_, _, table), count in zip(masks, passed, strict=True):
                    possible &= table.take(count[part], axis=0)
                # The first possible leaf's number is the count of zeros below the lowest one.
                leaves = np.bitwise_count(~possible & (possible - np.uint32(1)))
                sums[part] += values.take(starts + leaves) @ to_output
        return sums

    @cached_property
    def _blocks(self) -> list[tuple[slice, _Masks]]:
        blocks = [slice(start, start + _BLOCK_TREES) for start in range(0, len(self.outputs), _BLOCK_TREES)]
        return [(block, self._masks(block)) for block in blocks]

    def _masks(self, block: slice) -> _Masks:
        """Return each input with its sorted thresholds, and with the leaves that stay possible as a value
        exceeds each.
        """
        inputs, thresholds = self.inputs[block], self.thresholds[block]
        left_branch = (2 << np.arange(LEAVES - 1, dtype=np.int64)) - (1 << self.first[block].astype(np.int64))
        real, masks = thresholds != np.inf, []
        for column in np.unique(inputs[real]):
            splits = np.nonzero(real & (inputs == column))
            edges, rank = np.unique(thresholds[splits], return_inverse=True)
            table = np.full((len(edges) + 1, len(inputs)), ~np.uint32(0))
            np.bitwise_and.at(table, (rank + 1, splits[0]), ~left_branch[splits].astype(np.uint32))
            masks.append((int(column), edges, np.bitwise_and.accumulate(table)))
        return masks

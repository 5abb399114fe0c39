"""Draws batches of examples into the chunks of fixed shape that the compiled loops take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats, Integers, aligned
from fedids.features.sequences import gather
from fedids.learning.plan.examples import Examples

IN_PLACE = -1
_CHUNK_ROWS = 8192


@dataclass(frozen=True)
class Batches:
    """A chunk of batches along the first axis, of which `steps` are filled.

    A row whose targets are zero adds no gradient.

    The sparse loop fetches rows while it computes, so a row need not be copied into `inputs`. If `rows` is
    given, it has for each place either the number of a row of `table`, or IN_PLACE for the row in `inputs`.
    """

    inputs: Floats
    targets: Floats
    steps: int
    noise: Floats | None = None
    table: Floats | None = None
    rows: NDArray[np.int64] | None = None

    def filled(self) -> Floats:
        """Copy the rows of `table` into `inputs`, and return those."""
        if self.table is not None and self.rows is not None:
            given = np.nonzero(self.rows == IN_PLACE)
            kept = self.inputs[given]
            np.take(self.table, self.rows, axis=0, out=self.inputs[: self.steps], mode="clip")
            self.inputs[given] = kept
        return self.inputs


def empty_chunk(examples: Examples, steps: int, rows: int, width: int) -> tuple[Floats, Floats]:
    sequence = () if examples.sequences is None else examples.sequences.shape[1:]
    return aligned((steps, rows, *sequence, width)), aligned((steps, rows, examples.class_count))


def inputs_of(examples: Examples, rows: Integers) -> Floats:
    if examples.sequences is None:
        return np.take(examples.inputs, rows, axis=0)
    return gather(examples.inputs, examples.sequences[rows])


def shuffled(
    pool: Sequence[Examples],
    inputs: NDArray[np.intp],
    width: int,
    batch_size: int,
    steps: int,
    seed: Sequence[int],
) -> Iterator[Batches]:
    """Yield `steps` batches from shuffled passes over the pool's training rows, laid out on the network's
    `inputs`.

    Each chunk reuses the memory of the one before.
    """
    generator = np.random.default_rng(seed)
    chunk_steps = max(1, _CHUNK_ROWS // batch_size)
    batches, targets = empty_chunk(pool[0], chunk_steps, batch_size, width)
    flat, flat_targets = (array.reshape(-1, *array.shape[2:]) for array in (batches, targets))
    ends = np.cumsum([len(examples.training) for examples in pool])
    runs = [_column_runs(np.searchsorted(inputs, examples.positions)) for examples in pool]
    waiting = np.empty(0, np.int64)
    for done in range(0, steps, chunk_steps):
        filled = min(chunk_steps, steps - done)
        count = filled * batch_size
        while len(waiting) < count:
            waiting = np.concatenate([waiting, generator.permutation(ends[-1])])
        drawn, waiting = waiting[:count], waiting[count:]
        if len(pool) == 1 and pool[0].inputs.shape[1:] == flat.shape[1:]:
            rows = pool[0].training[drawn]
            flat_targets[:count] = pool[0].targets(rows)
            yield Batches(batches, targets, filled, None, pool[0].inputs, rows.reshape(filled, batch_size))
            continue
        if len(pool) == 1:
            _copy_rows(pool[0], pool[0].training[drawn], runs[0], flat, flat_targets, slice(count))
        else:
            flat[:], owner = 0, np.searchsorted(ends, drawn, side="right")
            for number, examples in enumerate(pool):
                slots = np.flatnonzero(owner == number)
                rows = examples.training[drawn[slots] - ends[number]]
                _copy_rows(examples, rows, runs[number], flat, flat_targets, slots)
        yield Batches(batches, targets, filled)


def _copy_rows(
    examples: Examples,
    rows: Integers,
    runs: list[tuple[slice, slice]],
    inputs: Floats,
    targets: Floats,
    slots: slice | Integers,
) -> None:
    targets[slots] = examples.targets(rows)
    values = inputs_of(examples, rows)
    for source, target in runs:
        inputs[slots, ..., target] = values[..., source]


def _column_runs(columns: NDArray[np.intp]) -> list[tuple[slice, slice]]:
    """Return a source and a target slice for each run of neighbouring columns.

    Slices copy far faster than indices.
    """
    starts = [0, *(np.flatnonzero(np.diff(columns) != 1) + 1)]
    stops = [*starts[1:], len(columns)]
    return [(slice(a, b), slice(columns[a], columns[b - 1] + 1)) for a, b in zip(starts, stops, strict=True)]

"""Holds a site's flows as the arrays that it trains and validates on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import Feature, Floats, Integers, encode
from fedids.features.scaling import Scaling
from fedids.models.model import Labels, Predictor, class_names
from fedids.models.networks import Architecture

UNLABELLED = -1
_SLICE_ROWS = 8192
_PROBES, _PROBE_NOISE = 4000, 0.5


@dataclass(frozen=True, eq=False)
class Examples:
    """`inputs` has the scaled inputs of every flow, which feed the network's inputs at `positions`.

    `training` and `validation` are row numbers. If `soft_targets` are given, they replace `classes` as
    targets.
    """

    inputs: Floats
    positions: NDArray[np.intp]
    classes: NDArray[np.int16]
    class_count: int
    training: NDArray[np.intp]
    validation: NDArray[np.intp]
    sequences: NDArray[np.int32] | None = None
    soft_targets: Floats | None = None

    def targets(self, rows: Integers) -> Floats:
        if self.soft_targets is not None:
            return self.soft_targets[rows]
        return np.take(np.eye(self.class_count, dtype=np.float32), self.classes[rows], axis=0)

    def probabilities(self, architecture: Architecture, weights: Floats, rows: Integers) -> Floats:
        predictor = Predictor(architecture, weights, self.positions)
        return predictor.probabilities(self.inputs, rows if self.sequences is None else self.sequences[rows])

    def counts(self, architecture: Architecture, weights: Floats, rows: Integers) -> NDArray[np.float64]:
        """Return the number of rows, their summed cross-entropy and the number that are classed correctly."""
        probabilities, truth = self.probabilities(architecture, weights, rows), self.classes[rows]
        losses = -np.log(np.maximum(probabilities[np.arange(len(rows)), truth], 1e-12))
        return np.array([len(rows), losses.sum(dtype=np.float64), (probabilities.argmax(1) == truth).sum()])

    def families_learned(self, architecture: Architecture, weights: Floats) -> int:
        """Return how many attack families a model names on scrambled and noised rows.

        This estimates how many the federation has, since no site says. A model does not name a family that it
        has seen few or no rows of.
        """
        generator = np.random.default_rng(0)
        probes = generator.permuted(self.inputs[generator.choice(self.training, _PROBES)], axis=0)
        probes += _PROBE_NOISE * generator.standard_normal(probes.shape, np.float32)
        rows: Integers = np.arange(_PROBES)
        if self.sequences is not None:
            rows = rows[:, None].repeat(self.sequences.shape[1], axis=1)
        answers = Predictor(architecture, weights, self.positions).probabilities(probes, rows).argmax(axis=1)
        return len(np.unique(answers[answers > 0]))

    def seen_classes(self) -> NDArray[np.bool_]:
        return np.bincount(self.classes[self.training], minlength=self.class_count) > 0


def class_numbers(labels: pl.Series, kind: Labels, classes: Sequence[str]) -> NDArray[np.int16]:
    numbers = {name: number for number, name in enumerate(classes)}
    return (
        class_names(labels, kind)
        .replace_strict(numbers, default=UNLABELLED, return_dtype=pl.Int16)
        .to_numpy()
    )


def encoded_slices(features: Sequence[Feature], table: pl.DataFrame) -> Iterator[Floats]:
    return (encode(features, part) for part in table.iter_slices(_SLICE_ROWS))


def scaled_inputs(features: Sequence[Feature], scaling: Scaling, table: pl.DataFrame) -> Floats:
    """Return the inputs in row-major order, for drawing batches. They are built in slices to save memory."""
    inputs = np.empty((table.height, scaling.width), np.float32)
    for number, part in enumerate(encoded_slices(features, table)):
        inputs[number * _SLICE_ROWS :][: len(part)] = scaling.apply(part)
    return inputs

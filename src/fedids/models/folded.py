"""Scores long tables with an MLP, by folding the categories into its first layer.

`Predictor` gives the same values, more slowly.

Most inputs are categories, and a category has few values. Each value's term in the first layer is worked out
once and looked up, so that only the numbers are multiplied for every flow.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import Floats, aligned, category_patterns, encode, positions, spans
from fedids.models.model import View, less_benign, softmax


class FoldedMlp:
    """One view's MLP, laid out for the compiled loop.

    That is imported late, as Numba would slow every command's start.
    """

    def __init__(self, view: View) -> None:
        from fedids.models.vectors import NARROW, WIDE

        self._view = view
        self._numbers = [feature for feature in view.features if feature.is_number]
        numbers = positions(self._numbers, view.features)
        self._scaling = view.scaling.of(numbers)
        self._common = FoldedMlp(view.common) if view.common else None

        tensors = list(view.predictor.weights.values())
        *hidden, classes = map(len, tensors[1::2])
        widths = [*(width + -width % WIDE for width in hidden), classes + -classes % NARROW]
        self._widths = np.array(widths)
        weights = [tensors[0][numbers], *tensors[2::2]]
        layers = zip(tensors[1::2], weights, [len(numbers), *widths], widths, strict=False)
        self._layers = _joined(
            [_padded(np.vstack([b, w]), 1 + inputs, width) for b, w, inputs, width in layers]
        )

        # In double precision, a value's term does not depend on which other values its batch has.
        first = _padded(tensors[0], len(tensors[0]), widths[0]).astype(np.float64)
        self._categories = [
            (feature, view.scaling.of(np.r_[span]), first[span])
            for feature, span in zip(view.features, spans(view.features).values(), strict=True)
            if not feature.is_number
        ]

    @staticmethod
    @lru_cache(maxsize=32)
    def of(view: View) -> "FoldedMlp":
        return FoldedMlp(view)

    @staticmethod
    def fits(view: View) -> bool:
        return (
            view.predictor.architecture.kind == "mlp"
            and view.scaling.projection is None
            and not view.ensemble
        )

    def probabilities(self, table: pl.DataFrame) -> Floats:
        """Return what `View.probabilities` gives for the table's scaled inputs."""
        whole = self._forward(*self._inputs(table))
        return less_benign(whole, self._common.probabilities(table)) if self._common else whole

    def mixed_probabilities(self, table: pl.DataFrame, other: Floats, own: NDArray[np.bool_]) -> Floats:
        """Return the probabilities of each mixture of each flow with the encoded flow `other`, flow by flow.

        `own` [mixtures, features] marks the features that a mixture takes from the flow itself.
        """
        features, (numbers, codes, terms) = self._view.features, self._inputs(table)
        is_number, places = np.array([feature.is_number for feature in features]), spans(features)
        scaled = self._view.scaling.apply(other[np.newaxis].copy())[0]
        own_numbers = np.repeat(own[:, is_number], [feature.width for feature in self._numbers], axis=1)
        numbers = _mixed(numbers, scaled[positions(self._numbers, features)], own_numbers)
        codes = _mixed(
            codes, sum(map(len, terms)) + np.arange(len(codes), dtype=np.int32), own[:, ~is_number]
        )
        terms += [scaled[places[feature.name]] @ weights for feature, _, weights in self._categories]
        whole = self._forward(numbers, codes, terms)
        if self._common is None:
            return whole
        fewer = self._common._view.features
        other, own = other[positions(fewer, features)], own[:, [features.index(one) for one in fewer]]
        return less_benign(whole, self._common.mixed_probabilities(table, other, own))

    def _inputs(self, table: pl.DataFrame) -> tuple[Floats, NDArray[np.int32], list[Floats]]:
        """Return the scaled numbers, each category's terms, and codes that number those terms end to end."""
        codes = np.empty((len(self._categories), table.height), np.int32)
        terms: list[Floats] = []
        for own, (feature, scaling, weights) in zip(codes, self._categories, strict=True):
            patterns, places = category_patterns(feature, table[feature.column])
            np.clip(places, 0, len(patterns) - 1, out=own, dtype=np.int32)  # The loop checks no index.
            own += sum(map(len, terms))
            terms.append((scaling.apply(patterns) @ weights).astype(np.float32))
        return self._scaling.apply(encode(self._numbers, table)).T, codes, terms

    def _forward(self, numbers: Floats, codes: NDArray[np.int32], terms: Sequence[Floats]) -> Floats:
        from fedids.models.folded_loop import BLOCK, forward

        work = aligned((2 * BLOCK * max(len(numbers), *self._widths),))
        logits = np.empty((self._view.predictor.architecture.classes, codes.shape[1]), np.float32)
        forward(numbers, codes, _joined(terms), self._layers, self._widths, work, logits)
        return softmax(logits)


def _mixed(flows: NDArray[Any], other: NDArray[Any], own: NDArray[np.bool_]) -> NDArray[Any]:
    """Return [inputs, flows * mixtures] from `flows` [inputs, flows] and `own` [mixtures, inputs]."""
    mixed = np.where(own.T[:, np.newaxis], flows[:, :, np.newaxis], other[:, np.newaxis, np.newaxis])
    return np.ascontiguousarray(mixed).reshape(len(flows), flows.shape[1] * len(own))


def _padded(matrix: Floats, rows: int, columns: int) -> Floats:
    return np.pad(matrix, [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])


def _joined(arrays: Sequence[Floats]) -> Floats:
    """Return the arrays' values end to end. They begin on a cache line, so that no vector straddles two."""
    joined = aligned((sum(array.size for array in arrays),))
    if arrays:
        np.concatenate(arrays, axis=None, out=joined)
    return joined

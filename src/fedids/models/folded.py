"""The MLP's forward pass, rearranged for long tables. `Predictor` gives the same values, more slowly.

Most inputs are categories, and traffic has few combinations of them. Their part of each layer is worked out
once for each combination and looked up, so that only the numbers are multiplied for every flow.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import Floats, encode, positions, value_codes
from fedids.models.model import View, softmax

# Few enough rows that a pass stays in the processor's cache.
_PASS_ROWS = 1024


class FoldedMlp:
    def __init__(self, view: View) -> None:
        self._numbers = [feature for feature in view.features if feature.is_number]
        self._categories = [feature for feature in view.features if not feature.is_number]
        numbers, categories = (positions(part, view.features) for part in (self._numbers, self._categories))
        self._scale_numbers, self._scale_categories = view.scaling.of(numbers), view.scaling.of(categories)
        tensors = list(view.predictor.weights.values())
        self._weights, self._biases = [tensors[0][numbers], *tensors[2::2]], tensors[1::2]
        self._category_weights = tensors[0][categories].astype(np.float64)

    @staticmethod
    def fits(view: View) -> bool:
        return view.predictor.architecture.kind == "mlp" and view.scaling.projection is None

    def probabilities(self, table: pl.DataFrame) -> Floats:
        examples, combination = self._combinations(table)
        *floors, output_offset = self._offsets(table[examples])
        numbers = self._scale_numbers.apply(encode(self._numbers, table))
        logits = output_offset.T.take(combination, axis=1)
        for start in range(0, table.height, _PASS_ROWS):
            part = slice(start, start + _PASS_ROWS)
            values = numbers[part]
            for weight, floor in zip(self._weights, floors, strict=False):
                values = values @ weight
                np.maximum(values, floor.take(combination[part], axis=0), out=values)
            logits[:, part] += (values @ self._weights[-1]).T
        return softmax(logits)

    def _combinations(self, table: pl.DataFrame) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """A row for each combination of categories, and each row's combination."""
        columns = {
            f.name: value_codes(f, table[f.column]) if f.name == "service" else table[f.column]
            for f in self._categories
        }
        keys = pl.DataFrame(columns).hash_rows() if columns else pl.zeros(table.height, eager=True)
        examples = keys.arg_unique().to_numpy().astype(np.intp)
        numbered = keys.replace_strict(keys.gather(examples), np.arange(len(examples)), return_dtype=pl.Int64)
        return examples, numbered.to_numpy().astype(np.intp, copy=False)

    def _offsets(self, examples: pl.DataFrame) -> list[Floats]:
        """By combination: each hidden layer's floor, then what is added to the output.

        As relu(x + offset) = max(x, -offset) + offset, an offset is a floor here and a bias a layer on.
        """
        offset = self._scale_categories.apply(encode(self._categories, examples)) @ self._category_weights
        offset += self._biases[0]
        floors = []
        for weight, bias in zip(self._weights[1:], self._biases[1:], strict=True):
            floors.append(-offset.astype(np.float32))
            offset = offset @ weight + bias
        return [*floors, offset.astype(np.float32)]

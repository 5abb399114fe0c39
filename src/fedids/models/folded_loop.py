"""The compiled loop of the MLP's forward pass. A row's sums are taken in one order, wherever the row lies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedids.core.compiled import compiled, inlined
from fedids.features.inputs import Floats
from fedids.models.vectors import NARROW, WIDE, load, multiply_add, store

# A block of so many rows goes through all the layers, and stays in the processor's nearest cache.
BLOCK = 32


@compiled
def forward(
    numbers: Floats,
    codes: NDArray[np.int32],
    terms: Floats,
    layers: Floats,
    widths: NDArray[np.int64],
    work: Floats,
    logits: Floats,
) -> None:
    """Fill `logits` [classes, rows] from scaled `numbers` [inputs, rows] and `codes` [categories, rows].

    A code names a row of `terms`, which is added to the first layer. `layers` has each layer's bias and then
    its weights. `widths` are multiples of `WIDE`, but the last is one of `NARROW`. `work` has room for two
    blocks of the widest layer or of the numbers.
    """
    half, rows = len(work) // 2, logits.shape[1]
    for start in range(0, rows, BLOCK):
        count, inputs, width = min(BLOCK, rows - start), len(numbers), widths[0]
        entering, leaving = work[:half], work[half:]
        for place in range(inputs):
            column, copy = numbers[place, start:], entering[place * BLOCK :]
            for row in range(count):
                copy[row] = column[row]
        for row in range(count):
            for unit in range(0, width, WIDE):
                total = load(layers, unit, WIDE)
                for category in range(len(codes)):
                    term = load(terms, codes[category, start + row] * width + unit, WIDE)
                    total = multiply_add(1, term, total)
                store(leaving, row * width + unit, total, -np.inf)
        _dense(entering, inputs, 1, BLOCK, layers, leaving, width, leaving, width, 0, WIDE)

        layer = layers
        for depth in range(1, len(widths)):
            layer, entering, leaving = layer[(1 + inputs) * width :], leaving, entering
            inputs, width = width, widths[depth]
            if depth < len(widths) - 1:
                _dense(entering, inputs, inputs, 1, layer, layer, 0, leaving, width, 0, WIDE)
            else:
                _dense(entering, inputs, inputs, 1, layer, layer, 0, leaving, width, -np.inf, NARROW)
        for place in range(len(logits)):
            column = logits[place, start:]
            for row in range(count):
                column[row] = leaving[np.uint64(row * width + place)]


@inlined
def _dense(
    entering: Floats,
    inputs: Any,
    row_step: Any,
    input_step: Any,
    layer: Floats,
    offsets: Floats,
    offset_step: Any,
    leaving: Floats,
    width: Any,
    floor: float,
    lanes: int,
) -> None:
    """Write a block's `maximum(offsets + entering @ weights, floor)`, four rows at a time.

    The steps are from one row to the next and from one input to the next, in `entering` and in `offsets`.
    """
    for unit in range(0, width, lanes):
        for row in range(0, BLOCK, 4):
            first = load(offsets, row * offset_step + unit, lanes)
            second = load(offsets, (row + 1) * offset_step + unit, lanes)
            third = load(offsets, (row + 2) * offset_step + unit, lanes)
            fourth = load(offsets, (row + 3) * offset_step + unit, lanes)
            for place in range(inputs):
                weights = load(layer, (1 + place) * width + unit, lanes)
                at = row * row_step + place * input_step
                first = multiply_add(entering[np.uint64(at)], weights, first)
                second = multiply_add(entering[np.uint64(at + row_step)], weights, second)
                third = multiply_add(entering[np.uint64(at + 2 * row_step)], weights, third)
                fourth = multiply_add(entering[np.uint64(at + 3 * row_step)], weights, fourth)
            store(leaving, row * width + unit, first, floor)
            store(leaving, (row + 1) * width + unit, second, floor)
            store(leaving, (row + 2) * width + unit, third, floor)
            store(leaving, (row + 3) * width + unit, fourth, floor)

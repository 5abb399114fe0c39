"""The MLP's forward pass, backward pass and optimisers, as plain Python that Numba compiles.

One-hot inputs and ReLUs make about 70% of a layer's inputs zero, and these loops visit only the others.
They also skip the backward pass of a row whose error is zero in single precision. `sparse_loop` prepares the
arrays, and `jax_steps` defines the same training in JAX.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from fedids.core.compiled import compiled, inlined, prefetch, subroutine
from fedids.features.inputs import Floats
from fedids.learning.local.batches import IN_PLACE
from fedids.learning.local.descent import StepSettings
from fedids.models.vectors import dot, load, multiply_add, nonzero_bits, store

LANES = 64
"""Layers are padded to a multiple of this many units. It is also the number of bits in a word of a mask."""

_CACHE_LINE = 64
# Adding a probability below 2**-24 to one changes nothing in single precision, so it counts as zero.
_LEAST_LOG_PROBABILITY = np.float32(-24 * math.log(2))
_MEAN_DECAY, _SQUARE_DECAY, _ADAM_EPSILON = 0.9, 0.999, np.float32(1e-8)
# A smaller moment counts as zero, before it turns subnormal and slows some processors down.
_LEAST_MOMENT = np.float32(1e-30)
_ZERO, _ONE, _ZEROS = np.float32(0), np.float32(1), np.zeros(LANES, np.float32)

Rows = NDArray[np.uint64]
_trailing_zeros: Any = trailing_zeros  # Numba's stubs have the wrong arguments for it.


class HiddenLayer(NamedTuple):
    """A layer with a ReLU, and its values for one batch. An error is the loss's gradient by a value.

    Its `outputs` and `output_errors` are the next layer's `inputs` and `input_errors`.
    """

    weights: Floats  # [inputs + 1, units], with the bias as the last row
    gradient: Floats
    inputs: Floats  # [rows, inputs]
    input_errors: Floats  # The first layer's is empty.
    outputs: Floats  # [rows, units]
    output_errors: Floats
    # Each of these masks has a set bit for each entry of `inputs` that is not zero.
    nonzero_inputs: NDArray[np.uint64]  # [rows, inputs / LANES]
    nonzero_rows: NDArray[np.uint64]  # [rows / LANES, inputs]


class OutputLayer(NamedTuple):
    """The layer that gives the logits. It is small, and so is multiplied densely and stored transposed."""

    weights: Floats  # [classes, inputs + 1], with the bias as the last column
    gradient: Floats
    inputs: Floats  # [rows, inputs]
    input_errors: Floats
    errors: Floats  # [rows, classes]


class Parameters(NamedTuple):
    """Flat vectors with an entry for each weight. The layers' `weights` and `gradient` are views of them."""

    weights: Floats
    gradient: Floats
    gradient_offset: Floats
    mean: Floats  # Adam's first moment
    square: Floats  # Adam's second moment


@compiled
def take_steps(
    hidden: tuple[HiddenLayer, ...],
    output: OutputLayer,
    parameters: Parameters,
    adam: bool,
    settings: StepSettings,
    rates: Floats,
    steps_done: int,
    inputs: Floats,
    targets: Floats,
    table: Floats,
    rows: NDArray[np.int64],
    wrong_rows: Rows,
) -> None:
    """Take one step for each batch of `rows`. The arrays from `inputs` to `rows` are those of `Batches`.

    `wrong_rows` is scratch space, in which each step lists its rows whose error is not zero.
    """
    for step in range(len(rows)):
        _copy_batch(inputs[step], table, rows[step], hidden[0].inputs)
        for layer in hidden:
            _forward(layer)

        wrong = 0
        for row in range(rows.shape[1]):
            # The softmax leaves the memory idle, so the next batch is fetched meanwhile.
            if step + 1 < len(rows) and rows[step + 1, row] != IN_PLACE:
                _prefetch_row(table[rows[step + 1, row]])
            _logits(output.weights, output.inputs[row], output.errors[row])
            wrong_rows[wrong] = row
            wrong += _loss_gradient(output.errors[row], targets[step, row], settings.batch_size)

        squares = _output_backward(output, wrong_rows[:wrong])
        for depth in range(len(hidden) - 1, -1, -1):
            squares += _weight_gradient(hidden[depth], wrong_rows[:wrong])
            if depth:
                _input_errors(hidden[depth], wrong_rows[:wrong])

        rate = rates[steps_done + step]
        if adam:
            _adam_step(parameters, rate, settings.l2_coefficient, steps_done + step + 1)
        else:
            share = min(_ONE, settings.gradient_clip / np.sqrt(squares))
            _sgd_step(parameters, rate, settings.l2_coefficient, share)


@subroutine
def _copy_batch(inputs: Floats, table: Floats, rows: NDArray[np.int64], batch: Floats) -> None:
    for row in range(len(rows)):
        source = inputs[row] if rows[row] == IN_PLACE else table[rows[row]]
        for column in range(len(source)):
            batch[row, column] = source[column]


@inlined
def _prefetch_row(row: Floats) -> None:
    for offset in range(0, row.nbytes + _CACHE_LINE, _CACHE_LINE):
        prefetch(row.ctypes.data + offset)


@subroutine
def _forward(layer: HiddenLayer) -> None:
    """Set `outputs` to `np.maximum(inputs @ weights + bias, 0)`."""
    weights, inputs, nonzero = layer.weights, layer.inputs, layer.nonzero_inputs
    for row in range(len(inputs)):
        for word in range(nonzero.shape[1]):
            nonzero[row, word] = nonzero_bits(load(inputs[row], word * LANES, LANES))
    for unit in range(0, weights.shape[1], LANES):
        for row in range(len(inputs)):
            total = load(weights[-1], unit, LANES)
            for word in range(nonzero.shape[1]):
                bits = nonzero[row, word]
                while bits:
                    place, bits = _next_bit(word, bits)
                    total = multiply_add(inputs[row, place], load(weights[place], unit, LANES), total)
            store(layer.outputs[row], unit, total, 0)


@inlined
def _next_bit(word: int, bits: np.uint64) -> tuple[Any, np.uint64]:
    """Return the position in its mask of the lowest set bit of word number `word`, and the other bits."""
    return np.uint64(word * LANES) + _trailing_zeros(bits), bits & (bits - np.uint64(1))


@inlined
def _logits(weights: Floats, inputs: Floats, logits: Floats) -> None:
    """Set one row's `logits` to `weights @ inputs + bias`."""
    for number in range(len(logits)):
        logits[number] = weights[number, -1]
    for place in range(0, len(inputs), LANES):
        values = load(inputs, place, LANES)
        for number in range(len(logits)):
            logits[number] += dot(values, load(weights[number], place, LANES))


@inlined
def _loss_gradient(values: Floats, targets: Floats, batch_size: np.float32) -> bool:
    """Replace one row's logits with the cross-entropy's gradient by them. Return whether any is not zero."""
    largest, weight, total = values[0], _ZERO, _ZERO
    for number in range(len(values)):
        largest = max(largest, values[number])
        weight += targets[number]
    for number in range(len(values)):
        log = values[number] - largest
        values[number] = _ZERO if log < _LEAST_LOG_PROBABILITY else np.exp(log)
        total += values[number]
    scale, share, wrong = weight / total, _ONE / batch_size, False
    for number in range(len(values)):
        values[number] = (values[number] * scale - targets[number]) * share
        wrong |= values[number] != 0
    return wrong


@subroutine
def _output_backward(layer: OutputLayer, rows: Rows) -> np.float32:
    """Set `gradient`, and the given rows of `input_errors`. Return the sum of the gradient's squares."""
    weights, gradient, inputs, input_errors, errors = layer
    squares = _ZERO
    for number in range(len(weights)):
        for place in range(0, inputs.shape[1], LANES):
            total = load(_ZEROS, 0, LANES)
            for row in rows:
                total = multiply_add(errors[row, number], load(inputs[row], place, LANES), total)
            store(gradient[number], place, total, -np.inf)
            squares += dot(total, total)
        bias = _ZERO
        for row in rows:
            bias += errors[row, number]
        gradient[number, -1] = bias
        squares += bias * bias
    for row in rows:
        for place in range(0, inputs.shape[1], LANES):
            total = load(_ZEROS, 0, LANES)
            for number in range(len(weights)):
                total = multiply_add(errors[row, number], load(weights[number], place, LANES), total)
            store(input_errors[row], place, total, -np.inf)
        for place in range(inputs.shape[1]):  # A ReLU that was off passes no error back.
            input_errors[row, place] *= np.float32(inputs[row, place] != 0)
    return squares


@subroutine
def _weight_gradient(layer: HiddenLayer, rows: Rows) -> np.float32:
    """Set `gradient` to `inputs.T @ output_errors` over the given rows. Return the sum of its squares."""
    gradient, inputs, errors, nonzero = layer.gradient, layer.inputs, layer.output_errors, layer.nonzero_rows
    bias, squares = len(gradient) - 1, _ZERO
    nonzero.fill(0)
    for row in rows:
        marks, bit = nonzero[row // np.uint64(LANES)], np.uint64(1) << row % np.uint64(LANES)
        for place in range(bias):
            marks[place] |= bit if inputs[row, place] else np.uint64(0)
    for unit in range(0, gradient.shape[1], LANES):
        for place in range(bias):
            total = load(_ZEROS, 0, LANES)
            for word in range(len(nonzero)):
                bits = nonzero[word, place]
                while bits:
                    row, bits = _next_bit(word, bits)
                    total = multiply_add(inputs[row, place], load(errors[row], unit, LANES), total)
            store(gradient[place], unit, total, -np.inf)
            squares += dot(total, total)
        total = load(_ZEROS, 0, LANES)
        for row in rows:
            total = multiply_add(1, load(errors[row], unit, LANES), total)
        store(gradient[bias], unit, total, -np.inf)
        squares += dot(total, total)
    return squares


@subroutine
def _input_errors(layer: HiddenLayer, rows: Rows) -> None:
    """Set the given rows of `input_errors` to `output_errors @ weights.T`, or zero where a ReLU was off."""
    weights, nonzero, input_errors = layer.weights, layer.nonzero_inputs, layer.input_errors
    for row in rows:
        for place in range(input_errors.shape[1]):
            input_errors[row, place] = 0
        for unit in range(0, weights.shape[1], LANES):
            errors = load(layer.output_errors[row], unit, LANES)
            for word in range(nonzero.shape[1]):
                bits = nonzero[row, word]
                while bits:
                    place, bits = _next_bit(word, bits)
                    input_errors[row, place] += dot(errors, load(weights[place], unit, LANES))


@subroutine
def _sgd_step(
    parameters: Parameters, rate: np.float32, l2_coefficient: np.float32, share: np.float32
) -> None:
    """Take a step of SGD. The gradient is clipped to that `share` of its length."""
    weights, gradient, offset = parameters.weights, parameters.gradient, parameters.gradient_offset
    for n in range(len(weights)):
        weights[n] -= rate * (gradient[n] * share + offset[n] + weights[n] * l2_coefficient)


@subroutine
def _adam_step(parameters: Parameters, rate: np.float32, l2_coefficient: np.float32, count: int) -> None:
    """Take Adam's step number `count`."""
    weights, gradient, offset, means, squares = parameters
    mean_scale = np.float32(1 / (1 - _MEAN_DECAY**count))
    square_scale = np.float32(1 / (1 - _SQUARE_DECAY**count))
    for n in range(len(weights)):
        slope = gradient[n] + offset[n] + weights[n] * l2_coefficient
        mean = _moving_average(means[n], slope, _MEAN_DECAY)
        square = _moving_average(squares[n], slope * slope, _SQUARE_DECAY)
        weights[n] -= rate * mean * mean_scale / (np.sqrt(square * square_scale) + _ADAM_EPSILON)
        means[n], squares[n] = mean, square


@inlined
def _moving_average(average: np.float32, value: np.float32, decay: float) -> np.float32:
    average = average * np.float32(decay) + value * np.float32(1 - decay)
    return _ZERO if abs(average) < _LEAST_MOMENT else average

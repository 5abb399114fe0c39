"""The MLP's gradient descent on a CPU, as `loop.descend` defines it, but without multiplying by zero.

One-hot inputs and ReLUs leave about 70% of every left factor zero. XLA has no fast sparse product.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.local.batches import IN_PLACE, Batches, aligned
from fedids.learning.local.simd import (
    LANES,
    WORD_BITS,
    Address,
    Function,
    Value,
    Variable,
    floats_in_registers,
)
from fedids.models.networks import Architecture

_ADAM_DECAYS, _ADAM_EPSILON = (0.9, 0.999), 1e-8
# Smaller probabilities and moments count as zero, before they turn subnormal and slow some processors down.
_LEAST_LOG_PROBABILITY, _LEAST_MOMENT = -30.0, 1e-30


@dataclass(frozen=True)
class _Matrix:
    start: Address
    rows: int
    columns: int

    def __getitem__(self, row: Value | int) -> Address:
        return self.start + row * self.columns


class SparseLoop:
    """Compiled for a network, an optimiser and the rows of a batch. Threads may share it."""

    def __init__(self, network: Architecture, optimiser: str, rows: int) -> None:
        self._network, self._rows = network, rows
        writer = _Writer(network, optimiser, rows)
        self._run, self._scratch = writer.function.compile(), writer.scratch_size

    def __call__(
        self, weights: Floats, chunks: Iterable[Batches], rates: Floats, pull: Floats | None, scalars: Floats
    ) -> Floats:
        network, done = self._network, 0
        trained, pulls, *work = (aligned((size,)) for size in (*[network.size] * 5, self._scratch))
        trained[:], pulls[:] = weights, 0 if pull is None else pull
        unbiased = [-1 / np.expm1(math.log(decay) * np.arange(1, len(rates) + 1)) for decay in _ADAM_DECAYS]
        schedule = np.stack([rates, *unbiased], axis=1, dtype=np.float32)
        for chunk in chunks:
            steps, table = chunk.steps, chunk.inputs[0] if chunk.table is None else chunk.table
            rows = np.full((steps + 1, self._rows), IN_PLACE, np.int64)  # the last step looks ahead too
            rows[:-1] = IN_PLACE if chunk.rows is None else chunk.rows
            # The compiled function checks no bounds.
            assert chunk.inputs[:steps].shape == (steps, self._rows, network.inputs)
            assert chunk.targets[:steps].shape == (steps, self._rows, network.classes)
            assert table.shape[1:] == (network.inputs,)
            assert rows.max() < len(table)
            assert done + steps <= len(schedule)
            batches = (chunk.inputs, table, rows, chunk.targets, schedule[done:])
            self._run(steps, *batches, scalars, trained, pulls, *work)
            done += steps
        return trained


class _Writer:
    """Writes the function that takes a step for each batch of a chunk."""

    def __init__(self, network: Architecture, optimiser: str, rows: int) -> None:
        self.function, self.scratch_size, self._size = Function(12), 0, network.size
        inputs, table, numbers, targets, schedule, scalars, *arrays = self.function.arrays
        self._weights, self._pull, self._gradient, self._mean, self._square, self._scratch = arrays
        batch_size, clip, stiffness = ((scalars + n).number() for n in range(3))
        widths = (network.inputs, *network.hidden, network.classes)
        layers, gradients = (list(_layers(vector, widths)) for vector in (self._weights, self._gradient))
        *entering, logits = (self._matrix(rows, width) for width in widths)

        def source(place: Value) -> Address:
            number = (numbers + place * 2).word()
            return (table + number * widths[0]).unless_negative(number, inputs + place * widths[0])

        for step in self.function.range(self.function.count):
            for row in self.function.range(rows):
                for column, length in self.function.pieces(widths[0], floats_in_registers()):
                    (entering[0][row] + column).store(
                        (source(step * rows + row) + column).load(length), length
                    )
            for layer, values, output in zip(layers, entering, [*entering[1:], logits], strict=True):
                self._forward(layer, values, output, relu=output is not logits)
            for row in self.function.range(rows):
                place = step * rows + row
                self._loss_gradient(
                    logits[row], targets + place * network.classes, network.classes, batch_size
                )
                # The softmax leaves the memory idle, so the next batch is fetched meanwhile.
                for line in self.function.range(widths[0] // LANES + 2):
                    (source(place + rows) + line * LANES).prefetch()
            error, squares = logits, clip.like(0.0)
            for layer, gradient, values in reversed(list(zip(layers, gradients, entering, strict=True))):
                squares += self._layer_gradient(gradient, values, error)
                if values is not entering[0]:
                    self._backward(layer, values, error)
                    error = values
            rate, *unbiased = ((schedule + step * 3 + n).number() for n in range(3))
            if optimiser == "adam":
                self._update(self._adam(*unbiased), rate, rate.like(1.0), stiffness)
            else:
                share = clip / squares.sqrt()
                self._update(None, rate, share.like(1.0).where(share, ">", 1.0, share), stiffness)

    def _matrix(self, rows: int, columns: int) -> _Matrix:
        matrix = _Matrix(self._scratch + self.scratch_size, rows, columns)
        self.scratch_size += rows * columns + -rows * columns % LANES
        return matrix

    def _product(self, left: _Matrix, right: _Matrix) -> Iterator[tuple[Value, Value, int, Value]]:
        """Stretches of `left @ right`: the row, the first column, the length and the values."""
        function = self.function
        # Marked beforehand, the processor learns early where each row's loop ends.
        marks = self._matrix(left.rows, 2 * math.ceil(left.columns / WORD_BITS))
        for row in function.range(left.rows):
            for start, count in function.pieces(left.columns, WORD_BITS):
                (marks[row] + start / (WORD_BITS // 2)).store_word((left[row] + start).load(count).nonzero())
        for column, length in function.pieces(right.columns, floats_in_registers()):
            for row in function.range(left.rows):
                total = Variable(function.vector(length))
                for start, _ in function.pieces(left.columns, WORD_BITS):
                    for bit in function.set_bits((marks[row] + start / (WORD_BITS // 2)).word()):
                        factor = (left[row] + start + bit).number()
                        total.value += (right[start + bit] + column).load(length) * factor
                yield row, column, length, total.value

    def _transposed(self, matrix: _Matrix) -> _Matrix:
        function, result, half = self.function, self._matrix(matrix.columns, matrix.rows), LANES // 2
        zips = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
        for row, height in function.pieces(matrix.rows, LANES):
            for column, width in function.pieces(matrix.columns, LANES):
                tile = [(matrix[row + n] + column).load(width) for n in range(height)]
                tile += [function.vector(LANES)] * (LANES - height)
                for _ in range(half.bit_length()):  # so many perfect shuffles transpose a square
                    tile = [tile[n].shuffled(tile[n + half], lanes) for n in range(half) for lanes in zips]
                for n in range(width):
                    (result[column + n] + row).store(tile[n], height)
        return result

    def _forward(self, layer: _Matrix, entering: _Matrix, output: _Matrix, relu: bool) -> None:
        for row, column, length, product in self._product(entering, layer):
            values = product + (layer[layer.rows] + column).load(length)
            (output[row] + column).store(values.where(values, ">", 0.0) if relu else values, length)

    def _loss_gradient(self, logits: Address, targets: Address, classes: int, batch_size: Value) -> None:
        """Replaces a row's logits with the cross-entropy's gradient."""
        logs = logits.load(classes, -np.inf)
        logs -= logs.max()
        odds = logs.like(0.0).where(logs, "<", _LEAST_LOG_PROBABILITY, logs.exp())
        target = targets.load(classes) / batch_size
        logits.store(odds * (target.sum() / odds.sum()) - target, classes)

    def _layer_gradient(self, gradient: _Matrix, entering: _Matrix, error: _Matrix) -> Value:
        """Returns the sum of its squares."""
        squares = Variable(self.function.vector(LANES))

        def keep(place: Address, values: Value, length: int) -> None:
            place.store(values, length)
            squares.value += (values * values).folded()

        for row, column, length, product in self._product(self._transposed(entering), error):
            keep(gradient[row] + column, product, length)
        for column, length in self.function.pieces(error.columns, floats_in_registers()):
            total = Variable(self.function.vector(length))
            for row in self.function.range(error.rows):
                total.value += (error[row] + column).load(length)
            keep(gradient[gradient.rows] + column, total.value, length)
        return squares.value.sum()

    def _backward(self, layer: _Matrix, entering: _Matrix, error: _Matrix) -> None:
        """Replaces what entered the layer with the error of the layer before."""
        for row, column, length, product in self._product(error, self._transposed(layer)):
            place = entering[row] + column
            place.store(product.where(place.load(length), ">", 0.0), length)

    def _adam(self, unbias_mean: Value, unbias_square: Value) -> Callable[[Value, Value, int], Value]:
        def direction(gradient: Value, start: Value, length: int) -> Value:
            moments = []
            places, terms = (self._mean + start, self._square + start), (gradient, gradient * gradient)
            for place, term, decay in zip(places, terms, _ADAM_DECAYS, strict=True):
                moment = place.load(length) * decay + term * (1 - decay)
                place.store(moment.where(moment.abs(), ">", _LEAST_MOMENT), length)
                moments.append(moment)
            return moments[0] * unbias_mean / ((moments[1] * unbias_square).sqrt() + _ADAM_EPSILON)

        return direction

    def _update(
        self, adam: Callable[[Value, Value, int], Value] | None, rate: Value, share: Value, stiffness: Value
    ) -> None:
        for start, length in self.function.pieces(self._size, 2 * LANES):
            weights, pull, gradient = (
                (a + start).load(length) for a in (self._weights, self._pull, self._gradient)
            )
            gradient = gradient * share + pull + weights * stiffness
            direction = adam(gradient, start, length) if adam else gradient
            (self._weights + start).store(weights - direction * rate, length)


def _layers(vector: Address, widths: tuple[int, ...]) -> Iterator[_Matrix]:
    """Each layer's weights in a flat vector. Its bias is the row after the last."""
    for rows, columns in pairwise(widths):
        yield _Matrix(vector, rows, columns)
        vector += (rows + 1) * columns

"""Trains an MLP on a CPU: pads the network, allocates its arrays, and calls the compiled `take_steps`."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from fedids.features.inputs import Floats, aligned
from fedids.learning.local.batches import IN_PLACE, Batches
from fedids.learning.local.descent import StepSettings
from fedids.learning.local.sparse_steps import (
    LANES,
    HiddenLayer,
    OutputLayer,
    Parameters,
    take_steps,
)
from fedids.models.networks import Architecture


def descend(
    network: Architecture,
    optimiser: str,
    settings: StepSettings,
    weights: Floats,
    gradient_offset: Floats | None,
    chunks: Iterable[Batches],
    rates: Floats,
) -> Floats:
    """Return the weights after one step for each batch of the `chunks`."""
    size = sum(rows * columns for rows, columns in _padded_shapes(network))
    parameters = Parameters(*(aligned((size,)) for _ in Parameters._fields))
    _fill(parameters.weights, network, weights)
    if gradient_offset is not None:
        _fill(parameters.gradient_offset, network, gradient_offset)
    batch_size, adam = int(settings.batch_size), optimiser == "adam"
    hidden, output = _layers(network, parameters, batch_size)
    wrong_rows, done = np.empty(batch_size, np.uint64), 0
    for chunk in chunks:
        table, rows = chunk.table, chunk.rows
        if table is None or rows is None:
            table, rows = chunk.inputs[0], np.full((chunk.steps, batch_size), IN_PLACE, np.int64)
        # The compiled loop checks no index.
        assert rows.shape == (chunk.steps, batch_size)
        assert chunk.inputs[: chunk.steps].shape == (*rows.shape, network.inputs)
        assert chunk.targets[: chunk.steps].shape == (*rows.shape, network.classes)
        assert table.shape[1:] == (network.inputs,)
        assert rows.max() < len(table)
        assert done + chunk.steps <= len(rates)
        batches = chunk.inputs, chunk.targets, table, rows
        take_steps(hidden, output, parameters, adam, settings, rates, done, *batches, wrong_rows)
        done += chunk.steps
    return np.concatenate(list(_tensors(parameters.weights, network)), axis=None)


def _words(count: int) -> int:
    """Return how many times LANES it takes to hold `count`."""
    return (count + LANES - 1) // LANES


def _padded_shapes(network: Architecture) -> list[tuple[int, int]]:
    """Return the shape of each layer's `weights`. A unit that padding adds stays at zero."""
    widths = [network.inputs, *(LANES * _words(width) for width in network.hidden)]
    return [*((inputs + 1, units) for inputs, units in pairwise(widths)), (network.classes, widths[-1] + 1)]


def _matrices(padded: Floats, network: Architecture) -> Iterator[Floats]:
    """Yield a view of each layer's part of a padded vector."""
    for rows, columns in _padded_shapes(network):
        yield padded[: rows * columns].reshape(rows, columns)
        padded = padded[rows * columns :]


def _tensors(padded: Floats, network: Architecture) -> Iterator[Floats]:
    """Yield views of the network's own weights and biases in a padded vector."""
    *hidden, output = _matrices(padded, network)
    shapes = pairwise((network.inputs, *network.hidden, network.classes))
    for matrix, (inputs, units) in zip([*hidden, output.T], shapes, strict=True):
        yield matrix[:inputs, :units]
        yield matrix[-1, :units]


def _fill(padded: Floats, network: Architecture, vector: Floats) -> None:
    for view, tensor in zip(_tensors(padded, network), network.unflatten(vector).values(), strict=True):
        view[:] = tensor


def _layers(
    network: Architecture, parameters: Parameters, rows: int
) -> tuple[tuple[HiddenLayer, ...], OutputLayer]:
    """Return the layers, with room for a batch of so many rows."""
    *matrices, last = zip(
        _matrices(parameters.weights, network), _matrices(parameters.gradient, network), strict=True
    )
    inputs, input_errors = aligned((rows, LANES * _words(network.inputs))), aligned((rows, 0))
    hidden = []
    for weights, gradient in matrices:
        outputs, output_errors = aligned((2, rows, weights.shape[1]))
        nonzero_inputs = np.empty((rows, _words(inputs.shape[1])), np.uint64)
        nonzero_rows = np.empty((_words(rows), inputs.shape[1]), np.uint64)
        values = inputs, input_errors, outputs, output_errors
        hidden.append(HiddenLayer(weights, gradient, *values, nonzero_inputs, nonzero_rows))
        inputs, input_errors = outputs, output_errors
    return tuple(hidden), OutputLayer(*last, inputs, input_errors, aligned((rows, network.classes)))

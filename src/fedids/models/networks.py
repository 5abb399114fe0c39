"""The networks' forward passes, written once for NumPy and JAX.

In every network the tensor `input.weight` comes first and has one row for each input. A site that lacks some
inputs runs the same network on the rows that it has.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import ModuleType
from typing import Any, Literal

import numpy as np

from fedids.core.plugins import Registry
from fedids.features.inputs import Floats

Array = Any  # This is a NumPy or a JAX array.
Weights = Mapping[str, Array]
Shapes = dict[str, tuple[int, ...]]

KERNEL = 3


@dataclass(frozen=True)
class Architecture:
    """The kind and size of a network.

    `hidden` is the MLP's layer widths, or the CNN-LSTM's convolution channels and LSTM units.

    The CNN-LSTM takes `steps` steps along `axis`: a host's flows, or groups of one flow's inputs.
    """

    kind: str
    inputs: int
    hidden: tuple[int, ...]
    classes: int
    steps: int = 1
    axis: Literal["flows", "features"] = "features"

    @property
    def reads_sequences(self) -> bool:
        return self.axis == "flows"

    @property
    def shapes(self) -> Shapes:
        layers = NETWORKS[self.kind].layers(self)
        return {
            f"{name}.{part}": shape
            for name, (rows, columns) in layers.items()
            for part, shape in (("weight", (rows, columns)), ("bias", (columns,)))
        }

    @property
    def output_layer(self) -> str:
        return list(NETWORKS[self.kind].layers(self))[-1]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def step_of_input(self) -> Floats:
        """A one-hot matrix [inputs, steps] that says which step reads each input on the feature axis."""
        return np.eye(self.steps, dtype=np.float32)[np.arange(self.inputs) * self.steps // self.inputs]

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Return views of a flat weight vector, by the names of the tensors."""
        weights, start = {}, 0
        for name, shape in self.shapes.items():
            weights[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return weights

    def flatten(self, weights: Weights) -> Floats:
        return np.concatenate([np.ravel(weights[name]) for name in self.shapes], dtype=np.float32)

    def initial_weights(self, seed: int, fan_in: int) -> Floats:
        """Return He's uniform initialisation. `fan_in` is the number of inputs that a site really has."""
        weights, network = np.zeros(self.size, np.float32), NETWORKS[self.kind]
        tensors = self.unflatten(weights)
        # PCG64's raw stream, unlike NumPy's distributions, is promised never to change.
        generator = np.random.PCG64(seed)
        for layer in network.layers(self):
            tensor = tensors[f"{layer}.weight"]
            gain = 2.0 if layer == self.output_layer or layer in network.saturating else 6.0
            uniform = (generator.random_raw(tensor.shape) >> 40) / 2.0**23 - 1
            tensor[:] = uniform * np.sqrt(gain / (fan_in if layer == "input" else len(tensor)))
        network.prepare(tensors)
        return weights

    def logits(self, xp: ModuleType, weights: Weights, inputs: Array, step_of_input: Array) -> Array:
        """Run the forward pass. `inputs` is [rows, inputs], or [rows, steps, inputs] for a network that reads
        sequences.
        """
        return NETWORKS[self.kind].logits(xp, self, weights, inputs, step_of_input)


def _dense(xp: ModuleType, weights: Weights, layer: str, values: Array) -> Array:
    return xp.matmul(values, weights[f"{layer}.weight"]) + weights[f"{layer}.bias"]


def _relu(xp: ModuleType, values: Array) -> Array:
    # NumPy is fastest with maximum; JAX's gradient of it is slower than that of where.
    return np.maximum(values, 0, out=values) if xp is np else xp.where(values > 0, values, 0)


def _mlp_layers(network: Architecture) -> dict[str, tuple[int, int]]:
    widths = (network.inputs, *network.hidden, network.classes)
    names = ("input", *(f"hidden{n}" for n in range(1, len(network.hidden))), "output")
    return {name: (widths[n], widths[n + 1]) for n, name in enumerate(names)}


def mlp_activations(
    xp: ModuleType, network: Architecture, weights: Weights, values: Array
) -> dict[str, Array]:
    """Return the values that enter each layer."""
    entering = {"input": values}
    for layer, following in pairwise(_mlp_layers(network)):
        entering[following] = _relu(xp, _dense(xp, weights, layer, entering[layer]))
    return entering


def _mlp(xp: ModuleType, network: Architecture, weights: Weights, values: Array, _: Array) -> Array:
    return _dense(xp, weights, "output", mlp_activations(xp, network, weights, values)["output"])


def _cnn_lstm_layers(network: Architecture) -> dict[str, tuple[int, int]]:
    channels, units = network.hidden
    return {
        "input": (network.inputs, channels),
        "convolution": (KERNEL * channels, channels),
        "lstm": (channels + units, 4 * units),
        "output": (units, network.classes),
    }


def _cnn_lstm(
    xp: ModuleType, network: Architecture, weights: Weights, inputs: Array, step_of_input: Array
) -> Array:
    channels, units = network.hidden
    rows, steps = len(inputs), network.steps
    if network.reads_sequences:
        embedded = xp.matmul(inputs.reshape(rows * steps, -1), weights["input.weight"])
    else:
        spread = step_of_input[:, :, None] * weights["input.weight"][:, None, :]
        embedded = xp.matmul(inputs, spread.reshape(-1, steps * channels))
    embedded = _relu(xp, embedded.reshape(rows, steps, channels) + weights["input.bias"])

    # A causal convolution: each step sees itself and the steps before it.
    padded = xp.pad(embedded, ((0, 0), (KERNEL - 1, 0), (0, 0)))
    windows = xp.concatenate([padded[:, n : n + steps] for n in range(KERNEL)], axis=2)
    convolved = _relu(xp, _dense(xp, weights, "convolution", windows.reshape(rows * steps, -1)))
    convolved = convolved.reshape(rows, steps, channels)

    hidden = cell = xp.zeros((rows, units), xp.float32)
    for step in range(steps):
        gates = _dense(xp, weights, "lstm", xp.concatenate([convolved[:, step], hidden], axis=1))
        write, keep, show = xp.split(0.5 + 0.5 * xp.tanh(0.5 * gates[:, : 3 * units]), 3, axis=1)
        cell = keep * cell + write * xp.tanh(gates[:, 3 * units :])
        hidden = show * xp.tanh(cell)
    return _dense(xp, weights, "output", hidden)


def _start_by_remembering(weights: Weights) -> None:
    weights["lstm.bias"].reshape(4, -1)[1] = 1


@dataclass(frozen=True)
class Network:
    """A kind of model. Training, aggregation, the ledger and the model file know no more of it than this.

    `layers` gives the shape of each layer's `NAME.weight`, which has a `NAME.bias`: first `input`, and last
    the one with a column for each class. `logits(xp, architecture, weights, inputs, step_of_input)` is the
    forward pass, with NumPy or JAX as `xp`.
    """

    layers: Callable[[Architecture], dict[str, tuple[int, int]]]
    logits: Callable[[ModuleType, Architecture, Weights, Array, Array], Array]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """These are the values of the training settings that the user leaves out."""
    hidden_sizes: tuple[str, ...] = ()
    """If `hidden` must have a fixed length, this names what each of its numbers is."""
    recurrent: bool = False
    """This says whether the network reads a host's recent flows, where the data has them."""
    saturating: tuple[str, ...] = ()
    """These layers feed no ReLU, and so start with smaller weights."""
    prepare: Callable[[Weights], None] = lambda weights: None
    """This changes the initial weights in place."""


NETWORKS = Registry(
    "model",
    {
        "mlp": Network(_mlp_layers, _mlp),
        "cnn-lstm": Network(
            _cnn_lstm_layers,
            _cnn_lstm,
            defaults={"hidden": (32, 32)},
            hidden_sizes=("convolution channels", "LSTM units"),
            recurrent=True,
            saturating=("lstm",),
            prepare=_start_by_remembering,
        ),
    },
)

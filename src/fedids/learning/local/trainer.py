"""One stretch of training: from the whole network to a site's part of it, through the loop, and back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.local.batches import Batches
from fedids.learning.local.compiled import loop_for
from fedids.models.networks import Architecture, Array, Weights

# (weights, inputs, targets) -> the gradient of the loss. Targets come divided by the batch's size.
Gradient = Callable[[Weights, Array, Array], Weights]
# What a step follows in its place. It is traced by JAX, and compiled once for all that are equal.
GradientRule = Callable[[Gradient, Weights, Array, Array], Weights]


@dataclass(frozen=True)
class Trainer:
    """One stretch of training on the network's `inputs`, padded to `width` so that sites share a shape.

    Each step follows the batch's gradient, cut to `gradient_clip` under SGD, plus the one term that expresses
    a control variate, a proximal term and weight decay: `pull + stiffness * weights`. With `row_clip`, each
    row's gradient is cut to that norm instead, and the chunk's noise is added.
    """

    architecture: Architecture
    inputs: NDArray[np.intp]
    width: int
    optimiser: Literal["sgd", "adam"]
    batch_size: int
    gradient_clip: float = 1.0
    pull: Floats | None = None
    stiffness: float = 0.0
    row_clip: float | None = None
    rule: GradientRule | None = None

    @property
    def network(self) -> Architecture:
        return replace(self.architecture, inputs=self.width)

    @property
    def step_of_input(self) -> Floats:
        return self._padded(self.architecture.step_of_input)

    def run(self, weights: Floats, chunks: Iterable[Batches], rates: Floats) -> Floats:
        """The weights after a step at each of `rates`. Those of inputs that the site lacks are unchanged."""
        pull = None if self.pull is None else self._narrow(self.pull)
        scalars = np.array(
            [self.batch_size, self.gradient_clip, self.stiffness, self.row_clip or 0], np.float32
        )
        return self._widen(loop_for(self)(self._narrow(weights), chunks, rates, pull, scalars), weights)

    def _padded(self, by_input: Floats) -> Floats:
        own = np.zeros((self.width, by_input.shape[1]), np.float32)
        own[: len(self.inputs)] = by_input[self.inputs]
        return own

    def _narrow(self, vector: Floats) -> Floats:
        tensors = self.architecture.unflatten(vector)
        return self.network.flatten({**tensors, "input.weight": self._padded(tensors["input.weight"])})

    def _widen(self, vector: Floats, others: Floats) -> Floats:
        tensors = self.network.unflatten(vector)
        by_input = self.architecture.unflatten(others)["input.weight"].copy()
        by_input[self.inputs] = tensors["input.weight"][: len(self.inputs)]
        return self.architecture.flatten({**tensors, "input.weight": by_input})

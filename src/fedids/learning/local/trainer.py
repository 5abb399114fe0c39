"""Runs gradient descent on a site's part of the network, in the loop that suits the network and device.

A plain MLP on a CPU trains in `sparse_loop`, and everything else in `jax_loop`. Both release Python's lock,
so sites in different threads train in parallel.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.local import devices
from fedids.learning.local.batches import Batches
from fedids.learning.local.descent import GradientRule, StepSettings
from fedids.models.networks import Architecture


@dataclass(frozen=True)
class Trainer:
    """Trains the network on the `inputs` that one site has, padded to `width` so that sites share a shape.

    Each step follows the batch's gradient, which SGD clips to a norm of `gradient_clip`. To that it adds
    `gradient_offset + l2_coefficient * weights`, which expresses a control variate, a proximal term and
    weight decay. With `row_clip`, each row's gradient is clipped to that norm instead, and the chunk's noise
    is added.
    """

    architecture: Architecture
    inputs: NDArray[np.intp]
    width: int
    optimiser: Literal["sgd", "adam"]
    batch_size: int
    gradient_clip: float = 1.0
    gradient_offset: Floats | None = None
    l2_coefficient: float = 0.0
    row_clip: float | None = None
    rule: GradientRule | None = None

    @property
    def network(self) -> Architecture:
        return replace(self.architecture, inputs=self.width)

    @property
    def step_of_input(self) -> Floats:
        return self._padded(self.architecture.step_of_input)

    def run(self, weights: Floats, chunks: Iterable[Batches], rates: Floats) -> Floats:
        """Return the weights after one step at each of `rates`.

        Those of inputs that the site lacks are unchanged.
        """
        start = self._narrow(weights)
        offset = None if self.gradient_offset is None else self._narrow(self.gradient_offset)
        numbers = self.batch_size, self.gradient_clip, self.l2_coefficient, self.row_clip or 0
        settings, network = StepSettings(*map(np.float32, numbers)), self.network
        # Each loop is imported only when it is needed, since JAX takes a second to import.
        if (
            network.kind == "mlp"
            and self.rule is None
            and self.row_clip is None
            and not devices.on_accelerator()
        ):
            from fedids.learning.local import sparse_loop

            trained = sparse_loop.descend(network, self.optimiser, settings, start, offset, chunks, rates)
        else:
            from fedids.learning.local.jax_loop import JaxLoop

            group = devices.GPU_GROUP if devices.on_accelerator() else None
            loop = JaxLoop(network, self.optimiser, self.rule, group, self.step_of_input)
            trained = loop.descend(settings, start, offset, chunks, rates)
        return self._widen(trained, weights)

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

"""The types that the trainer shares with its two loops of gradient descent."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedids.models.networks import Array, Weights

Gradient = Callable[[Weights, Array, Array], Weights]
"""Maps (weights, inputs, targets) to the loss's gradient.

The targets are already divided by the size of the batch.
"""

GradientRule = Callable[[Gradient, Weights, Array, Array], Weights]
"""Gives the direction that a step follows in place of the gradient. JAX compiles equal rules only once."""


class StepSettings(NamedTuple):
    """The numbers of a `Trainer` that its loop reads at run time, so that new values compile nothing."""

    batch_size: np.float32
    gradient_clip: np.float32
    l2_coefficient: np.float32
    row_clip: np.float32

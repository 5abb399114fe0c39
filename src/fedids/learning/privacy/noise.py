"""Draws DP-SGD's Poisson samples and Gaussian noise from the operating system, and never from a seed."""

import math
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fedids.learning.local.batches import Batches, empty_chunk, inputs_of
from fedids.learning.plan.examples import Examples
from fedids.learning.privacy.accounting import GaussianRelease


def _uniform(count: int) -> NDArray[np.float64]:
    """Return random numbers strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2.0**52


def gaussian(count: int) -> NDArray[np.float64]:
    from scipy.special import ndtri

    normal: NDArray[np.float64] = ndtri(_uniform(count))
    return normal


def private_batches(
    examples: Examples, release: GaussianRelease, batch_size: int, width: int, size: int
) -> Iterator[Batches]:
    """Yield a chunk for each step.

    It has each training row with probability `release.rate`, and noise for `size` weights.
    """
    for _ in range(release.steps):
        rows = examples.training[_uniform(len(examples.training)) < release.rate]
        # A sample is never cut to fit, since the accountant assumes all of it; a rare large one recompiles.
        capacity = 64 * math.ceil(max(len(rows), batch_size + 4 * math.sqrt(batch_size)) / 64)
        inputs, targets = empty_chunk(examples, 1, capacity, width)
        inputs[0, : len(rows), ..., : len(examples.positions)] = inputs_of(examples, rows)
        targets[0, : len(rows)] = examples.targets(rows)
        yield Batches(inputs, targets, 1, (release.noise * gaussian(size)).astype(np.float32)[None])

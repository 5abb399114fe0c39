"""Whitens a private site's inputs, so that a clipped gradient is spent on what tells rows apart.

Flows are much alike: a few directions hold most of every row's length, and so most of its clipped gradient. A
site finds them in its rows' noised second moments, and trains with them shrunk. That is only a change of
coordinates, which it undoes before it uploads. The model reads ordinary inputs.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.local.batches import Batches
from fedids.learning.local.trainer import Trainer
from fedids.learning.plan.examples import Examples
from fedids.learning.privacy.noise import gaussian
from fedids.models.networks import Architecture

NOISE_FACTOR = 4.0
"""The moments get this many times the noise that would spend the whole budget, and so cost about
a sixteenth.
"""
_SHRUNK_FROM = 0.03
"""Shrinking sets in for a direction that has this share of the rows' squared length."""
_GAIN = 1.8
"""This factor gives the rows back about the length that they had."""
_MOST_INPUTS = 2000
_SLICE_ROWS = 8192


def can_whiten(architecture: Architecture, inputs: int, rows: int, noise: float) -> bool:
    """Return whether whitening can work.

    It needs an MLP, and enough rows for a direction to show in the noise.
    """
    return architecture.kind == "mlp" and inputs <= _MOST_INPUTS and _noise_floor(inputs, rows, noise) < 0.5


def _noise_floor(inputs: int, rows: int, noise: float) -> float:
    """Return a value a little above the largest eigenvalue that the noise has by itself."""
    return 1.1 * noise * math.sqrt(2 * inputs) / rows


def noised_moments(examples: Examples, noise: float) -> np.ndarray:
    """Return the rows' second moments as a Gaussian release.

    Each row is scaled to length one, so it adds a norm of one.
    """
    width = examples.inputs.shape[1]
    total = noise * gaussian(width * width).reshape(width, width)
    for start in range(0, len(examples.training), _SLICE_ROWS):
        rows = examples.inputs[examples.training[start : start + _SLICE_ROWS]].astype(np.float64)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12
        total += rows.T @ rows
    return total


def main_directions(moments: np.ndarray, rows: int, noise: float) -> Floats:
    """Return the directions that stand out of the noise, as rows whose squared length is their share of the
    moments.
    """
    shares, axes = np.linalg.eigh((moments + moments.T) / (2 * rows))
    clear = shares > _noise_floor(len(moments), rows, noise)
    return np.ascontiguousarray((axes[:, clear] * np.sqrt(shares[clear])).T, np.float32)


@dataclass(frozen=True)
class Whitened:
    """Runs a trainer with the inputs shrunk along `directions`, and their weights stretched to match."""

    trainer: Trainer
    directions: Floats

    def run(self, weights: Floats, chunks: Iterable[Batches], rates: Floats) -> Floats:
        trainer, start = self.trainer, self._weights_scaled(weights, -1)
        if trainer.gradient_offset is not None:
            trainer = replace(trainer, gradient_offset=self._weights_scaled(trainer.gradient_offset, -1))
        return weights + self._weights_scaled(trainer.run(start, self._shrunk(chunks), rates) - start, 1)

    def _scaled(self, vectors: Floats, power: int) -> Floats:
        shares = np.square(self.directions).sum(axis=1)
        factors = (1 + shares / _SHRUNK_FROM) ** (-power / 2)
        changes = (vectors @ self.directions.T * ((factors - 1) / shares)) @ self.directions
        return np.asarray((vectors + changes) * _GAIN**power)

    def _weights_scaled(self, vector: Floats, power: int) -> Floats:
        scaled, own = vector.copy(), self.trainer.inputs
        by_input = self.trainer.architecture.unflatten(scaled)["input.weight"]
        by_input[own] = self._scaled(by_input[own].T, power).T
        return scaled

    def _shrunk(self, chunks: Iterable[Batches]) -> Iterator[Batches]:
        for chunk in chunks:
            own = chunk.filled()[..., : len(self.trainer.inputs)]
            own[:] = self._scaled(own, 1)
            yield replace(chunk, table=None, rows=None)

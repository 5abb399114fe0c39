"""Sketches an update: keepers unmask this random projection in place of the update itself.

Each row is one equation in the update, and an update may change little from round to round. To limit what
those reveal, there is one sketch of all blocks together, and the rows of a model with few weights carry
noise.
"""

import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedids.secagg import ring
from fedids.secagg.masks import keystream
from fedids.secagg.ring import Words

ROWS = 64
# With so many unknowns for each row of a whole training, the best estimate of an update that never changes
# has a cosine of about a half to it. That is less than the sum of three sites has.
_UNKNOWNS_A_ROW = 4

# An entry takes two random bits. It is zero half the time, because with only +1 and -1, two values of half
# the modulus would cancel in every row.
_ENTRIES_OF_BYTE = np.array([0.0, 1.0, -1.0, 0.0])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3]
_BYTES_A_COLUMN = ROWS // 4

# Sums of this many signed words are exact in float64 in any order, so BLAS gives the same on any machine.
_EXACT_TERMS = 1 << (53 - (ring.BITS - 1))
_COLUMNS_A_PASS = 1024  # This many fit in the processor's cache.


@dataclass(frozen=True)
class Sketch:
    """One site's update as the keepers see it. Multiply by ring.STEP for the update's own units.

    `random` has its products with ROWS rows whose entries are 0 half the time and else +1 or -1. They are new
    each round, and the same for all sites. `probes` has the products with the rows that the defence chose.
    """

    random: ring.Integers
    probes: ring.Integers
    inflation: float = 1.0
    """An honest site's noise makes `random` this many times as long."""

    def norm(self) -> float:
        """Estimate the update's Euclidean length."""
        return norm_of((self.random * ring.STEP).tolist()) / self.inflation


def norm_of(rows: Sequence[float]) -> float:
    """Estimate a vector's Euclidean length from its random rows. The standard error is about 9%."""
    return math.sqrt(2 * math.fsum(value * value for value in rows) / len(rows))


def joint_key(purpose: bytes, reveals: Mapping[str, bytes]) -> bytes:
    """Return randomness that no keeper could foresee or steer, as long as one of them is honest."""
    return hashlib.sha256(purpose + b"".join(reveals[keeper] for keeper in sorted(reveals))).digest()


def inflation(size: int, rounds: int) -> float:
    """Return how much noise must lengthen the sketches of `size` weights, so that they are as vague as a
    large model's.
    """
    return math.sqrt(max(1.0, _UNKNOWNS_A_ROW * ROWS * rounds / size))


def noise(length: float) -> Words:
    """Return what a site adds to its random rows: as much as a further, unrelated vector of this length
    would.

    The noise is uploaded before the rows are drawn, so it cannot be chosen to cancel them.
    """
    spread, chance = length / math.sqrt(2), secrets.SystemRandom()
    return ring.encode(np.array([chance.gauss(0, spread) for _ in range(ROWS)]))


def entries(key: bytes, rows: int, size: int) -> NDArray[np.int8]:
    """Return random rows of the kind that `project` draws."""
    stream = keystream(key, -(-rows * size // 4))
    return np.resize(_ENTRIES_OF_BYTE.astype(np.int8).take(stream, axis=0), (rows, size))


def project(vectors: Sequence[Words], key: bytes, block: int, probes: NDArray[np.int8]) -> Words:
    """Return each vector's products with the block's ROWS random rows, and then with the `probes`."""
    size = probes.shape[1]
    values = np.zeros((len(vectors), size + -size % _COLUMNS_A_PASS))
    for row, vector in zip(values, vectors, strict=True):
        row[:size] = ring.signed(vector)
    total = np.zeros((len(vectors), ROWS + len(probes)), np.int64)

    stream = keystream(hashlib.sha256(key + block.to_bytes(4)).digest(), values.shape[1] * _BYTES_A_COLUMN)
    for number, random in enumerate(stream.reshape(-1, _COLUMNS_A_PASS * _BYTES_A_COLUMN)):
        columns = slice(number * _COLUMNS_A_PASS, (number + 1) * _COLUMNS_A_PASS)
        total[:, :ROWS] += _times(values[:, columns], _ENTRIES_OF_BYTE.take(random, axis=0).reshape(-1, ROWS))

    fixed = np.zeros((len(probes), values.shape[1]))
    fixed[:, :size] = probes
    total[:, ROWS:] = _times(values, fixed.T)
    return total.view(np.uint64)


def _times(values: NDArray[np.float64], entries: NDArray[np.float64]) -> ring.Integers:
    """Return the matrix product modulo 2**64, for entries of -1, 0 and 1."""
    groups = len(entries) // _EXACT_TERMS
    left = values.reshape(len(values), groups, _EXACT_TERMS).transpose(1, 0, 2)
    products = left @ entries.reshape(groups, _EXACT_TERMS, entries.shape[1])
    return np.asarray(products.astype(np.int64).sum(axis=0))

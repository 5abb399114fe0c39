"""The random projection that keepers unmask in place of an update."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedids.trust.masks import keystream
from fedids.trust.ring import Words

ROWS = 64

# Two random bits an entry. Zero half the time, because with only +1 and -1, two entries of half the
# modulus would cancel in every row.
_ENTRIES_OF_BYTE = np.array([0.0, 1.0, -1.0, 0.0])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3]
_BYTES_A_COLUMN = ROWS // 4

# Sums of this many 32-bit halves are exact in float64 in any order, so BLAS gives the same on any machine.
_COLUMNS_A_PASS = 1024


def joint_key(purpose: bytes, draws: Mapping[str, bytes]) -> bytes:
    """Randomness that no keeper could foresee or steer, as long as one of these is honest."""
    return hashlib.sha256(purpose + b"".join(draws[keeper] for keeper in sorted(draws))).digest()


def rows_for(size: int) -> int:
    """How many rows of a block are unmasked. A small block gets fewer, lest they determine it."""
    return max(1, min(ROWS, size // 8))


def project(vectors: Sequence[Words], key: bytes, block: int, probes: NDArray[np.int8]) -> Words:
    """[vectors, ROWS + probes]: the products with the block's random rows, and then with its fixed ones."""
    size = probes.shape[1]
    stream = keystream(hashlib.sha256(key + block.to_bytes(4)).digest(), size * _BYTES_A_COLUMN)
    random = stream.reshape(size, _BYTES_A_COLUMN)
    words = [vector.view("<u4").reshape(size, 2).T for vector in vectors]
    halves = np.empty((len(vectors), 2, _COLUMNS_A_PASS))
    total = np.zeros((2 * len(vectors), ROWS + len(probes)), np.int64)
    for start in range(0, size if vectors else 0, _COLUMNS_A_PASS):
        columns = slice(start, min(size, start + _COLUMNS_A_PASS))
        width = columns.stop - start
        for half, word in zip(halves, words, strict=True):
            half[:, :width] = word[:, columns]
        flat = halves.reshape(-1, _COLUMNS_A_PASS)[:, :width]
        rows = _ENTRIES_OF_BYTE.take(random[columns], axis=0).reshape(width, ROWS)
        total[:, :ROWS] += (flat @ rows).astype(np.int64)
        total[:, ROWS:] += (flat @ probes[:, columns].T.astype(np.float64)).astype(np.int64)
    return (total[0::2] + (total[1::2] << 32)).view(np.uint64)


def fold(sketches: Words, sizes: Sequence[int]) -> Words:
    """Add the rows that a small block keeps hidden to the first block's, which every site holds.

    Every weight then still meets all of the first block's rows, on which the range check relies.
    """
    for block, size in reversed(list(enumerate(sizes))):
        hidden = slice(rows_for(size), ROWS)
        if block:
            sketches[:, 0, hidden] += sketches[:, block, hidden]
        sketches[:, block, hidden] = 0
    return sketches

"""Fixed-point numbers modulo 2**48, in which masks cancel exactly and every machine gets the same sum.

Arithmetic runs on uint64, which wraps modulo a multiple of the modulus, so values are reduced only when
they are packed or read as signed numbers.
"""

import numpy as np
from numpy.typing import NDArray

from fedids.core.records import require

Words = NDArray[np.uint64]
Integers = NDArray[np.int64]

BITS = 48
WORD_BYTES = BITS // 8
STEP = 2.0**-20
MODULUS_MASK = np.uint64((1 << BITS) - 1)

# A sketch within SKETCH_LIMIT puts every entry within twice that, but for a chance of one half for each row.
# With weights that add up to less than WEIGHT_LIMIT, the sum then stays below half the modulus.
SKETCH_LIMIT = 1 << 31
WEIGHT_LIMIT = 1 << 15

# Statistics and counts need more range than one word has, so each travels as two halves.
WIDE_WORDS = 2


def encode(values: NDArray[np.floating]) -> Words:
    scaled = np.rint(values.astype(np.float64) / STEP)
    require((np.abs(scaled) < 2.0 ** (BITS - 1)).all(), "the update is not finite, or too large to encode")
    return scaled.astype(np.int64).view(np.uint64)


def signed(words: Words) -> Integers:
    """Return the words as the signed numbers that are nearest to zero modulo 2**48."""
    spare = 64 - BITS
    return (words << np.uint64(spare)).view(np.int64) >> spare


def encode_wide(values: Integers) -> Words:
    return np.column_stack([values & 0xFFFFFFFF, values >> 32]).ravel().view(np.uint64)


def decode_wide(words: Words) -> Integers:
    low, high = signed(words).reshape(-1, WIDE_WORDS).T
    return np.asarray(low + (high << 32))


def pack(words: Words) -> bytes:
    parts = np.ascontiguousarray(words, "<u8").ravel().view([("low", "<u4"), ("high", "<u2"), ("", "<u2")])
    packed = np.empty(len(parts), [("low", "<u4"), ("high", "<u2")])
    packed["low"], packed["high"] = parts["low"], parts["high"]
    return packed.tobytes()


def unpack(packed: bytes) -> Words:
    require(len(packed) % WORD_BYTES == 0, "the vector is cut short")
    # Reading eight bytes every six leaves the next word's start in the top bits, which the mask clears.
    overlapping: Words = np.ndarray(len(packed) // WORD_BYTES, "<u8", packed + bytes(8), strides=WORD_BYTES)
    return overlapping & MODULUS_MASK

"""A check that an update is within a public bound, which reveals nothing else of it.

As in Prio (Corrigan-Gibbs and Boneh 2017), the site uploads masked values that let the keepers square a
number with linear maps alone. They are Beaver's triples, and one is spent to check the other.

1. The site pads its update's 64 random sums with noise, so that they are as long as the bound allows,
   whatever its own length. It hides them under a `cover` that is thousands of times larger.
2. Keepers draw the rows, and open the covered sums. They also open `challenge * coarse - spare`, where
   `coarse` is the cover in whole units and `spare` is uniformly random.
3. Those two make the sums' squared length linear in the upload, so keepers open that too, and a value that
   is zero unless the site lied about the cover's own square.

All that the site chooses is uploaded before the rows and the challenge are drawn.
"""

import hashlib
import math
import secrets

import numpy as np

from fedids.secagg import ring
from fedids.secagg.masks import keystream
from fedids.secagg.ring import Words
from fedids.secagg.sketches import ROWS, noise

# An upload ends with the cover, the coarse cover, the spare, and the coarse cover's products with those two.
PROOF_WORDS = 3 * ROWS + 2
OPENED_WORDS, SQUARE_WORDS = 2 * ROWS, 2  # Steps 2 and 3 reveal this many words.

# Sums that pass are within ring.SKETCH_LIMIT, so no total wraps the modulus.
LARGEST_BOUND = 200.0
SMALLEST_BOUND = 0.01  # This is far above what rounding to fixed point adds.
# An honest square is chi-squared with 64 degrees, and is this many times its mean once in ten million.
TOLERANCE = 2.2

# The bound is divided into units. Rounding to them adds little, and their squares stay far below the modulus.
_UNITS = 64
_COVER = 1 << 19  # The cover is up to this many units.


def prove(update: Words, bound: float) -> Words:
    """Return the proof that a site appends to its update. This is step 1."""
    unit, length = _unit(bound), float(np.linalg.norm(ring.signed(update) * ring.STEP))
    padding = ring.signed(noise(math.sqrt(max(0.0, bound * bound - length * length))))
    random = keystream(secrets.token_bytes(32), 16 * ROWS).view("<u8")
    hidden = (random[:ROWS] % np.uint64(2 * _COVER * unit)).view(np.int64) - _COVER * unit
    cover, coarse, spare = (hidden + padding).view(np.uint64), (hidden // unit).view(np.uint64), random[ROWS:]
    return np.concatenate([cover, coarse, spare, _dot(coarse, coarse), _dot(coarse, spare)])


def opened(sums: Words, proofs: Words, key: bytes) -> Words:
    """Return step 2's values as [uploads, OPENED_WORDS].

    Like `squares`, this applies alike to masked uploads and to masks.
    """
    cover, coarse, spare, _ = _parts(proofs)
    return np.hstack([sums + cover, _challenge(key) * coarse - spare])


def squares(proofs: Words, key: bytes, revealed: Words, bounds: list[float]) -> Words:
    """Return step 3's values as [uploads, SQUARE_WORDS].

    `revealed` must be step 2's true result, or these would leak.
    """
    _, coarse, _, products = _parts(proofs)
    own, with_spare = products[:, :1], products[:, 1:]
    square = own - np.uint64(2) * _dot(_in_units(revealed, bounds), coarse)
    return np.hstack([square, _challenge(key) * own - with_spare - _dot(revealed[:, ROWS:], coarse)])


def within(revealed: Words, squared: Words, bounds: list[float]) -> list[bool]:
    """Return whether each upload passes. The arguments are the unmasked results of steps 2 and 3."""
    sums = _in_units(revealed, bounds)
    length, lie = (
        (squared + np.hstack([_dot(sums, sums), np.zeros_like(sums[:, :1])])) & ring.MODULUS_MASK
    ).T
    # Past the cover's range, squares could wrap the modulus and so look small.
    in_range = (np.abs(sums.view(np.int64)) <= 2 * _COVER).all(axis=1)
    return list(map(bool, in_range & (lie == 0) & (length <= TOLERANCE * _UNITS**2 * ROWS / 2)))


def _parts(proofs: Words) -> list[Words]:
    return np.split(proofs, [ROWS, 2 * ROWS, 3 * ROWS], axis=1)


def _unit(bound: float) -> int:
    return math.ceil(bound / ring.STEP / _UNITS)


def _in_units(revealed: Words, bounds: list[float]) -> Words:
    units = np.array([[_unit(bound)] for bound in bounds], np.int64)
    return (ring.signed(revealed[:, :ROWS]) // units).view(np.uint64)


def _challenge(key: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(b"challenge" + key).digest()[:8]))


def _dot(left: Words, right: Words) -> Words:
    return np.asarray((left * right).sum(axis=-1, keepdims=True, dtype=np.uint64))

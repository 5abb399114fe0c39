"""The check of an update's size: what passes, what a liar gains, and what the opened values tell."""

import numpy as np
import pytest

from fedids.secagg import ring, sizes
from fedids.secagg.layout import Layout, Segment
from fedids.secagg.sketches import ROWS

SIZE, BOUND = 300, 2.0
LAYOUT = Layout(SIZE, (Segment(np.arange(SIZE), frozenset("a")),), 1, blind=True)
NO_PROBES = np.zeros((0, SIZE), np.int8)


def update_of(length, seed=0):
    vector = np.random.default_rng(seed).normal(size=SIZE)
    return length * vector / np.linalg.norm(vector)


def upload(vector, bound=BOUND):
    return LAYOUT.encode_update("a", vector, np.zeros(3), bound)


def opened(uploads, key, bound=BOUND):
    proofs = []
    rows = LAYOUT.sketch((("a", words) for words in uploads), key, NO_PROBES, proofs)
    return rows, sizes.squares(np.vstack(proofs), key, rows, [bound] * len(rows))


def passes(words, draws=40, bound=BOUND):
    return sum(sizes.within(*opened([words], bytes([n]), bound), [bound])[0] for n in range(draws))


@pytest.mark.parametrize("bound", [sizes.SMALLEST_BOUND, BOUND, sizes.LARGEST_BOUND])
def test_an_update_within_the_bound_passes_and_one_far_past_it_does_not(bound):
    assert [
        passes(upload(update_of(times * bound), bound), bound=bound) for times in (0, 0.5, 1, 2.6, 100)
    ] == [
        *[40] * 3,
        *[0] * 2,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_no_change_to_the_proof_lets_a_long_update_pass(seed):
    chance, words = np.random.default_rng(seed), upload(update_of(4 * BOUND, seed))
    places = -1 - chance.choice(sizes.PROOF_WORDS, chance.integers(1, 4))
    words[places] += np.uint64(1) << chance.integers(0, ring.BITS, len(places)).astype(np.uint64)
    assert not passes(words, 10)


def test_understating_the_cover_s_square_is_caught_by_the_spare():
    words = upload(update_of(4 * BOUND))
    rows, squares = opened([words], b"key")
    sums = sizes._in_units(rows, [BOUND])
    words[-2:-1] -= squares[:, 0] + (sums * sums).sum()  # so that the squared length comes out as zero
    rows, squares = opened([words], b"key")
    assert sizes.within(rows, squares, [BOUND]) == [False]
    squares[:, 1] = 0
    assert sizes.within(rows, squares, [BOUND]) == [True]


@pytest.mark.parametrize("power", range(30, ring.BITS))
def test_an_entry_that_would_wrap_the_modulus_does_not_look_small(power):
    words = upload(np.zeros(SIZE))
    words[0] += np.uint64(1 << power)
    assert not passes(words, 5)


def test_masks_cancel():
    words, key = upload(update_of(BOUND)), b"key"
    mask = np.random.default_rng(0).integers(0, 2**ring.BITS, len(words), np.uint64)
    proofs = []
    rows = LAYOUT.sketch([("a", words - mask), ("a", mask)], key, NO_PROBES, proofs).sum(0, keepdims=True)
    squares = sizes.squares(np.vstack(proofs), key, np.vstack([rows, rows]), [BOUND] * 2).sum(
        0, keepdims=True
    )
    for shared, plain in zip((rows, squares), opened([words], key), strict=True):
        assert ring.pack(shared.ravel()) == ring.pack(plain.ravel())


def test_what_is_opened_shows_neither_direction_nor_length():
    def seen(vector):
        """Over many rounds, the likeness of the opened sums to the true ones, and the opened length."""
        likeness, lengths, bare = [], [], upload(update_of(BOUND))
        bare[SIZE:] = 0
        for number in range(300):
            key = number.to_bytes(2)
            rows, squares = opened([upload(vector), bare], key)
            covered, true = ring.signed(rows[:, :ROWS])
            likeness.append(np.corrcoef(covered, true)[0, 1])
            units = covered // sizes._unit(BOUND)
            lengths.append((int(squares[0, 0]) + int(units @ units)) % 2**ring.BITS)
        return np.mean(likeness), np.mean(lengths)

    (likeness, longest), (_, shortest) = seen(update_of(BOUND)), seen(np.zeros(SIZE))
    assert abs(likeness) < 0.04
    assert shortest == pytest.approx(longest, rel=0.08)

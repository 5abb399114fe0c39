"""The ring, the sketches and the weights, against Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.records import Refused
from fedids.learning.plan.planning import Plan
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import weights
from fedids.secagg import ring, sketches

MODULUS = 2**48


@given(st.lists(st.integers(0, 2**64 - 1), max_size=20))
def test_words_pack_into_six_little_endian_bytes(values):
    packed = ring.pack(np.array(values, np.uint64))
    assert packed == b"".join((value % MODULUS).to_bytes(6, "little") for value in values)
    centred = [(value + MODULUS // 2) % MODULUS - MODULUS // 2 for value in values]
    assert ring.signed(ring.unpack(packed)).tolist() == centred


@given(st.lists(st.floats(-2048, 2048, width=32), min_size=1, max_size=20))
def test_encoding_errs_by_half_a_step_at_most(values):
    decoded = ring.signed(ring.encode(np.array(values, np.float32))) * ring.STEP
    assert np.abs(decoded - values).max() <= ring.STEP / 2


@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0**27])
def test_what_does_not_fit_is_not_encoded(value):
    with pytest.raises(Refused):
        ring.encode(np.array([0, value]))


@given(st.lists(st.integers(-(2**50), 2**50), min_size=1, max_size=50))
def test_wide_numbers_add_up_exactly(values):
    total = sum(ring.encode_wide(np.array([value])) for value in values)
    assert ring.decode_wide(ring.unpack(ring.pack(total))).tolist() == [sum(values)]


def entries_of(key, size, probes):
    return ring.signed(sketches.project(list(np.eye(size, dtype=np.uint64)), key, 0, probes))


def test_a_projection_is_exact_even_for_the_largest_words():
    size, chance = 1100, np.random.default_rng(0)
    probes = np.stack([np.ones(size), -np.ones(size), chance.integers(-1, 2, size)]).astype(np.int8)
    entries = entries_of(b"key", size, probes)
    assert np.array_equal(entries[:, sketches.ROWS :], probes.T)
    vectors = [np.full(size, 2**47 - 1, np.uint64), np.full(size, 2**47, np.uint64)]
    vectors.append(chance.integers(0, 2**64, size, np.uint64))
    expected = np.array(vectors).astype(object) @ entries.astype(object) % MODULUS
    assert (sketches.project(vectors, b"key", 0, probes) & ring.MODULUS_MASK).tolist() == expected.tolist()


def test_a_projections_entries_are_zero_half_the_time_and_new_for_each_key():
    first, second = (entries_of(key, 500, np.zeros((0, 500), np.int8)) for key in (b"one", b"two"))
    assert [np.mean(first == entry) for entry in (-1, 0, 1)] == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
    assert np.mean(first == second) == pytest.approx(3 / 8, abs=0.01)


@given(
    st.lists(st.integers(1, 10**30) | st.integers(1, 1000), min_size=3, max_size=12),
    st.sampled_from([1, 10, 333]),
    st.floats(1, 10),
    st.randoms(use_true_random=False),
)
def test_weights_stay_within_the_ratio_and_their_sum_cannot_wrap(claims, copies, ratio, chance):
    rules, rows = Rules(weight_ratio=ratio), {str(n): claim for n, claim in enumerate(claims * copies)}
    plan = Plan.model_construct(rows=rows, training=Training())
    usual = weights.usual_weights(rules, Schedule(), plan)
    quality, staleness = chance.random(), chance.randrange(17)
    used = weights.round_weights(
        rules, usual, {site: quality * (int(site) % 2) for site in rows}, dict.fromkeys(rows, staleness)
    )
    for each in (usual, used):
        assert 1 <= min(each.values()) <= max(each.values()) <= ratio * min(each.values()) * (1 + 1e-12)
        assert sum(each.values()) * 2 * ring.SKETCH_LIMIT < MODULUS // 2

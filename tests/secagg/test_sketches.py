"""What a training's sketches tell of an update that never changes, by the best linear estimate."""

import numpy as np
import pytest

from fedids.secagg import ring, sketches
from fedids.secagg.layout import Layout, Segment

SITE = frozenset({"a"})


def layout_of(sizes, rounds):
    blocks = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return Layout(sum(sizes), tuple(Segment(block, SITE) for block in blocks), 1, rounds=rounds)


def sketch_of(layout, words, round):
    no_probes = np.zeros((0, layout.size), np.int8)
    return ring.signed(layout.sketch((("a", vector) for vector in words), round.to_bytes(32), no_probes))


def estimate(layout, update):
    units = np.eye(layout.size, layout.length("a"), dtype=np.uint64)
    rows = np.hstack([sketch_of(layout, units, round) for round in range(layout.rounds)]).T.astype(float)
    uploads = ([layout.encode_update("a", update, np.zeros(3))] for _ in range(layout.rounds))
    seen = np.hstack([sketch_of(layout, words, round)[0] for round, words in enumerate(uploads)])
    noise = layout.size * (layout.read_sketch(seen).inflation ** 2 - 1) / 2
    return np.linalg.solve(rows.T @ rows + (noise + 1e-6) * np.eye(layout.size), rows.T @ seen)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "guard removed"])
def test_the_sketches_of_a_tiny_model_do_not_add_up_to_its_update(monkeypatch, guarded):
    if not guarded:
        monkeypatch.setattr(sketches, "inflation", lambda *_: 1.0)
    update = np.random.default_rng(0).normal(0, 0.1, 205)
    found = cosine(estimate(layout_of([205], 10), update), update)
    assert found < 0.7 if guarded else found > 0.99


@pytest.mark.slow
def test_a_small_block_is_as_well_hidden_as_the_rest():
    update = np.random.default_rng(0).normal(0, 0.1, 1200)
    assert cosine(estimate(layout_of([1100, 100], 10), update)[1100:], update[1100:]) < 0.75


@pytest.mark.parametrize("size", [205, 20_000])
def test_noise_leaves_the_length_and_the_sum_as_they_were(size):
    layout, update = layout_of([size], 60), np.random.default_rng(0).normal(0, 0.1, size)
    uploads = [layout.encode_update("a", update, np.zeros(3)) for _ in range(30)]
    norms = [layout.read_sketch(sketch_of(layout, [words], n)[0]).norm() for n, words in enumerate(uploads)]
    assert np.mean(norms) == pytest.approx(np.linalg.norm(update), rel=0.1)
    total = layout.add_up([("a", uploads[0])], {"a": 1})
    np.testing.assert_allclose(layout.mean(total, {"a": 1}), update, atol=ring.STEP)

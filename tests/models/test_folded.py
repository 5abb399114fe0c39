from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fedids.features.context import HostContext
from fedids.features.inputs import encode
from fedids.features.scaling import Scaling
from fedids.flows import open_parser
from fedids.models.folded import FoldedMlp
from tests.detection.support import HEADER, chat, ordinary, rule_model, scan

pytestmark = pytest.mark.slow


def random_view(hidden, numbers=(True, False), with_common=False):
    random, model = np.random.default_rng(0), rule_model(hidden)
    shift, scale = random.normal(0, 0.5, (2, model.scaling.width)).astype(np.float32)
    weights = random.normal(0, 0.3 if max(hidden) <= 16 else 0.1, model.weights.shape).astype(np.float32)
    model = replace(model, weights=weights, scaling=Scaling(model.scaling.log, shift, scale))
    view = model.view([feature for feature in model.features if feature.is_number in numbers])
    common = model.view([feature for feature in view.features if not feature.format])
    return replace(view, common=common) if with_common else view


def flows(rows):
    text = (HEADER + "".join([*scan(0), chat(1), *ordinary(5)])).encode()
    table = HostContext().extend(open_parser(text).parse(text).table)
    gaps = [pl.when(pl.col("row") % n > 0).then(name) for n, name in enumerate(("state", "dst_port"), 3)]
    return table.with_columns(gaps).head(rows)


@pytest.mark.parametrize("rows", [0, 1, 1300])
@pytest.mark.parametrize("numbers", [(True,), (False,), (True, False)])
@pytest.mark.parametrize("hidden", [(8,), (16, 8, 4), (130, 70)])
def test_it_gives_what_the_plain_forward_pass_gives(hidden, numbers, rows):
    view, table = random_view(hidden, numbers), flows(rows)
    expected = view.predictor.probabilities(view.scaling.apply(encode(view.features, table)))
    np.testing.assert_allclose(FoldedMlp(view).probabilities(table), expected, atol=2e-6)


@pytest.mark.parametrize("size", [1, 7, 33])
def test_batching_changes_no_bit_of_a_probability(size):
    folded, table = FoldedMlp(random_view((130, 70), with_common=True)), flows(200)
    parts = [folded.probabilities(part) for part in table.iter_slices(size)]
    np.testing.assert_array_equal(np.concatenate(parts), folded.probabilities(table))


@pytest.mark.parametrize("with_common", [False, True])
@pytest.mark.parametrize("numbers", [(True,), (False,), (True, False)])
def test_mixtures_of_flows_get_what_the_plain_forward_pass_gives(numbers, with_common):
    view, table = random_view((16, 8), numbers, with_common), flows(1300).gather_every(100)
    encoded, own = (
        encode(view.features, table),
        np.random.default_rng(0).random((9, len(view.features))) < 0.5,
    )
    other, inputs = encoded.mean(axis=0), np.repeat(own, [f.width for f in view.features], axis=1)
    mixed = np.where(inputs, encoded[:, np.newaxis], other).reshape(-1, len(other))
    expected = view.probabilities(view.scaling.apply(mixed))
    np.testing.assert_allclose(FoldedMlp(view).mixed_probabilities(table, other, own), expected, atol=2e-6)

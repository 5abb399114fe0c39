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


@pytest.mark.parametrize("rows", [0, 1, 1300])
@pytest.mark.parametrize("numbers", [(True,), (False,), (True, False)])
@pytest.mark.parametrize("hidden", [(8,), (16, 8, 4)])
def test_it_gives_what_the_plain_forward_pass_gives(hidden, numbers, rows):
    random, model = np.random.default_rng(0), rule_model(hidden)
    shift, scale = random.normal(0, 0.5, (2, model.scaling.width)).astype(np.float32)
    weights = random.normal(0, 0.3, model.weights.shape).astype(np.float32)
    model = replace(model, weights=weights, scaling=Scaling(model.scaling.log, shift, scale))
    view = model.view([feature for feature in model.features if feature.is_number in numbers])

    text = (HEADER + "".join([*scan(0), chat(1), *ordinary(5)])).encode()
    table = HostContext().extend(open_parser(text).parse(text).table)
    gaps = [pl.when(pl.col("row") % n > 0).then(name) for n, name in enumerate(("state", "dst_port"), 3)]
    table = table.with_columns(gaps).head(rows)
    expected = view.predictor.probabilities(view.scaling.apply(encode(view.features, table)))
    np.testing.assert_allclose(FoldedMlp(view).probabilities(table), expected, atol=2e-6)

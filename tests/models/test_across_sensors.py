"""A format's own columns may add an alarm, but never veto one that the common record raises."""

import numpy as np
import onnxruntime
import polars as pl
import pytest

from fedids.features.inputs import Feature, encode, features_of, with_waves
from fedids.flows import Flows, ReadCounts
from fedids.learning.plan.planning import Schema, make_plan
from fedids.learning.settings import Training
from fedids.models.model import can_do_without
from fedids.models.onnx_export import export_onnx
from fedids.models.scoring import Scorer

onnxruntime.disable_telemetry_events()
COMMON = ["duration", "src_packets", "dst_packets", "src_bytes", "dst_bytes"]
RANDOM = np.random.default_rng(0)
ROWS = pl.DataFrame(RANDOM.lognormal(0, 3, (200, 7)), [*COMMON, "zeek.own", "suricata.own"])
ZEEK = ROWS.drop("suricata.own")


def random_model(kind, *sensors):
    offers = {
        f"s{n}": Schema(features=with_waves(features_of(ROWS.select(*COMMON, *own))), rows=9)
        for n, own in enumerate(sensors)
    }
    plan = make_plan(Training(model=kind, hidden=(6, 5), labels="binary"), offers, 1)
    return plan.model(np.random.default_rng(1).normal(0, 0.5, plan.size).astype(np.float32))


def scores(model, rows):
    return Scorer(model).score_in_context(Flows(rows, "zeek", "rows", ReadCounts())).score


def plain(model, rows):
    view = model.view([feature for feature in model.features if feature.name in rows])
    return 1 - view.predictor.probabilities(view.scaling.apply(encode(view.features, rows)))[:, 0]


@pytest.mark.parametrize("kind", ["mlp", "cnn-lstm"])
@pytest.mark.parametrize("other", [["suricata.own"], []])
def test_with_several_sensors_the_higher_score_stands_in_onnx_too(kind, other, tmp_path):
    model = random_model(kind, ["zeek.own"], other)
    whole, common = plain(model, ZEEK), plain(model, ROWS.select(COMMON))
    assert (whole - common).min() < -1e-3 < 1e-3 < (whole - common).max()
    np.testing.assert_allclose(scores(model, ZEEK), np.maximum(whole, common), atol=1e-5)

    export_onnx(model, tmp_path / "model.onnx")
    inputs = encode(model.features, ROWS.with_columns(pl.lit(0).alias("suricata.own")))
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": inputs})
    np.testing.assert_allclose(1 - exported[:, 0], np.maximum(whole, common), atol=1e-5)


def test_with_one_sensor_its_columns_count_both_ways():
    model = random_model("mlp", ["zeek.own"])
    np.testing.assert_allclose(scores(model, ZEEK), plain(model, ZEEK), atol=1e-5)


def test_a_sensor_with_host_context_can_do_without_its_columns_however_many():
    wide = [*map(Feature, COMMON), *(Feature(f"nfstream.column{n}") for n in range(50))]
    assert not can_do_without("nfstream", wide)
    assert can_do_without("nfstream", [*wide, Feature("host.src_new")])

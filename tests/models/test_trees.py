import json
import subprocess
import sys
from dataclasses import replace

import lightgbm
import numpy as np
import onnxruntime
import polars as pl
import pytest
from safetensors import safe_open

import fedids
from fedids.core.errors import FedidsError
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.explanation import contributions
from fedids.features.inputs import encode
from fedids.learning.personalisation.boosting import forest_of
from fedids.learning.personalisation.personalise import personalise
from fedids.models.file import load_model, save_model
from fedids.models.networks import Architecture
from fedids.models.onnx_export import export_onnx
from fedids.models.trees import revised
from tests.learning.tables import prepare, table
from tests.paths import STORED

onnxruntime.disable_telemetry_events()
FAMILIES = ("benign", "dos", "scan")


@pytest.fixture(scope="module")
def model():
    """An untrained network, so that all it knows is in its trees. Another site has another sensor."""
    learners, plan, state = prepare({"a": table(FAMILIES, 1000), "b": table(columns="uvw")})
    model = personalise(learners["a"], plan, state).model
    assert len(model.trees) == 2
    return model


def scores(model, rows):
    return fedids.score(model, rows.rename(lambda name: name.removeprefix("table.")))


@pytest.mark.parametrize(("classes", "leaves", "rounds"), [(2, 32, 300), (3, 5, 20)])
def test_a_forest_sums_what_lightgbm_does_even_on_its_thresholds(classes, leaves, rounds):
    random = np.random.default_rng(0)
    rows = np.float32(random.normal(size=(600, 4)) * [1, 1e-3, 1e9, 0] + random.integers(0, 2, (600, 4)))
    settings = {"objective": "multiclass", "num_class": classes} if classes > 2 else {"objective": "binary"}
    settings |= {"num_leaves": leaves, "min_data_in_leaf": 2, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, random.integers(0, classes, 600)), rounds)
    outputs = np.arange(classes if classes > 2 else 1, dtype=np.int32)
    forest = forest_of(booster.dump_model(), outputs)
    real = (np.abs(forest.thresholds) > 1e-30) & (forest.thresholds < np.inf)  # LightGBM reads less as zero
    for column in range(3):
        edges = random.choice(forest.thresholds[real & (forest.inputs == column)], 300)
        rows[:300, column] = np.where(random.random(300) < 0.5, edges, np.nextafter(edges, np.inf))

    def expected():
        return booster.predict(rows, raw_score=True, num_threads=1).reshape(600, -1)

    np.testing.assert_allclose(forest.sums(rows, len(outputs)), expected(), atol=1e-4)
    rows[:, 1], present = 0, np.array([0, 2, 3])
    np.testing.assert_allclose(forest.on(present).sums(rows[:, present], len(outputs)), expected(), atol=1e-4)


def test_trees_come_back_from_a_file_that_the_first_format_does_not_claim(model, tmp_path):
    def version(model):
        save_model(model, tmp_path / "model")
        with safe_open(tmp_path / "model", "numpy") as file:
            return json.loads(file.metadata()["fedids"])["format_version"]

    assert (version(replace(model, trees=())), version(model)) == (1, 2)
    loaded, rows = load_model(tmp_path / "model"), table(FAMILIES, seed=1)
    assert loaded.hash == model.hash != replace(model, trees=()).hash
    assert (scores(loaded, rows)["family"] == rows["label"]).mean() > 0.97


def test_trees_that_read_inputs_which_the_model_lacks_are_refused(model, tmp_path):
    trees = model.trees[0]
    forest = replace(trees.forest, inputs=trees.forest.inputs + 1000)
    save_model(replace(model, trees=(replace(trees, forest=forest),)), tmp_path / "model")
    with pytest.raises(FedidsError, match="trees do not fit"):
        load_model(tmp_path / "model")


def test_another_sensors_flows_are_left_to_the_network(model, caplog):
    rows = table(columns="uvw")
    assert scores(model, rows).equals(scores(replace(model, trees=()), rows))
    assert caplog.text.count("the network scores it alone") == 1


@pytest.mark.slow
def test_scoring_imports_neither_lightgbm_nor_jax(model, tmp_path):
    save_model(model, tmp_path / "model")
    table().rename(lambda name: name.removeprefix("table.")).write_csv(tmp_path / "rows.csv")
    script = "import sys, fedids; fedids.score(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "model", tmp_path / "rows.csv"]
    assert not {"lightgbm", "jax"} & set(subprocess.check_output(command, text=True).split())


def test_an_explanation_names_what_the_trees_went_by(model):
    view = model.view([feature for feature in model.features if feature.name[-1] in "abc"])
    normal = Baseline.of(view.features, table(("benign",)))
    attacks = pl.concat([table(("dos",), 20), table(("scan",), 20)])
    assert contributions(view, normal, attacks).argmax(axis=1).tolist() == [0] * 20 + [1] * 20


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [False, True])
def test_onnxruntime_revises_as_we_do(model, sequences, tmp_path):
    random = np.random.default_rng(0)
    model = replace(model, trees=tuple(replace(t, sure=np.full_like(t.sure, 0.9)) for t in model.trees))
    rows = table(FAMILIES).with_columns(**{f"table.{name}": 0.0 for name in "uvw"})
    feed = {"inputs": encode(model.features, rows)}
    flows = feed["inputs"]
    if sequences:
        network = Architecture("cnn-lstm", model.scaling.width, (6, 5), len(model.classes), 4, "flows")
        model = replace(model, architecture=network, weights=np.float32(random.normal(0, 0.4, network.size)))
        feed["sequences"] = random.integers(0, 300, (100, 4))
        flows = flows[feed["sequences"][:, -1]]
    export_onnx(model, tmp_path / "model.onnx")
    view = model.view(model.features)
    plain = view.predictor.probabilities(view.scaling.apply(feed["inputs"].copy()), feed.get("sequences"))
    expected = revised(plain.copy(), view.trees, flows.__getitem__)
    assert np.abs(expected - plain).max() > 0.3
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=2e-5)


def test_stored_trees_give_the_scores_that_they_gave():
    """As format version 2 wrote them, from synthetic traffic. Never remake these files."""
    stored = STORED / "trees-2"
    found = fedids.score(stored / "model.safetensors", stored / "conn.log")["score"]
    np.testing.assert_allclose(found, pl.read_csv(stored / "scores.csv")["score"], atol=1e-3)

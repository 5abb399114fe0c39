import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from fedids.features.scaling import Scaling
from fedids.models.file import save_model
from fedids.models.networks import Architecture
from fedids.models.onnx_export import export_onnx
from tests.detection.support import rule_model

onnxruntime.disable_telemetry_events()

NETWORKS = {
    "mlp": {"kind": "mlp", "hidden": (16, 8)},
    "cnn-lstm over features": {"kind": "cnn-lstm", "hidden": (6, 5), "steps": 4},
    "cnn-lstm over flows": {"kind": "cnn-lstm", "hidden": (6, 5), "steps": 4, "axis": "flows"},
}


@pytest.mark.parametrize("components", [None, 12])
@pytest.mark.parametrize("network", NETWORKS)
def test_onnxruntime_gives_the_same_probabilities(network, components, tmp_path):
    random, model = np.random.default_rng(0), rule_model()

    def noise(*shape):
        return random.normal(0, 0.4, shape).astype(np.float32)

    width = model.scaling.width
    projection = components and noise(width, components)
    architecture = Architecture(inputs=components or width, classes=len(model.classes), **NETWORKS[network])
    scaling = Scaling(model.scaling.log, noise(width), noise(width), projection)
    model = replace(model, architecture=architecture, weights=noise(architecture.size), scaling=scaling)
    export_onnx(model, tmp_path / "model.onnx")

    feed = {"inputs": noise(50, width) * np.where(scaling.log, 1000, 1).astype(np.float32)}
    if architecture.reads_sequences:
        feed["sequences"] = random.integers(-1, 50, (30, 4))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    view = model.view(model.features)
    expected = view.predictor.probabilities(view.scaling.apply(feed["inputs"].copy()), feed.get("sequences"))
    assert expected.std(axis=0).max() > 0.01
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=2e-5)


def test_the_command_writes_a_graph_that_names_its_inputs_and_classes(fedids, tmp_path):
    model = rule_model()
    save_model(model, tmp_path / "site.safetensors")
    fedids("model", "export", tmp_path / "site.safetensors")
    notes = onnxruntime.InferenceSession(tmp_path / "site.onnx").get_modelmeta().custom_metadata_map
    assert [feature["name"] for feature in json.loads(notes["features"])] == list(model.sensors[0])
    assert (json.loads(notes["classes"]), notes["sha256"]) == (list(model.classes), model.hash)

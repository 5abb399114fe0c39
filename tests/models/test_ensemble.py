"""The union of an investigation's candidates."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from fedids.core.errors import FedidsError
from fedids.features.inputs import encode
from fedids.models.ensemble import Ensemble
from fedids.models.file import load_model, save_model
from fedids.models.model import decide
from fedids.models.onnx_export import export_onnx
from tests.learning.tables import CENTRES, prepare, table

BENIGN, DOS, SCAN = [0.9, 0.05, 0.05], [0.3, 0.6, 0.1], [0.01, 0.01, 0.98]


def ensemble(admitted, votes=None, size=1):
    votes = np.ones(len(admitted)) if votes is None else votes
    weights = np.random.default_rng(0).normal(size=(len(admitted), size)).astype(np.float32)
    return Ensemble(weights, np.array(admitted, bool), np.array(votes, np.float32))


@pytest.mark.parametrize(
    ("answers", "admitted", "votes", "verdict"),
    [
        ([BENIGN, BENIGN, DOS], [1, 1, 1], None, 1),
        ([BENIGN, BENIGN, DOS], [1, 1, 0], None, 0),
        ([DOS, DOS, SCAN], [1, 1, 1], None, 1),
        ([DOS, DOS, SCAN], [1, 1, 1], [0.3, 0.3, 1], 2),
        ([DOS, BENIGN, SCAN], [1, 1, 1], None, 2),
    ],
    ids=["one is enough", "but not a refused one", "by vote", "objections weigh less", "a tie"],
)
def test_a_flow_is_an_attack_if_an_admitted_candidate_says_so(answers, admitted, votes, verdict):
    union = ensemble(admitted, votes).union([np.array([one], np.float32) for one in answers])
    assert decide(union)[1].tolist() == [verdict]
    assert union.sum() == pytest.approx(1)


def test_the_score_is_the_highest_of_the_admitted_candidates():
    answers = np.random.default_rng(0).dirichlet(np.full(5, 0.2), (4, 500)).astype(np.float32)
    union = ensemble([1, 0, 1, 1]).union(list(answers))
    np.testing.assert_array_equal(union[:, 0], answers[[0, 2, 3], :, 0].min(0))
    np.testing.assert_allclose(union.sum(1), 1, atol=1e-5)


@pytest.fixture
def model():
    _, plan, state = prepare({"a": table()})
    return replace(plan.model(state.weights), ensemble=ensemble([1, 0], size=plan.size))


def test_a_file_that_admits_no_candidate_is_refused(model, tmp_path):
    save_model(replace(model, ensemble=ensemble([0, 0], size=len(model.weights))), tmp_path / "model")
    with pytest.raises(FedidsError, match="candidates do not fit"):
        load_model(tmp_path / "model")


def test_onnx_runtime_gives_the_same_union(model, tmp_path):
    size, inputs = len(model.weights), encode(model.features, table(list(CENTRES)))
    candidates = ensemble([1, 0, 1, 1], [1, 1, 0.3, 0.09], size)
    # Random networks rarely say benign.
    for weights in candidates.weights:
        weights *= 0.5
        model.architecture.unflatten(weights)["output.bias"][0] += 3.3
    model = replace(model, ensemble=candidates)
    export_onnx(model, tmp_path / "model.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": inputs})
    view = model.view(model.features)
    assert 0.1 < (exported[:, 0] < 0.5).mean() < 0.9
    np.testing.assert_allclose(exported, view.probabilities(view.scaling.apply(inputs)), atol=1e-5)

import json

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fedids.core.errors import FedidsError
from fedids.models.file import load_model, save_model
from fedids.models.networks import Architecture
from tests.learning.tables import prepare, skewed


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    _, plan, state = prepare(skewed(), scaling="standard", pca=2)
    model, path = plan.model(state.weights), tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(model, path)
    return model, path


def test_a_model_comes_back_whole(saved):
    model, path = saved
    loaded = load_model(path)
    assert (loaded.features, loaded.architecture, loaded.hash) == (
        model.features,
        model.architecture,
        model.hash,
    )
    assert np.array_equal(loaded.scaling.projection, model.scaling.projection)


@given(place=st.floats(0, 0.999), cut=st.booleans())
def test_any_damage_is_noticed_and_named(saved, place, cut):
    _, path = saved
    content = bytearray(path.read_bytes())
    position = int(place * len(content))
    content[position] ^= 0x04
    damaged = path.with_name("damaged.safetensors")
    damaged.write_bytes(content[:position] if cut else content)
    with pytest.raises(FedidsError, match=r"damaged\.safetensors"):
        load_model(damaged)


def test_a_newer_format_is_refused(saved, tmp_path):
    with safe_open(saved[1], "numpy") as file:
        header = json.loads(file.metadata()["fedids"])
    save_file(
        load_file(saved[1]), tmp_path / "newer", {"fedids": json.dumps({**header, "format_version": 99})}
    )
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        load_model(tmp_path / "newer")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape"),
    [
        (Architecture("mlp", 9, (6, 5), 3), (4, 9)),
        (Architecture("cnn-lstm", 9, (6, 5), 3, 4, "features"), (4, 9)),
        (Architecture("cnn-lstm", 9, (6, 5), 3, 4, "flows"), (4, 4, 9)),
    ],
)
def test_numpy_scores_what_jax_trains(network, shape):
    generator = np.random.default_rng(0)
    weights = network.unflatten(generator.normal(size=network.size).astype(np.float32))
    inputs = generator.normal(size=shape).astype(np.float32)
    trained = network.logits(jnp, weights, jnp.array(inputs), network.step_of_input)
    np.testing.assert_allclose(network.logits(np, weights, inputs, network.step_of_input), trained, atol=1e-4)

"""Models and configs as earlier releases wrote them, from synthetic traffic. Never remake these files."""

import tomllib

import polars as pl
import pytest

import fedids
from fedids.simulation.config import make_config
from tests.paths import STORED

RUN = STORED / "run-1"


@pytest.mark.parametrize("name", ["mlp", "cnn-lstm", "pca"])
def test_a_stored_model_gives_the_scores_that_it_gave(name):
    scores = fedids.score(RUN / f"{name}.safetensors", RUN / "conn.log")["score"]
    assert scores.to_list() == pytest.approx(pl.read_csv(RUN / "scores.csv")[name].to_list(), abs=1e-3)


@pytest.mark.parametrize("run", ["run-1", "run-2"])
def test_a_stored_config_keeps_every_setting(run):
    apart = ("site", "lean_limit", "dissent_ratio")  # the last two are migrated

    def kept(then, now):
        if not isinstance(then, dict):
            return then == now
        return all(kept(value, now[key]) for key, value in then.items() if key not in apart)

    path = STORED / run / "config.toml"
    config = make_config(path)
    assert kept(tomllib.loads(path.read_text()), tomllib.loads(config.to_toml()))
    assert [log.resolve() for log in config.data.site["north"]] == [RUN / "conn.log"]

"""Whole runs through the real roles, on small synthetic tables."""

import json

import numpy as np
import polars as pl
import pytest

import fedids
from fedids.core.errors import FedidsError
from fedids.federation.embedded import federate
from fedids.flows import read_flows
from fedids.learning.learner import Update
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.learning.plan.splits import hold_out
from fedids.learning.rounds import start
from fedids.learning.settings import Training
from fedids.ledger.charter import Rules
from fedids.simulation.config import make_config
from fedids.simulation.simulate import simulate
from fedids.simulation.synthetic.traffic import write_labelled_logs
from tests.learning.tables import CENTRES, table
from tests.paths import STORED

pytestmark = pytest.mark.slow

QUICK = {"rounds": 6, "hidden": [16], "batch_size": 32, "local_steps": 10}
BARE = {"baselines": False, "personalisation": "off"}


def frame(labels=tuple(CENTRES), rows=1200, **options):
    return table(labels, rows, **options).rename(lambda name: name.removeprefix("table."))


def run(folder, frames=None, **settings):
    frames = frames or {None: frame()}
    dealt = {"data.sites": 4} if None in frames else {}
    return simulate(make_config(None, {**QUICK, **dealt, **settings}), folder, frames=frames)


def test_fedavg_equals_the_mean_worked_out_by_hand(tmp_path):
    class Steady(LocalLearner):
        def train(self, plan, state):
            vector = np.zeros(plan.size, np.float32)
            tensors, step = (
                plan.architecture.unflatten(vector),
                {"a": 0.1, "b": 0.4, "c": -0.2}[self.data.name],
            )
            tensors["input.weight"][plan.inputs_of(self.data.features_in(plan))] = tensors["output.bias"][
                :
            ] = step
            return Update(vector, np.zeros(3))

    tables = {
        "a": table(("dos",), 100),
        "b": table(("dos",), 200, columns="abx"),
        "c": table(("dos",), 100, columns="auv"),
    }
    learners = {site: Steady(SiteData(site, rows, 0)) for site, rows in tables.items()}
    with federate(learners, tmp_path, Rules(secure=False, defence="none"), seed=0) as federation:
        result = federation.run(Training(strategy="fedavg", rounds=1, hidden=(2,), scaling="min-max"))
    moved = result.plan.architecture.unflatten(result.state.weights - start(result.plan, 0).weights)
    # The sites weigh 1:2:1. Column a is everyone's, b is a's and b's, and c, u, v and x have one holder each.
    assert moved["input.weight"][:, 0] == pytest.approx([0.175, 0.3, 0.1, -0.2, -0.2, 0.4], abs=1e-4)
    assert moved["output.bias"] == pytest.approx([0.175] * 9, abs=1e-4)


def test_the_same_seed_gives_the_same_file_and_another_seed_another(tmp_path):
    for name, seed in ("a", 3), ("b", 3), ("c", 4):
        run(tmp_path / name, seed=seed, **BARE)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_changing_held_out_rows_changes_no_weight_even_through_host_context(tmp_path):
    flows = read_flows(write_labelled_logs(tmp_path, 600)["north"]).table.drop("row")
    held = pl.Series(hold_out(flows, 0.2, [0]))
    changed = flows.with_columns(
        dst_ip=pl.when(held).then(pl.lit("192.0.2.1")).otherwise("dst_ip"),
        src_bytes=pl.when(held).then(pl.col("src_bytes") + 100_000).otherwise("src_bytes"),
    )
    one, other = run(tmp_path / "a", {None: flows}), run(tmp_path / "b", {None: changed})
    assert one.metrics["precision_recall"] != other.metrics["precision_recall"]
    assert one.model.hash == other.model.hash
    assert [m.hash for m in one.site_models.values()] == [m.hash for m in other.site_models.values()]


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path):
    config, frames = make_config(None, {**QUICK, **BARE, "data.sites": 3}), {None: frame()}

    def interrupt(step):
        if step.done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(config, tmp_path / "cut", frames=frames, progress=interrupt)
    with pytest.raises(FedidsError, match="has changed since"):
        simulate(config, tmp_path / "cut", frames={None: frame(rows=900)}, resume=True)
    with pytest.raises(FedidsError, match="began with another seed"):
        simulate(config.model_copy(update={"seed": 9}), tmp_path / "cut", frames=frames, resume=True)
    resumed = simulate(config, tmp_path / "cut", frames=frames, resume=True)
    assert resumed.model.hash == simulate(config, tmp_path / "whole", frames=frames).model.hash
    assert [entry["round"] for entry in resumed.metrics["rounds"]] == [1, 2, 3, 4, 5, 6]
    assert not [*tmp_path.rglob("*.key"), *tmp_path.rglob("site.state")]
    assert simulate(config, tmp_path / "cut", frames=frames, resume=True).model.hash == resumed.model.hash


def test_different_sensors_and_an_unlabelled_site(tmp_path):
    frames = {"a": frame(), "b": frame(seed=1, columns="uvw"), "c": frame(seed=2, columns="pqr")}
    result = run(tmp_path, {**frames, "new": frame(seed=3, columns="uvw").drop("label")}, rounds=15)
    federated = result.metrics["models"]["federated"]
    assert set(federated["sites"]) == {"a", "b", "c"}
    assert min(site["family_accuracy"] for site in federated["sites"].values()) > 0.9
    assert federated["all"]["rows"] == sum(site["rows"] for site in federated["sites"].values())
    assert (
        fedids.evaluate(tmp_path / "sites/new/model.safetensors", frame(seed=3, columns="uvw"))["accuracy"]
        > 0.9
    )
    with pytest.raises(FedidsError, match="cannot score"):
        fedids.score(tmp_path / "sites/a/model.safetensors", frames["b"])
    assert set(result.metrics["heterogeneity"]["gaps"]) == {"a", "b", "c"}


@pytest.mark.parametrize(
    "settings",
    [
        {"epsilon": 8.0, "batch_size": 64, "local_steps": 5},
        {"model": "cnn-lstm", "hidden": [8, 8], "sequence_steps": 2, "rounds": 15},
        {"buffer": 3, "slow": {"site-1": 10}, "rounds": 20},
        {"failure": 0.3, "sample": 0.8, "data.sites": 6, "deadline": 5, "weights": "quality", "rounds": 12},
        {"scaling": "standard", "pca": 3, "partition": "dirichlet", "alpha": 5, "labels": "own"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_secure_defaults_work_together_with(tmp_path, settings):
    metrics = run(tmp_path, {None: frame(rows=4000)}, baselines=False, **settings).metrics
    assert metrics["setup"]["secure"]
    assert metrics["models"]["federated"]["all"]["family_accuracy"] > 0.85
    assert metrics["models"]["personalised"]["all"]["family_accuracy"] > 0.85
    assert (metrics["privacy"] is None) == ("epsilon" not in settings)
    assert json.loads((tmp_path / "metrics.json").read_text())["rounds"] == metrics["rounds"]


def test_the_cnn_lstm_reads_hosts_sequences_and_scores_from_its_file(tmp_path):
    logs = write_labelled_logs(tmp_path / "logs", 800)
    sites = {site: logs[site] for site in ("north", "east", "south")}
    settings = {**QUICK, **BARE, "model": "cnn-lstm", "hidden": [8, 8], "sequence_steps": 3, "rounds": 25}
    result = simulate(make_config(None, {**settings, "data.site": sites}), tmp_path / "run")
    assert result.metrics["setup"]["axis"] == "flows"
    assert fedids.evaluate(tmp_path / "run/model.safetensors", logs["north"])["f1"] > 0.8


def test_a_loss_tolerance_stops_early(tmp_path):
    metrics = run(tmp_path, rounds=200, tolerance=0.01, **BARE).metrics
    assert 2 < len(metrics["rounds"]) < 50
    assert "loss changed by less" in metrics["stopped"]


def test_a_diverging_run_says_so_and_keeps_its_last_good_model(tmp_path):
    with pytest.raises(FedidsError, match="last good model"):
        run(
            tmp_path,
            server_rate=3000.0,
            secure=False,
            strategy="fedavg",
            learning_rate=0.1,
            rounds=50,
            defence="none",
            **BARE,
        )
    assert np.isfinite(fedids.load(tmp_path / "model.safetensors").weights).all()


def test_what_would_expose_a_site_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(FedidsError, match="batch_size must be from 16"):
        run(tmp_path / "out", batch_size=1)
    earlier = STORED / "run-1/mlp.safetensors"
    with pytest.raises(FedidsError, match="epsilon would not cover"):
        run(tmp_path / "out", epsilon=3, start_from=earlier)
    assert not list(tmp_path.iterdir())


def test_continual_training_learns_a_new_family_and_shows_what_was_forgotten(tmp_path):
    run(tmp_path / "old", {None: frame(("benign", "dos", "scan"))}, rounds=12, **BARE)
    new = frame(("benign", "dos", "botnet"), seed=1)
    result = run(
        tmp_path / "new", {None: new}, start_from=tmp_path / "old/model.safetensors", rounds=12, **BARE
    )
    forgetting = result.metrics["forgetting"]
    assert forgetting["before"]["family_recall"]["botnet"] == 0
    assert forgetting["after"]["family_recall"]["botnet"] > 0.9
    assert forgetting["untested"] == ["scan"]


def test_label_skew_on_real_data(shared, tmp_path):
    """A small version of the label-partition benchmark, which plain FedAvg fails.

    Two sites hold all of a rare family, and look like label flippers. Barring both loses that family.
    """
    changes = {
        "pool": shared / "data/nsl-kdd/KDDTest+.txt.gz",
        "partition": "label",
        "data.sites": 8,
        "rounds": 30,
    }
    config = make_config(None, {**changes, "hidden": [64, 32], "batch_size": 64, "baselines": False})
    metrics = simulate(config, tmp_path).metrics
    assert [entry["reasons"] for entry in metrics["rounds"] if entry["reasons"]] == []
    models = metrics["models"]
    assert models["federated"]["all"]["family_accuracy"] > 0.955
    assert models["federated"]["all"]["macro_f1"] > 0.85
    assert models["personalised"]["all"]["family_accuracy"] > 0.94

"""The default defence through `simulate`, on small synthetic tables."""

import json

import numpy as np
import polars as pl
import pytest

import fedids
from fedids.federation.embedded import federate
from fedids.federation.history import read_rounds
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.learning.settings import Training
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules
from fedids.models.file import load_model
from fedids.reports.run_report import write_report
from fedids.simulation.config import make_config
from fedids.simulation.simulate import Worse, simulate
from tests.federation.opened_rows import Watched, most_like
from tests.learning.tables import table
from tests.simulation.test_attackers import frame

pytestmark = pytest.mark.slow

SETTINGS = {"hidden": (48, 24), "rounds": 30, "local_steps": 20, "baselines": False}


def run(folder, sites=4, frames=None, progress=lambda step: None, resume=False, **settings):
    frames = frames or {f"s{n}": frame(n) for n in range(sites)}
    config = make_config(None, SETTINGS | {"personalisation": "off"} | settings)
    return simulate(config, folder, frames=frames, progress=progress, resume=resume)


def accuracy(finished):
    return finished.metrics["models"]["federated"]["all"]["family_accuracy"]


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("honest") / "run")


def test_an_honest_training_is_not_investigated(honest):
    assert (honest.metrics["investigation"], honest.metrics["objections"]) == (None, {})
    assert accuracy(honest) > 0.9


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_short_honest_training_is_delivered(tmp_path, rounds):
    assert len(run(tmp_path / "run", rounds=rounds).metrics["rounds"]) == rounds


@pytest.mark.parametrize("attack", ["label-flip", "wreck", "frame"])
def test_an_attacker_within_the_bound_costs_little_and_gets_nobody_else_barred(tmp_path, honest, attack):
    attacked = run(tmp_path / "run", **{"attack.name": attack})
    found = attacked.metrics["investigation"] or {"barred": []}
    assert accuracy(attacked) > accuracy(honest) - 0.03
    assert set(found["barred"]) <= set(attacked.metrics["attackers"])


def test_an_attacker_that_stays_unnoticed_costs_little(tmp_path, honest):
    """It feels its way to the limits of judgement, so its cost varies with the site that it is."""
    attacked = [run(tmp_path / str(seed), seed=seed, **{"attack.name": "informed"}) for seed in range(3)]
    assert np.mean([accuracy(one) for one in attacked]) > accuracy(honest) - 0.03
    for one in attacked:
        found = one.metrics["investigation"] or {"barred": []}
        assert set(found["barred"]) <= set(one.metrics["attackers"])


def test_without_the_investigation_that_attacker_would_do_harm(tmp_path, honest):
    with pytest.raises(Worse):
        run(tmp_path / "run", defence="none", **{"attack.name": "wreck"})
    figures = json.loads((tmp_path / "run/metrics.json").read_text())["models"]["federated"]["all"]
    assert figures["family_accuracy"] < accuracy(honest) - 0.1


def test_an_investigated_run_resumes_audits_scores_and_is_explained(tmp_path):
    def interrupt(step):
        if (step.stage, step.done) == ("Candidate 2, round", 3):
            raise KeyboardInterrupt

    settings = {"attack.name": "wreck", "rounds": 8, "personalisation": "trees"}
    whole = run(tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run", progress=interrupt, **settings)
    resumed = run(tmp_path / "run", resume=True, **settings)
    assert resumed.model.all_weights.tobytes() == whole.model.all_weights.tobytes()
    audit = verify(resumed.folder)
    assert (audit.not_rerun, audit.model_block) == ({}, audit.chain.size - 1)
    stored = load_model(resumed.folder / "model.safetensors")
    assert stored.ensemble.admitted.tolist() == resumed.model.ensemble.admitted.tolist()
    flows = frame(9)
    flagged = fedids.score(resumed.folder / "model.safetensors", flows.drop("label"))["score"] > 0.5
    assert (flagged == (flows["label"] != "benign")).mean() > 0.85
    assert "objected to the first model" in write_report(resumed.folder).read_text()
    assert len(json.loads((resumed.folder / "metrics.json").read_text())["investigation"]["candidates"]) == 4


@pytest.mark.parametrize(
    ("sites", "settings"),
    [(3, {"secure": False}), (9, {"regions": 3}), (4, {"strategy": "maml"}), (4, {"scaling": "min-max"})],
    ids=["plain", "regions", "maml", "min-max"],
)
def test_ensemble_investigates_every_kind_of_training(tmp_path, sites, settings):
    finished = run(tmp_path / "run", sites, defence="ensemble", rounds=8, **settings)
    assert len(finished.model.ensemble.weights) == settings.get("regions", sites)
    assert accuracy(finished) > 0.7


def test_each_candidate_keeps_the_inputs_that_one_site_alone_has(tmp_path):
    frames = {f"s{n}": frame(n) for n in range(4)}
    frames["s0"] = frames["s0"].with_columns(extra=(pl.col("label") == "benign") * 50.0)
    finished = run(tmp_path / "run", frames=frames, defence="ensemble", rounds=8)
    assert (
        min(site["family_accuracy"] for site in finished.metrics["models"]["federated"]["sites"].values())
        > 0.8
    )


def lone_bot(folder, seed, defence):
    """Five sites, of which one has a bot that makes 2% of its rows."""
    tables, site = {f"s{n}": table(rows=1000, seed=10 * seed + n) for n in range(5)}, f"s{seed % 5}"
    tables[site] = pl.concat([tables[site], table(("botnet",), 20, seed)])
    learners = {name: Watched(SiteData(name, rows, seed)) for name, rows in tables.items()}
    with federate(learners, folder, Rules(defence=defence), seed=seed) as federation:
        result = federation.run(Training(hidden=(32,), rounds=15, local_steps=20, batch_size=64))
    return result, site, most_like(folder / "ledger.sqlite", site, learners[site].updates)


def test_the_one_site_with_a_bot_is_heard_and_the_ledger_does_not_name_it(tmp_path):
    bot = LocalLearner(SiteData("s0", table(("botnet",), 200, 99), 0))
    for seed in range(2):
        result, site, likeness = lone_bot(tmp_path / str(seed), seed, "blind")
        rows, _, correct = bot.validation_counts(result.plan, result.state)
        assert (result.usable, result.judged.objecting, correct / rows > 0.8) == (True, (), True)
        assert {len(record.accepted) for record in read_rounds(tmp_path / f"{seed}/ledger.sqlite")} == {5}
        assert np.abs(list(likeness.values())).max() < 0.15
    _, site, likeness = lone_bot(tmp_path / "screened", 0, "sketch")
    assert max(likeness, key=likeness.get) == site
    assert likeness[site] > 0.3

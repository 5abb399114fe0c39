"""examples/plugin, built and installed into a folder that only some commands have on their path."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from fedids.core.errors import FedidsError
from fedids.core.plugins import Registry
from tests.learning.tables import table
from tests.paths import ROOT

CONFIG = """
baselines = false
data = { pool = "flows.csv", sites = 4, partition = "halving" }
training = { strategy = "centroids" }
rules = { defence = "norm-cap", defence_options = { ratio = 5 } }
attack = { name = "constant" }
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment that has the package."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "examples/plugin", folder / "source")
    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "lib", source], check=True
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder / "lib"), *sys.path])}


@pytest.fixture(scope="module")
def run(installed, fedids, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    table(("benign", "dos", "scan"), 3000).write_csv(folder / "flows.csv")
    (folder / "config.toml").write_text(CONFIG)
    fedids("simulate", folder / "config.toml", "--out", folder / "run", env=installed)
    return folder / "run"


def test_an_algorithm_model_defence_attack_and_partition_train_together_under_secure_aggregation(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["setup"]["secure"]
    assert metrics["rounds"][0]["reasons"] == dict.fromkeys(
        metrics["attackers"], "its update is over the cap"
    )
    assert metrics["models"]["federated"]["all"]["family_accuracy"] > 0.95
    rows = [site["training_rows"] for site in metrics["sites"].values()]
    assert rows[0] == pytest.approx(8 * rows[3], rel=0.05)


def test_an_audit_reruns_them_and_one_that_lacks_them_says_so_and_checks_the_rest(
    run, installed, fedids, tmp_path
):
    said = fedids("ledger", "verify", run, env=installed).stdout
    assert "true to its contract" in said
    assert "holds the shared weights" in said
    said = fedids("ledger", "verify", run).stdout
    assert "from 1 to 5, were not run again: the defence 'norm-cap' is not installed" in said
    assert "true to its contract" not in said
    assert "linear, centroids" in fedids("ledger", "show", run).stdout
    ledger = shutil.copy(run / "ledger.sqlite", tmp_path)
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute("UPDATE blocks SET outcome = replace(outcome, 'false', 'true') WHERE number = 3")
    assert "block 3 fails the audit" in fedids("ledger", "verify", ledger, status=2).stderr


def test_the_model_scores_only_where_its_package_is(run, installed, fedids):
    command = ("evaluate", run / "model.safetensors", run.with_name("flows.csv"), "--json")
    assert json.loads(fedids(*command, env=installed).stdout)["accuracy"] > 0.95
    assert "there is no model 'linear'" in fedids(*command, status=2).stderr


def test_a_detector_finds_something_in_a_format(installed, fedids, tmp_path):
    rows = (f"2024-05-01T10:0{n}:00Z,10.0.0.5,10.0.0.9,23,tcp,20,900,18,2000\n" for n in range(3))
    (tmp_path / "log.csv").write_text("seen,talker,listener,door,kind,sent,size,heard,echo\n" + "".join(rows))
    assert (
        "Telnet from 10.0.0.5"
        in fedids("detect", tmp_path / "log.csv", "--format", "text", env=installed).stdout
    )


def test_a_broken_plug_in_harms_only_its_users_and_none_replaces_a_built_in_part(tmp_path, monkeypatch):
    (tmp_path / "faulty-1.dist-info").mkdir()
    (tmp_path / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    points = "[fedids.part]\nown = math:e\nbroken = no_such_module:PART\npi = math:pi\n"
    (tmp_path / "faulty-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    parts = Registry("part", {"own": 1})
    assert (list(parts), parts["own"], round(parts["pi"], 2)) == (["own", "broken", "pi"], 1, 3.14)
    with pytest.raises(FedidsError, match="cannot be loaded from no_such_module:PART"):
        parts["broken"]
    with pytest.raises(FedidsError, match=r"^there is no part 'other'; choose from own, broken, pi"):
        parts["other"]

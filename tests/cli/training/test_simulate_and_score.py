import csv
import gzip
import json
import signal
import subprocess
import sys

import polars as pl
import pytest
from sklearn.metrics import accuracy_score

from tests.simulation.test_simulate import frame

# A test runner in the background ignores Ctrl-C, and so would its children.
INTERRUPTIBLE = """import signal, fedids.cli.main
signal.signal(signal.SIGINT, signal.default_int_handler)
fedids.cli.main.main()"""
QUICK = ["--sites", "3", "--set", "hidden=[16]", "--set", "batch_size=32", "--set", "local_steps=10"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, fedids):
    folder = tmp_path_factory.mktemp("cli")
    frame().write_csv(folder / "flows.csv")
    done = fedids("simulate", "--data", "flows.csv", "--out", "run", "--rounds", 10, *QUICK, cwd=folder)
    assert all(kind in done.stdout for kind in ("local", "federated", "personalised", "centralised"))
    return folder


def test_a_run_folder_has_what_the_manual_says(folder, fedids):
    for name in "model.safetensors", "sites/site-1/model.safetensors", "report.html", "config.toml":
        assert (folder / "run" / name).stat().st_size
    metrics = json.loads((folder / "run/metrics.json").read_text())
    assert metrics["rounds"][-1]["loss"] < metrics["rounds"][0]["loss"]
    assert metrics["rounds"][-1]["bytes_up"] > 3 * 4 * metrics["setup"]["weights"]
    fedids("ledger", "verify", folder / "run")
    assert (
        "table.a"
        in json.loads(fedids("model", "show", folder / "run/model.safetensors", "--json").stdout)["features"]
    )


def test_score_keeps_a_row_for_each_record_and_agrees_with_evaluate(folder, fedids, tmp_path):
    rows = frame(seed=5, rows=200)
    header, *lines = rows.write_csv().splitlines()
    messy = [header, *lines[:3], "", "1,2,3,4,5,6", header, "1e300,NaN,3,dos", *lines[3:]]
    (tmp_path / "new.csv").write_text("\n".join(messy) + "\n")
    model = folder / "run/model.safetensors"
    done = fedids("score", model, tmp_path / "new.csv", "--out", tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open() as stream:
        scores = list(csv.DictReader(stream))
    read = json.loads(fedids("inspect", tmp_path / "new.csv", "--json").stdout)
    assert "could not be read" in done.stderr
    assert len(scores) == read["rows"] + read["rejected"]
    assert scores[3] == {"score": "", "attack": "", "family": ""}
    said = [row["family"] for row in scores if row["score"]]
    assert all(0 <= float(row["score"]) <= 1 for row in scores if row["score"])
    figures = json.loads(fedids("evaluate", model, tmp_path / "new.csv", "--json").stdout)
    truth = [*rows["label"][:3], "dos", *rows["label"][3:]]
    assert figures["family_accuracy"] == pytest.approx(accuracy_score(truth, said))
    assert figures["family_accuracy"] > 0.9


def test_scoring_never_imports_jax(folder):
    script = "import sys, fedids; fedids.evaluate('run/model.safetensors', 'flows.csv')"
    script += "; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True) == "False\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("simulate --out new --data missing.csv", "missing.csv"),
        ("simulate --out new --data cut.csv.gz", "cut.csv.gz"),
        ("simulate --out new --data unlabelled.csv", "unlabelled.csv: no row has a label"),
        ("simulate --out new --data benign.csv", "benign.csv: there is only one class"),
        ("simulate --out new --data flows.csv --sites 2", "--no-secure"),
        ("simulate --out new --data flows.csv --set batchsize=3", "did you mean training.batch_size"),
        ("simulate --out new --data flows.csv --test other.csv", "other.csv: the model cannot score"),
        ("simulate --out new --resume", "no run to resume"),
        ("simulate --out run --data flows.csv", "run already exists"),
        ("evaluate run/model.safetensors unlabelled.csv", "unlabelled.csv: no row has a label"),
        ("evaluate flows.csv flows.csv", "not a fedids model"),
        ("score run/model.safetensors other.csv --out new", "0 of the 3 features"),
        ("score run/model.safetensors flows.csv --out flows.csv", "one of the inputs"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(folder, fedids, command, message):
    rows = frame()
    rows.drop("label").write_csv(folder / "unlabelled.csv")
    rows.filter(pl.col("label") == "benign").write_csv(folder / "benign.csv")
    frame(columns="xyz").write_csv(folder / "other.csv")
    (folder / "cut.csv.gz").write_bytes(gzip.compress(rows.write_csv().encode())[:-500])
    done = fedids(*command.split(), status=2, cwd=folder)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (folder / "new").exists()


def test_ctrl_c_leaves_a_run_that_resumes(folder, fedids):
    arguments = [
        "simulate",
        "--data",
        "flows.csv",
        "--out",
        "cut",
        "--rounds",
        "60",
        "--no-baselines",
        *QUICK,
    ]
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, *arguments], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr.readline().startswith("Round")
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130
    fedids("simulate", "--out", folder / "cut", "--resume")
    assert len(json.loads((folder / "cut/metrics.json").read_text())["rounds"]) == 60
    fedids("ledger", "verify", folder / "cut")

import json
import statistics

import polars as pl
import pytest

import fedids as api
from fedids.core.errors import FedidsError
from fedids.simulation.config import parse_values
from tests.learning.tables import table

SMALL = {
    "sites": 3,
    "rounds": 2,
    "hidden": [4],
    "local_steps": 2,
    "secure": False,
    "baselines": False,
    "personalisation": "off",
}
GRID = {"server_rate": [0.5, 1e12], "batch_size": [16]}


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    table(("benign", "dos", "scan"), 600).write_csv(folder / "flows.csv")
    return folder, api.study(
        data=folder / "flows.csv", out=folder / "out", seeds=[1, 2, 3], grid=GRID, **SMALL
    )


@pytest.mark.slow
def test_the_table_has_each_case_s_mean_and_spread_and_counts_runs_that_stop(studied):
    folder, result = studied
    runs = [json.loads((folder / f"out/case1-seed{seed}/metrics.json").read_text()) for seed in (1, 2, 3)]
    figures = [run["models"]["federated"]["all"]["macro_f1"] for run in runs]
    sound, diverged = result.to_dicts()
    assert len(set(figures)) > 1
    assert (sound["server_rate"], sound["runs"], sound["stopped"]) == ("0.5", 3, 0)
    assert sound["macro_f1"] == pytest.approx(statistics.mean(figures))
    assert sound["macro_f1_sd"] == pytest.approx(statistics.stdev(figures))
    assert (diverged["runs"], diverged["stopped"], diverged["macro_f1"]) == (0, 3, None)
    assert pl.read_csv(folder / "out/study.csv")["macro_f1"][0] == pytest.approx(sound["macro_f1"])


def test_the_command_resumes_a_study_without_training_again(studied, fedids):
    folder, result = studied
    model = folder / "out/case1-seed1/model.safetensors"
    settings = [f"--set={key}={json.dumps(value)}" for key, value in SMALL.items()]
    command = ["simulate", "--data", folder / "flows.csv", "--out", folder / "out", *settings]
    command += ["--seeds", "1,2,3", "--grid", "server_rate=0.5", "--grid", "batch_size=16"]
    assert "already exists" in fedids(*command, status=2).stderr
    written, printed = model.stat().st_mtime_ns, fedids(*command, "--resume").stdout
    assert f"{result['macro_f1'][0]:.3f} ± {result['macro_f1_sd'][0]:.3f}" in printed
    assert model.stat().st_mtime_ns == written


def test_two_runs_are_compared_with_a_warning_where_their_test_rows_differ(studied, fedids):
    first, second = (studied[0] / f"out/case1-seed{seed}" for seed in (1, 2))
    comparison = api.compare(first, second)
    assert (comparison["settings"], comparison["same_test_rows"]) == ({"seed": [1, 2]}, False)
    assert api.compare(first, first)["same_test_rows"]
    before, after = comparison["figures"]["federated"]["macro_f1"]
    printed = fedids("compare", first, second).stdout
    assert f"{after - before:+.3f}" in printed
    assert "different rows" in printed
    with pytest.raises(FedidsError, match="holds no finished run"):
        api.compare(first, studied[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"grid": {"strategy": ["fedavg", "fedfoo"]}}, "there is no algorithm 'fedfoo'"),
        ({"grid": {"strategy": "fedavg"}}, "a list of different values"),
        ({"grid": {"seed": [1, 2]}}, "not in the grid"),
        ({"seeds": [1, 1]}, "given twice"),
        ({"seeds": range(10_001)}, "the limit is"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(studied, tmp_path, options, reason):
    with pytest.raises(FedidsError, match=reason):
        api.study(data=studied[0] / "flows.csv", out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_grid_s_values_are_toml_or_plain_words():
    assert parse_values("hidden=[8], [8, 4]") == ("hidden", [[8], [8, 4]])
    assert parse_values("server_momentum = auto, 0.5") == ("server_momentum", ["auto", 0.5])

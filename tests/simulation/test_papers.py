import json
from dataclasses import replace

import pytest

from fedids.core.errors import FedidsError
from fedids.reports.reproduction import write_reproduction
from fedids.simulation.config import make_config
from fedids.simulation.papers import PAPERS, reproduction

pytestmark = pytest.mark.slow

SMALL = {"most_rows": 1200, "rounds": 2, "local_epochs": 1, "hidden": [4, 4], "sequence_steps": 2}


@pytest.fixture(scope="module")
def data_dir(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in (
        "nsl-kdd/KDDTest+.txt.gz",
        "unsw-nb15/UNSW_NB15_testing-set.csv.gz",
        "cicids2017/cicids2017-subset.csv.gz",
    ):
        (folder / name.split("/")[1]).symlink_to(shared / "data" / name)
    return folder


def shrunk(paper, keep=""):
    cases = {
        name: replace(c, settings={**c.settings, **SMALL}) for name, c in paper.cases.items() if keep in name
    }
    return replace(paper, cases=cases)


def test_the_recipes_are_the_papers_settings():
    a, b = (make_config(PAPERS[name].recipe).training for name in ("heterogeneous", "ngn"))
    assert (a.rounds, a.local_epochs, a.batch_size, a.learning_rate, a.rate_after(9)) == (
        10,
        5,
        256,
        0.001,
        0.001,
    )
    assert (b.rounds, b.local_epochs, b.batch_size, b.learning_rate, b.model) == (
        100,
        5,
        64,
        0.001,
        "cnn-lstm",
    )


def test_every_cell_comes_from_a_run_that_its_config_describes(data_dir, tmp_path):
    results = reproduction.reproduce(shrunk(PAPERS["heterogeneous"]), tmp_path, data_dir)
    rows = {row["name"]: row for row in results["tables"]["Global model"]}
    for column, strategy in ("recipe", "fedavg"), ("defaults", "scaffold"):
        folder = tmp_path / f"sites-{column}-seed0"
        federated = json.loads((folder / "metrics.json").read_text())["models"]["federated"]
        assert rows["UNSW-NB15 accuracy"][column] == federated["sites"]["unsw-nb15"]["accuracy"]
        assert make_config(folder / "config.toml").training.strategy == strategy
    empty = [
        (r["name"], c)
        for t in results["tables"].values()
        for r in t
        for c in reproduction.COLUMNS
        if r[c] is None
    ]
    assert empty == [("weighted accuracy, personalised", "recipe")]
    write_reproduction(results, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 4
    assert "a subset" in page

    with pytest.raises(FedidsError, match="--resume"):
        reproduction.reproduce(PAPERS["heterogeneous"], tmp_path, data_dir)
    assert reproduction.reproduce(shrunk(PAPERS["heterogeneous"]), tmp_path, data_dir, resume=True) == results


def test_the_second_paper_has_all_three_cases(data_dir, tmp_path):
    tables = reproduction.reproduce(shrunk(PAPERS["ngn"], "nsl-kdd"), tmp_path, data_dir)["tables"]
    ours = [rows for title, rows in tables.items() if title.startswith("NSL-KDD")]
    assert len(ours) == 3
    assert all(row[column] is not None for rows in ours for row in rows for column in reproduction.COLUMNS)
    assert json.loads((tmp_path / "nsl-kdd-poisoned-recipe-seed0/metrics.json").read_text())["attackers"]


def test_missing_data_says_how_to_get_it(fedids, tmp_path):
    done = fedids("reproduce", "ngn", "--data-dir", tmp_path, "--out", tmp_path / "run", status=2)
    assert "fedids data get cicids2017" in done.stderr
    assert not (tmp_path / "run").exists()

"""The Overview and the report of real runs: a good one, a ruined one, and ones that did not finish."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

import fedids
from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.reports.run_report import render_report
from fedids.reports.wording import percent
from fedids.simulation.synthetic.traffic import write_labelled_logs, write_live_logs
from tests.console.support import Page, Visitor
from tests.reports.made_up import made_up_metrics

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    sites = write_labelled_logs(folder, 600)

    def run(name, **settings):
        quick = {"sites": sites, "rounds": 12, "baselines": False, "training.hidden": [16]}
        return fedids.train(out=folder / name, **quick | settings).folder

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def good(train):
    return train("good")


def test_the_overview_gives_the_answer_in_the_figures_of_metrics_json(good):
    metrics, text = json.loads((good / "metrics.json").read_text()), Visitor(good).first.text
    assert f"catches {percent(metrics['models']['personalised']['all']['recall'], 1)} of attack flows" in text
    last = percent(metrics["rounds"][-1]["accuracy"])
    assert f"Agreement with labels {last} the sites' own, by family, after round 12" in text
    assert "did not work" not in text


def test_a_ruined_training_is_not_shown_as_a_success(train):
    with pytest.raises(FedidsError, match="clearly worse"):
        train("ruined", defence="none", attackers=2, **{"attack.name": "sleeper"})
    text = Visitor(train.folder / "ruined").first.text
    assert "It did not work" in text
    assert "The defence was off" in text
    for page in (text, Visitor(train.folder / "ruined").get("report").text):
        assert not re.search(
            "At each site|gained by|a site ends with|model that each site keeps|ersonalised", page
        )


@pytest.mark.parametrize("defence", ["blind", "sketch"])
def test_a_barred_site_is_called_so_and_has_a_page_that_says_why(train, defence):
    visitor = Visitor(run := train(defence, defence=defence, rounds=4, **{"attack.name": "sign-flip"}))
    metrics = json.loads((run / "metrics.json").read_text())
    (site,) = metrics["attackers"]
    last = [one for one in metrics["rounds"] if site in one["excluded"]][-1]
    bar = f"Barred after round {last['round']}; none of its updates is in the model"
    assert all(f"{site}: {bar}" in visitor.get(path).text for path in ("federation", "report"))
    assert "absent" not in visitor.first.text
    standing = Page(visitor.client.get(next(link for link in visitor.first.links if f"/{site}/" in link)))
    assert (bar in standing.text, last["reasons"][site] in standing.text) == (True, True)
    assert visitor.get("sites/nowhere/standing").status == 404


def test_an_unlabelled_run_says_whether_its_model_learned_anything(train):
    logs = {name: own.attacked for name, own in write_live_logs(train.folder / "live").items()}
    for rounds, tone, words in (
        (1, "bad", "has learned next to nothing"),
        (12, "good", "has learned to tell"),
    ):
        visitor = Visitor(run := train(f"unlabelled-{rounds}", sites=logs, rounds=rounds))
        counts = json.loads((run / "metrics.json").read_text())["agreement"]
        for page in (visitor.first, visitor.get("report")):
            assert (words in page.text, f"answer {tone}" in page.html) == (True, True)
            assert f"flags {counts['attacks_flagged']:,} of the {counts['attacks']:,} that" in page.text


def test_an_unfinished_run_is_under_way_only_while_it_runs(good, tmp_path):
    run = shutil.copytree(good, tmp_path / "run")
    with closing(sqlite3.connect(run / "ledger.sqlite")) as ledger:
        ledger.executescript("DELETE FROM blocks WHERE number > 9; DELETE FROM checkpoints WHERE number > 9")
    visitor = Visitor(run)
    assert "The ledger has been cut short" in visitor.first.text
    (run / "metrics.json").unlink()
    assert (
        f"interrupted. Nothing is lost. Go on with: fedids simulate --out {run} --resume"
        in visitor.get("federation").text
    )
    with (run / "config.toml").open() as lock:
        assert try_lock(lock)
        assert "The training is under way" in visitor.get("federation").text


def test_a_run_that_void_rounds_stopped_has_a_report(train):
    with pytest.raises(FedidsError, match="the run stopped"):
        train("void", **{"simulation.failure": 0.9})
    visitor = Visitor(train.folder / "void")
    for path in ("federation", "report"):
        assert "stopped by void rounds, and gave the sites no model" in visitor.get(path).text


def test_the_report_fits_the_width_of_a4_and_keeps_its_colours(tab):
    metrics = made_up_metrics(["a-site-with-quite-a-long-name", "east"])
    more = dict.fromkeys(["botnet", "exploit", "infiltration", "other"], 0.9993)
    for model in metrics["models"].values():
        for figures in (model["all"], *model["sites"].values()):
            figures["family_recall"] |= more
    tab.set_viewport_size({"width": 703, "height": 1000})  # 210 mm, less the margins
    tab.emulate_media(media="print")
    tab.set_content(render_report(metrics, "run"))
    cut = "[...document.querySelectorAll('html, .card, td')].filter(b => b.scrollWidth > b.clientWidth + 1)"
    assert tab.evaluate(f"{cut}.map(box => box.textContent.slice(0, 80))") == []
    assert tab.evaluate("getComputedStyle(document.querySelector('.swatch')).printColorAdjust") == "exact"
    assert tab.locator("details:not([open])").count() == 0

import io
import json
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from rich.console import Console

from fedids.reports import rounds, wording
from fedids.reports.run_report import render_report, write_report
from fedids.reports.terminal.summary import print_summary
from tests.reports.made_up import made_up_metrics

HOSTILE = '<img src=x onerror="alert(1)">$\\frac{$[/bold]'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.pieces = [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)


def summary_of(metrics):
    console = Console(file=io.StringIO(), width=120)
    print_summary(metrics, console)
    return console.file.getvalue()


@pytest.mark.slow
def test_the_report_is_one_offline_file_that_shows_what_the_run_measured(tmp_path):
    metrics = made_up_metrics(["north", "east", "south"])
    metrics["models"]["local"]["sites"]["east"]["family_recall"]["scan"] = 0.0
    metrics["models"]["federated"]["sites"]["east"]["family_recall"]["scan"] = 0.91
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    html = write_report(tmp_path).read_text()
    page = Page(html)

    assert all(link.startswith("#") for link in page.links)
    assert not {"script", "link", "img"} & set(page.tags)
    assert not re.search(r"url\((?!#)|@import", html)
    assert page.tags.count("svg") == 9
    for model in metrics["models"].values():
        assert f"{model['all']['accuracy']:.2%}" in page.text
    for fact in (
        "This traffic is synthetic",
        "0% → 91% *",
        "Heterogeneity is 0.0321",
        "0.0456 personalised",
        "east it knows more families",
        "along the feature axis",
        "also knew exploit",
        "dos · 4,321",
        "north simulated attacker 10 3\N{EN DASH}12 its update points against the others",
        "Round 2 too few sites answered",
        "What epsilon covers",
        "Backdoor success 4.3%",
        "0.13 times the raw data's size",
        "17 dropped: too few fields",
        "Zorblat",
        "7,000 17 321",
    ):
        assert fact in page.text


def test_the_report_opens_with_its_date_and_the_answer():
    metrics = made_up_metrics(["north", "east"], rounds=1) | {"attackers": [], "backdoor_success": None}
    for model in (
        metrics["models"]["personalised"]["all"],
        metrics["models"]["personalised"]["sites"]["east"],
    ):
        model |= {"recall": 0.9993, "false_positive_rate": 0.0017}
    metrics["models"]["local"]["sites"]["east"] |= {"recall": 0.25, "false_positive_rate": 0.00004}
    opening = Page(render_report(metrics, "run", datetime(2026, 3, 4, tzinfo=UTC))).text.partition("Results")[
        0
    ]
    assert re.search(r"4 March 2026.* It worked\. .*catches 99\.9% .* flags 17 in 10,000", opening)
    assert "east 25.0% → 99.9% 0.4 → 17" in opening


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("federated", {"recall": 1.0, "false_positive_rate": 0.97}, "It did not work"),
        ("federated", {"recall": 0.02}, "It did not work"),
        ("personalised", {"accuracy": 0.5}, "Joining did not pay"),
        ("personalised", {"recall": 0.6}, "its model is weak"),
    ],
)
def test_a_poor_model_is_not_called_a_success(kind, change, words):
    metrics = made_up_metrics(["north", "east"])
    metrics["models"][kind]["all"] |= change
    assert words in Page(render_report(metrics, "run")).text
    assert (words in summary_of(metrics)) == ("weak" not in words)


def test_a_rising_loss_is_a_warning_unless_the_training_began_again():
    metrics = made_up_metrics(["north"], kinds=[])
    metrics["rounds"][-1]["loss"] = 0.9
    assert "its model got worse" in Page(render_report(metrics, "run")).text
    metrics["rounds"][-2]["restart"] = "a site was barred"
    assert "its model got worse" not in Page(render_report(metrics, "run")).text


def test_test_rows_without_attacks_are_not_counted_as_misses():
    metrics = made_up_metrics(["north"], kinds=["federated"])
    metrics["models"]["federated"]["all"] |= {"recall": 0.0, "family_recall": {"benign": 0.99}}
    metrics["models"]["federated"]["all"]["false_positive_rate"] = 0.01
    text = Page(render_report(metrics, "run")).text
    assert ("met no attack" in text, "did not work" in text, "are missed." in text) == (True, False, False)
    assert "whether its model learned anything is not known" in text


def test_a_site_that_was_excluded_is_not_called_honest():
    text = Page(render_report(made_up_metrics(["north", "east"]) | {"attackers": []}, "run")).text
    assert ("north excluded 10" in text, "honest" in text) == (True, False)
    assert "The update of north was left out of 10 of 12 rounds" in text


def test_a_run_without_test_figures_still_has_a_report():
    text = Page(render_report(made_up_metrics(["north"], kinds=[]), "run")).text
    assert "what the model catches is not known" in text
    assert "whether its model learned anything is not known" in text


@pytest.mark.slow
@pytest.mark.parametrize("count", [13, 45])
def test_every_site_is_shown_or_counted(count):
    metrics = made_up_metrics([f"site-{number}" for number in range(count)])
    for site in metrics["sites"].values():
        site["gain"] = {"only": [], "sooner": [], "hosts_alone": 2}
    opening = Page(render_report(metrics, "run")).text.partition("Results")[0]
    assert opening.count("Alone, the behaviours name") == min(count, 40)
    assert ("These are 40 of 45 sites" in opening, "5 more metrics.json" in opening) == (count > 40,) * 2
    assert f"{count - 12} more: metrics.json" in summary_of(metrics)
    assert f"12 of {count} sites" in summary_of(metrics)


def test_labels_that_the_detectors_made_give_no_accuracy():
    metrics = made_up_metrics(["north", "east"], kinds=[]) | {"model_labelled": True, "forgetting": None}
    metrics["sites"]["east"]["gain"] = {"only": [["10.0.0.7", "Botnet"]], "sooner": [], "hosts_alone": 2}
    for text in (Page(render_report(metrics, "run")).text, summary_of(metrics)):
        assert re.search(r"east.* Only the shared model names 10\.0\.0\.7", text)
        assert ("model-labelled" in text, "Accuracy" in text) == (True, False)


def test_names_from_data_stay_text():
    metrics = json.loads(json.dumps(made_up_metrics([HOSTILE])).replace('"dos"', json.dumps(HOSTILE + "2")))
    page = Page(render_report(metrics, HOSTILE))
    assert "img" not in page.tags
    assert HOSTILE + "2" in page.text
    assert HOSTILE in summary_of(metrics)


@pytest.mark.slow
def test_a_thousand_sites_give_a_short_report_with_the_worst_off_in_it():
    metrics = made_up_metrics([f"site-{number}" for number in range(1000)], rounds=3)
    metrics["models"]["personalised"]["sites"]["site-777"]["accuracy"] = 0.1234
    html = render_report(metrics, "run")
    assert len(html) < 600_000
    for text in (Page(html).text, summary_of(metrics)):
        assert re.search(r"site-777 .* 12\.34%", text)


@pytest.mark.slow
@pytest.mark.parametrize("round_count", [0, 1])
def test_a_bare_run_says_what_it_lacks(round_count):
    metrics = made_up_metrics(["only"], round_count, kinds=["federated"])
    metrics |= dict.fromkeys(["privacy", "heterogeneity", "forgetting", "backdoor_success"])
    for entry in metrics["rounds"]:
        entry |= {"loss": None, "accuracy": None, "epsilon": None, "trust": {}}
    text = Page(render_report(metrics, "run")).text
    assert ["No round finished", "sent no loss or accuracy"][round_count] in text
    assert "no baselines" in text
    assert "never excluded: only" in text
    assert "What epsilon covers" not in text
    assert "local" not in summary_of(metrics)


def test_the_closing_table_compares_the_four_models():
    metrics = made_up_metrics(["north", "east"])
    text = summary_of(metrics)
    for kind, model in metrics["models"].items():
        assert re.search(rf"{kind} +{model['all']['accuracy']:.2%} +{model['all']['f1']:.3f}", text)
    assert "Excluded: north (10 rounds)." in text
    assert "synthetic" in text


def test_rounding_claims_neither_perfection_nor_nothing():
    shown = [wording.percent(value) for value in (0, 1e-7, 0.5, 0.9999999, 1)]
    assert shown == ["0.00%", "<0.01%", "50.00%", ">99.99%", "100.00%"]
    assert [wording.percent(value, 0) for value in (0.9993, 0.994, 0.004)] == ["99.9%", "99%", "0.4%"]


def test_sites_with_one_history_of_trust_share_a_line():
    history = made_up_metrics([f"site-{number}" for number in range(6)])["rounds"]
    assert list(rounds.safety(history)[0].legend) == ["site-0", "site-1 and 4 others"]
    history[0]["trust"] = {f"site-{number}": number / 20 for number in range(20)}
    assert list(rounds.safety(history)[0].legend)[-2:] == ["site-6", "median of the other 13"]


def test_excluded_rounds_are_written_as_ranges():
    assert rounds.Exclusion("north", [1, 3, 4, 5, 9], "").when == "1, 3\N{EN DASH}5, 9"

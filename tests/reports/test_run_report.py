import io
import json
import re
from html.parser import HTMLParser

import pytest
from rich.console import Console

from fedids.reports import rounds, wording
from fedids.reports.run_report import render_report, write_report
from fedids.reports.summary import print_summary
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
        "north attacker 10 3\N{EN DASH}12 its update points against the others",
        "Round 2 too few sites answered",
        "What epsilon covers",
        "Backdoor success 4.3%",
        "0.13 times the raw data's size",
        "17 dropped: too few fields",
        "Zorblat",
        "7,000 17 321",
    ):
        assert fact in page.text


def test_names_from_data_stay_text():
    metrics = json.loads(json.dumps(made_up_metrics([HOSTILE])).replace('"dos"', json.dumps(HOSTILE + "2")))
    page = Page(render_report(metrics, HOSTILE))
    assert "img" not in page.tags
    assert HOSTILE + "2" in page.text
    assert HOSTILE in summary_of(metrics)


def test_a_thousand_sites_give_a_short_report_with_the_worst_off_in_it():
    metrics = made_up_metrics([f"site-{number}" for number in range(1000)], rounds=3)
    metrics["models"]["personalised"]["sites"]["site-777"]["accuracy"] = 0.1234
    html = render_report(metrics, "run")
    assert len(html) < 600_000
    for text in (Page(html).text, summary_of(metrics)):
        assert re.search(r"site-777 .* 12\.34%", text)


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
    assert shown == ["0.00%", "0.01%", "50.00%", "99.99%", "100.00%"]


def test_sites_with_one_history_of_trust_share_a_line():
    history = made_up_metrics([f"site-{number}" for number in range(6)])["rounds"]
    assert list(rounds.safety(history)[0].legend) == ["site-0", "site-1 and 4 others"]
    history[0]["trust"] = {f"site-{number}": number / 20 for number in range(20)}
    assert list(rounds.safety(history)[0].legend)[-2:] == ["site-6", "median of the other 13"]


def test_excluded_rounds_are_written_as_ranges():
    assert rounds.Exclusion("north", [1, 3, 4, 5, 9], "").when == "1, 3\N{EN DASH}5, 9"

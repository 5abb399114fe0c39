"""A site runs a new model over its own recent logs before the model may raise anything."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fedids.deployment.models.candidates import calibrated_and_compared
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.running.site_rows import read_rows
from fedids.deployment.settings import DataSettings, Models, SiteSettings
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store
from fedids.learning.plan.site_data import SiteData
from tests.detection.office import browsing, calls, clock, vendor_domain, write_conns, write_lookups
from tests.detection.support import HOUR, always, foreign_model, rule_model

pytestmark = pytest.mark.slow

BOT, CHATTER, UPDATER = "10.0.7.7", "10.0.7.8", "10.0.7.9"


class Site:
    """Its behaviours name the bot. A model of IRC also takes two other hosts' few calls for a botnet's."""

    def __init__(self, folder):
        few = [HOUR + at for at in (0, 70, 200, 290)]
        conns = [
            *calls(clock(100, 6, 0.3), src=BOT, port=6667),
            *calls(few, "192.0.2.8", CHATTER, port=6667),
            *calls(few, "192.0.3.9", UPDATER, port=6667),
        ]
        write_conns(folder / "logs/conn.log", [*browsing(8), *conns])
        write_lookups(folder / "logs/dns.log", [(HOUR - 1, UPDATER, vendor_domain(), "NOERROR", "192.0.3.9")])
        self.folder, self.store = folder, ModelStore(folder)

    def compare(self, model, data=None, **models):
        data = DataSettings(paths=["logs"], self_labels=True, **(data or {}))
        settings = SiteSettings.model_construct(data=data, models=Models(**models))
        rows = read_rows(self.folder, settings.data, unlabelled=False)
        return calibrated_and_compared(model, self.folder, settings, SiteData("east", rows, 0))[1]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_site_sees_whom_a_model_would_newly_name_and_no_quality_against_its_own_guesses(site, fedids):
    site.store.add(rule_model(), 1, site.compare(rule_model()))
    listed = fedids("model", "list", site.folder).stdout
    assert f"medium    {CHATTER}: The model recognises 4 of 4 calls to 192.0.2.8:6667" in listed
    assert "it names 1 new host. Nothing confirms 1 of those, and the budget is 0." in listed
    (entry,) = json.loads(fedids("model", "list", site.folder, "--json").stdout)
    figures = entry["comparison"]["candidate"]
    assert (figures["rows"], figures["f1"], figures["false_positive_rate"]) == (0, None, None)
    assert not (site.folder / "state").exists()


def test_new_hosts_are_held_to_a_budget_even_for_the_first_model(site):
    assert [site.compare(rule_model(), new_hosts=budget).no_worse for budget in (0, 1)] == [False, True]
    assert site.compare(always("benign")).no_worse


def test_a_host_that_the_active_model_names_is_not_new(site):
    site.store.add(rule_model(), 1, Comparison(candidate=Figures()))
    site.store.promote()
    again = site.compare(rule_model((2, 2)))
    assert (again.shadow.count, again.no_worse) == (0, True)
    assert site.compare(always("exploit")).shadow.count > 10


def test_the_sites_labels_settings_and_suppressions_apply(site):
    (site.folder / "labels.csv").write_text(f"address,family\n{CHATTER},botnet\n")
    confirmed = site.compare(rule_model(), {"label_file": "labels.csv"})
    assert ([one.confirmed for one in confirmed.shadow.hosts], confirmed.no_worse) == ([True], True)
    assert confirmed.candidate.rows > 0
    with Store(site.folder / "state", create=True) as store:
        store.set_note("settings", {"thresholds": {"recognised_minutes": 9}})
        assert site.compare(rule_model()).shadow.count == 0
        store.set_note("settings", {})
        store.suppress(Suppression("our chat", datetime.now(UTC) + timedelta(days=1), host=CHATTER))
        assert site.compare(rule_model()).shadow.count == 0
        assert (store.count(), store.suppressions()[0].flows) == (0, 0)


def test_a_model_that_cannot_score_the_sites_logs_is_not_promoted_unseen(site):
    comparison = site.compare(foreign_model())
    assert ("cannot score" in comparison.shadow.summary, comparison.no_worse) == (True, False)


@pytest.mark.parametrize(("self_labels", "f1"), [("true", None), ("false", 1.0)])
def test_quality_that_an_earlier_release_measured_against_self_labels_is_not_shown(site, self_labels, f1):
    site.store.add(rule_model(), 1, Comparison(candidate=Figures(rows=90, f1=1.0, incidents_per_day=3)))
    (site.folder / "site.toml").write_text(f"[data]\nself_labels = {self_labels}\n")
    figures = site.store.candidate().comparison.candidate
    assert (figures.f1, figures.incidents_per_day) == (f1, 3)

import re
import time
from dataclasses import replace

import pytest

from fedids.deployment.model_store import ModelStore
from fedids.detection.incidents import SEVERITIES
from fedids.detection.run import detect
from fedids.detection.store import Store
from fedids.intelligence.verdicts import label_of
from tests.console.support import HOSTILE, Visitor, incidents_in
from tests.detection.support import chat, rule_model, write_log
from tests.intelligence.support import SCANNER, incident, record

LIST = "sites/north/incidents"


def hosts_on(page):
    return re.findall(r"from (10\.5\.0\.\d+)", page.text)


def test_pages_and_filters_give_each_incident_once_most_severe_first(site):
    now, families = time.time(), ("scan", "dos")
    made = [incident(f"10.5.0.{n}", families[n % 2], last=now - 600 * n - 60) for n in range(120)]
    made = [replace(one, severity=SEVERITIES[n % 3]) for n, one in enumerate(made)]
    record(site / "state", *made)
    made.sort(key=lambda one: -SEVERITIES.index(one.severity))
    visitor = Visitor(site)

    def listed(**query):
        return hosts_on(visitor.get(LIST, **query))

    assert [host for page in (1, 2, 3) for host in listed(page=page)] == [one.host for one in made]
    assert listed(page=10**30) == listed(page=3)
    assert listed(family="dos", severity="low") == [f"10.5.0.{n}" for n in range(3, 120, 6)]
    assert sorted(listed(hours=1)) == [f"10.5.0.{n}" for n in range(6)]
    assert listed(host=" 10.5.0.7 ") == ["10.5.0.7"]
    assert "No incident matches" in visitor.get(LIST, host="x' OR '1'='1").text


def test_a_verdict_labels_the_flows_and_its_family_can_be_corrected(site):
    visitor, id = Visitor(site), incidents_in(site)[SCANNER].id
    for form, label in (
        ({"mark": "true"}, "scan"),
        ({"mark": "true", "really": "dos"}, "dos"),
        ({"mark": "false"}, "benign"),
        ({"mark": "open"}, None),
    ):
        page = visitor.post(f"{LIST}/{id}/verdict", **form)
        assert label_of(site / "state", id) == label
        assert (f"labelled {label}, for this site's next training" in page.text) == bool(label)


def test_a_suppression_quiets_the_next_detection_and_counts_its_flows(site, tmp_path):
    visitor, id = Visitor(site), incidents_in(site)["10.0.7.7"].id
    assert "Suppressed until" in visitor.post(f"{LIST}/{id}/suppress", days=7, reason="our chat").text
    log = write_log(tmp_path / "next.log", [chat(5), chat(6), chat(7, "10.0.7.8")])
    assert [one.host for one in detect(rule_model(), log, state=site / "state").incidents] == ["10.0.7.8"]
    assert "our chat botnet 10.0.7.7 any any 2" in visitor.get("sites/north/suppressions").text


def test_text_from_logs_and_forms_stays_text(site):
    visitor, found = Visitor(site), incidents_in(site)
    with Store(site / "state") as store:
        store.set_note("status", {"problems": {"silent": HOSTILE}, "drifts": {HOSTILE: 0.5}})
    pages = [
        visitor.get(LIST),
        visitor.get(f"{LIST}/{found[HOSTILE].id}"),
        visitor.post(f"{LIST}/{found[SCANNER].id}/suppress", days=1, reason=HOSTILE),
        visitor.get("sites/north/suppressions"),
        visitor.get("sites/north/health"),
        visitor.get(LIST, severity=HOSTILE),
        visitor.get(LIST, host=HOSTILE, verdict="all"),
    ]
    assert [("img" in page.tags, HOSTILE in page.text) for page in pages] == [(False, True)] * len(pages)


@pytest.mark.parametrize(
    ("path", "form", "cause"),
    [
        ("incidents/0/verdict", {"mark": "true"}, "has no incident 0"),
        ("incidents/{id}/verdict", {"mark": "maybe"}, "Mark: input should be"),
        ("incidents/{id}/verdict", {"mark": "true", "really": "benign"}, "no family of attack"),
        ("incidents/{id}/suppress", {"days": 7, "reason": " "}, "needs a reason"),
        ("incidents/{id}/suppress", {"days": 10**20, "reason": "ours"}, "Days: input should be"),
        ("suppressions/remove", {"number": 3}, "has no suppression 3"),
        ("models/promote", {"number": 3}, "no model 3"),
        ("models/rollback", {"number": 1}, "none to go back to"),
        ("allowlist", {"address": "example.org"}, "is not an address"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(site, path, form, cause):
    before = incidents_in(site)
    page = Visitor(site).post("sites/north/" + path.format(id=before[SCANNER].id), **form)
    assert (400 <= page.status < 500, cause in page.text) == (True, True)
    assert (incidents_in(site), ModelStore(site).active().number) == (before, 1)


def test_a_rollback_that_is_sent_twice_goes_back_one_step(site):
    store, visitor = ModelStore(site), Visitor(site)
    store.promote()
    store.add(rule_model((2, 2, 2)), 20, store.active().comparison)
    store.promote()
    assert [visitor.post("sites/north/models/rollback", number=3).status for _ in range(2)] == [200, 409]
    assert store.active().number == 2


def test_allowing_an_address_takes_it_out_of_the_list_and_the_exports(site):
    visitor = Visitor(site)
    assert "No address is listed" in visitor.post("sites/north/allowlist", address="203.0.113.0/24").text
    assert SCANNER not in visitor.get("sites/north/indicators/nftables").text

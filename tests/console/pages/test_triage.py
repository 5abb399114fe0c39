import re
import shutil
import time
from dataclasses import replace
from ipaddress import ip_network

import pytest

from fedids.core.authors import local_user
from fedids.deployment.models.store import ModelStore
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.search import Filter
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import label_of
from tests.console.support import HOSTILE, Visitor, history_in, incidents_in
from tests.detection.office import HOST
from tests.detection.support import chat, rule_model, write_log
from tests.intelligence.support import NOON, SCANNER, incident, record

pytestmark = pytest.mark.slow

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
        ({"mark": "true", "seen": "open"}, "scan"),
        ({"mark": "true", "really": "dos", "seen": "true"}, "dos"),
        ({"mark": "false", "seen": "dos"}, "benign"),
        ({"mark": "open", "seen": "false"}, None),
    ):
        page = visitor.post(f"{LIST}/{id}/verdict", **form)
        assert label_of(site / "state", id) == label
        assert (f"labelled {label}, for this site's next training" in page.text) == bool(label)


def test_a_suppression_quiets_the_next_detection_and_counts_its_flows(site, tmp_path):
    visitor, id = Visitor(site), incidents_in(site)["10.0.7.7"].id
    assert "Suppressed until" in visitor.post(f"{LIST}/{id}/suppress", days=7, reason="our chat").text
    log = write_log(tmp_path / "next.log", [chat(5), chat(6), chat(7, "10.0.7.8")])
    assert [one.host for one in detect(rule_model(), log, state=site / "state").incidents] == ["10.0.7.8"]
    assert (
        f"Botnet traffic from 10.0.7.7 to 198.51.100.7 port 6667 our chat ({local_user()}) 2"
        in visitor.get("sites/north/suppressions").text
    )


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
        visitor.get("sites/north/hosts"),
        visitor.get("sites/north/host", address=HOSTILE),
        visitor.post(f"{LIST}/{found[SCANNER].id}/comment", text=HOSTILE),
        visitor.post("sites/north/allowlist", address="192.0.2.1", reason=HOSTILE),
        visitor.get("sites/north/history"),
        visitor.get(LIST, severity=HOSTILE),
        visitor.get(LIST, host=HOSTILE, verdict="all"),
    ]
    assert [("img" in page.tags, HOSTILE in page.text) for page in pages] == [(False, True)] * len(pages)


@pytest.mark.parametrize(
    ("path", "form", "cause"),
    [
        ("incidents/0/verdict", {"mark": "true", "seen": "open"}, "has no incident 0"),
        ("incidents/{id}/verdict", {"mark": "maybe"}, "Mark: input should be"),
        (
            "incidents/{id}/verdict",
            {"mark": "true", "really": "benign", "seen": "open"},
            "no family of attack",
        ),
        ("incidents/{id}/suppress", {"days": 7, "reason": " "}, "needs a reason"),
        ("incidents/{id}/suppress", {"days": 10**20, "reason": "ours"}, "Days: input should be"),
        ("suppressions/remove", {"number": 3}, "has no suppression 3"),
        ("models/promote", {"number": 3}, "no model 3"),
        ("models/rollback", {"number": 2}, "not the one before the active one"),
        ("incidents", {"do": "true"}, "Tick at least one"),
        ("incidents/{id}/assign", {"assignee": "nemo"}, "no analyst named nemo"),
        ("incidents/{id}/comment", {"text": " "}, "needs some words"),
        ("suppressions", {"days": 1, "reason": "ours", "port": ""}, "needs a host, a peer"),
        ("response/0", {"do": "approved"}, "has no action 0"),
        ("allowlist", {"address": "192.0.2.300"}, "is not an address"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(site, path, form, cause):
    before = incidents_in(site)
    page = Visitor(site).post("sites/north/" + path.format(id=before[SCANNER].id), **form)
    assert (400 <= page.status < 500, cause in page.text) == (True, True)
    assert (incidents_in(site), ModelStore(site).active().number) == (before, 1)


def test_a_change_that_is_sent_twice_is_made_once_and_is_no_error(site):
    store, visitor, id = ModelStore(site), Visitor(site), incidents_in(site)[SCANNER].id
    store.promote()
    store.add(rule_model((2, 2, 2)), 20, store.active().comparison)
    for path, form in {
        "models/promote": {"number": 3},
        "models/rollback": {"number": 2},
        f"incidents/{id}/verdict": {"mark": "true", "seen": "open"},
        f"incidents/{id}/comment": {"text": "seen before"},
        "suppressions": {"days": 1, "reason": "ours", "peer": SCANNER},
        "suppressions/remove": {"number": 1},
        "allowlist": {"address": SCANNER},
        "allowlist/remove": {"address": SCANNER},
    }.items():
        pages = [visitor.post(f"sites/north/{path}", **form) for _ in range(2)]
        assert [(page.status, "not stored" in page.text) for page in pages] == [(200, False)] * 2, path
    assert [one.number for one in store.history()] == [1, 2, 3, 2]
    events = ["true", "commented", "suppressed", "unsuppressed", "allowed", "disallowed"]
    assert [change.event for change in history_in(site / "state")] == events


def test_a_second_tab_is_told_of_the_first_tabs_verdict_and_overwrites_nothing(site):
    console, id = Visitor(site), incidents_in(site)[SCANNER].id
    ana, ben = console.colleague("ana"), console.colleague("ben")
    ana.post(f"{LIST}/{id}/verdict", mark="true", seen="open")
    for late, mark in ((ben, "false"), (ben, "true"), (ana, "false")):
        page = late.post(f"{LIST}/{id}/verdict", mark=mark, seen="open")
        assert "Your verdict was not stored, because ana marked it a true attack" in page.text
    assert (label_of(site / "state", id), len(history_in(site / "state"))) == ("scan", 1)
    assert "false alarm by ben" in ben.post(f"{LIST}/{id}/verdict", mark="false", seen="true").text


def test_next_goes_on_from_a_judged_incident_and_says_when_the_queue_ends(state):
    made = [incident(f"10.5.0.{n}", last=NOON - n // 2) for n in range(70)]
    record(state, *made)
    ids = [one.id for one in sorted(made, key=lambda one: (-one.last.timestamp(), one.id))]
    visitor = Visitor(state)
    for place in (1, 2, 60):
        visitor.post(f"{LIST}/{ids[place]}/verdict", mark="true", seen="open")
        assert ids[place + 1] in visitor.get(f"{LIST}/{ids[place]}/next").url
    assert ids[3] in visitor.get(f"{LIST}/{ids[0]}/next").url
    assert (
        "That was the last. Still open further up: 67 incidents" in visitor.get(f"{LIST}/{ids[-1]}/next").text
    )
    only = next(one.host for one in made if one.id == ids[60])
    assert "The queue is done" in visitor.get(f"{LIST}/{ids[60]}/next", host=only).text


def test_the_title_the_list_and_its_filter_follow_a_corrected_label(site):
    visitor, id = Visitor(site), incidents_in(site)[SCANNER].id
    page = visitor.post(f"{LIST}/{id}/verdict", mark="true", really="dos", seen="open")
    title = f"Denial of service from {SCANNER}"
    assert (page.text.startswith(title), "T1498" in page.text) == (True, True)
    assert [title in visitor.get(LIST, verdict="true", family=f).text for f in ("dos", "scan")] == [
        True,
        False,
    ]


def test_incidents_are_judged_assigned_and_suppressed_in_bulk(state):
    made = [incident(f"10.5.0.{n}", peers={"192.0.2.1": 150}) for n in range(4)]
    record(state, *made, crowd := incident(None, role="many"))
    console = Visitor(state)
    ana, ben = console.colleague("ana"), console.colleague("ben")
    chosen = [f"{one.id}:open" for one in made[:3]]
    ana.post(LIST, do="assign", assignee="ben", chosen=chosen[:2])
    assert [len(hosts_on(one.get(LIST, assigned="me"))) for one in (ana, ben)] == [0, 2]
    assert len(hosts_on(ana.get(LIST, assigned="nobody"))) == 2

    ben.post(f"{LIST}/{made[0].id}/verdict", mark="true", seen="open")
    assert "2 incidents. Left alone: 1 whose verdict" in ana.post(LIST, do="false", chosen=chosen).text
    form = {"do": "suppress", "reason": "ours", "chosen": [chosen[1], f"{crowd.id}:open"]}
    assert "This suppresses scan from 10.5.0.1 to 192.0.2.1" in ana.post(LIST, **form).text
    page = ana.post(LIST, **form, confirmed=True)
    assert "1 incident. Left alone: 1 without" in page.text
    with Store(state) as store:
        assert [store.incident(one.id).verdict for one in made] == ["true", "false", "false", None]
        assert [(rule.scope, rule.author) for rule in store.suppressions()] == [
            ("scan from 10.5.0.1 to 192.0.2.1", "ana")
        ]


def test_an_incident_offers_to_suppress_only_its_own_peer_and_port(office, tmp_path):
    state = shutil.copytree(office, tmp_path / "north")
    with Store(state) as store:
        (beacon,) = store.incidents(Filter(host=HOST, role="source"))
        page = Visitor(state).post(f"{LIST}/{beacon.id}/suppress", days=1, reason="updates")
        assert [rule.match for rule in store.suppressions()] == [(HOST, "*.cdn.updates.example", 443, None)]
    assert "Suppressed until" in page.text


@pytest.mark.parametrize("network", ["203.0.113.66/2", "0.0.0.0/0", "2001:db8::/3"])
def test_a_wide_network_must_be_confirmed(site, network):
    visitor, rule = Visitor(site), {"days": 1, "reason": "ours", "peer": network}
    for path, form in (("allowlist", {"address": network}), ("suppressions", rule)):
        before = len(history_in(site / "state"))
        assert "Yes, I mean that" in visitor.post(f"sites/north/{path}", **form).text
        assert len(history_in(site / "state")) == before
        assert (
            str(ip_network(network, strict=False))[:5]
            in visitor.post(f"sites/north/{path}", **form, confirmed=True).text
        )
        assert len(history_in(site / "state")) == before + 1


def test_allowing_the_only_address_leaves_empty_exports_and_can_be_taken_back(site):
    visitor = Visitor(site)
    page = visitor.post("sites/north/allowlist", address="203.0.113.0/24")
    assert "No address is listed" in page.text
    exports = [visitor.client.get(link).text for link in page.links if "/indicators/" in link]
    assert [SCANNER in text for text in exports] == [False, False]
    assert "flush set" in exports[1]
    assert SCANNER in visitor.post("sites/north/allowlist/remove", address="203.0.113.9/24").text


def test_a_bad_line_in_the_allowlist_is_shown_and_can_be_removed(site):
    (site / "state/allowlist.txt").write_text("# ours\n192.0.2.* # typed\n192.0.2.1\n")
    visitor = Visitor(site)
    assert "line 2: '192.0.2.*' is not an address" in visitor.get("sites/north/indicators").text
    assert SCANNER in visitor.post("sites/north/allowlist/remove", address="192.0.2.*").text
    assert (site / "state/allowlist.txt").read_text() == "# ours\n192.0.2.1\n"

"""Search, ranking and history in the store, against plain Python."""

import random
import shutil
from dataclasses import replace
from ipaddress import ip_address, ip_network

import polars as pl
import pytest

from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.hosts import Ranking, ranked_hosts
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import give_verdict, with_verdicts
from tests.detection.office import HOST, Conn, clock, write_conns
from tests.detection.support import DAY
from tests.intelligence.support import NOON, incident, record
from tests.paths import STORED


@pytest.fixture
def crowd(tmp_path):
    dice = random.Random(0)
    addresses = [f"10.{a}.{b}.{c}" for a in (0, 1) for b in (0, 255) for c in (0, 7, 255)]
    addresses += [f"2001:db8:{n}::1" for n in range(1, 4)]
    made = [
        replace(
            incident(dice.choice(addresses), last=NOON + n, role=dice.choice(["source", "target"])),
            peers=dict.fromkeys(dice.sample(addresses, 2), 1),
            severity=dice.choice(SEVERITIES),
            home=dice.choice([True, False, None]),
            weight=dice.randrange(4),
            verdict=dice.choice([None, None, "true", "false"]),
        )
        for n in range(60)
    ]
    with Store(tmp_path, create=True) as store:
        for one in made:
            store.save(one)
            store.set_verdict(one.id, one.verdict)
        yield store, made


@pytest.mark.slow
@pytest.mark.parametrize("text", ["10.0.0.7", "10.0.255.0/24", "10.1.0.0/16", "0.0.0.0/0", "2001:db8:2::/47"])
def test_a_search_finds_just_the_incidents_with_an_end_in_the_network(crowd, text):
    store, made = crowd
    inside = {
        one.id for one in made if any(ip_address(end) in ip_network(text) for end in (one.host, *one.peers))
    }
    assert {one.id for one in store.incidents(Filter(host=text), -1)} == inside != set()


def test_a_search_with_thousands_of_matches_finds_them_too(tmp_path):
    peers = {f"198.18.0.{n}": 1 for n in range(20)}
    record(tmp_path, incident(), *(incident(last=NOON + n, peers=peers) for n in range(1, 301)))
    with Store(tmp_path) as store:
        assert store.count(Filter(host="198.18.0.0/24")) == 300


def test_the_stores_ranking_is_the_terminals(crowd):
    store, made = crowd
    ranking, expected = Ranking(store), ranked_hosts(made)
    assert [host.address for host in ranking.hosts(5) + ranking.hosts(50, 5)] == [h.address for h in expected]
    assert ranking.counts() == {name: sum(h.severity == name for h in expected) for name in SEVERITIES}


def test_a_confirmed_host_leaves_the_ranking_after_a_week_and_an_open_one_does_not(tmp_path):
    made = [incident(f"10.0.0.{n}", last=NOON - days * 86_400) for n, days in enumerate((0, 6, 8, 90))]
    record(tmp_path, *made)
    with Store(tmp_path) as store:
        for one in made[:3]:
            store.set_verdict(one.id, "true")
        assert [host.address for host in Ranking(store).hosts(9)] == ["10.0.0.0", "10.0.0.1", "10.0.0.3"]


def test_the_detectors_own_changes_are_in_the_history_and_a_reopened_incident_labels_nothing(tmp_path):
    first, second = incident(last=DAY), incident(last=NOON)
    record(tmp_path, first, second)
    rows = pl.DataFrame({"bytes": [1]})
    with Store(tmp_path) as store:
        store.add_flows([first.id], rows, "zeek")
        give_verdict(tmp_path, first.id, "false", author="ana")
        store.false_verdicts.inherit(replace(second, verdict="false"), [first])
        assert with_verdicts(rows, tmp_path).height == 2
        store.false_verdicts.reopen(first.id)
        assert with_verdicts(rows, tmp_path).height == 1
        assert [(c.author, c.event, c.subject) for c in Triage(store).history()] == [
            ("fedids", "reopened", first.id),
            ("fedids", "inherited", second.id),
            ("ana", "false", first.id),
        ]


def test_an_incident_with_a_comment_is_not_forgotten(tmp_path):
    record(tmp_path, *(made := [incident(f"10.0.0.{n}") for n in range(3)]))
    with Store(tmp_path) as store:
        Triage(store, "ana").comment(made[0].id, "keep an eye on it")
        store.run("UPDATE incidents SET saved = 0")
        store.prune()
        assert {one.id for one in store.incidents()} == {made[0].id, made[2].id}


def test_a_state_of_format_1_can_be_searched_and_ranked(tmp_path):
    with Store(shutil.copytree(STORED / "state-1", tmp_path / "state")) as store:
        (sweep,) = store.incidents(Filter(family="scan"))
        assert sweep in store.incidents(Filter(host=next(iter(sweep.peers))))
        assert sweep.host in [host.address for host in Ranking(store).hosts(9)]


@pytest.mark.parametrize(("version", "drawn"), [(2, 60), (3, 41), (4, 41), (5, 41)])
def test_a_stored_state_opens_whole_and_its_beacon_goes_on(version, drawn, tmp_path):
    state = shutil.copytree(STORED / f"state-{version}", tmp_path / "state")
    with Store(state) as store:
        (review,) = Triage(store).reviews(store.incidents(Filter(host="updates.example")))
        assert (review.title, review.assignee, review.incident.count) == (
            f"Infiltration from {HOST}",
            "analyst",
            60,
        )
        assert len(review.incident.evidence[0].times) == drawn
        assert [one.event for one in Triage(store).history()] == [
            "suppressed",
            "true",
            "commented",
            "assigned",
        ]
        assert [(rule.reason, rule.author) for rule in store.suppressions()] == [
            ("our own scanner", "analyst")
        ]
    later = [Conn(at, HOST, "203.0.113.13") for at in clock(60, hours=0.1, start=3600)]
    (grown,) = detect(None, write_conns(tmp_path / "conn.log", later), state=state).incidents
    assert (grown.id, grown.count, grown.verdict) == (review.incident.id, 66, "true")

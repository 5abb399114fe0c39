"""One case for one infection, on synthetic traffic."""

import json
import shutil

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.incidents.cases import Case, Queue, find
from fedids.detection.incidents.triage.decisions import AlreadyJudged
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import judge_case
from tests.command import command
from tests.detection.incidents.judged import Site, backup, poller, sweep
from tests.detection.office import HOST, SERVER, calls, clock, inside, outside, stored
from tests.detection.support import HOUR
from tests.paths import STORED

OTHER = "192.0.2.66"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def queue(site, *options):
    return json.loads(command("incidents", "cases", site.state, "--json", *options))


def hosts(*numbers):
    return [f"10.0.1.{number}" for number in numbers]


def outbreak(addresses, server=SERVER):
    """Each host is infected ten minutes after the one before it."""
    return [
        c._replace(at=c.at + 600 * n) for n, host in enumerate(addresses) for c in poller(server, 170, host)
    ]


def test_three_weeks_of_one_host_are_one_case_with_its_stages(site):
    weeks = calls(clock(590, hours=21 * 24), port=4444)
    later = [
        one._replace(at=one.at + day * 24 * HOUR)
        for day, some in ((3, sweep(inside, 99)), (20, backup(2, OTHER)))
        for one in some
    ]
    alerts = site.day(*weeks, *later, *poller(OTHER, host="10.0.0.8"))
    own = [one for one in alerts if one.host == HOST]
    assert len(own) > 21
    assert {(one["first_host"], one["incidents"]) for one in queue(site)} == {
        (HOST, len(own)),
        ("10.0.0.8", 1),
    }
    with Store(site.state) as store:
        (case,) = (Case(store, id) for id in {one.case for one in own})
        assert [(one.title, (one.first - case.first).days) for one in case.stages] == [
            ("Beacon", 0),
            ("Sweep", 3),
            ("Large upload", 20),
        ]
    sent = map(json.loads, (site.folder / "1.jsonl").read_text().splitlines())
    assert [one["fedids"]["case"] for one in sent].count(case.id) == len(own)


def test_an_infection_after_a_quiet_week_is_another_case(site):
    first, second, third = (site.day(*poller(), after=days * 24 * HOUR)[0] for days in (0, 6, 7))
    assert first.case == second.case != third.case


def test_an_outbreak_is_one_case_with_its_first_host_and_all_that_its_hosts_did(site):
    addresses = hosts(*range(30, 0, -1))
    (early,) = site.day(*sweep(inside, 99, host=addresses[9]))
    site.day(*outbreak(addresses), *outbreak(hosts(77, 78), OTHER), after=HOUR)
    large, small = sorted(queue(site), key=lambda one: -one["hosts"])
    assert (large["hosts"], large["incidents"], large["first_host"]) == (30, 31, addresses[9])
    assert (small["title"], small["first_host"]) == (f"Outbreak on 2 hosts: Beacon to {OTHER}", "10.0.1.77")
    sent = map(json.loads, (site.folder / "2.jsonl").read_text().splitlines())
    assert {one["fedids"]["case"] for one in sent} == {large["id"], small["id"]}
    with Store(site.state) as store:
        assert find(store, early.case).id == large["id"], "an id from an earlier alert still leads to it"


def test_a_hosts_ordinary_poller_does_not_make_it_the_first(site):
    late = [one._replace(at=one.at + HOUR) for one in outbreak(hosts(1, 2))]
    site.day(*late, *calls(clock(300, hours=4), OTHER, "10.0.1.2"))
    assert [len(one.evidence) for one in sorted(site.incidents, key=lambda one: one.host)] == [1, 2]
    assert [one["first_host"] for one in queue(site)] == hosts(1)


def test_a_host_with_two_infections_does_not_join_their_outbreaks(site):
    site.day(*outbreak(hosts(1, 2, 3, 4, 5)), *outbreak(hosts(6, 7, 8, 9), OTHER))
    site.day(*outbreak(hosts(5), OTHER))
    assert sorted(one["hosts"] for one in queue(site)) == [4, 5]


@pytest.mark.slow
def test_a_verdict_on_one_host_clears_no_other_and_one_on_the_case_clears_no_new_host(site):
    site.day(*outbreak(hosts(1, 2, 3)))
    (case,) = queue(site)

    def verdicts():
        return [one.verdict for one in sorted(stored(site.state), key=lambda one: (one.first, one.host))]

    command("incidents", "mark", site.state, case["id"], "true", "--host", "10.0.1.2")
    assert verdicts() == [None, "true", None]
    with pytest.raises(FedidsError, match=r"has been marked true.*--yes"):
        command("incidents", "mark", site.state, case["id"], "false")
    assert "Marked 2 incidents false" in command(
        "incidents", "mark", site.state, case["id"], "false", "--yes"
    )
    assert (verdicts(), queue(site)) == (["false", "true", "false"], [])
    assert sorted(one.host for one in site.day(*outbreak(hosts(1, 2, 3, 4)))) == hosts(2, 4)
    command("incidents", "mark", site.state, case["id"], "open")
    assert set(verdicts()) == {None}
    with pytest.raises(FedidsError, match="not a case that has the host"):
        command("incidents", "mark", site.state, case["id"], "false", "--host", HOST)


def test_an_outbreak_neither_buries_nor_clears_what_one_host_does_besides(site):
    site.day(*outbreak(hosts(1, 2, 3)), *backup(12, OTHER, host="10.0.1.3"))
    (case,) = queue(site)
    assert case["title"] == f"Outbreak on 3 hosts: Beacon to {SERVER}; also large upload to {OTHER} on 1 host"
    with pytest.raises(FedidsError, match=r"would also clear large upload.*--yes"):
        command("incidents", "mark", site.state, case["id"], "false")
    assert {one.verdict for one in stored(site.state)} == {None}


def test_one_server_under_several_names_is_one_outbreak(site):
    names = [
        (600 * n, host, f"id{n}.evil.example", "NOERROR", SERVER) for n, host in enumerate(hosts(1, 2, 3))
    ]
    site.day(*outbreak(hosts(1, 2, 3)), *names)
    assert [one["title"] for one in queue(site)] == [f"Outbreak on 3 hosts: Beacon to {SERVER}"]


def test_a_sweep_outside_does_not_join_those_at_home(site):
    at_home = [call for host in hosts(1, 2, 3) for call in sweep(inside, 99, host=host)]
    site.day(*at_home, *sweep(outside, 99))
    assert sorted(one["hosts"] for one in queue(site)) == [1, 3]


def test_a_case_that_has_gained_a_finding_since_it_was_shown_is_not_judged(site):
    (first,) = site.day(*poller())
    with Store(site.state) as store:
        seen = Case(store, first.case).mark
    site.day(*backup(12, OTHER))
    with pytest.raises(AlreadyJudged, match="new finding"):
        judge_case(site.state, first.case, "false", seen=seen)
    assert {one.verdict for one in stored(site.state)} == {None}


@pytest.mark.parametrize("name", ["state-1", "state-2", "state-2-false"])
def test_the_incidents_of_earlier_releases_get_cases(name, tmp_path):
    with Store(shutil.copytree(STORED / name, tmp_path / "state")) as store:
        cases = Queue(store, only_open=False).cases(99)
        assert sum(case.incident_count for case in cases) == store.count() > 0
        assert all(case.stages for case in cases)

"""What a site gained, against a second site that reads the same logs and has not joined."""

from bisect import bisect_left
from datetime import timedelta

import pytest

from fedids.detection.run import detect
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.gain_report import read_gain
from fedids.intelligence.publishing import publish
from fedids.intelligence.verdicts import give_verdict
from tests.detection.office import HOST, clock
from tests.detection.support import DAY, chat, ordinary, rule_model, write_log
from tests.intelligence.calls import LATER, NAME, Logs, infect

pytestmark = pytest.mark.slow

SERVER, TIMES = "198.51.100.44", list(clock(100, 1, 0.1, LATER))


@pytest.fixture
def listed(world):
    infect(world)
    world.exchange()
    return world


def calls(times):
    return Logs().call(times, NAME, SERVER)


def gained(world):
    return [(one.host, one.source, one.minutes_sooner) for one in read_gain(world.state("west")).hosts]


@pytest.mark.parametrize("step", [10, len(TIMES)], ids=["followed", "read whole"])
def test_the_minutes_are_those_until_a_site_alone_names_the_host(listed, step):
    def is_named_alone(count):
        return any(one.severity != "low" for one in calls(TIMES[:count]).at(listed, f"alone-{count}"))

    alone = TIMES[bisect_left(range(1, len(TIMES)), True, key=is_named_alone)]
    for start in range(0, len(TIMES), step):
        calls(TIMES[start : start + step]).at(listed, "west")
        if start == 0 and step == 10:
            assert gained(listed) == [(HOST, "listing", None)]
    minutes = timedelta(seconds=alone - TIMES[0]) // timedelta(minutes=1)
    assert (gained(listed), minutes > 10) == ([(HOST, "listing", minutes)], True)
    assert read_gain(listed.state("west")).summary == [
        f"The federation named 1 home host {minutes} minutes sooner than this site did "
        "(0 confirmed, 1 without a verdict)."
    ]


@pytest.mark.parametrize("published", [False, True], ids=["listed", "published"])
def test_the_minutes_count_from_when_an_indicator_reached_the_site(world, published):
    """The logs are read later, so their first calls are older than the indicator."""
    world.sharing = dict.fromkeys(world.sharing, Sharing(share=not published, one_witness=published))
    world.now = DAY + TIMES[3]
    infect(world)
    if published:
        publish(world.state("north"), world.sharing["north"], NAME, "a bot", confirmed=True, now=world.now)
    world.exchange()
    world.now += 3600
    world.exchange()
    calls(TIMES).at(world, "west")
    (host,) = read_gain(world.state("west")).hosts
    assert host.named.timestamp() == pytest.approx(DAY + TIMES[3], abs=0.01)
    calls(clock(100, 1, 0.1)).at(world, "south")
    assert read_gain(world.state("south")).hosts == ()


def test_a_host_that_the_site_had_named_itself_is_no_gain(listed):
    logs = Logs().bot("other.example").call([4 * 3600], NAME, SERVER)
    assert "indicator" in [one.family for one in logs.at(listed, "west")]
    calls([8 * 3600]).at(listed, "west")
    assert gained(listed) == []


def test_what_the_sites_own_feed_lists_too_is_no_gain(listed, tmp_path):
    (tmp_path / "feed").write_text(NAME)
    assert calls(TIMES[:1]).at(listed, "west", [tmp_path / "feed"])
    assert gained(listed) == []


def test_a_verdict_confirms_a_gain_or_makes_it_a_cost(listed):
    state, (found,) = listed.state("west"), calls(TIMES[:1]).at(listed, "west")
    give_verdict(state, found.id, "true")
    assert read_gain(state).summary == [
        "The federation named 1 home host that this site's own detectors have not named "
        "(1 confirmed, 0 without a verdict)."
    ]
    give_verdict(state, found.id, "false")
    assert read_gain(state).summary == ["The federation named 1 host that an analyst then cleared."]


@pytest.mark.parametrize(
    ("notes", "sources"),
    [({"ledger": {}}, ["model"]), ({"ledger": {}, "kept": "local"}, []), ({}, [])],
    ids=["shared", "trained here", "not from the federation"],
)
def test_only_a_shared_models_findings_are_a_gain(tmp_path, notes, sources):
    log = write_log(tmp_path / "conn.log", ordinary(1), [chat(at) for at in TIMES[:8]])
    assert [one.severity for one in detect(None, log).incidents if one.severity != "low"] == []
    found = detect(rule_model().with_notes(**notes), log, state=tmp_path / "state").incidents
    assert [one.host for one in found if one.severity != "low"] == ["10.0.7.7"]
    hosts = read_gain(tmp_path / "state").hosts
    assert [one.source for one in hosts] == sources
    assert all(DAY + TIMES[2] < one.named.timestamp() <= found[0].last.timestamp() for one in hosts)

"""A lying member or an infected host tries to get a clean host named, or a bot excused."""

from dataclasses import replace

import pytest

from fedids.detection.incidents.incident import Evidence
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.publishing import publish
from fedids.intelligence.verdicts import give_verdict
from fedids.intelligence.vouching import vouched_here
from tests.detection.office import HOST, Conn, at_random, clock
from tests.intelligence.calls import (
    ELSEWHERE,
    LATER,
    NAME,
    OFFICE,
    Logs,
    all_week,
    in_common_use,
    infect,
    outline,
    ranked_domain,
)
from tests.intelligence.exchange.test_shared_names import subjects, vouch
from tests.intelligence.support import HOUR, NOON, SITES, incident

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def opted_in(world):
    world.sharing = dict.fromkeys(SITES, Sharing(share=True, one_witness=True))


def north_publishes(world, *texts):
    for text in texts:
        Logs().call([0, 70, 500], text, ELSEWHERE).at(world, "north")
        publish(world.state("north"), world.sharing["north"], text, "a lie", confirmed=True, now=world.now)
    world.exchange()


def severities(incidents, hosts=OFFICE):
    return {one.severity for one in incidents if one.host in hosts}


@pytest.mark.parametrize("subject", [NAME, ELSEWHERE])
def test_publishing_what_a_site_has_in_common_use_names_none_of_its_hosts(world, subject):
    assert severities(in_common_use().at(world, "west")) <= {"low"}
    north_publishes(world, subject)
    logs = Logs().call([LATER], NAME, ELSEWHERE, host=OFFICE[0])
    (found,) = logs.at(world, "west")
    assert (found.severity, "several hosts here have used it" in found.summary) == ("low", True)
    assert severities(logs.at(world, "south")) == {"medium"}


def test_publishing_a_ranked_name_its_address_or_a_public_resolver_names_no_host(world):
    north_publishes(world, ranked_domain(), "192.0.2.1", "9.9.9.9")
    logs = Logs()
    logs.conns.append(Conn(LATER, OFFICE[0], "9.9.9.9", 853))
    assert logs.at(world, "south") == []
    logs = Logs().call([LATER], ranked_domain(), ELSEWHERE, host=OFFICE[0])
    logs.call([LATER], f"www.{ranked_domain()}", "192.0.2.1", host=OFFICE[1])
    assert sorted(outline(logs.at(world, "west"))) == [(host, "lead", "low") for host in OFFICE[:2]]


def test_a_publisher_cannot_stop_a_site_from_vouching(world):
    world.now -= 8 * 24 * HOUR
    north_publishes(world, NAME, ELSEWHERE)
    assert severities(Logs().call(all_week(), NAME, ELSEWHERE).at(world, "west"), [HOST]) == {"medium"}
    assert vouched_here(world.state("west"), Exempt.of(()), NOON).keys() == {
        f"{ELSEWHERE} 443",
        f"ordinary name {NAME}",
    }


def test_bots_that_call_a_name_in_common_use_get_none_of_its_users_named(world):
    assert severities(in_common_use().at(world, "west")) <= {"low"}
    infect(world)
    world.exchange()
    Logs().bot(start=LATER).at(world, "west")
    found = Logs().call([2 * LATER], NAME, ELSEWHERE, host=OFFICE[0]).at(world, "west")
    assert (subjects(world), severities(found)) == ({NAME}, {"low"})


def test_a_quiet_bot_gains_nothing_by_having_called_its_name_for_a_week(world):
    assert Logs().call(all_week(), NAME, ELSEWHERE).at(world, "west") == []
    infect(world)
    world.exchange()
    found = Logs().call([LATER], NAME, ELSEWHERE).at(world, "west")
    # That week's calls ended hours before this one, and are found afterwards as an incident of their own.
    assert outline(found) == [(HOST, "indicator", "medium")] * 2
    assert ["found afterwards" in one.summary for one in found] == [True, False]


def test_one_model_that_errs_at_two_sites_lists_nothing_until_analysts_agree(world):
    one = incident(HOST, "botnet")
    found = "recognised-calls", "Calls", "", 2.0, 150, one.first, one.last, ELSEWHERE, 443, NAME
    world.see("north east", replace(one, evidence=(Evidence(*found, completed=True, looked_up=NAME),)))
    assert (world.exchange(), subjects(world)) == ([], set())
    for site in ("north", "east"):
        give_verdict(world.state(site), one.id, "true")
    world.exchange()
    assert subjects(world) == {NAME, ELSEWHERE}


@pytest.mark.parametrize(
    "disguise", [{"asked": False}, {"name": "bot.c2.example"}], ids=["the name is claimed", "a sibling"]
)
def test_a_bot_that_begins_with_true_calls_to_a_vouched_name_is_not_excused(world, disguise):
    vouch(world.state("west"), name=NAME)
    times, disguise = list(clock(100, 3, 0.1)), {"name": NAME, **disguise}
    (first,) = Logs().call(times[:60], NAME, ELSEWHERE).at(world, "west")
    assert first.severity == "low"
    (later,) = Logs().call(times[60:], address="203.0.113.13", **disguise).at(world, "west")
    assert (later.severity, later.evidence[0].unvouched) == ("medium", None)


def test_a_vouch_excuses_neither_an_upload_nor_calls_to_other_servers_in_turn(world):
    logs, servers = Logs(), ["203.0.113.13", "198.51.100.7", "192.0.2.9", "198.18.0.4"]
    logs.conns += [Conn(at, OFFICE[0], servers[0], sent=10**9) for at in at_random(20, 2)]
    logs.conns += [Conn(at, OFFICE[1], servers[n % 4]) for n, at in enumerate(clock(300, 8, 0.1))]
    vouch(world.state("west"), *({"address": server, "port": 443} for server in servers))
    alone, vouched = (
        {item.detector: item.strength for one in logs.at(world, site) for item in one.evidence}
        for site in ("south", "west")
    )
    assert all(alone[name] == vouched[name] >= 1 for name in ("upload", "rotation")), (alone, vouched)

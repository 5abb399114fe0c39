"""Indicators that one site publishes: what they do elsewhere, and what no publisher can make them do."""

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.response import open_responder
from fedids.detection.incidents.triage.suppressions import Unconfirmed
from fedids.intelligence import publishing
from fedids.intelligence.allowlist import allow
from fedids.intelligence.exchange.listings import PUBLICATIONS_A_DAY, IndicatorFeed, SealedList
from fedids.intelligence.exchange.messages import Publish, Sightings
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.indicators import read_exports
from fedids.intelligence.publishing import PUBLISHED_FILE
from fedids.secagg.signed import Signed
from tests.detection.office import HOST, Conn, at_random, clock, vendor_address, vendor_domain
from tests.intelligence.calls import NAME, Logs, infect, outline
from tests.intelligence.support import HOUR, SITES, files_in, leaked, refusal

SERVER, LATER = "203.0.113.99", 13 * HOUR


@pytest.fixture(autouse=True)
def opted_in(world):
    world.sharing = dict.fromkeys(SITES, Sharing(share=True, one_witness=True))


def publish(world, text=SERVER, site="north", **options):
    options = {"reason": "a loader's server", "confirmed": True, "now": world.now, **options}
    return publishing.publish(world.state(site), world.sharing[site], text, **options)


def held(world, site="west"):
    return {one.subject for one in world.listed(site)}


def north_sends(world):
    """Exchange, and give north's signed list."""
    reports = []
    world.lies["north", Sightings] = lambda _, honest: reports.append(honest) or honest
    world.exchange()
    return reports[0].published


def deliver(world, *lists):
    return refusal(world, Publish, feed=IndicatorFeed(key=world.key().id, indicators=(), published=lists))


@pytest.mark.slow
@pytest.mark.parametrize("subject", [NAME, SERVER, "2001:db8::7"])
def test_it_alerts_at_the_first_call_of_the_sites_that_opted_in(world, subject):
    world.sharing |= {"south": Sharing(), "east": Sharing(one_witness=("west",))}
    infect(world, "north")
    publish(world, subject.upper())
    world.exchange()
    logs = Logs().call([LATER], NAME, "2001:db8:0::7" if ":" in subject else SERVER)
    (found,) = logs.at(world, "west")
    assert outline([found]) == [(HOST, "lead", "medium")]
    assert f'published {subject} on its word alone, with the reason "a loader\'s server"' in found.summary
    assert (logs.at(world, "south"), logs.at(world, "east"), held(world, "north")) == ([], [], set())
    carried = [message for tap in world.taps.values() for message in (*tap.heard, *tap.said)]
    carried += files_in(world.centre)
    assert (leaked([SERVER], carried), b"loader" in b"".join(carried)) == ([], False)


@pytest.mark.slow
def test_it_raises_no_other_incident_and_grounds_no_action_export_or_sighting(world):
    world.sharing["south"] = Sharing(share=True)
    publish(world)
    world.exchange()
    logs = Logs()
    logs.conns += [Conn(at, HOST, SERVER) for at in clock(300, 12)]
    logs.conns += [Conn(at, "10.0.0.8", SERVER, 4444) for at in clock(100, 3, 0.1)]
    logs.lookups.append((0, "10.0.0.9", "other.example", "NXDOMAIN"))
    logs.call([0], vendor_domain(), "192.0.2.1", host="10.0.0.9")
    alone, joined = (logs.at(world, site) for site in ("south", "west"))
    assert len({one.severity for one in alone}) == 2
    assert [(one.summary, one.severity, one.weight) for one in joined if one.family != "lead"] == [
        (one.summary, one.severity, one.weight) for one in alone
    ]
    assert {one.severity for one in joined if one.family == "lead"} == {"medium"}
    actions = []
    for site in ("south", "west"):
        with open_responder(world.state(site)) as responder:
            responder.refresh()
            actions.append({(one.title, one.reason) for one in responder.actions()})
    assert (actions[0], read_exports(world.state("west"), world.now)) == (actions[1], [])


@pytest.mark.slow
def test_a_lead_alone_is_no_sighting_and_proposes_nothing(world):
    publish(world)
    world.exchange()
    for site in ("east", "west"):
        assert len(Logs().call(at_random(100, 4), NAME, SERVER).at(world, site)) == 1
    with open_responder(world.state("west")) as responder:
        responder.refresh()
        assert (responder.actions(), world.exchange()) == ([], [])


@pytest.mark.slow
def test_it_never_matches_a_vendor_a_well_known_name_or_what_is_allowed(world):
    for address in (vendor_address(), SERVER, "192.0.2.1"):
        publish(world, address)
    world.exchange()
    allow(world.state("west"), "192.0.2.0/24")
    logs = Logs().call([LATER], vendor_domain(), SERVER).call([LATER], NAME, "192.0.2.1")
    assert logs.at(world, "west") == []
    logs.conns, logs.claims = [Conn(LATER + 5, "10.0.0.8", vendor_address())], logs.claims[:1]
    assert logs.at(world, "west") == []


def test_publishing_is_refused_with_a_reason_and_stores_nothing(world):
    infect(world, "north", asked=False)
    for text, options, reason in (
        (NAME, {}, "its own lookup of that exact name"),
        ("*.c2.example", {}, "whole domains are never shared"),
        ("203.0.113.0/24", {}, "Networks"),
        ("10.1.2.3", {}, "is private"),
        (SERVER, {"reason": " "}, "a reason"),
        (SERVER, {"days": 8}, "from 1 to 7 days"),
    ):
        with pytest.raises(FedidsError, match=reason):
            publish(world, text, **options)
    with pytest.raises(Unconfirmed, match="names this site"):
        publish(world, confirmed=False)
    world.sharing["north"] = Sharing(share=True)
    with pytest.raises(FedidsError, match="has not opted in"):
        publish(world)
    assert not (world.state("north") / PUBLISHED_FILE).exists()


def test_a_withdrawal_holds_against_a_replay_and_gives_no_quota_back(world):
    for number in range(PUBLICATIONS_A_DAY):
        publish(world, f"203.0.113.{number}")
    before = north_sends(world)
    publishing.withdraw(world.state("north"), "203.0.113.0", now=world.now)
    with pytest.raises(FedidsError, match="published 10 indicators today"):
        publish(world)
    world.exchange()
    assert held(world) == {f"203.0.113.{number}" for number in range(1, PUBLICATIONS_A_DAY)}
    assert (deliver(world), held(world), deliver(world, before), held(world)) == (None, set(), None, set())


def test_it_expires_and_lapses_a_day_after_its_publisher_was_last_heard(world):
    publish(world, days=2)
    world.exchange()
    world.now += 25 * HOUR
    assert (held(world), Logs().call([LATER], NAME, SERVER).at(world, "west")) == (set(), [])
    world.exchange()
    assert held(world) == {SERVER}
    world.now += 23 * HOUR
    world.exchange()
    assert held(world) == set()


@pytest.mark.slow
def test_other_sites_hold_a_publisher_to_its_quota(world, monkeypatch):
    """North lifts its own limit, dates its entries on other days, and replaces them in each exchange."""
    monkeypatch.setattr(publishing, "PUBLICATIONS_A_DAY", 1000)
    ever = set()
    for turn in range(3):
        (world.state("north") / PUBLISHED_FILE).unlink(missing_ok=True)
        for number in range(15):
            publish(world, f"203.0.{turn}.{number}", days=7, now=world.now - (14 - number) * 8 * HOUR)
        world.exchange()
        ever |= held(world)
        assert deliver(world) is None
        world.now += 60
    assert len(ever) == PUBLICATIONS_A_DAY
    world.now += 24 * HOUR
    world.exchange()
    assert len(held(world) - ever) == PUBLICATIONS_A_DAY


def test_nobody_publishes_in_another_sites_name_and_a_bad_list_costs_only_its_site(world):
    publish(world)
    honest, federation = north_sends(world), world.federation
    south, coordinator = federation.sites["south"].identity, federation.coordinator.identity

    def signed(identity, body):
        return Signed.make(identity, federation.charter.id, "members", 0, body)

    said = honest.read(SealedList)
    assert "is not a member" in deliver(world, signed(coordinator, said))
    assert "is not east's" in deliver(world, signed(south, said).model_copy(update={"sender": "east"}))
    for body in (said, SealedList(at=world.now, sealed=b"")):
        world.lies["south", Sightings] = lambda _, one, body=body: one.model_copy(
            update={"published": signed(south, body)}
        )
        world.exchange()
        assert [one.sites for one in world.listed()] == [("north",)]
    world.lies["south", Sightings] = lambda _, one: one.model_copy(update={"published": honest})
    world.exchange()
    assert (list(world.notices), held(world)) == (["south"], {SERVER})


def test_an_unchanged_list_is_not_sent_again(world):
    publish(world)
    assert north_sends(world) == north_sends(world)


def test_a_published_address_that_is_answered_is_a_lead_itself_and_a_mere_knock_is_none(world):
    for address in (SERVER, "192.0.2.1"):
        publish(world, address)
    world.exchange()
    logs = Logs()
    logs.conns += [Conn(LATER, SERVER, HOST, 22), Conn(LATER, "192.0.2.1", HOST, 22, state="REJ")]
    assert outline(logs.at(world, "west")) == [(SERVER, "lead", "medium")]

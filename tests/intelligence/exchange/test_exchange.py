"""Honest parties: what is reported, joined and listed, and for how long."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest

from fedids.detection.store.database import Store
from fedids.federation.messages import Message, kind_of
from fedids.intelligence.allowlist import allow
from fedids.intelligence.exchange.reporter import KEY_FILE
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.indicators import INDICATORS_FILE, read_exports, read_indicators
from fedids.intelligence.verdicts import give_verdict
from fedids.intelligence.watchlist import Watchlist
from tests.federation.rig import approved
from tests.intelligence.support import DAY, HOUR, NOON, SCANNER, SITES, attack, files_in, spellings


def hour(number):
    return datetime.fromtimestamp(DAY + number * HOUR, UTC)


def key_of(world, site):
    return world.key(site).secret


def reports_of(world, site):
    said = (message for message in world.taps[site].said if kind_of(message) == "Sightings")
    return [json.loads(Message.from_bytes(message).signed.body) for message in said]


def dealers(world):
    return [site for site, tap in world.taps.items() if "KeyDeal" in map(kind_of, tap.said)]


def test_one_site_lists_nothing_and_a_second_lists_it_for_all(world):
    world.see("north", attack(), attack(family="brute-force"))
    assert world.exchange() == []
    assert not any(world.listed(site) for site in SITES)

    world.see("east", attack(family="web-attack", count=40, last=NOON - 3 * HOUR))
    (campaign,) = world.exchange()
    assert campaign.sites == {"east": 40, "north": 150}
    assert (campaign.first, campaign.last) == (hour(9), hour(13))
    assert campaign.spans == {"east": (hour(9), hour(10)), "north": (hour(12), hour(13))}
    assert [[one.address for one in world.listed(site)] for site in SITES] == [[SCANNER]] * 4
    assert world.listed()[0].expires == hour(9 + 24)


def test_each_site_sets_its_witnesses_and_exports_need_three(world):
    def counts(read):
        return [len(read(world.state(site), world.now)) for site in SITES]

    world.see("north east")
    world.exchange()
    assert (counts(read_indicators), counts(read_exports)) == ([1, 1, 1, 1], [0, 0, 0, 0])
    world.sharing |= {"south": Sharing(share=True, witnesses=3), "west": Sharing(export_witnesses=2)}
    world.exchange()
    assert (counts(read_indicators), counts(read_exports)) == ([1, 1, 0, 1], [0, 0, 0, 1])
    assert Watchlist(world.state("south"), lambda: world.now).lookup(pl.Series([SCANNER])) == {}
    world.see("south", attack(last=NOON - 5 * HOUR))
    world.exchange()
    assert (counts(read_indicators), counts(read_exports)) == ([1, 1, 1, 1], [1, 1, 1, 1])
    assert read_exports(world.state("north"), world.now)[0].expires == hour(7 + 24)
    assert world.listed("north")[0].expires == hour(12 + 24)


def test_the_key_is_in_nothing_that_the_coordinator_carries_or_keeps(world):
    world.see("north east")
    world.exchange()
    (key,) = {key_of(world, site) for site in SITES}
    carried = [message for tap in world.taps.values() for message in (*tap.heard, *tap.said)]
    seen = b"".join([*carried, *files_in(world.centre, world.folder / "run/parties/coordinator")])
    assert not any(form in seen for form in spellings(key))
    home = world.folder / "run/parties/north"
    assert any(form in (home / KEY_FILE).read_bytes() for form in spellings(key))
    for path in (home / KEY_FILE, world.state("west") / INDICATORS_FILE):
        assert path.stat().st_mode & 0o077 == 0


def test_a_site_that_has_not_opted_in_says_nothing_and_is_still_warned(world):
    world.sharing["west"] = Sharing()
    world.see("north east west")
    (campaign,) = world.exchange()
    assert list(campaign.sites) == ["east", "north"]
    assert [(report["sightings"], report["unattributed"]) for report in reports_of(world, "west")] == [
        ([], {})
    ]
    assert [one.address for one in world.listed("west")] == [SCANNER]


def test_a_bot_in_the_detectors_public_home_range_blames_its_server_and_not_itself(world):
    world.see("north", bot := attack("198.51.100.9", "botnet", peers={"192.0.2.1": 150}))
    give_verdict(world.state("north"), bot.id, "true")
    with Store(world.state("north")) as store:
        store.set_note("home", ["198.51.100.0/24"])
    world.exchange()
    assert list(world.openings("north")) == ["192.0.2.1"]


def test_a_sites_own_and_allowed_addresses_are_not_reported(world):
    world.sharing["north"] = Sharing(share=True, own=["198.51.100.0/24"])
    world.see("north", *map(attack, ("198.51.100.9", "10.1.2.3", "fd00::1", "192.0.2.1")))
    allow(world.state("north"), "192.0.2.0/28")
    world.exchange()
    assert [(report["sightings"], report["unattributed"]) for report in reports_of(world, "north")] == [
        ([], {})
    ]


def test_a_sighting_that_one_site_alone_has_made_reaches_no_other(world):
    world.see("north east")
    world.see("north", attack("203.0.113.1"))
    (campaign,) = world.exchange()
    (lone,) = {one["token"] for one in reports_of(world, "north")[0]["sightings"]} - {campaign.token}
    heard = b"".join(world.taps["west"].heard)
    assert campaign.token.encode() in heard
    assert lone.encode() not in heard


def test_a_false_verdict_takes_the_sighting_back(world):
    world.see("north east")
    world.exchange()
    assert world.listed()
    give_verdict(world.state("east"), attack().id, "false")
    (campaign,) = world.exchange()
    assert (world.listed(), campaign.withdrawn) == ([], ("east",))
    assert campaign.title.endswith("at 2 sites, withdrawn by 1")
    give_verdict(world.state("east"), attack().id, None)
    assert [one.withdrawn for one in world.exchange()] == [()]


def test_a_surge_is_withdrawn_by_a_false_verdict_and_not_by_growing_old(world):
    world.see("north east south", floods(NOON))
    world.exchange()
    give_verdict(world.state("east"), floods(NOON).id, "false")
    assert [one.withdrawn for one in world.exchange()] == [("east",)]
    world.now += 30 * HOUR
    assert [one.withdrawn for one in world.exchange()] == [("east",)]


def test_an_indicator_expires_with_or_without_the_coordinator_and_the_campaign_stays(world):
    world.see("north east")
    world.exchange()
    world.now = hour(36).timestamp() - 1
    assert world.listed()
    world.now += 1
    assert world.listed() == []
    (campaign,) = world.exchange()
    assert (campaign.flows, campaign.listed_until) == (300, None)
    world.now += 31 * 24 * HOUR
    assert world.exchange() == []


def test_an_absent_sites_report_stands_and_it_catches_up_on_its_return(world):
    world.see("north")
    world.exchange(["north", "east"])
    world.see("east")
    assert len(world.exchange(["east"])) == 1
    assert world.listed("west") == []
    world.exchange()
    assert len(world.listed("west")) == 1


def test_an_unchanged_list_is_not_sent_again(world):
    world.see("north east")
    world.exchange()
    world.see("north", attack(count=900))
    assert world.exchange()[0].flows == 1050
    assert list(map(kind_of, world.taps["west"].heard)).count("Publish") == 1


def test_another_site_deals_a_new_key_each_day_and_a_campaign_stays_one(world):
    world.exchange()
    old_key, (first_dealer,) = key_of(world, "west"), dealers(world)
    world.now += 23 * HOUR
    world.see("north east south")
    world.see("north east", attack("203.0.113.1", count=7, last=world.now))
    before = world.exchange()
    assert key_of(world, "west") == old_key
    world.now += HOUR
    after = world.exchange()
    assert key_of(world, "west") != old_key
    assert len({first_dealer, *dealers(world)}) == 2
    assert [one.sites for one in after] == [one.sites for one in before]
    assert not {one.token for one in after} & {one.token for one in before}
    assert {one.address for one in world.listed("north")} == {SCANNER, "203.0.113.1"}


def test_a_revoked_site_loses_the_key_and_its_sightings_stop_counting(world):
    world.see("north east")
    world.exchange()
    federation = world.federation
    party = federation.sites["east"].identity.public
    federation.coordinator.amend(approved(federation, "revoke", party))
    world.exchange()
    assert key_of(world, "north") == key_of(world, "west") != key_of(world, "east")
    assert world.listed() == []


def floods(at, count=5000, hours=0):
    return attack("10.1.0.1", "dos", count, at, hours, "target", peers={"192.0.2.1": 3})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("incidents", "surged"),
    [
        ({"north": floods(NOON), "east": floods(NOON), "south": floods(NOON - HOUR)}, True),
        ({"north": floods(NOON), "east": floods(NOON), "south": floods(NOON - 2 * HOUR)}, False),
        ({"north": floods(NOON), "east": floods(NOON), "south": floods(NOON, 99)}, False),
        (dict.fromkeys(SITES, floods(NOON, 240_000, hours=23)), False),
    ],
    ids=["at once", "hours apart", "too small", "as usual"],
)
def test_a_family_that_surges_at_three_sites_is_a_campaign_and_lists_nothing(world, incidents, surged):
    for site, one in incidents.items():
        world.see(site, one)
    world.exchange()
    found = [(one.title, one.flows, one.first, one.last) for one in world.exchange()]
    assert found == [("Denial of service surging at 3 sites", 15_000, hour(11), hour(13))] * surged
    assert world.listed() == []

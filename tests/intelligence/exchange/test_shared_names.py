"""Sightings and vouches by name and by TLS client, from the sites' logs to another site's incidents."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedids.deployment.response import open_responder
from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.peers.vouches import VOUCHES_FILE, Vouch, Vouched, Vouches
from fedids.federation.messages import Message, kind_of
from fedids.intelligence.allowlist import allow
from fedids.intelligence.exchange.listings import Indicator, IndicatorFeed
from fedids.intelligence.exchange.messages import Publish, Sightings
from fedids.intelligence.exchange.sharing import Sharing
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.exchange.tokens import TokenOpening
from fedids.intelligence.exports import to_nftables, to_stix
from fedids.intelligence.gain_report import read_gain
from fedids.intelligence.indicators import read_exports
from fedids.intelligence.verdicts import give_verdict
from tests.detection.office import HOST, clock, vendor_domain
from tests.intelligence.calls import (
    BROWSER,
    CLIENT,
    ELSEWHERE,
    LATER,
    NAME,
    WEEK,
    Logs,
    all_week,
    in_common_use,
    infect,
    outline,
    ranked_domain,
)
from tests.intelligence.exchange.test_guards import witness
from tests.intelligence.support import HOUR, NOON, files_in, refusal, spellings

pytestmark = pytest.mark.slow


def subjects(world, site="west"):
    return {one.subject for one in world.listed(site)}


def list_by_league(world, subject):
    opening = TokenOpening(subject, bytes(32))
    witnesses = tuple(witness(world, site, opening) for site in ("north", "east"))
    feed = IndicatorFeed(
        key=world.key().id, indicators=(Indicator(token=opening.token, witnesses=witnesses),)
    )
    assert refusal(world, Publish, feed=feed) is None


def test_a_name_that_two_sites_bots_call_names_a_third_sites_host_at_its_first_call(world):
    infect(world)
    (campaign,) = world.exchange()
    assert (campaign.title, subjects(world)) == ("Botnet traffic with one name at 2 sites", {NAME})
    logs = Logs().call([LATER], NAME, ELSEWHERE)
    for number, other in enumerate(["c2.example", "www.c2.example", f"a.{NAME}"]):
        logs.call([LATER], other, f"198.51.100.{number + 1}", host=f"10.0.1.{number + 1}")
    logs.lookups.append((LATER, "10.0.0.25", NAME, "NOERROR", ELSEWHERE))  # a mail filter only asks
    (found,) = logs.at(world, "west")
    assert outline([found]) == [(HOST, "indicator", "medium")]
    assert found.notes == (f"the domain {NAME} is listed: east and north reported it (botnet).",)
    with open_responder(world.state("west")) as responder:
        responder.refresh()
        assert responder.actions() == []
    carried = [message for tap in world.taps.values() for message in (*tap.heard, *tap.said)]
    everything = b"".join([*carried, *files_in(world.centre)])
    assert not any(form in everything for form in spellings(NAME.encode()))


@pytest.mark.parametrize("plain", [False, True], ids=["server name", "Host header"])
@pytest.mark.parametrize("asked", [False, "other.c2.example"], ids=["no lookup", "another name's lookup"])
def test_a_claimed_name_is_not_shared_even_after_a_verdict(world, asked, plain):
    for number, site in enumerate(["north", "east"]):
        logs = Logs().bot(address=f"203.0.113.{20 + number}", asked=asked, plain=plain)
        logs.lookups.append((-1, HOST, NAME, "NOERROR", ELSEWHERE))  # its true address is another one
        logs.lookups.append((-1, "10.0.0.8", NAME, "NOERROR", f"203.0.113.{20 + number}"))
        (found,) = logs.at(world, site)
        assert found.evidence[0].name == NAME
        give_verdict(world.state(site), found.id, "true")
    assert (world.exchange(), list(world.openings("north"))) == ([], ["203.0.113.20"])


def test_many_names_of_one_domain_do_not_share_the_domain(world):
    logs = Logs()
    for number, at in enumerate(clock(100, 3, 0.1)):
        logs.call([at], f"n{number}.c2.example", "203.0.113.20", port=4444)
    assert "c2.example" in {item.name for one in logs.at(world, "north") for item in one.evidence}
    world.exchange()
    assert list(world.openings("north")) == ["203.0.113.20"]


def test_a_well_known_or_allowed_name_is_not_reported(world):
    (found,) = Logs().bot(vendor_domain()).at(world, "north")
    give_verdict(world.state("north"), found.id, "true")
    infect(world, "east", client=CLIENT)
    allow(world.state("east"), "*.c2.example")
    world.exchange()
    assert [one for site in ("north", "east") for one in world.openings(site) if " " in one] == []


def test_a_league_names_no_host_by_listing_a_known_or_established_name(world):
    in_common_use().at(world, "west")
    world.exchange()
    for day, (name, expected) in enumerate(
        [(vendor_domain(), []), (ranked_domain(), ["low"]), (NAME, ["low"])]
    ):
        list_by_league(world, f"name {name}")
        found = Logs().call([LATER + 3 * HOUR * day], name, ELSEWHERE).at(world, "west")
        assert outline(found) == [(HOST, "lead", severity) for severity in expected]


def test_names_are_exported_as_stix_and_never_to_a_firewall(world):
    infect(world, "north east south", client=CLIENT)
    world.exchange()
    exported, now = read_exports(world.state("west"), world.now), datetime.fromtimestamp(world.now, UTC)
    patterns = [one.get("pattern") for one in json.loads(to_stix(exported, now))["objects"]]
    assert patterns == [None, f"[domain-name:value = '{NAME}']"]
    assert "add element" not in to_nftables(exported, now)


@pytest.mark.parametrize(("alerts", "severity"), [(False, "low"), (True, "medium")])
def test_a_listed_client_is_a_lead_and_only_with_a_doubtful_peer(world, alerts, severity):
    world.sharing["west"] = Sharing(client_alerts=alerts)
    for number, site in enumerate(["north", "east"]):
        Logs().bot(f"c2.{site}.example", f"203.0.113.{20 + number}", client=CLIENT).at(world, site)
    assert [one.title for one in world.exchange()] == ["Botnet traffic with one TLS client at 2 sites"]
    logs = Logs().call([LATER + n**2 for n in range(150)], "third.example", ELSEWHERE, client=CLIENT)
    leads = [one for one in logs.at(world, "west") if one.family == "lead"]
    assert outline(leads) == [(HOST, "lead", severity)]
    assert f"TLS client {CLIENT} is listed: east and north" in leads[0].summary
    # Once a host here has reached a known name with it, it is a browser's or a library's.
    logs = Logs().call([2 * LATER], vendor_domain(), "198.51.100.1", host="10.0.0.8", client=CLIENT)
    logs.call([2 * LATER + 9], "blog.example", "198.51.100.2", host="10.0.0.9", client=CLIENT)
    assert logs.at(world, "west") == []


def test_a_browsers_fingerprint_is_not_reported(world):
    for site in ("north", "east"):
        logs = (
            Logs()
            .bot(client=BROWSER)
            .call([4 * HOUR], vendor_domain(), ELSEWHERE, host="10.0.0.8", client=BROWSER)
        )
        assert logs.at(world, site)[0].evidence[0].client == BROWSER
    world.exchange()
    assert subjects(world) == {NAME, "203.0.113.13"}


def test_what_two_sites_have_used_for_a_week_lowers_a_poller_and_outweighs_a_listed_client(world):
    for site in ("north", "east"):
        world.sharing[site] = Sharing(vouch=True)
        assert Logs().call(all_week(), NAME, ELSEWHERE, client=CLIENT).at(world, site) == []
    for number, site in enumerate(["south", "west"]):
        Logs().bot(f"c2.{site}.example", f"203.0.113.{20 + number}", client=CLIENT).at(world, site)
    assert len(world.exchange()) == 1
    assert subjects(world) == set()

    hosts = {
        "10.0.1.1": {},
        "10.0.1.2": {"asked": False},
        "10.0.1.3": {"name": "other.c2.example"},
    }
    logs = Logs()
    for number, (host, options) in enumerate(hosts.items()):
        logs.bot(address=f"192.0.2.{number + 1}", host=host, start=9 * HOUR, **options)
    found = {one.host: one for one in logs.at(world, "west") if one.host in hosts}
    lowered, forged, sibling = (SEVERITIES.index(found[host].severity) for host in hosts)
    assert lowered + 1 == forged == sibling
    assert "one step lower because it is established at east and north" in found["10.0.1.1"].summary
    assert read_gain(world.state("west")).lowered == 1


def test_a_name_with_a_finding_is_vouched_for_only_once_an_analyst_has_cleared_it(world):
    world.sharing["north"] = Sharing(vouch=True)
    found = Logs().call(clock(300, 8 * 24, 0.1, -WEEK - 12 * HOUR), NAME, ELSEWHERE).at(world, "north")
    world.exchange()
    assert world.openings("north") == {}
    give_verdict(world.state("north"), found[0].id, "false")
    world.exchange()
    assert f"ordinary name {NAME}" in world.openings("north")
    give_verdict(world.state("north"), found[1].id, "true")
    world.lies["north", Sightings] = lambda _, honest: reports.append(honest) or honest
    reports = []
    world.exchange()
    assert reports[0].vouches == {}


def vouch(state, *others, **subject):
    terms = {
        "established": ("east", "north"),
        "cleared": (),
        "expires": datetime.fromtimestamp(NOON + WEEK, UTC),
    }
    Vouched(services=tuple(Vouch(**one, **terms) for one in others or [subject])).write(state / VOUCHES_FILE)


def test_a_vouch_for_a_client_cancels_only_its_rarity(world):
    logs = Logs().bot(client=CLIENT)
    for number in range(6):
        logs.call([number], vendor_domain(), ELSEWHERE, host=f"10.0.1.{number + 1}", client=BROWSER)
    vouch(world.state("west"), client=CLIENT)
    (plain,), (lowered,) = (logs.at(world, site) for site in ("south", "west"))
    assert plain.strongest - lowered.strongest == plain.evidence[0].parts["rare_client"] == 0.25


def test_no_vouch_hides_a_listed_name_or_excuses_a_false_one(world):
    infect(world)
    world.exchange()
    vouch(world.state("west"), name=NAME)
    assert "high" in [one.severity for one in Logs().bot().at(world, "west") if one.family == "botnet"]

    logs = Logs().bot(vendor_domain(), asked="cdn.c2.example", plain=True)
    for number in range(8):
        logs.call([number - 900], vendor_domain(), f"192.0.2.{number + 1}")
    vouch(world.state("south"), address="203.0.113.13", port=4444)
    (found,) = logs.at(world, "south")
    assert ("false_name" in found.evidence[0].parts, found.evidence[0].unvouched) == (True, None)


def test_one_member_cannot_vouch_alone_or_turn_a_sighting_into_a_vouch(world):
    infect(world, "north")
    for site in ("east", "south"):
        (found,) = Logs().bot().at(world, site)
    give_verdict(world.state("south"), found.id, "false")
    world.sharing["south"] = Sharing(vouch=True)

    def also_as_vouches(_, honest):
        copied = {one.token: one.witness("east") for one in honest.sightings}
        return honest.model_copy(update={"vouches": copied})

    world.lies["east", Sightings] = also_as_vouches
    world.exchange()
    assert (Vouches(world.state("west")).of_name(NAME, world.now), subjects(world)) == (None, {NAME})


@pytest.mark.parametrize(
    "text",
    [
        "name *.c2.example",
        "name C2.example",
        "name com",
        "name 203.0.113.5",
        "client x",
        "203.0.113.5 443",
        "::FFFF:203.0.113.5",
        f"ordinary name {NAME}",
        "name a'].example",
    ],
)
def test_another_sites_subject_counts_only_in_its_one_spelling(text):
    assert Subject.read(text) is None


@settings(derandomize=True, max_examples=200)
@given(
    st.sampled_from(["address", "name", "client"]),
    st.text() | st.ip_addresses().map(str) | st.from_regex(r"[a-fA-F0-9.-]{1,120}", fullmatch=True),
    st.booleans(),
)
def test_every_subject_is_read_as_it_was_spelt_and_fits_its_seal(kind, text, vouched):
    if subject := Subject.of(kind, text, 443 if vouched else None):
        canonical_text = subject.canonical(vouched=vouched)
        assert (Subject.read(canonical_text, vouched=vouched), len(canonical_text) <= 128) == (subject, True)
        assert Subject.read(canonical_text, vouched=not vouched) is None


def suspect(world, sites="north east"):
    """Calls by the clock to a web port are a medium finding."""
    logs = Logs().bot(port=443, client=CLIENT)
    found = [one for site in sites.split() for one in logs.at(world, site)]
    assert {one.severity for one in found} == {"medium"}
    return found


def test_medium_findings_at_two_sites_make_a_name_a_lead_and_verdicts_make_it_a_listing(world):
    world.sharing["west"] = Sharing(export_witnesses=2)
    found = suspect(world)
    world.exchange()
    assert (subjects(world), read_exports(world.state("west"), world.now)) == ({NAME}, [])
    first = Logs().call([LATER], NAME, ELSEWHERE).at(world, "west")
    assert outline(first) == [(HOST, "lead", "medium")]
    assert f"{NAME} is suspected: east and north" in first[0].summary
    assert [one.source for one in read_gain(world.state("west")).hosts] == ["listing"]
    later = Logs().bot(port=443, start=LATER + 100).at(world, "west")
    assert {(one.family, one.severity) for one in later} == {("lead", "medium"), ("botnet", "medium")}
    for site, one in zip(["north", "east"], found, strict=True):
        assert read_exports(world.state("west"), world.now) == []
        give_verdict(world.state(site), one.id, "true")
        world.exchange()
    assert {one.subject for one in read_exports(world.state("west"), world.now)} == {NAME, "203.0.113.13"}


def test_a_poller_that_other_sites_have_cleared_is_not_suspected(world):
    found = suspect(world, "north east south west")
    for site, one in zip(["south", "west"], found[2:], strict=True):
        world.sharing[site] = Sharing(vouch=True)
        give_verdict(world.state(site), one.id, "false")
    assert (len(world.exchange()), subjects(world, "north")) == (1, set())


def test_the_coordinator_cannot_make_a_weak_sighting_strong(world):
    suspect(world)
    world.exchange()
    (sent,) = (one for one in world.taps["west"].heard if kind_of(one) == "Publish")
    feed = Message.from_bytes(sent).signed.read(Publish).feed
    assert refusal(world, Publish, feed=feed) is None
    (listed,) = feed.indicators
    witnesses = tuple(one.model_copy(update={"weak": False}) for one in listed.witnesses)
    forged = feed.model_copy(update={"indicators": (Indicator(token=listed.token, witnesses=witnesses),)})
    assert "signature" in refusal(world, Publish, feed=forged)

"""From logs to the manual's policy: whose addresses and names an infected host's incident gets blocked."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from fedids.detection.run import detect
from fedids.intelligence.allowlist import allow
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    browsing,
    clock,
    vendor_domain,
    write_claims,
    write_conns,
    write_lookups,
)
from tests.detection.support import DAY, HOUR
from tests.intelligence.calls import Logs
from tests.outputs.made_up import incident, looked_up
from tests.outputs.response.test_decisions import SITE_TOML
from tests.paths import ROOT

POLICY = re.search(r"```toml\n(.*?)```", (ROOT / "docs/response.md").read_text(), re.DOTALL)[1]
NAME, POLLED = "c2.unheard-of.example", "192.0.2.44"


def outcome(rig, logs, policy=POLICY):
    """The state of each action after three hours of an office, except for isolations."""
    folder = rig.folder.parent / "logs"
    write_conns(folder / "conn.log", [*browsing(3), *logs.conns])
    if logs.claims:
        write_claims(folder / "claims.log", logs.claims)
    if logs.lookups:
        write_lookups(folder / "dns.log", sorted(logs.lookups))
    detect(None, folder, state=rig.folder, home=["10.0.0.0/8"])
    rig.responder.clock = lambda: datetime.fromtimestamp(DAY + 4 * HOUR, UTC)
    rig.policy(policy)
    return {address: state for address, state in rig.states().items() if not address.startswith("10.")}


def confirm(rig):
    (found,) = (one for one in rig.store.incidents() if one.host == HOST and one.family == "botnet")
    rig.store.set_verdict(found.id, "true")
    rig.responder.refresh()
    return found


def test_of_an_infected_hosts_peers_only_the_attacker_is_named(rig):
    logs = Logs().bot().call(clock(300, 3), vendor_domain(), "192.0.2.99")
    logs.call(clock(300, 3), "status.a-small-shop.example", POLLED)
    assert outcome(rig, logs) == {SERVER: "active", logs.lookups[0][2]: "proposed"}
    strengths = {one.peer: one.strength for one in confirm(rig).evidence}
    assert strengths["192.0.2.99"] < 1 <= strengths[POLLED] < 2
    assert (rig.action(POLLED).state, rig.responder.actions(address="192.0.2.99")) == ("proposed", [])
    assert [POLLED in rig.action(one).reason for one in (POLLED, SERVER)] == [True, False]
    assert SERVER not in rig.action(POLLED).reason
    assert "only medium" in " ".join(rig.action(POLLED).cautions)


def test_a_listed_peer_raises_no_other_peer_of_its_incident(rig):
    listed, poller = incident(HOST, SERVER), incident(HOST, POLLED)
    found = replace(
        listed, evidence=poller.evidence + listed.evidence, notes=(f"{SERVER} is listed in feed",)
    )
    rig.policy(POLICY)
    assert rig.add(found) == {HOST: "proposed", SERVER: "active"}


def test_a_peer_that_is_only_one_of_a_rotation_is_left_to_a_person(rig):
    found = incident(HOST, POLLED, weight=2.5)
    (beacon,) = found.evidence
    rotation = replace(beacon, detector="rotation", strength=2.5, peer=None, ends={POLLED: 9, SERVER: 9})
    rig.policy(POLICY)
    assert rig.add(replace(found, evidence=(rotation, beacon))) == dict.fromkeys(
        (HOST, POLLED, SERVER), "proposed"
    )
    assert "several addresses together" in " ".join(rig.action(POLLED).cautions)


def test_a_finding_that_was_judged_false_before_proposes_nothing_though_its_peer_is_listed(rig):
    found = incident(HOST, SERVER, notes=(f"{POLLED} is listed in feed",), weight=1.0)
    excused = replace(found.evidence[0], peer=POLLED, strength=0.0, excused=2.0)
    assert rig.add(replace(found, evidence=(*found.evidence, excused), peers={SERVER: 9, POLLED: 9})) == {
        HOST: "proposed"
    }


def test_a_medium_peer_is_not_blocked_for_what_its_host_does_elsewhere(rig):
    rig.policy(POLICY)
    assert rig.add(incident(HOST, POLLED, weight=2.0)) == {HOST: "proposed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("others", "caution"),
    [
        ([Conn(n, "10.0.0.53", SERVER, 53, 70, 200, proto="udp") for n in range(3)], "DNS queries"),
        ([Conn(60 * n, SERVER, f"10.0.1.{n}") for n in range(1, 11)], "a client"),
    ],
    ids=["upstream resolver", "client of home servers"],
)
def test_an_address_that_works_for_the_site_is_proposed_only_after_a_true_verdict(others, caution, rig):
    logs = Logs().bot(asked=False)
    logs.conns += others
    assert outcome(rig, logs) == {}
    confirm(rig)
    assert rig.action(SERVER).state == "proposed"
    assert caution in " ".join(rig.action(SERVER).cautions)


def test_scanning_and_guessing_passwords_on_many_servers_does_not_make_a_client(rig):
    logs = Logs()
    logs.conns = [Conn(3 * n, SERVER, f"10.0.1.{n % 4 + 1}", 22, 1500, 3000) for n in range(2400)]
    logs.conns += [Conn(n, SERVER, f"10.0.1.{n}", 80, 200, 120) for n in range(1, 11)]
    assert outcome(rig, logs) == {SERVER: "active"}


@pytest.mark.slow
@pytest.mark.parametrize("asked", [True, False], ids=["looked up", "server name only"])
def test_an_address_that_also_serves_a_well_known_name_is_left_to_a_person(asked, rig):
    logs = Logs().bot(NAME, asked=asked).call([500], vendor_domain(), SERVER, host="10.0.0.9", asked=asked)
    states = outcome(rig, logs, POLICY.replace("names = false", "names = true"))
    assert states == {SERVER: "proposed"} | ({NAME: "active"} if asked else {})
    assert "well-known names" in " ".join(rig.action(SERVER).cautions)


def test_an_address_that_other_hosts_reach_under_another_name_is_left_to_a_person(rig):
    logs = Logs().bot(NAME).call([500], "www.supplier.example", SERVER, host="10.0.0.9")
    assert outcome(rig, logs)[SERVER] == "proposed"
    assert "different names" in " ".join(rig.action(SERVER).cautions)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, "another.unheard-of.example"], ids=["no lookup", "another name's"])
def test_a_name_that_the_host_only_claims_is_not_proposed(asked, rig):
    assert outcome(rig, Logs().bot(NAME, asked=asked)) == {SERVER: "active"}


def test_a_well_known_name_is_never_proposed_even_for_a_true_incident(rig):
    outcome(rig, Logs().bot(vendor_domain()).bot(NAME, POLLED))
    confirm(rig)
    assert [one.address for one in rig.responder.actions() if one.kind == "block-name"] == [NAME]


def test_neither_an_allowed_name_nor_the_coordinators_is_blocked(rig, monkeypatch):
    monkeypatch.setattr("fedids.deployment.response._resolve", lambda *_: ())
    (rig.folder.parent / "site.toml").write_text(SITE_TOML.read_text())
    states = rig.add(looked_up(HOST, NAME), looked_up(HOST, "ops.example.net", POLLED))
    assert (states[NAME], "ops.example.net" in states) == ("proposed", False)
    rig.responder.approve(rig.action(NAME).id, "ana")
    allow(rig.folder, "*.unheard-of.example")
    assert rig.states()[NAME] == "ended"


@pytest.mark.parametrize("host", ["10.0.7.0/24", "02:00:5e:00:53:0a", "anna-pc"])
def test_a_host_without_an_address_is_not_isolated_and_its_attacker_is_blocked(host, rig):
    rig.policy(POLICY)
    assert rig.add(incident(host, home=True)) == {SERVER: "active"}

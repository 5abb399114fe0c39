from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.addresses import require_network
from fedids.core.errors import FedidsError
from fedids.deployment import response
from fedids.detection.incidents.families import KINDS
from fedids.detection.run import detect
from fedids.intelligence.allowlist import allow
from fedids.intelligence.exemptions import NEVER_OUTSIDE
from fedids.intelligence.indicators import Listed
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.policy import read_policy
from fedids.outputs.response.proposals import proposals_of
from fedids.outputs.response.replay import replay
from tests.detection.support import flow, write_log
from tests.outputs.made_up import incident
from tests.paths import STORED

BOT, SERVER, OUTSIDER = "10.0.7.7", "10.0.0.22", "203.0.113.13"
POLICY = '[[approve]]\nfamilies = ["Botnet", "brute-force"]\nhours = 2\n'
SITE_TOML = STORED / "federation-1/north/site.toml"


def guesser(address=OUTSIDER, server=SERVER, **changes):
    return incident(address, server, "brute-force", **changes)


@pytest.fixture
def listed(monkeypatch, rig):
    """The federation's listings, which intelligence's own tests make in earnest."""
    sites = {}

    def read(_):
        return [
            Listed("", ("scan",), ("site",) * n, rig.now(), rig.now(), address)
            for address, n in sites.items()
        ]

    monkeypatch.setattr(response, "read_exports", read)
    return sites


@pytest.mark.slow
@pytest.mark.parametrize(
    ("found", "titles"),
    [
        (incident(BOT), {f"Isolate {BOT}", f"Block {OUTSIDER}"}),
        (incident(BOT, severity="medium"), set()),
        (incident(BOT, family="dos"), {f"Isolate {BOT}"}),
        (incident(BOT, family="indicator", severity="medium"), {f"Block {OUTSIDER}"}),
        (incident(BOT, evidence=()), {f"Isolate {BOT}", f"Block {OUTSIDER}"}),
        (incident(BOT, None, peers={f"192.0.2.{n}": 1 for n in range(20)}), {f"Isolate {BOT}"}),
        (incident("198.51.100.9", "192.168.1.1"), {"Isolate 198.51.100.9"}),
        (guesser(), {f"Block {OUTSIDER}"}),
        (guesser(f"::ffff:{OUTSIDER}"), {f"Block {OUTSIDER}"}),
        (guesser("2001:DB8::1%x; flush ruleset"), {"Block 2001:db8::1"}),
        (guesser("::ffff:192.168.1.1"), set()),
        (guesser("00:11:22:33:44:55"), set()),
        (incident(SERVER, family="brute-force", role="target"), {f"Block {OUTSIDER}"}),
    ],
)
def test_what_an_incident_proposes(found, titles, rig):
    assert set(rig.add(found).values()) <= {"proposed"}
    assert {action.title for action in rig.responder.actions()} == titles


@given(
    ends=st.tuples(*[st.ip_addresses() | st.one_of([st.ip_addresses(network=n) for n in NEVER_OUTSIDE])] * 2),
    family=st.sampled_from(list(KINDS)),
    role=st.sampled_from(["source", "target", "many"]),
)
def test_no_incident_proposes_to_block_an_internal_address(ends, family, role):
    site = SiteAddresses(tuple(map(require_network, NEVER_OUTSIDE)))
    for proposal in proposals_of(incident(*map(str, ends), family, role=role), site):
        address = require_network(proposal.address).network_address
        assert any(address in network for network in site.internal) == (proposal.kind == "isolate")


def test_a_block_expires_and_is_proposed_again_only_if_the_traffic_goes_on(rig):
    first = guesser()
    rig.add(first, guesser(server="10.0.0.23"))
    [action] = rig.responder.actions()
    rig.responder.approve(action.id, "ana", "seen in auth.log", hours=1)
    rig.wait(minutes=59)
    assert rig.states() == {OUTSIDER: "active"}
    rig.wait(minutes=2)
    assert rig.add(first) == {OUTSIDER: "ended"}
    history = rig.action(OUTSIDER).history
    assert [(one.event, one.author) for one in history] == [
        ("proposed", "fedids"),
        ("approved", "ana"),
        ("expired", "fedids"),
    ]
    assert (history[1].reason, history[2].time - history[1].time) == ("seen in auth.log", timedelta(hours=1))
    assert rig.add(replace(first, last=rig.now())) == {OUTSIDER: "proposed"}
    rig.wait(days=8)
    assert rig.states() == {OUTSIDER: "ended"}


def test_what_a_person_has_undone_does_not_come_back_by_itself(rig):
    rig.policy(POLICY)
    assert rig.add(guesser()) == {OUTSIDER: "active"}
    undone = rig.responder.undo(rig.action(OUTSIDER).id, "ana")
    assert rig.add(guesser(last=rig.now())) == {OUTSIDER: "ended"}
    assert rig.add(guesser(server="10.0.0.23")) == {OUTSIDER: "proposed"}
    with pytest.raises(FedidsError, match="has ended: undone"):
        rig.responder.approve(undone.id, "ana")


def test_a_false_verdict_withdraws_and_taking_it_back_proposes_again(rig):
    rig.policy(POLICY)
    bot = incident(BOT)
    assert rig.add(bot) == {BOT: "proposed", OUTSIDER: "active"}
    rig.store.set_verdict(bot.id, "false")
    assert rig.add(bot) == {BOT: "ended", OUTSIDER: "ended"}
    rig.store.set_verdict(bot.id, None)
    assert rig.states() == {BOT: "proposed", OUTSIDER: "proposed"}


def test_after_a_false_verdict_the_block_rests_on_the_other_incident(rig):
    rig.policy(POLICY)
    first, second = guesser(), guesser(server="10.0.0.23")
    rig.add(first, second)
    rig.store.set_verdict(first.id, "false")
    assert (rig.states(), rig.action(OUTSIDER).incident) == ({OUTSIDER: "active"}, second.id)


def test_the_allowlist_ends_a_block_and_prevents_the_next(rig):
    rig.policy(POLICY)
    rig.add(guesser())
    allow(rig.folder, "203.0.113.0/24")
    assert rig.add(guesser("203.0.113.14")) == {OUTSIDER: "ended"}
    assert "allowlist" in rig.action(OUTSIDER).history[-1].reason


def test_the_coordinator_and_the_sites_own_ranges_are_never_blocked(rig):
    settings = (
        SITE_TOML.read_text()
        .replace("ops.example.net", OUTSIDER)
        .replace("own = []", 'own = ["192.0.2.0/24"]')
    )
    (rig.folder.parent / "site.toml").write_text(settings)
    assert rig.add(guesser(), guesser("192.0.2.1"), guesser("203.0.113.14")) == {"203.0.113.14": "proposed"}


def test_a_site_that_has_not_chosen_its_epsilon_still_proposes(rig, monkeypatch):
    monkeypatch.setattr(response, "_resolve", lambda *_: (require_network("192.0.2.200"),))
    lines = [line for line in SITE_TOML.read_text().splitlines() if not line.startswith("epsilon")]
    assert len(lines) < len(SITE_TOML.read_text().splitlines())
    (rig.folder.parent / "site.toml").write_text("\n".join(lines))
    assert rig.add(guesser()) == {OUTSIDER: "proposed"}


def test_the_policy_waits_while_the_coordinators_address_is_unknown(rig, monkeypatch):
    monkeypatch.setattr(response, "_resolve", lambda *_: ())
    (rig.folder.parent / "site.toml").write_text(SITE_TOML.read_text())
    rig.policy(POLICY)
    rig.store.save(guesser())
    assert "does not resolve" in rig.responder.refresh()
    assert rig.action(OUTSIDER).state == "proposed"


@pytest.mark.slow
@pytest.mark.parametrize(
    "found",
    [
        [guesser(completed=False)],
        [guesser(evidence=())],
        [guesser(server="192.0.2.1")],
        [incident(OUTSIDER, SERVER, "exploit")],
        [incident(BOT, users=3)],
        [incident(BOT, port=53)],
        [incident(OUTSIDER, BOT, role="target")],
        [incident(BOT, users=40, severity="low"), guesser()],
        [guesser(last=guesser().last - timedelta(hours=3))],
    ],
    ids=[
        "forgeable",
        "no evidence",
        "transit",
        "family",
        "popular",
        "resolver",
        "many sources",
        "popular before",
        "old",
    ],
)
def test_what_the_policy_leaves_to_a_person(found, rig):
    rig.policy(POLICY)
    states = rig.add(*found, guesser("203.0.113.99", users=50))
    assert (states.pop("203.0.113.99"), OUTSIDER in states, set(states.values())) == (
        "active",
        True,
        {"proposed"},
    )
    assert rig.responder.approve(rig.action(OUTSIDER).id, "policy").history[-1].author == "user policy"


def test_the_policy_spares_a_source_that_many_hosts_use_on_another_port(rig, tmp_path):
    log = write_log(tmp_path / "conn.log", [flow(n, f"10.0.0.{n}", OUTSIDER, 8443) for n in range(1, 5)])
    detect(None, log, state=rig.folder)
    rig.policy(POLICY)
    assert rig.add(guesser(), guesser("192.0.2.1")) == {OUTSIDER: "proposed", "192.0.2.1": "active"}
    assert rig.action(OUTSIDER).cautions == ("Many hosts use it.",)
    matches = replay(read_policy(rig.folder), rig.store, rig.responder.site())
    assert {one.address: one.obstacle for one in matches} == {
        OUTSIDER: "Many hosts use it.",
        "192.0.2.1": None,
    }


def test_a_listing_proposes_and_a_rule_may_ask_for_witnesses(rig, listed):
    rig.policy(POLICY + 'witnesses = 3\nseverity = "medium"')
    listed.update({OUTSIDER: 3, "203.0.113.14": 2})
    assert rig.states() == {OUTSIDER: "proposed", "203.0.113.14": "proposed"}
    assert rig.add(*(guesser(one, severity="medium") for one in listed)) == {
        OUTSIDER: "active",
        "203.0.113.14": "proposed",
    }
    rig.responder.undo(rig.action("203.0.113.14").id, "ana")
    rig.store.set_verdict(guesser().id, "false")
    assert rig.states() == {OUTSIDER: "active", "203.0.113.14": "ended"}
    assert [(one.incident, bool(one.lost)) for one in rig.action(OUTSIDER).grounds] == [
        (None, False),
        (guesser().id, True),
    ]
    del listed[OUTSIDER]
    assert set(rig.states().values()) == {"ended"}


def test_a_listing_that_lapses_takes_its_proposal_but_not_a_persons_approval(rig, listed):
    listed.update({OUTSIDER: 3, "203.0.113.14": 3})
    rig.states()
    rig.responder.approve(rig.action(OUTSIDER).id, "ana", hours=720)
    listed.clear()
    assert rig.states() == {OUTSIDER: "active", "203.0.113.14": "ended"}
    listed["203.0.113.14"] = 3
    assert rig.states() == {OUTSIDER: "active", "203.0.113.14": "proposed"}


def test_the_cap_holds_across_restarts_and_edits_and_a_replay_foresees_it(rig):
    many = [guesser(f"203.0.113.{n}") for n in range(5)]
    rig.policy("blocks_per_hour = 2\n" + POLICY)
    rig.add(*many)
    outcomes = replay(read_policy(rig.folder), rig.store, rig.responder.site())
    assert [one.obstacle and "cap" in one.obstacle for one in outcomes] == [None, None, True, True, True]
    rig.policy("blocks_per_hour = 2\n" + POLICY + 'severity = "low"')
    with response.open_responder(rig.folder) as restarted:
        restarted.refresh()
        assert restarted.counts() == {"active": 2, "proposed": 3, "ended": 0}
    rig.wait(minutes=61)
    assert rig.add(guesser())[OUTSIDER] == "active"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("response.toml", POLICY.replace("Botnet", "botnets"), "there is no 'botnets'"),
        ("response.toml", POLICY + "witness = 3", "witness"),
        ("response.toml", "format_version = 2", "Upgrade"),
        ("allowlist.txt", "203.0.113", "line 1"),
    ],
)
def test_a_bad_file_approves_nothing_and_does_not_prevent_an_undo(name, text, cause, rig):
    rig.policy(POLICY)
    rig.add(guesser())
    (rig.folder / name).write_text(text)
    rig.store.save(guesser("203.0.113.14"))
    assert cause in rig.responder.refresh()
    rig.responder.undo(rig.action(OUTSIDER).id, "ana")
    assert rig.responder.counts()["active"] == 0

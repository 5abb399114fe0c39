"""A false verdict or a suppression covers what was judged, and nothing else. The traffic is synthetic."""

import shutil

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.run import detect
from fedids.detection.settings import Settings
from fedids.detection.store.database import Store
from fedids.intelligence.verdicts import give_verdict, with_verdicts
from tests.command import command
from tests.detection.incidents import judged
from tests.detection.incidents.judged import Site, backup, poller, sweep, tunnel
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    calls,
    clock,
    inside,
    outside,
)
from tests.detection.support import HOUR
from tests.paths import STORED

OTHER = "192.0.2.66"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def spam():
    return [Conn(n * 10, HOST, outside(n), 25) for n in range(100)]


def logins(port):
    return [Conn(n * 5, HOST, inside(n), port, sent=900_000, duration=5) for n in range(60)]


def rotation(first):
    return [Conn(at, HOST, f"{first + n % 20}.7.7.9", 4444) for n, at in enumerate(clock(47, hours=1.7))]


def scanner(address, ports):
    return [one._replace(at=one.at + 10 * n) for n in range(ports) for one in sweep(address, 60, 500 + n)]


def pollers(count):
    return [call for n in range(count) for call in poller(outside(n), 91 + 7 * n)]


GUESSES = calls(at_random(8, hours=0.5), port=22, sent=1500, received=2000)
CHANGES = {
    "another domain": (tunnel("scanner.example"), tunnel("stolen.example")),
    "outside hosts": (sweep(inside, 1200), sweep(outside, 1200)),
    "another range": (sweep(inside, 200), sweep(lambda n: f"10.9.0.{1 + n}", 200)),
    "another port": (sweep(inside, 200), sweep(inside, 200, port=445)),
    "a larger sweep": (sweep(outside, 1200), sweep(outside, 9000)),
    "another peer": (backup(12), backup(12, OTHER)),
    "a larger upload": (backup(12), backup(50)),
    "another beacon": (poller(), poller(OTHER)),
    "a faster beacon": (poller(period=290), poller(period=23)),
    "an upload to a poller's server": (poller(), backup(2, port=4444)),
    "spam": (poller(), spam()),
    "other administrative ports": (logins(22), logins(445)),
    "other servers in turn": (rotation(20), rotation(60)),
    "a scanner of many ports goes outside": (scanner(inside, 40), scanner(outside, 40)),
    "a scanner of some ports gains one": (scanner(inside, 18), scanner(inside, 19)),
    "a fifteenth poller": (pollers(14), pollers(15)),
    "a guess that succeeds": (
        GUESSES,
        [*GUESSES, Conn(1900, HOST, SERVER, 22, 90_000, 400_000, duration=900)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["verdict", "suppression"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_same_traffic_stays_quiet_and_other_traffic_does_not(site, change, how):
    same, other = CHANGES[change]
    (first,) = site.day(*same)
    site.dismiss(first, how)
    assert site.day(*same, after=100 * HOUR) == []
    assert [(one.verdict, one.severity != "low") for one in site.day(*other, after=100 * HOUR)] == [
        (None, True)
    ]


def test_a_sweep_outside_is_not_hidden_behind_the_same_days_larger_one_at_home(site):
    site.dismiss(*site.day(*sweep(inside, 1200)))
    (reopened,) = site.day(*sweep(outside, 100), after=HOUR)
    assert "it now involves 100.128.0.0/9 port 22" in reopened.reopened
    assert [(item.to_home, item.strength) for item in reopened.evidence] == [(False, 1), (True, 0)]


def test_a_judged_finding_counts_for_nothing_beside_a_new_one(site):
    site.dismiss(*site.day(*backup(12)))
    small = backup(0.2, OTHER)
    (mixed,) = site.day(*backup(12), *small)
    assert mixed.severity == "low"
    assert [(item.peer, bool(item.excused)) for item in mixed.evidence] == [(OTHER, False), (SERVER, True)]
    give_verdict(site.state, mixed.id, "true")
    rows = with_verdicts(judged.NO_ROWS, site.state).filter(label="infiltration")
    assert set(rows["dst_ip"]) <= {OTHER}
    assert site.day(*backup(12)) == []


def test_a_poller_stays_false_though_it_gains_strength_by_going_on(site):
    (first,) = site.day(*poller(period=170))
    site.dismiss(first)
    assert site.day(*poller(period=170)) == []
    assert (first.severity, site.incidents[0].evidence[0].strength) == ("medium", 2)


@pytest.mark.slow
def test_two_verdicts_on_one_host_cover_a_day_with_both(site):
    for server in (SERVER, OTHER):
        site.dismiss(*site.day(*backup(12, server)))
    assert site.day(*backup(12), *backup(12, OTHER)) == []


@pytest.mark.slow
@pytest.mark.parametrize(("day", "verdict"), [(0, None), (1, "true")])
def test_a_verdict_that_is_taken_back_on_any_day_covers_no_later_one(site, day, verdict):
    days = site.day(*backup(12))
    site.dismiss(*days)
    for _ in range(2):
        site.day(*backup(12))
        days += site.incidents
    give_verdict(site.state, days[day].id, verdict)
    with Store(site.state) as store:
        assert (days[2].verdict, store.incident(days[2].id).verdict) == ("false", None)
    assert len(site.day(*backup(12))) == 1


def test_an_incidents_suppression_covers_all_its_findings(site):
    servers = ["203.0.113.13", "192.0.2.66", "198.51.100.4", "198.19.7.7"]
    turns = [Conn(at, HOST, servers[n % 4], 4444) for n, at in enumerate(clock(47, hours=2))]
    (first,) = site.day(*turns)
    assert {item.detector for item in first.evidence} == {"beacon", "rotation"}
    site.dismiss(first, "suppression")
    assert site.day(*turns) == []


def generated(suffix):
    return [(at, HOST, f"x{n * 7919**3:x}.{suffix}", "NXDOMAIN") for n, at in enumerate(at_random(12, 1))]


def flood(port):
    return [Conn(n / 50, outside(n), "10.0.0.80", port, state="S0") for n in range(3000)]


@pytest.mark.slow
@pytest.mark.parametrize(("same", "other"), [(generated("com"), generated("ru")), (flood(80), flood(443))])
def test_a_finding_without_one_peer_has_a_narrow_verdict_and_a_rule_that_needs_a_yes(site, same, other):
    def loud(events):
        return [one for one in site.day(*events, *calls([0], OTHER)) if one.severity != "low"]

    (first,) = loud(same)
    with pytest.raises(FedidsError, match="--yes"):
        site.dismiss(first, "suppression")
    site.dismiss(first)
    assert (len(loud(same)), len(loud(other))) == (0, 1)


@pytest.mark.slow
def test_a_verdict_on_one_accounts_login_covers_no_other_account(tmp_path):
    def verdicts(day, account):
        outcomes = [*["Failed"] * 150, "Accepted"]
        lines = (
            f"2024-01-0{day}T01:{n // 30:02}:{2 * n % 60:02}+00:00 web1 sshd[{n}]: {outcome} password "
            f"for {account} from {HOST} port {40000 + n} ssh2\n"
            for n, outcome in enumerate(outcomes)
        )
        (log := tmp_path / f"auth.log.{day}").write_text("".join(lines))
        return {one.id: one.verdict for one in detect(None, log, state=tmp_path / "state").incidents}

    (first,) = verdicts(1, "backup")
    give_verdict(tmp_path / "state", first, "false")
    assert [*verdicts(3, "backup").values(), *verdicts(5, "root").values()] == ["false", None]
    command("suppress", "add", tmp_path / "state", "--incident", first, "--reason", "ours", "--yes")
    assert verdicts(8, "backup") == {}


def test_a_new_peer_in_an_incident_that_was_suppressed_raises_an_alert(site):
    (first,) = site.day(*poller(period=290))
    site.dismiss(first, "suppression")
    (again,) = site.day(*poller(OTHER, period=290), after=4 * HOUR)
    assert (again.id, again.severity, OTHER in again.summary) == (first.id, first.severity, True)


def test_a_suppression_covers_a_rhythm_that_is_much_faster_at_times(site):
    times = [*clock(7, hours=0.3), *clock(97, hours=4, start=0.4 * HOUR)]
    site.dismiss(*site.day(*calls(times, port=4444)), "suppression")
    assert site.day(*calls(times, port=4444), after=100 * HOUR) == []


def test_a_rule_takes_an_ipv4_address_in_its_mapped_form(site):
    site.day(*calls([0]))
    command("suppress", "add", site.state, "--peer", f"::ffff:{SERVER}", "--reason", "ours")
    assert site.day(*poller()) == []


def test_a_suppression_of_one_site_rule_leaves_the_others(tmp_path):
    rules = [{"name": name, "ports": [port]} for name, port in (("Telnet", 23), ("Any login", 23))]
    site = Site(tmp_path, settings=Settings(rules=rules[:1]))
    site.dismiss(*site.day(*calls([0], port=23)), "suppression")
    site.options = {"settings": Settings(rules=rules[::-1])}
    assert [[item.title for item in one.evidence] for one in site.day(*calls([0], port=23))] == [
        ["Any login"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        ("--family", "botnet"),
        ("--port", "443"),
        ("--host", HOST),
        ("--host", HOST, "--port", "443", "--family", "botnet"),
        ("--incident", None, "--family", "botnet"),
    ],
)
def test_a_rule_without_a_peer_needs_a_yes(site, rule):
    (first,) = site.day(*poller())
    add = ("suppress", "add", site.state, "--reason", "ours", *(word or first.id for word in rule))
    with pytest.raises(FedidsError, match=r"names no peer.*--yes"):
        command(*add)
    assert "It needs --yes" in command(*add, "--dry-run")
    with Store(site.state) as store:
        assert store.suppressions() == []
        command(*add, "--yes")
        assert len(store.suppressions()) == 1


def test_what_a_rule_would_have_covered_is_shown_first(site):
    visits = calls([50], src="10.0.0.20", port=4444)
    (first,) = site.day(*poller(), *visits, *calls([9], OTHER))
    flows = len(poller())
    for rule, traffic in {
        ("--incident", first.id): f"{flows} flows from 1 host to 1 peer",
        ("--peer", "203.0.113.0/24"): f"{flows + 1} flows from 2 hosts to 1 peer",
        ("--host", HOST): f"{flows + 1} flows from 1 host to 2 peers",
    }.items():
        shown = command("suppress", "add", site.state, "--reason", "ours", "--dry-run", *rule)
        assert traffic in shown
        assert "covers findings in 1 stored incident" in shown
    shown = command("incidents", "mark", site.state, first.id[:8], "false", "--dry-run")
    assert f"covers: beacon with {SERVER} port 4444, up to " in shown
    with Store(site.state) as store:
        assert Triage(store).history() == []


@pytest.mark.slow
@pytest.mark.parametrize("change", [False, True])
def test_false_verdicts_of_the_last_release_are_narrow(tmp_path, change):
    site = Site(tmp_path)
    shutil.copytree(STORED / "state-2-false", site.state)
    with Store(site.state) as store:
        assert [one.verdict for one in store.incidents()] == ["false"] * 4
        assert [rule.scope for rule in store.suppressions()] == ["botnet flows from 10.0.0.99"]
    site.days = 1
    alerts = site.day(*(judged.CHANGED if change else judged.FIRST_DAY))
    assert len(site.incidents) == 4
    assert len(alerts) == (4 if change else 0)

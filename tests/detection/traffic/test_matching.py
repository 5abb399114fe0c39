"""A new indicator finds the contacts that the detector remembers, each once. The traffic is synthetic."""

from datetime import UTC, datetime, timedelta

import pytest

from fedids.detection.incidents.severity import strength_of
from fedids.detection.incidents.triage.coverage import coverage_of
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.detection.traffic import Traffic
from fedids.intelligence.allowlist import allow, disallow
from fedids.intelligence.feeds.matching import Watchlists
from tests.detection.detectors.test_peers import PROXY, RARE, Site
from tests.detection.ingest.test_tenants import BY_SENSOR, write_stream
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    browsing,
    calls,
    line,
    outside,
    stored,
    write_conns,
)
from tests.detection.support import DAY, HOUR, alerts_in, detecting, until

pytestmark = pytest.mark.slow

TIMES = [HOUR, HOUR + 70, 5 * HOUR]


class Cron:
    """Runs of a detector on one state, with a feed that changes between them."""

    def __init__(self, folder):
        self.folder, self.state, self.feed, self.runs = folder, folder / "state", folder / "feed.txt", 0
        self.feed.write_text("192.0.2.1\n")

    def run(self, conns=(), listing=None, logs=(), **options):
        """Give the run's incidents of listed traffic."""
        if listing:
            self.feed.write_text(f"{listing}\n")
        self.runs += 1
        logs = logs or write_conns(
            self.folder / f"conn.{self.runs}.log", conns or calls([self.runs], outside(99))
        )
        watchlist = Watchlists([self.feed], self.state)
        found = detect(None, logs, state=self.state, watchlist=watchlist, **options).incidents
        return [one for one in found if one.family == "indicator"]


@pytest.fixture
def cron(tmp_path):
    return Cron(tmp_path)


@pytest.mark.parametrize(
    ("peer", "listing"), [(SERVER, SERVER), (SERVER, "203.0.113.0/24"), ("2001:db8::5", "2001:db8::/64")]
)
def test_the_next_run_reports_an_earlier_connection_once(cron, peer, listing):
    host, alerts = "fd00::7" if ":" in peer else HOST, cron.folder / "alerts.jsonl"
    assert cron.run([*browsing(6), *calls(TIMES, peer, host)], to=alerts) == []
    (found,) = cron.run(listing=listing, to=alerts)
    assert (found.host, found.severity, found.count, found.peers) == (host, "medium", 3, {peer: 3})
    assert (found.first.timestamp(), found.last.timestamp()) == (DAY + TIMES[0], DAY + TIMES[-1] + 0.5)
    assert "found afterwards, in the remembered traffic" in found.summary
    assert f"{peer} is listed in feed.txt" in found.summary
    (conversation,) = Traffic(cron.state).search(peer=peer).conversations
    assert (conversation.incident, conversation.flows) == (found.id, 3)
    assert cron.run(to=alerts) == cron.run(listing=f"{listing}\n192.0.2.9", to=alerts) == []
    assert [alert["fedids"]["count"] for alert in alerts_in(alerts)] == [3]


def test_flows_that_matched_live_do_not_count_again(cron):
    cron.run(calls(TIMES[:2]))
    (found,) = cron.run(calls([HOUR + 600, HOUR + 900, HOUR + 999]), SERVER)
    assert (found.count, found.peers, found.first.timestamp()) == (5, {SERVER: 5}, DAY + HOUR)
    assert "2 of them were found afterwards" in found.summary
    assert cron.run(calls([2 * HOUR]), "192.0.2.1") == []
    (grown,) = cron.run(listing=SERVER)
    assert (grown.id, grown.count) == (found.id, 6)


@pytest.mark.parametrize(("period", "severity"), [(1100, "medium"), (700, "high")])
def test_days_of_traffic_are_one_incident_that_weighs_as_one_of_those_days(cron, period, severity):
    conns = calls(at_random(period, 72))
    cron.run(conns)
    (found,) = cron.run(listing=SERVER)
    assert (found.count, found.evidence[0].strength) == (len(conns), strength_of(severity))
    assert cron.run(listing=f"{SERVER}\n192.0.2.9") == []


def test_a_run_without_the_feed_is_made_up_for(cron):
    cron.run(calls([5], outside(1)), SERVER)
    detect(None, write_conns(cron.folder / "unwatched.log", calls(TIMES)), state=cron.state)
    assert [one.count for one in cron.run()] == [3]


def test_a_name_finds_connections_lookups_and_a_proxys_clients(cron):
    site = Site().call(TIMES, server_name=RARE)
    site.lookups.append((60, "10.0.0.8", f"gone.{RARE}", "NXDOMAIN"))
    site.call([90], PROXY, "10.0.0.9", conn={"port": 3128}, method="CONNECT", host=RARE, uri=f"{RARE}:443")
    site.call([90.1], src=PROXY, server_name=RARE)
    logs = list(site.write(cron.folder).values())
    assert cron.run(logs=logs) == []
    found = cron.run(listing="rare.example")
    live = detect(None, logs, watchlist=Watchlists([cron.feed])).incidents

    def outline(incidents):
        return {(one.host, one.evidence[0].detector, *one.peers) for one in incidents}

    assert outline(found) == outline(live)
    assert outline(found) == {
        (HOST, "indicator", SERVER),
        ("10.0.0.8", "listed-lookup"),
        ("10.0.0.9", "indicator", RARE),
    }


def test_the_preview_of_a_rule_for_a_listed_lookup_counts_no_connections(cron):
    site = Site().call(TIMES, "10.0.0.53", conn={"port": 53})
    site.lookups.append((60, HOST, f"gone.{RARE}", "NXDOMAIN"))
    (incident,) = cron.run(logs=list(site.write(cron.folder).values()), listing="rare.example")
    rules = Suppression.of(incident, "our own test", datetime.now(UTC) + timedelta(1))
    with Store(cron.state) as store:
        said = coverage_of(rules, store).traffic
    assert "lookups from 1 host" in said
    assert "flows" not in said


def test_an_inbound_connection_is_found_and_a_refused_one_stays_low(cron):
    cron.run([Conn(9, outside(1), HOST, 22), Conn(9, outside(2), HOST, 23, state="S0")])
    found = cron.run(listing=f"{outside(1)}\n{outside(2)}\n10.0.0.0/8")
    assert {(one.host, one.severity) for one in found} == {(outside(1), "medium"), (outside(2), "low")}


def test_each_tenant_gets_its_own_incident(cron):
    log = write_stream(cron.folder / "conn.log", {"east-1": calls(TIMES), "west-1": calls(TIMES[:1])})
    cron.run(logs=log, settings=BY_SENSOR)
    found = {(one.tenant, one.count, *one.sensors) for one in cron.run(listing=SERVER)}
    assert found == {("east", 3, "east-1"), ("west", 1, "west-1")}


def test_the_allowlist_and_suppressions_hold(cron):
    cron.run([*calls(TIMES), *calls(TIMES, outside(1))])
    allow(cron.state, SERVER, "a partner")
    with Store(cron.state) as store:
        store.suppress(Suppression("known", datetime.now(UTC) + timedelta(1), peer=outside(1)))
    assert cron.run(listing=f"{SERVER}\n{outside(1)}") == []
    assert [one.reason for one in Traffic(cron.state).search(peer=outside(1)).conversations] == ["suppressed"]
    disallow(cron.state, SERVER)
    assert [one.peers for one in cron.run()] == [{SERVER: 3}]
    with Store(cron.state) as store:
        assert [rule.flows for rule in store.suppressions()] == [3]


def test_a_following_detector_shows_its_traffic_and_takes_up_a_new_line(cron):
    log, alerts = write_conns(cron.folder / "conn.log", calls(TIMES[:2])), cron.folder / "alerts.jsonl"
    # Health is reviewed twice in each `--silence`, and indicators with it.
    with detecting(log, "--state", cron.state, "--indicators", cron.feed, "--to", alerts, "--silence", 1):
        until((cron.state / "state.sqlite").exists)
        with log.open("a") as sensor:
            sensor.write(line(Conn(TIMES[2], HOST, SERVER)))
        until(lambda: [one.flows for one in Traffic(cron.state).search(HOST).conversations] == [3])
        cron.feed.write_text(f"{SERVER}\n")
        until(lambda: "found afterwards" in (alerts.read_text() if alerts.exists() else ""))
    assert [one.count for one in stored(cron.state) if one.family == "indicator"] == [3]

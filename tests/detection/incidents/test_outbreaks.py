import json
import re
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pycef
import pytest

from fedids.detection.incidents.outbreaks import OWN_ALERTS, Outbreaks
from fedids.detection.run import detect
from fedids.detection.store import recovery
from fedids.detection.store.database import Store
from fedids.outputs.alerts import FORMATS
from fedids.outputs.delivery import Dispatcher
from fedids.outputs.sinks.syslog import SyslogSink
from tests.detection.support import alerts_in
from tests.outputs.made_up import incident

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


def address(number):
    return f"10.0.{number // 250}.{number % 250 + 1}"


def infected(numbers, **changes):
    return [incident(address(number), **{"home": True, "last": NOON} | changes) for number in numbers]


def leading(incidents, **changes):
    return [replace(one, evidence=(replace(one.evidence[0], **changes),)) for one in incidents]


def record(store, incidents, news=True):
    with store.transaction():
        for one in incidents:
            store.save(one)
            Outbreaks(store).post(one, news=news)


def send(store):
    """Deliver what is due, and return the hosts that had their own alerts, and the shared alerts."""
    alerts = store.waiting(-1)
    store.delivered(alerts)
    return [one.host for one in alerts.values() if one.host], [one for one in alerts.values() if one.hosts]


def test_hosts_past_the_twentieth_share_one_alert_and_keep_their_incidents(store):
    record(store, infected(range(300)))
    own, (shared,) = send(store)
    assert own == [address(n) for n in range(OWN_ALERTS)]
    assert shared.hosts == tuple(address(n) for n in range(OWN_ALERTS, 300))
    assert (shared.count, shared.severity, shared.revision) == (280 * 123, "high", 1)
    assert "300 hosts" in shared.summary
    # Responses are proposed for stored incidents alone.
    assert (store.count(), store.incident(shared.id), len(store.changed_since(0)[0])) == (300, None, 300)


def test_a_run_sends_twenty_alerts_and_one_more_that_lists_the_other_hosts(tmp_path):
    log, out = tmp_path / "conn.json", tmp_path / "alerts.jsonl"
    probe = {"id.orig_p": 50000, "id.resp_p": 23, "proto": "tcp", "conn_state": "S0", "history": "S"}
    probe |= {"orig_pkts": 1, "orig_ip_bytes": 52, "resp_pkts": 0, "resp_ip_bytes": 0}
    with log.open("w") as file:
        for number in range(30 * 80):
            ends = {
                "id.orig_h": address(number % 30),
                "id.resp_h": f"10.9.{number // 250}.{number % 250 + 1}",
            }
            print(
                json.dumps({"ts": NOON.timestamp() + number / 10, "uid": f"C{number}"} | ends | probe),
                file=file,
            )
    summary = detect(None, log, state=tmp_path / "state", to=out, home=["10.0.0.0/8"])
    alerts = [alert["fedids"] for alert in alerts_in(out)]
    named = [host for alert in alerts for host in alert.get("hosts") or [alert["host"]]]
    assert (len(summary.incidents), len(alerts)) == (30, OWN_ALERTS + 1)
    assert sorted(named) == sorted(map(address, range(30)))


def test_only_the_first_hosts_get_revisions_or_alerts_for_further_incidents(store):
    record(store, infected(range(30)))
    send(store)
    record(store, infected(range(30), count=10_000))
    record(store, [replace(one, id=one.id[::-1]) for one in infected(range(30))])
    store.retry_now()
    assert send(store) == ([address(n) for n in range(OWN_ALERTS)] * 2, [])


@pytest.mark.parametrize(
    "other",
    [
        infected([99], peer="203.0.113.99"),
        infected([99], port=8443),
        infected([99], severity="critical"),
        infected([99], last=NOON + timedelta(hours=25)),
        infected([99], home=False),
        infected([99], role="target"),
        leading(infected([99]), detector="upload"),
    ],
)
def test_a_host_that_differs_gets_its_own_alert(store, other):
    record(store, infected(range(OWN_ALERTS)) + other)
    assert send(store) == ([*map(address, range(OWN_ALERTS)), address(99)], [])


@pytest.mark.parametrize(("detector", "severity"), [("sweep", "high"), ("beacon", "low")])
def test_sweeps_and_low_incidents_share_an_alert_whatever_their_peers(store, detector, severity):
    for number in range(30):
        one = infected([number], peer=f"203.0.113.{number}", severity=severity)
        record(store, leading(one, detector=detector))
    _, (shared,) = send(store)
    assert (len(shared.hosts), shared.evidence[0].subject) == (10, (None, 443, None))


def test_hosts_that_rise_before_anything_is_sent_are_reported_once(store):
    record(store, infected(range(50), severity="medium"))
    record(store, infected(reversed(range(50))))
    own, (shared,) = send(store)
    assert sorted([*own, *shared.hosts]) == sorted(map(address, range(50)))
    assert (len(own), shared.severity) == (OWN_ALERTS, "high")


def test_a_listed_host_with_other_leading_evidence_gets_its_own_alert(store):
    record(store, infected(range(30)))
    send(store)
    record(store, leading(infected([0, 25]), detector="upload") + infected([26]), news=False)
    assert send(store) == ([address(25)], [])


@pytest.mark.slow
def test_a_growing_outbreak_is_sent_at_once_then_seldom_and_whole_in_the_end(store, monkeypatch):
    clock, sent = [time.time()], []
    monkeypatch.setattr(time, "time", lambda: clock[0])
    for number in range(600):
        record(store, infected([number]))
        sent += send(store)[1]
        assert bool(sent) == (number >= OWN_ALERTS)
        assert not store.status().waiting
        clock[0] += 1
    clock[0] += 900
    with Store(store.folder) as restarted:
        sent += send(restarted)[1]
        restarted.retry_now()
        assert send(restarted) == ([], [])
    assert [(one.id, one.revision) for one in sent] == [(sent[0].id, n) for n in range(1, 8)]
    assert (len(sent[0].hosts), len(sent[-1].hosts)) == (1, 580)


def test_a_host_that_joins_during_a_delivery_is_in_the_next_revision(store):
    record(store, infected(range(21)))
    sending = store.waiting(-1)
    record(store, infected([21]))
    store.delivered(sending)
    assert send(store) == ([], [])
    store.retry_now()
    assert [(one.revision, len(one.hosts)) for one in send(store)[1]] == [(2, 2)]


def test_a_transaction_that_is_undone_takes_up_no_place(store):
    store.run("BEGIN")
    record(store, infected(range(100, 130)))
    store.run("ROLLBACK")
    record(store, infected(range(OWN_ALERTS)))
    assert send(store) == ([address(n) for n in range(OWN_ALERTS)], [])


def test_pruning_keeps_an_unsent_list_and_then_forgets_the_outbreak(store):
    record(store, infected(range(30)) + infected([99], home=False))
    store.run("UPDATE incidents SET saved = 0")
    store.prune()
    assert len(send(store)[1][0].hosts) == 10
    store.prune()
    assert store.run("SELECT id FROM outbreaks UNION SELECT incident FROM outbreak_members") == []


def test_recovery_keeps_an_outbreak(tmp_path):
    with Store(tmp_path, create=True) as store:
        record(store, infected(range(30)))
        before = store.waiting(-1)
        store.run("INSERT INTO notes VALUES ('damaged', '{')")
    assert recovery.recover(tmp_path).incomplete == ["notes"]
    with Store(tmp_path) as store:
        assert store.waiting(-1) == before


def test_a_number_that_json_lacks_does_not_hold_up_the_shared_alert(store):
    record(store, leading(infected(range(30)), numbers={"jitter": float("nan")}))
    assert len(send(store)[1][0].hosts) == 10


def test_each_format_lists_the_hosts_and_their_number(store):
    record(store, infected(range(520)))
    _, (shared,) = send(store)
    lines, hosts = {name: render(shared) for name, render in FORMATS.items()}, list(shared.hosts)
    ecs, ocsf, eve = (json.loads(lines[name]) for name in ("ecs", "ocsf", "eve"))
    assert ecs["fedids"]["hosts"] == eve["alert"]["metadata"]["hosts"] == hosts
    assert [resource["ip"] for resource in ocsf["resources"]] == hosts
    assert lines["text"].endswith(", ".join(hosts))
    assert (ecs["destination"]["ip"], "source" in ecs) == ("203.0.113.13", False)
    assert all("500 more hosts" in line or "stands for 500" in line for line in lines.values())
    listed = re.search(r"flexString1=(\S+)", lines["cef"])[1].split(",")
    assert (listed, pycef.parse(lines["cef"])["hostCount"]) == (hosts[: len(listed)], "500")
    assert f"list {len(listed)} of its 500 hosts" in lines["cef"]
    assert len(lines["cef"]) < 1900


def test_over_syslog_the_list_is_shortened_and_the_count_is_kept(store, monkeypatch):
    written = []
    monkeypatch.setattr(SyslogSink, "_write", lambda _, frames: written.append(frames))
    record(store, infected(range(1020)))
    Dispatcher.to("syslog://127.0.0.1?framing=newline", "ecs").deliver(store)
    message = written[0].splitlines()[-1]
    alert = json.loads(message[message.index(b"{") :])
    assert 7000 < len(message) < 8096
    assert alert["fedids"]["host_count"] == 1000
    assert f"list {len(alert['fedids']['hosts'])} of its 1,000 hosts" in alert["event"]["reason"]

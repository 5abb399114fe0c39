"""Detection with no model, across restarts, sensors and verdicts."""

import json
import shutil
from dataclasses import replace

import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.engine import Engine
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.features.families import FAMILIES
from fedids.flows import read_flows
from tests.detection.office import HOST, Conn, browsing, clock, line, named, write_conns
from tests.detection.support import HEADER, HOUR, alerts_in, chat, detecting, ordinary, scan, until, write_log

SERVER = "203.0.113.13"


def beacon(hours, start=0.0, period=600, server=SERVER):
    return [Conn(at, HOST, server) for at in clock(period, hours, 0.3, start)]


def test_the_command_needs_no_model_and_knows_one_by_its_content(fedids, model_file, tmp_path):
    log = write_conns(tmp_path / "logs/conn.log", [*browsing(8), *beacon(8)])
    done = fedids("detect", log.parent, "--home", "10.0.0.0/8", "--home", "198.51.100.0/24")
    (alert,) = map(json.loads, done.stdout.splitlines())
    assert {key: alert["fedids"][key] for key in ("host", "role", "family", "severity")} == {
        **{"host": HOST, "role": "source", "family": "botnet", "severity": "medium"}
    }
    assert "calibrate" not in done.stderr
    shutil.copy(model_file, tmp_path / "current")
    assert "not calibrated" in fedids("detect", tmp_path / "current", log).stderr
    assert "Name the logs" in fedids("detect", model_file, status=2).stderr
    assert "with --home" in fedids("detect", log, "--home", "192.0.2.0/24").stderr
    (tmp_path / "table.csv").write_text("duration,bytes\n1,2\n")
    assert "lack times or addresses" in fedids("detect", tmp_path / "table.csv", status=2).stderr


@pytest.mark.slow
def test_a_beacon_is_found_when_following_although_the_detector_is_killed(tmp_path):
    log, out, calls = tmp_path / "conn.log", tmp_path / "alerts", beacon(8)
    log.write_text(HEADER)
    for part in (calls[:15], calls[15:20], calls[20:]):
        assert all(alert["fedids"]["severity"] == "low" for alert in alerts_in(out))
        with log.open("a") as file, detecting(log, "--state", tmp_path / "state", "--to", out):
            file.write("".join(map(line, part)))
            file.flush()
            until(lambda: any(a["fedids"]["count"] >= 15 for a in alerts_in(out)))
            with Store(tmp_path / "state") as store:
                until(lambda: store.incidents()[0].count == calls.index(part[-1]) + 1)  # noqa: B023
                if part[-1] == calls[-1]:
                    until(lambda: alerts_in(out)[-1]["fedids"]["severity"] == "medium")
    assert len({alert["event"]["id"] for alert in alerts_in(out)}) == 1


@pytest.mark.slow
def test_memory_is_bounded_and_a_slow_beacon_outlasts_the_traffic_around_it(monkeypatch, tmp_path):
    monkeypatch.setattr(BOUNDS, "table_bytes", 500_000)
    noisy = [Conn(n * 9, "10.0.0.99", f"100.{128 + n % 100}.{n // 100}.1", sent=n) for n in range(9000)]
    flows = read_flows(write_conns(tmp_path / "conn.log", [*browsing(), *noisy, *beacon(24, period=HOUR)]))
    for part in flows.table.iter_slices(700):
        with Store(tmp_path, create=True) as store:
            engine = Engine(None, store)
            engine.process([replace(flows, table=part)])
            assert 0 < store.status().summary_bytes <= 500_000
            found = store.incidents()
    assert named(found) == {HOST: "beacon"}
    assert engine.status.summaries_dropped


def test_a_stray_date_costs_nothing(tmp_path):
    calls = beacon(8)
    for number, part in enumerate((calls[:20], [Conn(4e9, HOST, SERVER)], calls[20:])):
        detect(None, write_conns(tmp_path / f"{number}.log", part), state=tmp_path / "state")
    with Store(tmp_path / "state") as store:
        assert [(i.severity, i.count) for i in store.incidents()] == [("medium", len(calls))]


def test_an_open_connection_is_reported_before_it_ends_and_counted_once(tmp_path):
    shell = line(Conn(0, HOST, SERVER, 4444, duration=9 * HOUR))
    (tmp_path / "conn_long.log").write_text(HEADER.replace("\tconn\n", "\tconn_long\n") + shell)
    write_conns(tmp_path / "conn.log", browsing(9))
    (found,) = detect(None, tmp_path, state=tmp_path / "state").incidents
    assert (found.severity, "has been open for 9 hours" in found.summary) == ("medium", True)
    (tmp_path / "later.log").write_text(HEADER + shell.replace(str(9 * HOUR), str(12 * HOUR)))
    (ended,) = detect(None, tmp_path / "later.log", state=tmp_path / "state").incidents
    assert (ended.id, ended.count, "stayed open for 12 hours" in ended.summary) == (found.id, 1, True)


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_what_two_sensors_see_counts_once(together, model, tmp_path):
    for name, late in (("north", 0), ("south", 0.4)):
        (tmp_path / name).mkdir()
        write_log(tmp_path / name / "conn.log", scan(late), [chat(n + late) for n in range(0, 600, 10)])
    summary = detect(model, tmp_path if together else [tmp_path / "north", tmp_path / "south"])
    assert (sorted(i.count for i in summary.incidents), summary.repeated) == ([60, 300], 360)
    assert summary.incidents[0].sensors == (str(tmp_path / "north/conn.log"),)


def test_a_sensor_that_sees_one_direction_raises_its_health_alert_and_no_incident(model, tmp_path):
    wide = [
        line(Conn(n / 50, HOST, f"100.200.{n}.1", state="S0")).replace("\t1\t60\t", "\t12\t900\t")
        for n in range(200)
    ]
    summary = detect(model, write_log(tmp_path / "conn.log", ordinary(1, packets=(10, 0)), wide))
    assert (summary.incidents, list(summary.status.problems)) == ([], ["one-way"])


def test_home_scanners_that_the_model_flags_have_one_incident_each_and_no_other(model, tmp_path):
    hosts = [f"10.1.{n}.3" for n in range(12)]
    log = write_log(tmp_path / "conn.log", *(scan(600 * n, host, 40) for n, host in enumerate(hosts)))
    found = detect(model, log).incidents
    assert {one.host: one.count for one in found} == dict.fromkeys(hosts, 40)


class Runs:
    """A state folder that is given one log after another."""

    def __init__(self, folder):
        self.folder, self.out, self.logs = folder, folder / "alerts", 0

    def read(self, model, lines):
        self.logs += 1
        log = write_log(self.folder / f"{self.logs}.log", lines)
        return detect(model, log, state=self.folder / "state", to=self.out).incidents

    def dismiss(self, incident):
        with Store(self.folder / "state") as store:
            store.set_verdict(incident.id, "false")
        self.out.unlink()


def test_an_incident_marked_false_reopens_when_it_grows_or_meets_a_new_peer(model, tmp_path):
    runs = Runs(tmp_path)
    runs.dismiss(*runs.read(model, [chat(n) for n in range(6)]))
    assert [i.verdict for i in runs.read(model, [chat(n) for n in range(10, 20)])] == ["false"]
    assert not alerts_in(runs.out)
    (grown,) = runs.read(model, [chat(n) for n in range(20, 150)])
    assert (grown.verdict, grown.severity, len(alerts_in(runs.out))) == (None, "high", 1)
    assert "It was marked false, but it has grown from 6 flows to 146." in grown.summary
    runs.dismiss(grown)
    (moved,) = runs.read(model, [chat(n, dst="192.0.2.66") for n in range(200, 206)])
    assert (moved.verdict, moved.reopened) == (None, "it was marked false, but it now involves 192.0.2.66")


@pytest.mark.slow
def test_unchanged_traffic_stays_false_on_later_days_and_under_a_new_model(model, tmp_path):
    def day(number):
        return [chat(number * 24 * HOUR + n) for n in range(20)]

    renamed = tuple({"botnet": "exploit", "exploit": "botnet"}.get(name, name) for name in FAMILIES)
    runs = Runs(tmp_path)
    runs.dismiss(*runs.read(model, day(0)))
    later = [*runs.read(model, day(1)), *runs.read(replace(model, classes=renamed), day(2))]
    assert [(i.family, i.verdict) for i in later] == [("botnet", "false"), ("exploit", "false")]
    assert not alerts_in(runs.out)
    assert [
        i.verdict for i in runs.read(model, [chat(4 * 24 * HOUR + n, dst="192.0.2.66") for n in range(9)])
    ] == [None]


def test_a_poller_marked_false_stays_so_until_the_host_does_something_else(tmp_path):
    runs = Runs(tmp_path)
    runs.dismiss(*runs.read(None, map(line, beacon(20))))
    assert {i.verdict for i in runs.read(None, map(line, beacon(50, 20 * HOUR)))} == {"false"}
    found = runs.read(None, map(line, [*beacon(9, 70 * HOUR), *beacon(9, 70 * HOUR, server="192.0.2.66")]))
    assert None in [incident.verdict for incident in found]
    assert "192.0.2.66" in alerts_in(runs.out)[0]["event"]["reason"]


def test_an_earlier_day_that_is_read_later_gets_its_own_incident(tmp_path):
    days = [beacon(12, day * 24 * HOUR) for day in (1, 0)]
    for number, day in enumerate(days):
        summary = detect(None, write_conns(tmp_path / f"{number}.log", day), state=tmp_path / "state")
        assert [one.count for one in summary.incidents] == [len(day)]

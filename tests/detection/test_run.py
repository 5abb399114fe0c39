import gzip
import json
import os
import pty
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.detection.engine import Engine
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.model.baseline import Baseline
from fedids.detection.model.calibration import incidents_per_day
from fedids.detection.model.explanation import drivers
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.features.context import HostContext
from fedids.flows import read_flows
from tests.detection.support import DAY, HEADER, HOUR, alerts_in, chat, flow, ordinary, scan, write_log

TOMORROW = datetime.now(UTC) + timedelta(days=1)


def outline(incidents):
    return sorted((i.family, i.role, i.host or "", i.count) for i in incidents)


def test_an_incident_tells_who_when_and_why(incidents, model):
    bot, scanner = incidents
    assert (bot.family, bot.host, bot.count, bot.severity) == ("botnet", "10.0.7.7", 12, "critical")
    assert (bot.first.timestamp(), bot.last.timestamp()) == (DAY + HOUR, DAY + HOUR + 3300.5)
    assert (bot.model, bot.technique.id, bot.peers) == (model.hash, "T1071", {"198.51.100.7": 12})
    assert [str(driver) for driver in bot.drivers] == [
        "kind of port: irc (normal: https in 97% of flows, this in 0.0%)"
    ]
    assert bot.reasons[:2] == [
        "The model recognises 12 of 12 calls to 198.51.100.7:6667 in 55 minutes as a botnet's; "
        "no other host here uses it.",
        "12 calls to 198.51.100.7:6667 in 55 minutes, every 5 minutes, all about 900 bytes; "
        "score: regular 0.25, same size 0.25, unusual port 0.25; no other host here uses it.",
    ]
    assert bot.samples[0].uid == "C3600.000-10.0.7.7-198.51.100.7"
    assert (scanner.family, scanner.count, scanner.severity) == ("scan", 300, "high")
    assert [(d.feature, d.observed, d.normal) for d in scanner.drivers] == [
        ("host.src_hosts", "300", "1 to 2")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("size", [97, 400])
def test_streaming_with_restarts_gives_the_incidents_of_the_whole_file(
    size, model, attacked, incidents, tmp_path
):
    flows = read_flows(attacked)
    for part in flows.table.iter_slices(size):
        with Store(tmp_path, create=True) as store:
            engine = Engine(model, store)
            engine.process([replace(flows, table=part)])
            streamed = store.incidents()

    def essence(i):
        return i.id, i.severity, i.count, i.first, i.last, i.weight, [e.text for e in i.evidence]

    assert list(map(essence, streamed)) == list(map(essence, incidents))


def test_incidents_part_at_two_quiet_hours_or_after_a_day_and_take_late_rows(model, tmp_path):
    twice = [chat(at, "10.0.0.2") for at in (0, 110 * 60, 5 * HOUR)]
    always = [chat(at * 1800, "10.0.0.3") for at in range(60)]
    log = write_log(tmp_path / "conn.log", twice, always)
    with log.open("a") as file:
        file.write(chat(600, "10.0.0.2") + chat(4e9, "10.0.0.3") + chat(60 * 1800, "10.0.0.3"))
    found = detect(model, log).incidents
    assert sorted(i.count for i in found if i.host == "10.0.0.2") == [1, 3]
    assert sorted(i.count for i in found if i.host == "10.0.0.3") == [1, 13, 48]


def test_a_long_connection_is_no_pause(model, tmp_path):
    log = write_log(tmp_path / "conn.log", [chat(0), chat(60, duration=5 * HOUR), chat(6 * HOUR)])
    assert [incident.count for incident in detect(model, log).incidents] == [3]


@pytest.mark.slow
def test_a_storm_of_sources_gives_few_incidents_and_loses_no_flow(model, tmp_path):
    sources = [f"198.18.{n // 250}.{n % 250}" for n in range(3000)]
    at_one = write_log(tmp_path / "a.log", [chat(n / 10, src) for n, src in enumerate(sources)])
    found = outline(detect(model, at_one).incidents)
    assert (len(found), found[-1]) == (8, ("botnet", "target", "198.51.100.7", 2993))
    spread = write_log(tmp_path / "b.log", [chat(n / 10, src, sources[-n]) for n, src in enumerate(sources)])
    found = outline(detect(model, spread).incidents)
    assert (len(found), found[0]) == (101, ("botnet", "many", "", 2900))


def test_a_home_host_has_its_own_incident_beside_a_storm_unless_it_may_be_forged(model, tmp_path):
    outside = [chat(n, f"198.18.0.{n}", "10.0.0.22") for n in range(50)]
    forged = [chat(n, f"10.9.0.{n}", "10.0.0.22", packets=(1, 0)) for n in range(60, 200)]
    log = write_log(tmp_path / "conn.log", outside, forged, [chat(300, "10.0.0.7", "10.0.0.22")])
    assert [i.host for i in detect(model, log).incidents if i.role == "source" and i.home] == ["10.0.0.7"]


@pytest.mark.parametrize(("flows", "severity"), [(1, "low"), (2, "low"), (3, "medium"), (100, "high")])
def test_the_models_findings_add_up(flows, severity, model, tmp_path):
    log = write_log(tmp_path / "conn.log", [chat(61 * n if n < 3 else 122 + n / 10) for n in range(flows)])
    assert [incident.severity for incident in detect(model, log).incidents] == [severity]


def test_no_reason_is_a_normal_value_a_raw_name_or_a_range_of_ports(model, attacked):
    table = HostContext().extend(read_flows(attacked).table)
    usual = Baseline.of(model.features, table.remove(src_ip="10.0.9.9"))
    rows = table.filter(src_ip="10.0.7.7").head(1).with_columns(pl.lit("Sr").alias("zeek.history"))
    names = [feature.name for feature in model.features]
    weights = np.float32([[name in ("dst_port", "src_packets", "zeek.history") for name in names]])
    assert list(map(str, drivers(model.features, usual, rows, weights)[0])) == [
        "destination port: 6667 (normal: https in 98% of flows, this in 2.0%)",
        "order of TCP flags: Sr (normal: Sh in 100% of flows, this in 0.0%)",
    ]


def test_a_state_folder_reads_each_row_once_however_the_log_grows_or_is_renamed(model, tmp_path):
    lines = [chat(n) for n in range(2500)]
    log, state, out = write_log(tmp_path / "conn.log", lines[:1500]), tmp_path / "state", tmp_path / "alerts"
    detect(model, log, state=state, to=out)
    again = detect(model, log, state=state, to=out)
    assert (again.incidents, again.skipped, len(alerts_in(out))) == ([], 1500, 1)
    packed = tmp_path / "conn.log.1.gz"
    packed.write_bytes(gzip.compress(write_log(log, lines).read_bytes()))
    assert [incident.count for incident in detect(model, packed, state=state).incidents] == [2500]
    alike = write_log(tmp_path / "other.log", lines[:1024], [chat(2000, "10.0.0.5")], lines[2400:])
    assert "10.0.0.5" in [incident.host for incident in detect(model, alike, state=state).incidents]


@pytest.mark.slow
def test_a_growing_incident_is_sent_again_under_its_id_only_when_that_is_news(model, tmp_path):
    out = tmp_path / "alerts"
    for part in range(6):
        log = write_log(tmp_path / "conn.log", [chat(5 * (30 * part + n)) for n in range(30)])
        detect(model, log, state=tmp_path / "state", to=out)
    first, second = alerts_in(out)
    assert first["event"]["id"] == second["event"]["id"]
    assert [(a["fedids"]["count"], a["event"]["sequence"]) for a in (first, second)] == [(30, 1), (120, 2)]


def test_stored_flows_are_whole_rows_with_their_context(model, attacked, tmp_path):
    bot, scanner = detect(model, attacked, state=tmp_path).incidents
    with Store(tmp_path) as store:
        (kept,), (many,) = store.flows(bot.id), store.flows(scanner.id)
    original = read_flows(attacked).table.filter(src_ip="10.0.7.7")
    assert kept.table.select(original.columns).equals(original)
    assert kept.table["host.pair_regularity"].to_list() == [None] * 3 + [1] * 9
    assert 30 < many.table.height < 60
    assert many.table["host.src_hosts"].max() > 270


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "left"),
    [
        ({"host": "10.0.9.0/24"}, ["botnet"]),
        ({"peer": "198.51.100.7", "port": 6667}, ["scan"]),
        ({"family": "scan"}, ["botnet"]),
        ({"host": "10.0.9.9", "family": "botnet"}, ["botnet", "scan"]),
        ({"host": "::/0"}, ["botnet", "scan"]),
    ],
)
def test_suppressed_flows_are_counted_and_open_nothing(rule, left, model, attacked, tmp_path):
    with Store(tmp_path, create=True) as store:
        store.suppress(Suppression("known", TOMORROW, **rule))
        summary = detect(model, attacked, state=tmp_path)
        assert [incident.family for incident in summary.incidents] == left
        assert (
            store.suppressions()[0].flows
            == summary.suppressed
            == 312 - sum(i.count for i in summary.incidents)
        )


def test_an_expired_suppression_matches_nothing(model, attacked, tmp_path):
    with Store(tmp_path, create=True) as store:
        store.suppress(Suppression("known", TOMORROW, family="scan"))
        store.run("UPDATE suppressions SET expires = expires - 2 * 86400")
    assert len(detect(model, attacked, state=tmp_path).incidents) == 2


def test_a_listed_address_raises_severity_and_flags_even_ordinary_flows(model, tmp_path):
    class Listed:
        def lookup(self, addresses):
            return {a: f"{a} is listed" for a in addresses if a in ("198.51.100.7", "203.0.113.5")}

    log = write_log(tmp_path / "conn.log", ordinary(1), [chat(5), flow(9, "203.0.113.5", "10.0.0.1")])
    found = detect(model, log, watchlist=Listed()).incidents
    assert [(i.family, i.severity, i.notes) for i in found] == [
        ("botnet", "high", ("198.51.100.7 is listed",)),
        ("indicator", "medium", ("198.51.100.7 is listed",)),
        ("indicator", "medium", ("203.0.113.5 is listed",)),
    ]


def test_flows_without_addresses_or_times_give_an_incident_a_family(model, attacked, tmp_path):
    table = read_flows(attacked).table.drop("row", "start", "src_ip", "dst_ip", "uid")
    table.select(pl.exclude("^zeek.*$")).write_csv(tmp_path / "flows.csv")
    common = replace(model, sensors=(tuple(f.name for f in model.features if "." not in f.name),))
    first, second = (detect(common, tmp_path / "flows.csv", to=tmp_path / "out").incidents for _ in range(2))
    assert outline(first) == [("botnet", "source", "", 12)]
    assert first[0].id == second[0].id
    with pytest.raises(FedidsError, match="so incidents a day"):
        incidents_per_day(common, tmp_path / "flows.csv")


def test_a_sensor_that_sees_one_direction_gives_one_health_alert_and_a_scan_none(model, tmp_path):
    out = tmp_path / "alerts"
    assert not detect(model, write_log(tmp_path / "scan.log", scan(0, hosts=2000))).status.problems
    for day in range(2):
        log = write_log(tmp_path / "conn.log", ordinary(2, start=day * 24 * HOUR, packets=(10, 0)))
        assert list(detect(model, log, state=tmp_path / "state", to=out).status.problems) == ["one-way"]
    (alert,) = alerts_in(out)
    assert "one direction" in alert["event"]["reason"]


def test_the_commands_from_calibration_to_suppression(fedids, model_file, attacked, tmp_path):
    site, state = tmp_path / "site.safetensors", tmp_path / "state"
    week = write_log(tmp_path / "week.log", ordinary(24, seed=1))
    assert (
        "24.0 hours" in fedids("calibrate", model_file, week, "--incidents-per-day", 2, "--out", site).stdout
    )
    done = fedids("detect", site, "-", "--state", state, input=attacked.read_text() + "half a line\n")
    bot = next(a for a in map(json.loads, done.stdout.splitlines()) if a["rule"]["category"] == "botnet")
    assert "Rejected 1 record" in done.stderr
    fedids("suppress", "add", state, "--incident", bot["event"]["id"], "--reason", "our chat server")
    done = fedids("detect", site, "-", "--state", state, input=HEADER + chat(30 * HOUR))
    assert (done.stdout, "Suppressed 1 flagged flow." in done.stderr) == ("", True)
    assert "1 flows  our chat server" in fedids("suppress", "list", state).stdout
    assert "one of the inputs" in fedids("detect", site, attacked, "--to", site, status=2).stderr


@pytest.mark.slow
def test_a_terminal_gets_the_hosts_in_order_in_which_text_stays_text(model_file, tmp_path):
    log = write_log(tmp_path / "conn.log", scan(0), [chat(n, "[red]\x1b]0;x") for n in range(100)])
    screen, terminal = pty.openpty()
    script = (
        "import sys; from fedids.cli.main import main\ntry: main()\nfinally: assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, "detect", model_file, log], stdout=terminal, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert shown.index("1. [red]\ufffd]0;x") < shown.index("2. 10.0.9.9") < shown.index("tried port 22 on")

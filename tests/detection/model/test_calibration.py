from dataclasses import replace

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.model.calibration import calibrate, incidents_per_day
from fedids.detection.model.thresholds import Calibration
from fedids.detection.run import detect
from fedids.models.file import load_model, save_model
from tests.detection.support import HOUR, chat, flow, ordinary, scan, write_log


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A day with twenty busy hosts that the model takes for scanners, ever more surely, and a bot."""
    scans = [
        [flow(n * 3600 + k / 100, f"10.0.9.{n}", f"10.8.0.{k}") for k in range(35 + n)] for n in range(20)
    ]
    return write_log(tmp_path_factory.mktemp("noisy") / "conn.log", ordinary(24), *scans, [chat(HOUR)])


@pytest.fixture(scope="module")
def quiet(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiet")
    save_model(calibrate(model, write_log(folder / "conn.log", ordinary(24, seed=1))), folder / "site")
    return load_model(folder / "site")


@pytest.mark.slow
@pytest.mark.parametrize("budget", [3, 12])
def test_the_budget_is_kept_and_spent_on_the_strongest_of_each_family(budget, model, noisy):
    site = calibrate(model, noisy, budget)
    found = detect(site, noisy).incidents
    assert budget * 2 / 3 <= len(found) <= budget
    assert incidents_per_day(site, noisy) == len(found) == sum(Calibration.of(site).incidents.values())
    scanners = {i.host for i in found if i.family == "scan"}
    assert scanners == {f"10.0.9.{19 - n}" for n in range(len(scanners))} != set()
    assert "botnet" in [incident.family for incident in found]


def test_without_calibration_every_scanner_counts(model, noisy):
    assert incidents_per_day(model, noisy) == 21


def bots(hosts):
    return [chat(HOUR + n * n * 37 % 2503, f"10.0.7.{host}") for host in range(hosts) for n in range(50)]


def test_attacks_in_the_calibration_logs_do_not_hide_the_next(fedids, model_file, model, tmp_path):
    spoofed = [flow(n / 50, f"203.{n % 200}.{n // 200}.9", "10.0.0.80", packets=(1, 0)) for n in range(4000)]
    week = write_log(tmp_path / "week.log", ordinary(24), bots(6), spoofed)
    done = fedids("calibrate", model_file, week, "--incidents-per-day", 2, "--out", tmp_path / "site")
    assert "over the budget" in done.stdout
    assert done.stdout.count("Botnet traffic from 10.0.7.") == 6
    assert "Flood from many hosts to 10.0.0.80: 4,000 flows" in done.stdout
    later = write_log(tmp_path / "later.log", ordinary(2), bots(1), spoofed)
    found = detect(tmp_path / "site", later).incidents
    assert {(i.family, i.count) for i in found} >= {("botnet", 50), ("dos", 4000)}


def test_thresholds_of_an_earlier_calibration_do_not_silence_strong_evidence_either(quiet, tmp_path):
    notes = {**quiet.notes["calibration"], "thresholds": {"botnet": 80.0, "anomaly": 1e9}}
    log = write_log(tmp_path / "conn.log", bots(1), [flow(99, "10.0.5.5", "10.0.5.6", size=10**9)])
    found = detect(quiet.with_notes(calibration=notes), log).incidents
    assert [(i.family, i.count) for i in found] == [("botnet", 50), ("anomaly", 1)]


@pytest.mark.slow
def test_an_attack_that_is_most_of_the_baseline_does_not_become_normal(model, tmp_path):
    flood = [flow(HOUR + n / 100, "10.0.6.6", size=10**7, packets=(9000, 9)) for n in range(20_000)]
    site = calibrate(model, write_log(tmp_path / "conn.log", ordinary(24), flood))
    assert Calibration.of(site).normal.ranges["src_bytes"].high < 4000
    assert "10.0.6.6" in [incident.host for incident in detect(site, tmp_path / "conn.log").incidents]


@pytest.mark.slow
def test_a_scan_that_runs_through_the_baseline_costs_one_incident_and_is_not_silenced(model, tmp_path):
    sweeps = [scan(n * 1800, hosts=35 + 7 * n % 40) for n in range(40)]
    log = write_log(tmp_path / "conn.log", ordinary(24), *sweeps)
    counts = [
        [i.count for i in detect(m, log).incidents if i.family == "scan"]
        for m in (model, calibrate(model, log, 2))
    ]
    assert counts[0] == counts[1] == [sum(map(len, sweeps))]


def test_an_attack_that_nobody_trained_on_is_an_explained_anomaly(model, quiet, tmp_path):
    log = write_log(tmp_path / "conn.log", ordinary(1), [flow(99, "10.0.5.5", size=10**9)])
    # Others use that server too, which lowers the upload.
    assert [(i.evidence[0].detector, i.severity) for i in detect(model, log).incidents] == [("upload", "low")]
    (found,) = (
        i for i in detect(quiet, log).incidents if i.host == "10.0.5.5" and i.family != "infiltration"
    )
    assert (found.family, found.drivers[0].feature) == ("anomaly", "src_bytes")
    assert found.drivers[0].observed == "1,000,000,000"


def test_a_host_that_is_always_a_little_odd_does_not_make_every_oddity_an_anomaly(model, tmp_path):
    odd = [flow(n * 600, "10.0.4.4", size=40_000) for n in range(144)]
    site = calibrate(model, write_log(tmp_path / "conn.log", ordinary(24), odd))
    log = write_log(
        tmp_path / "next.log", [flow(0, "10.0.5.1", size=30_000), flow(0, "10.0.5.2", size=10**8)]
    )
    assert [i.host for i in detect(site, log).incidents if i.family == "anomaly"] == ["10.0.5.2"]


def test_the_real_benign_day_keeps_its_budget_after_an_idle_night(model, shared, tmp_path):
    text = (shared / "formats/zeek-labelled/ctu-2023-02-20-benign.conn.log.labeled").read_text()
    header = [line for line in text.splitlines(True) if line.startswith("#fields")]
    times = {line: float(line.split("\t")[0]) for line in text.splitlines(True) if line[0] != "#"}
    noon = (min(times.values()) + max(times.values())) / 2
    for name, late in (("night", False), ("day", True)):
        (tmp_path / name).write_text("".join(header + [x for x, at in times.items() if (at > noon) == late]))
    found = detect(calibrate(model, tmp_path / "night"), tmp_path / "day").incidents
    assert [incident.host for incident in found if incident.family == "anomaly"] == ["192.168.1.109"]


def test_impossible_values_are_missing_and_never_anomalies(quiet, tmp_path):
    odd = [{"duration": -5}, {"duration": 1e12}, {"size": -1}, {"size": 1e30}, {"packets": (0, 0)}]
    log = write_log(
        tmp_path / "conn.log", [flow(99 * n, f"10.0.5.{n}", **cells) for n, cells in enumerate(odd)]
    )
    summary = detect(quiet, log)
    assert (summary.counts.rows, summary.incidents) == (5, [])


def test_drift_is_reported_when_traffic_changes_and_not_before(quiet, tmp_path):
    same = detect(quiet, write_log(tmp_path / "a.log", ordinary(8, seed=2))).status
    other = detect(quiet, write_log(tmp_path / "b.log", ordinary(8, size=90, port=80))).status
    assert (same.drift < 0.1, same.problems) == (True, {})
    assert "src_bytes" in other.problems["drift"]


def test_a_stray_date_does_not_stretch_the_baseline(model, tmp_path):
    site = calibrate(model, write_log(tmp_path / "conn.log", ordinary(12), [flow(-1e9), flow(1e9)]))
    assert Calibration.of(site).days == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("budget", [0, -1, float("nan"), float("inf")])
def test_a_senseless_budget_is_refused(budget, model, noisy):
    with pytest.raises(FedidsError, match="above zero"):
        calibrate(model, noisy, budget)


def test_a_newer_calibration_is_refused(quiet):
    newer = replace(quiet, notes={"calibration": {**quiet.notes["calibration"], "format_version": 99}})
    with pytest.raises(FedidsError, match="Upgrade fedids"):
        Calibration.of(newer)

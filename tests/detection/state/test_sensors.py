"""Several sensors, and sensors that are wrong about the time or see one direction."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedids.detection.run import detect, follow
from fedids.detection.store.database import Store
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    browsing,
    calls,
    clock,
    inside,
    line,
    named,
    outside,
    stored,
    write_conns,
)
from tests.detection.support import HOUR, alerts_in, ordinary, until, write_log

pytestmark = pytest.mark.slow

BEACON, HOURS = calls(clock(1200, 12, 0.3)), range(12)
YEAR = 365 * 24 * HOUR


def of_hour(conns, hour):
    return [conn for conn in conns if conn.at // HOUR == hour]


def own(state):
    return [(one.severity, one.count) for one in stored(state) if one.host == HOST]


def health(out):
    return [alert["event"]["reason"] for alert in alerts_in(out) if alert["fedids"]["family"] == "health"]


@pytest.mark.parametrize("together", [False, True])
def test_a_sensor_whose_clock_is_ahead_harms_no_other_and_is_named(together, tmp_path):
    good, state, out = [*browsing(12), *BEACON], tmp_path / "state", tmp_path / "alerts"
    other = [conn._replace(src=inside(n % 9)) for n, conn in enumerate(browsing(12, seed=1))]
    for hour in HOURS:
        ahead = [conn._replace(at=conn.at + 240 * HOUR) for conn in of_hour(other, hour)]
        logs = [
            write_conns(tmp_path / f"north/conn.{hour:02}.log", of_hour(good, hour)),
            write_conns(tmp_path / f"south/conn.{hour:02}.log", ahead),
        ]
        for paths in [logs] if together else logs:
            detect(None, paths, state=state, to=out)
    assert own(state) == [("medium", len(BEACON))]
    (reason,) = health(out)
    assert ("south" in reason, "north" in reason, "clock" in reason) == (True, False, True)


@pytest.mark.parametrize("dates", ["of one far year", "at random"])
def test_rows_with_wrong_dates_at_the_end_of_each_file_harm_nothing(dates, tmp_path):
    good, state, out, dice = (
        [*browsing(12), *BEACON],
        tmp_path / "state",
        tmp_path / "alerts",
        random.Random(0),
    )
    for hour in HOURS:
        times = [dice.uniform(-20, 76) * YEAR if dates == "at random" else 76 * YEAR + n for n in range(600)]
        log = write_conns(tmp_path / f"conn.{hour:02}.log", of_hour(good, hour))
        wrong = (Conn(at, inside(n % 9), outside(n)) for n, at in enumerate(times))
        log.write_text(log.read_text() + "".join(map(line, wrong)))
        detect(None, log, state=state, to=out)
    assert own(state) == [("medium", len(BEACON))]
    assert ["clock" in reason for reason in health(out)] == [True]


def flood(late, same_port=False):
    return [
        Conn(late + n / 50, HOST, SERVER, 80, state="S0", src_port=40000 + (0 if same_port else n))
        for n in range(4000)
    ]


@pytest.mark.parametrize("same_port", [False, True])
def test_a_flood_that_two_sensors_see_counts_once(same_port, tmp_path):
    for name, late in (("north", 0), ("south", 0.4)):
        write_conns(tmp_path / name / "conn.log", flood(late, same_port))
    summary = detect(None, tmp_path)
    assert ([one.count for one in summary.incidents], summary.repeated) == ([4000], 4000)


def test_followed_folders_that_differ_in_a_number_are_two_sensors(tmp_path):
    logs = [write_conns(tmp_path / f"logs/{n}/conn.log", flood(late)) for n, late in ((101, 0), (102, 0.4))]
    stop, state = threading.Event(), tmp_path / "state"
    with Store(state, create=True) as store, ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            follow, None, [log.parent for log in logs], stop, state=state, to=tmp_path / "out"
        )
        try:
            until(lambda: running.done() or store.status().rows_read == 8000)
        finally:
            stop.set()
        assert running.result().rows_repeated == 4000
    assert [one.count for one in stored(state)] == [4000]


def test_two_sensors_logs_of_several_batches_in_one_folder_count_once(monkeypatch, tmp_path):
    monkeypatch.setattr("fedids.core.bounds.BOUNDS.block_bytes", 50_000)
    monkeypatch.setattr("fedids.core.bounds.BOUNDS.recent_flows", 1 << 14)
    for name, late in (("north", 0), ("south", 0.4)):
        conns = [Conn(late + n, HOST, outside(n), 23, state="S0", src_port=40000 + n) for n in range(20_000)]
        write_conns(tmp_path / f"{name}.log", conns)
    summary = detect(None, tmp_path)
    assert (sum(one.count for one in summary.incidents), summary.repeated) == (20_000, 20_000)


def test_an_upload_at_a_one_way_sensor_claims_nothing_about_the_reply(tmp_path):
    cells = line(
        Conn(2 * HOUR, HOST, SERVER, sent=12 * 10**8, duration=600, state="SH", history="SADF")
    ).split("\t")
    upload = "\t".join([*cells[:-2], "0", "0\n"])
    summary = detect(None, write_log(tmp_path / "conn.log", ordinary(1, packets=(10, 0)), [upload]))
    assert (named(summary.incidents), list(summary.status.problems)) == ({HOST: "upload"}, ["one-way"])
    assert "received" not in summary.incidents[0].summary
    assert "saw no reply" in summary.incidents[0].summary

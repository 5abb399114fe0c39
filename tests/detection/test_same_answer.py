"""The same traffic gives the same incidents, however it arrives and on any number of cores."""

import random
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise

import polars as pl
import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection import summaries
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.engine import Engine
from fedids.detection.incidents.families import OF_SYSTEM_LOGS
from fedids.detection.ingest.following import FollowedInput
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions
from tests.detection.detectors.test_behaviours import ATTACKS, tries
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    browsing,
    calls,
    clock,
    inside,
    line,
    outside,
    stored,
    write_claims,
    write_conns,
    write_lookups,
)
from tests.detection.support import HEADER, HOUR, rule_model

pytestmark = pytest.mark.slow

HOURS = 40


class Traffic:
    """Two sensors' connections and one's names, each with the time at which it was logged."""

    def __init__(self, seed):
        dice, conns = random.Random(seed), browsing(HOURS, seed)
        attacks = [attack for kinds in ATTACKS.values() for attack in kinds]
        for number, attack in enumerate(attacks):
            # Some hosts show two behaviours, and some behaviours go on past the first day.
            host, late = inside(number % 17), dice.uniform(0, 16 * HOUR)
            conns += [conn._replace(at=conn.at + late, src=host) for conn in attack]
        for n in range(25):
            conns += calls(
                clock(900, 30, 0.1, dice.uniform(0, HOUR), n), "192.0.2.66", inside(100 + n), port=4444
            )
        conns += [
            Conn(dice.uniform(0, HOURS * HOUR), outside(n % 90), "10.0.1.80", n % 70, state="REJ")
            for n in range(400)
        ]
        conns += [
            Conn(dice.uniform(0, HOURS * HOUR), inside(200 + n % 9), "203.0.113.200") for n in range(30)
        ]
        conns += calls(clock(700, 30, 0.3), "198.51.100.7", inside(60), port=6667)
        for n in range(20):
            began = dice.uniform(0, 30 * HOUR)
            conns += tries(
                clock(dice.choice([20, 90]), 1, 0.3, began, n), outside(500 + n), f"10.0.1.{22 + n % 2}"
            )
        conns += [
            Conn(20 * HOUR + n / 40, outside(1000 + n), "10.0.1.81", 80, state="S0") for n in range(2500)
        ]
        conns += [
            Conn(at, inside(61), "192.0.2.8", 0, 90_000, 4000, proto="icmp", src_port=8)
            for at in at_random(900, 30)
        ]
        self.conns, self.claims = {"north": [], "south": []}, []
        for number, at in enumerate(clock(400, 30, 0.5, 3 * HOUR)):
            conn = Conn(at, inside(62), outside(number % 5), src_port=20_000 + number)
            fields = {"server_name": f"n{number}.beacon.example"}
            if number == 0:
                fields = {"method": "GET", "host": "loader.example", "uri": "/a.exe", "status_code": 200}
            self.conns["north"].append((conn.at + conn.duration, line(conn)))
            self.claims.append((conn, fields))
        for conn in conns:
            conn = conn._replace(
                at=conn.at + dice.random() / 1000, src_port=conn.src_port or dice.randrange(32768, 61000)
            )
            sensors = dice.choices([["north"], ["south"], ["north", "south"]], [6, 3, 1])[0]
            for late, sensor in enumerate(sensors):
                seen = conn._replace(at=conn.at + 0.4 * late)
                self.conns[sensor].append((seen.at + seen.duration, line(seen)))
        for logged in self.conns.values():
            logged.sort()
        self.lookups = sorted(
            [
                (0.0, inside(100), "cdn.rare.example", "NOERROR", "192.0.2.66"),
                *(
                    (
                        dice.uniform(0, 30 * HOUR),
                        HOST,
                        f"{dice.getrandbits(200):x}.t.tunnel.example",
                        "NOERROR",
                    )
                    for _ in range(300)
                ),
                *((at, inside(63), f"{at:.0f}.poll.example", "NOERROR") for at in clock(900, 30, 0.2)),
                *(
                    (dice.uniform(HOUR, 9 * HOUR), inside(3), f"x{dice.getrandbits(48):x}.com", "NXDOMAIN")
                    for _ in range(60)
                ),
            ]
        )

    def write(self, folder, began=-1.0, ended=float("inf"), stamp=""):
        """The logs of one stretch of time."""
        logs = []
        for sensor, logged in self.conns.items():
            (folder / sensor).mkdir(parents=True, exist_ok=True)
            if lines := [text for at, text in logged if began < at <= ended]:
                logs.append(folder / sensor / f"conn{stamp}.log")
                logs[-1].write_text(HEADER + "".join(lines))
        if lookups := [one for one in self.lookups if began < one[0] <= ended]:
            logs.append(write_lookups(folder / f"north/dns{stamp}.log", lookups))
        if claims := [one for one in self.claims if began < one[0].at <= ended]:
            logs.append(write_claims(folder / f"north/ssl{stamp}.log", claims))
        return logs


def comparable(state):
    """By id, without what depends on when alerts were sent and on where the logs lie."""
    return {
        one.id: replace(one, revision=1, sensors=tuple(name.split("/")[-2] for name in one.sensors))
        for one in stored(state)
    }


def assert_same(state, expected):
    found = comparable(state)
    assert sorted((one.title, one.first, id) for id, one in found.items()) == sorted(
        (one.title, one.first, id) for id, one in expected.items()
    )
    for id, incident in expected.items():
        assert vars(found[id]) == vars(incident)


@pytest.fixture(scope="module", params=[0, 1])
def seed(request):
    return request.param


@pytest.fixture(scope="module")
def traffic(seed):
    return Traffic(seed)


@pytest.fixture(scope="module")
def whole(traffic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert detect(None, traffic.write(folder), state=folder / "state").repeated > 1000
    return comparable(folder / "state")


def cuts(seed, number):
    dice = random.Random(seed)
    return pairwise([-1.0, *sorted(dice.uniform(0, HOURS * HOUR) for _ in range(number)), float("inf")])


def test_the_traffic_shows_every_behaviour_that_needs_no_model(whole):
    shown = {item.detector for incident in whole.values() for item in incident.evidence}
    assert shown == {one.name for one in BEHAVIOURS.values()} - {
        "recognised-calls",
        "sampled-calls",
        *OF_SYSTEM_LOGS,
    }


def test_files_cut_at_random_with_a_restart_after_each(seed, traffic, whole, tmp_path):
    for number, (began, ended) in enumerate(cuts(seed, 14)):
        if logs := traffic.write(tmp_path, began, ended, f".{number:02}"):
            detect(None, logs, state=tmp_path / "state")
    assert_same(tmp_path / "state", whole)


def test_rotated_files_in_one_run(seed, traffic, whole, tmp_path):
    for number, (began, ended) in enumerate(cuts(seed + 10, 30)):
        traffic.write(tmp_path / "logs", began, ended, f".{number:02}")
    detect(None, tmp_path / "logs", state=tmp_path / "state")
    assert_same(tmp_path / "state", whole)


def test_followed_logs_that_grow_in_small_steps(seed, traffic, whole, tmp_path):
    live = [
        tmp_path / "live" / name
        for name in ("north/conn.log", "south/conn.log", "north/dns.log", "north/ssl.log")
    ]
    for log in live:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(HEADER * (log.name == "conn.log"))
    with Store(tmp_path / "state", create=True) as store, ExitStack() as stack:
        engine = Engine(None, store)
        followed_logs = [
            stack.enter_context(closing(FollowedInput(log, store, ReadOptions(activity=True))))
            for log in live
        ]
        for began, ended in cuts(seed, 80):
            for log in traffic.write(tmp_path / "new", began, ended):
                with (tmp_path / "live" / log.parent.name / log.name).open("a") as file:
                    file.write(log.read_text().removeprefix(HEADER))
            engine.process([flows for followed in followed_logs for flows in followed.poll()])
        engine.process([flows for followed in followed_logs for flows in followed.flush()])
    assert_same(tmp_path / "state", whole)


def test_a_dns_log_that_comes_an_hour_late_changes_no_hosts_findings(traffic, whole, tmp_path):
    late = "north/dns"

    def findings(incidents):
        return {
            (one.host, one.family, one.severity, item.detector)
            for one in incidents
            if one.home
            for item in one.evidence
        }

    held = []
    for hour in range(HOURS + 2):
        ended = (hour + 1) * HOUR if hour < HOURS else float("inf")
        logs = (
            traffic.write(tmp_path, hour * HOUR if hour else -1, ended, f".{hour:02}")
            if hour <= HOURS
            else []
        )
        due, held = (
            [*held, *(log for log in logs if late not in str(log))],
            [log for log in logs if late in str(log)],
        )
        if due:
            detect(None, due, state=tmp_path / "state")
    assert findings(stored(tmp_path / "state")) == findings(whole.values())


def test_a_peer_that_changes_its_name_is_named_alike(tmp_path):
    days = [
        [
            write_conns(tmp_path / f"logs/conn.0{day}.log", calls(clock(600, 8, 0.3, day * 30 * HOUR))),
            write_lookups(
                tmp_path / f"logs/dns.0{day}.log", [(day * 30 * HOUR, HOST, name, "NOERROR", SERVER)]
            ),
        ]
        for day, name in enumerate(["www.first.example", "www.second.example"])
    ]
    for logs in days:
        detect(None, logs, state=tmp_path / "cut")
    detect(None, tmp_path / "logs", state=tmp_path / "whole")
    assert_same(tmp_path / "cut", comparable(tmp_path / "whole"))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_any_number_of_threads_and_any_size_of_block(threads, traffic, whole, monkeypatch, tmp_path):
    monkeypatch.setattr(summaries, "EVENTS_FOR_THREADS", 1)
    monkeypatch.setattr(summaries, "cores", lambda: threads)
    monkeypatch.setattr(BOUNDS, "block_bytes", 100_000 * threads**2)
    detect(None, traffic.write(tmp_path), state=tmp_path / "state")
    assert_same(tmp_path / "state", whole)


def test_another_version_of_polars_may_hash_differently(seed, traffic, monkeypatch, tmp_path):
    model, own = rule_model(), {pl.Expr: pl.Expr.hash, pl.DataFrame: pl.DataFrame.hash_rows}
    for name in ("same", "upgraded"):
        for number, (began, ended) in enumerate(cuts(seed, 2)):
            for owner, method in own.items() if name == "upgraded" else ():
                monkeypatch.setattr(
                    owner, method.__name__, lambda self, *_, m=method, n=number, **__: m(self, n + 1)
                )
            logs = traffic.write(tmp_path / name, began, ended, f".{number:02}")
            detect(model, logs, state=tmp_path / name / "state")
    assert_same(tmp_path / "upgraded/state", comparable(tmp_path / "same/state"))

"""`--memory`. How much is used belongs to the benchmarks."""

import json
import os
from dataclasses import asdict
from urllib.request import urlopen

import pytest

from benchmarks import busy_site
from fedids.core.bounds import BOUNDS, Bounds
from fedids.core.errors import FedidsError
from fedids.core.memory import LEAST, checked_size, default_size, parse_size
from fedids.detection.run import detect
from fedids.flows.files import content
from fedids.outputs.metrics import serving_metrics
from tests.detection.office import HOST, Conn, browsing, calls, clock, inside, named, outside, write_conns
from tests.detection.support import HOUR, alerts_in

pytestmark = pytest.mark.slow


@pytest.fixture
def smallest(monkeypatch):
    bounds = Bounds()
    bounds.fit(LEAST)
    for name, value in asdict(bounds).items():
        monkeypatch.setattr(BOUNDS, name, value)


@pytest.mark.parametrize(
    ("text", "size"),
    [("150", 150e6), ("150M", 150e6), ("150 mb", 150e6), ("1.5GB", 1.5e9), ("2GiB", 2**31), ("7B", 7)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "lots", "150 megs", "1e3", "5iB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(FedidsError, match="is not a size"):
        parse_size(text)


def test_a_bounded_detector_finds_a_beacon_and_too_small_a_bound_is_refused(fedids, tmp_path):
    beacon = [Conn(at, HOST, "203.0.113.13") for at in clock(60, 12, 0.3)]
    log = write_conns(tmp_path / "conn.log", [*browsing(12), *beacon])
    (alert,) = map(json.loads, fedids("detect", log, "--memory", "150MB").stdout.splitlines())
    assert (alert["fedids"]["host"], alert["fedids"]["count"]) == (HOST, len(beacon))
    refused = fedids("detect", log, "--memory", "20MB", status=2)
    assert refused.stdout == ""
    assert "needs at least 100MB" in refused.stderr


def test_the_smallest_bound_is_accepted():
    assert checked_size("100MB") == 100_000_000
    with pytest.raises(FedidsError, match="at least 100MB"):
        checked_size("99MB")


@pytest.mark.parametrize(
    ("groups", "limits", "size"),
    [
        ("0::/", {"memory.max": 800_000_000}, 200_000_000),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 600_000_000}, 150_000_000),
        ("0::/a/b", {"a/b/memory.max": 900_000_000, "a/memory.max": 600_000_000}, 150_000_000),
        ("5:cpu:/b\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 800_000_000}, 200_000_000),
        ("0::/", {"memory.max": 200_000_000}, LEAST),
        ("0::/", {"memory.max": "max"}, None),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/a", {"b/memory.max": 600_000_000}, None),
        (None, {}, None),
    ],
)
def test_the_default_is_a_quarter_of_the_control_groups_or_the_machines_memory(
    groups, limits, size, tmp_path
):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert default_size(tmp_path) == (size or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


def test_beacons_are_found_among_thousands_of_busy_hosts(tmp_path):
    truth = busy_site.write_site(tmp_path, hosts=2000, beacons=20, hours=8)
    summary = detect(None, sorted(tmp_path.glob("*.log")), home=[busy_site.HOME])
    found = set(named(summary.incidents))
    assert len(found & set(truth["infected"])) >= 19
    assert len(found - set(truth["infected"])) <= 2
    assert summary.status.summaries_dropped == 0


@pytest.mark.usefixtures("smallest")
def test_the_smallest_bound_holds_five_thousand_beacons(tmp_path):
    conns = [
        c for n in range(5000) for c in calls(clock(600, 4.4, 0.1, seed=n), outside(n), inside(n), port=4444)
    ]
    summary = detect(None, write_conns(tmp_path / "conn.log", conns))
    assert named(summary.incidents) == dict.fromkeys(map(inside, range(5000)), "beacon")


NOISE = {
    "one host's sweep": lambda n: Conn(n * 2, "10.0.0.99", outside(n % 25_000), 23 + n // 25_000, state="S0"),
    "one host's visits": lambda n: Conn(n * 2, "10.0.0.99", outside(n % 25_000), sent=n),
    "forged home sources": lambda n: Conn(n * 2, inside(n), outside(n % 25_000), 80, state="S0"),
    "outside sources": lambda n: Conn(n * 2, outside(n % 25_000), inside(n), 80 + n % 9, state="S0"),
}


@pytest.mark.parametrize("noise", NOISE)
def test_no_host_pushes_out_anothers_history_and_the_loss_is_told(noise, monkeypatch, tmp_path):
    monkeypatch.setattr(BOUNDS, "table_bytes", 1_000_000)
    monkeypatch.setattr(content, "_MOST_LINES", 4000)
    beacon, state, out = calls(clock(HOUR, jitter=0.3)), tmp_path / "state", tmp_path / "alerts"
    log = write_conns(tmp_path / "conn.log", [*browsing(), *beacon, *map(NOISE[noise], range(40_000))])
    summary = detect(None, log, state=state, to=out)
    own = [(one.severity, one.count) for one in summary.incidents if one.host == HOST]
    assert own == [("medium", len(beacon))]
    assert summary.status.summaries_dropped > 0
    assert summary.status.summary_bytes <= 1_000_000
    (health,) = (alert for alert in alerts_in(out) if alert["fedids"]["family"] == "health")
    assert "--memory" in health["event"]["reason"]
    with serving_metrics("127.0.0.1:0", state) as port, urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        metrics = dict(line.rsplit(" ", 1) for line in page.read().decode().splitlines())
    assert float(metrics["fedids_summaries_dropped_total"]) == summary.status.summaries_dropped
    assert float(metrics['fedids_problem{kind="memory"}']) == 1


def test_what_has_expired_is_removed_and_is_no_loss(tmp_path):
    sizes = []
    for week in range(16):
        visits = range(week * 5000, (week + 1) * 5000)
        conns = [
            Conn(n * 7 * 24 * HOUR / 5000, inside(n % 4), f"{60 + n // 62500}.{n // 250 % 250}.{n % 250}.1")
            for n in visits
        ]
        status = detect(
            None, write_conns(tmp_path / f"conn.{week}.log", conns), state=tmp_path / "state"
        ).status
        sizes.append(status.summary_bytes)
    assert (status.summaries_dropped, status.problems) == (0, {})
    # A use of a service is remembered for a month, and nothing for longer.
    assert max(sizes[10:]) < 1.6 * sizes[4]


def test_forged_sources_that_get_an_answer_have_no_shares_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr(BOUNDS, "table_bytes", 1_000_000)
    monkeypatch.setattr(content, "_MOST_LINES", 4000)
    beacon = calls(clock(HOUR, jitter=0.3))
    forged = [
        Conn(
            6.5 * HOUR + n / 100,
            f"10.{9 + n // 62500}.{n // 250 % 250}.{n % 250}",
            "203.0.113.80",
            80,
            state="REJ",
        )
        for n in range(40_000)
    ]
    log = write_conns(tmp_path / "conn.log", [*browsing(), *beacon, *forged])
    log.write_text(log.read_text().replace("\tREJ\t", "\tS1\t"))
    summary = detect(None, log)
    assert summary.status.summaries_dropped > 0
    assert [(one.severity, one.count) for one in summary.incidents if one.host == HOST] == [
        ("medium", len(beacon))
    ]
    assert [(one.count, one.evidence[0].count) for one in summary.incidents if one.family == "dos"] == [
        (40_000, 40_000)
    ]

"""The hosts of the real captures, in their first day, with no model."""

from dataclasses import replace
from datetime import timedelta

import polars as pl
import pytest

from benchmarks.detect_hosts import CAMPUS, STEP, captures, first_day, replay
from fedids.detection.incidents.hosts import ranked_hosts
from fedids.detection.run import detect
from fedids.flows import read_flows

# The minutes from each infected host's first flow until it is named, when its log is followed.
MINUTES = {
    CAMPUS: 13,
    "ctu-128-1-miuref": 90,
    "ctu-140-1-bunitu": 655,
    "ctu-153-1-dridex": 620,
    "ctu-246-1-dridex": 60,
    "ctu-238-1-trickbot": 90,
    "ctu-241-1-trickbot": 85,
    "ctu-4": 730,
    "ctu-91-conficker": 2,
    "iot23-34-1": 35,
    "iot23-42-1": 40,
    "ctu-nmap": 44,
}


@pytest.fixture(scope="module")
def by_name(shared):
    return {capture.name: capture for capture in captures(shared / "captures")}


def test_twelve_of_fourteen_infected_hosts_are_named_and_no_benign_one(by_name):
    infected, benign = [], []
    for capture in by_name.values():
        flows, runs = read_flows(capture.path), {}
        for host in (*capture.malicious, *capture.benign):
            day, _ = first_day(flows, host)
            if day.table.height not in runs:
                runs[day.table.height] = replay(day, capture.home)
            incidents, named = runs[day.table.height]
            (infected if host in capture.malicious else benign).append((capture.name, host, host in named))
        if capture.name == CAMPUS:
            assert ranked_hosts(incidents)[0].address == capture.malicious[0]
    assert (len(infected), len(benign)) == (14, 19)
    assert sum(named for *_, named in infected) >= 12, infected
    assert [row for row in benign if row[-1]] == []


@pytest.mark.parametrize("name", MINUTES)
def test_a_followed_host_is_named_in_time(name, by_name):
    capture = by_name[name]
    (host,) = capture.malicious
    day, began = first_day(read_flows(capture.path), host)
    soon = day.table.filter(day.table["start"] < began + timedelta(minutes=MINUTES[name]) + STEP)
    _, times = replay(replace(day, table=soon), capture.home, step=STEP)
    assert host in times
    assert round((times[host] - began) / timedelta(minutes=1)) <= MINUTES[name]


def test_no_call_of_a_bot_is_in_two_incidents_of_one_family(by_name):
    capture = by_name["iot23-34-1"]
    table, found = read_flows(capture.path).table, detect(None, capture.path).incidents
    bots = [one for one in found if one.family == "botnet"]
    ports = {item.port for one in bots for item in one.evidence}
    calls = table.filter(pl.col("src_ip") == capture.malicious[0], pl.col("dst_port").is_in(ports - {None}))
    assert 5000 < sum(one.count for one in bots) <= calls.height
    assert (
        sum(item.count for one in bots for item in one.evidence if item.detector == "dead-server")
        <= calls.height
    )


def test_a_bot_that_is_active_for_weeks_does_not_stay_medium(by_name):
    runs = [
        detect(None, by_name[name].path).incidents for name in ("ctu-238-1-trickbot", "ctu-241-1-trickbot")
    ]
    longest = max(runs, key=len)
    assert max(one.last for one in longest) - min(one.first for one in longest) > timedelta(days=20)
    assert longest[0].severity in ("high", "critical")

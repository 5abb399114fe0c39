"""A state of format version 2 opens whole, with its recent traffic."""

import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from fedids.detection.run import detect
from fedids.detection.store.database import Store
from tests.detection import halves
from tests.detection.office import stored
from tests.paths import STORED

STATE = STORED / "state-2-recent"
# Runs the upgrade, and kills itself at the nth statement that changes the database. Prints their number.
KILLED = """
import os, signal, sqlite3, sys

left, connect = int(sys.argv[1]), sqlite3.connect

def trace(statement):
    global left
    if not statement.lstrip().upper().startswith(("SELECT", "PRAGMA", "BEGIN")):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), signal.SIGKILL)

def traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection

sqlite3.connect = traced

from fedids.detection.engine import Engine
from fedids.detection.store.database import Store

with Store("state") as store:
    Engine(None, store)
print(-left)
"""


def copied(folder):
    shutil.copytree(STATE, folder / "state")
    return folder


def carry_on(folder):
    """Logs have the relative names that they had before the upgrade."""
    with chdir(folder):
        detect(None, halves.write_half(Path("logs"), later=True), state="state")
    return stored(folder / "state")


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    return carry_on(copied(tmp_path_factory.mktemp("upgraded")))


def own(incidents, host):
    return [
        (one.severity, one.count, [item.detector for item in one.evidence])
        for one in incidents
        if one.host == host
    ]


def test_neither_half_shows_them_alone(tmp_path):
    before = stored(copied(tmp_path) / "state")
    after = detect(None, halves.write_half(tmp_path, later=True)).incidents
    assert {one.host for one in before} == {halves.REPORTED}
    assert {one.host for one in after} == {halves.REPORTED, halves.REGULAR}
    assert own(after, halves.REGULAR) == [("medium", len(halves.POLLING), ["beacon"])]


@pytest.mark.parametrize(
    ("host", "flows", "behaviour"),
    [
        (halves.SWEEPER, halves.SWEEP, "sweep"),
        (halves.CALLER, halves.BEACON, "beacon"),
        (halves.TUNNELLER, halves.TUNNEL, "dns-tunnel"),
    ],
    ids=["sweep", "beacon", "tunnel"],
)
def test_two_halves_make_one_finding(host, flows, behaviour, upgraded):
    # The stored tunnel's domain is example.com, which is a well-known one.
    severity = "low" if behaviour == "dns-tunnel" else "medium"
    assert own(upgraded, host) == [(severity, len(flows), [behaviour])]


def test_a_service_that_was_used_before_is_still_established(upgraded):
    (found,) = (one for one in upgraded if one.host == halves.REGULAR)
    assert (found.severity, "has been used here for 9." in found.summary) == ("low", True)


def test_an_open_incident_goes_on_and_counts_no_flow_twice(upgraded, tmp_path):
    (before,) = stored(copied(tmp_path) / "state")
    (after,) = (one for one in upgraded if one.host == halves.REPORTED)
    assert (after.id, after.first, after.count) == (before.id, before.first, len(halves.GOING_ON))
    assert [item.count for item in after.evidence] == [len(halves.GOING_ON)]


def test_the_logs_from_before_are_not_read_again_and_the_upgrade_alone_changes_no_count(tmp_path):
    (before,) = stored(copied(tmp_path) / "state")
    with Store(tmp_path / "state") as store:
        scored = store.status().rows_scored
    with chdir(tmp_path):
        summary = detect(None, halves.write_half(Path("logs"), later=False), state="state")
    assert (summary.skipped, summary.lookups, summary.status.rows_scored) == (scored, 0, scored)
    assert [(one.id, one.count, one.severity) for one in stored(tmp_path / "state")] == [
        (before.id, before.count, before.severity)
    ]


@pytest.mark.slow
def test_a_kill_during_the_upgrade_loses_nothing(upgraded, tmp_path):
    def upgrade(statement):
        command = [sys.executable, "-c", KILLED, str(statement)]
        return subprocess.run(
            command, cwd=copied(tmp_path / str(statement)), capture_output=True, text=True, check=False
        )

    def essence(incidents):
        return sorted(
            (one.host, one.severity, one.count, one.first, one.last, one.summary) for one in incidents
        )

    statements = int(upgrade(0).stdout)
    for statement in (2, statements // 4, statements // 2, statements - 2, statements):
        assert upgrade(statement).returncode == -signal.SIGKILL
        assert essence(carry_on(tmp_path / str(statement))) == essence(upgraded)

"""Detectors from other packages, beside the built-in ones."""

import json
import os
import sys

import pytest

from tests.detection.office import HOST, browsing, calls, clock, write_conns

MODULE = """
import polars as pl

from fedids.detection.detector import Finding


def sound(batch):
    yield Finding("other", "Telnet", "used Telnet", 1.0, batch.contacts.filter(pl.col("dst_port") == 23))


def chat(batch):
    yield Finding("other", "Chat", "used IRC", 1.0, batch.contacts.filter(pl.col("dst_port") == 6667))


def wrong_column(batch):
    yield Finding("other", "Odd", "is odd", 1.0, batch.contacts.filter(pl.col("door") == 23))


def wrong_family(batch):
    yield Finding("gremlins", "Odd", "is odd", 1.0, batch.contacts)


def wrong_flows(batch):
    yield Finding("other", "Odd", "is odd", 1.0, batch.contacts.with_columns(pl.col("serial") + 10**9))


def no_finding(batch):
    return ["odd"]


def late(batch):
    yield Finding("other", "Odd", "is odd", 1.0, batch.contacts)
    raise KeyError("odd")
"""


@pytest.fixture
def alerts_with(fedids, tmp_path):
    """Runs the command with these detectors installed."""

    def run(log, **points):
        info = tmp_path / "lib/extras-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Name: extras\nVersion: 1\n")
        lines = [f"{name} = extras:{function}" for name, function in points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[fedids.detector]", *lines]))
        (tmp_path / "lib/extras.py").write_text(MODULE)
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "lib"), *sys.path])}
        return [json.loads(line) for line in fedids("detect", log, env=env).stdout.splitlines()]

    return run


def severities(alerts):
    return {
        (one["family"], one["host"]): one["severity"]
        for one in (alert["fedids"] for alert in alerts)
        if one["family"] != "health"
    }


@pytest.mark.parametrize(
    "fault", ["wrong_column", "wrong_family", "wrong_flows", "no_finding", "late", "missing"]
)
def test_a_broken_one_stops_only_itself_and_gives_a_health_alert(fault, alerts_with, tmp_path):
    conns = [*browsing(8), *calls(clock(600, 8, 0.3)), *calls([9, 99, 400], "10.0.1.9", "10.0.0.8", port=23)]
    alerts = alerts_with(write_conns(tmp_path / "conn.log", conns), broken=fault, telnet="sound")
    assert severities(alerts) == {("botnet", HOST): "medium", ("other", "10.0.0.8"): "medium"}
    (health,) = (alert for alert in alerts if alert["fedids"]["family"] == "health")
    assert "'broken'" in health["event"]["reason"]


def test_a_medium_finding_does_not_take_the_place_of_the_hosts_real_one(shared, alerts_with):
    log = shared / "captures/iot23-34-1.conn.log.gz"
    before = alerts_with(log)
    after = alerts_with(log, chat="chat")
    ranks = ("low", "medium", "high", "critical")

    def highest(alerts, family):
        return max(ranks.index(a["fedids"]["severity"]) for a in alerts if a["fedids"]["family"] == family)

    assert highest(after, "botnet") >= highest(before, "botnet") >= ranks.index("high")
    assert highest(after, "other") == ranks.index("medium")

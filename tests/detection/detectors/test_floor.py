"""Whatever a model says, a site reports all that it would have found without one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_network

import numpy as np
import pytest

from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.severity import without_model
from fedids.detection.run import detect, follow
from fedids.models.file import save_model
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import proposals_of
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    browsing,
    calls,
    clock,
    inside,
    outside,
    write_conns,
)
from tests.detection.support import HOUR, alerts_in, always, foreign_model, rule_model, until


def at_random(seed):
    """A model that is sure of most flows, and gives them several families."""
    model = rule_model((16,))
    weights = np.random.default_rng(seed).normal(size=model.weights.shape).astype(np.float32)
    return replace(model, weights=weights)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """An office with findings of every severity, and a crowd whose flows a model may flag before them."""
    crowd = [
        Conn(60 * n + host, source(host), target, port)
        for source, target, port in ((inside, "203.0.113.200", 4444), (outside, "10.0.0.22", 22))
        for host in range(60)
        for n in range(6)
    ]
    planted = [
        *calls(clock(100, 6, 0.3, HOUR), "192.0.2.13", "10.0.0.3", port=4444),
        *calls(clock(100, 6, 0.3, HOUR), SERVER, "10.0.0.4", port=4444),
        *calls(clock(600, 8, 0.3, HOUR), "192.0.3.13"),
        *calls(clock(900, 8, start=HOUR), "192.0.4.13"),
        *calls(clock(900, 8, start=HOUR), "192.0.5.13", "10.0.0.8"),
        *(Conn(2 * HOUR + n / 10, HOST, inside(n), 445, state="S0") for n in range(400)),
        *(Conn(3 * HOUR + 3 * n, "198.51.100.9", "10.0.0.22", 22, 1500, 2500) for n in range(400)),
        Conn(4 * HOUR, "10.0.0.9", "192.0.6.13", sent=20 * 10**9, duration=HOUR),
    ]
    return write_conns(tmp_path_factory.mktemp("floor") / "conn.log", [*browsing(9), *crowd, *planted])


def findings(incidents):
    return {
        (one.host, one.role, one.family, item.detector, item.peer, item.port, item.strength, item.text)
        for one in incidents
        for item in one.evidence_alone
    }


def levels(incidents):
    worst = {}
    for one in incidents:
        worst[one.host, one.family] = max(
            worst.get((one.host, one.family), 0), SEVERITIES.index(one.severity)
        )
    return worst


def actions(incidents, home=("10.0.0.0/8",)):
    site = SiteAddresses(list(map(ip_network, home)))
    return {(one.kind, one.address, one.cautions) for found in incidents for one in proposals_of(found, site)}


@pytest.fixture(scope="module")
def alone(log):
    incidents = detect(None, log).incidents
    assert {one.severity for one in incidents} >= {"low", "medium", "high"}
    assert {kind for kind, *_ in actions(incidents)} == {"block", "isolate"}
    return incidents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "argument"),
    [
        *((always, family) for family in ("benign", "botnet", "brute-force", "scan", "infiltration")),
        *((at_random, seed) for seed in range(3)),
    ],
)
def test_no_model_hides_or_lowers_a_finding_or_changes_an_action(log, alone, make, argument):
    joined = detect(make(argument), log).incidents
    assert findings(joined) == findings(alone)
    assert all(levels(joined)[key] >= level for key, level in levels(alone).items())
    assert levels(filter(None, map(without_model, joined))) == levels(alone)
    assert actions(joined) == actions(alone)


def test_a_host_keeps_its_own_alert_when_a_model_names_a_crowd_at_the_same_server(tmp_path):
    few, many = [0, 70, 200, 290, 500], [0, 70, *(200 + n / 10 for n in range(100))]
    crowd = [one for n in range(30) for one in calls(many, src=inside(n), port=6667)]
    own = [*calls([600 + at for at in few], port=6667), *calls(clock(600, 8, 0.3, HOUR), "192.0.2.13")]
    detect(rule_model(), write_conns(tmp_path / "conn.log", crowd + own), to=tmp_path / "alerts.jsonl")
    alerts = [one["fedids"] for one in alerts_in(tmp_path / "alerts.jsonl")]
    assert any("hosts" in one for one in alerts)
    assert HOST in [one.get("host") for one in alerts]


def test_a_followed_log_that_the_model_cannot_score_still_gives_its_incidents(tmp_path):
    save_model(foreign_model(), tmp_path / "model.safetensors")
    log = write_conns(tmp_path / "conn.log", calls(clock(100, 6, 0.3), port=4444))
    stop, to = threading.Event(), tmp_path / "alerts.jsonl"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(follow, tmp_path / "model.safetensors", [log], stop, to=to)
        try:
            until(lambda: running.done() or HOST in [one["fedids"].get("host") for one in alerts_in(to)])
        finally:
            stop.set()
    assert "cannot score" in running.result().problems["model"]

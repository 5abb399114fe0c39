"""A site's own rules."""

from datetime import UTC, datetime, timedelta

import pytest

from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.run import detect
from fedids.detection.settings import Settings
from fedids.detection.store.database import Store
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    inside,
    stored,
    write_claims,
    write_conns,
    write_lookups,
)
from tests.detection.support import HOUR

DESKTOPS = {"name": "Many desktops", "ports": 3389, "distinct": "destination", "count": 5, "window": 600}
MIXED = [
    Conn(1, "10.0.0.1", SERVER, 443, sent=100),
    Conn(2, "10.0.0.2", SERVER, 6665, sent=9000, received=10),
    Conn(3, "10.0.0.3", "10.0.1.1", 53, proto="udp"),
    Conn(4, "10.0.0.4", "198.51.100.1", 443, state="REJ"),
    Conn(5, "192.0.2.5", "10.0.1.1", 443),
]


def by_rules(logs, *rules, **options):
    incidents = detect(None, logs, settings=Settings(rules=rules), **options).incidents
    return [one for one in incidents if any(item.detector.startswith("rule: ") for item in one.evidence)]


def desktops(gap, hosts=6, start=0):
    return [Conn(start + n * gap, HOST, inside(n % hosts), 3389) for n in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "sources"),
    [
        ({}, "12345"),
        ({"sources": "10.0.0.2/31"}, "23"),
        ({"except_sources": "10.0.0.0/24"}, "5"),
        ({"destinations": SERVER, "except_ports": 443}, "2"),
        ({"except_destinations": [SERVER, "10.0.0.0/8"]}, "4"),
        ({"ports": [53, "6660-6669"]}, "23"),
        ({"protocols": "udp"}, "3"),
        ({"direction": "outbound"}, "124"),
        ({"direction": "internal"}, "3"),
        ({"direction": "inbound"}, "5"),
        ({"state": "failed"}, "4"),
        ({"least_sent": 9000, "most_received": 10}, "2"),
        ({"most_sent": 100, "least_received": 1}, "1"),
        ({"names": "*.rare.example"}, "1"),
        ({"except_names": "www.rare.example"}, "2345"),
    ],
)
def test_filters(given, sources, tmp_path):
    write_conns(tmp_path / "conn.log", MIXED)
    write_lookups(tmp_path / "dns.log", [(0, "10.0.0.1", "www.rare.example", "NOERROR", SERVER)])
    assert "".join(sorted(one.host[-1] for one in by_rules(tmp_path, {"name": "Any", **given}))) == sources


@pytest.mark.slow
@pytest.mark.parametrize(("event", "host"), [("lookup", 1), ("handshake", 2), ("request", 3)])
def test_each_kind_of_event(event, host, tmp_path):
    write_conns(tmp_path / "conn.log", MIXED)
    write_lookups(tmp_path / "dns.log", [(0, "10.0.0.1", "a.tool.example", "NOERROR")])
    handshake, request = (Conn(1, f"10.0.0.{n}", SERVER, src_port=50000) for n in (2, 3))
    asked = {"method": "GET", "host": "a.tool.example", "uri": "/"}
    write_claims(tmp_path / "web.log", [(handshake, {"server_name": "a.tool.example"}), (request, asked)])
    [incident] = by_rules(tmp_path, {"name": "A tool", "event": event, "names": "*.tool.example"})
    assert incident.title == f"A tool from 10.0.0.{host}"
    assert incident.reasons[0].startswith(f"1 {event} for a.tool.example ")
    assert incident.evidence[0].peer == (None if event == "lookup" else SERVER)


@pytest.mark.parametrize("severity", ["low", "medium", "high", "critical"])
def test_distinct_values_in_a_window_give_an_ordinary_incident(severity, tmp_path):
    rule = DESKTOPS | {"severity": severity, "family": "exploit"}
    [incident] = by_rules(write_conns(tmp_path / "conn.log", desktops(60)), rule)
    assert (incident.host, incident.severity, incident.family, incident.count) == (
        HOST,
        severity,
        "exploit",
        6,
    )
    assert incident.reasons == [
        "6 connections matched the site's rule 'Many desktops': "
        "6 distinct destinations within 10 minutes, where 5 are enough."
    ]


@pytest.mark.parametrize("conns", [desktops(200), desktops(60, hosts=4)])
def test_too_slow_or_too_few_gives_nothing(conns, tmp_path):
    assert by_rules(write_conns(tmp_path / "conn.log", conns), DESKTOPS) == []


def test_a_key_without_the_source_gives_the_targets_incident(tmp_path):
    log = write_conns(tmp_path / "conn.log", [Conn(n, inside(n), HOST, 3389) for n in range(6)])
    [incident] = by_rules(log, DESKTOPS | {"key": "destination", "distinct": "source"})
    assert (incident.title, incident.count) == (f"Many desktops from many hosts to {HOST}", 6)


@pytest.mark.slow
def test_windows_outlast_restarts_and_other_rules_coming_and_going(tmp_path):
    conns, other = [*desktops(60), *desktops(60, start=30 * HOUR)], {"name": "Other", "ports": 1}
    by_rules(write_conns(tmp_path / "conn.log", conns), DESKTOPS, state=tmp_path / "whole")
    lines = (tmp_path / "conn.log").read_text().splitlines(keepends=True)
    for number, row in enumerate(lines[3:]):
        (log := tmp_path / f"conn.{number:02}.log").write_text("".join([*lines[:3], row]))
        by_rules(log, *([other] if number % 2 else []), DESKTOPS, state=tmp_path / "cut")
    assert len(stored(tmp_path / "whole")) == 2
    assert stored(tmp_path / "cut") == stored(tmp_path / "whole")


def test_suppressions_hold(tmp_path):
    with Store(tmp_path / "state", create=True) as store:
        store.suppress(Suppression("the help desk", datetime.now(UTC) + timedelta(days=1), HOST))
    log = write_conns(tmp_path / "conn.log", desktops(60))
    summary = detect(None, log, state=tmp_path / "state", settings=Settings(rules=[DESKTOPS]))
    assert (summary.incidents, summary.suppressed) == ([], 6)


def test_each_tenant_is_counted_alone(tmp_path):
    for tenant, hosts in (("east", 4), ("west", 4), ("north", 5), ("south", 5)):
        write_conns(tmp_path / tenant / "conn.log", [Conn(n, inside(n), SERVER, 3389) for n in range(hosts)])
    tenants = {name: {"paths": name} for name in ("east", "west", "north", "south")}
    rule = DESKTOPS | {"key": "destination", "distinct": "source", "tenants": ["east", "west", "north"]}
    incidents = detect(None, tmp_path, settings=Settings(tenants=tenants, rules=[rule])).incidents
    assert [(one.tenant, one.count) for one in incidents] == [("north", 5)]

"""Tenants' hosts stay apart, though they have the same addresses."""

from datetime import UTC, datetime, timedelta

import pytest

from fedids.core.errors import FedidsError
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.run import detect
from fedids.detection.settings import Settings
from fedids.detection.store.database import Store
from tests.detection.office import HOST, SERVER, Conn, calls, clock, line, outside, write_conns, write_lookups
from tests.detection.support import HEADER, HOUR

BY_PATH = Settings(tenants={name: {"paths": [name]} for name in ("east", "west")})
BY_SENSOR = Settings(tenants={name: {"sensors": [f"{name}-*"]} for name in ("east", "west")})


def beacon(start=0, src=HOST):
    return calls(clock(290, 12, 0.2, start + 9), src=src, port=4444, src_port=40000)


def write_stream(path, by_sensor):
    """One log that names each row's sensor."""
    rows = sorted((conn, sensor) for sensor, conns in by_sensor.items() for conn in conns)
    lines = (f"{line(conn)[:-1]}\t{sensor}\n" for conn, sensor in rows)
    path.write_text(f"{HEADER[:-1]}\t_system_name\n{''.join(lines)}")
    return path


def test_two_tenants_failures_make_no_sweep(tmp_path):
    tries = [Conn(n * 60, HOST, outside(n), 23, state="S0") for n in range(50)]
    log = write_stream(tmp_path / "conn.log", {"east-1": tries[::2], "west-1": tries[1::2]})
    assert [one.family for one in detect(None, log).incidents] == ["scan"]
    assert detect(None, log, settings=BY_SENSOR).incidents == []


def test_the_same_flows_in_two_tenants_are_no_repeats_and_give_two_incidents(tmp_path):
    log = write_stream(tmp_path / "conn.log", {"east-1": beacon(), "west-1": beacon(), "west-2": beacon()})
    summary = detect(None, log, settings=BY_SENSOR)
    assert summary.repeated == len(beacon())
    assert sorted((one.tenant, one.host, one.count) for one in summary.incidents) == [
        (tenant, HOST, len(beacon())) for tenant in ("east", "west")
    ]
    assert len({one.id for one in summary.incidents}) == 2


def test_a_folders_lookups_name_only_its_own_tenants_flows(tmp_path):
    for tenant in ("east", "west"):
        write_conns(tmp_path / tenant / "2026-03-02/conn.log", beacon())
    write_lookups(tmp_path / "west/2026-03-02/dns.log", [(1, HOST, "www.rare.example", "NOERROR", SERVER)])
    incidents = detect(None, tmp_path, settings=BY_PATH).incidents
    assert {one.tenant: one.evidence[0].name for one in incidents} == {
        "east": None,
        "west": "www.rare.example",
    }


def test_a_tenant_has_its_own_home_and_roles(tmp_path):
    mail = [Conn(n * 20, "192.0.2.25", outside(n), 25, sent=5000) for n in range(150)]
    for tenant in ("east", "west", "north"):
        write_conns(tmp_path / tenant / "conn.log", mail)
    tenants = {name: {"paths": name, "home": "192.0.2.0/24"} for name in ("east", "west")}
    tenants["west"]["roles"] = {"mail_server": "192.0.2.25"}
    incidents = detect(None, tmp_path, settings=Settings(tenants=tenants)).incidents
    assert {one.tenant: one.home for one in incidents} == {"east": True, None: False}


def test_an_outside_attacker_has_an_incident_in_each_tenant(tmp_path):
    for tenant in ("east", "west"):
        tries = [Conn(n, SERVER, HOST, n + 1, state="REJ") for n in range(100)]
        write_conns(tmp_path / tenant / "conn.log", tries)
    incidents = detect(None, tmp_path, settings=BY_PATH).incidents
    assert sorted((one.tenant, one.count) for one in incidents) == [("east", 100), ("west", 100)]


@pytest.mark.slow
def test_verdicts_and_suppressions_stay_in_their_tenant_and_the_state_remembers_tenants(tmp_path):
    def day(number, **options):
        logs = [
            write_conns(tmp_path / tenant / f"conn.0{number}.log", beacon(number * 30 * HOUR + later))
            for later, tenant in enumerate(("east", "west"))
        ]
        return {one.tenant: one for one in detect(None, logs, state=tmp_path / "state", **options).incidents}

    first = day(0, settings=BY_PATH)
    with Store(tmp_path / "state") as store:
        store.set_verdict(first["east"].id, "false")
    assert {tenant: one.verdict for tenant, one in day(1).items()} == {"east": "false", "west": None}
    with Store(tmp_path / "state") as store:
        store.suppress(*Suppression.of(first["west"], "an agent", datetime.now(UTC) + timedelta(days=1)))
    assert list(day(2)) == ["east"]


def test_a_tenant_is_dropped_only_on_purpose(tmp_path):
    log, state = write_conns(tmp_path / "east/conn.log", beacon()), tmp_path / "state"
    detect(None, log, state=state, settings=BY_PATH)
    east = {"east": {"paths": "east"}}
    with pytest.raises(FedidsError, match="has the tenant west, which these settings lack"):
        detect(None, log, state=state, settings=Settings(tenants=east))
    for tenants in (east | {"west": {}}, east):
        assert detect(None, log, state=state, settings=Settings(tenants=tenants)).skipped == len(beacon())


def test_a_log_of_no_tenant_is_pointed_out(tmp_path, caplog):
    log = write_conns(tmp_path / "wets/conn.log", beacon())
    assert [one.tenant for one in detect(None, log, settings=BY_PATH).incidents] == [None]
    assert f"{log} has rows of no tenant" in caplog.text

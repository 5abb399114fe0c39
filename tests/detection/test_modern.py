"""Recent real captures, and synthetic logs of real networks' circumstances, with no model."""

import json
from datetime import timedelta

import pytest

from benchmarks.detect_modern import between, captures, extent, followed, whole
from fedids.detection.run import detect

HOME = ["10.0.0.0/8", "2001:db8:1::/48"]
HOST = "10.20.1.24"
MISSED = {"mta-2026-01-31-lumma", "u42-2023-redline", "lab-c2-ecs-1h"}


@pytest.mark.usefixtures("shared")
def test_twelve_of_fifteen_infected_hosts_are_named_for_the_attack():
    infected = [capture for capture in captures() if capture.malicious]
    missed = {capture.name for capture in infected if not capture.reason(whole(capture))}
    assert (len(infected), missed - MISSED) == (15, set())


@pytest.mark.usefixtures("shared")
def test_no_clean_host_is_named_in_a_whole_capture_or_in_one_that_begins_later():
    clean = [capture for capture in captures() if capture.benign]
    named = []
    for capture in clean:
        flows = capture.read()
        first, last = extent(flows)
        (later,) = followed([between(flows, first + (last - first) / 3, last + timedelta(1))], capture.home)
        loud = (one for one in (*whole(capture), *later) if one.severity != "low")
        named += [one.summary for one in loud if one.host in capture.benign]
    assert (len(clean), named) == (9, [])


@pytest.fixture
def situation(shared):
    return lambda name: detect(None, shared / "situations" / name, home=HOME).incidents


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("proxy", "sync.rare-name.example"),
        ("shared-cdn", "d7x.rare-name.example"),
        ("one-name-many-addresses", "api.rare-name.example"),
        ("icmp-channel", None),
    ],
)
def test_a_beacon_is_medium(name, peer, situation):
    (found,) = situation(name)
    assert (found.host, found.severity, found.evidence[0].name) == (HOST, "medium", peer)


def test_a_device_that_changes_its_address_is_one_host(situation):
    found = situation("changing-address")
    assert (len({one.host for one in found}), {one.severity for one in found}) == (1, {"medium"})


@pytest.mark.parametrize(("name", "severity"), [("mesh-vpn", "low"), ("ssh-automation", "high")])
def test_what_flows_cannot_tell_from_an_attack_is_not_overstated(name, severity, situation):
    assert [one.severity for one in situation(name)] == [severity]


def test_tenants_with_one_range_give_nothing(fedids, shared, tmp_path):
    command = ["detect", shared / "situations/overlapping-ranges", "--home", HOME[0]]
    assert "Sweep" in fedids(*command).stdout
    tenants = (f'[tenants.{name}]\nsensors = ["customer-{name}"]\n' for name in ("east", "west"))
    (tmp_path / "settings.toml").write_text("".join(tenants))
    assert fedids(*command, "--settings", tmp_path / "settings.toml").stdout == ""


@pytest.mark.parametrize(
    ("logs", "pattern"),
    [
        (["safelist-by-name/day1", "safelist-by-name/day2"], "*.vendor.example"),
        (["antivirus-lookups"], "*.scanner-vendor.example"),
    ],
)
def test_a_suppression_by_name_holds(logs, pattern, fedids, shared, tmp_path):
    def alerts(log, *options):
        return fedids("detect", shared / "situations" / log, "--home", HOME[0], *options).stdout.splitlines()

    assert alerts("mesh-vpn", "--state", tmp_path)
    fedids("suppress", "add", tmp_path, "--peer", pattern, "--reason", "our vendor")
    for log in logs:
        assert "medium" in {json.loads(alert)["fedids"]["severity"] for alert in alerts(log)}
        assert alerts(log, "--state", tmp_path) == []

"""Against the OASIS validator and the real nft, in a network namespace of its own."""

import json
import shutil
import socket
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
import stix2
import stix2validator

from fedids.cli.main import app
from fedids.detection.run import detect
from fedids.intelligence.exchange.listings import Indicator, Witness, hour_of
from fedids.intelligence.exports import to_nftables, to_stix
from fedids.intelligence.feeds.matching import Watchlists
from fedids.intelligence.indicators import Listed
from tests.detection.office import HOST, Conn, write_conns
from tests.detection.support import until
from tests.intelligence.support import attack
from tests.outputs.response.namespaces import HOME, OUTSIDE
from tests.outputs.response.test_enforcers import network  # noqa: F401

NOW = datetime(2026, 3, 9, 12, 30, tzinfo=UTC)
LISTED = [
    Listed(
        "0" * 32,
        families,
        ("east", "north"),
        NOW - timedelta(hours=1),
        NOW + timedelta(seconds=left),
        address,
    )
    for address, families, left in (
        ("203.0.113.66", ("brute-force", "scan"), 7200),
        ("2001:db8::1", ("other",), 600),
        ("203.0.113.1", ("botnet",), 0.5),
    )
]


@pytest.fixture
def validate(monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("this test uses no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    options = stix2validator.ValidationOptions(version="2.1", strict=True, strict_types=True)
    yield lambda text: stix2validator.validate_string(text, options)
    assert attempts == []


@pytest.mark.parametrize("listed", [LISTED, []], ids=["some", "none"])
def test_stix_passes_the_validators_strict_checks(validate, listed):
    result = validate(to_stix(listed, NOW))
    assert (result.is_valid, result.errors, result.warnings) == (True, [], [])


def test_stix_counts_the_witnesses_and_names_none():
    bundle = to_stix(LISTED, NOW)
    assert "2 sites" in bundle
    assert [site for site in LISTED[0].sites if site in bundle] == []


def test_the_validator_can_fail(validate):
    assert not validate(to_stix(LISTED, NOW).replace("valid_from", "valid_since")).is_valid


def test_stix_has_the_pattern_and_expiry_and_the_same_objects_when_exported_again():
    objects = json.loads(to_stix(LISTED[:2], NOW))["objects"]
    assert [(one["pattern"], one["valid_until"]) for one in objects if one["type"] == "indicator"] == [
        ("[ipv4-addr:value = '203.0.113.66']", "2026-03-09T14:30:00Z"),
        ("[ipv6-addr:value = '2001:db8::1']", "2026-03-09T12:40:00Z"),
    ]
    assert json.loads(to_stix(LISTED[:2], NOW + timedelta(minutes=5)))["objects"] == objects


def test_a_renewal_is_a_later_version_of_the_same_object():
    hour, first = timedelta(hours=1), LISTED[0]
    versions = [
        first,
        replace(first, sites=("east", "north", "west")),
        replace(first, expires=first.expires + hour),
        replace(first, seen=first.seen + hour, expires=first.expires + hour, families=("botnet",)),
    ]
    objects = [json.loads(to_stix([listed], NOW))["objects"][1] for listed in versions]
    assert len({(one["id"], one["created"]) for one in objects}) == 1
    modified = [datetime.fromisoformat(one["modified"]) for one in objects]
    assert modified == sorted(set(modified))


@pytest.mark.parametrize("hours", [23, 24, 25])
def test_sightings_a_day_apart_give_a_valid_bundle(validate, hours):
    witnesses = [
        Witness(site=site, family="scan", hour=hour_of(NOW.timestamp()) + ahead, signature=bytes(64))
        for site, ahead in (("east", -23), ("north", hours - 23))
    ]
    listed = Listed.of(Indicator(token="0" * 32, witnesses=witnesses), "203.0.113.66")
    assert validate(to_stix([listed], NOW)).is_valid


@pytest.fixture
def nft(tmp_path):
    def run(script):
        command = ["unshare", "--map-root-user", "--net", "sh", "-ec", script]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    if not (shutil.which("nft") and shutil.which("unshare")):
        pytest.skip("needs nft and unshare")
    if failure := run("nft list ruleset").stderr:
        pytest.skip(f"nft cannot work in a new network namespace here: {failure.strip()}")
    for name, listed in (("all", LISTED), ("fewer", LISTED[1:]), ("none", [])):
        (tmp_path / name).write_text(to_nftables(listed, NOW))
    return run


def test_nft_accepts_the_sets(nft):
    assert nft("nft -c -f all; nft -c -f none").returncode == 0
    assert nft("sed -i s/ipv6_addr/ipv4_addr/ all; nft -c -f all").returncode != 0


def test_loading_adds_no_rule_and_loading_again_replaces_the_elements_and_keeps_the_operators_rule(nft):
    def loaded(script):
        done = nft(f"{script}; nft --json list ruleset")
        assert done.returncode == 0, done.stderr
        items = json.loads(done.stdout)["nftables"]
        elements = [one["elem"] for item in items for one in item.get("set", {}).get("elem", [])]
        return {one["val"]: one["timeout"] for one in elements}, sum("rule" in item for item in items)

    assert loaded("nft -f all") == ({"203.0.113.66": 7200, "2001:db8::1": 600}, 0)
    rule = "nft add chain inet fedids mine; nft add rule inet fedids mine ip saddr @listed4 drop"
    assert loaded(f"nft -f all; {rule}; nft -f fewer") == ({"2001:db8::1": 600}, 1)


@pytest.fixture
def export(world, tmp_path):
    """Three sites have reported two attackers. This runs the command at a fourth, and gives its file."""
    world.now = time.time()
    world.see("north east south", *(attack(one, last=world.now) for one in (OUTSIDE[0], OUTSIDE[2])))
    world.exchange()

    def run(format):
        options = ["--format", format, "--out", str(out := tmp_path / f"listed.{format}")]
        app(["indicators", "export", str(world.state("west")), *options], standalone_mode=False)
        return out

    return run


@pytest.mark.slow
def test_the_commands_sets_stop_real_packets_once_a_rule_names_them(export, network):  # noqa: F811
    def arriving():
        return [network.arrives(*ends) for ends in zip(OUTSIDE, HOME, strict=True)]

    network.router.run(f"nft -f {export('nftables')}")
    until(lambda: arriving() == [True, True, True])
    network.router.run("""
        nft add chain inet fedids mine '{ type filter hook forward priority 0; }'
        nft add rule inet fedids mine ip saddr @listed4 drop
        nft add rule inet fedids mine ip6 saddr @listed6 drop
    """)
    assert arriving() == [False, True, False]


def test_the_commands_bundle_is_valid_and_reads_back_in_the_library_and_as_a_feed(export, validate, tmp_path):
    text = (bundle := export("stix")).read_text()
    assert ((result := validate(text)).is_valid, result.warnings) == (True, [])
    indicators = [one for one in stix2.parse(text).objects if one.type == "indicator"]
    assert {one.pattern.split("'")[1] for one in indicators} == {OUTSIDE[0], OUTSIDE[2]}
    assert all(one.valid_from <= datetime.now(UTC) < one.valid_until for one in indicators)
    log = write_conns(tmp_path / "conn.log", [Conn(n, HOST, peer) for n, peer in enumerate(OUTSIDE)])
    (found,) = detect(None, log, watchlist=Watchlists([bundle])).incidents
    assert (found.family, set(found.peers)) == ("indicator", {OUTSIDE[0], OUTSIDE[2]})


def test_a_name_reads_back_as_a_feed_until_it_expires(validate, tmp_path):
    listed = replace(LISTED[0], address=None, name="c2.example.org")
    (bundle := tmp_path / "listed.json").write_text(to_stix([listed], NOW))
    assert validate(bundle.read_text()).is_valid
    assert Watchlists([bundle]).lookup(names := pl.Series(["c2.example.org", "example.org"])) == {}
    now = datetime.now(UTC)
    bundle.write_text(to_stix([replace(listed, seen=now, expires=now + timedelta(hours=1))], now))
    assert list(Watchlists([bundle]).lookup(names)) == ["c2.example.org"]


def test_an_address_about_to_expire_is_left_out_and_not_listed_for_ever():
    assert [line for line in to_nftables(LISTED, NOW).splitlines() if "element" in line] == [
        "add element inet fedids listed4 { 203.0.113.66 timeout 7200s }",
        "add element inet fedids listed6 { 2001:db8::1 timeout 600s }",
    ]

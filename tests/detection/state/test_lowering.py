"""What is ordinary here, or well known, lowers a finding by one step at most and never erases it."""

from datetime import UTC, datetime, timedelta

import pytest

from fedids.detection.incidents.families import SEVERITIES
from fedids.detection.incidents.outbreaks import OWN_ALERTS
from fedids.detection.peers.lists import warning_list
from fedids.detection.peers.vendors import RENTED_RANGES
from fedids.detection.peers.vouches import VOUCHES_FILE, Vouch, Vouched
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    browsing,
    calls,
    clock,
    found_in,
    hourly,
    inside,
    named,
    outside,
    vendor_address,
    vendor_domain,
)
from tests.detection.support import HOUR, alerts_in

# Alone, these are high, medium and low.
BEACONS = {
    "high": lambda dst=SERVER, src=HOST: calls(clock(100, 6, 0.3, HOUR), dst, src, port=4444),
    "medium": lambda dst=SERVER, src=HOST: calls(clock(600, 8, 0.3, HOUR), dst, src),
    "low": lambda dst=SERVER, src=HOST: calls(clock(900, 8, start=HOUR), dst, src),
}
LOWER = {"high": "medium", "medium": "low", "low": "low"}


def severities(incidents, host=HOST):
    return [one.severity for one in incidents if one.host == host]


def visits(port, hosts=8, at=0):
    """To the server's network, too seldom for any behaviour."""
    return [Conn(at + n, inside(n), "203.0.113.200", port, 500 + 99 * n) for n in range(hosts)]


def vouch_for(state, port):
    expires = datetime.now(UTC) + timedelta(days=1)
    vouch = Vouch(address=SERVER, port=port, established=("north", "south"), cleared=(), expires=expires)
    state.mkdir()
    (state / VOUCHES_FILE).write_text(Vouched(services=(vouch,)).model_dump_json())


@pytest.mark.parametrize("alone", BEACONS)
def test_without_context(alone, tmp_path):
    assert severities(found_in(tmp_path, BEACONS[alone]())) == [alone]


@pytest.mark.slow
@pytest.mark.parametrize("alone", BEACONS)
def test_a_vendors_own_range_is_low_and_still_there(alone, tmp_path):
    (found,) = found_in(tmp_path, beacon := BEACONS[alone](vendor_address()))
    assert (found.host, found.severity, found.count) == (HOST, "low", len(beacon))
    assert "Apple" in found.summary


@pytest.mark.parametrize("provider", [name for name in RENTED_RANGES if name in ("amazon-aws", "google-gcp")])
def test_a_rented_address_is_not_well_known(provider, tmp_path):
    address = next(entry for entry in warning_list(provider) if ".0/" in entry).partition(".0/")[0] + ".9"
    assert severities(found_in(tmp_path, BEACONS["high"](address))) == ["high"]


def test_a_tunnel_is_low_under_a_vendors_domain_and_not_under_a_dynamic_one(tmp_path):
    dynamic = next(
        name for entry in warning_list("dynamic-dns") if (name := entry.strip(".")).count(".") == 1
    )
    asked = [
        (n * 5, src, f"{n * 7**40:050x}.t.{domain}", "NOERROR")
        for n in range(1, 150)
        for src, domain in ((HOST, vendor_domain()), ("10.0.0.8", f"mine.{dynamic}"))
    ]
    found = found_in(tmp_path, [], asked)
    assert (severities(found), severities(found, "10.0.0.8")) == (["low"], ["medium"])


@pytest.mark.slow
@pytest.mark.parametrize("users", [8, 500])
@pytest.mark.parametrize("alone", BEACONS)
def test_others_who_use_the_peer_without_the_behaviour_lower_it_by_one_step(alone, users, tmp_path):
    beacon = BEACONS[alone]()
    (found,) = found_in(tmp_path, [*visits(beacon[0].port, users), *beacon])
    assert (found.host, found.severity, found.count) == (HOST, LOWER[alone], len(beacon))


def test_users_count_as_a_share_of_the_site(tmp_path):
    site = [Conn(n / 10, inside(n), "198.18.1.1") for n in range(3000)]
    assert severities(found_in(tmp_path, [*site, *visits(4444), *BEACONS["high"]()])) == ["high"]


@pytest.mark.slow
@pytest.mark.parametrize("alone", BEACONS)
def test_other_sites_word_lowers_by_one_step(alone, tmp_path):
    beacon = BEACONS[alone]()
    vouch_for(tmp_path / "state", beacon[0].port)
    (found,) = found_in(tmp_path / "logs", beacon, state=tmp_path / "state")
    assert (found.severity, found.count) == (LOWER[alone], len(beacon))


def test_forged_calls_make_no_peer_popular(tmp_path):
    forged = [Conn(n, inside(n % 8), "203.0.113.200", 4444, state="S0", history="S") for n in range(40)]
    assert severities(found_in(tmp_path, [*forged, *BEACONS["high"]()])) == ["high"]


@pytest.mark.parametrize("alone", BEACONS)
def test_an_outbreak_is_no_lower_and_a_low_one_stays_low(alone, tmp_path):
    found = found_in(tmp_path, [conn for n in range(12) for conn in BEACONS[alone](src=inside(n))])
    assert {one.host: one.severity for one in found} == dict.fromkeys(map(inside, range(12)), alone)


OUTBREAKS = {
    "beacon": lambda n: calls(clock(173, 6, start=n), src=inside(n), port=4444),
    "dead-server": lambda n: calls(at_random(300, 8, seed=n), src=inside(n), state="S0"),
    "upload": lambda n: [Conn(n, inside(n), SERVER, sent=3 * 10**9, duration=900)],
    "sweep": lambda n: [Conn(n + k, inside(n), outside(k), 23, state="S0") for k in range(60)],
    "lateral-movement": lambda n: [
        Conn(n + k, inside(n), f"10.2.0.{1 + k}", 445, 9000 + k) for k in range(60)
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("behaviour", OUTBREAKS)
def test_each_host_of_an_outbreak_has_an_incident_and_past_twenty_they_share_an_alert(behaviour, tmp_path):
    hosts, out = [inside(n) for n in range(25)], tmp_path / "alerts"
    found = found_in(tmp_path / "logs", [c for n in range(25) for c in OUTBREAKS[behaviour](n)], to=out)
    assert (len(found), named(found)) == (25, dict.fromkeys(hosts, behaviour))
    alerts = [alert["fedids"] for alert in alerts_in(out)]
    own, (shared,) = (
        [one["host"] for one in alerts if not one.get("hosts")],
        [one for one in alerts if one.get("hosts")],
    )
    assert (len(own), sorted([*own, *shared["hosts"]])) == (OWN_ALERTS, sorted(hosts))


def test_five_hosts_that_spread_are_each_as_high_as_one(tmp_path):
    def spreading(hosts):
        conns = [
            c._replace(at=c.at + 30 * HOUR) for n in range(hosts) for c in OUTBREAKS["lateral-movement"](n)
        ]
        return {one.host: one.severity for one in found_in(tmp_path / str(hosts), conns, hours=32)}

    assert spreading(1) == {inside(0): "high"}
    assert spreading(5) == dict.fromkeys(map(inside, range(5)), "high")


def test_a_tunnel_on_every_host_is_an_outbreak(tmp_path):
    asked = [
        (k * 5 + n, inside(n), f"{(k * 99 + n) * 7**40:050x}.rare.example", "NOERROR")
        for k in range(1, 120)
        for n in range(12)
    ]
    assert named(found_in(tmp_path, [], sorted(asked))) == dict.fromkeys(map(inside, range(12)), "dns-tunnel")


SPAM = [Conn(HOUR + 20 * n, HOST, outside(n), 25, 3000 + n) for n in range(60)]
LATER = {
    "visits to a beacon's network": ([*BEACONS["high"](), *visits(4444, at=12 * HOUR)], ["high"]),
    "visits while it goes on": ([*BEACONS["high"](), *visits(4444, at=6 * HOUR)], ["high"]),
    "one mail after spam": ([*SPAM, Conn(20 * HOUR, "10.0.0.3", HOST, 25, 5000)], ["high"]),
    "two days between probes": (
        [
            Conn(hour * HOUR + n, HOST, outside(hour * 20 + n), 23, state="S0")
            for hour in (1, 47)
            for n in range(20)
        ],
        [],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LATER)
def test_later_traffic_changes_nothing_in_one_file_or_in_many(name, tmp_path):
    conns, expected = LATER[name]
    assert severities(found_in(tmp_path / "whole", conns, hours=48)) == expected
    assert severities(hourly(tmp_path / "cron", [*browsing(48), *conns], hours=4)) == expected


@pytest.mark.slow
def test_an_hourly_update_check_is_still_reported_after_a_week_and_stays_low(tmp_path):
    beacon = calls(clock(HOUR, 20 * 24))
    found = found_in(tmp_path, beacon, hours=20 * 24)
    assert [one.severity for one in found] == ["low"] * 20
    assert sum(one.count for one in found) == len(beacon)


def test_a_beacon_that_goes_on_for_weeks_becomes_more_severe(tmp_path):
    beacon = calls(clock(1200, 23 * 24, 0.3))
    found = sorted(found_in(tmp_path, beacon), key=lambda one: one.first)
    levels = [SEVERITIES.index(one.severity) for one in found]
    assert (found[0].severity, found[-1].severity, levels) == ("medium", "high", sorted(levels))
    assert sum(one.count for one in found) == len(beacon)

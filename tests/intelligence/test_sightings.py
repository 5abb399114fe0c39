from dataclasses import replace
from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.core.addresses import parse_address, require_network
from fedids.intelligence.exchange.listings import hour_of
from fedids.intelligence.exchange.messages import window
from fedids.intelligence.exemptions import Exempt
from fedids.intelligence.sightings import seen_in
from tests.detection.office import HOST, Conn, clock, found_in
from tests.intelligence.support import HOUR, NOON, SCANNER, attack, incident

OWN = Exempt.of(["198.51.100.0/24"])
PEERS = {"192.0.2.1": 100, "10.0.0.2": 30, "198.51.100.1": 10}


def seen(*incidents):
    return seen_in(
        incidents, OWN, Exempt.of(["198.51.100.0/24"], [require_network("192.0.2.99")]), window(NOON)
    )


@pytest.mark.parametrize(
    ("one", "reported"),
    [
        (attack(peers=PEERS), [SCANNER]),
        (attack("2001:DB8:0::1"), ["2001:db8::1"]),
        (attack(f"::ffff:{SCANNER}"), [SCANNER]),
        (attack("10.0.0.1", "botnet", peers=PEERS, verdict="true"), ["192.0.2.1"]),
        (attack("10.0.0.1", "botnet", peers=PEERS), []),
        (attack("198.51.100.7", "infiltration", peers=PEERS, verdict="true"), ["192.0.2.1"]),
        (attack("10.0.0.1", "brute-force", role="target", peers=PEERS), ["192.0.2.1"]),
        (attack(family="anomaly", verdict="true"), [SCANNER]),
        (attack(count=1, verdict="true"), [SCANNER]),
        (attack(last=NOON + 9 * HOUR), [SCANNER]),
        (attack("10.0.0.1", "scan", peers=PEERS, verdict="true"), []),
        (attack("10.0.0.1", "dos", role="target", peers=PEERS), []),
        (attack("192.0.2.99", "botnet", peers=PEERS), []),
        (attack(None, "botnet", peers=PEERS, verdict="true"), []),
        (attack(family="anomaly"), []),
        (attack(family="indicator", verdict="true"), []),
        (attack(verdict="false"), []),
        (attack(count=2), []),
        (attack(failed=80), []),
        (attack(failed=150, verdict="true"), []),
        (incident(), []),
        (attack("10.0.0.1", "botnet", peers=PEERS, failed=100, verdict="true"), []),
        (
            attack("10.0.0.1", "exploit", role="target", peers={SCANNER: 120, "192.0.2.1": 30}, failed=30),
            [SCANNER],
        ),
        (attack(last=NOON - 24 * HOUR), []),
        (attack(last=NOON + 400 * HOUR), []),
        (attack("00:1b:44:11:3a:b7"), []),
    ],
)
def test_which_address_an_incident_blames(one, reported):
    assert [address for address, _ in seen(one).addresses] == reported


@pytest.mark.parametrize(
    "address",
    [
        *("10.9.8.7", "172.31.0.1", "192.168.1.1", "100.64.0.1", "127.0.0.1", "169.254.1.1", "0.0.0.0"),
        *("224.0.0.251", "255.255.255.255", "::1", "::", "fe80::1%eth0", "fd12::1", "ff02::fb"),
        *("::ffff:10.0.0.1", "::ffff:198.51.100.3", "198.51.100.3"),
    ],
)
def test_own_addresses_are_never_reported_from_either_end(address):
    inside = attack("10.0.0.1", "botnet", peers={address: 150})
    assert seen(attack(address), inside, replace(inside, role="target")).addresses == {}


@given(st.integers(1, 10**9), st.integers(0, 23))
def test_an_incidents_flows_are_all_counted_once_and_reach_its_last_hour(count, hours):
    found = seen(attack(count=count, hours=hours))
    (flows,) = [*found.addresses.values(), *found.unattributed.values()]
    assert (flows.total(), max(flows)) == (count, hour_of(NOON))


@given(st.ip_addresses())
def test_every_spelling_of_an_address_is_one_address(address):
    canonical = [str(address), address.exploded.upper()]
    if address.version == 4:
        canonical += [f"::ffff:{address}", IPv6Address(f"::ffff:{address}").exploded]
    (one,) = set(map(parse_address, canonical))
    assert all(one in require_network(text) for text in canonical)


@pytest.mark.slow
def test_only_strong_evidence_blames_a_home_hosts_peer(tmp_path):
    poller = [Conn(at, "10.0.0.2", "203.0.113.1") for at in clock(600, 8, 0.3)]
    bot = [Conn(at, HOST, "203.0.113.2", 4444) for at in clock(100, 8, 0.3)]
    spam = [Conn(n, HOST, f"100.200.{n}.1", 25) for n in range(60) for _ in range(9)]
    probes = [Conn(n, f"198.51.100.{n % 20}", HOST, n, state="REJ") for n in range(400)]
    found = found_in(tmp_path, [*poller, *bot, *spam, *probes])
    first = int(found[0].first.timestamp()) // 3600
    seen = seen_in(found, Exempt.of(()), Exempt.of(()), range(first, first + 24))
    assert (len(found), list(seen.addresses)) == (3, [("203.0.113.2", "botnet")])

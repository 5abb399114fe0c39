"""A host is a device: it is followed by its leases and its MAC address, and a router's joins nobody."""

import json
import random
from dataclasses import replace
from ipaddress import ip_network
from itertools import pairwise

import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.engine import Engine
from fedids.detection.incidents.search import Filter
from fedids.detection.ingest.reading import unread
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import proposals_of
from fedids.outputs.response.responder import Responder
from tests.command import command
from tests.detection.office import SERVER, Conn, calls, clock, line, named, outside, stored, write_lookups
from tests.detection.support import DAY, HEADER, HOUR

HOME = ["10.0.0.0/8", "2001:db8:1::/48"]
LAPTOP, PHONE, ROUTER = "02:00:00:00:00:aa", "02:00:00:00:00:bb", "02:00:00:00:00:fe"
SERVER_6 = "2001:db8:ffff::45"


def temporary(n):
    return f"2001:db8:1:5:a{n:03x}:1234:5678:9abc"


def frames(mac, conns):
    return [(conn, mac) for conn in conns]


def neighbours(hours):
    """Five quiet hosts with MAC addresses of their own, which show that the sensor is on their link."""
    dice = random.Random(0)
    return [
        (Conn(dice.uniform(0, hours * HOUR), f"10.0.0.{200 + n % 5}", outside(n)), f"02:00:00:00:01:0{n % 5}")
        for n in range(hours * 20)
    ]


def roaming(addresses, hours, dst=SERVER):
    """One beacon that goes on from each address in turn."""
    times = clock(290, hours * len(addresses), 0.2, 30)
    return [
        Conn(at, addresses[min(int(at // (hours * HOUR)), len(addresses) - 1)], dst, 4444) for at in times
    ]


def write(folder, flows, leases=(), began=-1, ended=1e9, suffix=""):
    """A flow is a `Conn` with a MAC address or None. A lease is a time, an address, a MAC and a host name."""
    folder.mkdir(parents=True, exist_ok=True)
    flows = enumerate(sorted(flows, key=lambda flow: flow[0].at))
    lines = [f"{line(c, n)[:-1]}\t{mac or '-'}\n" for n, (c, mac) in flows if began <= c.at < ended]
    records = [
        json.dumps({"ts": DAY + at, "mac": mac, "assigned_addr": ip, "host_name": name, "msg_types": ["ACK"]})
        for at, ip, mac, name in sorted(leases)
        if began <= at < ended
    ]
    logs = {f"conn{suffix}.log": lines and [f"{HEADER[:-1]}\torig_l2_addr\n", *lines]}
    logs[f"dhcp{suffix}.log"] = [f"{record}\n" for record in records]
    for name, content in logs.items():
        if content:
            (folder / name).write_text("".join(content))
    return [folder / name for name, content in logs.items() if content]


def found(folder, flows, leases=()):
    write(folder, flows, leases)
    return detect(None, folder, home=HOME).incidents


def hosts_of(folder, flows, leases=()):
    """The groups of addresses that the engine has taken for one host at any time."""
    groups, logs = {}, write(folder, flows, leases)
    with Store(folder / "state", create=True) as store:
        engine = Engine(None, store, home=HOME)
        find = engine._find

        def note(pieces, batch, earlier):
            for piece in (piece for piece in pieces if piece.flows):
                for address, key in zip(piece.table["src_ip"], batch["source"][piece.rows], strict=True):
                    groups.setdefault(key, set()).add(address)
            find(pieces, batch, earlier)

        engine._find = note
        for group in unread(logs, ReadOptions(activity=True), None, {}):
            engine.process([flows for flows, _ in group])
    return sorted(sorted(group) for group in groups.values() if len(group) > 1)


def test_temporary_addresses_are_one_host_that_does_not_excuse_itself(tmp_path):
    addresses = [temporary(n) for n in range(9)]
    incidents = found(tmp_path, [*neighbours(72), *frames(LAPTOP, roaming(addresses, 8, SERVER_6))])
    assert {(one.host, one.mac) for one in incidents} == {(addresses[-1], LAPTOP)}
    assert "low" not in {one.severity for one in incidents}
    assert {item.users for one in incidents for item in one.evidence} == {0}
    assert {address for one in incidents for address in one.addresses} == set(addresses)


def test_leases_alone_follow_a_device_and_name_it(tmp_path):
    addresses = [f"10.0.0.{n}" for n in range(1, 25)]
    leases = [(n * HOUR / 3, address, LAPTOP, "anna-pc") for n, address in enumerate(addresses)]
    flows = frames(None, roaming(addresses, 1 / 3))
    assert found(tmp_path / "without", flows) == []
    [incident] = found(tmp_path / "with", flows, leases)
    assert (incident.host, incident.mac, incident.host_name) == ("10.0.0.24", LAPTOP, "anna-pc")
    assert incident.count == len(flows)
    assert incident.reasons[-1].startswith("The device calls itself anna-pc, sent this from 10.0.0.")


def test_an_ipv4_address_is_followed_by_its_frames_on_the_sensors_own_link(tmp_path):
    addresses = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
    assert hosts_of(tmp_path, [*neighbours(6), *frames(LAPTOP, roaming(addresses, 2))]) == [addresses]


def test_an_address_that_is_leased_to_another_device_is_another_host(tmp_path):
    leases = [(0, "10.0.0.1", LAPTOP, "anna-pc"), (9 * HOUR, "10.0.0.1", PHONE, "phone")]
    flows = [
        *roaming(["10.0.0.1"], 8),
        *calls(clock(290, 8, 0.2, 9 * HOUR + 9), outside(1), "10.0.0.1", port=4444),
    ]
    incidents = {one.host_name: one for one in found(tmp_path, frames(None, flows), leases)}
    laptop, phone = (replace(incidents[name], severity="high") for name in ("anna-pc", "phone"))
    assert (laptop.host, laptop.addresses, set(laptop.peers)) == (LAPTOP, ("10.0.0.1",), {SERVER})
    assert (phone.host, phone.addresses, set(phone.peers)) == ("10.0.0.1", (), {outside(1)})
    site = SiteAddresses((ip_network("10.0.0.0/8"),))
    isolated = [
        [p.address for p in proposals_of(one, site) if p.kind == "isolate"] for one in (laptop, phone)
    ]
    assert isolated == [[], ["10.0.0.1"]]


def test_a_first_lease_takes_over_nothing_from_the_mac_that_had_the_address(tmp_path):
    later = calls(clock(290, 8, 0.2, 9 * HOUR + 9), outside(1), "10.0.0.1", port=4444)
    flows = [*frames(LAPTOP, roaming(["10.0.0.1"], 8)), *frames(PHONE, later)]
    incidents = found(tmp_path, flows, [(9 * HOUR, "10.0.0.1", PHONE, "phone")])
    assert {(one.host, one.host_name, *one.peers) for one in incidents} == {
        (LAPTOP, None, SERVER),
        ("10.0.0.1", "phone", outside(1)),
    }


def test_a_row_with_a_wrong_date_does_not_lose_the_device(tmp_path):
    flows = frames(LAPTOP, roaming(["10.0.0.1", "10.0.0.2"], 4))
    leases = [(0, "10.0.0.1", LAPTOP, "anna-pc"), (4 * HOUR, "10.0.0.2", LAPTOP, "anna-pc")]
    misdated = frames(LAPTOP, [Conn(9e8, "10.0.0.2", SERVER)])
    for number, part in enumerate([(flows, leases, -1, 5 * HOUR), (misdated,), (flows, leases, 5 * HOUR)]):
        detect(None, write(tmp_path / str(number), *part), state=tmp_path / "state")
    [incident] = stored(tmp_path / "state")
    assert (incident.host, incident.host_name, incident.count) == ("10.0.0.2", "anna-pc", len(flows))


@pytest.mark.slow
def test_forged_leases_stay_within_the_bound_and_crowd_out_no_real_device(tmp_path, monkeypatch):
    monkeypatch.setattr(BOUNDS, "table_bytes", 1_000_000)
    flows = frames(None, roaming(["10.0.0.1", "10.0.0.2"], 4))
    leases = [(0, "10.0.0.1", LAPTOP, "anna-pc"), (4 * HOUR, "10.0.0.2", LAPTOP, "anna-pc")]
    for n in range(20_000):
        mac = f"02:00:00:01:{n // 256:02x}:{n % 256:02x}"
        leases.append((HOUR + n / 10, f"10.7.{n // 250}.{n % 250}", mac, "x" * 200))
    for number, span in enumerate([(-1, 2 * HOUR), (2 * HOUR, 1e9)]):
        summary = detect(None, write(tmp_path, flows, leases, *span, f".0{number}"), state=tmp_path / "state")
        assert summary.status.summary_bytes <= 1_000_000
    [incident] = stored(tmp_path / "state")
    assert (incident.host, incident.count) == ("10.0.0.2", len(flows))


def test_a_lookup_over_ipv4_names_the_devices_flows_over_ipv6(tmp_path):
    flows = [Conn(5, temporary(1), "ff02::fb", 5353, proto="udp"), *roaming([temporary(1)], 8, SERVER_6)]
    tmp_path.joinpath("logs").mkdir()
    write_lookups(tmp_path / "logs/dns.log", [(20, "10.0.0.1", "cdn.rare.example", "NOERROR", SERVER_6)])
    [incident] = found(tmp_path / "logs", frames(LAPTOP, flows), [(0, "10.0.0.1", LAPTOP, "anna-pc")])
    assert (incident.host, incident.addresses) == ("10.0.0.1", (temporary(1),))
    assert incident.evidence[0].name == "cdn.rare.example"


ROUTED = {
    "in turns from the very start": roaming([f"10.9.0.{n}" for n in range(1, 9)], 0.2),
    "in long turns": roaming([f"10.9.0.{n}" for n in range(1, 5)], 3),
    "in short turns over IPv6": roaming([temporary(n) for n in range(8)], 0.5, SERVER_6),
    "from fixed IPv6 addresses": roaming([f"2001:db8:1:5::{n}" for n in range(1, 5)], 3, SERVER_6),
    "from other IPv6 subnets": roaming([f"2001:db8:1:{n}:abcd::1" for n in range(1, 5)], 3, SERVER_6),
    "to other peers": [
        c._replace(dst=f"2001:db8:ffff::{c.src[13:17]}") for c in roaming([temporary(1), temporary(2)], 3)
    ],
    "side by side": [
        *roaming([temporary(1)], 6, SERVER_6),
        *calls(clock(400, 6), SERVER_6, temporary(2), port=4444),
    ],
    "with one host of each version": [*roaming(["10.9.0.1"], 6), *roaming([temporary(1)], 6, SERVER_6)],
}


@pytest.mark.slow
@pytest.mark.parametrize("has_a_lease", [False, True])
@pytest.mark.parametrize("case", ROUTED)
def test_a_router_joins_nobody(case, has_a_lease, tmp_path):
    leases = [(0, "10.0.0.254", ROUTER, "router")] if has_a_lease else []
    assert hosts_of(tmp_path, [*neighbours(12), *frames(ROUTER, ROUTED[case])], leases) == []


def test_a_routers_mac_is_not_shown_for_a_host_behind_it(tmp_path):
    [incident] = found(tmp_path / "alone", frames(ROUTER, roaming(["10.9.0.1"], 8)))
    assert (incident.host, incident.mac) == ("10.9.0.1", None)
    [incident] = found(
        tmp_path, frames(ROUTER, roaming(["10.9.0.1"], 8)), [(0, "10.9.0.1", LAPTOP, "anna-pc")]
    )
    assert (incident.host, incident.mac) == ("10.9.0.1", LAPTOP)


def test_a_bridge_on_the_link_is_found_out_by_two_hosts_at_once(tmp_path):
    flows = [*roaming(["10.0.0.1"], 8), *calls(clock(400, 6, start=2 * HOUR), outside(1), "10.0.0.2")]
    assert hosts_of(tmp_path / "keys", [*neighbours(8), *frames(ROUTER, flows)]) == []
    incidents = found(tmp_path / "logs", [*neighbours(8), *frames(ROUTER, flows)])
    assert "10.0.0.1" in named(incidents)
    assert {one.mac for one in incidents} == {None}


def test_a_server_that_takes_leases_for_its_clients_stops_joining_them(tmp_path):
    clients = ["10.0.0.1", "10.0.0.2"]
    leases = [(n * HOUR / 2, clients[n % 2], ROUTER, "vpn") for n in range(24)]
    flows = [
        c
        for n, one in enumerate(clients)
        for c in calls(clock(290, 10, 0.2, 2 * HOUR), outside(n), one, port=4444)
    ]
    flows += calls(clock(60, 2), outside(9), clients[0])
    beacons = [one for one in found(tmp_path, frames(None, flows), leases) if one.severity != "low"]
    assert sorted((one.host, item.peer) for one in beacons for item in one.evidence if item.port == 4444) == [
        (clients[0], outside(0)),
        (clients[1], outside(1)),
    ]


@pytest.mark.slow
def test_the_result_is_the_same_in_pieces_with_a_restart_after_each(tmp_path):
    moves = ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4"]
    leases = [(n * 10 * HOUR, address, PHONE, "phone") for n, address in enumerate(moves)]
    leases += [(15 * HOUR, moves[0], ROUTER, "other")]
    flows = [*neighbours(40), *frames(PHONE, roaming(moves, 10))]
    flows += frames(LAPTOP, roaming([temporary(n) for n in range(5)], 8, SERVER_6))
    detect(None, write(tmp_path / "logs", flows, leases), state=tmp_path / "whole", home=HOME)
    dice = random.Random(1)
    for number, span in enumerate(
        pairwise([-1, *sorted(dice.uniform(0, 40 * HOUR) for _ in range(12)), 1e9])
    ):
        if logs := write(tmp_path / "logs", flows, leases, *span, f".{number:02}"):
            detect(None, logs, state=tmp_path / "cut", home=HOME)
    whole, cut = stored(tmp_path / "whole"), stored(tmp_path / "cut")
    assert {one.host for one in whole} == {moves[-1], temporary(4)}
    assert [vars(one) for one in cut] == [vars(one) for one in whole]
    with Store(tmp_path / "cut") as store:
        assert store.count(Filter(host=moves[-1], role="source")) == 2


def test_a_suppression_follows_its_device_and_does_not_cover_the_next_holder_of_its_address(tmp_path):
    state, later = tmp_path / "state", 4 * HOUR
    first = [(conn, None) for conn in roaming(["10.0.0.7"], 3)]
    moved = [
        (conn._replace(at=conn.at + later, src=src), None)
        for conn, _ in first
        for src in ("10.0.0.7", "10.0.0.8")
    ]
    leases = [
        (0, "10.0.0.7", LAPTOP, "laptop"),
        (later, "10.0.0.8", LAPTOP, "laptop"),
        (later + 1, "10.0.0.7", PHONE, "phone"),
    ]
    (before,) = detect(None, write(tmp_path, first, leases, ended=later), home=HOME, state=state).incidents
    command("suppress", "add", state, "--incident", before.id, "--reason", "its agent")
    detect(None, write(tmp_path, moved, leases, began=later, suffix=".2"), state=state)
    assert {one.host_name: one.count for one in stored(state)} == {"laptop": len(first), "phone": len(first)}


def test_an_isolation_follows_its_device_and_frees_the_address_that_it_left(tmp_path):
    flows = frames(LAPTOP, roaming(["10.0.0.1", "10.0.0.2"], 12))
    leases = [(0, "10.0.0.1", LAPTOP, "laptop"), (12 * HOUR, "10.0.0.2", LAPTOP, "laptop")]
    isolated = []
    for half, (began, ended) in enumerate([(-1, 12 * HOUR), (12 * HOUR, 1e9)]):
        write(tmp_path / f"logs{half}", flows, leases, began, ended)
        detect(None, tmp_path / f"logs{half}", state=tmp_path / "state", home=HOME)
        with Responder(tmp_path / "state", lambda: SiteAddresses(())) as responder:
            responder.refresh()
            isolated.append([one.address for one in responder.actions("proposed") if one.kind == "isolate"])
    assert isolated == [["10.0.0.1"], ["10.0.0.2"]]

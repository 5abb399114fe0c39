"""Peers by name, and the signs that today's malware leaves. All of this traffic is synthetic."""

import json
import random
from itertools import count, cycle

import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.run import detect
from fedids.detection.thresholds import Thresholds
from fedids.intelligence.feeds.matching import Watchlists
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    clock,
    inside,
    named,
    outside,
    stored,
    write_claims,
    write_conns,
    write_lookups,
)
from tests.detection.support import DAY, HOUR

RARE, FAMOUS, PROXY = "cdn.rare.example", "www.wikipedia.org", "10.0.0.200"
_PORTS = count()


class Site:
    """One host that browses for some hours, with the logs that a test adds to."""

    def __init__(self, looks_up=True, hours=6):
        self.conns, self.claims, self.lookups, self.dice = [], [], [], random.Random(0)
        for number, at in enumerate([0, 1, 2, 3, *at_random(240, hours)]):
            address, name = f"198.18.{number % 200}.1", f"n{number}.wikipedia.org"
            self.call(
                [at], address, server_name=name, resolved=name if looks_up else None, sizes=(500, 90_000)
            )

    def call(self, times, dst=SERVER, src=HOST, resolved=None, sizes=(900, 900), conn=(), **claim):
        """A connection at each time, after a lookup if a name is `resolved`, and with any claim."""
        for at, address in zip(times, cycle([dst] if isinstance(dst, str) else dst)):
            sent, port = self.dice.randint(*sizes), 10_000 + next(_PORTS) % 50_000
            self.conns.append(Conn(at, src, address, sent=sent, src_port=port, **dict(conn)))
            if claim:
                self.claims.append(
                    (self.conns[-1], {k: v(at) if callable(v) else v for k, v in claim.items()})
                )
            if resolved:
                self.lookups.append((at - 0.05, src, resolved, "NOERROR", address))
        return self

    def write(self, folder):
        return {
            "conn": write_conns(folder / "conn.log", self.conns),
            "ssl": write_claims(folder / "ssl.log", self.claims),
            **({"dns": write_lookups(folder / "dns.log", sorted(self.lookups))} if self.lookups else {}),
        }

    def incidents(self, folder):
        return detect(None, list(self.write(folder).values())).incidents

    def loud(self, folder):
        """The leading evidence of each medium or higher incident."""
        return [one.evidence[0] for one in self.incidents(folder) if one.severity != "low"]


def hourly_poll():
    """An updater's timing: a round period, which alone makes no more than a low finding."""
    return list(clock(300, 4, start=1800))


def get(host, uri="/", **more):
    return {"method": "GET", "host": host, "uri": uri, "status_code": 200, **more}


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [{"server_name": RARE}, get(RARE), {"resolved": RARE}], ids=["tls", "http", "dns"]
)
def test_an_updaters_timing_is_medium_towards_an_unknown_name(source, tmp_path):
    (item,) = Site(looks_up=False).call(hourly_poll(), **source).loud(tmp_path)
    assert (item.name, item.peer, item.count) == (RARE, SERVER, 48)
    assert item.parts == {"unknown_name": 0.5, "regular": 0.25, "same_size": 0.25, "persistent": 0.25}
    assert "score: unknown name 0.5, regular 0.25" in item.text


def test_the_same_timing_is_low_without_a_name(tmp_path):
    assert Site(looks_up=False).call(hourly_poll()).loud(tmp_path) == []


def test_the_plainest_beacon_is_low_towards_a_well_known_name(tmp_path):
    site = Site().call(clock(37, 6), conn={"port": 8443}, server_name=FAMOUS, resolved=FAMOUS)
    (found,) = site.incidents(tmp_path)
    assert (found.severity, found.evidence[0].name) == ("low", FAMOUS)


@pytest.mark.slow
def test_one_name_at_many_addresses_is_one_peer(tmp_path):
    (item,) = Site().call(hourly_poll(), [outside(n) for n in range(24)], server_name=RARE).loud(tmp_path)
    assert (item.detector, item.name, item.count) == ("beacon", RARE, 48)


def test_a_new_name_for_each_call_is_one_peer_by_its_domain(tmp_path):
    (item,) = Site().call(hourly_poll(), server_name=lambda at: f"s{at:.0f}.rare.example").loud(tmp_path)
    assert (item.name, item.count) == ("rare.example", 48)


def test_many_names_at_one_address_are_not_one_peer(tmp_path):
    site = Site().call(hourly_poll(), server_name="q7z.cloudfront.net")
    for n in range(10):
        site.call(
            at_random(200, 6, n), src=inside(n), server_name=f"q7z{n}.cloudfront.net", sizes=(500, 9000)
        )
    site.call(at_random(100, 6), server_name=FAMOUS, resolved=FAMOUS, sizes=(500, 9000))
    (item,) = site.loud(tmp_path)
    assert (item.name, item.count, item.users) == ("q7z.cloudfront.net", 48, 0)


def test_other_users_of_the_domain_lower_a_finding_at_any_address(tmp_path):
    site = Site().call(hourly_poll(), server_name=RARE)
    for n in range(4):
        site.call([10, 20, 30], outside(n), inside(n), server_name="www.rare.example")
    (found,) = site.incidents(tmp_path)
    assert (found.severity, "4 other hosts here also use that domain" in found.summary) == ("low", True)


def test_a_name_that_is_new_here_gains(tmp_path):
    site = Site(hours=36).call(clock(300, 4, start=30 * HOUR), server_name=RARE)
    (item,) = site.loud(tmp_path)
    assert (item.strength - sum(item.parts.values()), "not been used here before" in item.text) == (
        0.25,
        True,
    )


def test_behind_a_proxy_the_client_is_named_and_never_the_proxy(tmp_path):
    site = Site(looks_up=False).call(
        hourly_poll(), PROXY, conn={"port": 3128}, method="CONNECT", host=RARE, uri=f"{RARE}:443"
    )
    site.call([at + 0.1 for at in hourly_poll()], src=PROXY, server_name=RARE, resolved=RARE)
    (found,) = site.incidents(tmp_path)
    assert (found.host, found.severity, found.peers) == (HOST, "medium", {RARE: 48})
    assert (found.evidence[0].peer, found.evidence[0].name) == (None, RARE)


def test_a_proxys_own_beacon_is_still_found(tmp_path):
    site = Site(looks_up=False).call(
        [5], PROXY, conn={"port": 3128}, method="CONNECT", host=FAMOUS, uri=f"{FAMOUS}:443"
    )
    assert named(site.call(hourly_poll(), src=PROXY, server_name=RARE).incidents(tmp_path)) == {
        PROXY: "beacon"
    }


@pytest.mark.slow
@pytest.mark.parametrize(("requests", "severity"), [(40, "low"), (2, "medium")])
def test_a_proxys_nameless_calls_are_lowered_but_not_after_a_scanners_test(requests, severity, tmp_path):
    asked = {"method": "CONNECT", "host": FAMOUS, "uri": f"{FAMOUS}:443"}
    site = Site(looks_up=False).call(range(0, 2 * requests, 2), PROXY, conn={"port": 3128}, **asked)
    found = site.call(clock(37, 4, start=1800), src=PROXY).incidents(tmp_path)
    assert [one.severity for one in found if one.host == PROXY] == [severity]


def test_an_inside_server_is_no_proxy(tmp_path):
    assert Site().call(hourly_poll(), "10.0.0.80", server_name=RARE).incidents(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("order", [("conn", "ssl", "dns"), ("dns", "ssl", "conn"), ("ssl", "conn", "dns")])
def test_logs_that_are_read_in_separate_runs_still_join(order, tmp_path):
    site = Site().call(hourly_poll(), [outside(n) for n in range(24)], server_name=RARE, resolved=RARE)
    logs = site.write(tmp_path)
    for name in order:
        detect(None, logs[name], state=tmp_path / "state")
    (found,) = (one for one in stored(tmp_path / "state") if one.severity != "low")
    assert (found.evidence[0].name, 46 <= found.evidence[0].count <= 48) == (RARE, True)


def test_an_address_that_the_host_never_looked_up(tmp_path):
    (item,) = Site().call(hourly_poll()).loud(tmp_path)
    assert (item.name, item.parts["never_looked_up"]) == (None, 0.5)


def test_no_lookup_is_missed_where_another_address_of_the_site_made_it(tmp_path):
    site = Site().call(hourly_poll())
    site.lookups.append((1700, "10.0.0.8", FAMOUS, "NOERROR", SERVER))
    assert site.loud(tmp_path) == []


def test_no_lookup_is_missed_while_the_dns_log_lags(tmp_path):
    site = Site().call(hourly_poll())
    site.lookups = [one for one in site.lookups if one[0] < 1700]
    assert site.loud(tmp_path) == []


@pytest.mark.slow
def test_no_lookup_is_missed_while_one_from_before_the_log_may_last(tmp_path):
    assert Site().call(clock(120, 0.9, start=10)).loud(tmp_path) == []
    assert len(Site().call(clock(120, 1.2, start=10)).loud(tmp_path)) == 1


def test_no_lookup_is_missed_for_a_connection_that_was_open_already(tmp_path):
    assert Site().call(hourly_poll(), conn={"history": "Da", "state": "OTH"}).loud(tmp_path) == []


def with_real_lookup(site):
    site.lookups.append((100, HOST, FAMOUS, "NOERROR", "198.18.0.9"))
    return site


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: Site().call(hourly_poll(), **get(FAMOUS)),
        lambda: with_real_lookup(Site()).call(hourly_poll(), resolved="q7z.cloudfront.net", **get(FAMOUS)),
        lambda: Site().call(hourly_poll(), **get(FAMOUS, f"http://{FAMOUS}/")),
        lambda: Site().call(hourly_poll(), resolved=RARE, **get(FAMOUS)),
        lambda: Site(looks_up=False).call(
            hourly_poll(), server_name=FAMOUS, validation_status="self signed certificate"
        ),
    ],
    ids=["never asked", "a rented CDN led there", "as to a proxy", "another name led there", "self-signed"],
)
def test_a_well_known_name_that_is_contradicted_counts_against_the_host(build, tmp_path):
    (item,) = build().loud(tmp_path)
    assert (item.name, item.peer, item.parts["false_name"]) == (None, SERVER, 0.5)
    assert f"it claimed to call {FAMOUS}" in item.text


def test_a_known_name_in_a_handshake_gives_way_to_the_one_that_was_looked_up(tmp_path):
    (item,) = Site().call(hourly_poll(), server_name=FAMOUS, resolved=RARE).loud(tmp_path)
    assert (item.name, "unknown_name" in item.parts, "false_name" in item.parts) == (RARE, True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("looks_up", "more", "severity"),
    [
        (True, {}, "medium"),
        (True, {"resolved": FAMOUS, "sni_matches_cert": False}, "medium"),
        (False, {}, "low"),
        (True, {"resolved": RARE, "method": "CONNECT", "host": FAMOUS, "uri": f"{FAMOUS}:443"}, "medium"),
        (True, {"resolved": "e7.q7z.akamaiedge.net"}, "low"),
    ],
    ids=["not looked up", "wrong certificate", "encrypted DNS", "an unknown proxy", "a CDN's alias"],
)
def test_a_well_known_name_that_is_only_doubted_earns_nothing(looks_up, more, severity, tmp_path):
    (found,) = Site(looks_up).call(clock(37, 4, start=1800), server_name=FAMOUS, **more).incidents(tmp_path)
    assert (found.severity, "false_name" in found.evidence[0].parts) == (severity, False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("period", [20, 600])
def test_jitter_of_half_the_period_is_found_within_25_calls(period, seed, tmp_path):
    times = list(clock(period, 9, 0.5, 1800, seed))[: max(25, 1500 // period)]
    assert [item.name for item in Site().call(times, server_name=RARE).loud(tmp_path)] == [RARE]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_sleep_times_that_change(seed, tmp_path):
    dice, times = random.Random(seed), [1800.0]
    for sleep in (30, 90, 240, 600, 200, 60):
        for _ in range(6):
            times.append(times[-1] + sleep * dice.uniform(0.9, 1.1))
    assert [item.name for item in Site().call(times, server_name=RARE).loud(tmp_path)] == [RARE]


@pytest.mark.slow
def test_calls_at_random_to_unknown_names_are_seldom_named(tmp_path):
    site = Site()
    for n in range(1000):
        site.call(at_random(360, 6, n), src=inside(n), server_name=f"rare{n}.example")
    assert len(site.loud(tmp_path)) <= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"server_name": RARE}, True),
        ({"server_name": RARE, "sizes": (500, 9000)}, False),
        ({"server_name": FAMOUS, "resolved": FAMOUS}, False),
        ({"server_name": RARE, "conn": {"received": 500_000}}, False),
    ],
    ids=["a burst", "browsing", "well known", "a stream"],
)
def test_a_burst_of_fast_calls(options, found, tmp_path):
    times = [1800 + at for at in at_random(4, 0.15)]
    assert ["burst" in item.parts for item in Site().call(times, **options).loud(tmp_path)] == [True] * found


def few_calls_of_any_size(**claim):
    site = Site().call(clock(300, 1.2, start=1800), sizes=(500, 9000), **claim)
    for n in range(6):
        site.call([n], "198.18.0.1", inside(n), server_name=FAMOUS, ja3="browser")
    return site


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim", "part"),
    [
        ({"resolved": RARE, "server_name": None}, "no_server_name"),
        ({"server_name": RARE, "validation_status": "self signed certificate"}, "self_signed"),
        ({"server_name": RARE, "ja3": "implant"}, "rare_client"),
        ({"server_name": RARE, "ja3": "browser"}, None),
        ({"server_name": RARE, "ja3": lambda at: f"shuffled{at}"}, None),
    ],
)
def test_signs_in_the_handshake(claim, part, tmp_path):
    (found,) = few_calls_of_any_size(**claim).incidents(tmp_path)
    assert set(found.evidence[0].parts) - {"unknown_name", "regular"} == ({part} if part else set())


def infection(gap, source="loader.example"):
    site = Site().call(
        [HOUR], outside(1), resolved=source, **get(source, "/a", resp_mime_types=["application/x-dosexec"])
    )
    site.call(
        [HOUR + gap],
        outside(2),
        resolved="gate.example",
        method="POST",
        host="gate.example",
        uri="/",
        request_body_len=99,
    )
    return site.call([HOUR + 2 * gap], outside(3), **get(outside(3)))


def test_a_chain_within_minutes_is_medium(tmp_path):
    (item,) = infection(60).loud(tmp_path)
    assert (item.detector, item.name) == ("chain", "loader.example")
    assert set(item.parts) == {"program", "posted", "bare_address", "several_peers"}


def test_the_same_steps_hours_apart_are_only_a_low_download(tmp_path):
    (found,) = infection(HOUR).incidents(tmp_path)
    assert (found.severity, found.evidence[0].parts) == ("low", {"program": 0.5})


def test_without_the_unknown_program_the_other_steps_are_nothing(tmp_path):
    assert infection(60, FAMOUS).incidents(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "port", "severity"), [(RARE, 7707, "medium"), (FAMOUS, 7707, "low"), (RARE, 443, None)]
)
def test_a_connection_that_stays_open(name, port, severity, tmp_path):
    found = Site().call([60], resolved=name, conn={"port": port, "duration": 3 * HOUR}).incidents(tmp_path)
    assert [one.severity for one in found] == [severity] * bool(severity)


def lookups_found(folder, lookups, conns=()):
    """Each lookup is a time, a name, a type and a response, and perhaps a client and its resolver."""
    with (folder / "dns.log").open("w") as file:
        for at, name, kind, response, *ends in sorted(lookups):
            client, resolver = ends or (HOST, "10.0.0.53")
            row = {"ts": DAY + at, "uid": "D", "id.orig_h": client, "id.orig_p": 40000, "id.resp_h": resolver}
            row |= {"id.resp_p": 53, "trans_id": 1, "query": name, "qtype_name": kind, "rcode_name": response}
            print(
                json.dumps(row | {"answers": [SERVER] * (kind == "A" and response == "NOERROR")}), file=file
            )
    if conns:
        write_conns(folder / "conn.log", conns)
    return named(detect(None, folder).incidents)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "domain", "kind", "response", "found"),
    [
        (120, "rare.example", "TXT", "NOERROR", True),
        (120, "rare.example", "NULL", "NOERROR", True),
        (120, "rare.example", "A", "NOERROR", False),
        (400, "rare.example", "A", "NOERROR", True),
        (400, "rare.example", "A", "NXDOMAIN", False),
        (400, "wikipedia.org", "TXT", "NOERROR", False),
    ],
)
def test_a_tunnel_of_short_names(names, domain, kind, response, found, tmp_path):
    lookups = [(at, f"{n:x}.{domain}", kind, response) for n, at in enumerate(at_random(60 / names, 1 / 60))]
    assert lookups_found(tmp_path, lookups) == ({HOST: "dns-tunnel"} if found else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "hours", "found"),
    [
        ("{:.0f}.rare.example", "A", 1, True),
        (RARE, "TXT", 1, True),
        (RARE, "A", 1, False),
        (RARE, "A", 5, True),
        (FAMOUS, "TXT", 5, False),
    ],
)
def test_a_beacon_over_dns(name, kind, hours, found, tmp_path):
    lookups = [(at, name.format(at), kind, "NOERROR") for at in clock(120, hours, 0.2)]
    assert lookups_found(tmp_path, lookups) == ({HOST: "dns-beacon"} if found else {})


def test_lookups_that_lead_to_connections_are_no_beacon_over_dns(tmp_path):
    lookups = [(at, RARE, "A", "NOERROR") for at in clock(120, 5, 0.2)]
    assert lookups_found(tmp_path, lookups, [Conn(5, HOST, SERVER)]) == {}


def test_a_resolver_is_not_named_for_its_clients_beacon(tmp_path):
    asked = [(at, f"{at:.0f}.rare.example", "TXT", "NOERROR") for at in clock(120, 2, 0.2)]
    passed_on = [(at + 0.01, *rest, "10.0.0.53", "198.18.0.53") for at, *rest in asked]
    assert lookups_found(tmp_path, [*asked, *passed_on]) == {HOST: "dns-beacon"}


@pytest.mark.parametrize(("sent", "received", "found"), [(900_000, 100_000, True), (900_000, 900_000, False)])
def test_a_tunnel_in_one_long_exchange_of_echoes(sent, received, found, tmp_path):
    log = write_conns(
        tmp_path / "conn.log", [Conn(0, HOST, SERVER, 0, sent, received, "OTH", 600, "icmp", 8)]
    )
    # The helper gives every packet about 1 kB, so the replies are made small here.
    log.write_text(log.read_text().replace("\t104\t100000", "\t904\t100000"))
    assert named(detect(None, log).incidents) == ({HOST: "icmp-tunnel"} if found else {})


@pytest.mark.slow
def test_random_names_cost_bounded_memory_and_hide_no_other_host(monkeypatch, tmp_path):
    monkeypatch.setattr(BOUNDS, "table_bytes", 4_000_000)
    monkeypatch.setattr(BOUNDS, "block_bytes", 500_000)
    site, dice = Site().call(hourly_poll(), server_name=RARE), random.Random(0)
    site.lookups += [
        (n / 4, "10.0.0.9", f"{dice.getrandbits(60):x}.example", "NOERROR", outside(n % 20_000))
        for n in range(60_000)
    ]
    summary = detect(None, list(site.write(tmp_path).values()))
    assert summary.status.summary_bytes <= 4_000_000
    assert [one.evidence[0].name for one in summary.incidents if one.host == HOST] == [RARE]


def test_a_long_name_keeps_its_end(tmp_path):
    name = ".".join(["é" * 30] * 3) + ".rare.example"
    (item,) = Site().call(hourly_poll(), server_name=name).loud(tmp_path)
    assert (item.name[0], name.endswith(item.name[1:]), len(item.name) > 50) == ("*", True, True)


def test_every_threshold_is_described():
    fields = {**Thresholds.model_fields, **type(Thresholds().weights).model_fields}
    assert [name for name, field in fields.items() if not (field.description or "").endswith(".")] == [
        "weights"
    ]


def test_a_name_that_led_elsewhere_earns_nothing_and_adds_nothing_over_tls(tmp_path):
    site = with_real_lookup(Site(looks_up=False)).call(clock(37, 4, start=1800), server_name=FAMOUS)
    site.lookups.append((3 * HOUR, HOST, FAMOUS, "NOERROR", "198.18.0.9"))
    (item,) = site.loud(tmp_path)
    assert ("it claimed to call" in item.text, "false_name" in item.parts) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("period", [0.9, 0.2])
def test_a_beacon_that_never_pauses_for_a_second(period, tmp_path):
    (item,) = Site().call(clock(period, 0.1, start=1800), server_name=RARE).loud(tmp_path)
    assert "burst" in item.parts


def test_a_name_that_cannot_be_public_is_no_name(tmp_path):
    (item,) = Site().call(hourly_poll(), server_name="localhost").loud(tmp_path)
    assert (item.name, {"never_looked_up", "no_server_name"} <= set(item.parts)) == (None, True)


def test_a_name_that_spells_an_address_is_not_well_known(tmp_path):
    name = "203-0-113-13.wikipedia.org"
    assert len(Site().call(clock(37, 4, start=1800), server_name=name, resolved=name).loud(tmp_path)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("address", "port"), [(SERVER, 853), ("1.1.1.1", 443)])
def test_a_resolver_is_never_looked_up(address, port, tmp_path):
    assert Site().call(hourly_poll(), address, conn={"port": port}).loud(tmp_path) == []


def test_a_providers_own_service_is_not_unknown(tmp_path):
    name = "q7z.googleapis.com"
    site = Site().call(clock(60, 5, start=1800), server_name=name, resolved=name)
    for n in range(6):
        site.call([n], "198.18.0.1", inside(n))
    assert site.loud(tmp_path) == []


def test_the_lookups_of_proxies_make_nothing_popular(tmp_path):
    site, asked = Site(looks_up=False), {"method": "CONNECT", "host": RARE, "uri": f"{RARE}:443"}
    site.call(hourly_poll(), [PROXY, "10.0.0.201"], conn={"port": 3128}, **asked)
    for turn, proxy in enumerate([PROXY, "10.0.0.201"]):
        site.call([at + 0.1 for at in hourly_poll()[turn::2]], src=proxy, server_name=RARE, resolved=RARE)
    assert named(site.incidents(tmp_path)) == {HOST: "beacon"}


@pytest.mark.slow
@pytest.mark.parametrize("peer", [SERVER, "2001:db8::5"])
def test_an_address_that_a_proxy_is_asked_for_is_the_clients_peer(peer, tmp_path):
    target = f"[{peer}]:443" if ":" in peer else f"{peer}:443"
    site = Site(looks_up=False).call(
        hourly_poll(), PROXY, conn={"port": 3128}, method="CONNECT", host=target, uri=target
    )
    site.call([at + 0.1 for at in hourly_poll()], peer, PROXY)
    assert named(site.incidents(tmp_path)) == {HOST: "beacon"}
    (tmp_path / "feed.txt").write_text(f"{peer}\n")
    listed = detect(
        None, list(site.write(tmp_path).values()), watchlist=Watchlists([tmp_path / "feed.txt"], None)
    )
    assert HOST in {one.host for one in listed.incidents if one.family == "indicator"}


def test_a_chain_whose_requests_are_read_after_their_flows(tmp_path):
    logs = infection(60).write(tmp_path)
    for run in ([logs["conn"], logs["dns"]], logs["ssl"]):
        detect(None, run, state=tmp_path / "state")
    assert named(stored(tmp_path / "state")) == {HOST: "chain"}


def test_a_blocklist_with_a_key_in_each_name_is_no_tunnel(tmp_path):
    asked = [
        (n, f"{n % 250}.{n // 250}.2.192.{'k' * 26}.zen.dq.spamhaus.net", "A", "NOERROR") for n in range(1500)
    ]
    assert lookups_found(tmp_path, asked) == {}


def test_one_visit_does_not_hide_a_tunnel_of_short_names(tmp_path):
    asked = [(n / 9, f"{n:x}.rare.example", "A", "NOERROR") for n in range(3500)]
    assert lookups_found(tmp_path, asked, [Conn(1, HOST, SERVER)]) == {HOST: "dns-tunnel"}


def test_a_name_without_an_address_is_no_beacon_over_dns(tmp_path):
    assert lookups_found(tmp_path, [(at, RARE, "AAAA", "NOERROR") for at in clock(120, 5)]) == {}

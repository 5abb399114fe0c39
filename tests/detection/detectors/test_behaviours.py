"""Each behaviour on synthetic traffic, and beside it the harmless traffic that looks most like it."""

import random
import string

import pytest

from fedids.detection.run import detect
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    at_random,
    calls,
    clock,
    found_in,
    inside,
    named,
    outside,
    vendor_address,
    vendor_domain,
    write_conns,
)
from tests.detection.support import HOUR

OTHERS = [f"10.0.0.{n}" for n in range(1, 21)]
DICE = random.Random(0)


def word(length):
    return "".join(DICE.choices(string.ascii_lowercase, k=length))


def tries(times, src=HOST, dst="10.0.1.22", port=22):
    return [Conn(at, src, dst, port, DICE.randrange(2000, 2200), 2600, duration=4) for at in times]


def mail(src=HOST):
    return [Conn(20 * n, src, outside(n), 25, 3000 + n) for n in range(60)]


def queries(an_hour, src=HOST):
    return calls(
        (5 * HOUR + at for at in at_random(HOUR / an_hour, 1)), "10.0.0.53", src, port=53, proto="udp"
    )


def sharing_files():
    return [Conn(n * 9, HOST, outside(n), 10000 + n, proto="udp") for n in range(200)]


ATTACKS = {
    "beacon": [
        calls(clock(24, 0.82, 0.3)),
        calls(clock(60, 3)),
        calls(clock(HOUR, jitter=0.3)),
        calls(clock(2 * HOUR, jitter=0.3)),
        calls(clock(1800), port=8443),
        calls([at + retry for at in clock(600, jitter=0.3) for retry in (0, 3, 9)]),
        calls(at for at in clock(300, jitter=0.3) if not 6 * HOUR < at < 16 * HOUR),
        calls(clock(420, jitter=0.2), port=7000, proto="udp"),
    ],
    "dead-server": [calls(at_random(300, 8), state="S0"), calls(at_random(8, 1), port=4444, state="REJ")],
    "rotation": [
        [Conn(at, HOST, outside(DICE.randrange(8))) for at in clock(600, jitter=0.2)],
        [Conn(at, HOST, outside(n % 30), 2000 + n % 30) for n, at in enumerate(clock(600))],
    ],
    "sweep": [
        [Conn(n / 10, HOST, outside(n), 23, state="S0") for n in range(500)],
        [Conn(at, HOST, f"10.0.5.{n}", 445, state="REJ") for n, at in enumerate(clock(300, 4, 0.3))],
    ],
    "port-scan": [
        [Conn(n / 10, HOST, "10.0.1.1", n, state="REJ") for n in range(1, 500)],
        [Conn(at, HOST, SERVER, 20 + n, state="S0") for n, at in enumerate(clock(300, 4, 0.3))],
    ],
    "guessing": [tries(clock(20, 1, 0.3)), tries(clock(300, 4, 0.3)), tries(clock(5, 0.2), port=445)],
    "flood": [
        calls(clock(0.02, 0.02), port=80, state="S0"),
        [Conn(9, HOST, SERVER, 9999, sent=10**9, received=0, duration=60, proto="udp", state="OTH")],
    ],
    "bulk-mail": [mail()],
    "upload": [[Conn(n * n, HOST, SERVER, sent=10**8, received=10**6, duration=50) for n in range(20)]],
    "long-connection": [[Conn(HOUR, HOST, SERVER, 4444, duration=10 * HOUR)]],
    "lateral-movement": [[Conn(n * 60, HOST, f"10.0.1.{n}", 5985, 9000 + n) for n in range(12)]],
    "dns-volume": [queries(3000)],
}
LOOK_ALIKES = {
    "a vendor's poller that every host runs": [
        c for n, src in enumerate(OTHERS) for c in calls(clock(90, 6, 0.3, seed=n), vendor_address(), src)
    ],
    "one host's update check": calls(clock(900)),
    "the same check behind a load balancer": [
        Conn(at, HOST, outside(n % 5)) for n, at in enumerate(clock(1800))
    ],
    "calls of one size at random": calls(at_random(120), port=8443),
    "the time of day": calls(clock(64), port=123, proto="udp", sent=76, received=76),
    "a server that is down for an hour": calls(clock(120, 1), state="S0"),
    "a vendor's retired service that every host tries": [
        c for src in OTHERS for c in calls(clock(600), vendor_address(), src, state="S0")
    ],
    "file sharing": [
        *sharing_files(),
        *(Conn(n, HOST, outside(300 + n), 6881, state="S0") for n in range(90)),
    ],
    "a crawler that meets some dead sites": [
        Conn(n, HOST, outside(n), 80, state="S0" if n % 5 == 0 else "SF") for n in range(300)
    ],
    "a traceroute": [Conn(n, HOST, SERVER, 33434 + n, state="S0", proto="udp") for n in range(90)],
    "passive FTP": [
        conn
        for n in range(200)
        for conn in (
            *tries([n * 3], dst=SERVER, port=21),
            Conn(n * 3 + 1, HOST, SERVER, 50000 + n, received=9**5),
        )
    ],
    "a monitor that reads SSH's banner": calls(clock(30, 6), "10.0.1.22", port=22, sent=280, received=300),
    "copying files by SSH": [
        Conn(at, HOST, "10.0.1.22", 22, sent=DICE.randrange(10**4, 10**7)) for at in clock(300)
    ],
    "a mail client": tries(clock(300), dst="10.0.1.25", port=993),
    "a busy database client": [
        Conn(at, HOST, "10.0.1.5", 5432, received=DICE.randrange(500, 9000)) for at in clock(0.015, 0.02)
    ],
    "a mail server": [*mail(), *(Conn(n, f"10.0.0.{n}", HOST, 587, 5000) for n in range(1, 5))],
    "a download": [Conn(0, HOST, SERVER, sent=2 * 10**8, received=8 * 10**9, duration=900)],
    "everyone's backup at a vendor": [
        Conn(0, src, vendor_address(), sent=3 * 10**9, duration=900) for src in OTHERS
    ],
    "push notifications": [Conn(0, HOST, SERVER, 5228, duration=20 * HOUR)],
    "file servers": [Conn(n, src, f"10.0.1.{n}", 445, 9000) for src in OTHERS for n in range(12)],
    "a resolver": [*queries(3000), *(Conn(n, src, HOST, 53, proto="udp") for n, src in enumerate(OTHERS))],
    "a gateway": [
        *calls(clock(45, 3, 0.3, start=2 * HOUR)),
        *(Conn(hour * HOUR + n, HOST, outside(n), sent=n + 500) for hour in range(3) for n in range(900)),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("behaviour", "number"), [(name, n) for name, kinds in ATTACKS.items() for n in range(len(kinds))]
)
def test_a_behaviour_names_its_host_and_no_other(behaviour, number, tmp_path):
    assert named(found_in(tmp_path, ATTACKS[behaviour][number])) == {HOST: behaviour}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_names_nobody(name, tmp_path):
    assert named(found_in(tmp_path, LOOK_ALIKES[name])) == {}


def lookups(names, response="NOERROR", src=HOST):
    return [(n * 5, src, name, response) for n, name in enumerate(names)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (lookups(f"{word(50)}.t.example.co.uk" for _ in range(150)), "dns-tunnel"),
        (lookups((f"{word(12)}.com" for _ in range(40)), "NXDOMAIN"), "generated-names"),
        (lookups(f"{word(30)}.cdn.rare.example" for _ in range(30)) * 10, None),
        (
            [
                q
                for src in OTHERS
                for q in lookups((f"{word(32)}.av.{vendor_domain()}" for _ in range(110)), src=src)
            ],
            None,
        ),
        (lookups((f"{word(9)}.office.example.com" for _ in range(90)), "NXDOMAIN"), None),
        (lookups((word(12) for _ in range(90)), "NXDOMAIN"), None),
    ],
    ids=["tunnel", "generated", "content network", "virus scanner", "search suffix", "browser's probes"],
)
def test_names_in_a_dns_log(asked, expected, tmp_path):
    found = found_in(tmp_path, [], asked)
    assert named(found) == ({HOST: expected} if expected else {})
    assert all(not incident.peers for incident in found)  # the resolver is not to blame


def test_the_reason_says_what_happened_and_names_the_peer(tmp_path):
    beacon = calls(clock(24, 49 / 60), sent=1200)
    (found,) = found_in(tmp_path, beacon, [(0, HOST, "cdn.rare.example", "NOERROR", SERVER)])
    assert found.summary == (
        "Beacon from 10.0.0.7: 123 flows. 123 calls to cdn.rare.example at 203.0.113.13:443 in 49 minutes, "
        "every 24 s, all about 1.2 kB; score: unknown name 0.5, regular 0.25, same size 0.25, "
        "many calls 0.25, persistent 0.25; no other host here uses it."
    )
    assert (found.evidence[0].name, found.evidence[0].completed, found.home) == (
        "cdn.rare.example",
        True,
        True,
    )


@pytest.mark.slow
def test_many_hosts_that_call_at_random_seldom_look_regular_by_chance(tmp_path):
    conns = [c for n in range(300) for c in calls(at_random(1200, 36, n), outside(n), inside(n), port=4444)]
    assert len(named(detect(None, write_conns(tmp_path / "conn.log", conns)).incidents)) < 0.01 * 300


def test_evidence_counts_all_the_tries_of_an_outside_source_that_grows_strong(tmp_path):
    (found,) = found_in(tmp_path, guesses := tries(clock(5, 0.17), "192.0.2.1"))
    assert (found.severity, found.count) == ("high", len(guesses))
    assert [(item.count, item.first) for item in found.evidence] == [(len(guesses), found.first)]


def test_ipv6_works_alike(tmp_path):
    conns = calls(clock(60, 3, 0.3), "2001:db8:bad::1", "2001:db8:1::7")
    (found,) = found_in(tmp_path, conns, home=["10.0.0.0/8", "2001:db8:1::/48"])
    assert (found.host, found.home, "[2001:db8:bad::1]:443" in found.summary) == ("2001:db8:1::7", True, True)


def test_a_beacon_of_four_hours_is_found_on_its_second_day(tmp_path):
    assert named(found_in(tmp_path, calls(clock(4 * HOUR, 44, 0.3)), hours=44)) == {HOST: "beacon"}


def test_an_outage_of_the_sites_own_link_is_no_dead_server(tmp_path):

    conns = [c for n, src in enumerate(OTHERS) for c in calls(clock(300, 8), outside(n), src, state="S0")]
    assert detect(None, write_conns(tmp_path / "conn.log", conns)).incidents == []


def test_a_service_counts_for_less_when_established_and_for_more_when_new(tmp_path):
    def strength(earlier):
        late = calls(clock(600, 12, 0.3, start=9 * 24 * HOUR))
        folder = tmp_path / str(len(earlier))
        (found,) = found_in(folder, [*earlier, *late], hours=30)
        return found.strongest, found.evidence[0].text.rpartition("; ")[2]

    assert strength([]) == (1.25, "it had not been used here before")
    assert strength(calls([HOUR])) == (0.5, "it has been used here for 9.5 days")


def test_a_beacon_does_not_become_established_by_going_on(tmp_path):
    found = found_in(tmp_path, calls(clock(1200, 240, 0.3)))
    assert [incident.severity for incident in found] == ["medium"] * 10


def test_an_administrator_is_named_on_the_first_day_only_and_a_newcomer_is_high(tmp_path):
    def rounds(src, day):
        return [Conn(day * 24 * HOUR + n * 60, src, f"10.0.1.{n}", 22, 9000 + n) for n in range(12)]

    found = found_in(tmp_path, [*rounds("10.0.0.2", 0), *rounds("10.0.0.2", 3), *rounds(HOST, 3)], hours=80)
    assert [(i.host, i.severity, i.count) for i in found] == [(HOST, "high", 12), ("10.0.0.2", "medium", 12)]


def test_several_behaviours_raise_the_hosts_strongest_incident(tmp_path):
    found = found_in(tmp_path, [*calls(clock(HOUR, jitter=0.3)), *ATTACKS["port-scan"][0]])
    assert [(i.family, i.severity) for i in found] == [("botnet", "high"), ("scan", "medium")]


def test_the_internets_noise_is_a_few_lines_and_what_matters_stands_out(tmp_path):
    server = "10.0.1.22"
    probes = [Conn(n * 20, outside(n % 900), server, n % 700, state="REJ") for n in range(4000)]
    slow = [c for n in range(40) for c in tries(clock(90, 1, 0.3, start=n * 1800), outside(n))]
    fast, inside = tries(clock(20, 1, start=21 * HOUR), "192.0.2.1"), tries(clock(90, 1, start=21 * HOUR))
    lucky = [
        *tries(clock(60, 0.3, start=22 * HOUR), "192.0.2.2"),
        Conn(23 * HOUR, "192.0.2.2", server, 22, 9**5, 9**6),
    ]
    found = found_in(tmp_path, [*probes, *slow, *fast, *inside, *lucky])
    assert [(i.role, i.severity, i.count) for i in found if i.family == "scan"] == [("many", "low", 4000)]
    severities = {i.host: i.severity for i in found if i.family == "brute-force"}
    assert {host: severities[host] for host in ("192.0.2.1", "192.0.2.2", HOST, server)} == {
        **{"192.0.2.1": "high", "192.0.2.2": "high", HOST: "medium", server: "medium"}
    }
    assert (len(found), "a guess may have succeeded" in found[1].summary) == (8, True)


def test_a_flood_from_forged_sources_is_one_incident_on_its_target(tmp_path):
    forged = [Conn(n / 100, outside(n), "10.0.1.80", 80, state="S0") for n in range(5000)]
    (found,) = (i for i in found_in(tmp_path, forged) if i.severity != "low")
    assert (found.role, found.host, found.count, found.evidence[0].completed) == (
        "target",
        "10.0.1.80",
        5000,
        False,
    )

"""Volumetric floods, and the fast traffic that is none. All of it is synthetic."""

import json
from dataclasses import replace
from ipaddress import ip_network

import pytest

from fedids.detection.run import detect
from fedids.outputs.alerts import ecs
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import proposals_of
from tests.detection.office import Conn, write_conns
from tests.detection.router_traffic import (
    ACK,
    FIN,
    HOME,
    VICTIM,
    Stream,
    among,
    background,
    forged,
    incidents_in,
    ipfix,
    sflow,
    syns,
)
from tests.detection.support import HEADER, alerts_in

pytestmark = pytest.mark.slow

OUTSIDER = "203.0.113.45"
SITE = SiteAddresses(tuple(map(ip_network, HOME)))
EXPORTS = pytest.mark.parametrize("export", [sflow, ipfix])
NTP = Stream(among(300), VICTIM, 250_000, 468, src_port=123, dst_port=None)
FLOODS = {
    "SYN flood": syns(),
    "UDP flood": Stream(forged, VICTIM, 80_000, 1400),
    "ICMP flood": Stream(forged, VICTIM, 100_000, 84, "ICMP", 0, 2048),
    "Fragment flood": Stream(forged, VICTIM, 80_000, 1500, src_port=0, dst_port=0, fragment_offset=185),
    "NTP reflection": NTP,
    "DNS reflection": replace(NTP, src_port=53, size=1400, rate=60_000),
    "Memcached reflection": replace(NTP, src=among(30), src_port=11211, dst_port=80, size=1400, rate=60_000),
}
LONG = {"at": 1000, "seconds": 130}
TCP_DOWNLOAD = Stream(OUTSIDER, VICTIM, 83_000, 1500, "TCP", 443, 50122, ACK, **LONG)
QUIC_DOWNLOAD = Stream(OUTSIDER, VICTIM, 90_000, 1350, "UDP", 443, 50122, **LONG)
VPN_BACKUP = Stream(VICTIM, OUTSIDER, 85_000, 1450, "UDP", 51820, 51820, **LONG)
ANSWERS = Stream(among(2000), VICTIM, 40_000, 200, src_port=53, dst_port=None)
VIEWERS = Stream(among(500), VICTIM, 90_000, 1350, src_port=443, dst_port=None)
ORDINARY = {
    "download": [TCP_DOWNLOAD, TCP_DOWNLOAD.back(42_000, 52)],
    "download over QUIC": [QUIC_DOWNLOAD, QUIC_DOWNLOAD.back(4500, 70)],
    "download over QUIC, replies first": [QUIC_DOWNLOAD.back(45_000, 70), QUIC_DOWNLOAD],
    "download over QUIC, one direction": [QUIC_DOWNLOAD],
    "backup over a VPN": [VPN_BACKUP, VPN_BACKUP.back(6000, 120)],
    "backup over a VPN, replies first": [VPN_BACKUP.back(42_000, 120), VPN_BACKUP],
    "resolver": [ANSWERS.back(40_000, 75), ANSWERS],
    "gateway": [VIEWERS.back(12_000, 70), VIEWERS],
    "busy web server": [replace(syns(rate=30_000), flags=FIN | ACK), syns(rate=30_000)],
    "video at home": [Stream("10.9.9.9", VICTIM, 200_000, 1400, src_port=5004, dst_port=5004)],
}


def floods(folder, lines):
    return [one for one in incidents_in(folder, lines) if one.family == "dos"]


def isolated(incidents):
    return {one.address for found in incidents for one in proposals_of(found, SITE) if one.kind == "isolate"}


@EXPORTS
@pytest.mark.parametrize("title", FLOODS)
def test_a_flood_is_one_high_incident_on_its_victim_with_vector_and_rates(title, export, tmp_path):
    stream = replace(FLOODS[title], at=1010, seconds=80 if "Memcached" in title else 20)
    (found,) = incidents_in(tmp_path, export([background(), stream]))
    (evidence,) = found.evidence
    assert (found.host, found.role, found.severity, evidence.title) == (VICTIM, "target", "high", title)
    assert evidence.numbers["packets_a_second"] == pytest.approx(stream.rate, rel=0.15)
    assert evidence.numbers["bits_a_second"] == pytest.approx(8 * stream.rate * stream.size, rel=0.15)
    assert not isolated([found])


@EXPORTS
@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("sampling", [1024, 8192])
def test_fast_traffic_that_a_host_asked_for_is_no_flood(name, export, sampling, tmp_path):
    assert floods(tmp_path, export([background(), *ORDINARY[name]], sampling)) == []


@pytest.mark.parametrize(
    ("targets", "rate", "prefix"),
    [
        (lambda lot: f"10.20.1.{1 + lot // 9 % 200}", 100_000, "10.20.1.0/24"),
        (lambda lot: f"10.20.1.{1 + lot // 9 % 20}", 1_000_000, "10.20.1.0/24"),
        (lambda lot: f"10.20.{lot // 9 % 256}.{1 + lot // 9999 % 200}", 600_000, "10.20.0.0/16"),
        (lambda lot: f"10.20.{4 + lot // 9 % 8}.{1 + lot // 9999 % 200}", 400_000, "10.20.0.0/16"),
        (lambda lot: f"2001:db8:1:2::{lot % 65536:x}", 100_000, "2001:db8:1::/48"),
    ],
)
def test_a_spread_flood_is_one_incident_on_its_prefix(targets, rate, prefix, tmp_path):
    source = (lambda lot: f"2001:db8:9::{lot // 7 % 65536:x}") if ":" in prefix else forged
    (found,) = incidents_in(tmp_path, sflow([background(), syns(targets, rate, source, seconds=10)]))
    assert (found.host, found.severity) == (prefix, "high")
    assert found.evidence[0].numbers["packets_a_second"] == pytest.approx(rate, rel=0.15)
    alert = json.loads(ecs.render(found))
    assert alert["fedids"]["host"] == prefix
    assert prefix not in (alert["destination"]["ip"], *alert["related"]["ip"])


def test_a_flood_that_moves_from_host_to_host_soon_becomes_one_on_the_prefix(tmp_path):
    streams = [syns(f"10.20.1.{n}", at=1000 + 8 * n, seconds=3) for n in range(1, 13)]
    found = {one.host for one in incidents_in(tmp_path, sflow([background(), *streams]))}
    assert found == {"10.20.1.1", "10.20.1.2", "10.20.1.3", "10.20.1.0/24"}


def test_two_vectors_are_one_incident_that_names_both(tmp_path):
    (found,) = incidents_in(tmp_path, sflow([background(), syns(), NTP]))
    assert (found.severity, {one.title for one in found.evidence}) == (
        "high",
        {"SYN flood", "NTP reflection"},
    )


def test_the_main_sources_are_named_though_thousands_of_others_came_first(tmp_path):
    heavy = [syns(src=f"198.51.100.{n}", rate=40_000 * n, at=1010, seconds=10) for n in (1, 2)]
    (found,) = incidents_in(tmp_path, sflow([background(), syns(), *heavy]))
    first, second = found.evidence[0].sources[:2]
    assert (first.address, second.address) == ("198.51.100.2", "198.51.100.1")
    assert first.packets == pytest.approx(800_000, rel=0.15)
    assert "198.51.100.2" in found.evidence[0].text


@EXPORTS
def test_home_hosts_that_flood_are_named_and_forged_home_addresses_are_not(export, tmp_path):
    bots = [Stream(f"10.20.1.{n}", OUTSIDER, 40_000, 540) for n in (5, 6)]
    forgeries = syns("198.51.100.9", src=lambda lot: f"10.{lot % 256}.{lot // 256 % 256}.7")
    found = incidents_in(tmp_path, export([background(), *bots, forgeries]))
    assert {one.host for one in found if one.role == "source"} == {"10.20.1.5", "10.20.1.6"}
    assert "198.51.100.9" in {one.host for one in found}
    assert isolated(found) == {"10.20.1.5", "10.20.1.6"}


@pytest.mark.parametrize(
    ("attack", "replies"),
    [
        (syns(src=OUTSIDER), {"flags": 18}),
        (Stream(OUTSIDER, VICTIM, 100_000, 84, "ICMP", 0, 2048), {}),
        (Stream(OUTSIDER, VICTIM, 100_000), {"proto": "ICMP"}),
    ],
)
def test_a_victim_that_replies_is_not_blamed(attack, replies, tmp_path):
    back = attack.back(attack.rate, attack.size, **replies)
    if back.proto == "ICMP":
        back = replace(back, src_port=0, dst_port=771 if replies else 0)
    found = incidents_in(tmp_path, sflow([background(), attack, back]))
    assert [(one.host, one.role) for one in found] == [(VICTIM, "target")]
    assert not isolated(found)


def test_a_targets_usual_rate_raises_its_bar(tmp_path):
    usual = Stream(among(5000), VICTIM, 12_000, at=0, seconds=1300)

    def with_more(rate):
        return floods(tmp_path, sflow([usual, replace(usual, rate=rate, at=1200, seconds=30)], 4096))

    assert with_more(20_000) == []
    assert [one.host for one in with_more(100_000)] == [VICTIM]
    alone = replace(usual, rate=32_000, at=1200, seconds=30)
    assert [one.host for one in floods(tmp_path, sflow([background(), alone], 4096))] == [VICTIM]


@pytest.mark.parametrize(
    ("stream", "title"),
    [
        (Stream(OUTSIDER, VICTIM, 200_000, 1400, src_port=40000, at=1021, seconds=50), "UDP flood"),
        (replace(FLOODS["Memcached reflection"], src=among(10), at=1021, seconds=50), "Memcached reflection"),
    ],
)
def test_a_flood_that_is_one_record_for_each_source_is_found(stream, title, tmp_path):
    (found,) = incidents_in(tmp_path, ipfix([background(), stream]))
    assert (found.host, found.evidence[0].title) == (VICTIM, title)
    assert found.evidence[0].numbers["packets_a_second"] == pytest.approx(stream.rate, rel=0.1)


def test_syns_that_keep_their_ports_are_a_flood_though_the_victim_answers(tmp_path):
    cells = f"\t40000\t{VICTIM}\t443\ttcp\t-\t180\t0\t0\tS1\t0\tSh\t90000\t3600000\t90000\t3960000\n"
    (tmp_path / "conn.log").write_text(
        HEADER + "".join(f"1700000000\tC{n}\t{forged(n)}{cells}" for n in range(200))
    )
    (found,) = detect(None, tmp_path, home=HOME).incidents
    assert (found.host, found.evidence[0].title) == (VICTIM, "SYN flood")


def test_without_flags_empty_packets_from_many_are_a_flood_and_acknowledgements_are_none(tmp_path):
    empty = replace(syns(), flags=0)
    (found,) = incidents_in(tmp_path, sflow([background(), empty]))
    assert (found.host, found.evidence[0].title) == (VICTIM, "TCP flood")
    served = replace(empty, src=among(2000), rate=50_000)
    assert floods(tmp_path, sflow([background(), served, served.back(100_000, 1500)])) == []


def test_queries_far_above_the_usual_rate_are_a_flood_though_the_server_answers(tmp_path):
    queries = Stream(among(3000), VICTIM, 200_000, 53, dst_port=27015)
    (found,) = floods(tmp_path, sflow([background(), queries, queries.back(100_000, 200)]))
    assert (found.host, found.role) == (VICTIM, "target")
    steady = replace(queries, at=0, seconds=500)
    assert floods(tmp_path, sflow([steady, steady.back(200_000, 200)], 8192)) == []


def test_forged_sources_of_a_slow_flood_are_not_proposed_for_blocking(tmp_path):
    conns = [Conn(n / 100, f"203.0.{n // 250}.{1 + n % 250}", VICTIM, 80, state="S0") for n in range(3000)]
    found = detect(None, write_conns(tmp_path / "conn.log", conns), home=HOME).incidents
    (flood,) = (one for one in found if one.family == "dos")
    assert list(proposals_of(flood, SITE)) == []


@pytest.mark.parametrize("eighths", range(8))
def test_a_second_of_a_flood_is_enough_wherever_in_the_clocks_second_it_begins(eighths, tmp_path):
    assert floods(tmp_path, sflow([syns(rate=70_000, at=1000 + eighths / 8, seconds=1)], seed=eighths))


@EXPORTS
def test_a_few_bots_have_the_only_incidents_and_a_bystander_has_none(export, tmp_path):
    bots = [syns(OUTSIDER, 30_000, f"10.20.1.{n}") for n in (5, 6, 7)]
    found = incidents_in(tmp_path, export([*bots, syns(OUTSIDER, 100, "10.20.1.8")]))
    assert sorted(one.host for one in found) == ["10.20.1.5", "10.20.1.6", "10.20.1.7"]


def test_a_few_samples_at_a_coarse_rate_are_no_flood(tmp_path):
    assert floods(tmp_path, sflow([syns(rate=3000, seconds=900)], 65536)) == []


def test_a_later_flood_on_the_same_host_alerts_again(tmp_path):
    for number in range(2):
        lines = sflow([syns(at=1000 + 3600 * number, rate=200_000 / (1 + number), seconds=3)], seed=number)
        (found,) = incidents_in(tmp_path, lines, state=tmp_path / "state", to=tmp_path / "alerts")
    assert len(alerts_in(tmp_path / "alerts")) == found.evidence[0].numbers["floods"] == 2
    assert found.evidence[0].numbers["packets_a_second"] == pytest.approx(100_000, rel=0.2)


def test_a_log_in_pieces_gives_the_same_flood(tmp_path):
    lines = sflow([background(), NTP])
    (whole,) = incidents_in(tmp_path, lines)
    for end in (100, 1500, len(lines)):
        pieces = incidents_in(tmp_path, lines[:end], state=tmp_path / "state")
    assert [(one.id, one.evidence[0].numbers) for one in pieces] == [(whole.id, whole.evidence[0].numbers)]


def test_a_sensors_connections_show_a_spread_flood(tmp_path):
    conns = [
        Conn(n / 40_000, forged(n), f"10.20.1.{1 + n % 200}", 80, state="S0", duration=0)
        for n in range(90_000)
    ]
    found = detect(None, write_conns(tmp_path / "conn.log", conns), home=HOME).incidents
    assert [one.host for one in found if one.severity != "low"] == ["10.20.1.0/24"]


def test_slow_floods_on_many_hosts_of_a_prefix_are_a_few_incidents(tmp_path):
    conns = [
        Conn(n / 1000, forged(n), f"10.20.1.{1 + n % 20}", 80, state="S0", duration=0) for n in range(25_000)
    ]
    found = detect(None, write_conns(tmp_path / "conn.log", conns), home=HOME).incidents
    hosts = [one.host for one in found if one.severity != "low"]
    assert (len(hosts), hosts.count("10.20.1.0/24")) == (4, 1)


def test_reflection_is_found_where_the_sensor_took_the_victim_for_the_client(tmp_path):
    rows = (
        f"{1_700_000_000 + n / 100}\tC{n}\t{VICTIM}\t80\t{forged(n)}\t11211\tudp\t"
        "-\t30\t0\t0\tSHR\t0\t^d\t0\t0\t9000\t12600000\n"
        for n in range(300)
    )
    (tmp_path / "conn.log").write_text(HEADER + "".join(rows))
    (found,) = detect(None, tmp_path, home=HOME).incidents
    assert (found.host, found.role, found.evidence[0].title) == (VICTIM, "target", "Memcached reflection")


@pytest.mark.parametrize(
    ("folder", "host", "packets"),
    [
        ("carpet-flood", "10.50.0.0/24", 600_000),
        ("carpet-flood-control", VICTIM, 600_000),
        ("amplification", VICTIM, 270_000),
        ("fast-download", None, 0),
    ],
)
def test_the_situations_of_routers(folder, host, packets, shared):
    found = detect(None, shared / "situations" / folder, home=HOME).incidents
    assert [(one.host, one.family, one.severity) for one in found] == [(host, "dos", "high")] * bool(host)
    assert [one.evidence[0].numbers["packets_a_second"] for one in found] == [
        pytest.approx(packets, rel=0.1)
    ] * len(found)
    assert not isolated(found)


@pytest.mark.parametrize(
    ("targets", "host"), [(VICTIM, VICTIM), (lambda lot: f"10.20.1.{1 + lot // 9 % 200}", "10.20.1.0/24")]
)
def test_an_unsampled_flood_is_one_incident_that_counts_each_flow_about_once(targets, host, tmp_path):
    lines = ipfix([syns(targets, 50_000, seconds=3)], 1)
    (found,) = (one for one in incidents_in(tmp_path, lines) if one.severity != "low")
    assert (found.host, found.evidence[0].title) == (host, "SYN flood")
    assert len(lines) / 2 < found.count <= len(lines) + 100


def test_acknowledgements_that_a_cloud_log_shows_as_syns_are_no_flood(tmp_path):
    ends = {"sent": (VICTIM, OUTSIDER, 50122, 443), "received": (OUTSIDER, VICTIM, 443, 50122)}
    rows = ["srcaddr dstaddr srcport dstport protocol packets bytes start end tcp-flags interface-id"]
    for start, first in ((1_700_000_000, True), (1_700_000_060, False)):
        for way, packets, size, flags in (("sent", 2_500_000, 52, 2), ("received", 5_000_000, 1500, 18)):
            cells = (*ends[way], 6, packets, packets * size, start, start + 60, flags * first, "eni-1")
            rows.append(" ".join(map(str, cells)))
    (tmp_path / "flows.log").write_text("\n".join(rows) + "\n")
    summary = detect(None, tmp_path, home=HOME)
    assert (summary.counts.rows, summary.incidents) == (1, [])

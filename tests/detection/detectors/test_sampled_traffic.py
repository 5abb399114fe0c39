"""What the behaviours conclude from one packet in a hundred or a thousand. The traffic is synthetic."""

from dataclasses import replace
from ipaddress import ip_network

import pytest

from fedids.detection.engine import Engine
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions, read_flows
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import proposals_of
from tests.detection.office import Conn, write_conns
from tests.detection.router_traffic import ACK, HOME, SYN, Stream, among, forged, incidents_in, ipfix, sflow

HOST, HOURS = "10.20.1.24", {"at": 0, "seconds": 6 * 3600}
RATES = pytest.mark.parametrize("sampling", [100, 1000])


def found_in(folder, lines):
    return {(one.host, one.evidence[0].detector) for one in incidents_in(folder, lines)}


def connections(src, dst, port, rate):
    """The client's side of short connections, each of which has one SYN and four more packets."""
    opening = Stream(src, dst, rate, 60, "TCP", dst_port=port, flags=SYN, **HOURS)
    return [opening, replace(opening, rate=4 * rate, flags=ACK, size=200)]


@pytest.mark.slow
@RATES
def test_a_sweep_shows_as_syns_with_nothing_after_them(sampling, tmp_path):
    sweep = Stream(HOST, forged, 10, 60, "TCP", dst_port=23, flags=SYN, **HOURS)
    (found,) = incidents_in(tmp_path, sflow([sweep], sampling))
    assert (found.host, found.severity, found.evidence[0].detector) == (HOST, "high", "sweep")
    assert "only SYNs were sampled" in found.summary
    assert f"1 packet in {sampling:,}" in found.summary
    assert "accept" not in found.summary


@RATES
def test_a_port_scan_shows_likewise(sampling, tmp_path):
    scan = Stream(HOST, "10.20.2.2", 100, 44, "TCP", 40000, lambda lot: 1 + lot % 65535, SYN, 0, 650)
    assert found_in(tmp_path, sflow([scan], sampling)) == {(HOST, "port-scan")}


@pytest.mark.slow
@RATES
@pytest.mark.parametrize("export", [sflow, ipfix])
@pytest.mark.parametrize(("dst", "port"), [(forged, 443), (forged, 8333), ("203.0.113.45", 4444)])
def test_a_missing_reply_is_no_refusal(dst, port, export, sampling, tmp_path):
    found = found_in(tmp_path, export(connections(HOST, dst, port, sampling / 100), sampling))
    assert found == ({(HOST, "sampled-calls")} if port == 4444 else set())


@pytest.mark.parametrize(("port", "severity"), [(4444, "medium"), (443, "low")])
def test_persistent_calls_count_on_an_unusual_port(port, severity, tmp_path):
    (found,) = incidents_in(tmp_path, sflow(connections(HOST, "203.0.113.45", port, 2)))
    assert (found.host, found.severity, found.evidence[0].port) == (HOST, severity, port)


@RATES
def test_a_web_servers_clients_are_no_scanners(sampling, tmp_path):
    assert found_in(tmp_path, sflow(connections(forged, HOST, 443, sampling / 100), sampling)) == set()


@pytest.mark.slow
def test_persistent_calls_are_the_same_in_pieces_with_a_restart_after_each(tmp_path):
    lines = sflow(connections(HOST, "203.0.113.45", 4444, 2))
    (whole,) = incidents_in(tmp_path, lines)
    for end in (5, 60, 61, 170, len(lines)):
        found = incidents_in(tmp_path, lines[:end], state=tmp_path / "state")
    assert [(one.id, one.count, one.summary) for one in found] == [(whole.id, whole.count, whole.summary)]


def test_every_thousandth_packet_of_a_steady_stream_is_no_beacon(tmp_path):
    stream = Stream(HOST, "203.0.113.45", 1e5, 200, "UDP", 40000, 7777, seconds=0.05)
    lines = [sflow([replace(stream, at=397 * n)])[0] for n in range(200)]
    assert found_in(tmp_path, lines) == set()


@pytest.mark.slow
@RATES
def test_a_few_sampled_queries_are_no_unusual_volume(sampling, tmp_path):
    queries = Stream(HOST, "10.0.0.53", 0.5, 70, dst_port=53, **HOURS)
    assert found_in(tmp_path, sflow([queries, *connections(HOST, forged, 443, 0.3)], sampling)) == set()
    assert found_in(tmp_path, sflow([replace(queries, rate=20)], sampling)) == {(HOST, "dns-volume")}


@pytest.mark.slow
@RATES
def test_an_upload_is_scaled(sampling, tmp_path):
    upload = Stream(HOST, "203.0.113.45", 2000, 1500, "TCP", 50000, 443, ACK, 0, 600)
    (found,) = incidents_in(tmp_path, sflow([upload, upload.back(1000, 52)], sampling))
    assert (found.host, found.evidence[0].detector) == (HOST, "upload")
    assert found.evidence[0].numbers["bytes"] == pytest.approx(1.8e9, rel=0.1)


def test_bulk_mail_shows_but_a_mail_server_is_still_excused(tmp_path):
    delivering = connections(HOST, among(5000), 25, 2)
    taking = [replace(one, size=1400) for one in connections(among(300, "10.30"), HOST, 587, 2)[1:]]
    assert found_in(tmp_path, sflow(delivering)) == {(HOST, "bulk-mail")}
    assert found_in(tmp_path, sflow(delivering + taking)) == set()


@pytest.mark.parametrize("forgeable", [False, True])
def test_a_block_that_rests_on_datagrams_alone_has_a_caution(forgeable, tmp_path):
    tries = [Conn(10 * n, "203.0.113.45", HOST, 22, 1500, 3000) for n in range(200)]
    flows = read_flows(write_conns(tmp_path / "conn.log", tries), ReadOptions(activity=True))
    with Store(tmp_path / "state", create=True) as store:
        Engine(None, store, home=HOME).process([replace(flows, forgeable=forgeable)])
        found = [one for one in store.changed_since(0)[0] if one.severity == "high"]
    site = SiteAddresses(tuple(map(ip_network, HOME)))
    (block,) = (proposal for one in found for proposal in proposals_of(one, site))
    assert (block.kind, bool(block.cautions)) == ("block", forgeable)

"""Attacks from addresses and ports, and over protocols, that ordinary traffic would have passed on."""

import pytest

from fedids.detection.run import detect
from tests.detection.office import (
    HOST,
    SERVER,
    Conn,
    browsing,
    calls,
    clock,
    found_in,
    line,
    named,
    outside,
    write_conns,
)
from tests.detection.support import HOUR

SWEEP = [Conn(n, HOST, outside(n), 8080, state="S0", history="S") for n in range(300)]


@pytest.mark.slow
@pytest.mark.parametrize("src_port", [53, 80, 443, 999])
@pytest.mark.parametrize(
    ("behaviour", "conns"),
    [
        ("sweep", SWEEP),
        ("beacon", calls(clock(173, 6, 0.1), port=4444, history="ShADadFf")),
        ("upload", [Conn(0, HOST, SERVER, 40000, 2 * 10**10, 10**7, duration=HOUR, history="ShADadFf")]),
    ],
)
def test_a_low_source_port_does_not_reverse_a_flow_whose_syn_was_seen(behaviour, conns, src_port, tmp_path):
    assert named(found_in(tmp_path, [conn._replace(src_port=src_port) for conn in conns])) == {
        HOST: behaviour
    }


@pytest.mark.parametrize("host", ["10.0.1.255", "10.0.2.0"])
def test_an_address_within_a_wide_home_network_is_no_broadcast_address(host, tmp_path):
    conns = [conn._replace(src=host) for conn in SWEEP]
    assert named(found_in(tmp_path, conns, home=["10.0.0.0/22"])) == {host: "sweep"}


CHANNELS = {
    "ICMP": {"proto": "icmp", "src_port": 8, "port": 0, "state": "OTH", "history": "-"},
    "unanswered UDP": {"proto": "udp", "port": 7000, "state": "S0", "history": "D"},
    **{f"UDP {port}": {"proto": "udp", "port": port, "history": "Dd"} for port in (53, 123, 161, 514)},
    **{f"TCP {port}": {"port": port} for port in (13, 25, 37)},
}


@pytest.mark.slow
@pytest.mark.parametrize("channel", CHANNELS)
def test_a_beacon_is_found_over_any_protocol(channel, tmp_path):
    assert named(found_in(tmp_path, calls(clock(173, 8, 0.2), **CHANNELS[channel]))) == {HOST: "beacon"}


def test_an_upload_has_its_payloads_size_where_the_log_gives_fewer_ip_bytes(tmp_path):
    log = write_conns(tmp_path / "conn.log", browsing(1))
    cells = line(Conn(HOUR, HOST, SERVER, sent=41 * 10**6, duration=600, history="ShADadFf")).split("\t")
    cells[9] = str(2 * 10**9)
    log.write_text(log.read_text() + "\t".join(cells))
    (found,) = detect(None, log).incidents
    assert "ent 2.0 GB to" in found.summary


def test_a_flow_meters_rows_for_address_resolution_are_no_beacon(tmp_path):
    header = (
        "Flow ID,Src IP,Src Port,Dst IP,Dst Port,Protocol,Timestamp,Flow Duration,Total Fwd Packet,"
        "Total Bwd packets,Total Length of Fwd Packet,Total Length of Bwd Packet\n"
    )
    rows = [
        f"x,{ends},2017-07-05 {int(at // HOUR):02}:{int(at // 60 % 60):02}:{at % 60:09.6f},500000,{sizes}\n"
        for at in clock(173, 8, 0.2)
        for ends, sizes in (
            ("8.6.0.1,0,8.0.6.4,0,0", "3,0,0,0"),
            (f"{HOST},50000,{SERVER},4444,6", "6,5,900,4000"),
        )
    ]
    (tmp_path / "flows.csv").write_text(header + "".join(rows))
    found = detect(None, tmp_path / "flows.csv", home=["10.0.0.0/8", "8.6.0.0/16"]).incidents
    assert [one.host for one in found] == [HOST]

"""Each maker's names for address translation."""

import pytest

from tests.flows.connections.records import HOST, PEER, fortigate, joined
from tests.flows.samples import ECS, EPOCH, table

PUBLIC = "198.51.100.1"
# The names of a record's time, ends, protocol, counts, and destination after translation.
ONE_WAY = {
    "nprobe": "FIRST_SWITCHED IPV4_SRC_ADDR L4_SRC_PORT IPV4_DST_ADDR L4_DST_PORT PROTOCOL IN_PKTS IN_BYTES "
    "POST_NAT_DST_IPV4_ADDR POST_NAPT_DST_TRANSPORT_PORT",
    "nfdump": "first src4_addr src_port dst4_addr dst_port proto in_packets in_bytes dst4_xlt_ip "
    "dst_xlt_port",
    "pmacct": "timestamp_start ip_src port_src ip_dst port_dst ip_proto packets bytes post_nat_ip_dst "
    "post_nat_port_dst",
    "goflow2": "TimeReceived SrcAddr SrcPort DstAddr DstPort Proto Packets Bytes DstAddrNAT DstPortNAT",
    "ecs": "event.start source.ip source.port destination.ip destination.port network.iana_number "
    "source.packets source.bytes netflow.post_nat_destination_ipv4_address "
    "netflow.post_napt_destination_transport_port",
}
ENDS = ("src_ip", "src_port", "dst_ip", "dst_port", "dst_bytes")


@pytest.mark.parametrize("format", ONE_WAY)
def test_one_way_records_pair_by_the_inside_address_in_both_directions(format):
    rows = [
        (HOST, 50000, PEER, 443, 6, 5, 900, PEER, 443),
        (PEER, 443, PUBLIC, 61000, 6, 5, 4200, HOST, 50000),
        (PEER, 40000, PUBLIC, 2222, 6, 5, 900, HOST, 22),
        (HOST, 22, PEER, 40000, 6, 5, 3100, "0.0.0.0", 0),
    ]
    flows = joined([dict(zip(ONE_WAY[format].split(), (EPOCH, *row), strict=True)) for row in rows])
    assert flows.format == format
    assert flows.table[ENDS].rows() == [(HOST, 50000, PEER, 443, 4200), (PEER, 40000, HOST, 22, 3100)]


def test_nfdumps_text_of_a_firewalls_records():
    text = "Date first seen  Proto  Src IP Addr:Port  Dst IP Addr:Port  "
    text += "X-Src IP Addr:Port  X-Dst IP Addr:Port  Bytes\n"
    text += f"2024-04-19 10:00:00.000 TCP  {PEER}:40000 ->  {PUBLIC}:2222  {PEER}:40000 ->  {HOST}:22  900\n"
    assert joined([text]).table["dst_ip", "dst_port"].rows() == [(HOST, 22)]


def test_a_sessions_source_stays_and_its_destination_is_the_inside_one():
    outbound = fortigate(5, False, more=f'trandisp="snat" transip={PUBLIC} transport=61000')
    inbound = fortigate(5, False, 50001, more='trandisp="dnat" tranip=10.0.1.20 tranport=8443')
    assert joined([outbound, inbound]).table[ENDS[:4]].rows() == [
        (HOST, 50000, PEER, 443),
        (HOST, 50001, "10.0.1.20", 8443),
    ]


@pytest.mark.parametrize(("logged", "translated"), [(PUBLIC, HOST), (HOST, PUBLIC)])
def test_elastics_destination_is_the_private_one_of_the_two(logged, translated):
    event = ECS | {"destination": ECS["destination"] | {"ip": logged, "nat": {"ip": translated}}}
    assert joined([event]).table["dst_ip"].to_list() == [HOST]


def test_only_ipv4_addresses_lose_their_ipv6_form():
    names = ONE_WAY["goflow2"].split()[:8]
    rows = [
        (EPOCH, source, 50000, f"::ffff:{PEER}", 443, 6, 5, 900) for source in (f"::ffff:{HOST}", "::ffff:1")
    ]
    flows = joined([table(*(dict(zip(names, row, strict=True)) for row in rows))])
    assert flows.table["src_ip", "dst_ip"].rows() == [(HOST, PEER), ("::ffff:1", PEER)]

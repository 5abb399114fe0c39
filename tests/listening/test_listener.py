"""Real datagrams over loopback, through the real collector."""

import random
import struct
import time
from contextlib import closing
from dataclasses import replace

import polars as pl
import psutil
import pytest

from benchmarks.datagrams import (
    ACK,
    EXPORTERS,
    SYN,
    Flow,
    Ipfix,
    NetFlow5,
    NetFlow9,
    SFlow,
    flow_set,
    free_udp_port,
    specifiers,
)
from fedids.core.bounds import BOUNDS
from fedids.flows import ReadOptions
from fedids.listening.listener import Listener
from fedids.listening.ports import Exporters, Port
from tests.listening.support import (
    NEEDS_PROGRAMS,
    records_of,
    send,
    sflow_probe,
    softflowd,
    until,
    write_capture,
)

pytestmark = [NEEDS_PROGRAMS, pytest.mark.slow]

ONE = Flow("10.0.0.1", "172.16.0.1", packets=3, size=600)
LAST = Flow("10.9.9.9", "172.16.9.9")
AGES = iter(range(20_000, 0, -1000))
# The packets of each kind in the capture, which has 60 of each over a minute.
PACKETS = [
    Flow("10.0.0.1", "172.16.0.1", 40_000, 443, flags=SYN, size=100),
    Flow("172.16.0.1", "10.0.0.1", 443, 40_000, flags=SYN | ACK, size=700),
    Flow("10.0.0.2", "172.16.0.2", 8 << 8, 0, protocol=1, size=84),
    Flow("2001:db8::1", "2001:db8::2", 5353, 53, protocol=17, size=90),
]


class Listening:
    def __init__(self, scheme):
        self.port, self.last = free_udp_port(), SFlow if scheme == "sflow" else NetFlow5
        exporters = Exporters(["127.0.0.0/24", "127.0.0.50/31=50"])
        self.listener = Listener(
            Port.parse(f"{scheme}://:{self.port}"), exporters, ReadOptions(activity=True)
        )

    def close(self):
        self.listener.close()

    def counts(self, sender):
        return [report.exporters[sender] for report in self.listener.reports if sender in report.exporters]

    def heard(self):
        """The records of all that was sent since the last call."""
        send(self.port, self.last().datagrams([LAST]), "127.0.0.99")
        self.batches = []

        def has_last():
            self.batches += self.listener.poll(0.2)
            return any(
                one.exporter == "127.0.0.99" for report in self.listener.reports for one in report.datagrams
            )

        self.listener.reports.clear()
        until(has_last)
        assert all(flows.forgeable for flows in self.batches)
        return records_of(self.batches).filter(pl.col("sensor") != "127.0.0.99")


@pytest.fixture(scope="module")
def ports():
    with closing(Listening("netflow")) as netflow, closing(Listening("sflow")) as sflow:
        yield {"sFlow": sflow} | dict.fromkeys(("NetFlow 5", "NetFlow 9", "IPFIX"), netflow)


@pytest.fixture
def began():
    """Each capture has a time of its own, or its records would be taken for copies of the last one's."""
    return int(time.time()) - next(AGES)


@pytest.fixture
def capture(tmp_path, began):
    packets = [(began + second + n / 10, packet) for second in range(60) for n, packet in enumerate(PACKETS)]
    return write_capture(tmp_path / "packets.pcap", packets)


@pytest.mark.parametrize("version", ["5", "9", "10", "10 -A milli"])
def test_softflowd_gives_what_the_capture_holds(ports, capture, began, version):
    softflowd(capture, ports["IPFIX"].port, "-v", *version.split())
    records = ports["IPFIX"].heard()
    columns = ["src_ip", "src_port", "dst_port", "protocol", "src_packets", "src_bytes"]
    assert sorted(records.select(columns).rows()) == [
        ("10.0.0.1", 40_000, 443, 6, 60, 6000),
        ("10.0.0.2", 8, 0, 1, 60, 5040),
        ("172.16.0.1", 443, 40_000, 6, 60, 42_000),
        *([] if version == "5" else [("2001:db8::1", 5353, 53, 17, 60, 5400)]),
    ]
    assert records.filter(protocol=6).sort("src_ip")["src_flags"].to_list() == [SYN, SYN | ACK]
    assert set(records["sensor"]) == {"127.0.0.1"}
    for start, duration in records.select("start", "duration").rows():
        assert (start.timestamp(), duration) == pytest.approx((began, 59), abs=1.5)


@pytest.mark.parametrize("version", ["5", "9", "10"])
def test_softflowd_s_sampling_is_applied_once(ports, capture, version):
    softflowd(capture, ports["IPFIX"].port, "-v", version, "-s", "5")
    assert set(ports["IPFIX"].heard()["src_packets"]) == {60}


def test_a_record_of_both_directions_keeps_its_reply(ports, capture):
    softflowd(capture, ports["IPFIX"].port, "-v", "10", "-b")
    both = ports["IPFIX"].heard().filter(protocol=6)
    assert both.select("src_bytes", "dst_bytes", "dst_packets").rows() == [(6000, 42_000, 60)]


def test_pmacct_s_sflow_probe_is_read(ports, capture):
    sflow_probe(capture, ports["sFlow"].port, 2)
    records = ports["sFlow"].heard()
    assert 160 <= records["src_packets"].sum() <= 320
    sizes = records.select("src_ip", "src_port", pl.col("src_bytes") / pl.col("src_packets")).unique()
    assert sorted(sizes.rows()) == [
        ("10.0.0.1", 40_000, 100),
        ("10.0.0.2", 8, 84),
        ("172.16.0.1", 443, 700),
        ("2001:db8::1", 5353, 90),
    ]
    assert abs(records["start"].max().timestamp() - time.time()) < 100


@pytest.mark.parametrize("kind", EXPORTERS)
def test_each_exporter_has_its_own_rate_and_the_operator_s_stands_in_for_none(ports, kind):
    rates = {"127.0.0.10": 10, "127.0.0.11": 1000, "127.0.0.12": 0, "127.0.0.50": 0, "127.0.0.51": 7}
    exporters = {sender: EXPORTERS[kind](rate) for sender, rate in rates.items()}
    for sender, exporter in exporters.items():
        send(ports[kind].port, exporter.announcement(), sender)
    for sender, exporter in exporters.items():
        send(ports[kind].port, exporter.datagrams([ONE]), sender)
    assert ports[kind].heard().select("sensor", pl.col("src_bytes") // 600).rows() == list(
        (rates | {"127.0.0.12": 1, "127.0.0.50": 50}).items()
    )


@pytest.mark.parametrize("kind", [NetFlow9, Ipfix])
def test_a_domain_has_its_own_rate_or_else_that_of_another(ports, kind):
    port, sender = ports["IPFIX"].port, f"127.0.0.{40 + kind.template_set}"
    domains = [kind(0, domain=1), kind(10, domain=2), kind(20, domain=3), kind(0, domain=4)]
    send(port, [datagram for domain in domains for datagram in domain.announcement()], sender)
    send(port, [datagram for domain in domains for datagram in domain.datagrams([ONE])], sender)
    assert (ports["IPFIX"].heard()["src_bytes"] // 600).to_list() == [20, 10, 20, 20]


@pytest.mark.parametrize("kind", [NetFlow9, Ipfix])
def test_a_reply_through_nat_goes_to_the_inside_address(ports, kind):
    exporter = kind(domain=6)
    reply = Flow(
        "172.16.0.1", "198.51.100.1", 443, 61_000, translated_target="10.0.0.1", translated_port=40_000
    )
    send(ports["IPFIX"].port, exporter.announcement() + exporter.datagrams([ONE, reply]), "127.0.0.60")
    targets = ports["IPFIX"].heard().select("dst_ip", "dst_port").rows()
    assert sorted(targets) == [("10.0.0.1", 40_000), ("172.16.0.1", 443)]


# By field and length, the values of a record of options, and what a flow's record has besides its ends.
COUNTS = {(2, 4): 3, (1, 4): 600}
LAYOUTS = {
    "sampler table": (NetFlow9, {(1, 4): 9, (48, 1): 2, (49, 1): 2, (50, 2): 100}, COUNTS | {(48, 1): 2}),
    "sampler as the scope": (Ipfix, {(48, 4): 2, (49, 1): 2, (50, 4): 100}, COUNTS | {(48, 4): 2}),
    "interval and space": (Ipfix, {(302, 4): 2, (305, 4): 1, (306, 4): 99}, COUNTS | {(302, 4): 2}),
    "size and population": (Ipfix, {(302, 8): 2, (309, 4): 1, (310, 4): 100}, COUNTS | {(302, 8): 2}),
    "rate in the record": (NetFlow9, {}, COUNTS | {(34, 4): 100, (35, 1): 1}),
    "total counts": (Ipfix, {}, {(86, 8): 300, (85, 8): 60_000}),
    "initiator's counts": (NetFlow9, {}, {(298, 8): 300, (231, 8): 60_000, (233, 1): 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_makers_layouts_give_the_same_counts(ports, layout):
    def described(set_number, head, fields):
        values = b"".join(value.to_bytes(length) for (_, length), value in fields.items())
        return flow_set(set_number, head + specifiers(*fields)) + flow_set(int.from_bytes(head[:2]), values)

    kind, options, counts = LAYOUTS[layout]
    scope = (len(options), 1) if kind is Ipfix else (4, 4 * len(options) - 4)
    sets = described(kind.template_set + 1, struct.pack("!3H", 300, *scope), options) if options else b""
    fields = {(8, 4): 0x0A000001, (12, 4): 0xAC100001, (4, 1): 17, (7, 2): 5000, (11, 2): 123} | counts
    sets += described(kind.template_set, struct.pack("!HH", 301, len(fields)), fields)
    send(ports["IPFIX"].port, [kind().message(sets, 4)], f"127.0.0.{70 + list(LAYOUTS).index(layout)}")
    assert ports["IPFIX"].heard().select("src_packets", "src_bytes").rows() == [(300, 60_000)]


def test_a_later_fragment_has_no_ports(ports):
    fragments = [
        Flow("172.16.0.1", "10.0.0.1", 53, 4444, 17, fragment_offset=at, size=1400) for at in (0, 1480)
    ]
    send(ports["sFlow"].port, SFlow(100).datagrams(fragments))
    assert sorted(ports["sFlow"].heard().select("src_port", "dst_port", "src_bytes").rows()) == [
        (0, 0, 140_000),
        (53, 4444, 140_000),
    ]


@pytest.mark.parametrize("kind", [NetFlow5, NetFlow9])
def test_a_flow_that_ends_just_after_its_export_is_not_seven_weeks_old(ports, kind):
    exporter = kind()
    send(
        ports["IPFIX"].port, exporter.announcement() + exporter.datagrams([replace(ONE, age=-2, duration=5)])
    )
    ((start, duration),) = ports["IPFIX"].heard().select("start", "duration").rows()
    assert abs(start.timestamp() - time.time()) < 100
    assert duration == pytest.approx(5, abs=1)


def test_records_with_fields_of_variable_length_are_counted_and_read(ports):
    exporter = Ipfix(domain=9)
    exporter.times = (*exporter.times, (96, 0xFFFF))
    names = [b"\x03dns", b"\0", b"\xff" + struct.pack("!H", 300) + bytes(300)]
    records = [exporter.record(Flow(f"10.0.0.{n}", "172.16.0.1")) + name for n, name in enumerate(names)]
    send(
        ports["IPFIX"].port, [*exporter.announcement(), exporter.message(flow_set(256, b"".join(records)), 3)]
    )
    assert sorted(ports["IPFIX"].heard()["src_ip"]) == ["10.0.0.0", "10.0.0.1", "10.0.0.2"]
    assert sum(one.records for one in ports["IPFIX"].counts("127.0.0.1")) == 3


@pytest.mark.parametrize("kind", EXPORTERS)
def test_no_record_of_many_batches_is_lost_or_doubled(ports, kind):
    exporter = EXPORTERS[kind](domain=3)
    flows = [Flow(f"10.1.{n >> 8}.{n & 255}", "172.16.0.1") for n in range(40_000)]
    send(ports[kind].port, exporter.announcement() + exporter.datagrams(flows))
    assert sorted(ports[kind].heard()["src_ip"]) == sorted(flow.source for flow in flows)
    assert not any(flows.counts.rejected for flows in ports[kind].batches)


@pytest.mark.parametrize("kind", EXPORTERS)
def test_damaged_datagrams_do_no_harm_to_another_exporter_s(ports, kind):
    seeded, exporter, damaged = random.Random(kind), EXPORTERS[kind](10, domain=4), []
    for _ in range(1000):
        datagram = bytearray(seeded.choice(exporter.announcement() + exporter.datagrams([ONE] * 3)))
        for _ in range(seeded.randint(1, 4)):
            datagram[seeded.randrange(len(datagram))] = seeded.choice([0, 1, 255, seeded.randrange(256)])
        damaged.append(bytes(datagram[: seeded.choice([None, None, seeded.randrange(len(datagram))])]))
    sender = f"127.0.0.{20 + list(EXPORTERS).index(kind)}"
    send(ports[kind].port, damaged, sender)
    send(ports[kind].port, exporter.announcement() + exporter.datagrams([ONE]), "127.0.0.30")
    assert ports[kind].heard().filter(sensor="127.0.0.30")["src_bytes"].to_list() == [6000]
    counts = ports[kind].counts(sender)
    malformed = sum(sum(one.malformed.values()) for one in counts)
    assert malformed > 300
    assert malformed + sum(one.datagrams for one in counts) == 1000
    assert not any(report.failure for report in ports[kind].listener.reports)


def test_past_its_capacity_every_record_is_either_read_or_counted(monkeypatch):
    monkeypatch.setattr(BOUNDS, "chunk_bytes", 128_000)
    exporter = NetFlow5()
    flows = [Flow(f"10.1.{n >> 8}.{n & 255}", "172.16.0.1") for n in range(60_000)]
    with closing(Listening("netflow")) as listening:
        send(listening.port, exporter.datagrams(flows))  # while nothing takes its batches
        listening.listener.stop()
        batches = []
        while listening.listener.connection:
            batches += listening.listener.poll(1)
    read, counts = records_of(batches)["src_ip"], listening.counts("127.0.0.1")
    assert 20_000 < len(read) == read.n_unique() < 40_000
    assert len(read) + sum(one.dropped + one.lost for one in counts) == 60_000


@pytest.mark.parametrize("process", ["Core", "IMT"])
def test_a_new_collector_is_told_the_templates_and_the_rate(ports, process):
    listening, exporter = ports["IPFIX"], Ipfix(100, domain=len(process) + 10)
    send(listening.port, exporter.announcement())
    listening.heard()
    (daemon,) = [
        child
        for child in psutil.Process().children(recursive=True)
        if " ".join(child.cmdline()).startswith(f"nfacctd: {process}")
    ]
    daemon.kill()
    failure = until(lambda: [listening.listener.poll(0.2)] and listening.listener.reports[-1].failure, 60)
    assert failure.startswith("pmacct ")
    send(listening.port, exporter.datagrams([ONE]))
    assert listening.heard()["src_bytes"].to_list() == [60_000]

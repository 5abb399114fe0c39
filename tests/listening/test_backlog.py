"""Counting what arrives, without a collector."""

import random
import struct
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.datagrams import EXPORTERS, Flow, Ipfix, NetFlow5, NetFlow9, SFlow, flow_set
from fedids.listening.backlog import Backlog
from fedids.listening.ports import Exporters

FLOW, ROUTER = Flow("10.0.0.1", "172.16.0.1"), "192.0.2.1"


def backlog_of(exporter, datagrams, most_bytes=1 << 24):
    backlog = Backlog(isinstance(exporter, SFlow), Exporters([ROUTER]), most_bytes)
    for datagram in datagrams:
        backlog.add(datagram, ROUTER, 50_000, time.time())
    return backlog


def counts_of(exporter, datagrams):
    return backlog_of(exporter, datagrams).take(1 << 20)[0].exporters[ROUTER]


@pytest.mark.parametrize("kind", EXPORTERS.values())
@pytest.mark.parametrize("first", [2, 2**32 - 1003])
def test_missing_records_are_counted_and_late_ones_are_not(kind, first):
    exporter, seeded = kind(), random.Random(1)
    exporter.sequence = first
    announcement, (opening, *datagrams, closing) = (
        exporter.announcement(),
        exporter.datagrams([FLOW] * 200 * kind.most),
    )
    arrived = [datagram for datagram in datagrams if seeded.random() > 0.1]
    arrived[20:23] = arrived[22:19:-1]
    counts = counts_of(exporter, [*announcement, opening, *arrived, closing])
    assert counts.records == (len(arrived) + 2) * kind.most
    missing = (len(datagrams) - len(arrived)) * kind.most
    assert counts.lost == (pytest.approx(missing, rel=0.1) if kind is NetFlow9 else missing)


@pytest.mark.parametrize("kind", EXPORTERS.values())
def test_a_restart_of_the_exporter_is_no_loss(kind):
    before, after = kind(100), kind(100)
    before.sequence = 2**32 - 5000
    datagrams = [one for own in (before, after) for one in own.announcement() + own.datagrams([FLOW] * 77)]
    assert counts_of(before, datagrams).lost == 0


@pytest.mark.parametrize("kind", [NetFlow9, Ipfix])
def test_records_before_their_template_are_counted_as_such(kind):
    exporter = kind()
    datagrams = [*exporter.datagrams([FLOW] * 30), *exporter.announcement(), *exporter.datagrams([FLOW] * 5)]
    counts = counts_of(exporter, datagrams)
    assert (counts.without_template, counts.records, counts.lost) == (2, 5, 0)


def test_a_full_backlog_counts_what_it_drops_and_keeps_the_templates():
    exporter, late = Ipfix(), Ipfix(domain=2)
    datagrams = exporter.announcement() + exporter.datagrams([FLOW] * 2400)
    datagrams.append(late.message(late.announcement()[0][16:] + flow_set(256, late.record(FLOW) * 40), 40))
    report, batch = backlog_of(exporter, datagrams, 20_000).take(1 << 20)
    kept = sum(datagram.records for datagram in report.datagrams)
    assert 0 < kept < 480
    assert report.exporters[ROUTER].dropped == 2440 - kept
    assert struct.unpack_from("!IH", batch[0][1], 12) == (2, 2)  # a template of domain 2


def test_only_listed_senders_are_heard():
    backlog = Backlog(False, Exporters(["192.0.2.0/30", "2001:db8::1"]), 1 << 20)
    for sender in ("192.0.2.3", "::ffff:192.0.2.2", "2001:db8::1", "192.0.2.4", "127.0.0.1", "2001:db8::2"):
        backlog.add(NetFlow5().datagrams([FLOW])[0], sender, 1, 0)
    report, batch = backlog.take(100)
    assert list(report.exporters) == ["192.0.2.3", "192.0.2.2", "2001:db8::1"]
    assert (report.unlisted, report.last_unlisted, len(batch)) == (3, "2001:db8::2", 3)


def test_one_exporter_cannot_use_up_the_room_for_templates():
    backlog = Backlog(False, Exporters(), 1 << 24)
    for domain in range(10_000):
        backlog.add(Ipfix(domain=domain).announcement()[0], "127.0.0.1", 1, 0)
    other = Ipfix()
    for datagram in other.announcement() + other.datagrams([FLOW]):
        backlog.add(datagram, "127.0.0.2", 1, 0)
    report = backlog.take(1 << 20)[0]
    assert report.exporters["127.0.0.1"].datagrams < 300
    assert report.exporters["127.0.0.2"].records == 1


def test_the_wrong_protocol_for_the_port_is_named():
    assert counts_of(NetFlow5(), SFlow().datagrams([FLOW])).malformed == {"sFlow on a NetFlow port": 1}


@given(st.sampled_from(list(EXPORTERS.values())), st.data())
def test_a_datagram_that_is_cut_short_is_malformed(kind, data):
    exporter = kind()
    announcement, (datagram,) = exporter.announcement(), exporter.datagrams([FLOW] * 3)
    counts = counts_of(exporter, [*announcement, datagram[: data.draw(st.integers(25, len(datagram) - 1))]])
    assert (counts.records, sum(counts.malformed.values())) == (0, 1)


def corrections(skews):
    """The correction of each datagram, where they come once a second with clocks that are ahead by these."""
    backlog, now = Backlog(False, Exporters(), 1 << 20), time.time()
    for second, ahead in enumerate(skews):
        backlog.add(NetFlow5(ahead=second + ahead).datagrams([FLOW])[0], ROUTER, 1, now + second)
    return [datagram.correction for datagram in backlog.take(1 << 20)[0].datagrams]


def test_a_clock_is_corrected_while_it_is_steadily_wrong():
    found = corrections([0] * 10 + [-86_400] * 10 + [0] * 10)
    assert found[:10] == found[20:] == [0] * 10
    assert found[15:20] == [pytest.approx(86_400, abs=2)] * 5


def test_a_replay_keeps_its_times():
    assert corrections(range(-6000, 0, 100)) == [0] * 60

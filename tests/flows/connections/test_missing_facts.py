"""What the joiner works out where records leave it out: a sampling rate, a period, a session's silence."""

import random

import pytest

from fedids.flows import ReadOptions
from tests.flows.connections.records import (
    ACTIVITY,
    DATA,
    HOST,
    PEER,
    SYN,
    both,
    by_export,
    joined,
    record,
)
from tests.flows.samples import EPOCH, line, nfdump_record, read, table


def counted(seed, rate, count=100, exporter="10.0.0.1"):
    """For each of an exporter's records: its address, packets, bytes and duration, multiplied by the rate."""
    dice = random.Random(seed)
    samples = [dice.choice([1, 1, 1, 2, 3, 40]) for _ in range(count)]
    return [(exporter, n * rate, n * dice.randint(40, 1500) * rate, n - 1) for n in samples]


def nfdump_csv(rows):
    records = [
        nfdump_record(ra=exporter, sp=2000 + n, ipkt=packets, ibyt=size, td=lasts)
        for n, (exporter, packets, size, lasts) in enumerate(rows)
    ]
    return [line(records[0]), *(line(one.values()) for one in records)]


def pmacct(rows, rate=1):
    return [
        {"event_type": "purge", "peer_ip_src": exporter, "ip_src": HOST, "ip_dst": PEER, "ip_proto": "tcp"}
        | {"port_src": 2000 + n, "port_dst": 443, "packets": packets, "bytes": size, "sampling_rate": rate}
        | {"timestamp_start": str(EPOCH), "timestamp_end": str(EPOCH + lasts)}
        for n, (exporter, packets, size, lasts) in enumerate(rows)
    ]


def rates_of(records, size=None):
    return joined(records, size).records["sampling_rate"].to_list()


@pytest.mark.parametrize("write", [nfdump_csv, pmacct])
def test_each_exporters_rate_is_found_in_counts_that_are_not_multiplied_again(write):
    rates = {"10.0.0.1": 1000, "10.0.0.2": 1, "10.0.0.3": 512}
    logs = [counted(rate, rate, exporter=exporter) for exporter, rate in rates.items()]
    rows = [row for together in zip(*logs, strict=True) for row in together]
    flows = joined(write(rows))
    expected = [(exporter, packets, size, rates[exporter]) for exporter, packets, size, _ in rows]
    assert flows.records["sensor", "src_packets", "src_bytes", "sampling_rate"].rows() == expected
    assert set(flows.table["sensor", "sampling_rate", "state"].rows()) == {
        ("10.0.0.1", 1000, None),
        ("10.0.0.2", 1, "unanswered"),
        ("10.0.0.3", 512, None),
    }


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 16])
def test_batches_change_no_rate_after_an_exporters_first_block(size):
    assert rates_of(pmacct(counted(0, 100, 40)), size)[15:] == [100] * 25


@pytest.mark.parametrize(
    "rows",
    [
        [("10.0.0.1", 100, 4000, 0)] * 15,
        [("10.0.0.1", 2, 120, 0)] * 100,
        [("10.0.0.1", 100, 8400, 99)] * 100,
        [("10.0.0.1", 20, 1234, 0)] * 100,
        [("10.0.0.1", 1, 60, 0), *[("10.0.0.1", 100, 4000, 0)] * 9] * 10,
        [*[("10.0.0.1", 0, 0, 0)] * 16, ("10.0.0.1", 20, 1000, 5)],
    ],
    ids=[
        "few records",
        "a small divisor",
        "equal pings",
        "only the packets",
        "among other records",
        "after events",
    ],
)
def test_a_chance_divisor_is_no_rate(rows):
    assert set(rates_of(pmacct(rows))) == {1}


@pytest.mark.parametrize(("first", "second"), [(1, 1000), (100, 1000), (1000, 100), (1000, 1)])
def test_a_changed_rate_is_found_within_two_blocks(first, second):
    rates = rates_of(pmacct(counted(1, first, 50) + counted(2, second)))
    assert (set(rates[:50]), set(rates[82:])) == ({first}, {second})


def test_a_written_rate_stands_and_a_rounded_count_spoils_none():
    assert set(rates_of(pmacct(counted(0, 20), rate=8))) == {8}
    rows = counted(0, 1024, 20)
    assert set(rates_of(pmacct([*rows, ("10.0.0.1", 4096, 5_700_000, 3), *rows]))) == {1024}


def test_a_record_that_is_marked_as_a_sample_needs_no_others():
    first = {"first": "2024-04-19T10:00:00.000", "last": "2024-04-19T10:00:00.000", "proto": 6}
    first |= {"src4_addr": HOST, "dst4_addr": PEER, "in_packets": 4, "in_bytes": 240}
    assert rates_of([first | {"sampled": mark} for mark in (0, 1, 0, 1)]) == [1, 4, 1, 4]


@pytest.mark.parametrize(("declared", "rates"), [("scaled = true", [64]), ("", None)])
def test_a_mapping_declares_that_its_counts_are_scaled(tmp_path, declared, rates):
    mapping = tmp_path / "acme.toml"
    mapping.write_text(f'src_ip = "a"\ndst_ip = "b"\nsrc_packets = "n"\nsrc_bytes = "size"\n{declared}')
    rows = [{"a": HOST, "b": PEER, "n": packets, "size": size} for _, packets, size, _ in counted(0, 64)]
    flows = read(tmp_path, table(*rows), ReadOptions(mapping=mapping, activity=True)).table
    assert (flows["sampling_rate"].unique().to_list() if "sampling_rate" in flows else None) == rates


def received(at, packets, **changes):
    """A record with only the time at which the collector got it."""
    one = record(at, 0, 0, packets=packets, size=500 * packets, **{"proto": "UDP"} | changes)
    del one["time_flow_start_ns"]
    return {"time_received_ns": one.pop("time_flow_end_ns"), **one}


def periods(records):
    found = joined(records).records
    starts = found["start"].dt.epoch("ms") / 1000 - EPOCH
    return list(zip(starts, starts + found["duration"], strict=True))


@pytest.mark.parametrize("rate", [1, 1000])
def test_a_record_with_one_time_runs_from_its_flows_last_or_for_a_usual_timeout(rate):
    records = [received(at, 5000, sampling_rate=rate) for at in (100, 160, 190)]
    records += [received(200, packets, sampling_rate=rate, port=packets) for packets in (1, 2)]
    assert periods(records) == [(40, 100), (100, 160), (160, 190), (200, 200), (185, 200)]


def test_single_samples_of_one_flow_have_no_duration():
    samples = [received(at, 1, type="SFLOW_5", sampling_rate=1000) for at in (0, 10, 20)]
    assert periods(samples) == [(0, 0), (10, 10), (20, 20)]


def test_each_exporters_active_timeout_is_learnt_from_its_busy_flows():
    timeouts = {"10.0.0.1": 300, "10.0.0.2": 15}
    records = [
        received(at, 5000, sampler_address=exporter)
        for at in range(0, 9000, 15)
        for exporter, timeout in timeouts.items()
        if at % timeout == 0
    ]
    records += [received(9000, 5000, sampler_address=exporter, port=2000) for exporter in timeouts]
    assert periods(records)[-2:] == [(8700, 9000), (8985, 9000)]


def calls_of(records, write):
    """The records' finished and open connections, in a log whose other calls keep its clock going."""
    others = [write(at, 2000 + at) for at in range(0, 14_400, 2)]
    time = next(name for name in ("time_received_ns", "time_flow_end_ns") if name in records[0])
    flows = joined(sorted(records + others, key=lambda one: one[time]), options=ACTIVITY)
    return (table.filter(src_port=50000) for table in (flows.table, flows.ongoing))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["TCP", "UDP"])
@pytest.mark.parametrize(("every", "packets", "count"), [(600, 300, 1), (1800, 300, 1), (600, 6, 12)])
def test_records_with_one_time_are_one_session_if_their_packets_could_fill_the_gaps(
    protocol, every, packets, count
):
    records = [received(at, packets, proto=protocol) for at in range(7200, 14_400, every)]
    finished, ongoing = calls_of(records, lambda at, port: received(at, 1, port=port))
    assert finished.height == count
    assert finished["src_packets"].sum() + ongoing["src_packets"][-1:].sum() == packets * len(records)


@pytest.mark.slow
@pytest.mark.parametrize(("later_flags", "count"), [(DATA, 1), (0, 1), (SYN | DATA, 12)])
def test_a_silent_tcp_session_is_a_new_call_only_with_a_new_syn(later_flags, count):
    calls = [both(at, flags=SYN | DATA if at == 7200 else later_flags) for at in range(7200, 14_400, 600)]
    records = by_export([one for call in calls for one in call])
    finished, ongoing = calls_of(records, lambda at, port: record(at, 0, SYN, port=port))
    assert finished.height == count
    assert finished["src_bytes"].sum() + ongoing["src_bytes"][-1:].sum() == 12 * 900

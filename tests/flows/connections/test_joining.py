"""Which records make one connection, and what it then says."""

import random
from dataclasses import replace
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids.core.bounds import BOUNDS
from fedids.flows import ReadOptions, open_parser, read_flows, stream_flows
from fedids.flows.connections import joiner
from fedids.flows.parser import join
from fedids.models.evaluation import score_rows
from tests.detection.support import rule_model
from tests.flows.connections.records import (
    ACK,
    ACTIVITY,
    COUNTS,
    DATA,
    FIN,
    HOST,
    PEER,
    RST,
    SYN,
    WHOLE,
    aws,
    both,
    by_export,
    elastic_fortigate,
    fortigate,
    joined,
    lines,
    mixed,
    record,
    session,
)
from tests.flows.samples import CLIENT, line, nfdump_record, nfdump_reply, read, table


def sizes_by_port(flows):
    assert flows.table["src_port"].is_unique().all()
    return {port: tuple(sizes) for port, *sizes in flows.table["src_port", "src_bytes", "dst_bytes"].rows()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_batching_gives_the_connections_that_were_exported(seed):
    records, truth = mixed(seed, 800)
    whole, streamed = joined(records), joined(records, random.Random(seed).randint(40, 90))
    assert sizes_by_port(whole) == truth
    for name in ("table", "ongoing", "records", "replies"):
        assert_frame_equal(getattr(streamed, name), getattr(whole, name))
    assert whole.table.height + whole.replies.height == whole.records.height == len(records)


@pytest.mark.parametrize("order", ["start", "direction"])
def test_a_log_in_another_order_gives_the_same_connections(order):
    records, truth = mixed(4, 100)
    if order == "start":
        records.sort(key=lambda one: one["time_flow_start_ns"])
    else:
        records = [one for at in range(50) for one in both(at * 20, port=2000 + at)]
        records, truth = records[1::2] + records[::2], dict.fromkeys(range(2000, 2050), (900, 900))
    assert sizes_by_port(joined(records)) == truth


def test_exporters_whose_clocks_differ_and_stray_dates_cut_no_connection():
    records, truth = mixed(5, 800)
    stream = []
    for number, one in enumerate(records):
        stream.append(one)
        at = one["time_flow_end_ns"] / 1e9 - records[0]["time_flow_end_ns"] / 1e9
        if number % 3 == 0:
            stream.append(record(at + 7200, flags=SYN, port=1, to=number + 2, sampler_address="10.0.0.2"))
        if number % 500 == 499:
            stream.append(record(at + 49 * 86_400 * (-1) ** (number // 500), flags=SYN, port=1, to=1))
    flows = joined(stream)
    assert sizes_by_port(replace(flows, table=flows.table.filter(pl.col("src_port") > 1))) == truth


@pytest.mark.parametrize("active", [60, 1800])
def test_a_long_flow_shows_as_ongoing_and_holds_back_no_other(active):
    calls = [one for at in range(0, 14_400, 5) for one in both(at, port=2000 + at)]
    records = by_export(calls + session(0, 14_400 // active, active))
    parser = open_parser(lines(records), ACTIVITY)
    flows = parser.parse(
        lines(one for one in records if one["time_flow_end_ns"] < calls[-20]["time_flow_end_ns"])
    )
    assert parser.held < 20
    assert 50000 not in flows.table["src_port"]
    assert flows.ongoing["src_port"].unique().to_list() == [50000]
    assert flows.ongoing["duration"].diff().max() <= max(active, 360)
    assert flows.ongoing["duration"].max() > 14_400 - 2 * max(active, 360)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "count"),
    [
        ([both(97 * n, flags=0, proto="UDP", port=4000) for n in range(20)], 20),
        ([both(30 * n, flags=0, proto="UDP", port=4000) for n in range(20)], 1),
        ([both(30 * n, flags=0, proto="UDP", port=4000, to=53) for n in range(20)], 20),
        ([both(20 * n) for n in range(20)], 20),
        ([both(20 * n)[::-1] for n in range(20)], 20),
        ([both(2 * n, flags=SYN | ACK | RST) for n in range(20)], 20),
        ([[record(10 * n, 0, SYN, packets=1, size=60)] for n in range(20)], 20),
        ([[record(10 * n, 0, 0, packets=1, size=60)] for n in range(20)], 20),
        ([both(0, flags=SYN | DATA)] + [both(45 * n, flags=DATA) for n in range(1, 20)], 1),
        ([both(60 * n, 59, SYN | DATA) for n in range(19)] + [both(1140, 5, WHOLE)], 1),
        ([both(0), [record(1.1, 0, ACK, packets=1, size=40)]], 1),
    ],
    ids=[
        *("slow datagrams", "datagrams within a minute", "lookups", "closed", "the server's record first"),
        *("reset", "unanswered", "unanswered without flags", "keep-alives", "repeated flags", "a last ACK"),
    ],
)
def test_calls_from_one_port_are_as_many_connections_as_zeek_makes_of_them(calls, count):
    flows = joined([one for call in calls for one in call]).table
    assert flows["src_ip"].to_list() == [HOST] * count


def test_records_without_a_source_port_may_be_of_different_calls_and_stay_apart():
    records = [record(60 * n, flags=0) for n in range(9)]
    assert joined(records).table.height == 1
    assert joined([one | {"src_port": None} for one in records]).table.height == 9


def test_echoes_pair_and_stay_apart_from_errors_and_from_each_other():
    def icmp(at, kind, back):
        return record(at, 0, 0, proto="ICMP", back=back, port=0, to=0, icmp_type=kind)

    flows = joined(
        [one for at in (0, 97) for one in (icmp(at, 0, True), icmp(at, 8, False), icmp(at, 3, True))]
    )
    assert flows.table["src_ip", "src_port", "dst_packets"].rows() == [(HOST, 8, 5), (PEER, 3, 0)] * 2


@pytest.mark.parametrize(
    ("request_flags", "reply_flags", "state"),
    [
        ("......S.", "...A.R..", "rejected"),
        ("...APRS.", "...A..S.", "reset"),
        ("...A....", "...A....", "open"),
    ],
)
def test_the_state_comes_from_both_sides_flags(tmp_path, request_flags, reply_flags, state):
    flows = read(tmp_path, table(nfdump_reply(flg=reply_flags), nfdump_record(flg=request_flags)))
    assert flows.table.select("src_ip", "dst_port", "state").rows() == [(CLIENT, 80, state)]


@pytest.mark.parametrize(
    ("sent", "answer", "state"), [(60, 40, "rejected"), (44, 40, "rejected"), (60, 60, None), (41, 40, None)]
)
def test_without_flags_only_a_bare_answer_to_a_syn_is_a_refusal(sent, answer, state):
    records = record(0, packets=1, size=sent), record(0, packets=1, size=answer, back=True)
    assert joined(list(map(aws, records))).table["state"].to_list() == [state]


def test_without_flags_a_servers_answer_to_a_forged_syn_is_no_syn():
    records = record(0, packets=1, size=40), record(0, packets=1, size=44, back=True)
    assert joined(list(map(aws, records))).table["src_ip", "dst_port", "state"].rows() == [(HOST, 443, None)]


def test_a_scanners_port_repeats_but_it_is_no_server():
    probes = [(record(0, to=to, port=2000, packets=1, size=44), to) for to in range(3000, 3050)]
    answers = [record(0, to=to, port=2000, packets=1, size=40, back=True) for _, to in probes]
    flows = joined([aws(one) for one in (*answers, *(probe for probe, _ in probes))]).table
    assert flows["src_ip", "state"].rows() == [(HOST, "rejected")] * 50


def test_records_far_apart_in_time_stay_apart(tmp_path):
    flows = read(tmp_path, table(nfdump_record(), nfdump_reply(ts="2024-04-19 10:05:00")))
    assert flows.table["state"].to_list() == ["unanswered", "unanswered"]


def test_where_only_the_servers_half_is_seen_its_repeating_port_shows_the_client():
    replies = [record(60 * n, back=True, port=50000 + n) for n in range(9)]
    probes = [record(n, 0, ACK, back=True, port=n + 2000, to=80, packets=1, size=40) for n in range(9)]
    flows = joined(replies + probes).table
    assert flows["src_ip", "src_packets"].rows() == [(HOST, 0)] * 9 + [(PEER, 1)] * 9


@pytest.mark.parametrize(
    ("second", "packets"), [({"in_if": 2}, [10]), ({"in_if": 1, "sampler_address": "10.0.0.2"}, [10, 10])]
)
def test_a_second_interface_adds_nothing_and_a_second_exporter_has_its_own_connection(second, packets):
    flows = joined(by_export(session(0, 2, in_if=1) + session(0.01, 2, **second)))
    assert flows.table["src_packets"].to_list() == flows.table["dst_packets"].to_list() == packets
    assert flows.records.height == 4 * len(packets)


def test_directions_that_pass_different_exporters_are_paired():
    records = [one | {"sampler_address": one["src_addr"]} for one in session(0, 3)]
    assert joined(records).table["sensor", *COUNTS].rows() == [(HOST, 15, 15, 2700, 2700)]


@pytest.mark.slow
@pytest.mark.parametrize("write", [fortigate, elastic_fortigate])
@pytest.mark.parametrize("has_end", [True, False])
@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_running_totals_count_once(write, has_end, step):
    records = [write(seconds, seconds < 1200 or not has_end) for seconds in range(120, 1201, 120)]
    flows = joined(records[::step], 3)
    assert flows.table["duration", *COUNTS].rows() == [(1200, 1200, 1200, 1_200_000, 120_000)]
    assert flows.records["src_bytes"].sum() == 1_200_000
    if step == 1:
        assert flows.records["duration", "src_bytes"].rows() == [(120, 120_000)] * 10
        assert flows.ongoing["src_bytes"][:2].to_list() == [120_000, 240_000]


def sample(at, flags, back=False, **changes):
    return record(at, 0, flags, back=back, packets=1, size=100, **{"sampling_rate": 1000} | changes)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([sample(0, SYN)], (1000, None, None, True)),
        ([sample(0, SYN | ACK, True, to=60000)], (None, 1000, None, False)),
        ([sample(at, DATA, True) for at in (0, 100, 300)], (None, 3000, None, False)),
        ([sample(0, RST | ACK, True)], (None, 1000, "rejected", False)),
        ([sample(0, DATA, True), sample(50, SYN), sample(60, FIN | ACK)][::-1], None),
        ([sample(0, DATA, True), sample(100, ACK)], (1000, 1000, "open", False)),
    ],
)
def test_samples_join_and_a_missing_reply_is_no_refusal(samples, expected):
    flows = joined(samples)
    assert flows.table["src_ip", "sampling_rate"].rows() == [(HOST, 1000)]
    assert flows.records["src_packets"].to_list() == [1000] * len(samples)
    assert flows.table["src_packets", "dst_packets", "state", "syn"].row(0) == (
        expected or (2000, 1000, "open", True)
    )


def test_an_unknown_count_stays_unknown_and_an_impossible_rate_is_none():
    flows = joined([record(0, packets=None), record(0, back=True, sampling_rate="NaN")]).table
    assert flows[*COUNTS, "state"].rows() == [(None, 5, 900, 900, "closed")]


def test_each_exporter_has_its_own_rate_and_later_fragments_are_marked():
    samples = [
        sample(0, 0, proto="UDP", sampling_rate=rate, sampler_address=f"10.0.0.{rate}") for rate in (2, 64)
    ]
    records = joined(
        [one | {"fragment_offset": offset} for one, offset in zip(samples, (0, 185), strict=True)]
    ).records
    assert records["src_bytes", "sampling_rate", "fragment"].rows() == [(200, 2, False), (6400, 64, True)]


@pytest.mark.slow
def test_a_flood_stays_within_the_bound_loses_no_record_and_cuts_no_long_flow(monkeypatch):
    monkeypatch.setattr(BOUNDS, "waiting_connections", 100)
    flood = [record(n / 50, 0, SYN, src_addr=f"198.18.{n // 250}.{n % 250}", port=7) for n in range(30_000)]
    records = by_export(flood + session(0, 10))
    parser, batches = open_parser(lines(records[:9]), ACTIVITY), []
    for at in range(0, len(records), 5000):
        batches.append(parser.parse(lines(records[at : at + 5000])))
        assert parser.held <= 100
    flows = join([*batches, parser.flush()]).table
    assert set(flows["src_ip"]) == {one["src_addr"] for one in flood} | {HOST}
    assert (flows.height, flows.filter(src_ip=HOST)["duration"].to_list()) == (30_001, [599])


def test_a_live_log_gives_connections_by_the_machines_clock_and_a_late_record_makes_no_second_one(
    monkeypatch,
):
    now = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(joiner, "time", now)
    first = [*both(0, port=1024), record(0, 0, SYN, port=1025), *session(0, 10)[:2]]
    parser, ports = open_parser(lines(first), ACTIVITY), {}
    assert parser.parse(lines(first)).table.is_empty()
    for seconds in (1, 3, 31, 300, 400):
        now.monotonic = lambda seconds=seconds: seconds
        ports[seconds] = parser.overdue().table["src_port"].to_list()
    assert ports == {1: [], 3: [1024], 31: [1025], 300: [], 400: [50000]}
    late = join([parser.parse(lines(session(0, 10)[2:])), parser.flush()])
    assert (late.table.height, late.ongoing["duration", "src_packets"].row(-1)) == (0, (599, 45))


def test_a_connection_spans_the_files_of_one_log_but_not_those_of_two(tmp_path):
    records = session(0, 4)
    for name in ("a", "b"):
        for hour in (0, 1):
            (tmp_path / f"{name}.2024-04-19-1{hour}.json").write_bytes(lines(records[4 * hour :][:4]))
    assert read_flows(tmp_path).table["row", "duration", "src_packets"].rows() == [(0, 239, 20), (8, 239, 20)]


def test_a_mapping_declares_all_that_joining_needs(tmp_path):
    (tmp_path / "acme.toml").write_text(
        """
        src_ip = "a"\ndst_ip = "b"\nsrc_port = "ap"\ndst_port = "bp"\nprotocol = "p"
        end = "t"\nduration = "age"\nsrc_bytes = "out"\ndst_bytes = "back"
        nat_dst_ip = "real"\nnat_dst_port = "realp"\nobserver = "leg"
        ongoing = { event = "update|tick*" }\nlost = { event = "overrun" }
        """
    )
    first = {"a": PEER, "b": "198.51.100.1", "ap": 40000, "bp": 2222, "p": 6, "real": HOST, "realp": 22}
    rows = [
        first
        | {"t": 1_713_520_800 + age, "age": age, "out": 10 * age, "back": age, "leg": leg, "event": event}
        for age, event in ((60, "update"), (120, "Tick 2"), (150, "overrun"), (180, "bye"))
        for leg in ("wan", "lan")
    ]
    flows = read(tmp_path, table(*rows), ReadOptions(mapping=tmp_path / "acme.toml"))
    assert flows.table["dst_ip", "dst_port", "duration", "src_bytes"].rows() == [(HOST, 22, 180, 1800)]
    assert flows.counts.rejected == 2


@pytest.mark.parametrize("bound", [3, 1000])
def test_score_gives_each_record_its_connections_verdict_in_its_own_place(tmp_path, monkeypatch, bound):
    def written(*records):
        return "".join(line(one.values()) for one in records)

    bot, bots_reply = nfdump_record(dp=6667), nfdump_reply(sp=6667)
    content = written(bot, nfdump_record()) + "cut off\n" + written(bots_reply, nfdump_reply(), bot) + "1,2\n"
    (tmp_path / "flows.csv").write_text(line(bot) + content)
    model = rule_model()
    model = replace(model, sensors=(tuple(f.name for f in model.features if not f.format),))
    monkeypatch.setattr(BOUNDS, "waiting_connections", bound)
    scores = pl.concat(score_rows(model, stream_flows([tmp_path / "flows.csv"] * 2)))
    assert scores["attack"].to_list() == [1, 0, None, 1, 0, 1, None] * 2


def test_score_keeps_its_order_when_connections_come_out_of_order(tmp_path, monkeypatch):
    records = [
        one | {"dst_port": 6667} if one["src_port"] % 3 == 0 and one["dst_port"] == 443 else one
        for one in mixed(6, 800)[0]
    ]
    records = [
        one | {"src_port": 6667} if one["dst_port"] % 3 == 0 and one["src_port"] == 443 else one
        for one in records
    ]
    (tmp_path / "flows.json").write_bytes(lines(records))
    model = rule_model()
    model = replace(model, sensors=(tuple(f.name for f in model.features if not f.format),))
    monkeypatch.setattr(BOUNDS, "block_bytes", 100_000)
    batches = list(score_rows(model, stream_flows(tmp_path / "flows.json")))
    assert len(batches) > 3
    assert pl.concat(batches)["attack"].to_list() == [
        6667 in (one["src_port"], one["dst_port"]) for one in records
    ]


def test_a_summary_that_a_spreadsheet_padded_is_dropped_but_no_flow_with_an_odd_source(tmp_path):
    width = len(nfdump_record())
    summary = ["flows,bytes,packets,avg_bps,avg_pps,avg_bpp", "2,1800,12,9600,8,150"]
    padded = "".join(row + ",0" * (width - 1 - row.count(",")) + "\n" for row in summary)
    flows = read(tmp_path, table(nfdump_record(), nfdump_record(sa="gateway")) + padded)
    assert (flows.table["src_ip"].to_list(), flows.counts.rejected) == ([CLIENT, "gateway"], 0)

from dataclasses import replace
from unittest import mock

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids.flows import open_parser, pairing, stream_flows
from fedids.flows.parser import join
from fedids.models.evaluation import score_rows
from tests.detection.support import rule_model
from tests.flows.samples import CLIENT, line, nfdump_record, nfdump_reply, read, table

HEADER = line(nfdump_record()).encode()


def lines(*records):
    return "".join(line(record.values()) for record in records).encode()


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


def test_a_ping_pairs_with_its_echo(tmp_path):
    flows = read(
        tmp_path, table(nfdump_reply(pr="ICMP", sp=0, dp=0), nfdump_record(pr="ICMP", sp=0, dp="8.0"))
    )
    assert flows.table.select("src_ip", "src_port", "dst_port", "dst_packets").rows() == [(CLIENT, 8, 0, 5)]


def test_records_far_apart_in_time_stay_apart(tmp_path):
    flows = read(tmp_path, table(nfdump_record(), nfdump_reply(ts="2024-04-19 10:05:00")))
    assert flows.table["state"].to_list() == ["unanswered", "unanswered"]


def test_a_record_waits_for_its_reply_across_a_restart_until_it_is_given_up():
    parser = open_parser(HEADER)
    assert parser.parse(HEADER + lines(nfdump_record(sp=1), nfdump_record())).tally.rows == 0
    assert parser.give_up(0).table["src_port"].to_list() == [1]
    restarted = open_parser(HEADER)
    restarted.resume(parser.waiting)
    assert restarted.held == 1
    flows = restarted.parse(lines(nfdump_reply()))
    assert (flows.table["dst_bytes"].to_list(), flows.replies.rows()) == ([4200], [(1, 2)])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(50000, 50002), st.booleans()), min_size=8, max_size=24), st.integers(2, 9)
)
def test_any_batching_gives_the_pairs_of_a_plain_loop(records, size):
    reach = 4
    expected, last, requests, replies = [], {}, [], []
    for position, (port, back) in enumerate(records):
        earlier = last.pop(port, None)
        if earlier and earlier[1] != back and position - earlier[0] <= reach:
            expected[earlier[2]] = (port, 11)
            replies.append((earlier[0], position))
        else:
            last[port] = (position, back, len(expected))
            expected.append((port, 5 if back else 6))
            requests.append(position)
    written = [nfdump_reply(dp=port) if back else nfdump_record(sp=port) for port, back in records]

    def stream(size):
        parser, batches = open_parser(HEADER), []
        for start in range(0, len(written), size):
            batches.append(parser.parse(lines(*written[start : start + size])))
            assert parser.held <= reach
        return join([*batches, parser.flush()])

    with mock.patch.object(pairing, "RECORDS_APART", reach):
        streamed = stream(size)
        assert_frame_equal(streamed.table, stream(len(written)).table)
    rows = streamed.table.select("src_port", "dst_port", "src_packets", "dst_packets").rows()
    assert [(max(src, dst), sent + received) for src, dst, sent, received in rows] == expected
    assert (streamed.table["row"].to_list(), streamed.replies.rows()) == (requests, sorted(replies))


@pytest.mark.parametrize("reach", [3, 1000])
def test_score_gives_each_record_its_connections_verdict_in_its_own_place(tmp_path, reach):
    bot, bots_reply = nfdump_record(dp=6667), nfdump_reply(sp=6667)
    content = lines(bot, nfdump_record()) + b"cut off\n" + lines(bots_reply, nfdump_reply(), bot) + b"1,2\n"
    (tmp_path / "flows.csv").write_bytes(HEADER + content)
    model = rule_model()
    model = replace(model, sensors=(tuple(f.name for f in model.features if not f.format),))
    with mock.patch.object(pairing, "RECORDS_APART", reach):
        scores = pl.concat(score_rows(model, stream_flows([tmp_path / "flows.csv"] * 2)))
    assert scores["attack"].to_list() == [1, 0, None, 1, 0, 1, None] * 2


def test_a_summary_that_a_spreadsheet_padded_is_dropped_but_no_flow_with_an_odd_source(tmp_path):
    width = len(nfdump_record())
    summary = ["flows,bytes,packets,avg_bps,avg_pps,avg_bpp", "2,1800,12,9600,8,150"]
    padded = "".join(row + ",0" * (width - 1 - row.count(",")) + "\n" for row in summary)
    flows = read(tmp_path, table(nfdump_record(), nfdump_record(sa="gateway")) + padded)
    assert (flows.table["src_ip"].to_list(), flows.tally.rejected) == ([CLIENT, "gateway"], 0)

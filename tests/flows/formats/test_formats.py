"""The contract that every format keeps, and what is particular to some."""

import json
from datetime import UTC, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from fedids.flows import COMMON, ReadOptions, frame_flows, open_parser, read_flows, stream_flows
from fedids.flows.formats import BUILT_IN
from fedids.flows.parser import join
from fedids.flows.writing import write_flows
from tests.flows.samples import CIC, CLIENT, SAMPLES, SERVER, ZEEK_FIELDS, goflow2, json_lines, read, zeek

CONNECTION = {
    "start": datetime(2024, 4, 19, 10, tzinfo=UTC),
    **{"duration": 1.5, "src_ip": CLIENT, "src_port": 50000, "dst_ip": SERVER, "dst_port": 80, "protocol": 6},
    **{"src_packets": 6, "dst_packets": 5, "src_bytes": 900, "dst_bytes": 4200},
}
LACKING = {"nsl-kdd": set(CONNECTION) - {"duration", "protocol"}, "netflow-v2": {"start"}}
each_sample = pytest.mark.parametrize(("format", "content"), SAMPLES.values(), ids=SAMPLES)


def test_every_format_has_a_sample():
    assert {format.name for format in BUILT_IN} == {format for format, _ in SAMPLES.values()}


@pytest.mark.slow
@each_sample
def test_one_connection_reads_the_same_from_every_tool(tmp_path, format, content):
    flows = read(tmp_path, content)
    assert (flows.format, flows.counts.rows, flows.counts.rejected) == (format, 1, 0)
    assert flows.counts.raw_bytes == len(content)
    row = flows.table.row(0, named=True)
    expected = {name: value for name, value in CONNECTION.items() if name not in LACKING.get(format, ())}
    assert {name: row[name] for name in CONNECTION if name in row} == expected
    assert row.get("state") in ("closed", None)
    categories = next(known.categories for known in BUILT_IN if known.name == format)
    for name, dtype in flows.table.drop("row").schema.items():
        own = name.removeprefix(f"{format}.")
        assert dtype == (COMMON[name] if own == name else pl.String if own in categories else pl.Float32), (
            name
        )


@pytest.mark.parametrize(
    "content",
    [
        SAMPLES["azure-vnet"][1],
        json.dumps(json.loads(SAMPLES["azure-nsg"][1])["records"][0]),
        json.dumps([ZEEK_FIELDS]),
        json.dumps({"events": [{"message": SAMPLES["fortigate"][1]}]}),
        json.dumps({"message": SAMPLES["fortigate"][1]}),
    ],
    ids=["azure", "azure-record", "array", "answer", "wrapped"],
)
def test_detection_reads_json_that_has_no_line_end(tmp_path, content):
    assert read(tmp_path, content, ReadOptions(activity=True)).counts.rows == 1


@pytest.mark.slow
@each_sample
def test_a_line_at_a_time_equals_the_whole_file(tmp_path, format, content):
    lines = content.encode().splitlines(keepends=True)
    parser = next(p for count in range(len(lines) + 1) if (p := open_parser(lines[:count])))
    streamed = join([*map(parser.parse, lines), parser.flush()])
    whole = read(tmp_path, content)
    assert_frame_equal(streamed.table, whole.table)
    assert streamed.counts == whole.counts


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["nfdump-csv", "argus", "netflow-v2", "cidds", "ton-iot", "splunk-cim"])
def test_any_one_column_may_be_absent(sample):
    frame = pl.read_csv(SAMPLES[sample][1].encode())
    for name in frame.columns:
        assert frame_flows(frame.drop(name)).counts.rows, name


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("sample", ["zeek-tsv", "netflow-v2", "nsl-kdd", "argus"])
def test_what_convert_writes_reads_back(tmp_path, sample, suffix):
    original = read(tmp_path, SAMPLES[sample][1]).table
    write_flows(stream_flows(tmp_path / "input"), tmp_path / f"out.{suffix}")
    back = read_flows(tmp_path / f"out.{suffix}")
    assert back.format == "common"
    assert_frame_equal(back.table.select(original.columns), original)


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"duration": -1}, {"duration"}),
        ({"duration": 1e9}, {"duration"}),
        ({"duration": "nan"}, {"duration"}),
        ({"orig_ip_bytes": "inf"}, {"src_bytes"}),
        ({"missed_bytes": 1e39}, {"zeek.missed_bytes"}),
        ({"orig_bytes": 901}, {"zeek.orig_bytes"}),
        ({"id.resp_p": 70000}, {"dst_port"}),
        ({"id.resp_p": 57.086}, {"dst_port"}),
        ({"orig_pkts": 0}, {"src_packets"}),
        ({"orig_pkts": 0, "resp_pkts": 0}, {"src_packets", "dst_packets", "src_bytes", "dst_bytes", "state"}),
        ({"ts": "1e300"}, {"start"}),
    ],
)
def test_impossible_values_are_missing(tmp_path, change, lost):
    row = read(tmp_path, zeek(change)).table.row(0, named=True)
    assert {name for name, value in row.items() if value is None} == lost


def test_zeek_follows_a_changed_header_and_counts_a_cut_line(tmp_path):
    later = "#close\tx\n#fields\t" + "\t".join(reversed(ZEEK_FIELDS)) + "\n"
    later += "\t".join(map(str, reversed((ZEEK_FIELDS | {"history": "#x"}).values()))) + "\n4200\t5"
    flows = read(tmp_path, zeek() + later)
    assert flows.table["src_bytes"].to_list() == [900, 900]
    assert flows.counts.reasons == {"too few fields": 1}


def test_zeek_labels_are_the_most_specific(tmp_path):
    pairs = [("Malicious", "C&C"), ("Malicious", "(empty)"), ("Benign", "From_benign-DNS"), ("Unknown", "-")]
    flows = read(tmp_path, zeek(*({"label": label, "detailed-label": detail} for label, detail in pairs)))
    assert flows.table["label"].to_list() == ["C&C", "Malicious", "Benign", None]


def test_json_fields_that_the_first_record_leaves_out_are_still_read(tmp_path):
    bare = {name: value for name, value in ZEEK_FIELDS.items() if name not in ("duration", "service")}
    parser = open_parser(json_lines(bare).encode())
    assert parser.parse(json_lines(bare, ZEEK_FIELDS).encode()).table["duration"].to_list() == [None, 1.5]


def test_a_sampled_packet_is_scaled_and_is_no_unanswered_flow(tmp_path):
    sample = {"type": "SFLOW_5", "sampling_rate": 100, "packets": 1, "bytes": 114}
    columns = ("src_ip", "src_packets", "src_bytes", "dst_packets", "state")
    sent, received = (
        read(tmp_path, json_lines(goflow2(back=back, **sample))).table for back in (False, True)
    )
    assert sent.select(columns).row(0) == (CLIENT, 100, 10_000, None, None)
    assert received.select(columns).row(0) == (CLIENT, None, None, 100, None)


@pytest.mark.parametrize(
    "dash", [b"\x96", b"\xef\xbf\xbd", "\u2013".encode(), "\u00ef\u00bf\u00bd".encode(), b"-"]
)
def test_the_dash_in_web_attack_labels_has_one_spelling(tmp_path, dash):
    flows = read(tmp_path, CIC.encode().replace(b"BENIGN", b"Web Attack " + dash + b" XSS"))
    assert flows.table["label"].item() == "Web Attack - XSS"


def test_cicflowmeter_dates_have_the_day_first(tmp_path):
    flows = read(tmp_path, CIC.replace("19/04/2024 10:00:00 AM", "03/07/2017 01:05:00 PM"))
    assert flows.table["start"].item() == datetime(2017, 7, 3, 13, 5, tzinfo=UTC)

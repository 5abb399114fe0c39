"""One record inside whatever a collector puts around it, and mappings that users write."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions, formats, mapped, open_parser
from fedids.flows.parser import join
from tests.flows.formats.test_formats import CONNECTION
from tests.flows.samples import (
    CLIENT,
    ECS,
    EPOCH,
    FORTIGATE,
    SAMPLES,
    SERVER,
    ZEEK_FIELDS,
    azure,
    eve_flow,
    json_lines,
    read,
)


def splunk_csv(lines):
    text = io.StringIO()
    csv.writer(text).writerows([("_time", "host", "_raw"), *((EPOCH, "s1", line) for line in lines)])
    return text.getvalue()


def prefixed(prefix):
    return lambda lines: "".join(f"{prefix}{line}\n" for line in lines)


AROUND_LINES = {
    "bsd-syslog": prefixed("Apr  9 10:00:02 fw1 "),
    "priority": prefixed("<189>"),
    "tagged": prefixed("<14>Apr 19 10:00:02 192.0.2.1 sensor[77]: "),
    "rfc-5424": prefixed('<14>1 2024-04-19T10:00:02Z fw1 app - - [meta id="1"] '),
    "rsyslog": prefixed("2024-04-19T10:00:02.123+00:00 fw1.example.org "),
    "cloudwatch-export": prefixed("2024-04-19T10:00:02.000Z "),
    "splunk-csv": splunk_csv,
    "splunk-json": lambda lines: json_lines(*({"preview": False, "result": {"_raw": x}} for x in lines)),
    "filebeat": lambda lines: json_lines(*({"@timestamp": 1, "message": f"<14>{x}"} for x in lines)),
    "cloudwatch-events": lambda lines: json.dumps(
        {"events": [{"timestamp": 1, "message": x} for x in lines]}
    ),
}
AROUND_OBJECTS = {
    "named": lambda records: json_lines(*(x for r in records for x in ({"conn": r}, {"weird": {"a": 1}}))),
    "elasticdump": lambda records: json_lines(*({"_id": "a", "_source": r} for r in records)),
    "array": json.dumps,
    "run-together": lambda records: "".join(json.dumps({"time": 1, "event": r}) for r in records),
    "two-answers": lambda records: "".join(
        json.dumps({"messages": [{"a": 1}], "results": [r], "highlighted": {}}) for r in records
    ),
    "cee": lambda records: prefixed("Apr 19 10:00:02 ids sensor[7]: @cee: ")(map(json.dumps, records)),
    "bare-tag": lambda records: prefixed("Apr 19 10:00:02 ids sensor ")(map(json.dumps, records)),
    "search": lambda records: json.dumps(
        {
            "took": 1,
            "_shards": {"total": 1},
            "hits": {"total": {}, "hits": [{"_source": r} for r in records]},
        },
        indent=2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", AROUND_LINES.values(), ids=AROUND_LINES)
@pytest.mark.parametrize("sample", ["zeek-json", "fortigate", "pan-os", "aws-default"])
def test_a_collected_line_equals_the_original(tmp_path, sample, wrap):
    original = SAMPLES[sample][1]
    flows = read(tmp_path, wrap(original.splitlines()))
    assert_frame_equal(flows.table, read(tmp_path, original).table)
    assert flows.counts.rejected == 0


@pytest.mark.slow
@pytest.mark.parametrize("wrap", AROUND_OBJECTS.values(), ids=AROUND_OBJECTS)
@pytest.mark.parametrize("record", [ZEEK_FIELDS, eve_flow(), ECS])
def test_a_wrapped_object_equals_the_original(tmp_path, record, wrap):
    flows = read(tmp_path, wrap([record] * 2))
    assert_frame_equal(flows.table, read(tmp_path, json_lines(record, record)).table)
    assert flows.counts.rejected == 0


def test_kibanas_csv_and_elasticsearchs_fields_equal_the_document(tmp_path):
    flat = {f"{a}.{b}": value for a, part in ECS.items() if a != "@timestamp" for b, value in part.items()}
    cells = ",".join(f'"{value:,}"' if isinstance(value, int) else value for value in flat.values())
    exported = f'"@timestamp",{",".join(flat)}\n"Apr 19, 2024 @ 10:00:00.000",{cells}\n'
    fields = {name: [value] for name, value in (flat | {"@timestamp": ECS["@timestamp"]}).items()}
    for written in (exported, json_lines({"fields": fields})):
        assert read(tmp_path, written).table.select(*CONNECTION).row(0, named=True) == CONNECTION


JUNK = st.recursive(
    st.text('ab{}[]",:\\\n', max_size=6) | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=2),
    max_leaves=6,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(JUNK, min_size=1, max_size=4), st.sampled_from([None, 0, 2]), st.integers(150, 600))
def test_a_json_document_may_hold_anything_and_be_cut_anywhere(junk, indent, step):
    records = [ZEEK_FIELDS | {"uid": f"C{n}", "more": value} for n, value in enumerate(junk)]
    text = json.dumps(records, indent=indent).encode()
    parser = open_parser(text)
    flows = join([*(parser.parse(text[at : at + step]) for at in range(0, len(text), step)), parser.flush()])
    assert (flows.table["uid"].to_list(), flows.counts.rejected) == ([r["uid"] for r in records], 0)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.text('ab =",;\\|srcip', max_size=20), st.sampled_from([" ", ",", "\t"]), st.randoms())
def test_no_quoted_value_and_no_order_of_keys_changes_a_flow(note, separator, random):
    pairs = FORTIGATE.replace('msg="a srcip=203.0.113.9"', "").split()
    pairs.append("msg=" + json.dumps(f"{note} srcip=203.0.113.9"))
    random.shuffle(pairs)
    text = separator.join(pairs).encode() + b"\n"
    assert open_parser(text).parse(text).table.select(*CONNECTION).row(0, named=True) == CONNECTION


def test_a_damaged_object_costs_only_itself(tmp_path):
    good = json.dumps(eve_flow(), indent=2)
    deep = '{"timestamp":' + '{"a":' * 50_000 + "1" + "}" * 50_001
    flows = read(tmp_path, "\n".join([good, good[:200], good, deep, good, good[:-9]]))
    assert (flows.table["row"].to_list(), flows.counts.reasons) == ([0, 2, 4], {"not valid JSON": 3})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["azure", "array"])
def test_a_document_on_one_line_may_be_longer_than_a_line(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(BOUNDS, "block_bytes", 100_003)
    tuples = (f"{EPOCH},{CLIENT},{SERVER},{port},80,T,I,D,B,,,," for port in range(25_000))
    text, rows = (azure(*tuples), 25_000) if kind == "azure" else (json.dumps([ZEEK_FIELDS] * 4_000), 4_000)
    assert len(text) > 1.3 * 2**20
    flows = read(tmp_path, text)
    assert (flows.counts.rows, flows.counts.rejected) == (rows, 0)
    assert read(tmp_path, text[:-40]).counts.rejected == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ".join(f"k{n}=1" for n in range(2001)) + "\n", "2,001 columns"),
        (json.dumps([{f"k{n}": 1 for n in range(2001)}]), "2,001 columns"),
    ],
    ids=["keys", "fields"],
)
def test_the_limits_hold_for_every_shape(tmp_path, text, cause):
    with pytest.raises(FedidsError, match=cause):
        read(tmp_path, text)


def test_wrappers_are_opened_only_so_deep(tmp_path):
    text = json.dumps(ZEEK_FIELDS)
    for depth in range(1, 6):
        text = json.dumps({"size": 1, "message": text})
        assert read(tmp_path, text + "\n").format == ("zeek" if depth <= 3 else "table")


ACME = {"seen": EPOCH + 1.5, "ms": 1500, "talker": CLIENT, "from_p": 50000, "listener": SERVER, "door": 80}
ACME |= {"kind": "TCP", "n_out": 6, "n_in": 5, "out": 984, "in": 4270, "log": "flow"}
FIELDS = {"end": "seen", "duration": "ms", "duration_unit": "ms", "bytes": "frames", "protocol": "kind"}
FIELDS |= {"src_ip": "talker", "src_port": "from_p", "dst_ip": "listener", "dst_port": "door"}
FIELDS |= {"src_packets": "n_out", "dst_packets": "n_in", "src_bytes": "out", "dst_bytes": "in"}
MAPPING = "".join(f'{key} = "{name}"\n' for key, name in FIELDS.items())
ACME_CSV = ",".join(ACME) + "\n" + ",".join(map(str, ACME.values())) + "\n"


def with_mapping(folder, text):
    (folder / "acme.toml").write_text(text)
    return ReadOptions(mapping=folder / "acme.toml")


@pytest.mark.parametrize(
    "text",
    [
        ACME_CSV,
        ACME_CSV.replace(",", "   "),
        ACME_CSV.splitlines()[1],
        json_lines({"data": ACME}, {"data": ACME | {"log": "other"}}),
        "<14>" + " ".join(f"{key}={value}" for key, value in ACME.items()),
    ],
)
def test_one_mapping_reads_every_shape(tmp_path, text):
    more = f'name = "acme"\ncolumns = {json.dumps(list(ACME))}\nonly = {{ log = "flow" }}\n'
    flows = read(tmp_path, text, with_mapping(tmp_path, MAPPING + more))
    assert (flows.format, flows.table.select(*CONNECTION).to_dicts()) == ("acme", [CONNECTION])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MAPPING + "srcport = 'x'", "no setting srcport; did you mean src_port"),
        (MAPPING + "start = 3", "start.*string"),
        (MAPPING + "start = 'when'", "no column 'when'.*The columns are: seen, ms"),
        (MAPPING.replace('"frames"', '"bits"'), "'frames' or 'payload'"),
        ("start = 'x'", "src_ip.*dst_ip"),
        ("start = ", "Invalid value"),
    ],
)
def test_a_mistake_in_a_mapping_is_named(tmp_path, text, cause):
    with pytest.raises(FedidsError, match=cause):
        read(tmp_path, ACME_CSV, with_mapping(tmp_path, text))


@pytest.mark.parametrize("text", [ACME_CSV, ACME_CSV.replace(",", "  "), json_lines(ACME)])
def test_a_flow_log_that_is_not_understood_says_how_to_map_it(tmp_path, caplog, text):
    flows = read(tmp_path, text)
    (message,) = caplog.messages
    assert "does not know its columns: seen, ms, talker" in message
    assert 'src_ip = "talker" and dst_ip = "listener"' in message
    assert (flows.format, "table.seen" in flows.table) == ("table", False)


def test_a_package_adds_a_format(tmp_path, monkeypatch):
    (tmp_path / "acme_logs.py").write_text(
        f"from fedids.flows import mapped\nFORMAT = mapped('acme', **{FIELDS})"
    )
    (info := tmp_path / "acme_logs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-logs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fedids.format]\nacme = acme_logs:FORMAT\nbroken = nowhere:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(formats, "FORMATS", type(formats.FORMATS)("format", formats.FORMATS.built_in))
    assert read(tmp_path, ACME_CSV).table.select(*CONNECTION).to_dicts() == [CONNECTION]
    with pytest.raises(FedidsError, match="no setting source"):
        mapped("acme", source="talker")

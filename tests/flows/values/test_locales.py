"""Files as people really save them, and files that are damaged."""

import csv
import io
import json
from collections import Counter
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions, frame_flows, open_parser
from fedids.flows.values.times import parse_times
from tests.flows.samples import CIC, KDD, SAMPLES, ZEEK_FIELDS, eve_flow, json_lines, line, read, zeek

HEADER, RECORD = CIC.splitlines(keepends=True)


def saved(separator=",", change=str, **options):
    text = io.StringIO()
    rows = [[change(cell) for cell in row] for row in csv.reader([HEADER, RECORD])]
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def european(cell):
    return {"3106.67": "3.106,67", "1500000": "1.500.000", "4000": "4.000"}.get(cell, cell)


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + saved(),
        saved("\t"),
        saved("\t").encode("utf-16"),
        ("\ufeff" + saved()).encode("utf-16-be"),
        saved(";", european),
        saved(change=lambda cell: "4,000" if cell == "4000" else cell),
        saved(quoting=csv.QUOTE_ALL),
        saved(change=lambda cell: f" {cell} "),
        "sep=;\n" + saved(";"),
        "Flows, April" + "," * 13 + "\n\n" + CIC,
        HEADER.upper() + RECORD,
        HEADER + RECORD.replace("\n", ",\n"),
        HEADER.replace("\n", ",Notes\n") + RECORD.replace("\n", ',"two\nlines, ""quoted"""\n'),
        CIC + "\n\n",
        CIC.rstrip(),
    ],
)
def test_a_saved_table_equals_the_clean_one(tmp_path, content):
    flows = read(tmp_path, content)
    assert flows.counts.rejected == 0
    assert_frame_equal(flows.table, read(tmp_path, CIC).table)


def test_every_dropped_row_is_counted_and_keeps_its_position(tmp_path):
    bad = {
        "blank row": "," * 14 + "\n",
        "repeated header": HEADER,
        "too few fields": RECORD[:30] + "\n",
        "too many fields": RECORD.replace("\n", ",1,2\n"),
        "misplaced quote": RECORD.replace(",80,", ',"80,'),
        "no measurements": line(["x"] * 15),
        "row of totals": line(["Total", *[""] * 6, *[9] * 7, ""]),
    }
    flows = read(tmp_path, CIC + "".join(text + RECORD for text in bad.values()))
    assert flows.counts.reasons == dict.fromkeys(bad, 1)
    assert flows.table["row"].to_list() == list(range(0, 15, 2))


def test_a_short_and_a_long_row_do_not_cancel_out(tmp_path):
    flows = read(tmp_path, CIC + RECORD.replace(",80,", ",") + RECORD.replace(",80,", ",80,80,"))
    assert flows.counts.reasons == {"too few fields": 1, "too many fields": 1}


@pytest.mark.parametrize("ragged", [[0], [2999], [5, 6, 1500, 2998]])
def test_a_few_ragged_lines_among_many_cost_only_themselves(tmp_path, ragged):
    *header, record = SAMPLES["zeek-tsv"][1].splitlines(keepends=True)
    lines = [record.replace("Cx1", f"C{n}") for n in range(3000)]
    whole = read(tmp_path, "".join(header + lines))
    for n in ragged:
        lines[n] = lines[n].replace("\t", "\t\t" if n % 2 else "", 1)
    flows = read(tmp_path, "".join(header + lines))
    assert flows.counts.reasons == Counter("too many fields" if n % 2 else "too few fields" for n in ragged)
    assert_frame_equal(flows.table, whole.table.filter(~pl.col("row").is_in(ragged)))


@pytest.mark.parametrize("write", [zeek, json_lines], ids=["tsv", "json"])
@pytest.mark.parametrize("size", [900.0, "900", "9e2", " 900"])
def test_a_count_in_another_spelling_among_plain_ones_is_read_alike(tmp_path, write, size):
    plain = read(tmp_path, write(ZEEK_FIELDS, ZEEK_FIELDS))
    flows = read(tmp_path, write(ZEEK_FIELDS, ZEEK_FIELDS | {"orig_ip_bytes": size}))
    assert_frame_equal(flows.table, plain.table)


def test_without_a_header_a_damaged_first_row_is_counted(tmp_path):
    flows = read(tmp_path, "NSL-KDD sample\n" + KDD[20:] + KDD)
    assert (flows.format, flows.table["row"].to_list(), flows.counts.rejected) == ("nsl-kdd", [1], 1)


@pytest.mark.parametrize(
    "written",
    [json.dumps, lambda r: json.dumps(r, indent=2), lambda r: "\n".join(json.dumps(x, indent=2) for x in r)],
)
def test_nested_records_as_jq_prints_them_equal_the_log(tmp_path, written):
    records = [eve_flow(number) for number in range(3)]
    flows = read(tmp_path, written(records))
    assert flows.counts.rejected == 0
    assert_frame_equal(flows.table, read(tmp_path, json_lines(*records)).table)


def test_a_cell_that_is_no_number_is_missing_and_named_once(tmp_path, caplog):
    flows = read(tmp_path, CIC + RECORD.replace("3106.67", "n/a") + RECORD.replace("1500000", "1.5 s") * 2)
    assert flows.table["duration"].to_list() == [1.5, 1.5, None, None]
    (message,) = caplog.messages
    assert message.endswith(
        "'1.5 s' in column 'Flow Duration' is not a number. Such values count as missing."
    )


@pytest.mark.parametrize("sample", ["cicflowmeter", "cicflowmeter-python-seconds"])
def test_the_two_cicflowmeters_stay_apart_in_any_case_and_order(tmp_path, sample):
    format, content = SAMPLES[sample]
    rows = [row[::-1] for row in csv.reader(content.upper().splitlines())]
    assert read(tmp_path, "".join(map(line, rows))).format == format


def test_bad_json_lines_are_counted(tmp_path):
    good = json_lines(ZEEK_FIELDS)
    deep = '{"a":' * 50_000 + "1" + "}" * 50_000 + "\n"
    flows = read(tmp_path, good + good[:40] + "\n3\n" + good)
    assert (flows.table["row"].to_list(), flows.counts.reasons) == ([0, 3], {"not valid JSON": 2})
    deep += '{"a":' + "[" * 200_000 + "]" * 200_000 + "}\n"
    assert read(tmp_path, good + deep + good).counts.reasons == {"not valid JSON": 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (HEADER, "header but no records"),
        (HEADER + "1,2\n", r"every record was rejected \(too few fields: 1\)"),
        (CIC.replace("\n", "\r"), "carriage return"),
        (bytes(range(256)), "binary"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("Dear reader\n", "not a flow log"),
        ("#separator \\x09\n#fields\tts\tquery\n1\tx\n", "not a connection log"),
        ("#separator \\x09\n#path\tco", "ends inside its header"),
        ("size;label\n1,234;a\n", "decimals or thousands"),
        ("a;b;label\n" + "1,5;2.25;x\n" * 6, "both decimal commas"),
        (CIC.replace("19/04/2024 10:00:00 AM", "45401.41667"), "spreadsheet's day number"),
        (SAMPLES["common"][1].replace("2024-04-19T", "01/02/2024 "), "day or its month first"),
        ("x" * 2**20 + "x\n", "longer than the limit"),
        (line(f"c{n}" for n in range(2001)), "2,001 columns"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(FedidsError, match=f"flows.csv: .*{cause}"):
        read(tmp_path, content, name="flows.csv")


@pytest.mark.slow
@given(
    st.sampled_from(list(SAMPLES.values())),
    st.lists(
        st.tuples(
            st.floats(0, 1), st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b"-", b"e999", b"#"])
        )
    ),
)
def test_damage_after_the_start_never_raises_or_gives_a_value_that_is_not_finite(sample, edits):
    content = sample[1].encode()
    parser = open_parser(content)
    parser.parse(content)
    damaged = content * 2
    for place, junk in edits:
        at = int(place * len(damaged))
        damaged = damaged[:at] + junk + damaged[at + 1 :]
    for flows in (parser.parse(damaged), parser.flush()):
        assert flows.counts.rows == flows.table.height
        assert all(values.is_finite().all() for values in flows.table if values.dtype.is_float())


@given(st.integers(10**8, 3 * 10**9))
def test_times_in_any_spelling(seconds):
    moment = datetime.fromtimestamp(seconds, UTC)
    spellings = ["%Y-%m-%d %H:%M:%S", "%Y/%m/%d %H:%M:%S.%f", "%d.%m.%Y %H:%M:%S", "%d/%m/%y %I:%M:%S %p"]
    spellings += ["%d-%b-%Y %H:%M:%S", "%a, %d %B %Y %H:%M:%S GMT", "%b %d, %Y %H:%M:%S", "%FT%TZ", "%FT%T%z"]
    written = [moment.strftime(spelling) for spelling in spellings] + [str(moment.timestamp())]
    assert parse_times(pl.Series(written), True, "UTC").to_list() == [moment] * len(written)


def test_a_zone_applies_only_to_times_without_one():
    written = pl.Series(["2024-07-01 12:00", "2024-07-01 12:00-04:30", "07/13/2024 12:00", "12:00:00", "x"])
    hours = [time and time.strftime("%d %H:%M") for time in parse_times(written, None, "Europe/Prague")]
    assert hours == ["01 10:00", "01 16:30", "13 10:00", None, None]


GENERIC = {
    "": [0, 1, 2, 3],
    "Flow ID": ["a", "b", "c", "d"],
    "peer": ["192.0.2.1"] * 4,
    "seen": ["19 Apr 2024 10:00"] * 4,
    "srcPort": [1, 2, 3, 4],
    "Size (B)": [10, 2.5, 30, "n/a"],
    "kind": ["web", "dns", "7", "web"],
    "attack_cat": ["", "DoS", "", "Worms"],
    "LABEL": [0, 1, 0, 1],
}


def test_a_generic_table_has_no_ids_addresses_times_or_second_labels_as_inputs(tmp_path):
    frame = pd.DataFrame(GENERIC)
    flows = read(tmp_path, frame.to_csv(index=False))
    assert flows.format == "table"
    assert flows.table.drop("row").to_dict(as_series=False) == {
        "label": ["0", "DoS", "0", "Worms"],
        "table.size_b": [10, 2.5, 30, None],
        "table.kind": ["web", "dns", "7", "web"],
    }
    assert_frame_equal(frame_flows(frame).table, flows.table)
    unlabelled = read(tmp_path, frame.drop(columns="LABEL").to_csv(index=False))
    assert_frame_equal(unlabelled.table, flows.table.drop("label"))


def test_a_header_of_its_own_outweighs_a_likeness_to_a_known_format(tmp_path):
    assert read(tmp_path, line(f"c{n}" for n in range(43)) + KDD).format == "table"
    assert read(tmp_path, line(range(43)) + KDD).counts.rows == 1


def test_a_counter_under_any_name_is_no_input():
    frame = pl.DataFrame({"k": range(200), "size": [n % 7 for n in range(200)], "label": [True, False] * 100})
    table = frame_flows(frame).table
    assert (table.columns, table["label"][0]) == (["row", "label", "table.size"], "true")


def test_the_label_column_can_be_chosen_and_is_then_no_input(tmp_path):
    table = read(tmp_path, "size,kind\n1,bad\n", ReadOptions(label_column="Kind")).table
    assert table.row(0, named=True) == {"row": 0, "label": "bad", "table.size": 1}
    with pytest.raises(FedidsError, match=r"no column 'knid'.*size, kind"):
        read(tmp_path, "size,kind\n1,bad\n", ReadOptions(label_column="knid"))


def test_column_types_can_be_pinned_to_those_of_training(tmp_path):
    table = read(tmp_path, "size,kind\n1,7\n", ReadOptions(categorical={"table.kind": True})).table
    assert table["table.kind"].to_list() == ["7"]


def test_thousands_points_in_the_counts_hold_for_a_formats_own_columns_too(tmp_path):
    header = "ts;src_ip;dst_ip;proto;duration;src_bytes;src_pkts;src_ip_bytes;dst_pkts;dst_ip_bytes\n"

    def first_row(payload, ip_bytes):
        record = f"1713520800;192.0.2.1;192.0.2.2;tcp;1.250;{payload};12;{ip_bytes};10;900\n"
        table = read(tmp_path, header + record, name="flows.csv").table
        return table.select("src_bytes", "ton-iot.src_bytes", "duration").row(0)

    assert first_row("1.320", "1.800") == (1800, 1320, 1250)
    assert first_row("1320", "1800") == (1800, 1320, 1.25)

import csv
import json

from fedids.flows import RECORD, read_flows
from tests.flows.samples import KDD, zeek


def test_inspect_reads_standard_input(fedids):
    content = KDD + KDD.replace("neptune", "zeus") + KDD[:20] + "\n" + KDD.replace("neptune", "unknown")
    found = json.loads(fedids("inspect", "-", "--json", input=content).stdout)
    assert (found["format"], found["rows"], found["rejected"], found["unlabelled"]) == ("nsl-kdd", 3, 1, 1)
    assert (found["labels"], found["unknown_labels"]) == ({"dos": 1, "other": 1}, ["zeus"])


def test_inspect_keeps_labels_from_driving_the_terminal(fedids):
    shown = fedids("inspect", "-", input=KDD.replace("neptune", "\x1b[2Jzeus")).stdout
    assert "\ufffd[2Jzeus: counted as attacks" in shown


def test_a_refusal_keeps_a_header_from_driving_the_terminal(fedids):
    refused = fedids("inspect", "-", "--label-column", "x", input="a,\x1b[2Jb\n1,2\n", status=2)
    assert "The columns are: a, \ufffd[2Jb" in refused.stderr


def test_convert_keeps_text_as_text(fedids, tmp_path):
    (tmp_path / "conn.log").write_text(zeek({"uid": "=1+1", "service": "@SUM(A1)", "label": "+cmd"}))
    fedids("convert", tmp_path / "conn.log", "--out", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert list(row)[:11] == list(RECORD)
    assert (row["start"], row["src_bytes"]) == ("2024-04-19T10:00:00.000000Z", "900")
    assert (row["uid"], row["zeek.service"], row["label"]) == ("'=1+1", "'@SUM(A1)", "'+cmd")
    assert read_flows(tmp_path / "out.csv").table.equals(read_flows(tmp_path / "conn.log").table)


def test_an_output_in_a_folder_of_inputs_is_neither_read_back_nor_written_over(fedids, tmp_path):
    (tmp_path / "north.csv").write_text(KDD)
    fedids("convert", tmp_path, "--out", tmp_path / "all.csv")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    for path in before:
        assert "one of the inputs" in fedids("convert", tmp_path, "--out", path, status=2).stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before

    (tmp_path / "all.csv").write_text("score,attack\n0.5,1\n")
    fedids("convert", tmp_path, "--out", tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_text() == before[tmp_path / "all.csv"]


def test_a_failed_convert_loses_nothing(fedids, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text(KDD)
    assert "one of the inputs" in fedids("convert", out, "--out", out, status=2).stderr
    assert (
        "missing: there is no such" in fedids("convert", tmp_path / "missing", "--out", out, status=2).stderr
    )
    assert (out.read_text(), list(tmp_path.iterdir())) == (KDD, [out])

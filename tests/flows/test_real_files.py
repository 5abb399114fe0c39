"""The real data sets and tools' output, against Python's csv module and Zeek's own logs."""

import csv
import gzip
import re
from collections import Counter

import pytest

from fedids.core.errors import FedidsError
from fedids.features.inventory import take_inventory
from fedids.flows import read_flows, stream_flows


def letters(label):
    return re.sub(r"[^a-z0-9]", "", label.lower()) or "normal"


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", ["nsl-kdd", "unsw-nb15", "cicids2017", "cicids2017-improved", "cse-cic-ids2018", "netflow-v2"]
)
def test_row_and_label_counts(shared, folder):
    paths = sorted((shared / "data" / folder).glob("*.gz"))
    assert paths
    for path in paths:
        with gzip.open(path, "rt", encoding="utf-8-sig", errors="replace", newline="") as stream:
            rows = (row for row in csv.reader(stream) if not row[0].startswith("@"))
            first = [cell.strip() for cell in next(rows)]
            named = next((name for name in ("Attack", "attack_cat", "Label") if name in first), None)
            column = first.index(named) if named else 41 if folder == "nsl-kdd" else 47
            written = Counter([] if named else [first[column]]) + Counter(row[column] for row in rows)
        found = take_inventory(stream_flows(path))
        expected, counted = Counter(), Counter()
        for label, count in written.items():
            expected[letters(label)] += count
        for names in found.names.values():
            counted.update({letters(label): count for label, count in names.items()})
        assert (counted, found.rows, found.rejected) == (expected, written.total(), 0), path
        assert not found.unknown_labels
        if path.name == "KDDTest+.txt.gz":
            assert found.labels == {
                "benign": 9711,
                "dos": 7458,
                "scan": 2421,
                "brute-force": 2754,
                "exploit": 200,
            }


def test_all_of_cicflowmeters_spellings_give_the_same_columns(shared):
    paths = [
        *(shared / "formats/cicflowmeter").glob("java*"),
        shared / "data/cicids2017/with-addresses-head.csv.gz",
    ]
    (columns,) = {tuple(read_flows(path).table.columns) for path in paths}
    # 76 measurements, of which the two packet counts are in the common record alone.
    assert sum("." in name for name in columns) == 74


def test_both_forms_of_unsw_nb15_give_the_same_own_columns(shared):
    paths = (shared / "data/unsw-nb15").glob("*.gz")
    assert len({tuple(c for c in next(stream_flows(path)).table.columns if "." in c) for path in paths}) == 1


@pytest.mark.parametrize(
    "path", ["pcap/http-get.pcap", "argus/http-get.ra.csv", "nfdump/http-get.csv", "nfstream/http-get.csv"]
)
def test_the_reference_connection(shared, path):
    table = read_flows(shared / "formats" / path).table
    assert table.select("src_packets", "dst_packets", "src_bytes", "dst_bytes").rows() == [(7, 7, 512, 5379)]
    assert (round(table["duration"].item(), 2), table["state"].item()) == (0.21, "closed")


@pytest.mark.parametrize(
    ("path", "baseline"),
    [
        ("nfdump/wikipedia.csv", "wikipedia"),
        ("nfdump/wikipedia.json", "wikipedia"),
        ("nfdump/wikipedia.bidir.csv", "wikipedia"),
        ("pcap/ipv6-ftp.pcap", "ipv6-ftp"),
        ("pcap/vlan-qinq.pcap", "vlan-qinq"),
        ("pcap/multi-interface.pcapng", "multi-interface"),
    ],
)
def test_connections_equal_those_that_zeek_finds(shared, path, baseline):
    def connections(name):
        table = read_flows(shared / "formats" / name).table
        sides = (
            table.select(f"{side}_ip", f"{side}_packets", f"{side}_bytes").rows() for side in ("src", "dst")
        )
        return Counter(frozenset(ends) for ends in zip(*sides, strict=True))

    assert connections(path) == connections(f"pcap/{baseline}.conn.log")


@pytest.mark.parametrize(
    ("path", "rows", "rejected", "labels"),
    [
        ("zeek-rotated", 1765 + 2102 + 1885, 0, {}),
        ("zeek-tsv", 360 + 3 + 34 + 58 + 34, 1, {}),
        ("zeek-json", 30, 0, {}),
        ("suricata", 1176, 0, {}),
        ("argus/stratosphere-labelled-tab.binetflow", 296, 3, {"botnet": 277, "other": 1}),
        ("zeek-labelled/ctu-2023-02-20-benign.conn.log.labeled", 7124, 0, {"benign": 6796}),
        (
            "zeek-labelled/iot23-34-1.conn.log.labeled",
            23145,
            0,
            {"benign": 1923, "dos": 14394, "scan": 122, "botnet": 6706},
        ),
    ],
)
def test_operators_logs(shared, path, rows, rejected, labels):
    found = take_inventory(stream_flows(shared / "formats" / path))
    assert (found.rows, found.rejected, found.labels) == (rows, rejected, labels)


@pytest.mark.parametrize("name", ["http-get.pcap", "multi-interface.pcapng"])
def test_a_cut_capture_is_refused(shared, tmp_path, name):
    (tmp_path / name).write_bytes((shared / "formats/pcap" / name).read_bytes()[:-7])
    with pytest.raises(FedidsError, match=f"{name}: the capture is cut off"):
        read_flows(tmp_path / name)

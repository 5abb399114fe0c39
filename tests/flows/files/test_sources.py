import bz2
import gzip
import io
import lzma
import os
import re
import subprocess
import sys
import tarfile
import zipfile

import polars as pl
import pytest
import zstandard
from polars.testing import assert_frame_equal

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.flows import ReadOptions, read_flows, stream_flows
from fedids.flows.files import content as file_content
from tests.flows.samples import CIC, FORTIGATE, KDD, SAMPLES, eve_flow, json_lines, read, zeek

LOG = zeek(*({"uid": f"C{number}"} for number in range(300))).encode()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def tarred(content):
    archive, member = io.BytesIO(), tarfile.TarInfo("./a/conn.log")
    member.size = len(content)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member, io.BytesIO(content))
    # Without the padding, so that a cut at the end cuts something.
    return archive.getvalue()[: -(-len(content) // 512) * 512 + 1024]


PACKERS = {
    "zstd": lambda content: zstandard.compress(content[:1000]) + zstandard.compress(content[1000:]),
    "tar": tarred,
    "tar.gz": lambda content: gzip.compress(tarred(content)),
    "gzip": gzip.compress,
    "bzip2": lambda content: bz2.compress(content, 5),
    "xz": lzma.compress,
    "zip": lambda content: zipped(
        {"a/conn.log.gz": gzip.compress(content), "__MACOSX/._x": b"\0", "README": "Hi"}
    ),
}


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_packed_content_is_recognised_and_a_cut_one_is_refused(tmp_path, pack):
    flows, plain = read(tmp_path, pack(LOG)), read(tmp_path, LOG)
    assert_frame_equal(flows.table, plain.table)
    assert flows.counts == plain.counts
    with pytest.raises(FedidsError, match=r"cut\.bin: .*cut off"):
        read(tmp_path, pack(LOG)[:-20], name="cut.bin")


def test_a_cut_parquet_file_is_refused(tmp_path):
    content = io.BytesIO()
    pl.DataFrame({"size": [1, 2], "label": [0, 1]}).write_parquet(content)
    assert read(tmp_path, content.getvalue()).table["label"].to_list() == ["0", "1"]
    with pytest.raises(FedidsError, match=r"input: .*cut off"):
        read(tmp_path, content.getvalue()[:-9])


def test_a_workbook_is_refused_by_name(tmp_path):
    with pytest.raises(FedidsError, match="CSV UTF-8"):
        read(tmp_path, zipped({"xl/workbook.xml": "<x/>"}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "pack",
    [gzip.compress, zstandard.compress, PACKERS["tar.gz"], lambda content: zipped({"conn.log": content})],
)
def test_a_decompression_bomb_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(BOUNDS, "block_bytes", 70 << 20)
    with pytest.raises(FedidsError, match="500 times"):
        read(tmp_path, pack(LOG + b"\n" * (70 << 20)))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_batches_are_bounded_and_equal_the_whole(tmp_path, monkeypatch, ending):
    header, record = CIC.splitlines()
    whole = read(tmp_path, ending.join([header, *[record, "", record] * 40, "", ""]))
    monkeypatch.setattr(BOUNDS, "block_bytes", 1_999)
    monkeypatch.setattr(file_content, "LONGEST_LINE", 500)
    batches = list(stream_flows(tmp_path / "input"))
    assert max(batch.table.height for batch in batches) < 30
    assert_frame_equal(pl.concat(batch.table for batch in batches), whole.table)
    assert sum(batch.counts.rejected for batch in batches) == whole.counts.rejected == 40


@pytest.mark.slow
@pytest.mark.parametrize("mebibytes", [1, 2, 20])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("name", ["zeek", "suricata", "cicflowmeter", "key-value", "aligned"])
def test_a_line_that_is_too_long_loses_only_itself(name, place, mebibytes, tmp_path):
    aligned = SAMPLES["aws-default"][1].splitlines(True)[0]
    text = {"key-value": FORTIGATE, "aligned": aligned, "cicflowmeter": CIC}.get(name)
    *header, record = (text or (zeek({}) if name == "zeek" else json_lines(eve_flow()))).splitlines(True)
    records = [record, record]
    sound = read(tmp_path, "".join([*header, *records]))
    records.insert(place, record.rstrip() + "x" * (mebibytes << 20) + "\n")
    (tmp_path / "input").write_text("".join([*header, *records]))
    flows = read_flows(tmp_path)
    assert flows.counts.reasons == {"line longer than the limit of 1 MiB": 1}
    assert_frame_equal(flows.table.drop("row"), sound.table.drop("row"))
    assert place not in flows.table["row"]


@pytest.mark.slow
def test_zstd_is_read_across_frames_and_a_cut_anywhere_inside_one_is_noticed(tmp_path):
    skipped = b"\x5a\x2a\x4d\x18\x02\0\0\0ab"
    first = zstandard.ZstdCompressor(write_checksum=True).compress(LOG)
    packed = first + skipped + zstandard.compress(LOG + b"#" + b"x" * 300_000 + b"\n")
    assert read(tmp_path, packed).counts.rows == 2 * read(tmp_path, LOG).counts.rows
    for size in (
        *range(len(first) - 5, len(first)),
        *range(len(first) + 1, len(first + skipped)),
        *range(len(first + skipped) + 1, len(packed), 23),
    ):
        with pytest.raises(FedidsError, match="cut off"):
            read(tmp_path, packed[:size])


def test_a_log_folder_is_read_as_it_lies(tmp_path):
    logs, spool = tmp_path / "logs", tmp_path / "spool"
    files = {
        logs / "day2/conn.log.gz": gzip.compress(zeek({"uid": "first"}).encode()),
        logs / "day10/conn.log": zeek({"uid": "second"}).encode(),
        logs / "day10/open_conn.log": LOG,
        logs / "day10/conn-summary.log": b">== Total === 2024\n - Connections 1.8k\n | Ports | Sources |\n",
        logs / "day10/dns.log": b"#separator \\x09\n#fields\tts\tquery\n1\tx\n",
        logs / "day10/http.log": json_lines({"ts": 1, "id.orig_h": "192.0.2.1", "status_code": 200}).encode(),
        logs / "day10/stderr.log": b"",
        logs / "labels.csv": b"start,family\n2024-01-01,dos\n",
        spool / "conn.log": zeek({"uid": "third"}).encode(),
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (logs / "now").symlink_to(spool)
    (spool / "loop").symlink_to(logs)
    assert read_flows(logs).table.select("row", "uid").rows() == [(0, "first"), (1, "second"), (2, "third")]


def test_later_tables_take_the_column_types_of_the_first(tmp_path):
    (tmp_path / "1.csv").write_text("size,kind,label\n1,web,0\n")
    (tmp_path / "2.csv").write_text("size,kind,label\n2,7,1\n")
    assert read_flows(tmp_path).table["table.kind"].to_list() == ["web", "7"]


def test_mixed_formats_concatenate(tmp_path):
    (tmp_path / "a").write_text(KDD)
    (tmp_path / "b").write_text(zeek())
    flows = read_flows([tmp_path / "a", tmp_path / "b"])
    assert flows.format == "nsl-kdd+zeek"
    assert flows.table.select("row", "nsl-kdd.flag", "src_bytes").rows() == [(0, "SF", None), (1, None, 900)]


def test_missing_and_empty_places_are_named(tmp_path):
    with pytest.raises(FedidsError, match="nowhere: there is no such"):
        read_flows(tmp_path / "nowhere")
    with pytest.raises(FedidsError, match="none of its files"):
        read_flows(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gzip", "xz", "zstd", "tar", "tar.gz"])
def test_a_cut_file_gives_what_it_can_and_later_files_are_read(tmp_path, name):
    log = zeek(*({"uid": f"C{number * 7919}"} for number in range(20_000))).encode()
    packed = PACKERS[name](log)
    (tmp_path / "conn.1.log.z").write_bytes(packed[: len(packed) * 9 // 10])
    (tmp_path / "conn.2.log").write_bytes(b"")
    (tmp_path / "conn.3.log").write_text(zeek({"uid": "last"}))
    flows = read_flows(tmp_path, ReadOptions(salvage=True))
    *salvaged, last = flows.table["uid"]
    assert (salvaged, last) == ([f"C{number * 7919}" for number in range(len(salvaged))], "last")
    assert len(salvaged) > 5_000
    assert flows.counts.rejected == 0
    assert re.search(r"conn.1.log.z.*cut off", flows.counts.damaged[0])
    assert flows.counts.damaged[-1].endswith("conn.2.log: the file is empty.")
    with pytest.raises(FedidsError, match="cut off"):
        read_flows(tmp_path)


@pytest.mark.slow
def test_a_command_delivers_and_then_names_the_damaged_file(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "conn.1.log.gz").write_bytes(gzip.compress(LOG)[:12])
    (logs / "conn.2.log").write_bytes(LOG.decode().encode("utf-16"))
    (logs / "notes.bin").write_bytes(bytes(100))
    command = [sys.executable, "-m", "fedids", "convert", logs, "--out", tmp_path / "out.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, pl.read_csv(tmp_path / "out.csv").height) == (2, 300)
    assert re.search(r"(?s)notes\.bin.*Wrote 300 flows.*conn\.1\.log\.gz: .*cut off", done.stderr)


def test_a_log_beside_its_own_packed_copy_counts_once(tmp_path):
    plain, packed = tmp_path / "conn.log", tmp_path / "conn.log.gz"
    half = LOG[: LOG.index(b"\n", len(LOG) // 2) + 1]
    for text, content in [
        (LOG, gzip.compress(LOG)),
        (LOG, gzip.compress(LOG)[:-99]),
        (half, gzip.compress(LOG)),
    ]:
        plain.write_bytes(text)
        packed.write_bytes(content)
        assert read_flows(tmp_path).counts.rows == read_flows([plain, packed]).counts.rows == 300
    plain.write_text(zeek({"uid": "another"}))
    assert read_flows(tmp_path).counts.rows == 301


def test_detection_leaves_a_last_field_that_may_be_half_written(tmp_path):
    path, options = tmp_path / "conn.log", ReadOptions(activity=True)
    path.write_text(zeek({}, {})[:-2])
    assert read_flows(path, options).table["dst_bytes"].to_list() == [4200]
    os.utime(path, (0, 0))
    assert read_flows(path, options).counts.rows == 2
    assert read(tmp_path, CIC.rstrip(), options).counts.rows == 1

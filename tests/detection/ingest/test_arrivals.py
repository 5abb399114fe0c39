import gzip
import os
import time
from contextlib import closing

import pytest

from fedids.detection.store.database import Store
from fedids.flows.following import arrivals
from tests.detection.ingest.test_following import Reader, append, lines
from tests.detection.support import HEADER


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket/2026/03/01").mkdir(parents=True)
    return tmp_path / "bucket"


@pytest.fixture(params=["", "**/*.log*"], ids=["folder", "pattern"])
def reader(request, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(arrivals, "LISTING_PAUSE", 0)
    monkeypatch.setattr(arrivals, "_LISTING_SHARE", float("inf"))
    with (
        Store(tmp_path / "state", create=True) as store,
        closing(Reader(bucket / request.param, store)) as reader,
    ):
        yield reader


def settled(reader):
    """A file is read at the second look that finds it the same."""
    for _ in range(3):
        reader.read()
    return [int(uid) for uid in reader.uids]


def packed(*numbers):
    return gzip.compress((HEADER + lines(*numbers)).encode())


def test_each_flow_is_read_once_as_files_arrive_grow_and_are_packed(bucket, reader, caplog):
    day = bucket / "2026/03/01"
    for number in (10, 2):
        (day / f"part{number}.log.gz").write_bytes(packed(number))
    (day / "notes.log").write_text("name,age\nana,3\n")
    (day / "part3.log.gz.tmp").write_bytes(packed(99))
    assert settled(reader) == [2, 10]
    (day / "part1.log").write_text(HEADER + lines(1))
    settled(reader)
    append(day / "part1.log", lines(4))
    assert settled(reader) == [2, 10, 1, 4]
    reader.restart()
    (day / "part1.log.gz").write_bytes(packed(1, 4))
    assert (settled(reader), reader.followed.losses) == ([2, 10, 1, 4], [])
    assert caplog.text.count("notes.log") == 1


def test_a_crash_inside_a_file_loses_and_repeats_nothing(bucket, reader):
    for number in (1, 2):
        (bucket / f"{number}.log.gz").write_bytes(packed(number))
    while not reader.uids:
        reader.take(reader.followed.poll())
    reader.restart()
    assert settled(reader) == [1, 2]


def test_a_cut_off_file_holds_up_no_other_and_is_named_unless_it_is_completed(bucket, reader, monkeypatch):
    (bucket / "1.log.gz").write_bytes(packed(1, 2)[:-8])
    (bucket / "3.log.gz").write_bytes(packed(3))
    assert settled(reader) == [1, 2, 3]
    (bucket / "1.log.gz").write_bytes(packed(1, 2, 4))
    assert (settled(reader), reader.followed.losses) == ([1, 2, 3, 4], [])
    monkeypatch.setattr(arrivals, "COPYING", 0)
    (bucket / "5.log.gz").write_bytes(packed(5)[:30])
    settled(reader)
    assert ["5.log.gz" in loss for loss in reader.followed.losses] == [True]


def test_a_last_line_without_its_end_is_read_in_the_end(bucket, reader, monkeypatch):
    (bucket / "1.log").write_text(HEADER + lines(1, 2).rstrip())
    assert settled(reader) == [1]
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert settled(reader) == [1, 2]


def test_a_file_that_stays_is_not_forgotten_and_read_anew(bucket, reader, monkeypatch):
    (bucket / "1.log.gz").write_bytes(packed(1))
    os.utime(bucket / "1.log.gz", (0, 0))
    for later in [time.time() + 86_400 * days for days in (0, 100, 200, 300)]:
        monkeypatch.setattr(time, "time", lambda later=later: later)
        reader.store.prune()
        reader.restart()
        assert settled(reader) == [1]

from contextlib import closing
from itertools import chain, pairwise

import polars as pl
import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.ingest import merging
from fedids.detection.ingest.following import FollowedInput, due
from fedids.detection.ingest.reading import unread
from fedids.flows import ReadOptions
from fedids.flows.files import content
from fedids.flows.files.origins import sensor_of
from fedids.flows.following import arrivals
from tests.detection.support import DAY, HEADER, HOUR, flow, ordinary
from tests.detection.test_losses import DNS, lookup

pytestmark = pytest.mark.slow

OPTIONS = ReadOptions(activity=True)


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """A folder whose files are read in batches of some hundreds of rows."""
    monkeypatch.setattr(content, "_MOST_LINES", 700)
    monkeypatch.setattr(BOUNDS, "block_bytes", 150_000)
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text(HEADER + "".join(lines))
    return [line.split("\t")[1] for line in lines]


def seconds(flows):
    starts = pl.concat([flows.table["start"], flows.names["start"]]).dt.epoch("s") - DAY
    return starts.filter(starts.is_between(0, 24 * HOUR)).to_list()


def overlap(groups):
    """The most seconds by which a group reaches back before the end of an earlier one."""
    times = list(filter(None, ([at for flows, _ in group for at in seconds(flows)] for group in groups)))
    return max(max(first) - min(second) for first, second in pairwise(times))


def uids(groups):
    found = {}
    for flows, _ in chain(*groups):
        found.setdefault(sensor_of(flows.source), []).extend(flows.table["uid"])
    return found


def test_the_streams_of_one_folder_are_read_side_by_side(logs):
    written = {
        str(logs / name): write(logs / name, ordinary(4, seed=rate, an_hour=rate))
        for name, rate in (("tap1.log", 3000), ("tap2.log", 1100))
    }
    for hour in range(4):
        asked = map(lookup, range(hour * HOUR, (hour + 1) * HOUR, 5))
        (logs / f"dns.{hour:02}.log").write_text(DNS + "".join(asked) + "\n")
    counts_by_source = {}
    groups = list(unread(logs, OPTIONS, None, counts_by_source))
    assert uids(groups) == written | {str(logs / "dns.log"): []}
    assert sum(flows.names.height for flows, _ in chain(*groups)) == 4 * 720
    assert all(flows.counts.rows == flows.table.height for flows, _ in chain(*groups))
    assert counts_by_source[str(logs / "tap2.log")].rows == 4400
    assert all(len(uids([group])) == len(group) for group in groups)
    assert overlap(groups) <= 2
    assert 5 < len(groups) < 30


@pytest.mark.parametrize("stray", [-DAY + 5, 2_400_000_000, 240 * HOUR], ids=["1970", "2099", "ten days on"])
@pytest.mark.parametrize("rows", [3, 600])
def test_stray_dates_hold_no_stream_up(stray, rows, logs, monkeypatch):
    monkeypatch.setattr(BOUNDS, "block_bytes", 400_000)
    write(logs / "good/conn.log", ordinary(4, an_hour=4000))
    for hour in range(4):
        strays = [flow(stray + n) for n in range(rows)]
        write(logs / f"bad/conn.{hour:02}.log", ordinary(1, hour * HOUR, 1, 4000) + strays)
    groups = list(unread(logs, OPTIONS, None, {}))
    assert sum(map(len, uids(groups).values())) == 32_000 + 4 * rows
    assert overlap(groups) <= rows + 2


def test_very_many_streams_are_opened_as_their_time_comes(logs):
    count = merging.STREAMS_AT_ONCE + 8
    for n in range(count):
        write(logs / f"part{count - n}.log", ordinary(0.2, n * 600, n))
    groups = list(unread(logs, OPTIONS, None, {}))
    assert list(map(len, uids(groups).values())) == [40] * count
    assert overlap(groups) <= 2


def test_no_more_than_a_bounded_number_of_streams_are_open(logs, monkeypatch):
    monkeypatch.setattr(merging, "STREAMS_AT_ONCE", 3)
    written = {str(logs / f"{n}.log"): write(logs / f"{n}.log", ordinary(1, seed=n)) for n in range(7)}
    groups = list(unread(logs, OPTIONS, None, {}))
    assert uids(groups) == written
    assert max(map(len, groups)) == 3


@pytest.mark.parametrize("taps", [1, 2])
def test_checkpoints_cover_their_own_rows_however_far_the_log_is_read_on(taps, logs, store):
    for tap in range(taps):
        write(logs / f"tap{tap}.log", ordinary(3, seed=tap, an_hour=2000))
    groups = list(unread(logs, OPTIONS, store, {}))
    for _, marks in chain(*groups[:3]):
        marks.save()
    assert uids(unread(logs, OPTIONS, store, {})) == uids(groups[3:])


@pytest.mark.parametrize("name", ["conn.log.1", "copy.log"])
def test_a_copy_is_skipped_before_any_mark_is_saved(name, logs, store):
    written = write(logs / "conn.log", ordinary(3, an_hour=2000))
    write(logs / name, ordinary(3, an_hour=2000))
    assert sorted(chain(*uids(unread(logs, OPTIONS, store, {})).values())) == sorted(written)


def test_of_the_inputs_with_a_backlog_only_the_furthest_behind_is_due(logs, store, monkeypatch):
    monkeypatch.setattr(BOUNDS, "chunk_bytes", 20_000)
    write(logs / "busy.log", ordinary(2, an_hour=2000))
    write(logs / "calm.log", [*ordinary(1, an_hour=400), flow(2_400_000_000), *ordinary(1, HOUR, 1, 400)])
    followed_logs = [FollowedInput(logs / name, store, OPTIONS) for name in ("busy.log", "calm.log")]
    batches = [flows for followed in followed_logs for flows in followed.poll()]
    while any(followed.more for followed in followed_logs):
        batches += [flows for followed in due(followed_logs) for flows in followed.poll()]
    for followed in followed_logs:
        followed.close()
    assert sum(flows.table.height for flows in batches) == 4801
    assert overlap([(flows, None)] for flows in batches) < HOUR / 2


def test_followed_folders_with_numbers_for_names_are_two_sensors(logs, store, monkeypatch):
    monkeypatch.setattr(arrivals, "LISTING_PAUSE", 0)
    monkeypatch.setattr(arrivals, "_LISTING_SHARE", float("inf"))
    for seed, sensor in enumerate(("101", "102", "tap.1", "tap.2")):
        (logs / sensor).mkdir()
        for day in (1, 2):
            write(logs / f"{sensor}/2026-03-0{day}/flows.log", ordinary(0.1, day * HOUR, seed))
    with closing(FollowedInput(logs, store, OPTIONS)) as followed:
        batches = [(flows, None) for _ in range(30) for flows in followed.poll()]
    assert list(map(len, uids([batches]).values())) == [40] * 4

"""Records that wait to be joined count once: over runs, restarts, crashes and upgrades."""

import json
from contextlib import closing
from itertools import chain, islice

import polars as pl
import pytest

from fedids.core.bounds import BOUNDS
from fedids.detection.ingest.following import FollowedInput
from fedids.detection.ingest.reading import unread
from fedids.detection.run import detect
from fedids.flows.parser import join
from tests.flows.connections import released
from tests.flows.connections.records import (
    ACTIVITY,
    HOST,
    aws,
    both,
    by_export,
    fortigate,
    joined,
    lines,
    mixed,
    record,
    session,
)
from tests.paths import STORED

pytestmark = pytest.mark.slow

RELEASED = json.loads((STORED / "router-marks.json").read_text())


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


def run(logs, store, groups=None):
    """What one run reads. With a number of `groups`, it crashes after committing so many."""
    with closing(unread(logs, ACTIVITY, store, {})) as reading:
        pieces = list(chain(*islice(reading, groups)))
    for _, marks in pieces:
        marks.save()
    return join([flows for flows, _ in pieces])


def sorted_rows(table):
    return table.drop("row").sort("src_port").rows()


def test_a_crash_loses_no_waiting_record_and_counts_none_twice(logs, store, monkeypatch):
    records = mixed(2, 1500)[0]
    (logs / "flows.json").write_bytes(lines(records))
    monkeypatch.setattr(BOUNDS, "block_bytes", 100_000)
    runs = [run(logs, store, groups) for groups in (1, 3, None)]
    assert all(flows.records.height for flows in runs)
    assert sorted_rows(join(runs).table) == sorted_rows(joined(records).table)
    assert (join(runs).records.height, run(logs, store).table.height) == (len(records), 0)


def test_a_killed_follower_carries_on_with_what_waited(logs, store):
    records, log, batches = mixed(3, 300)[0], logs / "flows.json", []
    for end in range(200, len(records) + 200, 200):
        log.write_bytes(lines(records[:end]))
        with closing(FollowedInput(log, store, ACTIVITY)) as followed:
            batches += followed.poll() + (followed.flush() if end >= len(records) else [])
            followed.save()
    assert sorted_rows(join(batches).table) == sorted_rows(joined(records).table)


def test_a_session_read_in_a_run_for_each_file_is_one_long_connection_and_no_beacon(logs, tmp_path):
    records = session(0, 300, to=10051)
    for number in range(30):
        (logs / f"flows-20240419-{number:02}.json").write_bytes(lines(records[20 * number :][:20]))
        summary = detect(None, logs / f"flows-20240419-{number:02}.json", state=tmp_path / "state")
    (incident,) = summary.incidents
    assert (summary.status.rows_scored, incident.severity) == (1, "low")
    assert [(item.detector, "5 hours" in item.text) for item in incident.evidence] == [
        ("long-connection", True)
    ]


def test_totals_that_an_earlier_run_counted_are_not_counted_again(logs, store):
    (logs / "fortigate.log").write_text(fortigate(600, True))
    assert run(logs, store).table["src_bytes"].to_list() == [600_000]
    (logs / "fortigate.log").write_text(fortigate(600, True) + fortigate(700, False))
    later = run(logs, store)
    assert (later.table.height, later.ongoing["duration", "src_bytes"].rows()) == (0, [(700, 100_000)])


def test_a_clouds_files_that_lie_side_by_side_are_joined_in_order_of_time(logs, store):
    records = by_export(one for at in range(0, 60_000, 20) for one in both(at, port=1024 + at))
    for side in (0, 1):
        (logs / f"{'ab'[side]}.log").write_bytes(lines(map(aws, records[side::2])))
    assert run(logs, store).table["src_ip", "dst_packets"].rows() == [(HOST, 5)] * 3000


def test_a_followed_folder_joins_the_files_that_arrive(logs, store, monkeypatch):
    monkeypatch.setattr("fedids.flows.following.arrivals.LISTING_PAUSE", 0)
    monkeypatch.setattr("fedids.flows.following.arrivals._LISTING_SHARE", 1e9)
    records = session(0, 4)
    for number in range(2):
        (logs / f"{number}.json").write_bytes(lines(records[4 * number :][:4]))
    with closing(FollowedInput(logs, store, ACTIVITY)) as followed:
        batches = [flows for _ in range(9) for flows in followed.poll()] + followed.flush()
    assert join(batches).table["duration", "src_packets"].rows() == [(239, 20)]


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, logs in RELEASED["marks"].items() for name in logs]
)
def test_what_a_release_read_is_not_read_again_and_what_follows_is(version, name, logs, store, monkeypatch):
    monkeypatch.setattr(BOUNDS, "block_bytes", 200_000)
    for log, mark, is_end in RELEASED["marks"][version][name]:
        store.run("INSERT INTO marks VALUES (?, ?, 0, ?)", log, mark, is_end)
    for later, new in ((False, 0), (True, 3), (True, 0)):
        (logs / name).write_bytes(released.logs(later)[name])
        flows = run(logs, store)
        assert (flows.table.height, flows.records.height > 0) == (new, new > 0)


def test_the_records_that_waited_in_a_release_get_their_replies(logs, store):
    log = logs / "live.json"
    log.write_bytes(lines([record(0), *both(1, port=50001), record(0, back=True, size=4200)]))
    store.set_note(f"position {log}", RELEASED["position"])
    FollowedInput(log, store, ACTIVITY).close()
    with closing(FollowedInput(log, store, ACTIVITY)) as followed:
        flows = join(followed.poll() + followed.flush())
    assert flows.table.select("src_port", pl.col("dst_bytes")).rows() == [(50000, 4200), (50001, 900)]

import gzip
import itertools
import json
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from fedids.core.errors import FedidsError
from fedids.detection.ingest.following import FollowedInput
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.detection.store.lock import is_running
from fedids.flows import ReadOptions, read_flows
from fedids.flows.connections import joiner
from fedids.flows.following import rotation
from fedids.models.file import save_model
from tests.detection.crashes import Sensor, survive
from tests.detection.support import FIELDS, HEADER, alerts_in, chat, detecting, flow, until
from tests.outputs.receivers import http_receiver

pytestmark = pytest.mark.slow


class Reader:
    """Collects the uids that a feed gives, and restarts from nothing but the store."""

    def __init__(self, log, store):
        self.log, self.store, self.uids, self.rows, self.rejected = log, store, [], 0, 0
        self.followed = FollowedInput(log, store, ReadOptions(activity=True))

    def restart(self):
        self.close()
        self.followed = FollowedInput(self.log, self.store, ReadOptions(activity=True))

    def close(self):
        self.followed.close()

    def read(self):
        while (batches := self.followed.poll()) or self.followed.unsaved:
            self.take(batches)
        return self.uids

    def take(self, batches):
        for flows in batches:
            self.uids.extend(flows.table.get_column("uid", default=[]))
            self.rows, self.rejected = self.rows + flows.table.height, self.rejected + flows.counts.rejected
        self.followed.save()


@pytest.fixture
def reader(tmp_path):
    with (
        Store(tmp_path / "state", create=True) as store,
        closing(Reader(tmp_path / "conn.log", store)) as reader,
    ):
        yield reader


def lines(*numbers):
    return "".join(flow(n, uid=str(n)) for n in numbers)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@given(
    st.lists(st.sampled_from(["read", "restart", *Sensor.WAYS]) | st.integers(0, 80), min_size=6, max_size=16)
)
def test_every_flow_is_read_once_and_in_order_whatever_happens(steps):
    with tempfile.TemporaryDirectory() as folder, Store(folder, create=True) as store:
        sensor, written = Sensor(Path(folder, "logs")), 0
        with closing(Reader(sensor.log, store)) as reader:
            for step in steps:
                if step in ("read", "restart"):
                    getattr(reader, step)()
                    continue
                sensor.write(lines(written, written + 1), hold_back=step if isinstance(step, int) else 20)
                written += 2
                if step in Sensor.WAYS:
                    sensor.rotate(step)
            sensor.write("")
            assert (reader.read(), reader.rejected) == ([str(n) for n in range(written)], 0)


def test_a_sensor_may_go_on_writing_to_the_renamed_file(reader):
    reader.log.write_text(HEADER + lines(1))
    reader.read()
    old = reader.log.rename(reader.log.with_name("anything"))
    reader.log.touch()
    reader.read()
    append(old, lines(2))
    old.unlink()
    append(reader.log, HEADER + lines(3))
    assert reader.read() == ["1", "2", "3"]


def test_other_logs_and_older_rotations_are_left_alone(tmp_path):
    log = tmp_path / "conn.log"
    (tmp_path / "conn.log.1").write_text(HEADER + lines(0))
    log.write_text(HEADER + lines(1))
    with Store(tmp_path / "state", create=True) as store, closing(Reader(log, store)) as reader:
        reader.read()
        (tmp_path / "conn.log.2.gz").write_bytes(gzip.compress((tmp_path / "conn.log.1").read_bytes()))
        for other in ("conn-summary.log", "conn_long.log", "open_conn.log", "dns.log"):
            (tmp_path / other).write_text(HEADER + lines(9))
        log.replace(tmp_path / "conn.log.1")
        log.write_text(HEADER + lines(2))
        assert reader.read() == ["1", "2"]


def test_an_archive_that_is_still_being_written_is_waited_for(reader):
    reader.log.write_text(HEADER + lines(1))
    reader.read()
    reader.restart()
    packed, archive = gzip.compress((HEADER + lines(1, 2)).encode()), reader.log.with_name("conn.log.1.gz")
    archive.write_bytes(packed[:-30])
    reader.log.write_text(HEADER + lines(3))
    assert reader.read() == ["1"]
    archive.write_bytes(packed)
    assert reader.read() == ["1", "2", "3"]


def test_lines_read_between_the_copy_and_the_truncation_are_not_read_again(reader):
    reader.log.write_text(HEADER + lines(1))
    reader.log.with_name("conn.log.1").write_bytes(reader.log.read_bytes())
    append(reader.log, lines(2))
    reader.read()
    reader.log.write_text("\0" * reader.log.stat().st_size + lines(3))
    assert reader.read() == ["1", "2", "3"]


@pytest.mark.parametrize("cut", [3, 12, 40, -2, -1])
def test_a_line_that_truncation_cuts_in_two_is_read_whole(reader, cut):
    reader.log.write_text(HEADER + lines(1) + lines(2)[:cut])
    reader.read()
    reader.log.with_name("conn.log.1").write_bytes(reader.log.read_bytes())
    reader.log.write_text(lines(2)[cut:] + lines(3))
    assert (reader.read(), reader.rejected) == (["1", "2", "3"], 0)


def test_a_changed_header_is_followed_within_a_file_across_a_restart_and_into_json(reader):
    reader.log.write_text(HEADER + lines(1) + HEADER.replace("ts\t", "node\tts\t", 1) + "a\t" + lines(2))
    reader.read()
    reader.restart()
    append(reader.log, "b\t" + lines(3))
    reader.log.rename(reader.log.with_name("conn.log.1"))
    cells = [float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else cell for cell in lines(4).split()]
    reader.log.write_text(json.dumps({**dict(zip(FIELDS.split(), cells, strict=True)), "uid": "4"}) + "\n")
    assert (reader.read(), reader.rejected) == (["1", "2", "3", "4"], 0)


def test_garbage_is_counted_and_stops_nothing(reader):
    reader.log.write_text(HEADER + lines(1) + "x" * 5_000_000 + "\n" + lines(2) + "cut\tshort")
    reader.read()
    reader.log.rename(reader.log.with_name("conn.log.1"))
    reader.log.write_text(HEADER + lines(3))
    assert (reader.read(), reader.rejected) == (["1", "2", "3"], 3)


def test_following_a_log_after_a_plain_run_over_it_reads_only_the_rest(reader, model):
    reader.log.write_text(HEADER + lines(1, 2))
    detect(model, reader.log, state=reader.store.folder)
    append(reader.log, lines(3))
    assert reader.read() == ["3"]


@pytest.mark.parametrize(
    "name", ["suricata/eve-2026-lab.json", "nfdump/wikipedia.csv", "argus/ctu-normal-2013-10-21.binetflow"]
)
def test_real_logs_of_other_sensors_are_followed_across_a_restart(name, shared, reader):
    content = (shared / "formats" / name).read_bytes()
    reader.log.write_bytes(content[: len(content) * 9 // 10])
    reader.read()
    reader.restart()
    reader.log.write_bytes(content)
    reader.read()
    reader.take(reader.followed.flush())
    assert reader.rows == read_flows(shared / "formats" / name).table.height


def test_replies_are_paired_however_the_records_trickle_in_and_across_crashes(shared, reader):
    sample = shared / "formats/goflow2/ipfix-router.ndjson"
    records = sample.read_text().splitlines(keepends=True)
    for at in range(0, len(records), 25):
        append(reader.log, "".join(records[at : at + 25]))
        reader.read()
        if at % 100 == 0:
            reader.restart()
    reader.take(reader.followed.flush())
    assert reader.rows == read_flows(sample).table.height < len(records)


def test_a_record_does_not_wait_for_ever_for_its_reply(shared, reader, monkeypatch):
    seconds = itertools.count(0, 100)
    monkeypatch.setattr(joiner, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    sample = shared / "formats/goflow2/ipfix-router.ndjson"
    reader.log.write_bytes(sample.read_bytes())
    flows = read_flows(sample).table.height
    until(lambda: (reader.read(), reader.rows)[1] == flows)


def test_a_rotated_file_is_found_in_zstd(reader):
    reader.log.write_text(HEADER + lines(1))
    reader.read()
    reader.restart()
    reader.log.with_name("conn.log.1.zst").write_bytes(zstandard.compress((HEADER + lines(1, 2)).encode()))
    reader.log.write_text(HEADER + lines(3))
    assert (reader.read(), reader.followed.losses) == (["1", "2", "3"], [])


@pytest.mark.parametrize("kept", [20, -8], ids=["at its start", "at its end"])
def test_a_damaged_archive_is_named_once_and_passed(kept, reader, monkeypatch):
    monkeypatch.setattr(rotation, "_COMPRESSING", 0)
    reader.log.write_text(HEADER + lines(1))
    reader.read()
    reader.log.rename(reader.log.with_name("conn.log.2"))
    reader.log.with_name("conn.log.1.gz").write_bytes(gzip.compress((HEADER + lines(2)).encode())[:kept])
    reader.log.write_text(HEADER + lines(3))
    assert reader.read() == (["1", "3"] if kept > 0 else ["1", "2", "3"])
    assert ["conn.log.1.gz is damaged" in loss for loss in reader.followed.losses] == [True]


@pytest.mark.parametrize("whole_frames", [0, 1])
def test_a_rotated_file_in_zstd_that_is_cut_off_is_a_loss(whole_frames, reader, monkeypatch):
    monkeypatch.setattr(rotation, "_COMPRESSING", 0)
    reader.log.write_text(HEADER + lines(1))
    reader.read()
    reader.log.rename(reader.log.with_name("conn.log.2"))
    frames = [zstandard.compress((HEADER + lines(number)).encode()) for number in (2, 3)]
    reader.log.with_name("conn.log.1.zst").write_bytes(b"".join(frames[: whole_frames + 1])[:-8])
    reader.log.write_text(HEADER + lines(4))
    assert reader.read() == (["1", "2", "4"] if whole_frames else ["1", "4"])
    assert ["conn.log.1.zst is damaged" in loss for loss in reader.followed.losses] == [True]


def test_a_followed_line_that_is_too_long_loses_only_itself(reader):
    reader.log.write_text(HEADER + "x" * (2 << 20) + "\n" + lines(1) + "x" * (2 << 20) + "\n" + lines(2))
    assert (reader.read(), reader.rejected) == (["1", "2"], 2)


def test_a_running_detector_alerts_takes_new_models_and_reports_its_health(model, tmp_path):
    log, out, site, state = (tmp_path / name for name in ("conn.log", "alerts", "site.safetensors", "state"))
    save_model(model, site)
    log.write_text(HEADER + chat(0) + "bad line\n")
    options = ("--state", state, "--to", out, "--metrics", 0, "--silence", 1)

    def reasons():
        return [alert["event"]["reason"] for alert in alerts_in(out)]

    with detecting(site, log, *options, stderr=subprocess.PIPE) as process:
        port = re.search(r"127\.0\.0\.1 port (\d+)", process.stderr.readline())[1]
        until(lambda: any("No usable flow" in reason for reason in reasons()))
        with pytest.raises(FedidsError, match="another detector"):
            detect(model, log, state=state)
        assert is_running(state)
        site.write_text("damaged")
        until(lambda: any("the old one goes on" in reason for reason in reasons()))
        newer = model.with_notes(version=2)
        save_model(newer, site)
        with Store(state) as store:
            until(lambda: store.status().model == newer.hash)
        append(log, chat(5, "10.0.0.8"))
        until(lambda: len(reasons()) == 4)
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        process.terminate()
        assert (process.wait(), is_running(state)) == (0, False)
    assert [alert["rule"]["version"] for alert in alerts_in(out)] == [model.hash] * 3 + [newer.hash]
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert [values[f"fedids_rows_{name}_total"] for name in ("read", "rejected", "scored")] == [3, 1, 2]
    assert {"fedids_lag_seconds", "fedids_drift"} <= set(values)


def test_a_pipe_is_followed_until_it_closes(model_file):
    with detecting(model_file, "-", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        print(HEADER + chat(0), file=process.stdin, end="", flush=True)
        assert json.loads(process.stdout.readline())["source"]["ip"] == "10.0.7.7"
        process.stdin.close()
        assert process.wait() == 0


def test_kills_rotation_and_an_outage_lose_no_incident_and_change_no_id(model_file, tmp_path):
    with http_receiver() as siem:
        outcome = survive(
            model_file, tmp_path, 4, siem, lambda up: setattr(siem, "answer", lambda _: 200 if up else 503)
        )
    assert outcome.stored == outcome.expected
    assert sorted(id for ids in outcome.received.values() for id in set(ids)) == sorted(outcome.expected)
    assert outcome.rotations >= 2

import gzip
import os
from contextlib import closing
from itertools import chain

import pytest

from fedids.detection.ingest.following import FollowedInput, inputs_of
from fedids.detection.ingest.reading import unread
from fedids.detection.store.database import Store
from fedids.flows import ReadOptions, read_flows
from tests.detection.support import HEADER, ordinary
from tests.detection.test_losses import DNS, lookup
from tests.flows.names.support import SSL, ZEEK_LOGS, as_tsv, eve
from tests.flows.samples import EPOCH, SAMPLES, json_lines


@pytest.fixture
def run(tmp_path):
    """One run's numbers of new flows, names and open connections."""
    (tmp_path / "logs").mkdir()

    def read():
        counts = [0, 0, 0]
        with Store(tmp_path / "state", create=True) as store:
            for flows, marks in chain(*unread(tmp_path / "logs", ReadOptions(activity=True), store, {})):
                counts = [
                    n + len(new)
                    for n, new in zip(counts, (flows.table, flows.names, flows.ongoing), strict=True)
                ]
                marks.save()
        return counts

    return read


def test_names_and_open_connections_count_once_too(run, tmp_path):
    logs, flows = tmp_path / "logs", ordinary(0.1)
    for size, new in ((5, 5), (5, 0), (8, 3)):
        (logs / "conn.log").write_text(HEADER + "".join(flows[:size]))
        (logs / "conn_long.log").write_text(
            HEADER.replace("\tconn\n", "\tconn_long\n") + "".join(flows[:size])
        )
        (logs / "dns.log").write_text(DNS + "".join(map(lookup, range(size))) + "\n")
        assert run() == [new] * 3


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 1500])
@pytest.mark.parametrize("age", ["fresh", "old"])
def test_a_half_written_last_field_and_a_packed_copy_recount_nothing(rows, age, run, tmp_path):
    log, flows = tmp_path / "logs/conn.log", ordinary(10)
    log.write_text(HEADER + flows[0] * (age == "fresh") + "".join(flows[1 : rows + 1])[:-3])
    if age == "old":
        os.utime(log, (0, 0))
    first = run()[0]
    log.write_text(HEADER + "".join(flows[age == "old" :]))
    log.with_suffix(".log.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert first + run()[0] == len(flows) - (age == "old")
    log.unlink()
    assert run() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "mark"),
    [("zeek-tsv", 3585437307860326376), ("nfdump-csv", 593579572223149309), ("nsl-kdd", -910150999586747715)],
)
def test_the_checkpoints_of_released_versions_are_recognised(name, mark, run, tmp_path):
    with Store(tmp_path / "state", create=True) as store:
        store.run("INSERT INTO marks VALUES (?, ?, 0, 1)", mark, mark)
    (tmp_path / "logs/flows.log").write_text(SAMPLES[name][1])
    assert run() == [0, 0, 0]


def test_a_request_is_not_counted_again_with_its_reply(run, shared, tmp_path):
    sample = shared / "formats/goflow2/ipfix-router.ndjson"
    records, total = sample.read_text().splitlines(keepends=True), 0
    for end in range(50, len(records) + 50, 50):
        (tmp_path / "logs/flows.json").write_text("".join(records[:end]))
        total += run()[0]
    assert total == read_flows(sample).table.height


def named_logs(more=()):
    """By name, logs with every kind of row. Each has a further row for each number in `more`."""
    times = [{"ts": EPOCH + second} for second in (1, 2, *more)]
    query = {"type": "query", "id": 1, "rrname": "example.org", "rrtype": "A"}
    events = [
        eve("http", {"hostname": "example.org", "url": "/"}),
        eve("quic", {"sni": "example.org"}),
        eve("tls", {"sni": "example.org"}),
        eve("dns", query),
        eve("tls", {"version": "TLS 1.2"}),
        eve("dns", query | {"type": "answer"}),
        *(eve("dns", query | {"type": "answer", "id": number}) for number in more),
    ]
    return {
        "dns.log": as_tsv("dns", *(ZEEK_LOGS["dns"] | time for time in times)),
        "ssl.log": as_tsv("ssl", SSL | {"server_name": None}, *(SSL | time for time in times)),
        "eve.json": json_lines(*events),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "log", "mark", "unknown"),
    [
        ("dns.log", -8508791952152182805, -7767540418053219385, 0),
        ("ssl.log", -4906691373856669717, -1467719920838124601, 1),
        ("eve.json", 5905998757637211540, -6634746558435128536, 3),
    ],
)
def test_of_a_log_that_a_released_version_read_only_the_kinds_that_it_left_out_are_new(
    name, log, mark, unknown, run, tmp_path
):
    with Store(tmp_path / "state", create=True) as store:
        store.run("INSERT INTO marks VALUES (?, ?, 0, 1)", log, mark)
    (tmp_path / "logs/conn.log").write_text(SAMPLES["zeek-tsv"][1])
    assert run() == [1, 0, 0]
    for more, new in (((), unknown), ((), 0), ((3, 4), 2)):
        (tmp_path / "logs" / name).write_text(named_logs(more)[name])
        assert run() == [0, new, 0]


def test_following_a_zeek_folder_reads_each_log_of_names_once(tmp_path):
    def kinds():
        found = []
        with Store(tmp_path / "state", create=True) as store:
            for path, optional in inputs_of([logs]).items():
                with closing(
                    FollowedInput(path, store, ReadOptions(activity=True), optional=optional)
                ) as followed:
                    found += [
                        kind for flows in followed.poll() + followed.flush() for kind in flows.names["kind"]
                    ]
                    followed.save()
        return sorted(found)

    (logs := tmp_path / "logs").mkdir()
    (logs / "conn.log").write_text(SAMPLES["zeek-tsv"][1])
    for size in (1, 2):
        for log, record in ZEEK_LOGS.items():
            records = (record | {"ts": EPOCH + second} for second in range(size))
            (logs / f"{log}.log").write_text(as_tsv(log, *records))
        assert (kinds(), kinds()) == (["dns", "http", "lease", "tls", "tls"], [])


def test_logs_of_one_connection_are_no_copies_of_each_other(run, tmp_path):
    for size, new in ((1, 1), (1, 0), (3, 2)):
        for log, record in ZEEK_LOGS.items():
            records = (record | {"ts": EPOCH + second} for second in range(size))
            (tmp_path / f"logs/{log}.log").write_text(as_tsv(log, *records))
        assert run() == [0, new * len(ZEEK_LOGS), 0]

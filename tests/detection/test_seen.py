import gzip
import os
from itertools import chain

import pytest

from fedids.detection.ingest.reading import unread
from fedids.detection.store import Store
from fedids.flows import ReadOptions, read_flows
from tests.detection.support import HEADER, ordinary
from tests.detection.test_losses import DNS, lookup
from tests.flows.samples import SAMPLES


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
def test_the_marks_of_released_versions_are_recognised(name, mark, run, tmp_path):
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

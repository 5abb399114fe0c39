"""`--memory`. How much is used belongs to the benchmarks."""

import json

import pytest

from fedids.core.errors import FedidsError
from fedids.core.memory import parse_size
from tests.detection.office import HOST, Conn, browsing, clock, write_conns


@pytest.mark.parametrize(
    ("text", "size"),
    [("150", 150e6), ("150M", 150e6), ("150 mb", 150e6), ("1.5GB", 1.5e9), ("2GiB", 2**31), ("7B", 7)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "lots", "150 megs", "1e3", "5iB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(FedidsError, match="is not a size"):
        parse_size(text)


def test_a_bounded_detector_finds_a_beacon_and_too_small_a_bound_is_refused(fedids, tmp_path):
    beacon = [Conn(at, HOST, "203.0.113.13") for at in clock(60, 12, 0.3)]
    log = write_conns(tmp_path / "conn.log", [*browsing(12), *beacon])
    (alert,) = map(json.loads, fedids("detect", log, "--memory", "150MB").stdout.splitlines())
    assert (alert["fedids"]["host"], alert["fedids"]["count"]) == (HOST, len(beacon))
    refused = fedids("detect", log, "--memory", "20MB", status=2)
    assert refused.stdout == ""
    assert "needs at least 150MB" in refused.stderr

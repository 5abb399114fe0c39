from datetime import UTC, datetime

import pytest

from fedids.flows.files.origins import oldest_first, sensor_of


def test_a_sensor_keeps_its_name_through_rotation():
    rotated = [
        "z/current/conn.log",
        "z/2026-03-01/conn.10:00:00-11:00:00.log.gz",
        "z/2026-03-01/conn_20260301_10:00:00-11:00:00+0000.log.gz",
        "z/2026/03/01/conn.log",
        "z/year=2026/month=03/day=01/conn.log",
        "z/conn.2026-03-01-10-00-00.log",
        "z/conn.log.2.gz",
        "z/conn.log-20260301",
        "z/conn.log-20260301-1772359200.zst",
        "z/conn.00.log",
        "z/conn.23.log.gz",
    ]
    assert {name: sensor_of(name) for name in rotated} == dict.fromkeys(rotated, "z/conn.log")


@pytest.mark.parametrize(
    "pattern",
    [
        *("z/%s.csv", "z/flows_%s.csv", "z/%s000.json.gz", "z/%s/flows.csv", "z/%s"),
        *("z/%Y/%m/%d/%H/%M.flows", "z/%Y/%m/%d/%H%M.csv", "z/%Y-%m-%d/%H-%M-%S.csv", "z/%Y%m%d/%H:%M"),
    ],
)
def test_files_that_are_named_by_their_time_are_one_sensors(pattern):
    first, second = (
        datetime(2026, 3, *time, tzinfo=UTC).strftime(pattern) for time in ((1, 23, 55, 0), (2, 0, 0, 1))
    )
    assert sensor_of(first) == sensor_of(second) != sensor_of(first.replace("z/", "y/"))


@pytest.mark.parametrize(
    "pattern",
    [
        "logs/0{}.log",
        "logs/2026-03-01/10{}.log",
        "logs/2026-03-01/10.0.0.{}.log",
        "logs/2026-03-01/tap/0{}.log",
        "tap{}.log",
        "tap-0{}.log",
        "logs/10{}/conn.log",
        "logs/0{}/2026-03-01/conn.log",
        "logs/200{}/conn.log",
        "logs/11112222333{}/flows.log",
        "logs/site={}/conn.log",
        "logs/10.0.0.{}/conn.log",
        "logs/10.0.0.1{}.log",
        "logs/10.0.0.{}",
    ],
)
def test_a_number_that_is_no_rotation_tells_sensors_apart(pattern):
    assert sensor_of(pattern.format(1)) != sensor_of(pattern.format(2))


def test_rotated_files_come_before_the_live_one():
    for names in (
        ["z/conn.log.10.gz", "z/conn.log.2.gz", "z/conn.log.1", "z/conn.log.0", "z/conn.log"],
        ["z/conn.log-20260301.gz", "z/conn.log-20260302", "z/conn.log"],
        ["z/2026-03-01/conn.log", "z/2026-03-02/conn.00.log", "z/2026-03-02/conn.01.log"],
    ):
        listed = sorted(names)
        assert [listed[position] for position in oldest_first(listed)] == names

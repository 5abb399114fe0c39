"""Warnings about a sensor that is unlike the training data, and the refusal of training data as a test."""

from dataclasses import replace

import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.features.inventory import take_inventory
from fedids.features.overlap import TrainingRows
from fedids.features.profile import Profiler, SensorCheck
from fedids.flows import frame_flows, read_flows
from fedids.models.scoring import Scorer
from tests.detection.support import rule_model
from tests.flows.samples import read, zeek


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("05-train.csv", None),
        ("05-live.csv", "cicflowmeter.ack_flag_count is 32 here, and was only 0 or 1 in training"),
        (
            "07-older-build.csv",
            "that of CICFlowMeter's 2017 build, and the model was trained on CICFlowMeter 4",
        ),
        ("30-zero-durations.ndjson", "all 150 durations are 0"),
    ],
)
def test_a_sensor_unlike_training_is_named_once(shared, name, expected):
    profiler, flows = Profiler(), read_flows(shared / "cases" / name)
    profiler.add(read_flows(shared / "cases/05-train.csv"))
    check = SensorCheck(profiler.profile)
    assert [expected in warning for warning in check.warnings(flows)] == ([True] if expected else [])
    assert check.warnings(flows) == []


def test_scoring_warns_once_enough_small_batches_have_come(tmp_path, caplog):
    flows = read(tmp_path, zeek(*[{"duration": 0, "missed_bytes": 9}] * 20))
    scorer = Scorer(rule_model().with_notes(profile={"binary": ["zeek.missed_bytes"]}))
    for _ in range(4):
        scorer.score(flows)
    assert [message.split(": ")[1][:22] for message in caplog.messages] == [
        "zeek.missed_bytes is 9",
        "all 60 durations are 0",
    ]
    assert len(take_inventory([flows] * 3).warnings) == 1
    assert take_inventory([read(tmp_path, zeek()), *[flows] * 3]).warnings == []


def test_training_rows_are_no_test_set_in_any_order_or_part():
    frame = pl.DataFrame({"size": [n * n for n in range(400)], "label": [0, 1] * 200})
    rows = TrainingRows()
    rows.add(replace(frame_flows(frame[:200]), source="train.csv"))
    for same in (frame[:200].reverse(), frame[50:150], frame):
        with pytest.raises(FedidsError, match=r"same rows as the training data train\.csv"):
            rows.check_held_out(frame_flows(same))
    rows.check_held_out(frame_flows(frame[150:]))


def test_the_public_sets_own_test_parts_pass(shared):
    rows = TrainingRows()
    rows.add(read_flows(shared / "data/nsl-kdd/KDDTrain+.txt.gz"))
    rows.check_held_out(read_flows(shared / "data/nsl-kdd/KDDTest+.txt.gz"))
    with pytest.raises(FedidsError, match="is no test set"):
        rows.check_held_out(read_flows(shared / "data/nsl-kdd/KDDTrain+.txt.gz"))

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedids.features.inputs import Feature, encode, features_of, spans, with_waves
from fedids.features.sequences import NO_FLOW, History, gather, recent_flows
from fedids.flows import COMMON
from fedids.learning.plan.statistics import signed_log


def test_addresses_times_ids_source_ports_and_labels_are_never_inputs():
    columns = {feature.column for feature in features_of(pl.DataFrame(schema={**COMMON, "row": pl.UInt64}))}
    assert {*COMMON, "row"} - columns == {"row", "start", "src_ip", "dst_ip", "src_port", "uid", "label"}


def test_a_flow_is_encoded_as_documented():
    table = pl.DataFrame(
        {
            "duration": [math.e - 1, None],
            "protocol": [17, 47],
            "dst_port": [22, None],
            "x.kind": ["Web", None],
        }
    )
    features = with_waves(features_of(table))
    inputs, where = signed_log(features).apply(encode(features, table)), spans(features)
    assert inputs[0, where["duration"]] == pytest.approx([1 / 8, math.sin(2)])
    assert inputs[0, where["protocol"]].tolist() == [0, 0, 1, 0]
    service = next(feature for feature in features if feature.name == "service")
    assert [service.values[n] for n in np.flatnonzero(inputs[0, where["service"]])] == ["ssh"]
    assert inputs[0, where["x.kind"]].sum() == 3
    assert not inputs[1].any()


@given(st.lists(st.text(max_size=5), min_size=1, max_size=8))
def test_a_categorys_inputs_do_not_depend_on_the_other_rows(values):
    feature = [Feature("x.kind", buckets=24)]
    together = encode(feature, pl.DataFrame({"x.kind": values}))
    assert np.array_equal(
        together, np.vstack([encode(feature, pl.DataFrame({"x.kind": [v]})) for v in values])
    )


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=5))
def test_no_finite_value_becomes_an_infinite_input(values):
    table = pl.DataFrame({"src_bytes": values})
    features = with_waves(features_of(table))
    assert np.isfinite(signed_log(features).apply(encode(features, table))).all()


def flows(arrivals):
    start = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=second) for _, second in arrivals]
    return pl.DataFrame(
        {"src_ip": [host for host, _ in arrivals], "start": start},
        {"src_ip": pl.String, "start": COMMON["start"]},
    )


def test_a_sequence_is_a_hosts_recent_flows_in_time_order():
    table = flows([("a", 5), ("b", 1), ("a", 3), (None, 4), ("a", 9), (None, 9)])
    none = NO_FLOW
    assert recent_flows(table, 3).tolist() == [
        [none, none, 0],
        [none, none, 1],
        [none, 0, 2],
        [none, none, 3],
        [2, 0, 4],
        [none, none, 5],
    ]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", None]), st.integers(0, 9)), min_size=1, max_size=30),
    st.integers(1, 7),
)
def test_streamed_sequences_equal_whole_ones(arrivals, batch):
    table, inputs = flows(arrivals), np.arange(1, len(arrivals) + 1, dtype=np.float32)[:, None]
    history = History(4)
    parts = [
        gather(*history.extend(table[n : n + batch], inputs[n : n + batch]))
        for n in range(0, len(inputs), batch)
    ]
    assert np.array_equal(np.concatenate(parts), gather(inputs, recent_flows(table, 4)))

import subprocess
import sys
from collections import defaultdict

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from fedids.core.bounds import BOUNDS
from fedids.features.context import DESCRIPTIONS, HostContext, context_inputs, with_context_columns
from fedids.features.keys import address_keys


def traffic(rows, hosts, seconds, seed=0):
    """Roughly in time order, as a sensor writes it."""
    random = np.random.default_rng(seed)
    start = 1.7e9 + np.linspace(0, seconds, rows) - random.exponential(40, rows)
    return pl.DataFrame(
        {
            "start": pl.Series((start * 1e6).astype(np.int64)).cast(pl.Datetime("us", "UTC")),
            "src_ip": random.integers(hosts, size=rows).astype(str),
            "dst_ip": random.integers(hosts, size=rows).astype(str),
            "dst_port": random.integers(3, size=rows, dtype=np.int32),
            "state": random.choice(["closed", "rejected", "unanswered", "reset"], rows),
        }
    )


def by_definition(table):
    """The features worked out row by row, with unlimited memory."""
    seen, contacts, novel = defaultdict(list), defaultdict(list), defaultdict(int)
    for start, src, dst, port, state in table.with_columns(pl.col("start").dt.epoch("us") / 1e6).rows():
        minute, hour = start // 60, start // 3600
        flow = {"src": src, "dst": dst, "port": port, "failed": state in ("rejected", "unanswered")}
        windows = []
        for key in (("src", src), ("dst", dst), ("pair", src, dst), ("port", src, port)):
            seen[key, minute].append(flow)
            windows.append((seen[key, minute], seen[key, minute - 1]))
        sent, received, pair, to_port = windows
        contacts[src, dst, port].insert(0, start)
        gaps = np.abs(np.diff(contacts[src, dst, port][:4]))
        novel[src, hour] += not (len(gaps) and gaps[0] <= 3600)
        yield {
            "host.src_flows": max(map(len, sent)),
            "host.src_hosts": max(len({f["dst"] for f in flows}) for flows in sent),
            "host.src_ports": max(len({f["port"] for f in flows}) for flows in sent),
            "host.src_failed": np.mean([f["failed"] for flows in sent for f in flows]),
            "host.src_new": max(novel[src, hour], novel[src, hour - 1]),
            "host.port_flows": max(map(len, to_port)),
            "host.pair_flows": max(map(len, pair)),
            "host.pair_gap": gaps[0] if len(gaps) else None,
            "host.pair_regularity": gaps.min() / gaps.max() if len(gaps) == 3 else None,
            "host.dst_flows": max(map(len, received)),
            "host.dst_sources": max(len({f["src"] for f in flows}) for flows in received),
            "host.dst_failed": np.mean([f["failed"] for flows in received for f in flows]),
        }


@pytest.mark.parametrize("seconds", [400, 20_000])
def test_values_follow_their_definitions(seconds):
    table = traffic(600, hosts=4, seconds=seconds)
    expected = pl.DataFrame(list(by_definition(table)), schema=dict.fromkeys(DESCRIPTIONS, pl.Float32))
    assert_frame_equal(HostContext().extend(table).select(list(DESCRIPTIONS)), expected, abs_tol=1e-4)


CROWDED = traffic(40_000, hosts=3000, seconds=300)


def with_slots(slots):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BOUNDS, "context_slots", slots)
        return HostContext()


def crowded():
    return with_slots(4096)


WHOLE = crowded().extend(CROWDED)


@pytest.mark.slow
@given(st.lists(st.integers(0, CROWDED.height), max_size=5))
def test_any_batching_gives_the_same_values_even_when_keys_evict_one_another(cuts):
    context, edges = crowded(), [0, *sorted(cuts), CROWDED.height]
    parts = [context.extend(CROWDED[edges[i] : edges[i + 1]]) for i in range(len(edges) - 1)]
    assert pl.concat(parts).equals(WHOLE)


def test_the_crowded_context_does_evict():
    assert not WHOLE.equals(HostContext().extend(CROWDED))


def test_a_restored_context_carries_on_exactly():
    first, second = crowded(), crowded()
    first.count(context_inputs(CROWDED[:25_000]))
    second.restore(first.snapshot())
    assert second.extend(CROWDED[25_000:]).equals(WHOLE[25_000:])


@pytest.mark.parametrize("microseconds", [0, 250_000_000_000_000_000, None])
def test_one_absurd_or_missing_time_leaves_other_flows_alone(microseconds):
    table = traffic(300, hosts=4, seconds=400)
    odd = table[100].with_columns(
        start=pl.lit(microseconds, pl.Int64).cast(table["start"].dtype), dst_port=pl.lit(9, pl.Int32)
    )
    extended = HostContext().extend(pl.concat([table[:100], odd, table[100:]]))
    assert pl.concat([extended[:100], extended[101:]]).equals(HostContext().extend(table))
    assert extended["host.src_flows"][100] == (None if microseconds is None else 1)


def test_columns_depend_on_what_the_format_has():
    table = traffic(5, hosts=2, seconds=1)
    assert HostContext().extend(table.drop("src_ip")).equals(table.drop("src_ip"))
    columns = HostContext().extend(table.drop("state", "dst_port")).columns
    assert set(DESCRIPTIONS) - set(columns) == {"host.src_failed", "host.dst_failed"}


def test_fewer_slots_count_too_little_at_worst_and_take_a_larger_snapshot(monkeypatch):
    table, large = traffic(600, hosts=20, seconds=400), HostContext()
    whole = large.extend(table)["host.src_flows"]
    monkeypatch.setattr(BOUNDS, "context_slots", 100)
    small = HostContext()
    counted = small.extend(table)["host.src_flows"]
    assert (counted <= whole).all()
    assert 0.5 < (counted == whole).mean() < 1
    small.restore(large.snapshot())
    assert 0 < len(dict(small.snapshot())["source.entries"]) <= 64


def test_values_from_given_keys_can_be_added_to_chosen_rows():
    table, rows = traffic(300, hosts=4, seconds=400), np.array([250, 0, 7])
    table = table.with_columns(src_ip=pl.when(pl.int_range(300) != 7).then("src_ip"))
    keys = address_keys(table["src_ip"])[0], address_keys(table["dst_ip"])[0]
    values = HostContext().values(table, keys)
    assert np.isnan(values[:, 7]).all()
    assert with_context_columns(table[rows], values[:, rows]).equals(HostContext().extend(table)[rows])


@pytest.mark.slow
def test_a_site_of_20_000_hosts_and_1_000_flows_a_second_rarely_loses_a_count():
    table = traffic(300_000, hosts=20_000, seconds=300)
    values, unbounded = HostContext().values(table), with_slots(1 << 21).values(table)
    assert np.isclose(values, unbounded, equal_nan=True).mean(axis=1).min() > 0.99


def test_a_small_log_has_a_small_snapshot():
    context = HostContext()
    context.extend(traffic(100, hosts=1000, seconds=400))
    assert sum(array.nbytes for _, array in context.snapshot()) <= 100 * 128


def test_a_snapshot_of_an_earlier_version_counts_as_empty():
    table, context = traffic(100, hosts=4, seconds=400), HostContext()
    context.restore(
        {"source.keys": np.ones(3, np.uint64), "source.values": np.ones((2, 3), np.uint64)}.items()
    )
    assert context.extend(table).equals(HostContext().extend(table))


@pytest.mark.slow
def test_numba_is_not_imported_until_a_context_is_computed():
    program = "import sys, fedids.models.scoring as s; s.HostContext(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

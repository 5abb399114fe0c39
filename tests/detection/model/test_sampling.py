import polars as pl
import pytest

from fedids.detection.incidents.periods import PERIOD
from fedids.detection.model.sampling import Sampler
from fedids.features.keys import row_keys
from tests.features.test_context import traffic


@pytest.mark.parametrize("size", [700, 5000])
@pytest.mark.parametrize("hosts", [3, 8, 500])
def test_any_batching_keeps_the_lowest_lots_of_each_source_and_period(hosts, size):
    table, sampler = traffic(5000, hosts, seconds=3000).with_row_index("row"), Sampler(100)
    for batch in table.iter_slices(size):
        sampler.add(batch)
    lots, period = (
        row_keys(table["start", "src_ip", "dst_ip", "row"]),
        pl.col("start").dt.epoch("s") // PERIOD,
    )
    place = pl.col("lot").rank("ordinal")
    expected = (
        table.with_columns(lot=lots, period=period)
        .filter(place.over("period", "src_ip") <= 16)
        .filter(place.over("period") <= 96)
    )
    assert sampler.table.drop("source").equals(expected)


def test_flows_without_times_or_sources_give_a_plain_sample():
    sampler = Sampler(100)
    sampler.add(pl.DataFrame({"row": []}, {"row": pl.UInt64}))
    sampler.add(pl.DataFrame({"row": range(20_000)}, {"row": pl.UInt64}))
    assert sampler.table.height == 64 * 96
    assert sampler.table["row"].mean() == pytest.approx(10_000, rel=0.03)

"""A sample of traffic in which no flood, busy host or busy hour outweighs the rest."""

import polars as pl

from fedids.detection.incidents.periods import PERIOD

_FLOWS_A_SOURCE = 16
_FLOWS_A_PERIOD = 96


class Sampler:
    """Keeps a few flows for each source and ten-minute period, over the last `periods` periods to arrive."""

    def __init__(self, periods: int) -> None:
        self._periods = periods
        self.table = pl.DataFrame()

    @property
    def periods(self) -> int:
        return self.table["period"].n_unique() if self.table.height else 0

    def add(self, table: pl.DataFrame) -> None:
        # The lot is a hash, so that the sample does not depend on batching. Flows without a time or a source
        # are dealt to made-up ones, which gives a plain random sample.
        marks = [name for name in ("start", "src_ip", "src_port", "dst_ip") if name in table.columns]
        table = table.with_columns(lot=table.select(*marks, "row").hash_rows())
        lot = pl.col("lot")
        period = pl.col("start").dt.epoch("s") // PERIOD if "start" in marks else pl.lit(None, pl.Int64)
        table = table.with_columns(
            period=period.fill_null((lot % 64).cast(pl.Int64)),
            source=pl.col("src_ip").hash() if "src_ip" in marks else lot,
        )
        table = pl.concat([self.table, detached(_thin(table))], how="diagonal_relaxed")
        latest = table["period"].unique(maintain_order=True).tail(self._periods)
        self.table = _thin(table.filter(pl.col("period").is_in(latest.implode()))).rechunk()


def detached(rows: pl.DataFrame) -> pl.DataFrame:
    """With their own copy of their text. Polars would keep a whole batch's text alive for one row of it."""
    return rows.with_columns(pl.col(pl.String) + "")


def _thin(table: pl.DataFrame) -> pl.DataFrame:
    place = pl.col("lot").rank("ordinal")
    kept = (
        table.select("lot", "period", "source")
        .with_row_index()
        .filter(place.over("period", "source") <= _FLOWS_A_SOURCE)
        .filter(place.over("period") <= _FLOWS_A_PERIOD)
    )
    return table[kept["index"]]

"""A sample of traffic in which no flood, busy host or busy hour outweighs the rest."""

import numpy as np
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
        from fedids.features.keys import row_keys  # Numba would slow every command's start

        # Each flow draws a lot, and the lowest lots are kept. It is a stable hash, so that the sample depends
        # on neither batching nor the version of Polars. Flows without a time or a source get made-up ones,
        # which gives a plain random sample.
        identity = [name for name in ("start", "src_ip", "src_port", "dst_ip") if name in table.columns]
        table = table.with_columns(lot=row_keys(table[[*identity, "row"]]))
        lot = pl.col("lot")
        period = pl.col("start").dt.epoch("s") // PERIOD if "start" in identity else pl.lit(None, pl.Int64)
        table = table.with_columns(period=period.fill_null((lot % 64).cast(pl.Int64)))
        table = table.with_columns(
            source=row_keys(table[["period", "src_ip" if "src_ip" in identity else "lot"]])
        )
        table = pl.concat([self.table, detached(_thin(table))], how="diagonal_relaxed")
        latest = table["period"].unique(maintain_order=True).tail(self._periods)
        self.table = _thin(table.filter(pl.col("period").is_in(latest.implode()))).rechunk()


def detached(rows: pl.DataFrame) -> pl.DataFrame:
    """Give rows their own copy of their text. Polars would keep a whole batch's text alive for one row."""
    return rows.with_columns(pl.col(pl.String) + "")


def _thin(table: pl.DataFrame) -> pl.DataFrame:
    """Keep the lowest lots of each `source`, which is a key of the period too, and then of each period."""
    from fedids.features.keys import distinct_values

    rows = np.argsort(table["lot"].to_numpy())
    for name, most in (("source", _FLOWS_A_SOURCE), ("period", _FLOWS_A_PERIOD)):
        _, groups = distinct_values(table[name])
        # Sorting a group and a place as one number brings each group's rows together, in their order.
        grouped = np.sort(groups[rows].astype(np.int64) << 32 | np.arange(len(rows)))
        kept = np.ones(len(rows), bool)
        kept[grouped[most:] & 0xFFFFFFFF] = grouped[most:] >> 32 != grouped[:-most] >> 32
        rows = rows[kept]
    return table[np.sort(rows)]

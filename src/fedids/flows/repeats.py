"""Cloud logs report packets between two machines from both. Only the first to report them counts."""

import polars as pl

from fedids.flows.pairing import ENDPOINTS, RECORDS_APART

# Each end reports by its own clock and interval, which is up to ten minutes long.
_SECONDS_APART = 600


class Repeats:
    def __init__(self) -> None:
        self._counted = pl.DataFrame(schema={"ends": pl.UInt64, "observer": pl.String, "time": pl.Int64})

    def among(self, records: pl.DataFrame) -> pl.Series:
        """Which of these records repeat what another `observer` has reported."""
        if "start" not in records or records.is_empty():
            return pl.repeat(False, records.height, eager=True)
        ends = pl.struct(name for name in ENDPOINTS if name in records).hash()
        new = records.select(ends=ends, observer="observer", time=pl.col("start").dt.epoch("s"))
        both = pl.concat([self._counted.filter(pl.col("ends").is_in(new["ends"].implode())), new])
        ordered = both.with_row_index().sort("ends", maintain_order=True)
        observer, time = pl.col("observer"), pl.col("time")
        begins = (pl.col("ends") != pl.col("ends").shift()) | (time.diff().abs() > _SECONDS_APART)
        first = observer.gather(pl.when(begins.fill_null(True)).then(pl.int_range(pl.len())).forward_fill())
        repeats = ordered.select("index", (observer != first).fill_null(False)).sort("index")["observer"]
        repeats = repeats.tail(new.height)
        self._counted = pl.concat([self._counted, new.filter(~repeats)]).tail(RECORDS_APART)
        return repeats

"""How many DNS queries and other connections each host had in each hour. It outlasts the contacts."""

from collections.abc import Mapping

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import HOUR, INBOUND
from fedids.detection.journal import Journal
from fedids.detection.store import Store

_COUNTS = ("flows", "logged", "others")
_SCHEMA: Mapping[str, pl.DataType] = {
    "source": pl.UInt64(),
    "hour": pl.Float64(),
    **dict.fromkeys(_COUNTS, pl.Int64()),
}


class Activity:
    def __init__(self, store: Store | None) -> None:
        self.journal = Journal(store, "activity", _SCHEMA)

    def add(self, contacts: pl.LazyFrame, lookups: pl.LazyFrame) -> None:
        dns, hour = (pl.col("dst_port") == ports.DNS).fill_null(False), pl.col("start") // HOUR
        parts = (
            contacts.remove(INBOUND).group_by("source", hour=hour).agg(flows=dns.sum(), others=(~dns).sum()),
            # A server looks up the names of its clients, too.
            contacts.filter("to_home", ~dns).group_by(source="target", hour=hour).agg(others=pl.len()),
            lookups.remove(INBOUND).group_by("source", hour=hour).agg(logged=pl.len()),
        )
        self.journal.append(_merged(pl.concat(parts, how="diagonal_relaxed")))
        if self.journal.height > BOUNDS.host_hours:
            self.journal.replace(
                _merged(self.journal.table.lazy()).top_k(BOUNDS.host_hours // 2, by=["hour", "flows"])
            )

    def between(self, first: float, last: float) -> pl.DataFrame:
        """With `queries`: a DNS log shows each query, where one flow may hold many."""
        hours = _merged(
            self.journal.table.lazy().filter(pl.col("hour").is_between(first // HOUR, last // HOUR))
        )
        return hours.with_columns(queries=pl.max_horizontal("flows", "logged"))


def _merged(counts: pl.LazyFrame) -> pl.DataFrame:
    return counts.group_by("source", "hour").agg(pl.col(_COUNTS).sum().cast(pl.Int64)).collect()

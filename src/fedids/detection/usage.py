"""Which of the site's hosts use each service, and since when. A service is a network, port and protocol."""

from collections.abc import Iterable, Mapping

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.groups import ODD
from fedids.detection.ingest.contacts import DAY, INBOUND
from fedids.detection.journal import Journal
from fedids.detection.limits import POPULAR
from fedids.detection.store import Store
from fedids.detection.vouches import Vouches

SERVICE = ("network", "dst_port", "protocol")
# The three as one number, which is null if any is.
SERVICE_KEY = pl.col("network") * pl.lit(ODD) + (pl.col("dst_port") * 256 + pl.col("protocol")).cast(
    pl.UInt64
)
USE_KEY = SERVICE_KEY * pl.lit(ODD) + pl.col("source")
_HOSTS_A_SERVICE = 32
_SCHEMA: Mapping[str, pl.DataType] = {
    "network": pl.UInt64(),
    "dst_port": pl.Int32(),
    "protocol": pl.Int32(),
    "source": pl.UInt64(),
    "first": pl.Float64(),
    "last": pl.Float64(),
    "suspect": pl.Boolean(),
}
_USE = (*SERVICE, "source")
_MERGED = (pl.col("first").min(), pl.col("last").max(), pl.col("suspect").any())


class Usage:
    """A use may have several rows in the journal, which readers merge. `vouches` is other sites' word."""

    def __init__(self, store: Store | None) -> None:
        self.journal = Journal(store, "usage", _SCHEMA)
        self.vouches = Vouches(store.folder if store else None)

    def add(self, contacts: pl.LazyFrame) -> None:
        start = pl.col("start")
        uses = (
            contacts.remove(INBOUND)
            .group_by(_USE)
            .agg(first=start.min(), last=start.max(), real=~pl.col("failed").all() | (pl.len() >= 5))
            .filter("real")
            .select(*_USE, "first", "last", suspect=False)
            .collect()
        )
        known = self.of(uses)
        same = uses.join(known, _USE, suffix="_known").filter(
            pl.col("first") >= pl.col("first_known"), pl.col("last") < pl.col("last_known") + DAY
        )
        self.journal.append(uses.join(same, _USE, "anti"))
        if self.journal.height > BOUNDS.uses:
            merged = self.journal.table.group_by(_USE).agg(_MERGED)
            merged = merged.filter(pl.col("first").rank("ordinal").over(SERVICE) <= _HOSTS_A_SERVICE)
            # What is used on more than one day is worth a month more than what was used once.
            lasting = (pl.col("last") - pl.col("first") >= DAY) | pl.col("suspect")
            self.journal.replace(merged.top_k(BOUNDS.uses * 2 // 3, by=pl.col("last") + lasting * 30 * DAY))

    def suspect(self, reported: Iterable[pl.DataFrame]) -> None:
        """These flows were reported, so going on for long must not make their service an established one."""
        contacts = pl.concat(flows[_USE] for flows in reported).rechunk()
        uses = self.of(contacts).filter(USE_KEY.is_in(contacts.select(USE_KEY).to_series().implode()))
        self.journal.append(uses.remove("suspect").with_columns(suspect=True))

    def of(self, services: pl.DataFrame) -> pl.DataFrame:
        return self.rows_of(services).group_by(_USE).agg(_MERGED)

    def rows_of(self, services: pl.DataFrame) -> pl.DataFrame:
        """Not merged."""
        return self.journal.table.filter(
            SERVICE_KEY.is_in(services.select(SERVICE_KEY).to_series().implode())
        )

    def popular(self) -> pl.DataFrame:
        users = self.journal.table.group_by(SERVICE).agg(pl.col("source").n_unique())
        return users.filter(pl.col("source") > POPULAR).drop("source")

"""Joins each DHCP lease to the host name that the device gave in its request."""

import polars as pl

_MOST_REQUESTS = 10_000


class Leases:
    """Remembers recent DHCP requests, since a server's acknowledgement often lacks the host name."""

    def __init__(self) -> None:
        self._requests: list[pl.DataFrame] = []

    def add(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows that give an address to a device. A row without an address is a request."""
        is_lease = pl.col("src_ip").is_not_null() & (pl.col("src_ip") != "0.0.0.0")
        rows = pl.concat([*self._requests, rows.drop_nulls("mac")])
        asked = pl.when(~is_lease).then("name").forward_fill().over("mac", "sensor")
        requests = rows.filter(~is_lease).drop_nulls("name")
        latest = requests.unique(["mac", "sensor"], keep="last", maintain_order=True)
        self._requests = [latest.tail(_MOST_REQUESTS)]
        return rows.with_columns(pl.coalesce("name", asked)).filter(is_lease)

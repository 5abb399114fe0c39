"""What some hosts asked of outside services more than once, by pair and then in order of time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from fedids.detection.groups import ODD, Array, Groups
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import OUTBOUND, UDP

_DESCRIBING = ("pair", "source", "target", "network", "dst_port", "protocol", "from_home")
# Where a log has ports, a flow without one is a fragment or the tail of another.
_WHOLE = pl.col("dst_port").is_not_null()


def calls_by_host(contacts: pl.DataFrame, shares: int) -> list[Array]:
    """The rows that may be calls, in shares that each hold all of their hosts'."""
    asked = pl.col("in_days") & OUTBOUND & ports.ASKS & ~ports.IS_ICMP & ~pl.col("ongoing")
    flags = contacts.select(asked=asked, whole=_WHOLE)
    if (whole := flags["asked"] & flags["whole"]).any():
        flags = flags.with_columns(asked=whole)
    rows = np.flatnonzero(flags["asked"].to_numpy())
    if shares == 1:
        return [rows]
    share = (contacts["source"].to_numpy().take(rows) * ODD >> np.uint64(32)).astype(np.uint32) % shares
    return [rows[share == number] for number in range(shares)]


class Calls:
    """Left out are ICMP, and what is regular at every host: housekeeping, and mail servers' retries.

    `rows` are places in the contacts, and `groups` divides them into `pairs`. A pair has its `number` there,
    its `flows`, how many `failed` or were `recognised`, whether any is `new`, its `first` and `last` time
    and the `span` between, and the `row` of its first call.
    """

    def __init__(self, contacts: pl.DataFrame, rows: Array) -> None:
        self._contacts, start = contacts, contacts["start"].to_numpy()
        rows = rows.take(np.argsort(start.take(rows), kind="stable"))
        order, groups = Groups.by(contacts["pair"].to_numpy().take(rows))
        pairs = contacts[_DESCRIBING][rows.take(order.take(groups.starts))].with_columns(flows=groups.sizes)
        # A client turns to TCP for a long answer from a server that it has asked over UDP.
        dns, ends = (
            pl.col("dst_port").eq_missing(ports.DNS),
            pl.col("source") * pl.lit(ODD) + pl.col("target"),
        )
        over_udp = dns & ends.is_in(ends.filter(dns, protocol=UDP).implode())
        regular = ports.HOUSEKEEPING | pl.col("dst_port").eq_missing(25) | over_udp
        pairs = pairs.with_row_index("number").filter(pl.col("flows") > 1, ~regular)
        kept, self.groups = groups.take(pairs["number"].to_numpy())
        self._turns = order.take(kept)
        self.rows = rows.take(self._turns)
        self.start = start.take(self.rows)
        first, last = self.start.take(self.groups.starts), self.start.take(self.groups.ends - 1)
        counts = {name: self.groups.count(self.column(name)) for name in ("failed", "recognised", "new")}
        figures = counts | {"new": counts["new"] > 0, "first": first, "last": last, "span": last - first}
        figures |= {"number": np.arange(pairs.height), "row": self.rows.take(self.groups.starts)}
        self.pairs = pairs.drop("number").hstack(pl.DataFrame(figures))

    def column(self, name: str, calls: Array | None = None) -> Array:
        """Of all the calls, or of those at these places in `rows`. A missing number is NaN."""
        return self._contacts[name].to_numpy().take(self.rows if calls is None else self.rows.take(calls))

    def of(self, pairs: pl.DataFrame) -> tuple[Array, Groups]:
        """The places in `rows` of these pairs' calls."""
        return self.groups.take(pairs["number"].to_numpy())

    def merged(self, pairs: pl.DataFrame, key: str) -> tuple[Array, Groups]:
        """The same, where neighbouring pairs with one value of `key` make one group, in order of time."""
        calls, groups = self.of(pairs)
        merged = Groups.runs(groups.spread(pairs[key].to_numpy()))
        turns = merged.spread(np.arange(len(merged)) << 32) | self._turns.take(calls)
        return calls.take(np.argsort(turns)), merged

    def contacts(self, calls: Array) -> pl.DataFrame:
        return self._contacts[self.rows.take(calls)]

    def each(self, pairs: pl.DataFrame) -> Iterator[tuple[dict[str, Any], pl.DataFrame]]:
        """The pairs, each with its `dst_ip` and its contacts."""
        calls, groups = self.of(pairs)
        contacts = self.contacts(calls)
        pairs = pairs.with_columns(contacts["dst_ip"].gather(groups.starts))
        for row, start in zip(pairs.iter_rows(named=True), groups.starts.tolist(), strict=True):
            yield row, contacts.slice(start, row["flows"])

"""The last days' contacts and DNS lookups, in bounded memory, for the detectors that look back."""

from collections.abc import Iterator, Mapping
from functools import partial
from operator import call

import numpy as np
import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.activity import Activity
from fedids.detection.eviction import latest_of_each_host, worth_keeping
from fedids.detection.groups import ODD, among, first_alike
from fedids.detection.ingest.contacts import CONTACTS, DAY, DURATION, HOUR
from fedids.detection.journal import Journal
from fedids.detection.roles import Roles
from fedids.detection.sharing import side_by_side
from fedids.detection.store import Store
from fedids.detection.traffic import LOOKS_BACK, Traffic
from fedids.detection.usage import Usage

_KEPT_DAYS = 8
# Serial numbers from here on are made from the connection itself, so that each report of it has the same.
_LONG = 1 << 63

LOOKUPS: Mapping[str, pl.DataType] = {
    **CONTACTS,
    **dict.fromkeys(["name", "query_type", "response"], pl.String()),
}
_COUNTED: Mapping[str, pl.DataType] = {"serial": pl.UInt64(), "family": pl.Categorical()}


class TrafficHistory:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._contacts = Journal(store, "contacts", CONTACTS)
        self._lookups = Journal(store, "lookups", LOOKUPS)
        self._counted = Journal(store, "counted", _COUNTED)
        self.usage, self._roles, self._activity = Usage(store), Roles(store), Activity(store)
        # How many serial numbers are given out, and how many rows of each table have been reviewed.
        saved: list[int] = (store.note("history") if store else None) or [0, 0, 0]
        self._serials, self._evicted = saved[0], False
        # A recovery may have dropped the tables.
        self._reviewed = [min(saved[1], self._contacts.height), min(saved[2], self._lookups.height)]

    @property
    def contacts(self) -> pl.DataFrame:
        return self._contacts.table

    @property
    def unreviewed(self) -> int:
        return int(self._contacts.height + self._lookups.height - sum(self._reviewed))

    def numbered(self, contacts: pl.DataFrame) -> pl.DataFrame:
        """With serial numbers that no other flow has."""
        first, self._serials = self._serials, self._serials + contacts.height
        counted = pl.int_range(first, self._serials, dtype=pl.UInt64)
        ends = pl.struct("pair", "src_port", pl.col("start").round(3))
        long = contacts.select(((DURATION >= HOUR) | pl.col("ongoing")).arg_true()).to_series()
        serials = pl.select(counted).to_series()
        if len(long):
            serials.scatter(long, contacts[long].select(ends.hash() | pl.lit(_LONG, pl.UInt64)).to_series())
        return contacts.with_columns(serial=serials)

    def add(self, contacts: pl.DataFrame) -> None:
        self._contacts.append(contacts.select(*CONTACTS).filter("unicast"))

    def add_lookups(self, lookups: pl.DataFrame) -> None:
        self._lookups.append(lookups.select(*LOOKUPS).filter("unicast"))

    def uncounted(self, flows: pl.DataFrame, *, just_read: bool) -> pl.Series:
        """For each `serial` and `family`, whether neither an incident nor an earlier row has counted it."""
        key = pl.col("serial") * pl.lit(ODD) + pl.col("family").to_physical()
        tables = [flows] if just_read else [self._counted.table, flows]
        keys = pl.concat(table.select(key) for table in tables).to_series().to_numpy()
        return pl.Series((first_alike(keys) == np.arange(len(keys)))[len(keys) - flows.height :])

    def count(self, flows: pl.DataFrame) -> None:
        self._counted.append(flows.select("serial", "family"))

    def review(self) -> Iterator[Traffic]:
        """The traffic as it stood at the end of each day that has new rows."""
        tables = [
            journal.compact().with_columns(new=pl.int_range(pl.len()) >= reviewed)
            for journal, reviewed in zip((self._contacts, self._lookups), self._reviewed, strict=True)
        ]
        start = pl.col("start")
        starts = pl.concat(table.lazy().filter("new").select(start) for table in tables)
        for day, first in starts.group_by(day=start // DAY).agg(start.min()).sort("day").collect().rows():
            window = start.is_between(first - LOOKS_BACK, (day + 1) * DAY, closed="left")
            contacts, lookups = (_marked(table, window, first) for table in tables)
            lookups = lookups.filter("in_days")
            traffic = Traffic(contacts, lookups, first, self.usage, self._roles, self._activity)
            new = [table.lazy().filter("new") for table in (contacts, lookups)]
            summaries = (
                partial(self.usage.add, new[0]),
                partial(self._activity.add, *(table.remove("ongoing") for table in new)),
                partial(self._roles.update, contacts.lazy().filter("in_day"), first),
            )
            side_by_side(call, summaries, traffic.threads)
            yield traffic

    def evict(self) -> None:
        """After a review, make room for more. Until `forget`, it is still known which flows were counted."""
        for journal, most in ((self._contacts, BOUNDS.contacts), (self._lookups, BOUNDS.lookups)):
            table = journal.table
            # The median, so that a stray date cannot make all the rest look old.
            now = table.select(pl.col("start").tail(1000).median().fill_null(0)).item()
            if (table["end"] < now - (_KEPT_DAYS + 1) * DAY).any():
                table = table.filter(pl.col("end") >= now - _KEPT_DAYS * DAY)
            if table.height > most and journal is self._contacts:
                table = worth_keeping(table, self.usage.popular(), now, most // 2)
            elif table.height > most:
                table = latest_of_each_host(table, most // 2)
            if table.height < journal.height:
                journal.replace(table)
                self._evicted = True
        self._reviewed = [self._contacts.height, self._lookups.height]

    def forget(self) -> None:
        if self._evicted or self._counted.height > 2 * BOUNDS.contacts:
            kept = pl.concat([self.contacts["serial"], self._lookups.table["serial"]]).to_numpy()
            counted = self._counted.table
            self._counted.replace(counted.filter(among(counted["serial"].to_numpy(), kept)))
        self._evicted = False

    def save(self) -> None:
        summaries = (self.usage.journal, self._roles.journal, self._activity.journal)
        for journal in (self._contacts, self._lookups, self._counted, *summaries):
            journal.save()
        if self._store:
            self._store.set_note("history", [self._serials, *self._reviewed])


def _marked(table: pl.DataFrame, window: pl.Expr, since: float) -> pl.DataFrame:
    """With the marks that `Traffic` describes. Filtering would copy the whole history for a few rows less."""
    table = table.with_columns(in_days=window)
    rows = table["in_days"].arg_true()
    return (table[rows[0] : rows[-1] + 1] if len(rows) else table.clear()).with_columns(
        new=pl.col("new") & pl.col("in_days") & (pl.col("start") >= since),
        in_day=pl.col("in_days") & (pl.col("end") >= since - DAY) & ~pl.col("ongoing"),
    )

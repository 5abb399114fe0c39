"""The last days' contacts and DNS lookups, in bounded memory, for the detectors that look back."""

from collections.abc import Iterator, Mapping

import polars as pl

from fedids.detection.contacts import CONTACTS, DAY, DURATION, HOUR, INBOUND
from fedids.detection.journal import Journal
from fedids.detection.store import Store
from fedids.detection.traffic import LOOKS_BACK, Traffic
from fedids.detection.usage import Usage

MOST_CONTACTS, MOST_LOOKUPS = 1_000_000, 300_000
_KEPT_DAYS = 8
_CONTACTS_A_SERVICE = 256
# Serial numbers from here on are made from the connection itself, so that each report of it has the same.
_LONG = 1 << 63

LOOKUPS: Mapping[str, pl.DataType] = {
    **CONTACTS,
    **dict.fromkeys(["name", "query_type", "response"], pl.String()),
}
_COUNTED: Mapping[str, pl.DataType] = {"serial": pl.UInt64(), "family": pl.Categorical()}


class History:
    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._contacts = Journal(store, "contacts", CONTACTS)
        self._lookups = Journal(store, "lookups", LOOKUPS)
        self._counted = Journal(store, "counted", _COUNTED)
        self.usage = Usage(store)
        # How many serial numbers are given out, and how many rows of each table have been reviewed.
        saved: list[int] = (store.note("history") if store else None) or [0, 0, 0]
        self._serials, self._reviewed = saved[0], saved[1:]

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
        ends = pl.struct("source", "target", "src_port", "dst_port", "protocol", pl.col("start").round(3))
        long = contacts.select(((DURATION >= HOUR) | pl.col("ongoing")).arg_true()).to_series()
        serials = pl.select(counted).to_series()
        if len(long):
            serials.scatter(long, contacts[long].select(ends.hash() | pl.lit(_LONG, pl.UInt64)).to_series())
        return contacts.with_columns(serial=serials)

    def add(self, contacts: pl.DataFrame) -> None:
        self._contacts.append(contacts.select(*CONTACTS))

    def add_lookups(self, lookups: pl.DataFrame) -> None:
        self._lookups.append(lookups.select(*LOOKUPS))

    def uncounted(self, flows: pl.DataFrame) -> pl.Series:
        """For each `serial` and `family`, whether no incident of that family has counted the flow yet."""
        known = self._counted.table.filter(pl.col("serial").is_in(flows["serial"].implode())).unique()
        found = flows.select("serial", pl.col("family").cast(pl.Categorical)).join(
            known.with_columns(counted=True), ["serial", "family"], "left", maintain_order="left"
        )
        return found["counted"].is_null()

    def count(self, flows: pl.DataFrame) -> None:
        self._counted.append(flows.select("serial", pl.col("family").cast(pl.Categorical)))

    def review(self) -> Iterator[Traffic]:
        """The traffic as it stood at the end of each day that has new rows."""
        contacts, lookups = (
            journal.table.with_columns(new=pl.int_range(pl.len()) >= reviewed)
            for journal, reviewed in zip((self._contacts, self._lookups), self._reviewed, strict=True)
        )
        starts = pl.concat([table.filter("new").select("start") for table in (contacts, lookups)])
        days = starts.group_by(day=pl.col("start") // DAY).agg(pl.col("start").min()).sort("day")
        start = pl.col("start")
        for day, first in days.iter_rows():
            window = start.is_between(first - LOOKS_BACK, (day + 1) * DAY, closed="left") & pl.col("unicast")
            today = [
                table.filter(window).with_columns(pl.col("new") & (start >= first))
                for table in (contacts, lookups)
            ]
            self.usage.add(today[0].filter("new"))
            yield Traffic(today[0], today[1], first, self.usage)

    def forget(self) -> None:
        """After a review, make room for more."""
        before = self._contacts.height + self._lookups.height
        for journal, most in ((self._contacts, MOST_CONTACTS), (self._lookups, MOST_LOOKUPS)):
            table = journal.table
            # The median, so that a stray date cannot make all the rest look old.
            now = table["start"].tail(1000).median()
            if table.select(pl.col("end").min() < pl.lit(now, pl.Float64) - (_KEPT_DAYS + 1) * DAY).item():
                table = table.filter(pl.col("end") >= pl.lit(now) - _KEPT_DAYS * DAY)
            if table.height > most:
                table = (
                    self._worth_keeping(table, most * 2 // 3)
                    if journal is self._contacts
                    else _latest(table, most * 2 // 3)
                )
            if table.height < journal.height:
                journal.replace(table)
        if self._contacts.height + self._lookups.height < before or self._counted.height > 2 * MOST_CONTACTS:
            kept = pl.concat([self.contacts["serial"], self._lookups.table["serial"]])
            self._counted.replace(self._counted.table.filter(pl.col("serial").is_in(kept.implode())))
        self._reviewed = [self._contacts.height, self._lookups.height]

    def _worth_keeping(self, contacts: pl.DataFrame, most: int) -> pl.DataFrame:
        """The rows that a slow behaviour may still need. No one host or service can crowd out the others."""
        service = pl.struct("source", "target", "dst_port", "protocol").hash()
        worth = (
            self.usage.with_popular(
                contacts.select(
                    "start",
                    "source",
                    "target",
                    "network",
                    "dst_port",
                    "protocol",
                    "failed",
                    "from_home",
                    "to_home",
                )
            )
            .with_row_index()
            .with_columns(service=service)
            .with_columns(
                later=pl.int_range(pl.len(), 0, -1).over("service"),
                repeated=(pl.col("start").max() - pl.col("start").min()).over("service") >= HOUR / 6,
            )
            .with_columns(
                tier=pl.when((pl.col("later") > _CONTACTS_A_SERVICE) | (pl.col("popular") & ~INBOUND))
                .then(3)
                .when(INBOUND & ~pl.col("repeated"))
                .then(2)
                .when(pl.col("repeated") | pl.col("failed"))
                .then(0)
                .otherwise(1)
            )
            .with_columns(age=pl.int_range(pl.len(), 0, -1).over("source", "tier"))
        )
        # Each tier is worth a quarter of the one before it, so that none is starved.
        kept = worth.bottom_k(
            most,
            by=[
                pl.col("age") * pl.lit(4).pow("tier") * pl.when(INBOUND).then(16).otherwise(1),
                -pl.col("start"),
            ],
        )
        return contacts[kept["index"].sort()]

    def save(self) -> None:
        for journal in (self._contacts, self._lookups, self._counted, self.usage.journal):
            journal.save()
        if self._store:
            self._store.set_note("history", [self._serials, *self._reviewed])


def _latest(lookups: pl.DataFrame, most: int) -> pl.DataFrame:
    """The latest lookups of each host, so that a busy resolver cannot crowd out the others."""
    aged = lookups.select(age=pl.int_range(pl.len(), 0, -1).over("source")).with_row_index()
    return lookups[aged.bottom_k(most, by="age")["index"].sort()]

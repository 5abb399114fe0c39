"""Cells to flows, whether the cells were cut from text or came in a data frame."""

import logging
from collections.abc import Callable
from dataclasses import replace

import polars as pl

from fedids.flows.format import Format
from fedids.flows.mapping import Mapper
from fedids.flows.names.reader import NameReader
from fedids.flows.pairing import Pairer
from fedids.flows.record import Flows, ReadOptions, Tally
from fedids.flows.shapes.shape import Cells, Header, Needs, Shape, all_needs

_log = logging.getLogger("fedids")


class Assembler:
    """Keeps count of positions, and of the records that wait for replies."""

    def __init__(
        self, format: Format, header: Header, options: ReadOptions, source: str, separator: str = ","
    ) -> None:
        self.source, self._options = source, options
        self.rows = self._records = 0
        self._pairer: Pairer | None = None
        self._names = NameReader()
        self._warned: set[str] = set()
        self.change_header(format, header, separator)

    def change_header(self, format: Format, header: Header, separator: str) -> None:
        header = replace(header, title=header.title or self.source.rpartition("/")[2])
        self.format, self.mapper = format, Mapper(format, header, self._options, separator)
        self._edition = format.edition(header) if format.edition else None
        self._warning = format.warning(header) if format.warning else None
        records = format.names(self.mapper.header) if format.names and self._options.activity else ()
        self._names.expect(records, self.mapper.header)
        if not self.rows:
            self._pairer = (
                Pairer(format.client) if {"src_flags", "phase"} & self.mapper.columns.keys() else None
            )
        self._no_cells = header.sample.clear()
        self._none: pl.DataFrame | None = None
        if self._pairer:
            self.add(Cells.sound(self._no_cells))

    @property
    def held(self) -> int:
        return self._pairer.held if self._pairer else 0

    def reads(self, key: str) -> bool:
        """Whether a flow's values or a name come from this cell. A label does not count."""
        return key in self.mapper.measured or self._names.reads(key)

    def add_lines(self, shape: Shape, lines: bytes) -> Flows:
        return self.add(shape.cut(lines, self._needs), lambda: shape.cut(lines, self._needs))

    @property
    def _needs(self) -> Needs:
        return all_needs([self.mapper.needs, self._names.needs])

    def add(self, cells: Cells, cut_again: Callable[[], Cells] | None = None) -> Flows:
        """`cut_again` gives the same records with the cells that the names have come to need."""
        cells = self.mapper.respell(cells)
        mapped = self.mapper.map(cells, self._records)
        self.rows += mapped.tally.rows
        self._records += mapped.tally.rows + mapped.tally.rejected
        if mapped.tally.rows and self._warning:
            self._warn("format", self._warning)
        if mapped.unreadable:
            self._warn("cells", f"{'; '.join(mapped.unreadable[:3])}. Such values count as missing.")
        flows = self._flows(self._pairer.add(mapped.table) if self._pairer else mapped.table, mapped.tally)
        self._none = flows.table.clear()
        found = self._names.find(cells, self.mapper.spelling)
        if cut_again and not all(key in cells.table for key in self._names.needs):
            cells = self.mapper.respell(cut_again())
            found = self._names.find(cells, self.mapper.spelling)
        names = self._names.add(cells, found, self.mapper.spelling)
        records = None if flows.records is None else mapped.table
        return replace(flows, names=names, ongoing=mapped.ongoing, records=records)

    def reject(self, why: str) -> Flows:
        """Count a record that could not even be cut into cells."""
        return self.add(Cells(self._no_cells, pl.Series([why])))

    def flush(self) -> Flows:
        return replace(self.give_up(self._records), names=self._names.flush())

    def give_up(self, row: int) -> Flows:
        if self._pairer:
            return self._flows(self._pairer.release(row), Tally())
        return (
            self.add(Cells.sound(self._no_cells)) if self._none is None else self._flows(self._none, Tally())
        )

    @property
    def waiting(self) -> pl.DataFrame | None:
        return self._pairer.waiting if self._pairer else None

    def resume(self, waiting: pl.DataFrame) -> None:
        if waiting.height:
            self._pairer = Pairer(self.format.client, waiting)
            last = waiting.select(pl.max_horizontal(pl.max("row"), pl.col("reply").list.max().max())).item()
            self.rows, self._records = self.rows + waiting.height, max(self._records, last + 1)

    def _flows(self, table: pl.DataFrame, tally: Tally) -> Flows:
        flows = Flows(table, self.format.name, self.source, tally, edition=self._edition)
        if "reply" not in table:
            return flows
        replies = table.select("row", "reply").explode("reply").drop_nulls()
        return replace(
            flows,
            table=table.drop("reply"),
            tally=replace(tally, rows=table.height),
            replies=replies,
            records=table.select("row").clear() if self._options.activity else None,
        )

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            _log.warning("%s: %s", self.source, message)

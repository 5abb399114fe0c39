"""Turns batches of cells into `Flows`, whether the cells were cut from text or came in a data frame."""

import logging
from collections.abc import Callable
from dataclasses import replace

import polars as pl

from fedids.flows.connections import Connections
from fedids.flows.converter import Converter
from fedids.flows.format import Format
from fedids.flows.names.reader import NameReader
from fedids.flows.record import Flows, ReadOptions
from fedids.flows.shapes.shape import Cells, Header, Needs, Shape, all_needs

_log = logging.getLogger("fedids")


class Assembler:
    """The assembler of one input. It converts cells, reads names and numbers the rows.

    It also joins records into connections, unless `ReadOptions.as_logged` is set.
    """

    def __init__(
        self, format: Format, header: Header, options: ReadOptions, source: str, separator: str = ","
    ) -> None:
        self.source, self._options = source, options
        self.rows = self._records = 0
        self._connections = None if options.as_logged else Connections(options.activity)
        self._names = NameReader()
        self._warned: set[str] = set()
        self.change_header(format, header, separator)

    def change_header(self, format: Format, header: Header, separator: str) -> None:
        header = replace(header, title=header.title or self.source.rpartition("/")[2])
        self.format, self.converter = format, Converter(format, header, self._options, separator)
        self._variant = format.variant(header) if format.variant else None
        self._warning = format.warning(header) if format.warning else None
        records = format.names(self.converter.header) if format.names and self._options.activity else ()
        self._names.expect(records, self.converter.header)
        self._no_cells = header.sample.clear()
        self._none: Flows | None = None

    @property
    def held(self) -> int:
        return self._connections.held if self._connections else 0

    def reads(self, key: str) -> bool:
        """Return whether a flow's values or a name come from this column. Labels do not count."""
        return key in self.converter.measured or self._names.reads(key)

    def add_lines(self, shape: Shape, lines: bytes) -> Flows:
        return self.add(shape.cut(lines, self._needs), lambda: shape.cut(lines, self._needs))

    @property
    def _needs(self) -> Needs:
        return all_needs([self.converter.needs, self._names.needs])

    def add(self, cells: Cells, cut_again: Callable[[], Cells] | None = None) -> Flows:
        """Return the flows and names in `cells`.

        The first record of a new kind may show that further columns are needed for its names. Then
        `cut_again` is called, and must return the same records with those columns.
        """
        cells = self.converter.derive(cells)
        converted = self.converter.convert(cells, self._records)
        self.rows += converted.counts.rows
        self._records += converted.counts.rows + converted.counts.rejected
        if converted.counts.rows and self._warning:
            self._warn("format", self._warning)
        if converted.unreadable:
            self._warn("cells", f"{'; '.join(converted.unreadable[:3])}. Such values count as missing.")
        flows = Flows(converted.table, self.format.name, self.source, converted.counts, variant=self._variant)
        flows = replace(flows, ongoing=converted.ongoing)
        flows = self._connections.add(flows) if self._connections else flows
        self._none = flows.emptied()
        found = self._names.find(cells, self.converter.locale)
        if cut_again and not all(key in cells.table for key in self._names.needs):
            cells = self.converter.derive(cut_again())
            found = self._names.find(cells, self.converter.locale)
        names = self._names.add(cells, found, self.converter.locale)
        return replace(flows, names=names)

    def reject(self, why: str) -> Flows:
        """Count a record that could not even be cut into cells."""
        return self.add(Cells(self._no_cells, pl.Series([why])))

    def flush(self) -> Flows:
        """Return the connections and DNS queries that are still waiting, as at the end of the input."""
        flows = self._joined(self._connections.flush() if self._connections else [])
        return replace(flows, names=self._names.flush())

    def overdue(self) -> Flows:
        """Return the connections of a live input that have waited long enough.

        Call this about once a second.
        """
        return self._joined(self._connections.overdue() if self._connections else [])

    def _joined(self, batches: list[Flows]) -> Flows:
        """Return the only batch, or an empty one. One input is one log, so it never has several."""
        return batches[0] if batches else self._none or self.add(Cells.all_valid(self._no_cells))

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            _log.warning("%s: %s", self.source, message)

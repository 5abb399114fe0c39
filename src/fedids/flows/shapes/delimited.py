"""Cuts the lines of CSV and similar tables into cells."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from fedids.flows.shapes.lines import count_byte, line_ends, lines_of, parse_around_faults
from fedids.flows.shapes.shape import EMPTY, Cells, Header, Needs

_LINES_IN_CELL = 20
_MOST_RAGGED = 0.05
_TOTALS = ["Total", "TOTAL", "total", "Totals", "Grand Total", "Sum", "SUM"]


@dataclass(frozen=True)
class Delimited:
    header: Header
    separator: str
    quote: str | None = '"'
    notes: str | None = None
    """A pattern for lines that are not records, such as a footer."""

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells:
        """Cut the lines into cells of text.

        If all lines are regular, numeric columns are read as numbers at once.
        """
        numeric = {key for key, is_number in (needs or {}).items() if is_number}
        cells = self._cut_regular(lines, numeric) or self._cut_around_ragged(lines, numeric)
        return self._without_fillers(cells or self._cut_carefully(lines))

    def expecting(self, fields: Sequence[str], notes: str | None) -> Self:
        return replace(self, notes=notes or self.notes)

    def _number_types(self, numeric: Collection[str]) -> list[Mapping[str, type[pl.DataType]]]:
        """Return the types as which to read the numeric columns, in the order in which they are tried."""
        return [dict.fromkeys(numeric, pl.Float64)]

    def _read(self, chunk: bytes, types: Mapping[str, type[pl.DataType]] | None = None) -> pl.DataFrame:
        # A first line of our own keeps Polars from taking text for compressed data or skipping blank lines.
        # It costs a copy, which a chunk can do without if it starts with a digit and a whole record.
        first = chunk[: chunk.find(b"\n") + 1]
        plain = (
            first[:1].isdigit()
            and b'"' not in first
            and first.count(self.separator.encode()) + 1 == len(self.header.written)
        )
        return pl.read_csv(
            chunk if plain else self.separator.join(self.header.written).encode() + b"\n" + chunk,
            has_header=not plain,
            schema={key: (types or {}).get(key, pl.String) for key in self.header.written},
            separator=self.separator,
            quote_char=self.quote,
            null_values=EMPTY[1],
            encoding="utf8" if chunk.isascii() else "utf8-lossy",
        ).rechunk()  # otherwise each later step would rechunk it again

    def _cut_regular(self, chunk: bytes, numeric: Collection[str]) -> Cells | None:
        if self._is_quoted(chunk):
            return None
        for types in self._number_types(numeric):
            with suppress(pl.exceptions.PolarsError):
                table = self._read(chunk, types)
                break
        else:
            return None
        # Polars refuses a line with too many cells, so if the total is right, none has too few.
        if count_byte(chunk, self.separator) != table.height * (table.width - 1):
            return None
        padded = b" " in chunk or (self.separator != "\t" and b"\t" in chunk)
        return replace(Cells.all_valid(table), trimmed=not padded)

    def _cut_around_ragged(self, chunk: bytes, numeric: Collection[str]) -> Cells | None:
        """Cut a large chunk in which a few lines have the wrong number of cells.

        Only those take the slow path.
        """
        if self._is_quoted(chunk) or len(self.separator.encode()) > 1:
            return None
        ends, separators = line_ends(chunk, self.separator)
        ragged = np.flatnonzero(separators != len(self.header.written) - 1)
        if not 0 < len(ragged) <= _MOST_RAGGED * len(ends):
            return None
        starts, view = np.concatenate([[0], ends]), memoryview(chunk)
        edges = [0, *np.column_stack([starts[ragged], ends[ragged]]).ravel().tolist(), len(chunk)]
        runs = [view[begin:end] for begin, end in pairwise(edges)]
        faults = self._cut_carefully(b"".join(runs[1::2])).faults
        if faults.count() != len(ragged) or not (cells := self._cut_regular(b"".join(runs[::2]), numeric)):
            return None
        return replace(cells, faults=faults.clear(len(ends)).scatter(ragged, faults))

    def _is_quoted(self, chunk: bytes) -> bool:
        return bool(self.quote and self.quote.encode() in chunk)

    def _cut_carefully(self, chunk: bytes) -> Cells:
        separator, width = re.escape(self.separator), len(self.header.written)
        quote = self.quote if self._is_quoted(chunk) else None
        lines = lines_of(chunk)
        if quote and (lines.str.count_matches(quote, literal=True) % 2 == 1).any():
            lines = lines_of(_without_breaks_in_cells(chunk, separator, quote))
        if self.notes:
            lines = lines.filter(~lines.str.contains(self.notes))
        bare, misquoted, line = pl.first(), pl.lit(False), pl.first()
        if quote:
            lines = lines.str.replace_all(f"({separator}) +{quote}", f"${{1}}{quote}")
            cell = f"({quote}([^{quote}]|{quote}{quote})*{quote}|[^{quote}{separator}]*)"
            misquoted = ~line.str.contains(f"^({cell}{separator})*{cell}$")
            bare = line.str.replace_all(f"{quote}[^{quote}]*{quote}", "")
        count = bare.str.count_matches(self.separator, literal=True) + 1
        # Some tools end every record with a separator, but not the header.
        spare = (count == width + 1) & line.str.ends_with(self.separator)
        fault = (
            pl.when(line.str.contains(rf"^[\s\x1a\"{separator}]*$"))
            .then(pl.lit("blank row"))
            .when(misquoted)
            .then(pl.lit("misplaced quote"))
            .when(count < width)
            .then(pl.lit("too few fields"))
            .when((count > width) & ~spare)
            .then(pl.lit("too many fields"))
        )
        checked = lines.to_frame().select(
            line=pl.when(spare).then(line.str.strip_suffix(self.separator)).otherwise(line), fault=fault
        )
        return parse_around_faults(checked["line"], checked["fault"], self._read, "misplaced quote")

    def _without_fillers(self, cells: Cells) -> Cells:
        """Reject rows of empty cells, headers repeated where files were joined, and a
        spreadsheet's totals.
        """
        table = cells.table
        if table.is_empty() or (table.dtypes[0] != pl.String and not table.to_series().has_nulls()):
            return cells
        named = [(key, name) for key, name in self.header.written.items() if name][-2:]
        repeated = pl.lit(False)
        if all(dtype == pl.String for dtype in table.dtypes):
            repeated = pl.all_horizontal(pl.col(k).str.strip_chars('\ufeff" ') == name for k, name in named)
        blank = pl.all_horizontal(pl.all().is_null()) if all(c.has_nulls() for c in table) else False
        fault = pl.when(blank).then(pl.lit("blank row")).when(repeated).then(pl.lit("repeated header"))
        if table.dtypes[0] == pl.String and any(values.has_nulls() for values in table):
            total = pl.first().is_in(_TOTALS)
            if table.select(total.any()).item():
                fault = fault.when(total & pl.any_horizontal(pl.all().is_null())).then(
                    pl.lit("row of totals")
                )
        found = table.select(fault).to_series()
        if found.null_count() == len(found):
            return cells
        faults = cells.faults.clone().scatter(cells.faults.is_null().arg_true(), found)
        return Cells(table.filter(found.is_null()), faults, cells.trimmed)


def _without_breaks_in_cells(chunk: bytes, separator: str, quote: str) -> bytes:
    """Replace the line breaks inside quoted cells by spaces.

    A cell may span only a few lines, so that a stray quote cannot swallow the rest of a file.
    """
    part = f"(?:[^{quote}\n]|{quote}{quote})*+"
    text = f"{part}(?:\n{part}){{0,{_LINES_IN_CELL}}}+"
    cell = f"(?m)(?<![^{separator}\n]){quote}{text}{quote}(?={separator}|\r?$)"
    return re.sub(cell.encode(), lambda found: found[0].replace(b"\r", b"").replace(b"\n", b" "), chunk)

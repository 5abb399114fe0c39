"""CSV and its relatives: finding the header, and cutting lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import polars as pl

from fedids.flows.cells import EMPTY
from fedids.flows.format import Format, Header, NotFlowsError
from fedids.flows.limits import check_columns
from fedids.flows.lines import count_byte, lines_of, parse_around_faults
from fedids.flows.mapping import Cells

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 100
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_ARFF_ATTRIBUTE = re.compile(rb"(?im)^@attribute\s+(?:'([^']*)'|\"([^\"]*)\"|(\S+))")
_ARFF_DATA = re.compile(rb"(?im)^@data[ \t\r]*\n")


@dataclass(frozen=True)
class Delimited:
    header: Header
    separator: str
    preamble: bytes
    """All that comes before the first record."""
    quote: str | None = '"'
    notes: str | None = None
    """A pattern for lines that are no records."""

    def cut(self, chunk: bytes, numeric: Collection[str] = ()) -> Cells:
        """Cells as text. In a chunk without surprises, the `numeric` columns come as numbers at once."""
        return self._without_fillers(self._cut_regular(chunk, numeric) or self._cut_carefully(chunk))

    def _read(self, chunk: bytes, numeric: Collection[str] = ()) -> pl.DataFrame:
        # A first line of our own fixes the width, and keeps Polars from taking text for compressed data.
        return pl.read_csv(
            self.separator.join(self.header.written).encode() + b"\n" + chunk,
            schema={key: pl.Float64 if key in numeric else pl.String for key in self.header.written},
            separator=self.separator,
            quote_char=self.quote,
            null_values=EMPTY[1],
            encoding="utf8" if chunk.isascii() else "utf8-lossy",
        )

    def _cut_regular(self, chunk: bytes, numeric: Collection[str]) -> Cells | None:
        if self.notes or (self.quote and self.quote.encode() in chunk):
            return None
        try:
            table = self._read(chunk, numeric)
        except pl.exceptions.PolarsError:
            return None
        # Polars refuses a line with too many cells, so if the total is right, none has too few.
        if count_byte(chunk, self.separator) != table.height * (table.width - 1):
            return None
        padded = b" " in chunk or (self.separator != "\t" and b"\t" in chunk)
        return replace(Cells.sound(table), trimmed=not padded)

    def _cut_carefully(self, chunk: bytes) -> Cells:
        lines, line = lines_of(chunk), pl.first()
        if self.notes:
            lines = lines.filter(~lines.str.contains(self.notes))
        separator, width = re.escape(self.separator), len(self.header.written)
        bare = line
        if self.quote:
            bare = line.str.replace_all(f"{self.quote}[^{self.quote}]*{self.quote}", "")
        count = bare.str.count_matches(self.separator, literal=True) + 1
        # Some tools end every record with a separator, but not the header.
        spare = (count == width + 1) & line.str.ends_with(self.separator)
        fault = (
            pl.when(line.str.contains(rf"^[\s\x1a\"{separator}]*$"))
            .then(pl.lit("blank row"))
            .when(bare.str.contains(self.quote, literal=True) if self.quote else False)
            .then(pl.lit("unclosed quote"))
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
        """Rows of empty cells, and headers repeated where files were joined."""
        table = cells.table
        named = [(key, name) for key, name in self.header.written.items() if name][-2:]
        repeated = pl.lit(False)
        if all(dtype == pl.String for dtype in table.dtypes):
            repeated = pl.all_horizontal(pl.col(k).str.strip_chars('\ufeff" ') == name for k, name in named)
        blank = pl.all_horizontal(pl.all().is_null()) if all(c.has_nulls() for c in table) else False
        fault = pl.when(blank).then(pl.lit("blank row")).when(repeated).then(pl.lit("repeated header"))
        found = table.select(fault).to_series()
        if found.null_count() == len(found):
            return cells
        faults = cells.faults.clone().scatter(cells.faults.is_null().arg_true(), found)
        return Cells(table.filter(found.is_null()), faults, cells.trimmed)


def find_delimited(head: bytes, formats: Sequence[Format]) -> Delimited:
    """The layout of a table that starts with `head`. A title or notes may stand above the header."""
    if (data := _ARFF_DATA.search(head)) and (attributes := _ARFF_ATTRIBUTE.findall(head, 0, data.start())):
        names = [b"".join(spellings).decode(errors="replace") for spellings in attributes]
        return _layout(names, ",", head[: data.end()], formats, quote="'", notes="^%")
    lines = head.split(b"\n", _HEADER_WITHIN_LINES)[:-1]
    texts = [line.decode("utf-8-sig", errors="replace").rstrip("\r") for line in lines]
    rows = {separator: [_cells(text, separator) for text in texts] for separator in _SEPARATORS}
    starts = [0]
    for line in lines:
        starts.append(starts[-1] + len(line) + 1)
    for number in range(len(lines)):
        for separator in _SEPARATORS:
            row = rows[separator][number]
            if len(row) < 2:
                continue
            check_columns(len(row))
            if any(format.recognises(Header.of(row)) for format in formats):
                return _layout(row, separator, head[: starts[number + 1]], formats)
            for format in formats:
                if format.unnamed and (unnamed := format.unnamed([cell.strip() for cell in row])):
                    return _layout(unnamed, separator, head[: starts[number]], formats)
    separator, number = _plain_header(rows)
    return _layout(rows[separator][number], separator, head[: starts[number + 1]], formats)


def _layout(
    names: Sequence[str],
    separator: str,
    preamble: bytes,
    formats: Sequence[Format],
    quote: str = '"',
    notes: str | None = None,
) -> Delimited:
    check_columns(len(names))
    layout = Delimited(Header.of(names), separator, preamble, quote, notes)
    footers = (f.footer for f in formats if f.footer and f.recognises(layout.header))
    return replace(layout, notes=next(footers, notes))


def _cells(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=separator), [])
    except csv.Error:
        return []


def _plain_header(rows: dict[str, list[list[str]]]) -> tuple[str, int]:
    """The separator that cuts most lines alike, and the first line of that width that is mostly filled."""
    candidates = []
    for separator, table in rows.items():
        widths = Counter(len(row) for row in table if len(row) > 1 and any(row))
        if widths:
            count, width = max((count, width) for width, count in widths.items())
            candidates.append((count, width, separator))
    if not candidates:
        raise NotFlowsError(
            "this is not a flow log or a table: no line has comma-, tab- or semicolon-separated cells."
        )
    _, width, separator = max(candidates)
    table = rows[separator]
    filled = [sum(bool(cell.strip()) for cell in row) for row in table]
    enough = max(2, (max(filled) + 1) // 2)
    for number, row in enumerate(table):
        fits = len(row) == width or (len(row) == width - 1 and not table[-1][-1:] > [""])
        if fits and filled[number] >= enough:
            names = [cell.strip() for cell in row]
            counting = names[:-1] == [str(position) for position in range(len(names) - 1)]
            if not counting and 2 * sum(bool(_NUMBER.fullmatch(name)) for name in names) >= len(names):
                break
            return separator, number
    raise NotFlowsError(
        "this is no known flow format, and it has no header. Add a first line that names the columns."
    )

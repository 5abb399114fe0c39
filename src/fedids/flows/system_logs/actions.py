"""The table of actions that every reader of a system log returns, and the helpers that the readers share."""

from collections.abc import Callable

import polars as pl

from fedids.flows.record import ACTIONS, ReadOptions
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.lines import lines_of
from fedids.flows.values.cells import shortened

FAULT = "fault"
"""The name of the column that says why a line is unusable. It is null for a valid line."""
ADDRESS = r"(?:\d{1,3}\.){3}\d{1,3}|[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{1,40}"
# Regular expressions are several times as fast where they need not tell the characters of Unicode apart.
WORD = r"[!-~]+"

Reader = Callable[[bytes, ReadOptions], pl.DataFrame]
"""A function that turns whole lines into a table made by `rows_of`. Other programs' lines give no row."""


def rows_of(table: pl.DataFrame) -> pl.DataFrame:
    """Return the table with exactly the columns `line`, those of `ACTIONS`, and `FAULT`."""
    schema = {"line": pl.UInt32(), **ACTIONS, FAULT: pl.String()}
    return table.select(
        (
            pl.col(name).cast(kind, strict=False) if name in table else pl.repeat(None, pl.len(), dtype=kind)
        ).alias(name)
        for name, kind in schema.items()
    )


def faults_of(lines: pl.DataFrame, why: str) -> pl.DataFrame:
    return rows_of(lines.select("line").with_columns(pl.lit(why).alias(FAULT)))


def in_line_order(*parts: pl.DataFrame) -> pl.DataFrame:
    filled = [part for part in parts if part.height]
    return pl.concat(filled).sort("line", maintain_order=True) if filled[1:] else (filled or parts)[0]


def valid_actions(rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return the usable actions among a reader's rows, and the number of other rows by cause."""
    faults = rows.select(
        pl.coalesce(FAULT, pl.when(pl.col("start").is_null()).then(pl.lit("unreadable time")))
    )
    reasons = dict(faults[FAULT].drop_nulls().value_counts().rows())
    return rows.filter(faults[FAULT].is_null()).select(*ACTIONS), reasons


def by_value(values: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert each distinct text once. A log repeats its times, addresses and pages."""
    distinct = values.unique()
    if 2 * len(distinct) > len(values):
        return convert(values).alias(values.name)
    converted = convert(distinct)
    return values.replace_strict(distinct, converted, default=None, return_dtype=converted.dtype)


def addresses_in(texts: pl.Series) -> pl.Series:
    """Return each address in its shortest form, without a zone or `::ffff:`. Other text becomes null."""

    def convert(distinct: pl.Series) -> pl.Series:
        found = distinct.str.extract(rf"^(?:::(?:ffff|FFFF):)?({ADDRESS})(?:%{WORD})?$")
        return found.replace(shorter) if (shorter := shortened(found)) else found

    return by_value(texts, convert)


def names_in(texts: pl.Series) -> pl.Series:
    """Return each machine's name in lower case.

    Text that is no name, or could be an address, becomes null.
    """
    name = r"^\\*((?:[a-z0-9_-]{1,63}\.){0,8}[0-9_-]{0,30}[a-z][a-z0-9_-]{0,62})\.?$"
    return by_value(texts, lambda distinct: distinct.str.to_lowercase().str.extract(name))


def with_ends(table: pl.DataFrame) -> pl.DataFrame:
    """Parse the columns `client` and `server`, each into an address where it is one, and otherwise a name."""
    ends: dict[str, pl.Series] = {}
    for name, address in (("client", "src_ip"), ("server", "dst_ip")):
        if name in table:
            ends |= {address: addresses_in(table[name]), name: names_in(table[name])}
    return table.with_columns(**ends)


def numbered_lines(chunk: bytes) -> pl.DataFrame:
    """Return the number (`line`) and the `text` of each line that is not blank."""
    lines = (
        lines_of(chunk)
        .str.strip_chars_start("\ufeff")
        .str.strip_chars_end()
        .to_frame("text")
        .with_row_index("line")
    )
    return lines.filter(pl.col("text") != "")


def numbered_cells(shape: JsonLines, chunk: bytes) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the cells of the valid records, with their numbers in `line`, and fault rows for the others."""
    cells = shape.cut(chunk)
    faults = cells.faults.to_frame(FAULT).with_row_index("line")
    malformed = faults.filter(pl.col(FAULT) != "blank row")
    return cells.table.with_columns(line=cells.faults.is_null().arg_true()), rows_of(malformed)

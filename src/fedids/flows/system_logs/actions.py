"""What every reader of a system log gives, and the cleaning that their rows share."""

from collections.abc import Callable

import polars as pl

from fedids.flows.record import ACTIONS, ReadOptions
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.lines import lines_of
from fedids.flows.values.cells import shortened

FAULT = "fault"
"""A column that says why a line is unusable. It is null for a sound one."""
ADDRESS = r"(?:\d{1,3}\.){3}\d{1,3}|[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]{1,40}"
# Regular expressions are several times as fast where they need not tell the characters of Unicode apart.
WORD = r"[!-~]+"

Reader = Callable[[bytes, ReadOptions], pl.DataFrame]
"""Turns whole lines into `rows_of` their actions and faults. Other programs' lines give no row."""


def rows_of(table: pl.DataFrame) -> pl.DataFrame:
    """Give a table the columns of `ACTIONS` and `FAULT`, and its lines' numbers as `line`."""
    schema = {"line": pl.UInt32(), **ACTIONS, FAULT: pl.String()}
    return table.select(
        (
            pl.col(name).cast(kind, strict=False) if name in table else pl.repeat(None, pl.len(), dtype=kind)
        ).alias(name)
        for name, kind in schema.items()
    )


def faults_of(lines: pl.DataFrame, why: str) -> pl.DataFrame:
    return rows_of(lines.select("line").with_columns(pl.lit(why).alias(FAULT)))


def in_order(*parts: pl.DataFrame) -> pl.DataFrame:
    filled = [part for part in parts if part.height]
    return pl.concat(filled).sort("line", maintain_order=True) if filled[1:] else (filled or parts)[0]


def sound(rows: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, int]]:
    """Give the usable actions among a reader's rows, and the number of the others by cause."""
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
    """Give each address in its shortest form, without a zone or IPv4's mapped prefix. Other text is null."""

    def convert(distinct: pl.Series) -> pl.Series:
        found = distinct.str.extract(rf"^(?:::(?:ffff|FFFF):)?({ADDRESS})(?:%{WORD})?$")
        return found.replace(shorter) if (shorter := shortened(found)) else found

    return by_value(texts, convert)


def names_in(texts: pl.Series) -> pl.Series:
    """Give each machine's name in lower case. What could be taken for an address, or is no name, is null."""
    name = r"^\\*((?:[a-z0-9_-]{1,63}\.){0,8}[0-9_-]{0,30}[a-z][a-z0-9_-]{0,62})\.?$"
    return by_value(texts, lambda distinct: distinct.str.to_lowercase().str.extract(name))


def with_ends(table: pl.DataFrame) -> pl.DataFrame:
    """Read the texts in `client` and `server` as addresses where they are, and else as names."""
    ends: dict[str, pl.Series] = {}
    for name, address in (("client", "src_ip"), ("server", "dst_ip")):
        if name in table:
            ends |= {address: addresses_in(table[name]), name: names_in(table[name])}
    return table.with_columns(**ends)


def numbered_lines(chunk: bytes) -> pl.DataFrame:
    """Give the `text` of each line that is not blank, after its number as `line`."""
    lines = (
        lines_of(chunk)
        .str.strip_chars_start("\ufeff")
        .str.strip_chars_end()
        .to_frame("text")
        .with_row_index("line")
    )
    return lines.filter(pl.col("text") != "")


def numbered_cells(shape: JsonLines, chunk: bytes) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Give the cells of each sound record after its number as `line`, and the rows of the other records."""
    cells = shape.cut(chunk)
    faults = cells.faults.to_frame(FAULT).with_row_index("line")
    malformed = faults.filter(pl.col(FAULT) != "blank row")
    return cells.table.with_columns(line=cells.faults.is_null().arg_true()), rows_of(malformed)

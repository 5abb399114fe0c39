"""Helpers for inputs with one record a line."""

from collections.abc import Callable

import polars as pl

from fedids.flows.mapping import Cells


def count_lines(chunk: bytes) -> int:
    return chunk.count(b"\n")


def lines_of(chunk: bytes) -> pl.Series:
    whole = pl.Series([chunk.decode(errors="replace")])
    return whole.str.split("\n").explode().head(-1).str.strip_chars_end("\r").alias("line")


def parse_around_faults(
    lines: pl.Series, faults: pl.Series, read: Callable[[bytes], pl.DataFrame], why: str
) -> Cells:
    """Reads the lines that have no fault yet. Where Polars still refuses some, halving finds out which."""
    faults = faults.cast(pl.String).clone()
    tables, refused = [read(b"")], []
    waiting = [faults.is_null().arg_true()]
    while waiting:
        positions = waiting.pop()
        if positions.is_empty():
            continue
        try:
            table = read(lines.gather(positions).str.join("\n").item().encode() + b"\n")
        except pl.exceptions.PolarsError:
            table = None
        if table is not None and table.height == len(positions):
            tables.append(table)
        elif len(positions) == 1:
            refused.append(positions[0])
        else:
            half = len(positions) // 2
            waiting += [positions[half:], positions[:half]]
    return Cells(pl.concat(tables), faults.scatter(refused, why) if refused else faults)

"""Helpers for inputs with one record a line."""

from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.errors import FedidsError
from fedids.flows.shapes.shape import Cells, NotFlowsError

BOM = b"\xef\xbb\xbf"
_SAMPLED_LINES = 100
_PIECE = 1 << 18


def check_text(content: bytes) -> None:
    start = content[:4096]
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise FedidsError(
            "the text is UTF-16, which cannot be followed. Read it whole, or write it as UTF-8."
        )
    if b"\0" in start[:512]:
        raise NotFlowsError(
            "this is binary data, or text that is not UTF-8. Export a collector's own files as CSV or JSON "
            "(nfdump -o csv, ra -c ,), and save a spreadsheet as 'CSV UTF-8'."
        )
    if b"\r" in start.rstrip() and b"\n" not in start.rstrip():
        raise FedidsError("its lines end in a bare carriage return (old Mac style). Save it as 'CSV UTF-8'.")


def count_byte(chunk: bytes, character: str) -> int:
    """Count a character. Working in pieces that fit the processor's cache, this is faster
    than `bytes.count`.
    """
    return sum(int(np.count_nonzero(codes == ord(character))) for _, codes in _pieces(chunk))


def line_ends(chunk: bytes, separator: str) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the offset just past each line, and the number of separators in each line."""
    ends: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
    counts: list[NDArray[np.intp]] = [np.zeros(1, np.intp)]
    total = 0
    for offset, codes in _pieces(chunk):
        breaks, separators = np.flatnonzero(codes == ord("\n")), np.flatnonzero(codes == ord(separator))
        ends.append(breaks + offset + 1)
        counts.append(np.searchsorted(separators, breaks) + total)
        total += len(separators)
    return np.concatenate(ends), np.diff(np.concatenate(counts)).astype(np.intp)


def _pieces(chunk: bytes) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    codes = np.frombuffer(chunk, np.uint8)
    return ((offset, codes[offset : offset + _PIECE]) for offset in range(0, len(codes), _PIECE))


def lines_of(chunk: bytes) -> pl.Series:
    whole = pl.Series([chunk.decode(errors="replace")])
    return whole.str.split("\n").explode().head(-1).str.strip_chars_end("\r").alias("line")


def as_lines(lines: pl.Series) -> bytes:
    return str(lines.str.join("\n").item()).encode() + b"\n" if len(lines) else b""


def sample_lines(chunk: bytes) -> list[bytes]:
    """Return the first lines, and as many again from all over the rest, since a log may mix kinds
    of record.
    """
    lines = chunk.split(b"\n")[:-1]
    return lines[:_SAMPLED_LINES] + lines[_SAMPLED_LINES :: len(lines) // _SAMPLED_LINES | 1]


def parse_around_faults(
    lines: pl.Series, faults: pl.Series, read: Callable[[bytes], pl.DataFrame], why: str
) -> Cells:
    """Read the lines that have no fault yet.

    If Polars refuses some, find them by bisection and mark them `why`.
    """
    faults = faults.cast(pl.String).clone()
    tables, refused = [read(b"")], []
    waiting = [faults.is_null().arg_true()]
    while waiting:
        positions = waiting.pop()
        if positions.is_empty():
            continue
        try:
            table = read(as_lines(lines.gather(positions)))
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

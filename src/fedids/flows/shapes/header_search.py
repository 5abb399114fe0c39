"""Finds the separator and the header of a table."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import polars as pl

from fedids.flows.limits import check_columns
from fedids.flows.shapes.delimited import Delimited
from fedids.flows.shapes.shape import MORE, FormatHints, Header, NotFlowsError, without_prefix
from fedids.flows.shapes.wrappers import LineRewrite, Preamble, Wrapper

_SEPARATORS = ",\t;|"
_SPACES = " "
_HEADER_WITHIN_LINES = 100
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_ARFF_ATTRIBUTE = re.compile(rb"(?im)^@attribute\s+(?:'([^']*)'|\"([^\"]*)\"|(\S+))")
_ARFF_DATA = re.compile(rb"(?im)^@data[ \t\r]*\n")
# Where spaces separate cells, each of these is one cell: a date and its time, "2d 01:00:00", and "1.2 M".
_WORD = r"""\d{4}[-/]\d\d[-/]\d\d +\d\d:\d\d\S*|\d+d \d\d:\d\d\S*|\d+\.\d [MGT]\b|"[^"\t]*"|\S+"""
_ARROW = r"\s(?:<?->|<-)\s"
_NO_NAME = re.compile(r'"\s*:')
_IPV4 = re.compile(r"\d{1,3}(\.\d{1,3}){3}")

Table = tuple[list[Wrapper], Delimited]


def find_table(head: bytes, hints: FormatHints) -> Table:
    """Return the wrappers and the shape of the table that starts with `head`.

    A title may precede the header.
    """
    if (data := _ARFF_DATA.search(head)) and (attributes := _ARFF_ATTRIBUTE.findall(head, 0, data.start())):
        names = [b"".join(aliases).decode(errors="replace") for aliases in attributes]
        check_columns(len(names))
        return [Preamble(head[: data.end()])], Delimited(Header.of(names), ",", quote="'", notes="^%")
    lines = head.split(b"\n", _HEADER_WITHIN_LINES)[:-1]
    texts = [line.decode("utf-8-sig", errors="replace").rstrip("\r") for line in lines]
    rows = {separator: [_cells(text, separator) for text in texts] for separator in _SEPARATORS}
    word = re.compile("|".join([*map(re.escape, sorted(hints.titles, key=len, reverse=True)), _WORD]), re.I)
    spaced = [word.findall(re.sub(_ARROW, " ", text)) for text in texts]
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    for number in range(len(lines)):
        for separator, table in (*rows.items(), (_SPACES, spaced)):
            row = table[number]
            if separator != _SPACES:
                check_columns(len(row))
            are_names = len(row) > 1 and not _is_numeric(row) and not any(map(_NO_NAME.search, row))
            if are_names and hints.header(Header.of(row)):
                return _table(row, separator, head[: starts[number + 1]], hints)
            if unnamed := _names_without_header(table, number, hints):
                # Damaged records before this one must be counted, and not skipped as a title.
                first = next(n for n, above in enumerate(table) if _is_record(above) or n == number)
                return _table(unnamed, separator, head[: starts[first]], hints)
    if _is_aligned_log(spaced) and not any(len(table[-1]) > 1 for table in rows.values()):
        rows = {_SPACES: spaced}
    separator, number = _plain_header(rows)
    return _table(rows[separator][number], separator, head[: starts[number + 1]], hints)


def _table(names: Sequence[str], separator: str, preamble: bytes, hints: FormatHints) -> Table:
    check_columns(len(names))
    wrappers: list[Wrapper] = [Preamble(preamble)]
    line = pl.first()
    if separator == _SPACES:
        words = line.str.replace_all(_ARROW, " ").str.extract_all(_WORD)
        wrappers.append(LineRewrite(words.list.join(separator := "\t")))
    if names[-1] == MORE:
        names, between = names[:-1], re.escape(separator)
        cell = f'(?:(?:"[^"]*")+|[^{between}]*)'
        padded = line + separator * len(names)
        wrappers.append(LineRewrite(padded.str.extract(f"^(?:{cell}{between}){{{len(names) - 1}}}{cell}", 0)))
    return wrappers, Delimited(without_prefix(names, hints)[1], separator)


def _is_aligned_log(rows: list[list[str]]) -> bool:
    """Return whether spaces separate the cells. Any text has spaces, so most rows must have two addresses."""
    return 2 * sum(sum(bool(_IPV4.fullmatch(cell)) for cell in row) >= 2 for row in rows) >= len(rows) > 1


def _names_without_header(table: list[list[str]], number: int, hints: FormatHints) -> Sequence[str] | None:
    row = [cell.strip() for cell in table[number]]
    names = hints.names_of(row) if _filled(row) > 1 else None
    if not names and _filled(row) > 1 and not row[-1]:
        row = row[: max(position for position, cell in enumerate(row) if cell) + 1]
        names = hints.names_of(row)
    # Under a header of its own, a row that merely looks like a known format is a generic table's.
    alike = (above for above in table[:number] if len(above) == len(table[number]))
    if names and any(_filled(above) > len(above) / 2 and not _is_numeric(above) for above in alike):
        return None
    return names


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_numeric(row: list[str]) -> bool:
    return len(row) > 1 and 2 * sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in row) >= len(row)


def _is_record(row: list[str]) -> bool:
    """Return whether a row holds values. The header 0, 1, 2, which pandas writes by default, does not."""
    return _is_numeric(row) and (
        len(row) < 3 or row[:-1] != [str(position) for position in range(len(row) - 1)]
    )


def _cells(text: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=separator), [])
    except csv.Error:
        return []


def _plain_header(rows: dict[str, list[list[str]]]) -> tuple[str, int]:
    """Return the separator that cuts most lines alike, and the first line of that width that is mostly
    filled.
    """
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
    enough = max(2, (max(map(_filled, table)) + 1) // 2)
    # Where every record ends in a separator, the header may be one cell shorter.
    spare = all(not row[-1] for row in table if len(row) == width)
    for number, row in enumerate(table):
        if len(row) in (width, width - spare) and _filled(row) >= enough:
            if _is_record(row):
                break
            return separator, number
    raise NotFlowsError(
        "this is no known flow format, and it has no header. Add a first line that names the columns."
    )

"""Finding the separator and the header of a delimited table."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedids.flows.delimited import Delimited
from fedids.flows.format import Format, Header, NotFlowsError
from fedids.flows.limits import check_columns

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 100
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_ARFF_ATTRIBUTE = re.compile(rb"(?im)^@attribute\s+(?:'([^']*)'|\"([^\"]*)\"|(\S+))")
_ARFF_DATA = re.compile(rb"(?im)^@data[ \t\r]*\n")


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
        for separator, table in rows.items():
            row = table[number]
            check_columns(len(row))
            header = Header.of([] if _is_numeric(row) else row)
            if any(format.recognises(header) for format in formats):
                return _layout(row, separator, head[: starts[number + 1]], formats)
            if unnamed := _names_without_header(table, number, formats):
                # Damaged records before this one are not a title: they must be counted.
                first = next(n for n, above in enumerate(table) if _is_record(above) or n == number)
                return _layout(unnamed, separator, head[: starts[first]], formats)
    separator, number = _plain_header(rows)
    return _layout(rows[separator][number], separator, head[: starts[number + 1]], formats)


def _names_without_header(
    table: list[list[str]], number: int, formats: Sequence[Format]
) -> Sequence[str] | None:
    row = [cell.strip() for cell in table[number]]
    if not _is_record(row):
        return None
    while not row[-1]:
        row.pop()
    names = next((names for format in formats if format.unnamed and (names := format.unnamed(row))), None)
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
    """pandas names the columns 0, 1, 2 and so on where it was given no names."""
    return _is_numeric(row) and (
        len(row) < 3 or row[:-1] != [str(position) for position in range(len(row) - 1)]
    )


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

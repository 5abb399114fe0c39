"""Reads the small tables that people keep by hand or in a spreadsheet, such as label files and
asset lists.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.files.sources import opened_file
from fedids.flows.shapes.header_search import find_table
from fedids.flows.shapes.layout import unwrap_head
from fedids.flows.shapes.lines import check_text
from fedids.flows.shapes.shape import FormatHints, Header
from fedids.flows.values.cells import trimmed


def read_user_table(
    path: Path, largest: int, is_header: Callable[[Header], bool] = lambda header: False
) -> tuple[pl.DataFrame, pl.Series, Mapping[str, str]]:
    """Read a file of at most `largest` bytes. `is_header` may recognise a header that stands under a title.

    Return the cells as text, the line number of each row, and each column's name as the file writes it.
    """
    content = b""
    with opened_file(path) as file:
        for block in file.blocks():
            if len(content := content + block) > largest:
                raise FedidsError(f"such a file may have {largest >> 20} MiB at most.")
    check_text(content := b"\n".join([*content.splitlines(), b""]))
    wrappers, layout = find_table(content, FormatHints(is_header))
    records = unwrap_head(content, wrappers)
    first_line = content.count(b"\n") - records.count(b"\n") + 1
    cells = layout.cut(records)
    for line, fault in enumerate(cells.faults, first_line):
        if fault not in (None, "blank row", "repeated header"):
            raise FedidsError(f"line {line}: {fault}.")
    lines = cells.faults.is_null().arg_true() + first_line
    return pl.DataFrame([trimmed(column) for column in cells.table]), lines, layout.header.written

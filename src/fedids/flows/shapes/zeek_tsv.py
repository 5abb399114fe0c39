"""Cuts Zeek's tab-separated logs into cells. Their header lines may change in the middle of a stream."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import polars as pl

from fedids.flows.limits import check_columns
from fedids.flows.shapes.delimited import Delimited
from fedids.flows.shapes.lines import BOM
from fedids.flows.shapes.shape import Cells, Header, Needs

# IoT-23 appended its label columns with three spaces where a tab belongs.
_FALSE_TAB = b"   "
_COUNTS = ("_p", "_pkts", "_bytes", "ip_proto")
_FIELDS = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?#fields([\t,;|])(.*?)\r?\n")
_PATH = re.compile(rb"(?m)^#path\W(\w+)")
_COMMENTS = re.compile(rb"(?:(?:\xef\xbb\xbf)?#.*\n)++")


@dataclass(frozen=True)
class ZeekTsv(Delimited):
    has_false_tabs: bool = False

    def cut(self, lines: bytes, needs: Needs | None = None) -> Cells:
        repaired = lines.replace(_FALSE_TAB, self.separator.encode()) if self.has_false_tabs else lines
        return super().cut(repaired, needs)

    def _number_types(self, numeric: Collection[str]) -> list[Mapping[str, type[pl.DataType]]]:
        """Try integers first for ports and counts, since Zeek writes them so and they are faster to read."""
        whole = {key: pl.Int64 if key.endswith(_COUNTS) else pl.Float64 for key in numeric}
        return [whole, *super()._number_types(numeric)]

    def sections(self, chunk: bytes) -> Iterator[tuple["ZeekTsv", bytes]]:
        """Yield runs of records, each with the shape that its header declares. Comment lines are dropped."""
        # Joined logs repeat their header, and cutting each piece alone would be slow.
        shape, records, start = self, [], 0
        mark = chunk.find(b"#")
        while mark >= 0:
            line_start = chunk.rfind(b"\n", 0, mark) + 1
            line_end = chunk.index(b"\n", mark) + 1
            if comments := _COMMENTS.match(chunk, line_start):
                records.append(chunk[start:line_start])
                start = line_end = comments.end()
                declared = find_fields(comments[0][max(0, comments[0].rfind(b"#path")) :])
                if declared and declared._declares() != shape._declares():
                    yield shape, b"".join(records)
                    shape, records = declared, []
            mark = chunk.find(b"#", line_end)
        yield shape, b"".join([*filter(None, records), chunk[start:]])

    def _declares(self) -> tuple[object, ...]:
        return *self.header.written, self.header.title, self.separator, self.has_false_tabs


def is_zeek_tsv(head: bytes) -> bool:
    return head.removeprefix(BOM).startswith((b"#separator", b"### BTest")) or bool(_FIELDS.search(head))


def find_fields(comments: bytes) -> ZeekTsv | None:
    """Return the shape that the first `#fields` line declares, if there is one."""
    found = _FIELDS.search(comments)
    if found is None:
        return None
    separator = found[1].decode()
    names = found[2].replace(_FALSE_TAB, found[1]).decode(errors="replace").split(separator)
    check_columns(len(names))
    path = _PATH.search(comments, 0, found.start())
    header = replace(Header.of(names), title=path[1].decode() if path else "")
    return ZeekTsv(header, separator, quote=None, has_false_tabs=_FALSE_TAB in found[2])

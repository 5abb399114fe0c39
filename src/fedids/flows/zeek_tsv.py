"""Zeek's own tab-separated layout, whose header lines may change in the middle of a stream."""

import re
from dataclasses import replace

from fedids.flows.delimited import Delimited
from fedids.flows.format import Header
from fedids.flows.limits import check_columns

# IoT-23 appended its label columns with three spaces where a tab belongs.
_FALSE_TAB = b"   "
_FIELDS = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?#fields([\t,;|])(.*?)\r?\n")
_PATH = re.compile(rb"(?m)^#path\W(\w+)")
_COMMENTS = re.compile(rb"(?:(?:\xef\xbb\xbf)?#.*\n)++")


def is_zeek_tsv(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").startswith((b"#separator", b"### BTest")) or bool(
        _FIELDS.search(head)
    )


def find_fields(comments: bytes) -> Delimited | None:
    """The layout that the first `#fields` line declares. Its preamble is that line."""
    found = _FIELDS.search(comments)
    if found is None:
        return None
    separator = found[1].decode()
    names = found[2].replace(_FALSE_TAB, found[1]).decode(errors="replace").split(separator)
    check_columns(len(names))
    path = _PATH.search(comments)
    header = replace(Header.of(names), title=path[1].decode() if path else "")
    return Delimited(header, separator, found[0], quote=None)


def mend(records: bytes, layout: Delimited) -> bytes:
    return (
        records.replace(_FALSE_TAB, layout.separator.encode()) if _FALSE_TAB in layout.preamble else records
    )


def sections(chunk: bytes) -> list[bytes | Delimited]:
    """Runs of records, and the layouts declared between them. Other comment lines are dropped."""
    parts: list[bytes | Delimited] = []
    start = 0
    mark = chunk.find(b"#")
    while mark >= 0:
        line_start = chunk.rfind(b"\n", 0, mark) + 1
        line_end = chunk.index(b"\n", mark) + 1
        if comments := _COMMENTS.match(chunk, line_start):
            line_end = comments.end()
            parts.append(chunk[start:line_start])
            last = comments[0][max(0, comments[0].rfind(b"#path")) :]
            parts.append(find_fields(last) or b"")
            start = line_end
        mark = chunk.find(b"#", line_end)
    parts.append(chunk[start:])
    return [part for part in parts if part]

"""Removes what surrounds records, such as a title, a syslog prefix, a SIEM's fields or a JSON array.

Each wrapper takes an input's bytes in order, and returns one record a line.
"""

import re
from dataclasses import dataclass
from typing import Protocol

import polars as pl

from fedids.flows.limits import DEEPEST_NESTING, LONGEST_LINE
from fedids.flows.shapes.lines import BOM, as_lines, lines_of
from fedids.flows.shapes.shape import Shape

DAMAGED = b"?\n"
"""The line that replaces a record which could not be unwrapped. Every shape rejects it, so it is counted."""

_MOST_DAMAGED_IN_A_ROW = 200

_ISO_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S*"
BSD_TIME = r"[A-Z][a-z]{2} +\d\d? (?:\d{4} )?\d\d:\d\d:\d\d(?:\.\d+)?"
_HOST_AND_TAG = r"(?:[\w.:-]*[A-Za-z.:][\w.:-]* +)?(?:[@\w./-]+(?:\[\d+\])?: +){0,2}"
_RFC_5424 = rf"1 (?:{_ISO_TIME}|-) \S+ \S+ \S+ \S+ (?:-|(?:\[(?:[^\]\\]|\\.)*\])+) \x{{feff}}?"
PRIORITY = r"(?:\d+ )?<\d{1,3}>"
_STAMP = rf"(?:{_RFC_5424}|(?:{BSD_TIME}|{_ISO_TIME})[ \t]+{_HOST_AND_TAG})"
# A relay puts its own stamp before the sender's. Before JSON, a tag may lack its colon.
SYSLOG_PREFIX = rf"^\x{{feff}}?(?:{PRIORITY}{_STAMP}?|{_STAMP}){{1,2}}(?:[\w./-]+ +(\{{))?"

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_OBJECT = rb'\{(?:[^{}"]++|' + _STRING + rb")*+\}"
for _ in range(DEEPEST_NESTING):
    _OBJECT = rb'\{(?:[^{}"]++|' + _STRING + rb"|" + _OBJECT + rb")*+\}"
_RECORD = re.compile(_OBJECT)
_FIRST_KEY = re.compile(rb"\{\s*+" + _STRING)
# These match an answer from Elasticsearch, Splunk, CloudWatch or Azure, up to its list of records.
_LIST = rb'"(?:hits|results|records|events|logEvents|entries)"\s*+:\s*+\[\s*+(?=\{)'
_BEFORE_LIST = rb'"hits"\s*+:\s*+\{|[^{}"]++|' + _STRING + rb"|" + _OBJECT
_LIST_OF_RECORDS = re.compile(rb"\{(?:(?!" + _LIST + rb")(?:" + _BEFORE_LIST + rb"))*+" + _LIST)
_SPREAD = re.compile(rb"\[\s*(\{|$)|\{\r?\n")
_TUPLE = re.compile(rb'"(\d{10,13},[^"\\\n]{0,300})\\?"')


class Wrapper(Protocol):
    def unwrap(self, chunk: bytes) -> bytes: ...

    def finish(self) -> bytes:
        """Return what is left at the end of the input."""
        return b""


@dataclass
class Preamble(Wrapper):
    """Drops a title and a header, if the input is given from its start."""

    rest: bytes

    def unwrap(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        preamble = self.rest
        self.rest = preamble[len(chunk) :] if preamble.startswith(chunk) else b""
        return b"" if preamble.startswith(chunk) else chunk.removeprefix(preamble)


@dataclass
class LineRewrite(Wrapper):
    """Changes each line by an expression on `pl.first()`."""

    change: pl.Expr

    def unwrap(self, chunk: bytes) -> bytes:
        return as_lines(lines_of(chunk).to_frame().select(self.change).to_series())


@dataclass
class OriginalLine(Wrapper):
    """Extracts the original line from one field of each record, such as Splunk's `_raw`."""

    shape: Shape
    key: str

    def unwrap(self, chunk: bytes) -> bytes:
        cells = self.shape.cut(chunk, {self.key: False})
        originals = cells.table[self.key].str.strip_chars_end().str.replace_all(r"[\r\n]", " ")
        lines = pl.repeat(DAMAGED.strip().decode(), len(cells.faults), eager=True)
        return as_lines(lines.scatter(cells.faults.is_null().arg_true(), originals).drop_nulls())


@dataclass
class JsonDocument(Wrapper):
    """Extracts JSON objects that are in an array, indented, or listed in a server's answer."""

    _rest: bytes = b""
    _opening: bytes = b"\n{"

    def unwrap(self, chunk: bytes, last: bool = False) -> bytes:
        text, position, lines = self._rest + chunk, 0, []
        while (position := text.find(b"{", position)) >= 0:
            if around := _LIST_OF_RECORDS.match(text, position, position + LONGEST_LINE):
                position = around.end()
            elif record := _RECORD.match(text, position, position + LONGEST_LINE):
                position = record.end()
                if opening := _FIRST_KEY.match(record[0]):
                    lines.append(record[0].translate(None, b"\r\n") + b"\n")
                    self._opening = opening[0]
            elif last or len(text) - position > LONGEST_LINE or text.find(b"\n{", position) >= 0:
                # Reading resumes at an object that begins a line, or that begins like the last valid one.
                lines.append(DAMAGED)
                found = re.compile(rb"\n[ \t]{0,2}\{|" + re.escape(self._opening)).search(text, position + 1)
                is_junk = lines[-_MOST_DAMAGED_IN_A_ROW:].count(DAMAGED) == _MOST_DAMAGED_IN_A_ROW
                position = found.start() if found and not is_junk else len(text)
            else:
                break
        self._rest = text[position:] if position >= 0 else b""
        return b"".join(lines)

    def finish(self) -> bytes:
        return self.unwrap(b"", last=True)


def has_flow_tuples(head: bytes) -> bool:
    return (
        head[:4096].lstrip(BOM + b" \t\r\n").startswith((b"{", b"["))
        and b'"flowTuples' in head[:LONGEST_LINE]
    )


def is_document(head: bytes) -> bool:
    """Return whether this is JSON in which line breaks mean nothing, so that a line may have any length."""
    start = head[: 1 << 16].lstrip(BOM + b" \t\r\n")
    first = _RECORD.match(start)
    run_together = first and start[first.end() :].startswith((b"{", b","))
    return has_flow_tuples(head) or bool(
        run_together or _SPREAD.match(start) or _LIST_OF_RECORDS.match(start)
    )


@dataclass
class FlowTuples(Wrapper):
    """Extracts Azure's records, which are lines of CSV listed deep inside a JSON document of any size."""

    _rest: bytes = b""

    def unwrap(self, chunk: bytes) -> bytes:
        text = self._rest + chunk
        found = list(_TUPLE.finditer(text))
        self._rest = text[max(found[-1].end() if found else 0, len(text) - 400) :]
        return b"".join(match[1] + b"\n" for match in found)

    def finish(self) -> bytes:
        rest, self._rest = self._rest.strip(BOM + b" \t\r\n"), b""
        return DAMAGED if rest and not rest.endswith((b"}", b"]")) else b""

"""Lines of text to flows. Files and live logs go through the same parser."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows import zeek_tsv
from fedids.flows.delimited import Delimited
from fedids.flows.format import Header, NotFlowsError
from fedids.flows.formats import FORMATS, format_of
from fedids.flows.header_search import find_delimited
from fedids.flows.json_lines import JsonLines, array_as_lines, find_json
from fedids.flows.limits import LONGEST_LINE
from fedids.flows.lines import check_text
from fedids.flows.mapping import Cells, Mapper
from fedids.flows.names import NameReader
from fedids.flows.pairing import Pairer
from fedids.flows.record import NO_NAMES, Flows, ReadOptions, Tally

_SAMPLE_BYTES = 1 << 20
# An array of records, or records that jq has spread over several lines each.
_JSON_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\[\s*(\{|$)|\{\r?\n)")
_JSON_LINE = re.compile(rb'(?m)^(?:\xef\xbb\xbf)?\s*\{\s*"')
_ARFF_WITHOUT_DATA = re.compile(rb"(?ims)^@relation(?!.*^@data)")

_log = logging.getLogger("fedids")


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Puts the input's name before a message that has only the cause."""
    try:
        yield
    except FedidsError as error:
        if str(error).startswith(f"{source}: "):
            raise
        raise type(error)(f"{source}: {error}") from None


class Assembler:
    """Cells to flows, keeping count of positions and of the records that wait for replies."""

    def __init__(self, header: Header, options: ReadOptions, source: str, separator: str = ",") -> None:
        self.source = source
        self._options = options
        self.change_header(header, separator)
        self._records = 0
        self._pairer = Pairer() if self.format.one_way else None
        self._warned = False
        self._names = NameReader()
        self._none = self.add(Cells.sound(header.sample.clear())).table

    def change_header(self, header: Header, separator: str) -> None:
        header = replace(header, title=header.title or self.source.rpartition("/")[2])
        self.format = format_of(header)
        self.mapper = Mapper(self.format, header, self._options, separator)
        self._name_columns = self.format.names(header) if self.format.names and self._options.activity else {}

    @property
    def held(self) -> int:
        return self._pairer.held if self._pairer else 0

    def add(self, cells: Cells) -> Flows:
        table, ongoing, tally, unreadable = self.mapper.map(cells, self._records)
        self._records += tally.rows + tally.rejected
        if unreadable and not self._warned:
            self._warned = True
            _log.warning("%s: %s. Such values count as missing.", self.source, "; ".join(unreadable[:3]))
        names = self._names.add(cells.table, self._name_columns, self.mapper.spelling)
        if self._pairer:
            return replace(self._paired(self._pairer.add(table), tally), names=names)
        return Flows(table, self.format.name, self.source, tally, names=names, ongoing=ongoing)

    def flush(self, keep_recent: bool = False) -> Flows:
        names = NO_NAMES if keep_recent else self._names.flush()
        if self._pairer:
            return replace(self._paired(self._pairer.flush(keep_recent), Tally()), names=names)
        return Flows(self._none, self.format.name, self.source, Tally(), names=names)

    def _paired(self, table: pl.DataFrame, tally: Tally) -> Flows:
        replies, tally = table.select("row", "reply").drop_nulls(), replace(tally, rows=table.height)
        return Flows(table.drop("reply"), self.format.name, self.source, tally, replies)


class Parser:
    """Takes an input's lines in order, in chunks of any size. See `open_parser`."""

    def __init__(self, layout: Delimited | JsonLines, head: bytes, options: ReadOptions, source: str) -> None:
        self._layout = layout
        self._zeek = isinstance(layout, Delimited) and layout.quote is None
        self._array = bool(_JSON_ARRAY.match(head))
        self._preamble = b"" if self._zeek else layout.preamble
        self._partial = b""
        header = replace(layout.header, sample=self._sample(head))
        self._assembler = Assembler(header, options, source, layout.separator)

    @property
    def format(self) -> str:
        return self._assembler.format.name

    @property
    def held(self) -> int:
        """How many flows were parsed but not yet returned, because one of them waits for its reply."""
        return self._assembler.held

    def parse(self, chunk: bytes) -> Flows:
        """The flows in these whole lines. A bad line is counted in the tally, and raises nothing."""
        size = len(chunk)
        if chunk and not chunk.endswith(b"\n"):
            chunk += b"\n"
        with naming(self._assembler.source):
            flows = join([self._assembler.add(cells) for cells in self._cut(chunk)] or [self._nothing()])
        return replace(flows, tally=replace(flows.tally, raw_bytes=size))

    def flush(self, keep_recent: bool = False) -> Flows:
        """The flows still held. With `keep_recent`, only those that were already held at the last call."""
        flows = self._assembler.flush(keep_recent)
        if b"{" in self._partial and not keep_recent:
            self._partial = b""
            return replace(flows, tally=flows.tally + Tally(reasons={"not valid JSON": 1}))
        return flows

    def _nothing(self) -> Flows:
        return self._assembler.add(self._layout.cut(b""))

    def _sample(self, head: bytes) -> pl.DataFrame:
        records = head.removeprefix(self._preamble)
        if self._array:
            records, _ = array_as_lines(records)
        elif self._zeek and isinstance(self._layout, Delimited):
            # Zeek has one spelling of numbers and times, so there is nothing to learn from its rows.
            records = b""
        return self._layout.cut(records).table

    def _cut(self, chunk: bytes) -> Iterator[Cells]:
        if self._preamble and chunk:
            within = self._preamble.startswith(chunk)
            self._preamble, chunk = (
                (self._preamble[len(chunk) :], b"") if within else (b"", chunk.removeprefix(self._preamble))
            )
        if self._array:
            chunk, self._partial = array_as_lines(self._partial[-LONGEST_LINE:] + chunk)
        if not self._zeek:
            yield self._layout.cut(chunk, self._assembler.mapper.numeric)
            return
        # Joined logs repeat their header, and cutting each piece alone would be slow.
        records: list[bytes] = []
        for section in zeek_tsv.sections(chunk):
            if isinstance(section, bytes):
                records.append(section)
            elif (section.preamble, section.header.title) != (
                self._layout.preamble,
                self._layout.header.title,
            ):
                yield from self._cut_zeek(b"".join(records))
                self._layout, records = section, []
                self._assembler.change_header(
                    replace(section.header, sample=self._sample(b"")), section.separator
                )
        yield from self._cut_zeek(b"".join(records))

    def _cut_zeek(self, records: bytes) -> Iterator[Cells]:
        assert isinstance(self._layout, Delimited)
        if records:
            yield self._layout.cut(zeek_tsv.mend(records, self._layout), self._assembler.mapper.numeric)


def open_parser(
    head: bytes | Iterable[bytes], options: ReadOptions | None = None, source: str = "input"
) -> Parser | None:
    """A parser for the input that starts with these bytes or lines, or None if they end inside its header.

    This consumes nothing: give `parse` the input from its start, or from any later line.
    """
    if not isinstance(head, bytes):
        head = b"".join(line if line.endswith(b"\n") else line + b"\n" for line in head)
    with naming(source):
        check_text(head)
        head = head[: head.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or head.find(b"\n") + 1]
        layout = _find_layout(head, bool(options and options.activity))
        return None if layout is None else Parser(layout, head, options or ReadOptions(), source)


def join(batches: list[Flows]) -> Flows:
    """Batches as one. Columns that some lack are null there."""
    if len(batches) == 1:
        return batches[0]
    return Flows(
        pl.concat([batch.table for batch in batches], how="diagonal"),
        "+".join(dict.fromkeys(batch.format for batch in batches)),
        ", ".join(dict.fromkeys(batch.source for batch in batches)),
        sum((batch.tally for batch in batches), Tally()),
        pl.concat(batch.replies for batch in batches),
        pl.concat(batch.names for batch in batches),
        pl.concat(batch.ongoing for batch in batches),
    )


def _find_layout(head: bytes, activity: bool) -> Delimited | JsonLines | None:
    start = head[: 1 << 16]
    if not head.strip(b"\xef\xbb\xbf \t\r\n") or _ARFF_WITHOUT_DATA.search(
        head if b"@" in start[:4096] else b""
    ):
        return None
    if zeek_tsv.is_zeek_tsv(start):
        layout = zeek_tsv.find_fields(head)
        if layout and not any(format.recognises(layout.header) for format in FORMATS):
            raise NotFlowsError("this Zeek log is not a connection log. fedids reads conn.log.")
        return layout
    if _JSON_ARRAY.match(head):
        return find_json(array_as_lines(head)[0], FORMATS, activity)
    if _JSON_LINE.search(start[:4096]) and (records := find_json(head, FORMATS, activity)):
        return records
    return find_delimited(head, FORMATS)

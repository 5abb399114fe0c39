"""Parses text into flows. Files and live logs go through the same parser.

Wrappers turn bytes into one record a line, a shape cuts the records into cells, and a format turns the cells
into the values of the common record.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.assembler import Assembler
from fedids.flows.format import Format
from fedids.flows.formats import Catalogue
from fedids.flows.limits import LONG_LINE, around_long_lines
from fedids.flows.record import NO_FLOWS, SYSTEM_LOG, Flows, ReadCounts, ReadOptions
from fedids.flows.shapes.delimited import Delimited
from fedids.flows.shapes.json_lines import JsonLines
from fedids.flows.shapes.layout import (
    RecordLayout,
    find_again,
    find_layout,
    names_its_fields,
    unwrap_head,
)
from fedids.flows.shapes.lines import check_text
from fedids.flows.shapes.shape import Header, NotFlowsError, Shape
from fedids.flows.shapes.wrappers import OriginalLine, Wrapper, is_document
from fedids.flows.shapes.zeek_tsv import ZeekTsv
from fedids.flows.system_logs.actions import valid_actions
from fedids.flows.system_logs.recognition import SystemLog, find_system_log

_SAMPLE_BYTES = 1 << 20


@contextmanager
def errors_named(source: str) -> Iterator[None]:
    """Put the input's name before the message of any `FedidsError` that does not start with it."""
    try:
        yield
    except FedidsError as error:
        if str(error).startswith(f"{source}: "):
            raise
        raise type(error)(f"{source}: {error}") from None


class SystemLogError(NotFlowsError):
    """The content is a system log, where only flows are wanted."""


class Parser(ABC):
    """A parser of one input, which takes its lines in order, in chunks of any size.

    `open_parser` makes one.
    """

    def __init__(self, wrappers: Sequence[Wrapper], head: bytes, source: str) -> None:
        self._wrappers, self._in_lines, self._source = wrappers, not is_document(head), source

    @property
    @abstractmethod
    def format(self) -> str: ...

    @property
    def held(self) -> int:
        """How many flows were parsed but not yet returned, because they may get further records."""
        return 0

    @property
    def ends_in_a_value(self) -> bool:
        """Whether a line that is cut off inside its last field could be mistaken for a whole,
        different flow.
        """
        # JSON, and a line that is quoted inside another record, are visibly broken when they are cut off.
        return self._in_lines and not any(isinstance(wrapper, OriginalLine) for wrapper in self._wrappers)

    def parse(self, chunk: bytes) -> Flows:
        """Return the flows in these whole lines. A bad line is counted as rejected, and raises nothing."""
        records = chunk + b"\n" if chunk and self._in_lines and not chunk.endswith(b"\n") else chunk
        batches: list[Flows] = []
        with errors_named(self._source):
            for run in around_long_lines(records) if self._in_lines else [records]:
                if batches:  # a long line lay between this run and the one before
                    batches.append(self._reject(LONG_LINE))
                for wrapper in self._wrappers:
                    run = wrapper.unwrap(run)
                batches.append(self._assemble(run))
        flows = join(batches)
        return replace(flows, counts=replace(flows.counts, raw_bytes=len(chunk)))

    def flush(self) -> Flows:
        """Return everything that is still held, as at the end of the input."""
        rest = b""
        for wrapper in self._wrappers:
            rest = wrapper.unwrap(rest) + wrapper.finish()
        return join([self._assemble(rest), self._rest()]) if rest else self._rest()

    def overdue(self) -> Flows:
        """Return the flows of a live input that have waited long enough. Call this about once a second."""
        return self._rest()

    @abstractmethod
    def _assemble(self, records: bytes) -> Flows: ...

    @abstractmethod
    def _reject(self, why: str) -> Flows: ...

    @abstractmethod
    def _rest(self) -> Flows: ...


class _SystemLogParser(Parser):
    def __init__(self, log: SystemLog, head: bytes, options: ReadOptions, source: str) -> None:
        if not options.activity:
            raise SystemLogError(
                "this is a log of logins or web requests. It has no flows, but detect reads it."
            )
        super().__init__(log.wrappers, head, source)
        self._reader, self._options = log.reader, options

    @property
    def format(self) -> str:
        return SYSTEM_LOG

    @property
    def ends_in_a_value(self) -> bool:
        # A line that is cut off is either malformed, or has lost only what follows its address and outcome.
        return False

    def _assemble(self, records: bytes) -> Flows:
        actions, reasons = valid_actions(self._reader(records, self._options))
        return replace(self._rest(), counts=ReadCounts(reasons=reasons), actions=actions)

    def _reject(self, why: str) -> Flows:
        return replace(self._rest(), counts=ReadCounts(reasons={why: 1}))

    def _rest(self) -> Flows:
        return Flows(
            NO_FLOWS.with_row_index("row").cast({"row": pl.UInt64}), SYSTEM_LOG, self._source, ReadCounts()
        )


class _FlowParser(Parser):
    def __init__(
        self, layout: RecordLayout, head: bytes, formats: Catalogue, options: ReadOptions, source: str
    ) -> None:
        super().__init__(layout.wrappers, head, source)
        self._formats, self._activity = formats, options.activity
        self._shape, format, header = _match_format(
            layout.shape, unwrap_head(head, layout.wrappers), formats, options.activity
        )
        self._assembler = Assembler(format, header, options, source, self._shape.separator)

    @property
    def format(self) -> str:
        return self._assembler.format.name

    @property
    def held(self) -> int:
        return self._assembler.held

    @property
    def ends_in_a_value(self) -> bool:
        if not super().ends_in_a_value:
            return False
        if isinstance(self._shape, Delimited):
            return self._assembler.reads(list(self._shape.header.written)[-1])
        return not isinstance(self._shape, JsonLines)

    def overdue(self) -> Flows:
        return self._assembler.overdue()

    def _reject(self, why: str) -> Flows:
        return self._assembler.reject(why)

    def _rest(self) -> Flows:
        return self._assembler.flush()

    def _assemble(self, records: bytes) -> Flows:
        batches = []
        for shape, part in self._sections(records):
            if shape is not self._shape:
                self._shape, format, header = _match_format(shape, part, self._formats, self._activity)
                self._assembler.change_header(format, header, shape.separator)
            batches.append(self._assembler.add_lines(self._shape, part))
        return join(batches)

    def _sections(self, records: bytes) -> Iterable[tuple[Shape, bytes]]:
        if isinstance(self._shape, ZeekTsv):
            return self._shape.sections(records)
        # A log of several kinds of record may show its flows' fields only after it has begun.
        if names_its_fields(self._shape) and not self._assembler.rows:
            found, header = find_again(self._shape, records, self._formats.hints), self._shape.header
            if found and not all(map(header.shows, found.header.written)):
                return [(found, records)]
        return [(self._shape, records)]


def _match_format(
    shape: Shape, records: bytes, formats: Catalogue, activity: bool
) -> tuple[Shape, Format, Header]:
    """Find the format of these records.

    Return the shape extended by the fields that this format expects, the format, and the header with sample
    rows.
    """
    if isinstance(shape, ZeekTsv):
        # Zeek always writes numbers and times in the same way, so no sample of its rows is needed.
        header = replace(
            shape.header, sample=pl.DataFrame(schema=dict.fromkeys(shape.header.written, pl.String))
        )
        return shape, formats.format_of(header), header
    records = records[: records.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]
    sample = shape.cut(records).table
    format = formats.format_of(replace(shape.header, sample=sample))
    fitted = shape.expecting([*format.fields, *(format.name_fields if activity else ())], format.footer)
    unseen = {key: pl.lit(None, pl.String) for key in fitted.header.unseen}
    return fitted, format, replace(fitted.header, sample=sample.with_columns(**unseen))


def open_parser(
    head: bytes | Iterable[bytes], options: ReadOptions | None = None, source: str = "input"
) -> Parser | None:
    """Return a parser for the input that starts with `head`, or None if `head` ends inside the header.

    Nothing is consumed: give `parse` the input from its start, or from any later line.
    """
    if not isinstance(head, bytes):
        head = b"".join(line if line.endswith(b"\n") else line + b"\n" for line in head)
    options = options or ReadOptions()
    formats = Catalogue(options.mapping)
    with errors_named(source):
        layout, head = _layout_of(head, formats)
        if isinstance(layout, SystemLog):
            return _SystemLogParser(layout, head, options, source)
        return _FlowParser(layout, head, formats, options, source) if layout else None


def recognise(head: bytes, options: ReadOptions) -> tuple[Format, Header] | SystemLog | None:
    """Return the format and header that `open_parser` would find, without the cost of making a parser."""
    formats = Catalogue(options.mapping)
    layout, head = _layout_of(head, formats)
    if layout is None or isinstance(layout, SystemLog):
        return layout
    return _match_format(layout.shape, unwrap_head(head, layout.wrappers), formats, options.activity)[1:]


def _layout_of(head: bytes, formats: Catalogue) -> tuple[RecordLayout | SystemLog | None, bytes]:
    """Return the layout of the input that starts with `head`, and the part of `head` that was examined."""
    check_text(head)
    runs = [head] if is_document(head) else around_long_lines(head)
    head = b"".join(runs)
    if runs[1:] and not head.strip():
        raise NotFlowsError(f"it has only a {LONG_LINE}.")
    end = _SAMPLE_BYTES if is_document(head) else head.rfind(b"\n", 0, _SAMPLE_BYTES) + 1
    head = head[: end or head.find(b"\n") + 1]
    if log := find_system_log(head):
        with suppress(FedidsError):
            layout = None if log.is_confident else find_layout(head, formats.hints)
            if layout and formats.hints.header(layout.shape.header):
                return layout, head
        return log, head
    layout = find_layout(head, formats.hints)
    if layout and isinstance(layout.shape, ZeekTsv) and not formats.hints.header(layout.shape.header):
        raise NotFlowsError("this Zeek log is not a connection log. fedids reads conn.log.")
    return layout, head


def join(batches: list[Flows]) -> Flows:
    """Concatenate batches. A column that some batches lack is null in their rows."""
    if len(batches) == 1:
        return batches[0]
    records = [batch.records for batch in batches if batch.records is not None]
    return Flows(
        pl.concat([batch.table for batch in batches], how="diagonal"),
        "+".join(dict.fromkeys(batch.format for batch in batches)),
        ", ".join(dict.fromkeys(batch.source for batch in batches)),
        sum((batch.counts for batch in batches), ReadCounts()),
        pl.concat(batch.replies for batch in batches),
        pl.concat(batch.names for batch in batches),
        pl.concat([batch.ongoing for batch in batches], how="diagonal"),
        "+".join(dict.fromkeys(batch.variant for batch in batches if batch.variant)) or None,
        records=pl.concat(records, how="diagonal") if records else None,
        actions=pl.concat(batch.actions for batch in batches),
        forgeable=any(batch.forgeable for batch in batches),
    )

"""Paths to flows."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows import pcap
from fedids.flows.alert_labels import AlertLabels
from fedids.flows.alerts import alerts_in
from fedids.flows.content import Content
from fedids.flows.formats import Catalogue
from fedids.flows.frames import PARQUET, as_polars, assemble, parquet_batches
from fedids.flows.label_file import LabelFiles
from fedids.flows.mapping import AMBIGUOUS_DATE
from fedids.flows.parser import Parser, join, naming, open_parser
from fedids.flows.record import Flows, ReadOptions, Tally, raise_if_damaged
from fedids.flows.selection import flow_sources
from fedids.flows.selection import is_read as is_read
from fedids.flows.shapes.envelopes import is_document
from fedids.flows.shapes.shape import NotFlowsError
from fedids.flows.sources import Source, sources_of

Paths = str | Path | Sequence[str | Path]

_SECONDS_UNTIL_FINISHED = 3600

_log = logging.getLogger("fedids")


def stream_flows(paths: Paths, options: ReadOptions | None = None) -> Iterator[Flows]:
    """Batches of some tens of thousands of flows, in the order of the input. Some may be empty."""
    options = options or ReadOptions()
    paths = [paths] if isinstance(paths, str | Path) else list(paths)
    if not paths:
        raise FedidsError("no input was given. Name a file, a folder, or - for standard input.")
    # A mistake in the mapping is no fault of any file.
    Catalogue(options.mapping)
    with ExitStack() as stack:
        alerts = None
        if options.alert_labels:
            alerts, paths = _read_alerts(paths, options, stack)
        batches = _stream(paths, flow_sources(paths, options, stack), options)
        if alerts:
            batches = (replace(f, table=alerts.apply(f.table, f.source, options.unmatched)) for f in batches)
        yield from _with_label_file(batches, options)


@contextmanager
def salvaged_flows(
    paths: Paths, options: ReadOptions, read: Callable[[Paths, ReadOptions], Iterator[Flows]] = stream_flows
) -> Iterator[Iterator[Flows]]:
    """The flows that can be read. Damaged files are an error only after the block has given its result."""
    tally = Tally()

    def batches() -> Iterator[Flows]:
        nonlocal tally
        for flows in read(paths, replace(options, salvage=True)):
            tally += flows.tally
            yield flows

    yield batches()
    raise_if_damaged(tally)


def _stream(paths: list[str | Path], sources: list[list[Source]], options: ReadOptions) -> Iterator[Flows]:
    position, faults, last_useful = 0, list[FedidsError](), None
    for path, files in zip(paths, sources, strict=True):
        tally, last, useful, known_faults = Tally(), None, not files, len(faults)
        for source in files:
            first = position
            try:
                for flows in _read(source, options):
                    tally, last = tally + flows.tally, flows
                    if flows.tally.rows or flows.names.height or flows.ongoing.height:
                        useful, last_useful = True, flows
                    position += flows.tally.rows + flows.tally.rejected + flows.replies.height
                    table = flows.table.with_columns(pl.col("row") + first)
                    yield replace(flows, table=table, replies=flows.replies.select(pl.all() + first))
            except FedidsError as error:
                _note(error, faults, options)
            if last:
                options = _keeping_types(options, last)
        if not useful and len(faults) == known_faults:
            _note(_why_no_rows(str(path), tally, last), faults, options)
    if faults and last_useful is None:
        raise FedidsError("\n".join(map(str, faults))) if faults[1:] else faults[0]
    if faults and last_useful:
        yield Flows(
            last_useful.table.clear(),
            last_useful.format,
            last_useful.source,
            Tally(damaged=tuple(map(str, faults))),
        )


def _note(fault: FedidsError, faults: list[FedidsError], options: ReadOptions) -> None:
    if not options.salvage:
        raise fault
    faults.append(fault)


def read_flows(paths: Paths, options: ReadOptions | None = None) -> Flows:
    """Every flow in one table. With mixed formats, a column is null in the rows of those that lack it."""
    flows = join(list(stream_flows(paths, options)))
    return replace(flows, source=str(paths) if isinstance(paths, str | Path) else ", ".join(map(str, paths)))


def frame_flows(frame: Any, options: ReadOptions | None = None) -> Flows:
    """A Polars or pandas data frame, recognised by its columns as a file would be."""
    source, options = "the data frame", options or ReadOptions()
    if options.alert_labels:
        raise FedidsError("labels from alerts need the logs themselves, not a data frame.")
    with naming(source):
        flows = join(list(assemble([as_polars(frame)], options, source)))
    _check_dates(flows)
    if not flows.tally.rows:
        raise _why_no_rows(source, flows.tally, flows)
    return join(list(_with_label_file([flows], options)))


def _with_label_file(batches: Iterable[Flows], options: ReadOptions) -> Iterator[Flows]:
    if not options.label_file:
        yield from batches
        return
    given = options.label_file
    labels = LabelFiles(list(map(Path, [given] if isinstance(given, str | Path) else given)), options)
    for flows in batches:
        yield replace(flows, table=labels.apply(flows.table, flows.source))
    for path, lines in {} if options.quiet else labels.unused_lines().items():
        listed = ", ".join(map(str, lines[:20]))
        _log.warning(
            "%s: no flow matches line %s. Times without a zone were taken as %s.",
            path,
            listed,
            options.timezone,
        )


def _read_alerts(
    paths: list[str | Path], options: ReadOptions, stack: ExitStack
) -> tuple[AlertLabels, list[str | Path]]:
    """In a pass of its own, as an alert may lie in another file than its flow. Also the paths with flows."""

    def chunks(source: Source) -> Iterator[bytes]:
        if source.is_pipe:
            raise FedidsError(
                f"{source.name}: labels from alerts need two passes. Save the log to a file first."
            )
        try:
            with naming(source.name), source.open() as content:
                yield from content.chunks()
        except FedidsError as error:
            # The pass over the flows meets this again, and reports it.
            _note(error, [], options)

    def has_flows(source: Source) -> bool:
        try:
            return any(flows.tally.rows for flows in _read(source, options) if flows.format != "table")
        except FedidsError:
            return False

    found, with_flows = [], []
    for path in paths:
        sources, several = sources_of(path, stack)
        found += [alerts_in(chunks(source)) for source in sources]
        if several or found[-1].is_empty() or has_flows(sources[0]):
            with_flows.append(path)
    if not any(map(len, found)):
        raise FedidsError(
            f"{', '.join(map(str, paths))}: there are no Suricata alerts or Zeek notices to take labels from."
        )
    return AlertLabels(pl.concat(found)), with_flows or paths


def _read(source: Source, options: ReadOptions) -> Iterator[Flows]:
    with naming(source.name), source.open() as content:
        if not content.start.startswith((PARQUET, *pcap.MAGIC)):
            yield from _read_text(content, source, options)
            return
        file = content.as_file()
        content.check()
        if content.start.startswith(PARQUET):
            yield from map(_check_dates, assemble(parquet_batches(file), options, source.name))
            return
        size = file.stat().st_size
        for flows in assemble(pcap.pcap_batches(file), options, source.name):
            yield replace(flows, format="pcap", tally=replace(flows.tally, raw_bytes=size))
            size = 0


def _read_text(content: Content, source: Source, options: ReadOptions) -> Iterator[Flows]:
    chunks = content.blocks() if is_document(content.head) else content.chunks()
    first = next(chunks, b"")
    parser = open_parser(first if first.endswith(b"\n") else first + b"\n", options, source.name)
    if parser is None:
        content.check()
        raise NotFlowsError("the file ends inside its header." if first.strip() else "the file is empty.")
    fault = None
    try:
        for chunk in chain([first], chunks):
            unfinished = not chunk.endswith(b"\n") and options.activity and _may_grow(source, content, parser)
            if unfinished:
                _log.warning("%s: its last line has no end yet, and is left for a later run.", source.name)
            yield _check_dates(parser.parse(chunk[: chunk.rfind(b"\n") + 1] if unfinished else chunk))
    except FedidsError as error:
        fault = error
    rest = parser.flush()
    if rest.tally != Tally() or rest.names.height:
        yield rest
    if fault:
        raise fault


def _may_grow(source: Source, content: Content, parser: Parser) -> bool:
    """Whether a last line without its end may yet become another flow than it seems to be."""
    recent = (
        source.path
        and not content.is_packed
        and time.time() - source.path.stat().st_mtime < _SECONDS_UNTIL_FINISHED
    )
    return bool(recent) and parser.ends_in_a_value


def _check_dates(flows: Flows) -> Flows:
    """A stray date that could be read two ways is a bad line. If most are so, the user must say which."""
    if 2 * flows.tally.reasons.get(AMBIGUOUS_DATE, 0) > flows.tally.rows + flows.tally.rejected:
        raise FedidsError(
            "a date such as 01/02/2024 may have its day or its month first. "
            "Write dates as 2024-02-01, or pass --day-first or --month-first."
        )
    return flows


def _keeping_types(options: ReadOptions, flows: Flows) -> ReadOptions:
    """Later files of a generic table get the column types of the first."""
    types = {name: dtype == pl.String for name, dtype in flows.table.schema.items() if "." in name}
    return replace(options, categorical={**types, **options.categorical})


def _why_no_rows(name: str, tally: Tally, last: Flows | None) -> FedidsError:
    if tally.rejected:
        why = f"every record was rejected ({tally.describe_rejected()})"
    elif last is None:
        why = "the capture has no IP packets"
    elif last.format == "suricata":
        why = "it has no events of type flow. Add 'flow' to the eve-log types in suricata.yaml"
    else:
        why = "it has a header but no records of flows"
    return (FedidsError if tally.rejected else NotFlowsError)(f"{name}: no usable rows: {why}.")

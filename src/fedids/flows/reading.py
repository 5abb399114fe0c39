"""The entry points for reading whole inputs: `stream_flows`, `read_flows` and `frame_flows`."""

import logging
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.times import DAY
from fedids.flows import pcap
from fedids.flows.connections import Connections
from fedids.flows.converter import AMBIGUOUS_DATE
from fedids.flows.files.content import Content
from fedids.flows.files.selection import flow_sources
from fedids.flows.files.sources import Source, sources_of
from fedids.flows.formats import Catalogue
from fedids.flows.frames import PARQUET, as_polars, assemble, parquet_batches
from fedids.flows.labels.alert_labels import AlertLabels
from fedids.flows.labels.alerts import alerts_in
from fedids.flows.labels.label_file import LabelFiles
from fedids.flows.parser import Parser, SystemLogError, errors_named, join, open_parser
from fedids.flows.record import SYSTEM_LOG, Flows, ReadCounts, ReadOptions, raise_if_damaged, records_in
from fedids.flows.shapes.shape import NotFlowsError
from fedids.flows.shapes.wrappers import is_document
from fedids.flows.values.times import ambiguous_date

Paths = str | Path | Sequence[str | Path]

_SECONDS_UNTIL_FINISHED = 3600
# Some archives and images give all their files a false date before this one.
_YEAR_2000 = 946_684_800
_HALF_A_YEAR, _NEWEST_FILES = 182 * DAY, 8
_STAMP_WITHOUT_YEAR = re.compile(rb"(?m)^(<\d+>)?[A-Z][a-z]{2} +\d+ \d\d:")
_PREVIEW_BYTES = 1 << 16

_log = logging.getLogger("fedids")


def stream_flows(paths: Paths, options: ReadOptions | None = None) -> Iterator[Flows]:
    """Yield batches of some tens of thousands of flows, in the order of the input. Some may be empty."""
    with ExitStack() as stack:
        options = options or ReadOptions()
        inputs = Inputs(paths, options, stack)
        connections = Connections(options.activity, (source.name for source in inputs.sources))
        for source in inputs.sources:
            for flows in inputs.read(source):
                yield flows if options.as_logged else inputs.labelled(connections.add(flows))
            yield from (inputs.labelled(flows) for flows, _ in connections.end_of_file(source.name))
        for flows in inputs.finish():
            yield flows if options.as_logged else inputs.labelled(connections.add(flows))


@dataclass
class _Progress:
    """What the files of one path have given so far."""

    path: str
    files_left: int
    counts: ReadCounts = field(default_factory=ReadCounts)
    last: Flows | None = None
    gave_nothing: bool = True
    """Whether the path has so far given neither a usable row nor an error."""


class Inputs:
    """The files that some paths stand for. The caller reads each once, in any order or interleaved.

    With `skip_useless`, a folder without flows counts as a damaged file, and so does not stop the others.
    """

    def __init__(
        self, paths: Paths, options: ReadOptions, stack: ExitStack, *, skip_useless: bool = False
    ) -> None:
        paths = [paths] if isinstance(paths, str | Path) else list(paths)
        if not paths:
            raise FedidsError("no input was given. Name a file, a folder, or - for standard input.")
        # A mistake in the mapping is raised here, so that no file is blamed for it.
        Catalogue(options.mapping)
        self._options, self._position = replace(options, as_logged=True), 0
        self._faults: list[FedidsError] = []
        self._last_useful: Flows | None = None
        self._system_log: SystemLogError | None = None
        self._alerts: AlertLabels | None = None
        if options.alert_labels:
            self._alerts, paths = _read_alerts(paths, options, stack)
        chosen = flow_sources(paths, options, stack, self._faults if skip_useless else None)
        self._labels = _label_files(options)
        self._progress: dict[Source, _Progress] = {}
        for path, files in zip(paths, chosen, strict=True):
            self._progress |= dict.fromkeys(files, _Progress(str(path), len(files)))
        self.sources = list(self._progress)
        if options.activity and options.written_by is None and self.sources[1:]:
            self._options = replace(self._options, written_by=_written_by_from_flows(self.sources, options))

    def read(self, source: Source, block_bytes: Callable[[], int] | None = None) -> Iterator[Flows]:
        """Yield one file's records as logged.

        Their `row` continues from the rows that other files gave before.
        """
        progress, first = self._progress[source], self._position
        try:
            for flows in _read(source, self._options, block_bytes):
                progress.counts, progress.last = progress.counts + flows.counts, flows.emptied()
                # A system log without any login or request is still a valid input.
                if records_in(flows).rows or (flows.format == SYSTEM_LOG and not flows.counts.rejected):
                    progress.gave_nothing, self._last_useful = False, progress.last
                self._position += flows.counts.rows + flows.counts.rejected
                yield _renumbered(flows, first)
        except SystemLogError as error:  # it may lie among the flow logs only to provide their labels
            progress.gave_nothing, self._system_log = False, error
        except FedidsError as error:
            progress.gave_nothing = False
            _add_fault(error, self._faults, self._options)
        if progress.last:
            self._options = _keeping_types(self._options, progress.last)
        progress.files_left -= 1
        if progress.gave_nothing and not progress.files_left:
            _add_fault(
                _why_no_rows(progress.path, progress.counts, progress.last), self._faults, self._options
            )

    def finish(self) -> Iterator[Flows]:
        """Yield an empty batch that lists the damaged files, if there are any.

        Raise if nothing was usable.
        """
        if faults := self._faults:
            if self._last_useful is None:
                raise FedidsError("\n".join(map(str, faults))) if faults[1:] else faults[0]
            yield replace(self._last_useful, counts=ReadCounts(damaged=tuple(map(str, faults))))
        if self._system_log and self._last_useful is None:
            raise self._system_log
        _warn_of_unused(self._labels, self._options)

    def labelled(self, flows: Flows) -> Flows:
        table = flows.table
        if self._alerts:
            table = self._alerts.apply(table, flows.source, self._options.unmatched)
        return replace(flows, table=self._labels.apply(table, flows.source) if self._labels else table)


def _renumbered(flows: Flows, rows: int) -> Flows:
    return replace(flows, table=flows.table.with_columns(pl.col("row") + rows)) if rows else flows


def first_flows(source: Source, options: ReadOptions) -> Flows | None:
    """Return the first flows of a file, or None if it is a pipe or cannot be read."""
    if source.is_pipe:
        return None
    options = replace(options, as_logged=True)
    with suppress(FedidsError), closing(_read(source, options, lambda: _PREVIEW_BYTES)) as batches:
        return next((flows for flows in batches if records_in(flows).rows), None)
    return None


def _last_change(source: Source) -> float:
    return source.path.stat().st_mtime if source.path else 0.0


def _written_by_from_flows(sources: list[Source], options: ReadOptions) -> float | None:
    """Return a `written_by` that dates lines without a year within half a year of the newest flow logs."""

    def lacks_years(source: Source) -> bool:
        with suppress(FedidsError), source.open() as content:
            return bool(_STAMP_WITHOUT_YEAR.search(content.start))
        return False

    dated = [source for source in sources if source.is_pipe or not lacks_years(source)]
    if len(dated) == len(sources):
        return None
    newest = sorted(dated, key=_last_change)[-_NEWEST_FILES:]
    tables = (flows.table for source in newest if (flows := first_flows(source, options)))
    starts = [table["start"].dt.epoch("s").median() for table in tables if "start" in table]
    latest = max((start for start in starts if isinstance(start, float)), default=0.0)
    return min(latest + _HALF_A_YEAR, time.time()) if latest > _YEAR_2000 else None


@contextmanager
def salvaged_flows(
    paths: Paths, options: ReadOptions, read: Callable[[Paths, ReadOptions], Iterator[Flows]] = stream_flows
) -> Iterator[Iterator[Flows]]:
    """Provide the flows that can be read. Damaged files raise an error only after the `with` block ends."""
    counts = ReadCounts()

    def batches() -> Iterator[Flows]:
        nonlocal counts
        for flows in read(paths, replace(options, salvage=True)):
            counts += flows.counts
            yield flows

    yield batches()
    raise_if_damaged(counts)


def _add_fault(fault: FedidsError, faults: list[FedidsError], options: ReadOptions) -> None:
    if not options.salvage:
        raise fault
    faults.append(fault)


def read_flows(paths: Paths, options: ReadOptions | None = None) -> Flows:
    """Return every flow in one table.

    With mixed formats, a column is null in the rows of those that lack it.
    """
    flows = join(list(stream_flows(paths, options)))
    return replace(flows, source=str(paths) if isinstance(paths, str | Path) else ", ".join(map(str, paths)))


def frame_flows(frame: Any, options: ReadOptions | None = None) -> Flows:
    """Return the flows in a Polars or pandas data frame, whose format is recognised by its columns."""
    source, options = "the data frame", options or ReadOptions()
    if options.alert_labels:
        raise FedidsError("labels from alerts need the logs themselves, not a data frame.")
    with errors_named(source):
        flows = join(list(assemble([as_polars(frame)], options, source)))
    _check_dates(flows)
    if not flows.counts.rows:
        raise _why_no_rows(source, flows.counts, flows)
    if labels := _label_files(options):
        flows = replace(flows, table=labels.apply(flows.table, flows.source))
    _warn_of_unused(labels, options)
    return flows


def _label_files(options: ReadOptions) -> LabelFiles | None:
    if not (given := options.label_file):
        return None
    return LabelFiles(list(map(Path, [given] if isinstance(given, str | Path) else given)), options)


def _warn_of_unused(labels: LabelFiles | None, options: ReadOptions) -> None:
    if labels is None or options.quiet:
        return
    for path, lines in labels.unused_lines().items():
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
    """Read all alerts first, since an alert may lie in another file than its flow.

    Return the labeller, and the paths that are left when those with only alerts are taken out.
    """

    def chunks(source: Source) -> Iterator[bytes]:
        if source.is_pipe:
            raise FedidsError(
                f"{source.name}: labels from alerts need two passes. Save the log to a file first."
            )
        try:
            with errors_named(source.name), source.open() as content:
                yield from content.chunks()
        except FedidsError as error:
            # When salvaging, the error is dropped here, since the pass over the flows reports it.
            _add_fault(error, [], options)

    def has_flows(source: Source) -> bool:
        try:
            return any(flows.counts.rows for flows in _read(source, options) if flows.format != "table")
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


def _read(
    source: Source, options: ReadOptions, block_bytes: Callable[[], int] | None = None
) -> Generator[Flows]:
    with errors_named(source.name), source.open() as content:
        if not content.start.startswith((PARQUET, *pcap.MAGIC)):
            yield from _read_text(content, source, options, block_bytes)
            return
        file = content.as_file()
        content.check()
        if content.start.startswith(PARQUET):
            yield from map(_check_dates, assemble(parquet_batches(file), options, source.name))
            return
        size = file.stat().st_size
        for flows in assemble(pcap.pcap_batches(file), options, source.name):
            yield replace(flows, format="pcap", counts=replace(flows.counts, raw_bytes=size))
            size = 0


def _read_text(
    content: Content, source: Source, options: ReadOptions, block_bytes: Callable[[], int] | None
) -> Iterator[Flows]:
    chunks = content.blocks() if is_document(content.head) else content.chunks(block_bytes)
    first = next(chunks, b"")
    if (changed := _last_change(source)) > _YEAR_2000:
        options = replace(options, written_by=min(changed, options.written_by or changed))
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
    if rest.counts != ReadCounts() or rest.names.height or rest.actions.height:
        yield rest
    if fault:
        raise fault


def _may_grow(source: Source, content: Content, parser: Parser) -> bool:
    """Return whether a last line without a line break may still be half written, and so give a wrong flow."""
    recent = (
        source.path
        and not content.is_compressed
        and time.time() - source.path.stat().st_mtime < _SECONDS_UNTIL_FINISHED
    )
    return bool(recent) and parser.ends_in_a_value


def _check_dates(flows: Flows) -> Flows:
    """Raise if most dates could be read two ways. A few such dates are merely rejected lines."""
    if 2 * flows.counts.reasons.get(AMBIGUOUS_DATE, 0) > flows.counts.rows + flows.counts.rejected:
        raise ambiguous_date("a date such as 01/02/2024")
    return flows


def _keeping_types(options: ReadOptions, flows: Flows) -> ReadOptions:
    """Return options under which later files of a generic table get the same column types as this one."""
    types = {name: dtype == pl.String for name, dtype in flows.table.schema.items() if "." in name}
    return replace(options, categorical={**types, **options.categorical})


def _why_no_rows(name: str, counts: ReadCounts, last: Flows | None) -> FedidsError:
    if counts.rejected:
        why = f"every record was rejected ({counts.describe_rejected()})"
    elif last is None:
        why = "the capture has no IP packets"
    elif last.format == "suricata":
        why = "it has no events of type flow. Add 'flow' to the eve-log types in suricata.yaml"
    else:
        why = "it has a header but no records of flows"
    return (FedidsError if counts.rejected else NotFlowsError)(f"{name}: no usable rows: {why}.")

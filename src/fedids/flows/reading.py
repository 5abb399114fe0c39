"""Paths to flows."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows import pcap
from fedids.flows.alert_labels import AlertLabels
from fedids.flows.format import NotFlowsError
from fedids.flows.formats import table as plain_table
from fedids.flows.formats import zeek
from fedids.flows.frames import as_polars, assemble, parquet_batches
from fedids.flows.label_file import LabelFile
from fedids.flows.parser import join, naming, open_parser
from fedids.flows.record import Flows, ReadOptions, Tally
from fedids.flows.sources import Content, Source, opened, sources_of

Paths = str | Path | Sequence[str | Path]

_PARQUET = b"PAR1"
_OPEN_CONNECTIONS = re.compile(f"({zeek.OPEN_CONNECTIONS})[^/]*$")
_TABLE_NAME = re.compile(r"(?i)\.(csv|tsv|arff|parquet)(\.(gz|bz2|xz))?$")

_log = logging.getLogger("fedids")


def stream_flows(paths: Paths, options: ReadOptions | None = None) -> Iterator[Flows]:
    """Batches of some tens of thousands of flows, in the order of the input. Some may be empty."""
    options = options or ReadOptions()
    paths = [paths] if isinstance(paths, str | Path) else list(paths)
    if not paths:
        raise FedidsError("no input was given. Name a file, a folder, or - for standard input.")
    alerts = _read_alerts(paths) if options.alert_labels else None
    batches = _stream(paths, options)
    if alerts:
        batches = (replace(f, table=alerts.apply(f.table, f.format, f.source)) for f in batches)
    yield from _with_label_file(batches, options)


def _stream(paths: list[str | Path], options: ReadOptions) -> Iterator[Flows]:
    position = 0
    for path in paths:
        tally, last, active = Tally(), None, False
        for source in flow_sources(path, options.activity):
            first = position
            for flows in _read(source, options):
                tally, last = tally + flows.tally, flows
                active |= flows.names.height + flows.ongoing.height > 0
                position += flows.tally.rows + flows.tally.rejected + flows.replies.height
                table = flows.table.with_columns(pl.col("row") + first)
                yield replace(flows, table=table, replies=flows.replies.select(pl.all() + first))
            if last:
                options = _keeping_types(options, last)
        if not active:
            _require_rows(str(path), tally, last)


def read_flows(paths: Paths, options: ReadOptions | None = None) -> Flows:
    """Every flow in one table. With mixed formats, a column is null in the rows of those that lack it."""
    flows = join(list(stream_flows(paths, options)))
    return replace(flows, source=str(paths) if isinstance(paths, str | Path) else ", ".join(map(str, paths)))


def frame_flows(frame: Any, options: ReadOptions | None = None) -> Flows:
    """A Polars or pandas data frame, recognised by its columns as a file would be."""
    source, options = "the data frame", options or ReadOptions()
    if options.alert_labels:
        raise FedidsError("labels from alerts need Suricata's log itself, not a data frame.")
    with naming(source):
        flows = join(list(assemble([as_polars(frame)], options, source)))
    _require_rows(source, flows.tally, flows)
    return join(list(_with_label_file([flows], options)))


def _with_label_file(batches: Iterable[Flows], options: ReadOptions) -> Iterator[Flows]:
    if options.label_file is None:
        yield from batches
        return
    labels = LabelFile(Path(options.label_file), options)
    for flows in batches:
        yield replace(flows, table=labels.apply(flows.table, flows.source))
    if labels.unused_lines:
        _log.warning(
            "%s: no flow matches line %s. Times without a zone were taken as %s.",
            options.label_file,
            ", ".join(map(str, sorted(labels.unused_lines)[:20])),
            options.timezone,
        )


def _read_alerts(paths: list[str | Path]) -> AlertLabels:
    """In a pass of its own, as an alert may lie in another file than its flow."""

    def chunks(path: str | Path) -> Iterator[bytes]:
        for source in flow_sources(path):
            with naming(source.name), opened(source) as content:
                if source.is_pipe:
                    raise FedidsError("labels from alerts need two passes. Save the log to a file first.")
                yield from content.chunks()

    alerts = AlertLabels(chain.from_iterable(map(chunks, paths)))
    if not alerts:
        raise FedidsError(f"{', '.join(map(str, paths))}: there are no Suricata alerts to take labels from.")
    return alerts


def flow_sources(path: str | Path, activity: bool = False) -> Iterator[Source]:
    """The file itself, or those in a folder or archive that hold flows."""
    with sources_of(path) as (sources, several):
        chosen = _with_flows(sources, activity) if several else sources
        if not chosen:
            raise FedidsError(f"{path}: none of its files is a flow log or a table.")
        kept = set(chosen)
        for source in sources:
            if _TABLE_NAME.search(source.name) and source not in kept:
                _log.warning("Passing over %s, which is in no known flow format.", source.name)
        yield from chosen


def is_read(file: Path, path: Path) -> bool:
    """Whether `path` is the file, or a folder whose flows would come from it too."""
    if not path.is_dir():
        return path.is_file() and path.samefile(file)
    with sources_of(path) as (sources, _):
        same = [source for source in sources if source.path and source.path.samefile(file)]
        return bool(same) and same[0] in _with_flows(sources, activity=True)


def _with_flows(sources: list[Source], activity: bool) -> list[Source]:
    """Tables of no known format count only where nothing else does: beside logs they are notes or labels."""
    formats = [(source, _format_in(source, activity)) for source in sources]
    known = [source for source, name in formats if name not in (None, plain_table.NAME)]
    return known or [source for source, name in formats if name and _TABLE_NAME.search(source.name)]


def _format_in(source: Source, activity: bool) -> str | None:
    if _OPEN_CONNECTIONS.search(source.name) and not activity:
        return None
    try:
        with naming(source.name), opened(source) as content:
            if content.head.startswith(pcap.MAGIC):
                return "pcap"
            if content.head.startswith(_PARQUET):
                return next(_read_content(content, ReadOptions(day_first=True), source.name)).format
            if not _TABLE_NAME.search(source.name) and content.head.startswith((b"\xff\xfe", b"\xfe\xff")):
                return None
            parser = open_parser(
                content.head + b"\n", ReadOptions(day_first=True, activity=activity), source.name
            )
            return parser.format if parser else None
    except NotFlowsError:
        return None


def _read(source: Source, options: ReadOptions) -> Iterator[Flows]:
    with naming(source.name), opened(source) as content:
        yield from _read_content(content, options, source.name)


def _read_content(content: Content, options: ReadOptions, name: str) -> Iterator[Flows]:
    if content.head.startswith(_PARQUET):
        yield from assemble(parquet_batches(content.as_file()), options, name)
    elif content.head.startswith(pcap.MAGIC):
        file = content.as_file()
        size = file.stat().st_size
        for flows in assemble(pcap.pcap_batches(file), options, name):
            yield replace(flows, format="pcap", tally=replace(flows.tally, raw_bytes=size))
            size = 0
    else:
        chunks = content.chunks()
        first = next(chunks, b"")
        parser = open_parser(first if first.endswith(b"\n") else first + b"\n", options, name)
        if parser is None:
            raise FedidsError("the file ends inside its header." if first.strip() else "the file is empty.")
        yield from map(parser.parse, chain([first], chunks))
        rest = parser.flush()
        if rest.tally != Tally() or rest.names.height:
            yield rest


def _keeping_types(options: ReadOptions, flows: Flows) -> ReadOptions:
    """Later files of a generic table get the column types of the first."""
    types = {name: dtype == pl.String for name, dtype in flows.table.schema.items() if "." in name}
    return replace(options, categorical={**types, **options.categorical})


def _require_rows(name: str, tally: Tally, last: Flows | None) -> None:
    if tally.rows:
        return
    if tally.rejected:
        why = f"every record was rejected ({tally.describe_rejected()})"
    elif last is None:
        why = "the capture has no IP packets"
    elif last.format == "suricata":
        why = "it has no events of type flow. Add 'flow' to the eve-log types in suricata.yaml"
    else:
        why = "it has a header but no records"
    raise FedidsError(f"{name}: no usable rows: {why}.")

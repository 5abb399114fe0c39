"""Chooses which of the files in folders and archives are read."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.flows import pcap
from fedids.flows.files.compression import SUFFIX
from fedids.flows.files.sources import Source, opened_file, sources_of
from fedids.flows.formats import table as plain_table
from fedids.flows.formats import zeek
from fedids.flows.frames import PARQUET, assemble, parquet_batches
from fedids.flows.limits import LONGEST_LINE
from fedids.flows.parser import recognise
from fedids.flows.record import SYSTEM_LOG, ReadOptions
from fedids.flows.shapes.shape import NotFlowsError
from fedids.flows.shapes.wrappers import is_document
from fedids.flows.system_logs.recognition import SystemLog

_COMPRESSED = rf"({SUFFIX}|\.zstd)?$"
_OPEN_CONNECTIONS = re.compile(f"({zeek.OPEN_CONNECTIONS})[^/]*$")
_TABLE_NAME = re.compile(rf"(?i)\.(csv|tsv|arff|parquet){_COMPRESSED}")
_EMPTY, _UNREADABLE = "(empty)", "(unreadable)"
_MOST_NAMED = 20

_log = logging.getLogger("fedids")


def flow_sources(
    paths: Sequence[str | Path],
    options: ReadOptions,
    stack: ExitStack,
    faults: list[FedidsError] | None = None,
) -> list[list[Source]]:
    """Return the sources of each path: the file itself, or the files in a folder or archive that hold flows.

    A path with no such file is an error. It is added to `faults` if that list is given, and raised otherwise.
    """
    chosen = []
    for path in paths:
        sources, several = sources_of(path, stack)
        chosen.append(_with_flows(sources, options) if several else sources)
        kept = set(chosen[-1])
        others = [source.name.removeprefix(f"{path}/") for source in sources if source not in kept]
        if not kept:
            found = f" ({_listed(others)}). Name a file to see why not" if others else ""
            fault = FedidsError(f"{path}: none of its files is a flow log or a table{found}.")
            if faults is None:
                raise fault
            faults.append(fault)
        elif others and not options.quiet:
            _log.warning("%s: skipping files in no known flow format: %s", path, _listed(others))
    copies = _copies([source for sources in chosen for source in sources])
    if copies and not options.quiet:
        names = _listed(sorted(source.name for source in copies))
        _log.warning("Skipping duplicates of logs that exist both compressed and uncompressed: %s", names)
    return [[source for source in sources if source not in copies] for sources in chosen]


def is_read(file: Path, path: Path) -> bool:
    """Return whether reading `path` would read `file`, either as the path itself or from inside a folder."""
    if not path.is_dir():
        return path.is_file() and path.samefile(file)
    with ExitStack() as stack:
        sources, _ = sources_of(path, stack)
        same = [source for source in sources if source.path and source.path.samefile(file)]
        return bool(same) and same[0] in _with_flows(sources, ReadOptions(activity=True))


def is_system_log(file: Path) -> bool:
    source = Source(str(file), partial(opened_file, file))
    return file.is_file() and _format_in(source, ReadOptions(activity=True)) == SYSTEM_LOG


def _with_flows(sources: list[Source], options: ReadOptions) -> list[Source]:
    """Return the sources that are worth reading.

    A table of no known format is chosen only if there are no logs, since beside logs it usually holds notes
    or labels. A file that cannot be read is kept, so that its error is reported. An empty file is kept if it
    is named like a chosen flow log. An empty system log is not, since those are often empty after a rotation.
    """
    probe = ReadOptions(day_first=True, mapping=options.mapping, activity=options.activity)
    formats = {source: _format_in(source, probe) for source in sources}
    logs = {
        source
        for source, name in formats.items()
        if name not in (None, _EMPTY, _UNREADABLE, plain_table.NAME, SYSTEM_LOG)
    }
    tables = {source for source, name in formats.items() if name and _TABLE_NAME.search(source.name)}
    has_system_logs = SYSTEM_LOG in formats.values()
    logs = logs or (set() if has_system_logs and options.activity else tables)
    kinds = {_kind(source.name) for source in logs}
    return [
        source
        for source, name in formats.items()
        if source in logs
        or name in (SYSTEM_LOG, _UNREADABLE)
        or (name == _EMPTY and _kind(source.name) in kinds)
    ]


def _format_in(source: Source, options: ReadOptions) -> str | None:
    if _OPEN_CONNECTIONS.search(source.name) and not options.activity:
        return None
    try:
        with source.open() as content:
            if content.start.startswith(pcap.MAGIC):
                return "pcap"
            if content.start.startswith(PARQUET):
                return next(assemble(parquet_batches(content.as_file()), options, source.name)).format
            in_long_line = b"\n" not in content.head[:LONGEST_LINE] and not is_document(content.head)
            head = next(content.chunks(), b"") if in_long_line else content.head
            if (found := recognise(head + b"\n", options)) is None:
                content.check()
                return _EMPTY
            if isinstance(found, SystemLog):
                return SYSTEM_LOG
            format, header = found
            if format.name == plain_table.NAME and not _TABLE_NAME.search(source.name):
                return None
            # A format may still refuse what it has recognised, as Zeek's refuses dns.log outside detection.
            format.columns(header, options)
            return format.name
    except NotFlowsError:
        return None
    except FedidsError:
        return _UNREADABLE


def _copies(sources: list[Source]) -> set[Source]:
    """Find the logs that lie beside their own compressed copies, and return the shorter of each pair.

    Either one may be half written.
    """
    by_name = {source.name: source for source in sources if not source.is_pipe}
    copies = set()
    for name, compressed in by_name.items():
        plain = by_name.get(re.sub(_COMPRESSED, "", name, count=1))
        if plain is not None and plain != compressed:
            with suppress(FedidsError), plain.open() as first, compressed.open() as second:
                if (shorter := first.shorter_copy(second)) is not None:
                    copies.add(plain if shorter is first else compressed)
    return copies


def _kind(name: str) -> str:
    """Return a log's name without the dates and numbers that rotation adds."""
    return re.split(r"[\d.]", name.rpartition("/")[2])[0].rstrip("-_")


def _listed(names: Sequence[str]) -> str:
    """List the names for a message. If there are many, list one of each kind."""
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    counts, first = Counter(map(_kind, names)), {_kind(name): name for name in reversed(names)}
    return ", ".join(
        first[kind] + (f" and {count - 1:,} like it" if count > 1 else "") for kind, count in counts.items()
    )

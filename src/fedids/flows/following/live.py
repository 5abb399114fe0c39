"""Turns a log that is still being written into batches of flows, and keeps a position for restarts."""

import base64
import os
import re
import select
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.flows.following.rotation import Chunk, Position, Tail
from fedids.flows.format import CORRECTED
from fedids.flows.parser import Parser, open_parser
from fedids.flows.record import Flows, ReadCounts, ReadOptions, records_in

Batches = list[Flows | None]
"""A list of batches, in which None marks the end of one file and the start of the next."""

_SAVED_HEADER_BYTES = 16 << 10
_FIELDS = re.compile(rb"(?m)^#fields.*\n")


class _Pipe:
    """Standard input, which has no position to keep."""

    position = None

    def __init__(self) -> None:
        self._rest, self._started, self.ended = b"", False, False
        self.losses: list[str] = []

    def close(self) -> None:
        pass

    def read(self) -> Chunk | None:
        while (
            not self.ended
            and len(self._rest) < BOUNDS.chunk_bytes
            and select.select([sys.stdin], [], [], 0)[0]
        ):
            block = os.read(sys.stdin.fileno(), BOUNDS.chunk_bytes)
            self._rest, self.ended = self._rest + block, not block
        full = len(self._rest) >= BOUNDS.chunk_bytes
        end = self._rest.rfind(b"\n") + 1
        if self.ended or (full and not end):
            end = len(self._rest)
        if not end:
            return None
        lines, self._rest = self._rest[:end], self._rest[end:]
        cut = None if self._started else b""
        self._started = True
        return Chunk(lines, full, cut)


class LiveLog:
    """Follows one log, or standard input if there is no path, and returns its records as logged.

    `saved` is the `position` of an earlier run. `losses` collects messages about flows that could not be
    read.
    """

    def __init__(self, path: Path | None, options: ReadOptions, saved: Mapping[str, Any]) -> None:
        self.name, self._options = name_of(path), replace(options, as_logged=True)
        self._lines = Tail(path, Position(**saved["file"]) if saved else None) if path else _Pipe()
        self.losses, self.more = self._lines.losses, False
        # The start of the last file that had a header is saved, so that its parser can be made again.
        self._saved_header: bytes = saved.get("primer", "").encode("latin-1")
        self._parser = self._parser_from_saved_header()
        self._unparsed = b""
        # State format 2 kept the records that waited for replies with the position.
        self._waiting: str | None = saved.get("waiting")

    @property
    def ended(self) -> bool:
        return isinstance(self._lines, _Pipe) and self._lines.ended and not self.more

    @property
    def position(self) -> dict[str, Any] | None:
        """The position just past what `poll` has returned, ready for JSON. It is None if there is none to
        keep.
        """
        if self._lines.position is None or self._unparsed:
            return None
        position = {"file": vars(self._lines.position), "primer": self._saved_header.decode("latin-1")}
        return position | ({"waiting": self._waiting} if self._waiting else {})

    def close(self) -> None:
        self._lines.close()

    def poll(self) -> Batches:
        """Return what has arrived since the last call."""
        batches: Batches = []
        if self._waiting and self._parser:
            like, waited = self._parser.parse(b""), pl.read_ipc(base64.b64decode(self._waiting))
            known = [name for name in like.table.columns if name.removeprefix(CORRECTED) in waited]
            waited = waited.select(pl.col(name.removeprefix(CORRECTED)).alias(name) for name in known)
            table = pl.concat([like.table, waited], how="diagonal_relaxed")
            batches, self._waiting = [replace(like, table=table, counts=ReadCounts(table.height))], None
        return batches + self._read()

    def flush(self) -> Batches:
        """Return the DNS queries that are still waiting for an answer."""
        return [self._parser.flush()] if self._parser else []

    def _read(self) -> Batches:
        chunk = self._lines.read()
        self.more = bool(chunk and chunk.more)
        if chunk is None:
            return []
        batches: Batches = []
        # A writer that does not append leaves zeros where a truncated file's content was.
        lines = self._unparsed + chunk.lines.lstrip(b"\0")
        if chunk.cut is not None and self._parser:
            first = lines[: lines.find(b"\n") + 1]
            if chunk.cut and self._continues(chunk.cut, first):
                lines, first = chunk.cut + lines, chunk.cut + first
            elif chunk.cut:
                batches.append(self._parser.parse(chunk.cut))
            batches += [*self.flush(), None]
            if not self._accepts(first):
                self._reopen(lines)
        elif self._parser is None:
            self._adopt(lines)
            self._unparsed = b"" if self._parser else lines[-BOUNDS.chunk_bytes :]
        if self._parser:
            batches.append(self._parser.parse(lines))
            if b"#fields" in lines and (fields := _FIELDS.findall(lines)):
                self._saved_header = fields[-1]
        return batches

    def _adopt(self, lines: bytes) -> None:
        if parser := open_parser(lines, self._options, self.name):
            self._parser = parser
            self._saved_header = lines[: lines.find(b"\n", _SAVED_HEADER_BYTES) + 1 or len(lines)]

    def _reopen(self, lines: bytes) -> None:
        """Switch to a new file's header. If the file has no usable header, the old one stays in force."""
        try:
            parser = open_parser(lines, self._options, self.name)
        except FedidsError:
            return
        if parser and self._parser and (parser.format != "table" or self._parser.format == "table"):
            self._adopt(lines)

    def _parser_from_saved_header(self) -> Parser | None:
        parser = open_parser(self._saved_header, self._options, self.name) if self._saved_header else None
        if parser:
            parser.parse(self._saved_header)
            parser.flush()
        return parser

    def _accepts(self, line: bytes) -> bool:
        """Return whether the line is a valid record under the present header."""
        if (parser := self._parser_from_saved_header()) is None:
            return False
        return bool(records_in(parser.parse(line)).rows)

    def _continues(self, cut: bytes, first: bytes) -> bool:
        """Return whether the file was truncated in the middle of a line, so that `first` is the rest of
        `cut`.

        The joined line is tested, since the rest alone may look like a flow if the cut fell inside the first
        field.
        """
        return not first.startswith(b"#") and self._accepts(cut + first)


def name_of(path: Path | None) -> str:
    return str(path) if path else "standard input"

"""A live log as batches of flows, and the position from which a restart carries on."""

import os
import re
import select
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection.seen import Chain, Seen
from fedids.detection.store import Store
from fedids.flows import Flows, Parser, ReadOptions, Tally, open_parser
from fedids.flows.rotation import CHUNK, Chunk, Position, Tail

_LIVE_LOGS = ("conn.log", "current/conn.log", "eve.json")
_PRIMER_BYTES = 16 << 10
_REPLY_WAIT = 0.5
_FIELDS = re.compile(rb"(?m)^#fields.*\n")


class _Pipe:
    """Standard input, which has no position to keep."""

    position = None

    def __init__(self) -> None:
        self._rest, self._started, self.ended = b"", False, False

    def close(self) -> None:
        pass

    def read(self) -> Chunk | None:
        while not self.ended and len(self._rest) < CHUNK and select.select([sys.stdin], [], [], 0)[0]:
            block = os.read(sys.stdin.fileno(), CHUNK)
            self._rest, self.ended = self._rest + block, not block
        full = len(self._rest) >= CHUNK
        end = len(self._rest) if self.ended else self._rest.rfind(b"\n") + 1 or full * len(self._rest)
        if not end:
            return None
        lines, self._rest = self._rest[:end], self._rest[end:]
        cut, self._started = None if self._started else b"", True
        return Chunk(lines, full, cut)


def live_log(path: str | Path) -> Path:
    """The file to follow. It need not exist yet. Links stay unresolved, as Zeek's `current` is one."""
    path = Path(path).absolute()
    if path.is_dir():
        found = [path / name for name in _LIVE_LOGS if (path / name).exists()]
        if not found:
            raise FedidsError(
                f"{path} is a folder without {' or '.join(_LIVE_LOGS)}. Name the log to follow."
            )
        return found[0]
    if not path.parent.is_dir():
        raise FedidsError(f"{path}: there is no such file, nor its folder.")
    if path.suffix in (".gz", ".bz2", ".xz", ".zip") or (path.exists() and not path.is_file()):
        raise FedidsError(f"{path} is no plain file that can grow. Leave out --follow, or pipe it to '-'.")
    return path


class Feed:
    def __init__(self, path: str | Path, store: Store, options: ReadOptions) -> None:
        self.name = "standard input" if str(path) == "-" else str(live_log(path))
        self._store, self._options = store, options
        saved = store.note(f"position {self.name}") or {}
        position = Position(**saved["file"]) if saved else None
        self._lines = _Pipe() if str(path) == "-" else Tail(Path(self.name), position)
        self._seen = Seen(store, Chain(**saved.get("chain", {})))
        self._finished: list[Seen] = []
        # The start of the last file that had a header: enough to make its parser again.
        self._primer: bytes = saved.get("primer", "").encode("latin-1")
        self._parser = self._primed()
        self._unparsed = b""
        self.more = False
        self.last_flow = self._caught_up = time.monotonic()
        self.save()

    @property
    def lag(self) -> float:
        return time.monotonic() - self._caught_up if self.more else 0.0

    @property
    def ended(self) -> bool:
        return isinstance(self._lines, _Pipe) and self._lines.ended and not self.more

    def close(self) -> None:
        self._lines.close()

    def poll(self) -> list[Flows]:
        """What has arrived. Once these are recorded, `save` may be called."""
        batches = self._read()
        if self._parser and self._parser.held:
            # One-way records wait briefly for their replies, but never across a saved position.
            time.sleep(0 if self.more else _REPLY_WAIT)
            batches += self._read()
            batches.append(self._fresh(self._parser.flush()))
        if not self.more:
            self._caught_up = time.monotonic()
            batches += self._release()
        if any(flows.tally.rows for flows in batches):
            self.last_flow = time.monotonic()
        return batches

    def save(self) -> None:
        for seen in (*self._finished, self._seen):
            seen.save()
        self._finished.clear()
        if self._lines.position and not self._seen.holding and not self._unparsed:
            saved = {"file": self._lines.position, "chain": asdict(self._seen.chain)}
            self._store.set_note(f"position {self.name}", {**saved, "primer": self._primer.decode("latin-1")})

    def _read(self) -> list[Flows]:
        chunk = self._lines.read()
        self.more = bool(chunk and chunk.more)
        if chunk is None:
            return []
        # A writer that does not append leaves zeros where a truncated file's content was.
        batches, lines = [], self._unparsed + chunk.lines.lstrip(b"\0")
        if chunk.cut is not None and self._parser:
            first = lines[: lines.find(b"\n") + 1]
            if chunk.cut and self._continues(chunk.cut, first):
                lines, first = chunk.cut + lines, chunk.cut + first
            elif chunk.cut:
                batches.append(self._fresh(self._parser.parse(chunk.cut)))
            batches += [self._fresh(self._parser.flush()), *self._release()]
            self._finished.append(self._seen)
            self._seen = Seen(self._store)
            if not self._accepts(first):
                self._reopen(lines)
        elif self._parser is None:
            self._adopt(lines)
            self._unparsed = b"" if self._parser else lines[-CHUNK:]
        if self._parser:
            batches.append(self._fresh(self._parser.parse(lines)))
            if b"#fields" in lines and (fields := _FIELDS.findall(lines)):
                self._primer = fields[-1]
        return batches

    def _adopt(self, lines: bytes) -> None:
        if parser := open_parser(lines, self._options, self.name):
            self._parser = parser
            self._primer = lines[: lines.find(b"\n", _PRIMER_BYTES) + 1 or len(lines)]

    def _reopen(self, lines: bytes) -> None:
        """A new file may have a new header. If it has none that makes sense, the old one still holds."""
        try:
            parser = open_parser(lines, self._options, self.name)
        except FedidsError:
            return
        if parser and self._parser and (parser.format != "table" or self._parser.format == "table"):
            self._adopt(lines)

    def _primed(self) -> Parser | None:
        parser = open_parser(self._primer, self._options, self.name) if self._primer else None
        if parser:
            parser.parse(self._primer)
            parser.flush()
        return parser

    def _accepts(self, line: bytes) -> bool:
        """Whether the line is a flow under the present header."""
        parser = self._primed()
        return bool(parser and parser.parse(line).tally.rows + parser.held)

    def _continues(self, cut: bytes, first: bytes) -> bool:
        """Whether truncation fell in the middle of a line, so that the new file starts with its rest.

        The rest alone may pass for a flow too, if the cut fell inside the first field.
        """
        return not first.startswith(b"#") and self._accepts(cut + first)

    def _fresh(self, flows: Flows) -> Flows:
        return replace(flows, table=self._seen.fresh(flows.table, more=True))

    def _release(self) -> list[Flows]:
        if not (self._seen.holding and self._parser):
            return []
        return [Flows(self._seen.fresh(pl.DataFrame(), more=False), self._parser.format, self.name, Tally())]

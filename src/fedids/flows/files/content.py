"""Reads a file's bytes once from the start, decompressed and as UTF-8."""

import codecs
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.flows.files.compression import DAMAGE, compression_of
from fedids.flows.limits import LONGEST_LINE, check_expansion
from fedids.flows.shapes.lines import count_byte

_MOST_LINES = 200_000
_BLANK_TAIL = 4096
_START = 512


class Content:
    """The content of one file or pipe.

    If compressed data is damaged, everything before the damage is returned first, and the error is raised
    after it.
    """

    def __init__(self, stream: IO[bytes], path: Path | None, stack: ExitStack) -> None:
        self._stream: Any = stream
        self._path, self._stack = path, stack
        self._compressed: IO[bytes] | None = None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._damage: Exception | None = None
        self._size = 0
        self.start = self._read(_START)
        """The first bytes, which are enough to tell text from an archive, a capture or Parquet."""
        if compression := compression_of(self.start):
            self._compressed = stack.enter_context(self.as_file().open("rb"))
            self._stream = stack.enter_context(compression.open(self._compressed))
            self._path, self._size = None, 0
            self.start = self._read(_START)
        if self.start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self._decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
            self.start = self._decoder.decode(self.start).encode()

    @cached_property
    def head(self) -> bytes:
        """The start of the content, long enough to recognise the format."""
        return self.start + self._read(LONGEST_LINE)

    @property
    def is_compressed(self) -> bool:
        return self._compressed is not None

    def check(self) -> None:
        """Raise if the reading so far has stopped at damaged data."""
        if self._damage:
            raise FedidsError(
                f"the compressed data is cut off or damaged ({self._damage}). Copy the file again."
            )

    def as_file(self) -> Path:
        """Return a file with this content, for readers that need to seek. It may be a temporary copy."""
        if self._path:
            return self._path
        copy = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fedids-"))) / "input"
        with copy.open("wb") as stream:
            stream.write(vars(self).get("head", self.start))
            while block := self._read(BOUNDS.block_bytes):
                stream.write(block)
        return copy

    def blocks(self) -> Iterator[bytes]:
        """Yield the content in pieces that may end anywhere."""
        yield self.head
        while block := self._read(BOUNDS.block_bytes):
            yield block
        self.check()

    def chunks(self, block_bytes: Callable[[], int] | None = None) -> Iterator[bytes]:
        """Yield the content in whole lines. Empty lines at its very end are dropped."""
        rest = self.head
        while block := self._read(self._to_end_of_line(block_bytes() if block_bytes else BOUNDS.block_bytes)):
            end = block.rfind(b"\n") + 1
            tail = block[max(0, end - _BLANK_TAIL) : end]
            end = block.find(b"\n", end - len(tail) + len(tail.rstrip(b"\r\n"))) + 1
            # Each copy of a block costs a tenth of parsing it, so this makes one at most.
            if not rest and end == len(block):
                lines = block
            else:
                lines, rest = (rest + memoryview(block)[:end], block[end:]) if end else (b"", rest + block)
            # A line that is too long is cut to just over the limit, so that the parser still rejects it.
            if len(rest) > (most := rest.rfind(b"\n") + 2 + LONGEST_LINE):
                rest = rest[:most]
            if lines:
                yield from _in_batches(lines)
        if self._damage:
            rest = rest[: rest.rfind(b"\n") + 1]
        if last := rest.rstrip(b"\r\n\x1a"):
            ending = rest[len(last) :]
            yield from _in_batches(last + ending[: ending.find(b"\n") + 1])
        self.check()

    def shorter_copy(self, other: "Content") -> "Content | None":
        """Return whichever of the two contents is a prefix of the other, or None.

        Of two equal ones, return `other`.
        """
        mine, theirs = self.head, other.head
        while mine and theirs:
            size = min(len(mine), len(theirs))
            if mine[:size] != theirs[:size]:
                return None
            mine, theirs = (
                mine[size:] or self._read(BOUNDS.block_bytes),
                theirs[size:] or other._read(BOUNDS.block_bytes),
            )
        return self if theirs else other

    def _to_end_of_line(self, size: int) -> int:
        """Return `size`, increased a little so that the next read of a plain file ends with a whole line."""
        if self._path is None or self._decoder:
            return size
        return size + os.pread(self._stream.fileno(), _BLANK_TAIL, self._size + size).find(b"\n") + 1

    def _read(self, size: int) -> bytes:
        parts: list[bytes] = []
        # Unlike `read`, `read1` does not lose what it had decompressed when it meets damage.
        read = self._stream.read1 if self._compressed else self._stream.read
        try:
            while size > 0 and not self._damage and (part := read(size)):
                parts.append(part)
                size, self._size = size - len(part), self._size + len(part)
        except (*DAMAGE, OSError) as error:
            if getattr(error, "errno", None):
                raise
            self._damage = error
        if self._compressed:
            check_expansion(self._size, self._compressed.tell())
        block = b"".join(parts)
        return self._decoder.decode(block).encode() if self._decoder else block


def _in_batches(chunk: bytes) -> Iterator[bytes]:
    """Split a chunk that has too many lines for one batch, which happens when they are very short."""
    if count_byte(chunk, "\n") <= _MOST_LINES:
        yield chunk
        return
    middle = chunk.rfind(b"\n", 0, len(chunk) // 2) + 1 or chunk.index(b"\n") + 1
    yield from _in_batches(chunk[:middle])
    yield from _in_batches(chunk[middle:])

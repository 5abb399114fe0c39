"""Reads a file's bytes once from the start, decompressed and as UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import zstandard

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.flows.limits import LONGEST_LINE, check_expansion
from fedids.flows.shapes.lines import count_byte

_MOST_LINES = 200_000
_BLANK_TAIL = 4096
_START = 512
# In zstd: how the magic number of a frame to skip ends, and the bytes of a frame's checksum.
_SKIPPABLE, _CHECKSUM = b"\x2a\x4d\x18", 4

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, lzma.LZMAError, zstandard.ZstdError)
DAMAGE_TO_ARCHIVES = (*DAMAGE, tarfile.TarError)


class Zstd(io.RawIOBase):
    """zstandard's own reader ends without a word where a file is cut off, and this raises EOFError."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed, self._ready, self._blocks = packed, b"", self._unpacked()

    def read1(self, size: int) -> bytes:
        self._ready = self._ready or next(filter(None, self._blocks), b"")
        block, self._ready = self._ready[:size], self._ready[size:]
        return block

    def seek(self, offset: int, whence: int = 0) -> int:
        """Skip to this offset, before anything has been read."""
        left = offset
        while left and (skipped := self.read1(left)):
            left -= len(skipped)
        return offset - left

    def _unpacked(self) -> Iterator[bytes]:
        """A few bytes can expand to megabytes, but one block of a frame gives at most 128 KiB (RFC 8878)."""
        while first := self._packed.read(1):
            header = first + self._take(4)
            if header[1:4] == _SKIPPABLE:
                left = int.from_bytes(header[4:] + self._take(3), "little")
                while left:
                    left -= len(self._take(min(left, zstandard.BLOCKSIZE_MAX)))
                continue
            frame, is_last = zstandard.ZstdDecompressor().decompressobj(), 0
            frame.decompress(header + self._take(zstandard.frame_header_size(header) - len(header)))
            while not is_last:
                fields = int.from_bytes(header := self._take(3), "little")
                is_last, is_one_byte_repeated, size = fields & 1, fields >> 1 & 3 == 1, fields >> 3
                yield frame.decompress(header + self._take(1 if is_one_byte_repeated else size))
            if not frame.eof:
                frame.decompress(self._take(_CHECKSUM))

    def _take(self, size: int) -> bytes:
        if len(taken := self._packed.read(size)) < size:
            raise EOFError("it ends inside a frame")
        return taken


_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": Zstd,
    b"\x50" + _SKIPPABLE: Zstd,  # pzstd begins with a frame to skip.
}


class Content:
    """The content of one file or pipe.

    If compressed data is damaged, everything before the damage is returned first, and the error is raised
    after it.
    """

    def __init__(self, stream: IO[bytes], path: Path | None, stack: ExitStack) -> None:
        self._stream: Any = stream
        self._path, self._stack = path, stack
        self._packed: IO[bytes] | None = None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._damage: Exception | None = None
        self._size = 0
        self.start = self._read(_START)
        """The first bytes, which are enough to tell text from an archive, a capture or Parquet."""
        if decompress := next(
            (d for magic, d in _DECOMPRESSORS.items() if self.start.startswith(magic)), None
        ):
            self._packed = stack.enter_context(self.as_file().open("rb"))
            self._stream = stack.enter_context(decompress(self._packed))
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
    def is_packed(self) -> bool:
        return self._packed is not None

    def check(self) -> None:
        """Raise if the reading so far has stopped at damaged data."""
        if self._damage:
            raise FedidsError(f"the compressed data is cut off or damaged ({self._damage}). Copy the file again.")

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
        read = self._stream.read1 if self._packed else self._stream.read
        try:
            while size > 0 and not self._damage and (part := read(size)):
                parts.append(part)
                size, self._size = size - len(part), self._size + len(part)
        except (*DAMAGE_TO_ARCHIVES, OSError) as error:
            if getattr(error, "errno", None):
                raise
            self._damage = error
        if self._packed:
            check_expansion(self._size, self._packed.tell())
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

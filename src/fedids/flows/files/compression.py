"""The kinds of compression that logs may have, known by their suffixes or by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import zstandard

DAMAGE = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
    lzma.LZMAError,
    zstandard.ZstdError,
)
"""The errors that the libraries raise when a compressed file or an archive is cut off or damaged."""

# In zstd, the magic number of a skippable frame ends in these bytes, and a frame's checksum has this size.
_SKIPPABLE, _CHECKSUM = b"\x2a\x4d\x18", 4


class Zstd(io.RawIOBase):
    """Reads zstd, and raises `EOFError` where a file is cut off. zstandard's own reader stops silently."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._ready, self._blocks = stream, b"", self._decompressed_blocks()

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

    def _decompressed_blocks(self) -> Iterator[bytes]:
        """Decompress one block at a time, which limits memory: a block gives at most 128 KiB (RFC 8878)."""
        while first := self._stream.read(1):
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
        if len(taken := self._stream.read(size)) < size:
            raise EOFError("it ends inside a frame")
        return taken


class Compression(NamedTuple):
    magic: tuple[bytes, ...]
    """A file of this kind starts with one of these."""
    open: Callable[[IO[bytes]], Any]


COMPRESSIONS = {
    ".gz": Compression((b"\x1f\x8b",), gzip.open),
    ".bz2": Compression(tuple(b"BZh%d" % level for level in range(1, 10)), bz2.open),
    ".xz": Compression((b"\xfd7zXZ",), lzma.open),
    # pzstd begins with a skippable frame.
    ".zst": Compression((b"\x28\xb5\x2f\xfd", b"\x50" + _SKIPPABLE), Zstd),
}
SUFFIX = f"(?:{'|'.join(map(re.escape, COMPRESSIONS))})"
"""A regular expression for the suffix of a compressed file."""


def compression_of(start: bytes) -> Compression | None:
    """Return the compression of the file that starts with these bytes, if it has one."""
    return next((kind for kind in COMPRESSIONS.values() if start.startswith(kind.magic)), None)

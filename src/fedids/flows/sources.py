"""Paths to streams of bytes: files, folders, archives, compression and standard input."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedids.core.errors import FedidsError
from fedids.flows.format import NotFlowsError
from fedids.flows.limits import LONGEST_LINE, check_expansion, check_lines
from fedids.flows.lines import count_byte

BLOCK = 8 << 20
_MOST_LINES = 100_000
_BLANK_TAIL = 4096

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, lzma.LZMAError)


@dataclass(frozen=True)
class Source:
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    path: Path | None = None
    """The file itself, unless it is a pipe or lies in an archive."""
    is_pipe: bool = False


class Content:
    """A source's decompressed bytes, read once from the start."""

    def __init__(self, source: Source, stack: ExitStack) -> None:
        self._stack = stack
        self._path = source.path
        self._packed: IO[bytes] | None = None
        self._stream = stack.enter_context(source.open())
        self.head = self._stream.read(8)
        decompress = next((d for magic, d in _DECOMPRESSORS.items() if self.head.startswith(magic)), None)
        if decompress:
            self._packed = stack.enter_context(self.as_file().open("rb"))
            self._stream = stack.enter_context(decompress(self._packed))
            self._path, self.head = None, b""
        self.head += self._read(LONGEST_LINE)

    def _read(self, size: int) -> bytes:
        block = self._stream.read(size)
        if self._packed:
            check_expansion(self._stream.tell(), self._packed.tell())
        return block

    def as_file(self) -> Path:
        """For the readers that need to seek."""
        if self._path:
            return self._path
        copy = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fedids-"))) / "input"
        with copy.open("wb") as stream:
            stream.write(self.head)
            while block := self._read(BLOCK):
                stream.write(block)
        return copy

    def chunks(self) -> Iterator[bytes]:
        """Whole lines. Empty lines wait for what follows them, since at the very end they are no records."""
        rest = self.head
        while block := self._read(BLOCK):
            end = block.rfind(b"\n") + 1
            tail = block[max(0, end - _BLANK_TAIL) : end]
            end = block.find(b"\n", end - len(tail) + len(tail.rstrip(b"\r\n"))) + 1
            # Each copy of a block costs a tenth of parsing it, so this makes only one.
            lines, rest = (rest + memoryview(block)[:end], block[end:]) if end else (b"", rest + block)
            check_lines(lines)
            check_lines(rest)
            if lines:
                yield from _in_batches(lines)
        check_lines(rest)
        if last := rest.rstrip(b"\r\n\x1a"):
            ending = rest[len(last) :]
            yield from _in_batches(last + ending[: ending.find(b"\n") + 1])


def _in_batches(chunk: bytes) -> Iterator[bytes]:
    """Very short lines would make a block too many rows."""
    if count_byte(chunk, "\n") <= _MOST_LINES:
        yield chunk
        return
    middle = chunk.rfind(b"\n", 0, len(chunk) // 2) + 1 or chunk.index(b"\n") + 1
    yield from _in_batches(chunk[:middle])
    yield from _in_batches(chunk[middle:])


@contextmanager
def opened(source: Source) -> Iterator[Content]:
    try:
        with ExitStack() as stack:
            yield Content(source, stack)
    except _DAMAGE as error:
        raise FedidsError(
            f"the compressed data is cut off or damaged ({error}). Copy the file again."
        ) from None
    except OSError as error:
        raise FedidsError(f"cannot be read: {error.strerror or error}.") from None


@contextmanager
def sources_of(path: str | Path) -> Iterator[tuple[list[Source], bool]]:
    """The inputs that a path stands for, in order, and whether it is a folder or an archive of them."""
    with ExitStack() as stack:
        if str(path) == "-":
            yield _piped("standard input", sys.stdin.buffer, stack)
        elif not (path := Path(path)).exists():
            raise FedidsError(f"{path}: there is no such file or folder.")
        elif path.is_dir():
            yield [source for file in _walk(path) for source in _in_folder(file, stack)], True
        elif not path.is_file():
            yield _piped(str(path), stack.enter_context(path.open("rb")), stack)
        elif _is_zip(path):
            yield _members(str(path), path, stack), True
        else:
            yield [_file(path)], False


def _file(path: Path) -> Source:
    return Source(str(path), lambda: path.open("rb"), path)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in _ZIP


def _piped(name: str, stream: IO[bytes], stack: ExitStack) -> tuple[list[Source], bool]:
    if isinstance(stream, io.BufferedReader) and stream.peek(4).startswith(_ZIP):
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
        return _members(name, copy, stack), True
    return [Source(name, lambda: nullcontext(stream), is_pipe=True)], False


def _in_folder(path: Path, stack: ExitStack) -> list[Source]:
    try:
        return _members(str(path), path, stack) if _is_zip(path) else [_file(path)]
    except NotFlowsError:
        return [_file(path)]


def _members(name: str, file: Path | IO[bytes], stack: ExitStack) -> list[Source]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
    except (*_DAMAGE, NotImplementedError, ValueError):
        raise FedidsError(f"{name}: the zip archive is cut off or damaged. Copy the file again.") from None
    if {"xl/workbook.xml", "content.xml"} & set(archive.namelist()):
        raise NotFlowsError(f"{name}: this is a spreadsheet's workbook. Save the sheet as 'CSV UTF-8'.")
    members = [m for m in archive.infolist() if not m.is_dir() and not re.search(r"(^|/)\.[^./]", m.filename)]
    return [
        Source(f"{name}/{member.filename}", partial(_open_member, archive, member))
        for member in sorted(members, key=lambda member: _in_order(member.filename))
    ]


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    check_expansion(member.file_size, member.compress_size)
    try:
        return archive.open(member)
    except RuntimeError:
        raise FedidsError("it is encrypted, or packed by a rare method. Unpack the archive first.") from None


def _walk(folder: Path) -> list[Path]:
    """Files by name, each once. Links are followed, since Zeek's `current` is one."""
    files: dict[Path, Path] = {}
    seen = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_fail):
        real = {Path(parent, name).resolve(): name for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [name for target, name in real.items() if target not in seen]
        seen.update(real)
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if file.is_file():
                files.setdefault(file.resolve(), file)
    return sorted(files.values(), key=lambda file: _in_order(str(file)))


def _fail(error: OSError) -> None:
    raise FedidsError(f"{error.filename}: cannot be read: {error.strerror}.")


def _in_order(name: str) -> str:
    """Sorts part2 before part10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

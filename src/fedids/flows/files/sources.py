"""Expands a path into the files that it stands for.

It may be a file, a folder, an archive or standard input.
"""

import os
import re
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

from fedids.core.errors import FedidsError
from fedids.flows.files.compression import DAMAGE
from fedids.flows.files.content import Content
from fedids.flows.limits import check_expansion
from fedids.flows.shapes.shape import NotFlowsError

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_HIDDEN = re.compile(r"(^|/)\.[^./]")
_CUT_ARCHIVE = "the archive is cut off or damaged. Copy the file again."


@dataclass(frozen=True)
class Source:
    name: str
    open: Callable[[], AbstractContextManager[Content]]
    path: Path | None = None
    """The file itself, unless it is a pipe or lies in an archive."""
    is_pipe: bool = False


def sources_of(path: str | Path, stack: ExitStack) -> tuple[list[Source], bool]:
    """Return a path's sources in order, and whether the path is a folder or an archive.

    An error in one source is raised only when that source is opened.
    """
    if str(path) == "-":
        source = _piped("standard input", sys.stdin.buffer, stack)
    elif not (path := Path(path)).exists():
        raise FedidsError(f"{path}: there is no such file or folder.")
    elif path.is_dir():
        return [source for file in map(_file, walk(path)) for source in _members(file, stack) or [file]], True
    else:
        source = (
            _file(path) if path.is_file() else _piped(str(path), stack.enter_context(path.open("rb")), stack)
        )
    members = _members(source, stack)
    if members is None:
        return [source], False
    return members, any(member.name != source.name for member in members) or not members


def opened_file(path: Path) -> AbstractContextManager[Content]:
    return _opened(lambda: path.open("rb"), path if path.is_file() else None)


def _file(path: Path) -> Source:
    return Source(str(path), partial(opened_file, path), path)


def _piped(name: str, stream: IO[bytes], stack: ExitStack) -> Source:
    content = Content(stream, None, stack)
    return Source(name, lambda: nullcontext(content), is_pipe=True)


@contextmanager
def _opened(stream: Callable[[], IO[bytes] | None], path: Path | None = None) -> Iterator[Content]:
    try:
        with ExitStack() as stack:
            file = stream()
            assert file is not None
            yield Content(stack.enter_context(file), path, stack)
    except DAMAGE:
        raise FedidsError(_CUT_ARCHIVE) from None
    except OSError as error:
        raise FedidsError(f"cannot be read: {error.strerror or error}.") from None


def _failing(name: str, error: FedidsError) -> Source:
    def fail() -> NoReturn:
        raise error

    return Source(name, fail)


def _members(source: Source, stack: ExitStack) -> list[Source] | None:
    """Return the files in a zip or tar archive, or None if the source is not an archive."""
    try:
        with ExitStack() as kept:
            content = kept.enter_context(source.open())
            is_zip = content.start.startswith(_ZIP)
            if not is_zip and content.start[257:262] != b"ustar":
                return None
            members = (_zipped if is_zip else _tarred)(source.name, content.as_file(), kept)
            stack.enter_context(kept.pop_all())
    except FedidsError as error:
        return [_failing(source.name, error)]
    visible = (member for member in members if not _HIDDEN.search(member.name.removeprefix(source.name)))
    return sorted(visible, key=lambda member: natural_key(member.name))


def _zipped(name: str, file: Path, stack: ExitStack) -> list[Source]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
    except (NotImplementedError, ValueError, *DAMAGE):
        raise FedidsError(_CUT_ARCHIVE) from None
    if {"xl/workbook.xml", "content.xml"} & set(archive.namelist()):
        raise NotFlowsError("this is a spreadsheet's workbook. Save the sheet as 'CSV UTF-8'.")

    def stream(member: zipfile.ZipInfo) -> IO[bytes]:
        check_expansion(member.file_size, member.compress_size)
        try:
            return archive.open(member)
        except RuntimeError:
            raise FedidsError(
                "it is encrypted, or compressed by a rare method. Unpack the archive first."
            ) from None

    files = (member for member in archive.infolist() if not member.is_dir())
    return [Source(f"{name}/{file.filename}", partial(_opened, partial(stream, file))) for file in files]


def _tarred(name: str, file: Path, stack: ExitStack) -> list[Source]:
    """Return a tar archive's files, which are read in place.

    Nothing is unpacked, so no name or link in the archive is ever followed.
    """

    def stream(member: tarfile.TarInfo) -> IO[bytes] | None:
        check_expansion(member.size, file.stat().st_size)
        return archive.extractfile(member)

    members = []
    try:
        archive = stack.enter_context(tarfile.TarFile(file))
        for member in archive:
            if member.isreg():
                opener = partial(_opened, partial(stream, member))
                members.append(Source(f"{name}/{member.name.removeprefix('./')}", opener))
        # tarfile stops silently at a damaged header. A whole archive ends in a block of zeros.
        with file.open("rb") as raw:
            raw.seek(archive.offset)
            whole = raw.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        whole = False
    return members if whole else [*members, _failing(name, FedidsError(_CUT_ARCHIVE))]


def walk(folder: Path) -> list[Path]:
    """Return a folder's files, sorted by name and each once.

    Links are followed, since Zeek's `current` is one.
    """
    files: dict[Path, Path] = {}
    seen = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_fail):
        real = {Path(parent, name).resolve(): name for name in sorted(folders) if not name.startswith(".")}
        folders[:] = [name for target, name in real.items() if target not in seen]
        seen.update(real)
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if file.is_file():
                files.setdefault(file.resolve(), file)
    return sorted(files.values(), key=lambda file: natural_key(str(file)))


def _fail(error: OSError) -> None:
    raise FedidsError(f"{error.filename}: cannot be read: {error.strerror}.")


def natural_key(name: str) -> str:
    """Return a sort key that puts part2 before part10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

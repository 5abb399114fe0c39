"""Reads a log's lines as they are written, through every kind of rotation.

A file is identified by its first bytes and by the bytes just before the position, never by its name or inode.
So the file being read is found again after it was renamed, moved to Zeek's dated folder, compressed, or
copied and truncated, even if that happened while fedids was stopped. Files that were rotated in the meantime
are read in order.
"""

import hashlib
import os
import re
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedids.core.bounds import BOUNDS
from fedids.flows.files.compression import COMPRESSIONS, DAMAGE, SUFFIX

_HEAD, _ANCHOR = 4096, 256
_REMEMBERED_FILES = 1000
# A rotated file may be dated up to _SLACK seconds before its predecessor, and take _COMPRESSING to compress.
_SLACK, _COMPRESSING = 3600, 60
# This matches a line with an address or a time. Headers have neither, and are the same in every file.
_RECORD = re.compile(rb"(?m)^(?!#).*?\d[.:,]\d")


@dataclass
class Position:
    """How far a log has been read.

    `offset` counts the bytes read of the present file, `head` holds its first bytes, and `anchor` those just
    before the offset. Both are Latin-1 text, for JSON. Rotated files are skipped if they are older than
    `since`, or if their fingerprint is in `done`.
    """

    since: float
    done: list[str] = field(default_factory=list)
    head: str = ""
    anchor: str = ""
    offset: int = 0


@dataclass(frozen=True)
class Chunk:
    """Some whole lines, and whether `more` are ready.

    `cut` is None within a file. At the start of a file, it is the previous file's unfinished last line, or
    empty.
    """

    lines: bytes
    more: bool
    cut: bytes | None = None


class _RotationUnderWay(Exception):
    """A rotation is under way, so the reading must be tried again shortly."""


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._raw = path.open("rb", buffering=0)
        self._decompressed: Any = None
        self._start, self._block = 0, b""
        self.damage: str | None = None

    def close(self) -> None:
        self._raw.close()

    def stat(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def read(self, offset: int, size: int) -> bytes:
        if self.path.suffix not in COMPRESSIONS:
            return os.pread(self._raw.fileno(), size, offset)
        # Reads overlap a little, and seeking back would decompress the file from its start each time.
        follows = self._decompressed and self._start <= offset <= self._start + len(self._block)
        block = bytearray(self._block[offset - self._start :] if follows else b"")
        try:
            if not follows:
                self._raw.seek(0)
                self._decompressed, self.damage = COMPRESSIONS[self.path.suffix].open(self._raw), None
                self._decompressed.seek(offset)
            while (
                not self.damage
                and len(block) < size
                and (part := self._decompressed.read1(size - len(block)))
            ):
                block += part
        except (*DAMAGE, OSError) as error:
            if abs(time.time() - self.stat().st_ctime) < _COMPRESSING:
                raise _RotationUnderWay from error
            self.damage = f"{self.path} is damaged ({error}), and was read only up to the damage."
        self._start, self._block = offset, bytes(block)
        return self._block[:size]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.read(0, _HEAD)).hexdigest()[:16]


class Tail:
    """Follows one log across rotations. `losses` collects messages about lines that could not be read."""

    def __init__(self, path: Path, position: Position | None = None) -> None:
        self._path = path
        self._file: _File | None = None
        self.losses: list[str] = []
        self._reported: set[str] = set()
        self.position = position or self._begin()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def read(self) -> Chunk | None:
        """Return the next lines, if there are any, and move `position` past them."""
        try:
            return self._read()
        except (_RotationUnderWay, FileNotFoundError):
            if self._file and self._file.path.suffix in COMPRESSIONS:
                self.close()
            return None

    def _begin(self) -> Position:
        """Return the first run's position, which skips the files rotated before it, even if they are
        compressed later.
        """
        position = Position(time.time() - _SLACK)
        for path in list(self._rotated(0))[-100:]:
            with suppress(_RotationUnderWay, OSError), closing(_File(path)) as file:
                position.done.append(file.fingerprint())
        return position

    def _read(self) -> Chunk | None:
        rest = self._rest(self._file) if self._file else None
        if rest is None and self.position.offset:
            self.close()
            self._file, rest = self._find_again()
        if rest and (chunk := self._take(rest)):
            return chunk
        if self._file and self._is_live(self._file):
            return None
        with ExitStack() as opened:
            successor, start = self._successor(opened, unfinished=bool(rest))
            if successor is None:
                return None
            # The sensor may write to the old file right up to the moment when it turns to the new one.
            rest = self._rest(self._file) if self._file else None
            if rest and (chunk := self._take(rest)):
                return chunk
            self._finish()
            opened.pop_all()
        self._file = successor
        return self._take(start, cut=rest or b"")

    def _take(self, data: bytes, cut: bytes | None = None) -> Chunk | None:
        position, full = self.position, len(data) == BOUNDS.chunk_bytes
        lines = data[: data.rfind(b"\n") + 1] or (data if full or cut is not None else b"")
        if not lines:
            return None
        position.head += lines[: _HEAD - len(position.head)].decode("latin-1")
        position.anchor = (position.anchor + lines[-_ANCHOR:].decode("latin-1"))[-_ANCHOR:]
        position.offset += len(lines)
        return Chunk(lines, full or not (self._file and self._is_live(self._file)), cut)

    def _rest(self, file: _File) -> bytes | None:
        """Return the bytes after the position, or None if the position is not in this file."""
        anchor = self.position.anchor.encode("latin-1")
        data = file.read(self.position.offset - len(anchor), len(anchor) + BOUNDS.chunk_bytes)
        return data[len(anchor) :] if data.startswith(anchor) else None

    def _is_live(self, file: _File) -> bool:
        try:
            return os.path.samestat(file.stat(), self._path.stat())
        except FileNotFoundError:
            return False

    def _find_again(self) -> tuple[_File | None, bytes | None]:
        head, rotated = self.position.head.encode("latin-1"), self._rotated(self.position.since)
        for path in [
            *filter(Path.exists, [self._path]),
            *sorted(rotated, key=lambda p: p.suffix in COMPRESSIONS),
        ]:
            with ExitStack() as opened:
                file = opened.enter_context(closing(_File(path)))
                if file.read(0, len(head)) == head and (rest := self._rest(file)) is not None:
                    opened.pop_all()
                    return file, rest
        self._require_unchanged(rotated)
        return None, None

    def _successor(self, opened: ExitStack, unfinished: bool) -> tuple[_File | None, bytes]:
        """Return the oldest unread file that has a record, and its first bytes."""
        live, start = None, b""
        # The live file is read first, so that the listing has every file that was rotated before these bytes.
        with suppress(FileNotFoundError):
            live = opened.enter_context(closing(_File(self._path)))
            start = live.read(0, BOUNDS.chunk_bytes)
        rotated, head = self._rotated(self.position.since), self.position.head.encode("latin-1")
        for path in rotated:
            with closing(_File(path)) as file:
                first = file.read(0, _HEAD)
                # A copy of the file just read may lack lines that were read before it was truncated.
                own = head and (first.startswith(head) or head.startswith(first))
                if file.damage and not _has_record(first, unfinished) and file.damage not in self._reported:
                    self._reported.add(file.damage)
                    self.losses.append(file.damage)
                if own or file.fingerprint() in self.position.done or not _has_record(first, unfinished):
                    continue
            opened.close()
            live = opened.enter_context(closing(_File(path)))
            start = live.read(0, BOUNDS.chunk_bytes)
            break
        else:
            if len(start) < BOUNDS.chunk_bytes and not _has_record(
                start[: start.rfind(b"\n") + 1], unfinished
            ):
                start = b""
        self._require_unchanged(rotated)
        return (live if start else None), start

    def _finish(self) -> None:
        position, head = self.position, self.position.head.encode("latin-1")
        if self._file:
            self.losses += filter(None, [self._file.damage])
            position.done.append(self._file.fingerprint())
            position.since = max(position.since, min(self._file.stat().st_mtime, time.time()) - _SLACK)
        elif head:
            self.losses.append(
                f"{self._path} was rotated, and the old file is not beside it, so unread lines were missed. "
                "If it went to another folder, as with logrotate's olddir, run fedids detect on that folder."
            )
            for path in self._rotated(position.since):
                with closing(_File(path)) as file:
                    if head.startswith(file.read(0, len(head))):
                        position.done.append(file.fingerprint())
        self.close()
        self.position = Position(position.since, position.done[-_REMEMBERED_FILES:])

    def _rotated(self, since: float) -> dict[Path, int]:
        """Return the rotated files and their inodes, oldest first.

        Their names are such as conn.log.1, conn.log-DATE.gz and ../DATE/conn.TIME.log.
        """
        stem, _, extension = map(re.escape, self._path.name.partition("."))
        stamp = r"[-._]\d[\d:._T-]*"
        name = re.compile(rf"{stem}(\.?{extension}({stamp}|\.old)?|{stamp}\.?{extension}){SUFFIX}?")
        folders = [self._path.parent]
        if self._path.parent.name == "current":
            folders += [
                day for day in self._path.parents[1].glob("????-??-??") if day.stat().st_mtime >= since
            ]
        found = []
        for path in (path for folder in folders for path in folder.glob("*") if name.fullmatch(path.name)):
            with suppress(FileNotFoundError):
                if path != self._path and (stat := path.stat()).st_mtime >= since and path.is_file():
                    found.append((stat.st_mtime_ns, path, stat.st_ino))
        return {path: inode for _, path, inode in sorted(found)}

    def _require_unchanged(self, rotated: dict[Path, int]) -> None:
        if self._rotated(self.position.since) != rotated:
            raise _RotationUnderWay


def _has_record(start: bytes, unfinished: bool) -> bool:
    """Return whether a file's start holds a record, or the rest of the previous file's `unfinished` line."""
    rest = unfinished and b"\n" in start and not start.startswith(b"#")
    return rest or len(start) >= _HEAD or bool(_RECORD.search(start))

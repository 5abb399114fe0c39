"""Backing a folder up into one gzipped tar file, while its parties run."""

import gzip
import io
import os
import sqlite3
import stat
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from fedids.core.databases import read_only
from fedids.core.errors import FedidsError
from fedids.core.storage import replacing
from fedids.core.versioned import Versioned
from fedids.deployment.folders import OWN_FOLDERS, role_of
from fedids.deployment.upkeep.contents import folders_in
from fedids.federation.restored.mark import MARK_FILE, Mark

MANIFEST_FILE = "fedids-backup.json"

# A backup leaves out what a running process makes anew, and the drafts of files that are being replaced.
_TRANSIENT = (
    "*.lock",
    "*.sqlite-wal",
    "*.sqlite-shm",
    "*.sqlite-journal",
    "console.url",
    ".*." + "[0-9a-f]" * 8,
)
# Each of these refers to files that were written before it, so it is copied before they are even listed.
_FIRST = ("active.safetensors", "site.state", "store.json")


class Manifest(Versioned):
    """The archive's first member."""

    made: datetime


def back_up(folder: Path, archive: Path) -> list[Path]:
    """Write a backup that only its owner can read, and return the links that were left out."""
    folders_in(folder)
    if archive.exists():
        raise FedidsError(f"{archive} exists. Choose another name, so that no earlier backup is lost.")
    if archive.resolve().is_relative_to(folder.resolve()):
        raise FedidsError(f"{archive} would lie in the folder that it copies. Choose a place outside.")
    with replacing(archive, private=True) as stream:
        return write_backup(folder, stream, archive.parent)


def write_backup(folder: Path, stream: BinaryIO, scratch: Path | None = None) -> list[Path]:
    """Write a backup to a stream. Databases are first copied into a private folder in `scratch`."""
    folders_in(folder)
    with (
        tempfile.TemporaryDirectory(prefix=".fedids-backup-", dir=scratch) as work,
        gzip.GzipFile("", "wb", 1, stream) as packed,
        tarfile.open(fileobj=packed, mode="w|") as tar,
    ):
        writer = _Writer(tar, folder.resolve(), Path(work))
        writer.add_bytes(Path(MANIFEST_FILE), Manifest(made=datetime.now(UTC)).to_bytes())
        writer.add_folder(Path())
    return [folder / name for name in writer.left_out]


class _Writer:
    """Adds files to the archive, under names that are relative to `root`."""

    def __init__(self, tar: tarfile.TarFile, root: Path, work: Path) -> None:
        self._tar, self._root, self._work = tar, root, work
        self.left_out: list[Path] = []

    def add_bytes(self, name: Path, content: bytes) -> None:
        member = tarfile.TarInfo(name.as_posix())
        member.size, member.mtime = len(content), int(time.time())
        self._tar.addfile(member, io.BytesIO(content))

    def add_folder(self, name: Path) -> None:
        folder = self._root / name
        if is_party := bool(role_of(folder)):
            # The mark is in the archive itself, so that a party is also safe if it is unpacked with tar.
            self.add_bytes(name / MARK_FILE, Mark().to_bytes())
        for child in _children(folder):
            transient = any(fnmatch(child, pattern) for pattern in _TRANSIENT)
            own = (is_party and child in (MARK_FILE, "flare")) or name / child == Path(MANIFEST_FILE)
            if not transient and not own:
                self._add(name / child)

    def _add(self, name: Path) -> None:
        path = self._root / name
        linked, target = path.is_symlink(), Path(os.path.realpath(path))
        if linked and target.is_relative_to(home := path.parent.resolve()):
            member = _member(name, path.lstat(), tarfile.SYMTYPE)
            member.linkname = target.relative_to(home).as_posix()
            self._tar.addfile(member)
        elif path.is_dir() and (not linked or self._is_ours(path, target)):
            self._tar.addfile(_member(name, path.stat(), tarfile.DIRTYPE))
            self.add_folder(name)
        elif path.is_file():
            # `fedids recover` keeps a damaged database, as it was, in such a folder.
            is_database = path.suffix == ".sqlite" and not name.parent.name.startswith("damaged-")
            self._add_file(name, self._snapshot(path) if is_database else path)
        elif linked:
            self.left_out.append(name)

    def _is_ours(self, link: Path, target: Path) -> bool:
        """Tell whether a link leads to a part of the party on another disk, and not, say, to a
        sensor's logs.
        """
        circular = any(above.resolve().is_relative_to(target) for above in link.parents)
        return not circular and (link.name in OWN_FOLDERS or bool(role_of(link)))

    def _add_file(self, name: Path, source: Path) -> None:
        with suppress(FileNotFoundError), source.open("rb") as content:  # it may have gone since the listing
            member = _member(name, (self._root / name).stat(), tarfile.REGTYPE)
            member.size = os.fstat(content.fileno()).st_size
            self._tar.addfile(member, content)

    def _snapshot(self, path: Path) -> Path:
        """Copy a database as of one moment, including what is still in its write-ahead log."""
        copy = self._work / "snapshot"
        copy.unlink(missing_ok=True)
        try:
            with (
                read_only(path) as live,
                closing(sqlite3.connect(copy)) as still,
            ):
                live.backup(still)
                (verdict,) = still.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.Error as error:
            verdict = str(error)
        if verdict != "ok":
            raise FedidsError(f"{path} cannot be copied: {verdict}. Run: fedids doctor {self._root}")
        return copy


def _children(folder: Path) -> Iterator[str]:
    given = []
    for name in _FIRST:
        if os.path.lexists(folder / name):
            given.append(name)
            yield name
    yield from sorted(path.name for path in folder.iterdir() if path.name not in given)


def _member(name: Path, status: os.stat_result, kind: bytes) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name.as_posix())
    member.type, member.mode, member.mtime = kind, stat.S_IMODE(status.st_mode), int(status.st_mtime)
    return member

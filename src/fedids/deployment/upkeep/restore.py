"""Unpacking a backup into an empty folder: all of it, or nothing."""

import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from fedids.core.errors import FedidsError
from fedids.core.storage import sync_folder
from fedids.core.versioned import read_versioned
from fedids.deployment.folders import COORDINATOR, role_of
from fedids.deployment.upkeep.backup import MANIFEST_FILE, Manifest
from fedids.deployment.upkeep.contents import folders_in
from fedids.deployment.users import Users

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Restored:
    """When the backup was made and, by folder, who needs a new password or a new invitation."""

    made: datetime
    users: dict[Path, list[str]]
    invited: dict[Path, list[str]]


def restore(archive: BinaryIO, folder: Path, source: str = "the backup") -> Restored:
    """Restore a backup. Nothing appears in `folder` until the whole archive has passed its checksum.

    No password or invitation is restored, since any of them may have been withdrawn after the backup.
    """
    made = not os.path.lexists(folder)
    if not made and not (folder.is_dir() and {path.name for path in folder.iterdir()} <= {"lost+found"}):
        raise FedidsError(
            f"{folder} exists, and a restore overwrites nothing. Stop what runs in it and move it away, or "
            "name a new folder."
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".restoring-", dir=folder) as work:
            manifest = _unpack(archive, Path(work).resolve(), source)
            restored = _without_credentials(Path(work), folder, manifest)
            _hand_over(Path(work), folder)
    except BaseException:
        if made:
            with suppress(OSError):
                folder.rmdir()
        raise
    return restored


def _without_credentials(work: Path, folder: Path, manifest: Manifest) -> Restored:
    restored = Restored(manifest.made, {}, {})
    for held in sorted({work, *folders_in(work)}):
        place = folder / held.relative_to(work)
        restored.users[place] = Users(held).revoke_all()
        if role_of(held) == COORDINATOR:
            from fedids.deployment.joining.invitations import cancel_all  # which a sensor has no use for

            restored.invited[place] = cancel_all(held)
    return restored


def _unpack(archive: BinaryIO, root: Path, source: str) -> Manifest:
    links: dict[Path, str] = {}
    try:
        with (
            gzip.GzipFile(mode="rb", fileobj=archive) as packed,
            tarfile.open(fileobj=packed, mode="r|") as tar,
        ):
            first = tar.next()
            if not (first and first.name == MANIFEST_FILE and first.isfile()):
                raise FedidsError(f"{source} was not made by `fedids backup`")
            content = tar.extractfile(first)
            assert content
            manifest = read_versioned(Path(source), Manifest, "Use another backup.", content.read(_CHUNK))
            while member := tar.next():
                _place(tar, member, root, links, source)
            while packed.read(_CHUNK):  # the checksum comes last
                pass
        # Links are made last of all, so that nothing is ever written through one.
        for path, target in links.items():
            path.symlink_to(target)
    except (
        tarfile.TarError,
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        ValueError,
        FileExistsError,
        NotADirectoryError,
    ):
        raise FedidsError(
            f"{source} is damaged or cut short, or was not made by `fedids backup`. Nothing was restored."
        ) from None
    return manifest


def _place(
    tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path, links: dict[Path, str], source: str
) -> None:
    if _escapes(member.name) or (member.issym() and _escapes(member.linkname)):
        raise FedidsError(
            f"{source} has {member.name!r}, which leads out of its folder. Nothing was restored."
        )
    path = root / member.name
    path.parent.mkdir(parents=True, exist_ok=True)
    if member.isdir():
        path.mkdir(exist_ok=True)
        path.chmod(member.mode & 0o755 | 0o700)
    elif member.issym():
        links[path] = member.linkname
    elif member.type == tarfile.REGTYPE and not member.issparse():
        if member.size > shutil.disk_usage(root).free:
            raise FedidsError(f"the disk has no room for {member.name} from {source}. Nothing was restored.")
        mode = 0o600 if path.suffix == ".key" else member.mode & 0o755 | 0o600
        content = tar.extractfile(member)
        assert content
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            shutil.copyfileobj(content, file, _CHUNK)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OverflowError):
            os.utime(path, (member.mtime, member.mtime))  # a site picks its logs by their times
    else:
        raise FedidsError(f"{source} has {member.name!r}, which is no plain file. Nothing was restored.")


def _escapes(name: str) -> bool:
    path = PurePosixPath(name)
    return path.is_absolute() or ".." in path.parts


def _hand_over(work: Path, folder: Path) -> None:
    owner = folder.stat()
    for path in work.rglob("*"):
        if os.geteuid() == 0:  # for the user that the folder was made for
            os.lchown(path, owner.st_uid, owner.st_gid)
        if path.is_dir():
            sync_folder(path)
    # A party starts only once it has its settings, so a restore that is cut short here cannot run.
    for path in sorted(work.iterdir(), key=lambda path: path.suffix == ".toml"):
        path.rename(folder / path.name)
    sync_folder(folder)

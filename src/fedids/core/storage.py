"""Writing files so that a crash or a full disk leaves the old content whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedids.core.errors import FedidsError


@contextmanager
def replacing(path: Path, *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path` once the block ends without an error.

    If `durable` is false it does not wait for the disk, so the file survives a killed process but not a power
    cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make a rename in the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes, *, private: bool = False, durable: bool = True) -> None:
    with replacing(path, private=private, durable=durable) as stream:
        stream.write(content)


def check_format_version(what: Path | str, found: int, supported: int) -> None:
    if found > supported:
        raise FedidsError(
            f"{what} has format version {found}, and this fedids reads up to {supported}. Upgrade fedids."
        )

"""Noticing that a file has changed, so that a running program can read it again."""

from pathlib import Path

FileVersion = tuple[int, int, int] | None


def file_version(path: Path) -> FileVersion:
    """Return a value that changes whenever the file is written or replaced, or None if it cannot be found.

    It uses the time of change, because an editor or a copy can set the time of modification back.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class FileWatch:
    """Tells its caller when to read some files again."""

    def __init__(self, *paths: Path) -> None:
        self._paths = paths
        self._versions: list[FileVersion] | None = None

    def changed(self) -> bool:
        """Tell whether any file was written, replaced or removed since the last call.

        The first call says yes. Call this before reading the files, so that a write during the reading shows
        at the next call.
        """
        before, self._versions = self._versions, [file_version(path) for path in self._paths]
        return before != self._versions

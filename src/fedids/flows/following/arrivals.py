"""Watches a folder or a glob pattern for whole files, such as a bucket sync or a collector leaves there."""

import glob
import hashlib
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.times import DAY, HOUR
from fedids.flows.files.compression import COMPRESSIONS
from fedids.flows.files.origins import sensor_of, undated
from fedids.flows.files.sources import natural_key, walk
from fedids.flows.following.live import Batches
from fedids.flows.reading import stream_flows
from fedids.flows.record import Flows, ReadOptions
from fedids.flows.shapes.shape import NotFlowsError

# The folder is listed at most once in this many seconds, and listing takes at most this share of the time.
LISTING_PAUSE, _LISTING_SHARE = 1.0, 0.05
# A file that keeps changing is read after _GROWING seconds. A damaged file may still be being copied, so it
# is reported only after COPYING seconds without a change.
_GROWING, COPYING = 60.0, 30.0
_TEMPORARY_NAME = re.compile(r"(?i)(^\.|\.(part|partial|tmp|temp|gstmp|filepart|crdownload)$)")

_log = logging.getLogger("fedids")


class Arrivals:
    """Reads each file once it has stopped changing, and again from its start if it changes later.

    A file's version is a hash of its name, size and modification time. `was_read` says whether an earlier run
    read a version, and `finished` lists the versions that this run has read. `own` lists fedids' own files
    and folders, which are never read.
    """

    ended = False
    position = None

    def __init__(
        self, place: Path, options: ReadOptions, was_read: Callable[[int], bool], own: Collection[Path] = ()
    ) -> None:
        self.name, self._place, self._options, self._was_read = str(place), place, options, was_read
        self.losses: list[str] = []
        self.finished: list[int] = []
        self._own = {path.resolve() for path in own}
        self._read: dict[Path, int] = {}
        self._changed: dict[Path, tuple[int, float]] = {}
        self._damaged: dict[Path, tuple[int, float, str]] = {}
        self._queue: deque[tuple[Path, int]] = deque()
        self._file: Generator[Flows] | None = None
        self._next_listing, self._day = 0.0, time.monotonic()

    @property
    def more(self) -> bool:
        return bool(self._file or self._queue)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def flush(self) -> Batches:
        return []

    def poll(self) -> Batches:
        """Return one batch of the first unread file."""
        if not self.more and time.monotonic() >= self._next_listing:
            self._list()
        if self._file is None and self._queue:
            self._file = self._batches(*self._queue.popleft())
        if self._file is None:
            return []
        if (flows := next(self._file, None)) is None:
            self._file = None
        return [flows]

    def _batches(self, path: Path, version: int) -> Generator[Flows]:
        self._read[path] = version
        try:
            for flows in stream_flows(path, self._options):
                if not {"start", "src_ip", "dst_ip"} <= set(flows.table.columns):
                    raise NotFlowsError(f"{path}: its rows lack times or addresses.")
                yield replace(flows, source=self._origin(path))
        except NotFlowsError as error:
            _log.warning("Skipping %s", error)
        except (FedidsError, OSError) as error:
            # The file is not marked as finished, so that a restart with other options tries it again.
            self._damaged[path] = version, time.monotonic() + COPYING, str(error)
            return
        self.finished.append(version)

    def _origin(self, path: Path) -> str:
        """Return a source name that stays the same from file to file: the folder's path without its dates."""
        folder = str(Path(undated(f"{path.parent}/")))
        # Only the slash shows that a name such as tap.1 is a folder's, and no rotated file's.
        return folder if sensor_of(folder) == folder else f"{folder}/"

    def _list(self) -> None:
        now = time.monotonic()
        if now - self._day > DAY:  # asking again keeps the caller from forgetting files that are still here
            self._read, self._day = {}, now
        try:
            versions = self._versions()
        except FedidsError as error:
            self.losses.append(str(error))
            versions = dict(self._read)
        changed, self._changed = self._changed, {}
        self._read = {path: version for path, version in self._read.items() if path in versions}
        for path, version in versions.items():
            before, since = changed.get(path, (None, now))
            if self._read.get(path) == version or self._was_read(version):
                self._read[path] = version
            elif version == before or now - since >= _GROWING:
                self._queue.append((path, version))
            else:
                self._changed[path] = version, since
        for path, (version, due, cause) in list(self._damaged.items()):
            if versions.get(path) != version or due <= now:
                del self._damaged[path]
                if versions.get(path) == version:
                    self.losses.append(cause)
        self._next_listing = now + max(LISTING_PAUSE, (time.monotonic() - now) / _LISTING_SHARE)

    def _versions(self) -> dict[Path, int]:
        matches = [self.name] if self._place.is_dir() else glob.glob(self.name, recursive=True)  # noqa: PTH207
        versions = {}
        for match in map(Path, sorted(matches, key=natural_key)):
            for path in walk(match) if match.is_dir() else [match]:
                if not _TEMPORARY_NAME.search(path.name) and (path in self._read or not self._is_own(path)):
                    with suppress(FileNotFoundError):
                        versions[path] = _version(path)
        return versions

    def _is_own(self, path: Path) -> bool:
        return not path.is_file() or any(map(path.resolve().is_relative_to, self._own))


def _version(path: Path) -> int:
    """Return a number that changes whenever the file must be read again.

    A last line without a line break is read only once the file is an hour old, so reaching that age is a
    change too.
    """
    stat = path.stat()
    unfinished = False
    if time.time() - stat.st_mtime < HOUR and path.suffix not in COMPRESSIONS and stat.st_size:
        with suppress(PermissionError), path.open("rb") as file:
            file.seek(stat.st_size - 1)
            unfinished = file.read(1) != b"\n"
    name = f"{path} {stat.st_size} {stat.st_mtime_ns} {unfinished}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.sha256(name).digest()[:8], signed=True)

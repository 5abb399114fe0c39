"""Following a log or a folder for `--follow`.

Rows that were read before are skipped, and the position is stored.
"""

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.detection.ingest.checkpoints import RepeatFilter, file_was_read, mark_file_read
from fedids.detection.ingest.merging import time_reached
from fedids.detection.ingest.pending_connections import PendingConnections
from fedids.detection.store.database import Store
from fedids.flows import Flows, ReadCounts, ReadOptions
from fedids.flows.files.compression import COMPRESSIONS
from fedids.flows.files.origins import sensor_of
from fedids.flows.files.selection import is_system_log
from fedids.flows.following.arrivals import Arrivals
from fedids.flows.following.live import Batches, LiveLog, name_of
from fedids.flows.record import SYSTEM_LOG, records_in

_LIVE_LOGS = ("conn.log", "current/conn.log", "eve.json")
_BESIDE_CONN = ("dns.log", "ssl.log", "quic.log", "http.log", "dhcp.log", "conn_long.log")
# An input's clock is the time that this share of a batch's rows has reached, so a few wrong dates do not set
# it.
_REACHED = 0.9
# Each poll stores all the connections that wait, so polls pause a second for each this many.
_WAITING_A_SECOND = 50_000


class FollowedInput:
    """One followed log, folder or pattern. A `path` of None is standard input.

    An `optional` log may be missing or silent, and detection goes on if it cannot be read. `own` lists the
    detector's own files and folders, which must not be taken for logs.
    """

    def __init__(
        self,
        path: Path | None,
        store: Store,
        options: ReadOptions,
        own: Collection[Path] = (),
        optional: bool = False,
    ) -> None:
        self.name, self.optional, self._store = name_of(path), optional, store
        saved = store.note(f"position {self.name}") or {}
        self._must_exist = None if optional or (path and _is_pattern(path)) else path
        self._input: LiveLog | Arrivals
        if path and (path.is_dir() or _is_pattern(path)):
            self._input = Arrivals(path, replace(options, as_logged=True), partial(file_was_read, store), own)
        else:
            self._input = LiveLog(path, options, saved)
        self.losses = self._input.losses
        self._filter = RepeatFilter(store, saved)
        self._finished: list[RepeatFilter] = []
        self._abandoned = False
        self._waiting, self._next_poll = PendingConnections(store, f"waiting {self.name}"), 0.0
        self._counts = ReadCounts()
        self.clock = -math.inf
        """The event time, in seconds since 1970, that the latest batch has reached."""
        self._caught_up, self._has_flows = time.monotonic(), False
        self.last_flow = math.inf if path and is_system_log(path) else self._caught_up
        """When it last gave a flow. A system log may well be quiet, and so never counts as silent."""
        self.save()

    @property
    def more(self) -> bool:
        """Whether more can be read at once."""
        return self._input.more and not self._abandoned

    @property
    def ended(self) -> bool:
        return self._input.ended

    @property
    def fault(self) -> str | None:
        """What keeps the log from being read, if anything does."""
        if self._abandoned:
            return "cannot be read"
        return "does not exist" if self._must_exist and not self._must_exist.exists() else None

    @property
    def lag(self) -> float:
        return time.monotonic() - self._caught_up if self.more else 0.0

    @property
    def unsaved(self) -> bool:
        """Whether a file has been finished since the last `save`."""
        return bool(self._finished)

    def take_counts(self) -> ReadCounts:
        """Return the counts of usable and rejected records since the last call."""
        counts, self._counts = self._counts, ReadCounts()
        return counts

    def close(self) -> None:
        self._input.close()

    def poll(self) -> list[Flows]:
        """Return what has arrived. Call `save` only in the transaction that stores its results."""
        if time.monotonic() < self._next_poll and not self.more:
            return []
        overdue, records = self._waiting.overdue(), self._read()
        # A backlog cannot pause, so it is read in larger steps instead.
        while self.more and 0 < 4 * sum(flows.counts.rows for flows in records) < self._waiting.size:
            records += self._read()
        self._next_poll = time.monotonic() + self._waiting.size // _WAITING_A_SECOND
        return overdue + self._waiting.add(records)

    def _read(self) -> list[Flows]:
        if self._abandoned:
            return []
        try:
            arrived = self._input.poll()
        except (FedidsError, OSError) as error:
            if not self.optional:
                raise
            self.losses.append(f"{error} It is left alone until the next start.")
            self._abandoned = True
            return []
        if not self.more:
            self._caught_up = time.monotonic()
        return self._fresh(arrived, self.more)

    def flush(self) -> list[Flows]:
        """Return the rows that still wait for further records. Call this before stopping."""
        return self._waiting.add(self._fresh(self._input.flush(), self.more)) + self._waiting.flush()

    def save(self) -> None:
        for finished in (*self._finished, self._filter):
            finished.take_checkpoints().save()
        self._finished.clear()
        if save_waiting := self._waiting.saver():
            save_waiting()
        while isinstance(self._input, Arrivals) and self._input.finished:
            mark_file_read(self._store, self._input.finished.pop())
        if not (self._filter.holding or self._abandoned) and (position := self._input.position):
            self._store.set_note(f"position {self.name}", position | self._filter.checksums)

    def _fresh(self, arrived: Batches, more: bool) -> list[Flows]:
        batches = []
        for flows in arrived:
            if flows is None:
                batches += self._filter.release()
                self._finished.append(self._filter)
                self._filter = RepeatFilter(self._store)
            else:
                self._counts += records_in(flows)
                self.clock = time_reached(flows, _REACHED) or self.clock
                batches.append(self._filter.fresh(flows, more=True))
        if any(flows.counts.rows for flows in batches):
            self.last_flow, self._has_flows = time.monotonic(), True
        elif not self._has_flows and any(flows.format == SYSTEM_LOG for flows in batches):
            self.last_flow = math.inf
        return batches if more else batches + self._filter.release()


def due(logs: Sequence[FollowedInput]) -> list[FollowedInput]:
    """Return the inputs to poll now: those that have caught up, and the one that is furthest behind."""
    behind = min((log for log in logs if log.more), key=lambda log: log.clock, default=None)
    return [log for log in logs if log is behind or not log.more]


def inputs_of(paths: Sequence[str | Path]) -> dict[Path | None, bool]:
    """Return each log, folder or pattern to follow, and whether it is optional. None is standard input."""
    named = [None if str(path) == "-" else _followed(Path(path).absolute()) for path in paths]
    beside: list[Path] = []
    for path, log in zip(paths, named, strict=True):
        if log and Path(path).is_dir() and log != (folder := Path(path).absolute()):
            beside += [log.with_name(name) for name in _BESIDE_CONN if log.name == "conn.log"]
            files = sorted([*folder.glob("*"), *folder.glob("*/*")])
            beside += [file for file in files if sensor_of(file.name) == file.name and is_system_log(file)]
    return {path: path not in named for path in (*named, *beside)}


def _followed(path: Path) -> Path:
    """Return what to follow for a path, which need not exist yet.

    Links stay unresolved, since Zeek's `current` is one.
    """
    if path.is_dir():
        return _live_log_in(path) or path
    if not next(folder for folder in path.parents if not _is_pattern(folder)).is_dir():
        raise FedidsError(f"{path}: there is no such file, nor its folder.")
    if not _is_pattern(path) and (
        path.suffix in (*COMPRESSIONS, ".zip") or (path.exists() and not path.is_file())
    ):
        raise FedidsError(f"{path} is no plain file that can grow. Follow its folder, or leave out --follow.")
    return path


def _live_log_in(folder: Path) -> Path | None:
    """Return a sensor's live log in a folder, if it has one.

    Zeek's `current` has no conn.log for a moment after each rotation, and while Zeek is stopped.
    """
    found = (folder / name for name in _LIVE_LOGS if (folder / name).exists())
    zeeks = (
        own / "conn.log" for own in (folder, folder / "current") if own.name == "current" and own.is_dir()
    )
    return next(found, None) or next(zeeks, None)


def _is_pattern(path: Path) -> bool:
    return not path.exists() and bool(re.search(r"[*?[]", str(path)))

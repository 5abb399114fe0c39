"""Joining unread records into connections, and storing those that still wait for further records."""

import base64
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.ingest.merging import STREAMS_AT_ONCE
from fedids.detection.store.database import Store
from fedids.flows import Flows, ReadCounts
from fedids.flows.connections import Connections, Log, log_of
from fedids.flows.connections.joiner import Snapshot, logged_columns
from fedids.flows.format import is_joined

# Reading runs no more than three groups ahead of a commit, so no older snapshot is the one to be stored.
_SNAPSHOTS = 4

_Stored = dict[str, Any]
"""One log's pending connections, in a form that JSON can hold."""


class PendingConnections:
    """The connections that are still being joined. They are stored under the store's `note`.

    A record counts as read once it waits here, so this is stored in one transaction with the checkpoints.
    Connections that were given out at the end of a run are stored too. A later run then recognises their
    further records, and takes none for a new connection.
    """

    def __init__(self, store: Store | None, note: str, files: Iterable[str] = ()) -> None:
        self._store, self._note = store, note
        self._connections = Connections(activity=True, files=files)
        saved = (store.note(note) if store else None) or []
        self._idle: dict[Log, _Stored] = {tuple(one["log"]): one for one in saved}
        self._snapshots = deque[tuple[int, list[_Stored], list[tuple[Flows, Snapshot]]]](maxlen=_SNAPSHOTS)
        self._changed = False
        for log in [log for log, one in self._idle.items() if one["held"]]:
            self._restore(log)

    @property
    def size(self) -> int:
        return sum(joiner.size for joiner in self._connections.joiners.values())

    def add(self, batches: Sequence[Flows]) -> list[Flows]:
        """Add batches that follow one another, and return the connections that each completes."""
        for flows in batches:
            if is_joined(flows.table.columns):
                self._restore(log_of(flows))
                self._changed |= flows.table.height > 0
        return list(map(self._connections.add, batches))

    def overdue(self) -> list[Flows]:
        return self._noted(self._connections.overdue())

    def flush(self) -> list[Flows]:
        return self._noted(self._connections.flush())

    def end_of_file(self, file: str) -> list[Flows]:
        """Return the last connections of the logs that end with this file."""
        batches = []
        for flows, joiner in self._connections.end_of_file(file):
            batches.append(flows)
            if self._store and joiner.size:
                self._idle[log_of(joiner.like)] = _packed(joiner.like, joiner.snapshot())
        while len(self._idle) > STREAMS_AT_ONCE or (
            sum(one["size"] for one in self._idle.values()) > BOUNDS.waiting_connections
        ):
            del self._idle[next(iter(self._idle))]
        return self._noted(batches)

    def saver(self) -> Callable[[], None] | None:
        """Return a function that stores what waits now, or None if nothing changed since the last call."""
        if not (self._store and self._changed):
            return None
        number, self._changed = self._snapshots[-1][0] + 1 if self._snapshots else 0, False
        joiners = [joiner for joiner in self._connections.joiners.values() if joiner.size]
        self._snapshots.append((number, list(self._idle.values()), [(j.like, j.snapshot()) for j in joiners]))
        return partial(self._save, self._store, number)

    def _save(self, store: Store, wanted: int) -> None:
        for number, idle, snapshots in list(self._snapshots):
            if number == wanted:
                store.set_note(self._note, [*idle, *(_packed(*one) for one in snapshots)])

    def _noted(self, batches: list[Flows]) -> list[Flows]:
        self._changed |= bool(batches)
        return batches

    def _restore(self, log: Log) -> None:
        if (stored := self._idle.pop(log, None)) and stored["size"]:
            saved = pl.read_ipc(base64.b64decode(stored["connections"]))
            like = Flows(logged_columns(saved), log[0], stored["source"], ReadCounts())
            self._connections.joiner_of(replace(like, table=like.table.clear())).restore(saved)


def _packed(like: Flows, snapshot: Snapshot) -> _Stored:
    table = snapshot.as_table()
    return {
        "log": log_of(like),
        "source": like.source,
        "size": table.height,
        "held": not table["given"].all(),
        "connections": base64.b64encode(table.write_ipc(None, compression="zstd").getvalue()).decode(),
    }

"""Storing the host context, so that it survives a restart."""

import polars as pl
import safetensors.numpy

from fedids.core.bounds import BOUNDS
from fedids.detection.store.database import Store
from fedids.features.context import EndKeys, HostContext, context_inputs, is_placed

_JOURNAL_ENTRIES = 5_000
_BYTES_A_FLOW = 29


class ContextJournal:
    """Stores the context as a snapshot and the flows since, as a snapshot at each commit would be too slow.

    The snapshot is in the entries numbered up to 0, and the flows are in those from 1 on.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.context = HostContext()
        self._rows = self._entries = self._snapshot_bytes = 0
        self._unsaved: list[pl.DataFrame] = []
        tables = []
        for number, rows, content in store.run("SELECT * FROM context ORDER BY number"):
            if number <= 0:
                self.context.restore(safetensors.numpy.load(content).items())
                self._snapshot_bytes += len(content)
                continue
            table = pl.read_ipc(content)
            if "outcome" in table:
                tables.append(table)
            elif is_placed(table):  # version 0.2 stored the flows' own columns
                tables.append(context_inputs(table))
            self._rows, self._entries = self._rows + rows, number
        if tables:
            self.context.count(pl.concat(tables))

    def clear(self) -> None:
        """Forget all flows. The next `save` replaces what is stored."""
        self.context.clear()
        self._entries, self._unsaved = _JOURNAL_ENTRIES, []

    def add(self, table: pl.DataFrame, keys: EndKeys | None = None) -> None:
        """Note flows that the context has counted. The arrays of `keys` must not change until `save`."""
        if table.height and is_placed(table):
            self._rows += table.height
            if self._is_full:
                self._unsaved.clear()
            else:
                self._unsaved.append(context_inputs(table, keys))

    def save(self) -> None:
        """Store what was added, in the caller's transaction."""
        unsaved, self._unsaved = self._unsaved, []
        if self._is_full:
            self._store.run("DELETE FROM context")
            self._rows = self._entries = self._snapshot_bytes = 0
            for number, (name, entries) in enumerate(self.context.snapshot()):
                content = safetensors.numpy.save({name: entries})
                self._store.run("INSERT INTO context VALUES (?, 0, ?)", -number, content)
                self._snapshot_bytes += len(content)
        elif unsaved:
            table = pl.concat(unsaved, rechunk=True)
            self._entries += 1
            content = table.write_ipc(None).getvalue()
            self._store.run("INSERT INTO context VALUES (?, ?, ?)", self._entries, table.height, content)

    @property
    def _is_full(self) -> bool:
        """Whether a new snapshot is due.

        A large one is not rewritten until the flows since take as much room.
        """
        most_rows = max(BOUNDS.context_journal, self._snapshot_bytes // _BYTES_A_FLOW)
        return self._rows > most_rows or self._entries >= _JOURNAL_ENTRIES

"""The host context, kept in the store so that it survives a restart."""

import polars as pl
import safetensors.numpy

from fedids.core.bounds import BOUNDS
from fedids.detection.store import Store
from fedids.features.context import HostContext, context_inputs

_JOURNAL_ENTRIES = 5_000


class ContextJournal:
    """The context as a snapshot (entry 0) and the flows since, as a snapshot a batch is too slow."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.context = HostContext()
        self._rows = self._entries = 0
        self._unsaved: list[pl.DataFrame] = []
        tables = []
        for number, rows, content in store.run("SELECT * FROM context ORDER BY number"):
            if number == 0:
                self.context.restore(safetensors.numpy.load(content))
                continue
            tables.append(pl.read_ipc(content))
            self._rows, self._entries = self._rows + rows, number
        if len({tuple(table.columns) for table in tables}) == 1:
            tables = [pl.concat(tables)]
        for table in tables:
            self.context.extend(table)

    def add(self, table: pl.DataFrame) -> None:
        """Note flows that the context has seen."""
        if "src_ip" in table.columns:
            self._rows, self._entries = self._rows + table.height, self._entries + 1
            self._unsaved = [] if self._is_full else [*self._unsaved, context_inputs(table)]

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if self._is_full:
            snapshot = safetensors.numpy.save(self.context.snapshot())
            self._store.run("DELETE FROM context")
            self._store.run("INSERT INTO context VALUES (0, 0, ?)", snapshot)
            self._rows = self._entries = 0
        for number, table in enumerate(unsaved, self._entries - len(unsaved) + 1):
            content = table.write_ipc(None, compression="lz4").getvalue()
            self._store.run("INSERT INTO context VALUES (?, ?, ?)", number, table.height, content)

    @property
    def _is_full(self) -> bool:
        return self._rows > BOUNDS.context_journal or self._entries > _JOURNAL_ENTRIES

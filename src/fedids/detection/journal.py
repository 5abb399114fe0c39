"""A table that survives a restart: in the store as a snapshot and the rows that were added since."""

from collections.abc import Mapping

import polars as pl

from fedids.detection.sampling import detached
from fedids.detection.store import Store

_MOST_PARTS = 2000


class Journal:
    """Changes reach the store at `save`, in the caller's transaction. Without a store they stay in memory."""

    def __init__(self, store: Store | None, name: str, schema: Mapping[str, pl.DataType]) -> None:
        self._store, self._name = store, name
        query = "SELECT content FROM journal WHERE name = ? ORDER BY number"
        stored = [pl.read_ipc(content) for (content,) in store.run(query, name)] if store else []
        self._parts = [pl.DataFrame(schema=schema), *stored]
        self._stored = len(stored)
        self._unsaved: list[pl.DataFrame] = []
        self.height = sum(part.height for part in stored)

    @property
    def table(self) -> pl.DataFrame:
        if len(self._parts) > 1:
            table = pl.concat(self._parts)
            self._parts = [table.rechunk() if table.n_chunks() > 32 else table]
        return self._parts[0]

    def append(self, rows: pl.DataFrame) -> None:
        if rows.height:
            rows = detached(rows)
            self._parts.append(rows)
            self._unsaved.append(rows)
            self.height += rows.height

    def replace(self, table: pl.DataFrame) -> None:
        self._parts, self._unsaved, self._stored, self.height = [table.clear()], [], 0, 0
        self.append(table.rechunk())

    def save(self) -> None:
        if self._store and self._stored + len(self._unsaved) > _MOST_PARTS:
            self.replace(self.table)
        unsaved, self._unsaved = self._unsaved, []
        if self._store is None:
            return
        if not self._stored:
            self._store.run("DELETE FROM journal WHERE name = ?", self._name)
        for rows in unsaved:
            self._stored += 1
            content = rows.write_ipc(None, compression="lz4").getvalue()
            self._store.run("INSERT INTO journal VALUES (?, ?, ?)", self._name, self._stored, content)

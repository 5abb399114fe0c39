"""A table that survives a restart: in the store as a snapshot and the rows that were added since."""

from collections.abc import Mapping

import polars as pl

from fedids.detection.model.sampling import detached
from fedids.detection.store import Store

_MOST_PARTS, _ROWS_A_PART = 2000, 50_000
# A batch that gives this many rows holds little text that is not theirs.
_DENSE = 20_000


class Journal:
    """Changes reach the store at `save`, in the caller's transaction. Without a store they stay in memory."""

    def __init__(self, store: Store | None, name: str, schema: Mapping[str, pl.DataType]) -> None:
        self._store, self._name = store, name
        query = "SELECT content FROM journal WHERE name = ? ORDER BY number"
        stored = [pl.read_ipc(content) for (content,) in store.run(query, name)] if store else []
        self._parts = [pl.DataFrame(schema=schema), *stored]
        self._stored = len(stored)
        self.height = self._saved = sum(part.height for part in stored)

    @property
    def table(self) -> pl.DataFrame:
        if len(self._parts) > 1:
            table = pl.concat(self._parts, how="diagonal")  # an earlier version may have had fewer columns
            self._parts = [table.rechunk() if table.n_chunks() > 32 else table]
        return self._parts[0]

    def append(self, rows: pl.DataFrame) -> None:
        if rows.height:
            self._parts.append(detached(rows) if rows.height < _DENSE else rows)
            self.height += rows.height

    def replace(self, table: pl.DataFrame) -> None:
        self._parts, self._stored, self._saved, self.height = [table.clear()], 0, 0, 0
        self.append(detached(table.rechunk()))

    def save(self) -> None:
        if self._store is None:
            return
        if self._stored >= _MOST_PARTS:
            self.replace(self.table)
        if not self._stored:
            self._store.run("DELETE FROM journal WHERE name = ?", self._name)
        if self._saved < self.height:
            for rows in self.table[self._saved :].iter_slices(_ROWS_A_PART):
                self._stored += 1
                content = rows.rechunk().write_ipc(None, compression="lz4").getvalue()
                self._store.run("INSERT INTO journal VALUES (?, ?, ?)", self._name, self._stored, content)
        self._saved = self.height

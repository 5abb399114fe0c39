"""Joins one-way and periodic records into connections. This step follows reading, and serves every format.

A format controls it through the columns described in `Format.columns`. A batch without those passes through
unchanged. A connection is emitted when it is returned as a finished flow. Stored names call that "given".
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from fedids.flows.files.origins import sensor_of, undated
from fedids.flows.format import CORRECTED, is_joined
from fedids.flows.record import Flows

if TYPE_CHECKING:
    from fedids.flows.connections.joiner import Joiner

Log = tuple[str, str]
"""Identifies a log by its format, and by the name of its sensor's file or folder."""


class Connections:
    """Joins the batches of any number of logs, which were read with `ReadOptions.as_logged`.

    `files` names the files that are to come, so that `end_of_file` can tell when a log has ended.
    """

    def __init__(self, activity: bool, files: Iterable[str] = ()) -> None:
        self._activity = activity
        self._files_left = Counter(name for file in files for name in _logs_of(file))
        self.joiners: dict[Log, Joiner] = {}

    @property
    def held(self) -> int:
        """How many connections wait for further records."""
        return sum(joiner.held for joiner in self.joiners.values())

    def add(self, flows: Flows) -> Flows:
        """Add a batch, and return the connections that are finished now.

        They may come from earlier batches.
        """
        flows = replace(flows, table=_corrected(flows.table))
        if is_joined(flows.table.columns):
            flows = self.joiner_of(flows).add(flows, 1 / max(len(self.joiners), 1))
        return self._with_pending(flows)

    def joiner_of(self, flows: Flows) -> "Joiner":
        from fedids.flows.connections.joiner import Joiner  # Numba is slow to import

        if (log := log_of(flows)) not in self.joiners:
            self.joiners[log] = Joiner(flows, self._activity)
        return self.joiners[log]

    def overdue(self) -> list[Flows]:
        """Return the connections of live logs that have waited long enough. Call this about once a second."""
        return list(filter(None, (joiner.overdue() for joiner in self.joiners.values())))

    def flush(self) -> list[Flows]:
        return [joiner.flush() for joiner in self.joiners.values() if joiner.held]

    def end_of_file(self, file: str) -> Iterator[tuple[Flows, "Joiner"]]:
        """Yield the last connections, and the joiner, of each log that ends with this file."""
        self._files_left.subtract(_logs_of(file))
        ended = [name for name in _logs_of(file) if self._files_left[name] <= 0]
        for log in [log for log in self.joiners if log[1] in ended]:
            joiner = self.joiners.pop(log)
            yield self._with_pending(joiner.flush()), joiner

    def _with_pending(self, flows: Flows) -> Flows:
        if self._activity:
            return flows
        rows = (joiner.first_row for joiner in self.joiners.values())
        return replace(flows, pending=min((row for row in rows if row is not None), default=None))


def log_of(flows: Flows) -> Log:
    by_name, by_folder = _logs_of(flows.source)
    return flows.format, by_folder if "scattered" in flows.table else by_name


def _logs_of(file: str) -> Sequence[str]:
    folder, slash, _ = file.rpartition("/")
    return sensor_of(file), undated(folder + slash) + "*"


def _corrected(table: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in table.columns if name.startswith(CORRECTED)]
    if not names:
        return table
    return table.with_columns(table[name].alias(name.removeprefix(CORRECTED)) for name in names).drop(names)

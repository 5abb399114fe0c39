"""Finds each source host's most recent flows, which the CNN-LSTM reads in order of time."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.bounds import BOUNDS
from fedids.features.inputs import Floats

NO_FLOW = -1


def has_sequences(table: pl.DataFrame) -> bool:
    return "src_ip" in table.columns and "start" in table.columns


def recent_flows(table: pl.DataFrame, steps: int) -> NDArray[np.int32]:
    """Return, for each flow, the row numbers of its source's last `steps` flows, ending with itself.

    The earlier flows are those that had arrived before it, sorted by start, so a stream gives what a whole
    file gives. A shorter history is padded in front with `NO_FLOW`.
    """
    own = np.arange(table.height, dtype=np.int32)
    earlier = np.full((table.height, steps - 1), NO_FLOW, np.int32)
    if has_sequences(table) and table.height:
        source = table["src_ip"].rank("dense").fill_null(0).to_numpy()
        order = np.argsort(source, kind="stable")
        for back in range(1, steps):
            later, before = order[back:], order[:-back]
            same = (source[later] == source[before]) & (source[later] > 0)
            earlier[later[same], -back] = before[same]
        start = np.append(table["start"].dt.epoch("us").fill_null(0).to_numpy(), np.iinfo(np.int64).min)
        earlier = np.take_along_axis(earlier, np.argsort(start[earlier], axis=1, kind="stable"), axis=1)
    return np.column_stack([earlier, own])


def gather(inputs: Floats, rows: NDArray[np.integer]) -> Floats:
    """Return `inputs[rows]`, with zeros for `NO_FLOW`."""
    gathered: Floats = inputs[rows]
    gathered[rows == NO_FLOW] = 0
    return gathered


@dataclass
class History:
    """Carries each source's last flows from one batch of a stream to the next.

    When it is full, the hosts that have been quiet longest are forgotten first.
    """

    steps: int
    _keys: pl.DataFrame = field(default_factory=pl.DataFrame)
    _inputs: Floats | None = None

    def extend(self, table: pl.DataFrame, inputs: Floats) -> tuple[Floats, NDArray[np.int32]]:
        """Return the remembered inputs followed by `inputs`, and each new flow's sequence as row numbers in
        that array.
        """
        if not has_sequences(table):
            return inputs, recent_flows(table, self.steps)
        keys = table.select("src_ip", "start")
        if self._inputs is not None and self._inputs.shape[1] == inputs.shape[1]:
            keys, inputs = pl.concat([self._keys, keys]), np.concatenate([self._inputs, inputs])
        sequences = recent_flows(keys, self.steps)[keys.height - table.height :]
        from_end = pl.int_range(pl.len()).reverse().over("src_ip")
        kept = keys.with_row_index().filter(from_end < self.steps - 1).tail(BOUNDS.sequence_flows)
        self._keys, self._inputs = kept.drop("index"), inputs[kept["index"].to_numpy()]
        return inputs, sequences

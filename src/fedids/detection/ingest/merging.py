"""Merging several streams of batches by time, into groups that each cover one stretch of it."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.core.bounds import BOUNDS
from fedids.detection.limits import DAY
from fedids.flows import Flows, ReadCounts
from fedids.flows.parser import join
from fedids.flows.record import NO_REPLIES

Times = NDArray[np.float64]
Batches = Iterator[Flows | None]
"""One stream's batches, with None after each file."""
Stream = Callable[[Callable[[], int]], Batches]
"""A function that starts a stream. It is given a function that says how many bytes to read at a time."""

STREAMS_AT_ONCE = 32
_BYTES_A_ROW, _MOST_BATCHES = 128, 64
_YEAR_1990 = 631_152_000


def merged(streams: Sequence[Stream]) -> Iterator[list[tuple[int, Flows | None]]]:
    """Yield groups with at most one batch of each stream, each beside its stream's number.

    None in place of a batch ends a file. Streams beyond `STREAMS_AT_ONCE` wait, in the given order, until
    another has ended.
    """
    if len(streams) == 1:
        yield from ([(0, flows)] for flows in streams[0](_group_bytes))
        return
    waiting, buffers = deque(enumerate(streams)), dict[int, _Buffer]()
    sharing = min(len(streams), STREAMS_AT_ONCE)

    def block_bytes() -> int:
        return max(1, _group_bytes() // sharing)

    while waiting or buffers:
        while waiting and len(buffers) < STREAMS_AT_ONCE:
            number, stream = waiting.popleft()
            buffers[number] = _Buffer(stream(block_bytes))
        for buffer in buffers.values():
            buffer.fill(block_bytes() // _BYTES_A_ROW)
        if ends := [(number, None) for number, buffer in buffers.items() if buffer.take_end_of_file()]:
            yield list(ends)
        elif all(buffer.batches for buffer in buffers.values()):
            horizon = min(buffer.horizon() for buffer in buffers.values())
            pieces = [(number, buffer.take(horizon)) for number, buffer in buffers.items()]
            group = [(number, piece) for number, piece in pieces if piece]
            sharing = len(group)
            yield list(group)
        buffers = {number: buffer for number, buffer in buffers.items() if not buffer.is_spent}


def _group_bytes() -> int:
    """Return how many bytes of logs go into one group. Each batch has a fixed cost, so groups are large."""
    return 2 * BOUNDS.block_bytes


def interleaved(batches: list[Flows]) -> Flows:
    """Join batches of one log, with the rows in order of time as far as each batch's own order allows."""
    flows = join(batches)
    if len(batches) == 1:
        return flows
    clocks = np.concatenate([np.maximum.accumulate(_times(batch.table)) for batch in batches])
    return replace(flows, table=flows.table[np.argsort(clocks, kind="stable")], source=batches[0].source)


def time_reached(flows: Flows, share: float) -> float | None:
    """Return the Unix time that this share of a batch's rows has reached, or None if they have no times."""
    times = np.concatenate(list(map(_times, flows.tables.values())))
    times = times[np.isfinite(times)]
    return _ranked(times, int(share * (len(times) - 1))) if len(times) else None


@dataclass
class _Batch:
    flows: Flows
    times: list[Times]
    """The rows' times, for each of `Flows.tables`."""

    @property
    def rows(self) -> int:
        return sum(map(len, self.times))

    @property
    def layout(self) -> tuple[object, ...]:
        return self.flows.format, self.flows.variant, self.flows.table.columns, len(self.times)


class _Buffer:
    """The rows of one stream that are read but not given out.

    Logs are only roughly in order, and some dates are wrong. So a cut goes by how many rows have a time up
    to the horizon, wherever they lie, and no single row can hold the others up.
    """

    def __init__(self, coming: Batches) -> None:
        self._coming, self._ended, self._is_waiting = coming, False, False
        self.batches: deque[_Batch | None] = deque()

    @property
    def is_spent(self) -> bool:
        return self._ended and not self.batches

    def fill(self, rows: int) -> None:
        """Read until more than this many rows are at hand, unless the stream's time has yet to come."""
        while not (self._ended or self._is_waiting) and len(self.batches) < _MOST_BATCHES:
            if sum(batch.rows for batch in self.batches if batch) > rows:
                break
            try:
                flows = next(self._coming)
            except StopIteration:
                self._ended = True
            else:
                self.batches.append(
                    _Batch(flows, list(map(_times, flows.tables.values()))) if flows else None
                )

    def take_end_of_file(self) -> bool:
        if ends := bool(self.batches) and self.batches[0] is None:
            self.batches.popleft()
        return ends

    def horizon(self) -> float:
        """Return the time that the next batch can reach.

        The last quarter of the rows is kept as a look ahead.
        """
        times = np.concatenate([own for batch in self.batches if batch for own in batch.times])
        ready = len(times) if self._ended else len(times) - len(times) // 4
        rows = min(ready, sum(batch.rows for batch in self._front()))
        return _ranked(times, rows - 1) if rows else -np.inf

    def take(self, horizon: float) -> Flows | None:
        """Take the present file's rows up to the horizon, or return None if their time has not come."""
        front = self._front()
        times = [np.concatenate(own) for own in zip(*(batch.times for batch in front), strict=True)]
        counts = [0] * len(times)
        for batch in filter(None, self.batches):
            for n, own in enumerate(batch.times[: len(times)]):
                counts[n] += int(np.count_nonzero(own <= horizon))
        given = [min(count, len(own)) for count, own in zip(counts, times, strict=True)]
        # Names of the next file may be due before this one's last flows, which must then make way.
        if any(counts) and not any(given):
            given = list(map(len, times))
        self._is_waiting = not any(given) and any(map(len, times))
        if self._is_waiting:
            return None
        piece, rest = _cut(join([batch.flows for batch in front]), given)
        for _ in front:
            self.batches.popleft()
        if (left := _Batch(rest, [own[count:] for own, count in zip(times, given, strict=True)])).rows:
            self.batches.appendleft(left)
        return piece

    def _front(self) -> list[_Batch]:
        """Return the first batches, as far as they are alike enough to be joined."""
        first = self.batches[0]
        alike = takewhile(lambda batch: batch and first and batch.layout == first.layout, self.batches)
        return list(filter(None, alike))


def _cut(flows: Flows, counts: list[int]) -> tuple[Flows, Flows]:
    """Split each table after its count of rows. The first part keeps the count of rejected records."""
    cuts = list(zip(flows.tables.items(), counts, strict=True))
    firsts: dict[str, Any] = {name: table[:count] for (name, table), count in cuts}
    others: dict[str, Any] = {name: table[count:] for (name, table), count in cuts}
    piece, rest = replace(flows, **firsts), replace(flows, **others)
    left = rest.table.height
    return (
        replace(piece, counts=replace(flows.counts, rows=flows.counts.rows - left)),
        replace(rest, counts=ReadCounts(left), replies=NO_REPLIES),
    )


def _times(table: pl.DataFrame) -> Times:
    """Return the second at which each row ended.

    A row without a credible date gets that of the one before.
    """
    if "start" not in table.columns or table.is_empty():
        return np.full(table.height, -np.inf)
    end = pl.col("start").dt.epoch("us") / 1e6
    if "duration" in table.columns:
        end += pl.col("duration").fill_null(0)
    past = end < time.time() + DAY
    # A capture's own clock may start at zero, so 1970 is wrong only beside later dates.
    credible = past & ((end > _YEAR_1990) | ((past & (end > _YEAR_1990)).sum() < (past.sum() + 9) // 10))
    times = pl.when(credible).then(end).forward_fill().backward_fill().fill_null(-np.inf)
    return table.select(times).to_series().to_numpy()


def _ranked(times: Times, rank: int) -> float:
    return float(np.partition(times, rank)[rank])

"""Sharing work out over the cores. Polars and NumPy release Python's lock, so threads are enough."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fedids.core.machine import cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# With fewer rows than this, a thread costs more than it saves.
ROWS_A_THREAD = 100_000


def threads_for(rows: int) -> int:
    return min(cores(), 1 + rows // ROWS_A_THREAD)


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results, in the order of the items."""
    if threads == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))

"""Sharing work out over the cores. Polars and NumPy release Python's lock, so threads are enough."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from polars import thread_pool_size

Item = TypeVar("Item")
Result = TypeVar("Result")

# With fewer rows than this, a thread costs more than it saves.
ROWS_A_THREAD = 100_000


def threads_for(rows: int) -> int:
    """Polars has a thread for each core, unless it is told to use fewer."""
    return min(thread_pool_size(), 1 + rows // ROWS_A_THREAD)


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """The results, in the order of the items."""
    if threads == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))

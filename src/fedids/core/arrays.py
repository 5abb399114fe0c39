"""Allocating, selecting and joining large structured arrays.

NumPy copies such rows field by field. These helpers copy each row whole, which is far faster.
"""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""Multiplying by 2**64 over the golden ratio spreads keys evenly. Stored keys depend on this value."""

# A huge page is 2 MB, which would be a waste on a smaller array than this.
_HUGE_PAGE = 8 << 20


def lazy_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """Return an array of zeros that takes memory only where it is written, and frees it when dropped."""
    pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    if len(pages) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count)


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"V{rows.itemsize}")


def gather(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the rows at these indices, or those where a boolean mask is true."""
    chosen: np.ndarray = as_bytes(rows).take(np.flatnonzero(places) if places.dtype == bool else places)
    return chosen.view(rows.dtype)


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([as_bytes(part) for part in parts]).view(parts[0].dtype)

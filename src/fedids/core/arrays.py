"""Large structured arrays. NumPy would copy their rows field by field, which is far slower than whole."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

# A huge page is 2 MB, which would be a waste on a smaller array than this.
_HUGE_PAGE = 8 << 20


def lazy_zeros(count: int, dtype: np.dtype) -> np.ndarray:
    """An array that takes memory only as far as it is written, and gives all of it back when it goes."""
    pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), mmap.MAP_PRIVATE)
    if len(pages) >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count)


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"V{rows.itemsize}")


def gather(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The rows at these places, or those where a mask is true."""
    chosen: np.ndarray = as_bytes(rows).take(np.flatnonzero(places) if places.dtype == bool else places)
    return chosen.view(rows.dtype)


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([as_bytes(part) for part in parts]).view(parts[0].dtype)

"""Copying the rows of structured arrays whole. NumPy would copy them field by field, which is far slower."""

from collections.abc import Sequence

import numpy as np


def as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.view(f"V{rows.itemsize}")


def gather(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The rows at these places, or those where a mask is true."""
    chosen: np.ndarray = as_bytes(rows).take(np.flatnonzero(places) if places.dtype == bool else places)
    return chosen.view(rows.dtype)


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([as_bytes(part) for part in parts]).view(parts[0].dtype)

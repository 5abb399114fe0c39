"""Remembering what was worked out from texts that come again and again, as addresses do."""

import secrets
import threading
from collections.abc import Callable

import numpy as np
import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.groups import Array, Groups


class Memo:
    """`work_out` gives `width` whole numbers for each text. A text that lands on another's slot evicts it."""

    def __init__(self, work_out: Callable[[pl.Series], pl.DataFrame], width: int) -> None:
        self._work_out, self._seed = work_out, secrets.randbits(63)
        self._bits = max(BOUNDS.addresses.bit_length() - 1, 1)
        self._lock = threading.Lock()
        self._slots = np.zeros((1 << self._bits, 1 + width), np.uint64)

    def __call__(self, texts: pl.Series) -> Array:
        """[width, texts]"""
        keys = texts.hash(self._seed).to_numpy() | np.uint64(1)
        slots = (keys >> np.uint64(64 - self._bits)).view(np.int64)
        with self._lock:
            found = self._slots.take(slots, axis=0)
        if len(missing := np.flatnonzero(found[:, 0] != keys)):
            order, alike = Groups.by(keys.take(missing))
            missing = missing.take(order)
            firsts = missing.take(alike.starts)
            values = self._work_out(texts.gather(firsts)).cast(pl.UInt64).to_numpy()
            fresh = np.column_stack([keys.take(firsts), values])
            with self._lock:
                self._slots[slots.take(firsts)] = fresh
            found[missing] = np.repeat(fresh, alike.sizes, axis=0)
        return np.transpose(found[:, 1:])

"""Keeping a detector's resident memory, as `top` counts it, under a bound."""

import ctypes
import mmap
import os
import re
import time
from pathlib import Path

from fedids.core.allocators import has_glibc, return_freed_memory
from fedids.core.bounds import BOUNDS, Bounds
from fedids.core.errors import FedidsError
from fedids.core.machine import cores

_MB = 1_000_000
LEAST = 150 * _MB
# What a process has mapped of its libraries after one step, and what a step needs however little is held.
_CODE, _WORKING = 50 * _MB, 20 * _MB
# What the default bounds take at their peak, and the least share of them that is of any use.
_DEFAULT_DATA, _LEAST_SCALE = 900 * _MB, 0.01
_A_THREAD = 250 * _MB
# Below this share, steps take turns. Seconds pass before smaller bounds show in what is held.
_SIDE_BY_SIDE, _SETTLING = 0.25, 5.0
_LEAST_READ = 1 << 18
_STATM = Path("/proc/self/statm")

_limit: "MemoryLimit | None" = None


def parse_size(text: str) -> int:
    """A bare number is of megabytes."""
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?(b?)\s*", text.lower())):
        raise FedidsError(f"--memory: '{text}' is not a size, such as 150MB or 2GB.")
    number, unit, binary, byte = match.groups()
    power = 1 + "kmgt".index(unit) if unit else 0 if byte else 2
    return int(float(number) * (1024 if binary else 1000) ** power)


class MemoryLimit:
    """Make it before NumPy and Polars are imported, since they set their allocators up then."""

    def __init__(self, size: int) -> None:
        global _limit
        if size < LEAST:
            raise FedidsError(f"--memory: a detector needs at least {LEAST // _MB}MB.")
        if not has_glibc():
            raise FedidsError("--memory works only on Linux with glibc.")
        self._size, self._libc = size, ctypes.CDLL(None)
        self._scale = self._shrunk_at = 0.0
        return_freed_memory()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        os.environ["POLARS_MAX_THREADS"] = str(min(cores(), max(1, size // _A_THREAD)))
        self._code: list[tuple[int, int]] = []
        _limit = self

    def fit_bounds(self) -> None:
        """Share out what is left once the libraries, the model and the feeds are loaded."""
        self._code = _library_code()
        self._release()
        needed = _resident()[1] + _CODE + _WORKING
        if (scale := (self._size - needed) / _DEFAULT_DATA) < _LEAST_SCALE:
            least = -(-(needed + _LEAST_SCALE * _DEFAULT_DATA) // (10 * _MB)) * 10
            raise FedidsError(f"--memory: with this model and these feeds, a detector needs {least:.0f}MB.")
        self._set_scale(min(scale, 1))

    def keep(self) -> None:
        if _resident()[0] <= self._size - _CODE:
            return
        self._release()
        # The shares were worked out for usual flows. Long names, or a larger model or feed, need more.
        if (
            _resident()[1] > self._size - _CODE - _WORKING / 2
            and time.monotonic() > self._shrunk_at + _SETTLING
        ):
            self._set_scale(max(_LEAST_SCALE, 0.8 * self._scale))
            self._shrunk_at = time.monotonic()

    def _set_scale(self, scale: float) -> None:
        self._scale, fitted = scale, Bounds()
        fitted.scale(scale)
        fitted.chunk_bytes, fitted.block_bytes = (
            max(_LEAST_READ, size) for size in (fitted.chunk_bytes, fitted.block_bytes)
        )
        if scale < _SIDE_BY_SIDE:
            fitted.under_way = 0
        vars(BOUNDS).update(vars(fitted))

    def _release(self) -> None:
        """A library's pages stay mapped once used. Each step uses few, and finds them again in the file."""
        self._libc.malloc_trim(0)
        for start, length in self._code:
            self._libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def fit_bounds() -> None:
    if _limit:
        _limit.fit_bounds()


def between_steps() -> None:
    if _limit:
        _limit.keep()


def _resident() -> tuple[int, int]:
    """All resident bytes, and those that no file holds."""
    total, shared = (int(pages) * mmap.PAGESIZE for pages in _STATM.read_text().split()[1:3])
    return total, total - shared


def _library_code() -> list[tuple[int, int]]:
    """The executable mappings of libraries, less any with a page that differs from the file."""
    mapping = r"^([0-9a-f]+)-([0-9a-f]+) r-xp .*\.so[.\d]*\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    found = re.findall(mapping, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE)
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in found]

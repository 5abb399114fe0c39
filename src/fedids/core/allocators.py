"""Settings of the memory allocators, for a process that is the command's alone."""

import ctypes
import gc
import os
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_freed_memory() -> None:
    """Call this before Polars is imported.

    Both allocators give large blocks back to the system at once, and each thread has blocks of its own.
    Faulting them in again for every batch then takes a quarter of the time.
    """
    # Blocks the size of the history's columns do go back, as they would leave holes that nothing fits.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1,oversize_threshold:2000000,dirty_decay_ms:500")
    gc.set_threshold(50_000)  # by default it goes through all the modules' objects again and again
    _set_malloc({_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 32 << 20, _ARENA_MAX: 1})


def return_freed_memory() -> None:
    """The opposite, for a process whose memory is bounded. Call it before Polars and NumPy are imported."""
    os.environ["_RJEM_MALLOC_CONF"] = "narenas:1,dirty_decay_ms:0,muzzy_decay_ms:0,tcache_max:1024"
    os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
    _set_malloc({_MMAP_THRESHOLD: 1 << 17, _ARENA_MAX: 1})


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _set_malloc(settings: dict[int, int]) -> None:
    for setting, value in settings.items() if has_glibc() else ():
        ctypes.CDLL(None).mallopt(setting, value)

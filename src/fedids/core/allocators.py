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
    os.environ.setdefault(
        "_RJEM_MALLOC_CONF", "narenas:1,oversize_threshold:0,dirty_decay_ms:1000,muzzy_decay_ms:0"
    )
    gc.set_threshold(50_000)  # by default it goes through all the modules' objects again and again
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 32 << 20), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)

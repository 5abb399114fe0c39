"""Finds out whether training runs on a GPU, and how many sites should train at once."""

import os
from functools import cache
from importlib.util import find_spec

from fedids.core.machine import cores

# These networks need megabytes, and JAX would otherwise reserve most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

GPU_GROUP = 16
"""A GPU trains this many sites in one call."""


@cache
def on_accelerator() -> bool:
    if not find_spec("jax_plugins"):  # JAX's GPU backends install themselves in this package.
        return False
    import jax

    return jax.default_backend() != "cpu"


def worker_count() -> int:
    """Return how many sites should train at once, each in a thread of its own."""
    return GPU_GROUP if on_accelerator() else cores()

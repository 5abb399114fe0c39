"""Compiling the loop, for a CPU or a GPU.

Every array has a fixed shape and the number of steps is a run-time value, so one compilation serves all sites
and all rounds. The loop releases the interpreter's lock: sites in different threads train side by side, on a
core each or all at once on a GPU.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from fedids.core.machine import cores
from fedids.learning.lockstep import Lockstep
from fedids.learning.loop import descend
from fedids.learning.trainer import GradientRule
from fedids.models.networks import Architecture

# Run in the caller's thread, which owns the chunk's buffers and is one of only as many as there are cores.
jax.config.update("jax_cpu_enable_async_dispatch", False)
# These networks need megabytes, and JAX would otherwise reserve most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_GROUP = 16
_compiling = threading.Lock()


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def side_by_side() -> int:
    """How many sites to train at once."""
    return _GROUP if on_accelerator() else cores()


def run_loop(
    network: Architecture, optimiser: str, rule: GradientRule | None, arguments: tuple[Any, ...]
) -> Any:
    """`loop.descend`, compiled for the arguments' shapes."""
    with _compiling:
        loop = _compiled(network, optimiser, rule, _shapes(arguments), on_accelerator())
    return jax.block_until_ready(loop(*arguments))


def _shapes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(jax.tree.map(lambda array: _shape(array.shape, array.dtype), arguments))


_shape = cache(jax.ShapeDtypeStruct)


@cache
def _compiled(
    network: Architecture, optimiser: str, rule: GradientRule | None, shapes: tuple[Any, ...], grouped: bool
) -> Callable[..., Any]:
    loop = partial(descend, network, optimiser, rule)
    if not grouped:
        return jax.jit(loop).lower(*shapes).compile(_CPU_OPTIONS)

    def all_at_once(calls: list[Any]) -> list[Any]:
        results = jax.vmap(loop)(*jax.tree.map(lambda *arrays: jnp.stack(arrays), *calls))
        return [jax.tree.map(lambda array, n=n: array[n], results) for n in range(_GROUP)]

    # A GPU would otherwise round products to ten bits, and drift from what a CPU site computes.
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(all_at_once).lower([shapes] * _GROUP).compile()

    def run_group(calls: list[Any]) -> Any:
        # Padding to one size needs one compilation, and makes a site's result independent of its company.
        placed = jax.device_put(calls)
        return compiled(placed + placed[:1] * (_GROUP - len(calls)))[: len(calls)]

    return Lockstep(run_group, _GROUP)


def compilations() -> int:
    return _compiled.cache_info().currsize

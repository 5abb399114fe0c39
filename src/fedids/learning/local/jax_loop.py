"""Compiles `jax_steps.take_steps` for a CPU or a GPU, and runs it on each chunk of batches.

Every array has a fixed shape and the number of steps is a run-time value, so one compilation serves all sites
and all rounds.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.local.batches import Batches
from fedids.learning.local.descent import GradientRule, StepSettings
from fedids.learning.local.jax_steps import take_steps
from fedids.learning.local.lockstep import Lockstep
from fedids.models.networks import Architecture

# Run in the caller's thread, which owns the chunk's buffers and is one of only as many as there are cores.
jax.config.update("jax_cpu_enable_async_dispatch", False)

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
_compiling = threading.Lock()


@dataclass(frozen=True)
class JaxLoop:
    """If `group` is set, up to that many sites in different threads train in one call.

    Otherwise each trains alone.
    """

    network: Architecture
    optimiser: str
    rule: GradientRule | None
    group: int | None
    step_of_input: Floats = field(compare=False)  # It is a run-time value, and so compiles nothing.

    def descend(
        self,
        settings: StepSettings,
        weights: Floats,
        gradient_offset: Floats | None,
        chunks: Iterable[Batches],
        rates: Floats,
    ) -> Floats:
        carried: Any = (weights, np.zeros((2, len(weights)), np.float32), np.int32(0))
        done = 0
        for chunk in chunks:
            chunk_rates = np.resize(rates[done : done + chunk.steps], len(chunk.inputs))
            batches = (chunk.filled(), chunk.targets, chunk.noise, chunk_rates, np.int32(chunk.steps))
            arguments = (carried, *batches, gradient_offset, self.step_of_input, settings)
            with _compiling:
                loop = _compiled(self, _shapes(arguments))
            carried = jax.block_until_ready(loop(*arguments))
            done += chunk.steps
        return np.asarray(carried[0])


def _shapes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(jax.tree.map(lambda array: _shape(array.shape, array.dtype), arguments))


_shape = cache(jax.ShapeDtypeStruct)


@cache
def _compiled(job: JaxLoop, shapes: tuple[Any, ...]) -> Callable[..., Any]:
    loop, group = partial(take_steps, job.network, job.optimiser, job.rule), job.group
    if not group:
        return jax.jit(loop).lower(*shapes).compile(_CPU_OPTIONS)

    def all_at_once(calls: list[Any]) -> list[Any]:
        results = jax.vmap(loop)(*jax.tree.map(lambda *arrays: jnp.stack(arrays), *calls))
        return [jax.tree.map(lambda array, n=n: array[n], results) for n in range(group)]

    # A GPU would otherwise round products to ten bits, and drift from what a CPU site computes.
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(all_at_once).lower([shapes] * group).compile()

    def run_group(calls: list[Any]) -> Any:
        # Padding to one size needs one compilation, and makes a site's result independent of its company.
        placed = jax.device_put(calls)
        return compiled(placed + placed[:1] * (group - len(calls)))[: len(calls)]

    return Lockstep(run_group, group)

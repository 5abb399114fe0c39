"""Running the compiled loop.

Every array has a fixed shape and the number of steps is a run-time value, so one compilation serves all sites
and all rounds. The loop releases the interpreter's lock: sites in different threads train side by side, on a
core each or all at once on a GPU.
"""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.batches import Chunk
from fedids.learning.lockstep import Lockstep
from fedids.learning.loop import descend
from fedids.models.networks import Architecture

# Run in the caller's thread, which owns the chunk's buffers and is one of only as many as there are cores.
jax.config.update("jax_cpu_enable_async_dispatch", False)
# These networks need megabytes, and JAX would otherwise reserve most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_GROUP = 16
_compiling = threading.Lock()


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def side_by_side() -> int:
    """How many sites to train at once."""
    if on_accelerator():
        return _GROUP
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Descent:
    """One stretch of training on the network's `inputs`, padded to `width` so that sites share a shape.

    Each step follows the batch's gradient, cut to `gradient_clip` under SGD, plus the one term that expresses
    a control variate, a proximal term and weight decay: `pull + stiffness * weights`. With `row_clip`, each
    row's gradient is cut to that norm instead, and the chunk's noise is added.
    """

    architecture: Architecture
    inputs: NDArray[np.intp]
    width: int
    optimiser: Literal["sgd", "adam"]
    batch_size: int
    gradient_clip: float = 1.0
    pull: Floats | None = None
    stiffness: float = 0.0
    row_clip: float | None = None

    @property
    def network(self) -> Architecture:
        return replace(self.architecture, inputs=self.width)

    def run(self, weights: Floats, chunks: Iterable[Chunk], rates: Floats) -> Floats:
        """The weights after a step at each of `rates`. Those of inputs that the site lacks are unchanged."""
        step_of_input = np.zeros((self.width, self.architecture.steps), np.float32)
        step_of_input[: len(self.inputs)] = self.architecture.step_of_input[self.inputs]
        pull = None if self.pull is None else self._narrow(self.pull)
        scalars = np.array(
            [self.batch_size, self.gradient_clip, self.stiffness, self.row_clip or 0], np.float32
        )
        carried: Any = (self._narrow(weights), np.zeros((2, self.network.size), np.float32), np.int32(0))
        done = 0
        for chunk in chunks:
            chunk_rates = np.resize(rates[done : done + chunk.steps], len(chunk.inputs))
            batches = (chunk.inputs, chunk.targets, chunk.noise, chunk_rates, np.int32(chunk.steps))
            arguments = (carried, *batches, pull, step_of_input, scalars)
            with _compiling:
                loop = _compiled(self.network, self.optimiser, _shapes(arguments), on_accelerator())
            carried = jax.block_until_ready(loop(*arguments))
            done += chunk.steps
        return self._widen(np.asarray(carried[0]), weights)

    def _narrow(self, vector: Floats) -> Floats:
        tensors = self.architecture.unflatten(vector)
        padding = ((0, self.width - len(self.inputs)), (0, 0))
        return self.network.flatten(
            {**tensors, "input.weight": np.pad(tensors["input.weight"][self.inputs], padding)}
        )

    def _widen(self, vector: Floats, others: Floats) -> Floats:
        tensors = self.network.unflatten(vector)
        by_input = self.architecture.unflatten(others)["input.weight"].copy()
        by_input[self.inputs] = tensors["input.weight"][: len(self.inputs)]
        return self.architecture.flatten({**tensors, "input.weight": by_input})


def _shapes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments))


@cache
def _compiled(
    network: Architecture, optimiser: str, shapes: tuple[Any, ...], grouped: bool
) -> Callable[..., Any]:
    loop = partial(descend, network, optimiser)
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

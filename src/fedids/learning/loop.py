"""Gradient descent as one compiled JAX loop.

Every array has a fixed shape and the number of steps is a run-time value, so one compilation serves all sites
and all rounds. The loop releases the interpreter's lock: sites in different threads train side by side.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from fedids.features.inputs import Floats
from fedids.learning.batches import Chunk
from fedids.models.networks import Architecture, Array, Weights, mlp_activations

# Run in the caller's thread, which owns the chunk's buffers and is one of only as many as there are cores.
jax.config.update("jax_cpu_enable_async_dispatch", False)

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_compiling = threading.Lock()


@dataclass(frozen=True)
class Descent:
    """One stretch of training on the network's `inputs`, padded to `width` so that sites share a shape.

    Each step follows the batch's gradient, cut to `gradient_clip` under SGD, plus `pull + stiffness * weights`:
    that one term expresses a control variate, a proximal term and weight decay. With `row_clip`, each row's
    gradient is cut to that norm instead, and the chunk's noise is added.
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
            arguments = (
                carried,
                chunk.inputs,
                chunk.targets,
                chunk.noise,
                chunk_rates,
                np.int32(chunk.steps),
            )
            with _compiling:
                loop = _compiled(
                    self.network, self.optimiser, _shapes((*arguments, pull, step_of_input, scalars))
                )
            carried = jax.block_until_ready(loop(*arguments, pull, step_of_input, scalars))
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
def _compiled(network: Architecture, optimiser: str, shapes: tuple[Any, ...]) -> Any:
    lowered = jax.jit(partial(_loop, network, optimiser)).lower(*shapes)
    return lowered.compile(_CPU_OPTIONS if jax.default_backend() == "cpu" else None)


def compilations() -> int:
    return _compiled.cache_info().currsize


def _loop(
    network: Architecture,
    optimiser: str,
    carried: tuple[Array, Array, Array],
    inputs: Array,
    targets: Array,
    noise: Array | None,
    rates: Array,
    steps: Array,
    pull: Array | None,
    step_of_input: Array,
    scalars: Array,
) -> tuple[Array, Array, Array]:
    batch_size, gradient_clip, stiffness, row_clip = scalars
    pulls = None if pull is None else network.unflatten(pull)

    def loss(weights: Weights, inputs: Array, targets: Array) -> Array:
        return -(targets * jax.nn.log_softmax(network.logits(jnp, weights, inputs, step_of_input))).sum()

    def step(n: Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
        weights, adam = carry
        if noise is None:
            gradient = jax.grad(loss)(weights, inputs[n], targets[n] / batch_size)
            if optimiser == "sgd":
                gradient = optax.tree.scale(
                    jnp.minimum(1, gradient_clip / optax.tree.norm(gradient)), gradient
                )
        else:
            # The gradient is linear in the targets, so scaling a row's targets clips its gradient.
            share = jnp.minimum(1, row_clip / _row_norms(network, loss, weights, inputs[n], targets[n]))
            clipped = jax.grad(loss)(weights, inputs[n], targets[n] * share[:, None])
            noisy = optax.tree.add_scale(clipped, row_clip, network.unflatten(noise[n]))
            gradient = optax.tree.scale(1 / batch_size, noisy)
        if pulls is not None:
            gradient = jax.tree.map(lambda g, p, w: g + p + stiffness * w, gradient, pulls, weights)
        if optimiser == "adam":
            gradient, adam = optax.scale_by_adam().update(gradient, adam)
        return optax.tree.add_scale(weights, -rates[n], gradient), adam

    def flat(tensors: Weights) -> Array:
        return jnp.concatenate([tensors[name].ravel() for name in network.shapes])

    vector, moments, count = carried
    adam = optax.ScaleByAdamState(count, network.unflatten(moments[0]), network.unflatten(moments[1]))
    weights, adam = jax.lax.fori_loop(0, steps, step, (network.unflatten(vector), adam))
    return flat(weights), jnp.stack([flat(adam.mu), flat(adam.nu)]), adam.count


def _row_norms(network: Architecture, loss: Any, weights: Weights, inputs: Array, targets: Array) -> Array:
    """The norm of each row's gradient."""
    if network.kind != "mlp":
        by_row = jax.vmap(lambda x, t: optax.tree.norm(jax.grad(loss)(weights, x[None], t[None])))
        return by_row(inputs, targets)
    # A dense layer's gradient for one row is an outer product, whose norm is the product of two norms. Giving
    # each row its own bias yields the second factor without ever forming a row's gradient.
    biases = {
        k: jnp.broadcast_to(w, (len(inputs), len(w))) for k, w in weights.items() if k.endswith(".bias")
    }
    leaving = jax.grad(lambda own: loss({**weights, **own}, inputs, targets))(biases)
    squares = [
        (jnp.square(entering).sum(1) + 1) * jnp.square(leaving[f"{layer}.bias"]).sum(1)
        for layer, entering in mlp_activations(jnp, network, weights, inputs).items()
    ]
    return jnp.sqrt(sum(squares))

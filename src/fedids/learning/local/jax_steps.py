"""Gradient descent as one JAX loop over a chunk of batches, with DP-SGD's clipping and noise if they are
asked for.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedids.learning.local.descent import GradientRule, StepSettings
from fedids.models.networks import Architecture, Array, Weights, mlp_activations

# Squares below this one's underflow, and a row whose norm read zero would go unclipped.
_LEAST_NORM = 1e-15


@jax.custom_vjp
def _matmul(values: Array, weights: Array) -> Array:
    return values @ weights


def _backward(factors: tuple[Array, Array], leaving: Array) -> tuple[Array, Array]:
    # XLA's fast CPU kernel takes no transposed left factor. Forcing a real transpose saves a tenth of a step.
    values, weights = factors
    return leaving @ weights.T, jax.lax.optimization_barrier(values.T) @ leaving


_matmul.defvjp(lambda *factors: (_matmul(*factors), factors), _backward)
_XP = ModuleType("jax.numpy, with our matmul")
vars(_XP).update(vars(jnp), matmul=_matmul)


def take_steps(
    network: Architecture,
    optimiser: str,
    rule: GradientRule | None,
    carried: tuple[Array, Array, Array],
    inputs: Array,
    targets: Array,
    noise: Array | None,
    rates: Array,
    steps: Array,
    gradient_offset: Array | None,
    step_of_input: Array,
    settings: StepSettings,
) -> tuple[Array, Array, Array]:
    """Take `steps` steps, and return the new `carried`: the flat weights, Adam's two moments, and its step
    count.
    """
    batch_size, gradient_clip, l2_coefficient, row_clip = settings
    offsets = None if gradient_offset is None else network.unflatten(gradient_offset)

    def loss(weights: Weights, inputs: Array, targets: Array) -> Array:
        return -(targets * jax.nn.log_softmax(network.logits(_XP, weights, inputs, step_of_input))).sum()

    def gradient_of(weights: Weights, inputs: Array, targets: Array) -> Weights:
        gradient: Weights = jax.grad(loss)(weights, inputs, targets)
        if optimiser == "sgd":
            gradient = optax.tree.scale(jnp.minimum(1, gradient_clip / optax.tree.norm(gradient)), gradient)
        return gradient

    def step(n: Array, carry: tuple[Weights, Any]) -> tuple[Weights, Any]:
        weights, adam = carry
        if noise is None:
            batch = (weights, inputs[n], targets[n] / batch_size)
            gradient = rule(gradient_of, *batch) if rule else gradient_of(*batch)
        else:
            # The gradient is linear in the targets, so scaling a row's targets clips its gradient.
            share = jnp.minimum(1, row_clip / _row_norms(network, loss, weights, inputs[n], targets[n]))
            clipped = jax.grad(loss)(weights, inputs[n], targets[n] * share[:, None])
            noisy = optax.tree.add_scale(clipped, row_clip, network.unflatten(noise[n]))
            gradient = optax.tree.scale(1 / batch_size, noisy)
        if offsets is not None:
            gradient = jax.tree.map(lambda g, p, w: g + p + l2_coefficient * w, gradient, offsets, weights)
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
    """Return the norm of each row's gradient."""
    if network.kind != "mlp":
        by_row = jax.vmap(lambda x, t: optax.tree.norm(jax.grad(loss)(weights, x[None], t[None])))
        return by_row(inputs, targets) + _LEAST_NORM  # type: ignore[no-untyped-call]
    # A dense layer's gradient for one row is an outer product, whose norm is the product of two norms. Giving
    # each row its own bias yields the second factor without ever forming a row's gradient.
    biases = {
        k: jnp.broadcast_to(w, (len(inputs), len(w))) for k, w in weights.items() if k.endswith(".bias")
    }
    leaving = jax.grad(lambda own: loss({**weights, **own}, inputs, targets))(biases)
    squares = [
        (jnp.square(entering).sum(1) + 1) * (jnp.square(leaving[f"{layer}.bias"]).sum(1) + _LEAST_NORM**2)
        for layer, entering in mlp_activations(jnp, network, weights, inputs).items()
    ]
    return jnp.sqrt(sum(squares))

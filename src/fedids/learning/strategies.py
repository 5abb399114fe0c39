"""Strategies: how sites train in a round, and how the mean update moves the model.

FedAvg: McMahan et al. 2017. FedProx: Li et al. 2020. FedAdam: Reddi et al. 2021.
SCAFFOLD: Karimireddy et al. 2020.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedids.features.inputs import Floats

# (mean update, moments, server rate, each weight's momentum) -> (step of the weights, new moments)
ServerStep = Callable[[Floats, Floats, float, Floats], tuple[Floats, Floats]]


@dataclass(frozen=True)
class Strategy:
    """Keepers repeat `server_step` and must get the same bits: it may only add, multiply, divide, compare
    and take square roots, weight by weight. `defaults` fill the settings that the user leaves out."""

    server_step: ServerStep
    moments: int
    defaults: Mapping[str, Any]
    control_variates: bool = False


def momentum_step(update: Floats, moments: Floats, rate: float, momentum: Floats) -> tuple[Floats, Floats]:
    velocity = momentum * moments[0] + update
    return rate * velocity, np.stack([velocity])


def adam_step(update: Floats, moments: Floats, rate: float, momentum: Floats) -> tuple[Floats, Floats]:
    mean = momentum * moments[0] + (1 - momentum) * update
    square = 0.99 * moments[1] + 0.01 * update * update
    return rate * mean / (np.sqrt(square) + 1e-3), np.stack([mean, square])


_ADAM = {"optimiser": "adam", "learning_rate": 0.003}
_SGD = {"optimiser": "sgd", "learning_rate": 0.15}

STRATEGIES: dict[str, Strategy] = {
    "scaffold": Strategy(momentum_step, 1, {**_SGD, "server_momentum": "auto"}, control_variates=True),
    "fedavg": Strategy(momentum_step, 1, _ADAM),
    "fedprox": Strategy(momentum_step, 1, {**_ADAM, "proximal": 0.01}),
    "fedadam": Strategy(adam_step, 2, {**_SGD, "server_rate": 0.03, "server_momentum": 0.9}),
}

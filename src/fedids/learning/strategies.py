"""Registers the built-in algorithms under the names that the setting `strategy` takes."""

from collections.abc import Mapping
from typing import Any

from fedids.learning.algorithm import Algorithm
from fedids.learning.algorithms.fedavg import FedAvg, ServerStep, adam_step
from fedids.learning.algorithms.maml import PerFedAvg
from fedids.learning.algorithms.scaffold import Scaffold
from fedids.learning.settings import STRATEGIES

__all__ = ["STRATEGIES", "Strategy"]

_ADAM = {"optimiser": "adam", "learning_rate": 0.003}
_SGD = {"optimiser": "sgd", "learning_rate": 0.15}

STRATEGIES.built_in.update(
    {
        "scaffold": Scaffold(defaults={**_SGD, "server_momentum": "auto"}),
        "fedavg": FedAvg(defaults=_ADAM),
        "fedprox": FedAvg(defaults={**_ADAM, "proximal": 0.01}),
        "fedadam": FedAvg(adam_step, 2, {**_SGD, "server_rate": 0.03, "server_momentum": 0.9}),
        "maml": PerFedAvg(
            defaults={**_SGD, "server_momentum": "auto", "batch_size": 256, "personalisation": "adapt"}
        ),
    },
)


def Strategy(
    server_step: ServerStep, moments: int, defaults: Mapping[str, Any], control_variates: bool = False
) -> Algorithm:
    """Return FedAvg, or with `control_variates` SCAFFOLD, with a server step of your own."""
    return (Scaffold if control_variates else FedAvg)(server_step, moments, defaults)

"""A strategy of your own: Nesterov momentum at the server, over SCAFFOLD's corrected updates.

python examples/own_strategy.py FLOWS.csv RUN
"""

import sys

import numpy as np

import fedids
from fedids.learning.strategies import STRATEGIES, Strategy


def nesterov_step(update, moments, rate, momentum):
    """Turn the sites' mean update into a step of the weights, and the moments for the next round."""
    velocity = momentum * moments[0] + update
    return rate * (momentum * velocity + update), np.stack([velocity])


# Keepers repeat the step before they sign, so every party, and whoever audits the ledger, needs this line.
STRATEGIES["nesterov"] = Strategy(
    nesterov_step,
    moments=1,
    defaults={"optimiser": "sgd", "learning_rate": 0.1, "server_momentum": 0.5},
    control_variates=True,
)

run = fedids.train(
    data=sys.argv[1], sites=3, rounds=20, strategy="nesterov", baselines=False, out=sys.argv[2]
)
print("accuracy", run.metrics["models"]["federated"]["all"]["accuracy"])

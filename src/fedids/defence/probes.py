"""The sketch rows that are chosen, not drawn. Each reveals one more number of every update, so they are few.

They follow from the cosigned plan and state, and touch only the first block, which every site holds.
"""

import numpy as np
from numpy.typing import NDArray

from fedids.defence.thresholds import Screening
from fedids.learning.plan import Plan
from fedids.learning.state import State

COUNT = 4
BENIGN, TOTAL, BALANCE, MOMENTUM = range(COUNT)


def rows(thresholds: Screening, plan: Plan, state: State) -> NDArray[np.int8]:
    """[COUNT, weights], with entries of -1, 0 and 1.

    BENIGN sums the weights of the benign output, TOTAL all weights, and BALANCE those of every output.
    MOMENTUM points the way that the model has been moving.
    """
    first = plan.blocks[0].indices
    probes = np.zeros((COUNT, plan.size), np.int8)
    benign, balance = (plan.architecture.unflatten(probes[row]) for row in (BENIGN, BALANCE))
    output = plan.architecture.output_layer
    for tensor in (f"{output}.weight", f"{output}.bias"):
        benign[tensor][..., 0] = balance[tensor][:] = 1
    probes[TOTAL] = 1
    speed = np.abs(state.moments[0])
    rank = max(0, len(first) - 1 - len(first) // thresholds.momentum_one_in)
    probes[MOMENTUM] = np.sign(state.moments[0]) * (speed >= np.partition(speed[first], rank)[rank])
    held = np.zeros(plan.size, np.int8)
    held[first] = 1
    return probes * held

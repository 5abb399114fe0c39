"""The sketch rows that are chosen, not drawn. Each reveals one more number of every update, so they are few.

They follow from the cosigned plan and state, and touch only the first block, which every site holds.
"""

import numpy as np
from numpy.typing import NDArray

from fedids.learning.plan import Plan
from fedids.learning.state import State

COUNT = 4
BENIGN, TOTAL, BALANCE, HEADING = range(COUNT)

# The heading probe follows one weight in this many: those that have been moving fastest.
_HEADING_SHARE = 8


def rows(plan: Plan, state: State) -> NDArray[np.int8]:
    """[COUNT, weights], with entries of -1, 0 and 1.

    BENIGN sums the weights of the benign output, TOTAL all weights, and BALANCE those of every output.
    HEADING points the way that the model has been moving.
    """
    first = plan.blocks[0].indices
    probes = np.zeros((COUNT, plan.size), np.int8)
    benign, balance = (plan.architecture.unflatten(probes[row]) for row in (BENIGN, BALANCE))
    for tensor in ("output.weight", "output.bias"):
        benign[tensor][..., 0] = balance[tensor][:] = 1
    probes[TOTAL] = 1
    speed = np.abs(state.moments[0])
    rank = len(first) - 1 - len(first) // _HEADING_SHARE
    probes[HEADING] = np.sign(state.moments[0]) * (speed >= np.partition(speed[first], rank)[rank])
    held = np.zeros(plan.size, np.int8)
    held[first] = 1
    return probes * held

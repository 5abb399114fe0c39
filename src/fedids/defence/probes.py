"""Chooses the probes: the sketch's fixed rows. They touch only the first block, which every site holds.

All but the last stay the same through a training. So a site's sketches can be added up, and more rounds give
no more equations in an update.
"""

import hashlib

import numpy as np

from fedids.learning.plan.planning import Plan
from fedids.learning.state import State
from fedids.secagg.layout import Probes
from fedids.secagg.sketches import entries

_FASTEST_ONE_IN = 8
_RANDOM = 32
_WEIGHTS_A_ROW = 16
"""A model with fewer weights for each random probe gets none.

They carry no noise, and would reveal too much.
"""


def rows(plan: Plan, state: State, seed: int) -> Probes:
    """Return the probes. The first sums the weights of the benign output, and the last follows
    the momentum.
    """
    first = plan.blocks[0].indices
    count = _RANDOM if len(first) >= _RANDOM * _WEIGHTS_A_ROW else 0
    probes = np.zeros((2 + count, plan.size), np.int8)
    benign, output = plan.architecture.unflatten(probes[0]), plan.architecture.output_layer
    benign[f"{output}.weight"][..., 0] = benign[f"{output}.bias"][0] = 1
    probes[1:-1] = entries(hashlib.sha256(f"probes {seed}".encode()).digest(), count, plan.size)
    speed, rank = np.abs(state.moments[0]), len(first) - 1 - len(first) // _FASTEST_ONE_IN
    probes[-1] = np.sign(state.moments[0]) * (speed >= np.partition(speed[first], rank)[rank])
    held = np.zeros(plan.size, np.int8)
    held[first] = 1
    return probes * held

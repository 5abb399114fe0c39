"""Aggregation rules that need the updates in the clear, so the coordinator runs them in plain rounds."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# One block of the accepted updates, a row for each site, and the number of attackers to allow for.
Rule = Callable[[NDArray[np.float64], int], NDArray[np.float64]]


def median(updates: NDArray[np.float64], attackers: int) -> NDArray[np.float64]:
    return np.asarray(np.median(updates, axis=0))


RULES: dict[str, Rule] = {"median": median}

"""Aggregation rules that need the updates in the clear, so the coordinator runs them in plain rounds.

Median and trimmed mean: Yin et al. 2018. Krum and Multi-Krum: Blanchard et al. 2017.
Bulyan: El Mhamdi et al. 2018. They ignore the sites' weights, since an attacker can claim any number of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class RobustRule:
    """To withstand f attackers, `combine` needs the updates of `per_attacker * f + spare` sites."""

    combine: Callable[[Doubles, int], Doubles]
    per_attacker: int
    spare: int

    def fewest_sites(self, attackers: int) -> int:
        return self.per_attacker * attackers + self.spare

    def __call__(self, updates: Doubles, attackers: int) -> Doubles:
        """Combine one block of the updates, which has a row for each site, into one row.

        A round with dropouts, or a block that few sites hold, allows for as many attackers as it can.
        """
        bearable = (len(updates) - self.spare) // self.per_attacker
        if bearable < 0:
            return median(updates, 0)
        return self.combine(updates, min(attackers, bearable))


def median(updates: Doubles, attackers: int) -> Doubles:
    return np.asarray(np.median(updates, axis=0))


def trimmed_mean(updates: Doubles, attackers: int) -> Doubles:
    return np.asarray(np.sort(updates, axis=0)[attackers : len(updates) - attackers].mean(0))


def krum(updates: Doubles, attackers: int) -> Doubles:
    return np.asarray(updates[_most_central(_squared_distances(updates), attackers)[0]])


def multi_krum(updates: Doubles, attackers: int) -> Doubles:
    ranked = _most_central(_squared_distances(updates), attackers)
    return np.asarray(updates[ranked[: len(updates) - attackers]].mean(0))


def bulyan(updates: Doubles, attackers: int) -> Doubles:
    distances, left, chosen = _squared_distances(updates), list(range(len(updates))), []
    for _ in range(len(updates) - 2 * attackers):
        chosen.append(left.pop(_most_central(distances[np.ix_(left, left)], attackers)[0]))
    rows = updates[chosen]
    nearest = np.argsort(np.abs(rows - np.median(rows, axis=0)), axis=0)[: len(rows) - 2 * attackers]
    return np.asarray(np.take_along_axis(rows, nearest, axis=0).mean(0))


def _squared_distances(updates: Doubles) -> Doubles:
    products = updates @ updates.T
    squares = np.diag(products)
    return np.asarray(squares[:, None] + squares - 2 * products)


def _most_central(distances: Doubles, attackers: int) -> NDArray[np.intp]:
    """Return the sites in order of their summed distance to their nearest neighbours."""
    neighbours = max(1, len(distances) - attackers - 2)
    return np.argsort(np.sort(distances, axis=1)[:, 1 : neighbours + 1].sum(1), kind="stable")


RULES: dict[str, RobustRule] = {
    "median": RobustRule(median, 2, 1),
    "trimmed-mean": RobustRule(trimmed_mean, 2, 1),
    "krum": RobustRule(krum, 2, 3),
    "multi-krum": RobustRule(multi_krum, 2, 3),
    "bulyan": RobustRule(bulyan, 4, 3),
}

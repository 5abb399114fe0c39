"""The statistics of `scaling = "standard"`, which a secure ledger sums only once.

A second sum, of other sites or of other rows, could be subtracted from the first to give one site's.
"""

import numpy as np

from fedids.core.records import require
from fedids.features.inputs import positions
from fedids.learning.plan.planning import Plan
from fedids.ledger.chain import Chain
from fedids.ledger.entries import Pooled

_ADVICE = (
    "a second sum could be subtracted from the first; train with scaling = 'signed-log', which needs none"
)


def newly_pooled(chain: Chain) -> Pooled | None:
    """Return the statistics that a closing training leaves for later ones, if it was the first to sum them.

    A region trains with its parent's statistics, so it only notes that its own sites' have been summed.
    """
    run, plan = chain.run, chain.run.plan
    if chain.pooled or not chain.rules.secure or not plan.statistics_blocks:
        return None
    if run.following:
        return Pooled(features=(), sums=()) if run.following.last_sum else None
    return Pooled(features=plan.features, sums=plan.sums) if plan.sums else None


def check_region(chain: Chain, parent_round: int) -> None:
    """Refuse to sum a region's statistics twice, as a parent that gave a training up would ask."""
    require(parent_round or not chain.pooled, f"this region has summed its statistics before, and {_ADVICE}")


def with_pooled(chain: Chain, plan: Plan) -> Plan:
    """Give the plan the ledger's earlier statistics, if it needs any and there are any."""
    pooled = chain.pooled
    if not pooled or not plan.statistics_blocks:
        return plan
    width = sum(feature.width for feature in pooled.features)
    earlier, products = np.split(np.array(pooled.sums), [3 * width])
    known = [feature for feature in plan.features if feature in pooled.features]
    by_input = np.zeros((plan.width, 3))
    by_input[positions(known, plan.features)] = earlier.reshape(-1, 3)[positions(known, pooled.features)]
    if plan.training.pca:
        covered = plan.features == pooled.features and len(products) > 0
    else:
        shared = plan.architecture.unflatten(plan.shared)["input.weight"][:, 0]
        covered, products = bool(by_input[shared, 0].all()), products[:0]
    require(covered, f"this ledger's statistics do not cover these features, and {_ADVICE}")
    return plan.model_copy(update={"sums": (*by_input.ravel().tolist(), *products.tolist())})

"""Trains without a federation, for the local and centralised baselines and for a site's tuning."""

from collections.abc import Sequence

import numpy as np

from fedids.features.inputs import Floats
from fedids.learning.local.batches import shuffled
from fedids.learning.local.trainer import Trainer
from fedids.learning.plan.examples import Examples
from fedids.learning.plan.planning import Plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.rounds import Diverged, start

RATE = 0.005


def train_local(plan: Plan, data: SiteData) -> Floats:
    """Return the weights that the site reaches alone, in as many steps as it takes in the federation."""
    weights = start(plan, data.seed[0]).weights
    return train_pooled(plan, [data.examples(plan)], weights, budget(plan, data.name), data.seed)


def budget(plan: Plan, site: str) -> int:
    """Return the number of steps that the site takes in the whole training."""
    return plan.training.rounds * plan.steps_at(site)


def train_pooled(
    plan: Plan, pool: Sequence[Examples], weights: Floats, steps: int, seed: Sequence[int], rate: float = RATE
) -> Floats:
    """Train with Adam on the pooled rows, with a short warm-up and a rate that then falls to zero."""
    inputs = np.unique(np.concatenate([examples.positions for examples in pool]))
    trainer = Trainer(
        plan.architecture, inputs, max(len(inputs), plan.widest_site), "adam", plan.training.batch_size
    )
    progress = (np.arange(steps) + 0.5) / steps
    rates = (rate * np.minimum(20 * progress, 1 - progress)).astype(np.float32)
    trained = trainer.run(
        weights, shuffled(pool, inputs, trainer.width, trainer.batch_size, steps, seed), rates
    )
    if not np.isfinite(trained).all():
        raise Diverged("outside the federation")
    return trained

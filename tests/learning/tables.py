"""Small synthetic tables, and the plain arithmetic of a federation without its protocol."""

import numpy as np
import polars as pl

from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import make_plan
from fedids.learning.plan.site_data import SiteData
from fedids.learning.rounds import Contribution, advance, start
from fedids.learning.settings import Training

CENTRES = {"benign": (0, 0, 0), "dos": (2, 0, 0), "scan": (0, 2, 0), "botnet": (0, 0, 2)}


def table(labels=("benign", "dos"), rows=300, seed=0, columns="abc"):
    generator = np.random.default_rng(seed)
    names = generator.choice(labels, rows)
    values = np.exp(np.array([CENTRES[name] for name in names]) + generator.normal(0, 0.3, (rows, 3)))
    return pl.DataFrame(values.astype(np.float32), schema=[f"table.{c}" for c in columns]).with_columns(
        label=pl.Series(names)
    )


def skewed(count=3):
    return {f"s{n}": table(("benign", list(CENTRES)[1 + n % 3]), seed=n) for n in range(count)}


def prepare(tables, smallest_block=1, earlier=None, **settings):
    training = Training(**{"hidden": (16,), "batch_size": 32, "rounds": 20, "local_steps": 10, **settings})
    learners = {name: LocalLearner(SiteData(name, rows, 0)) for name, rows in tables.items()}
    offers = {name: learner.schema(training) for name, learner in learners.items()}
    plan = make_plan(training, offers, smallest_block, earlier)
    if plan.statistics_blocks:
        plan = plan.fitted(sum(learner.statistics(plan) for learner in learners.values()))
    return learners, plan, start(plan, 0, earlier)


def play(learners, plan, state, present=None, members=None, bases=None):
    """One round among the `present` sites, each training from its entry in `bases` or else from `state`."""
    present, bases = present or list(learners), bases or {}
    updates = {site: learners[site].train(plan, bases.get(site, state)).vector for site in present}
    mean = np.zeros(plan.size, np.float32)
    for block in plan.blocks:
        holders = [site for site in present if site in block.holders]
        if len(holders) >= plan.smallest_block:
            rows = [updates[site][block.indices] for site in holders]
            mean[block.indices] = np.average(rows, axis=0, weights=[plan.rows[site] for site in holders])
    contributions = [Contribution(site, plan.rows[site], bases.get(site, state)) for site in present]
    state = advance(plan, state, mean, contributions, {site: plan.rows[site] for site in members or learners})
    for site in present:
        learners[site].settle(1.0, state.round)
    return state


def trained(tables, **settings):
    learners, plan, state = prepare(tables, **settings)
    for _ in range(plan.training.rounds):
        state = play(learners, plan, state)
    return learners, plan, state


def accuracy(learners, plan, weights):
    every = [learner.data.examples(plan) for learner in learners.values()]
    rows, _, correct = sum(
        examples.counts(plan.architecture, weights, examples.validation) for examples in every
    )
    return correct / rows

"""A learner small enough to reason about: each round it moves the weights halfway to its own target."""

import json
import zlib

import numpy as np

from fedids.features.inputs import Feature
from fedids.learning.learner import Update
from fedids.learning.plan import statistics
from fedids.learning.plan.planning import Schema
from fedids.learning.privacy.accounting import BudgetSpent
from fedids.learning.settings import Training

COMMON = tuple(Feature(f"toy.common{number}") for number in range(24))
EXTRA = tuple(Feature(f"toy.extra{number}") for number in range(4))


def training(**changes):
    settings = {"hidden": (16,), "strategy": "fedavg", "rounds": 2, "personalisation": "off"}
    return Training(**settings | changes)


class Toy:
    def __init__(self, name, rows=100, features=COMMON, cost=0.1, scale=1.0):
        self.name, self.rows, self.features, self.cost, self.scale = name, rows, features, cost, scale
        self.trained, self.budget, self.settled, self.updates = 0, None, [], []
        self.target = 0

    def schema(self, training):
        self.budget = training.epsilon
        return Schema(features=self.features, rows=self.rows)

    def statistics(self, plan):
        return statistics.to_digits(np.ones(plan.statistics_size // statistics.DIGITS))

    def train(self, plan, state):
        if self.budget is not None and (self.trained + 1) * self.cost > self.budget + 1e-9:
            raise BudgetSpent("out of budget")
        self.trained += 1
        own = np.random.default_rng(zlib.crc32(self.name.encode())).normal(0, 0.02, plan.size)
        gap = np.random.default_rng(self.target).normal(0, 0.1, plan.size) + own - state.weights
        held = np.zeros(plan.size, bool)
        for block in plan.blocks:
            held[block.indices] |= self.name in block.holders
        vector = (self.scale * plan.bounded(self.name, state.round, held * gap / 2)).astype(np.float32)
        self.updates.append(vector)
        loss = float(np.mean(np.square(gap[held])))
        return Update(vector, np.array([10, 10 * loss, 9.0]), quality=lambda: self.rows / 1000 % 1)

    def settle(self, credit, round_number):
        self.settled.append([credit, round_number])

    def spent(self):
        return None if self.budget is None else self.trained * self.cost

    def snapshot(self):
        return json.dumps([self.trained, self.budget, self.settled]).encode()

    def restore(self, snapshot):
        self.trained, self.budget, self.settled = json.loads(snapshot)


def toys(count, **options):
    return {f"site{number}": Toy(f"site{number}", **options) for number in range(count)}

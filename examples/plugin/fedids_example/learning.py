"""A model, and an algorithm for it that takes no gradient and uploads no weights."""

import math
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from fedids.learning.algorithm import Algorithm
from fedids.models.networks import Network
from fedids.secagg.layout import Layout, Segment

LINEAR = Network(
    layers=lambda shape: {"input": (shape.inputs, shape.classes)},
    logits=lambda xp, shape, weights, inputs, _: inputs @ weights["input.weight"] + weights["input.bias"],
)


class NearestCentroid(Algorithm):
    """Each site sends, for each class, the sum of its rows and their count, both over its number of rows."""

    defaults = MappingProxyType({"model": "linear", "rounds": 1, "personalisation": "off"})

    def check(self, training):
        super().check(training)
        if training.model != "linear":
            raise ValueError("centroids needs model = 'linear'")

    def layout(self, plan):
        size = (plan.architecture.inputs + 1) * len(plan.classes)
        return Layout(size, (Segment(np.arange(size), frozenset(plan.sites)),), plan.smallest_block)

    def update(self, site):
        examples, rows = site.examples, site.examples.training
        inputs = np.zeros((len(rows), site.plan.architecture.inputs + 1), np.float32)
        inputs[:, examples.positions], inputs[:, -1] = examples.inputs[rows], 1
        return (inputs.T @ examples.targets(rows)).ravel() / len(rows)

    def step(self, plan, state, aggregate):
        *sums, shares = aggregate.mean.reshape(-1, len(plan.classes))
        centroids = np.array(sums) / np.maximum(shares, 1e-6)
        # The nearest centroid is the one with the largest x.c - c.c / 2. A class without rows never is.
        bias = np.where(shares > 1e-6, [-math.fsum(column * column) / 2 for column in centroids.T], -1e3)
        return replace(
            state, weights=plan.architecture.flatten({"input.weight": centroids, "input.bias": bias})
        )


CENTROIDS = NearestCentroid()

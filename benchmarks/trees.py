"""LightGBM on the rows that our runs train and test on: how much accuracy is there to be had.

.venv-bench/bin/python -m benchmarks.trees [SEED...]
"""

import sys

import lightgbm
import numpy as np
import polars as pl

from benchmarks.common import files, prepared, table, three_sites
from fedids.features.inputs import encode
from fedids.learning.examples import class_numbers


def outcomes(plan, data, tests):
    """Whether each test row is right about benign or attack, and about its class."""

    def labelled(rows):
        return encode(data.features, rows), class_numbers(rows["label"], plan.training.labels, plan.classes)

    training, validation = (
        lightgbm.Dataset(*labelled(data.table[rows])) for rows in (data.training, data.validation)
    )
    objective = {"objective": "multiclass", "num_class": len(plan.classes)}
    # Without a cap on a leaf's step, a family of fifty rows derails the first trees.
    settings = {**objective, "max_delta_step": 1, "lambda_l2": 1, "num_leaves": 63, "verbose": -1}
    stopping = [lightgbm.early_stopping(20, verbose=False)]
    trees = lightgbm.train(settings, training, 1000, valid_sets=[validation], callbacks=stopping)
    inputs, truth = labelled(pl.concat(flows.table for flows in tests))
    predicted = trees.predict(inputs).argmax(1)
    return np.stack([(predicted > 0) == (truth > 0), predicted == truth])


def accuracies(settings, seed):
    plan, scenario = prepared(seed=seed, **settings)
    tests = {site: scenario.tests.get(site) or scenario.tests[None] for site in scenario.sites}
    return np.hstack([outcomes(plan, data, tests[site]) for site, data in scenario.sites.items()]).mean(1)


def main():
    seeds = list(map(int, sys.argv[1:])) or [0, 1, 2]
    training, test = files("nsl-kdd")
    cases = {
        "three data sets, a model each, binary": {"site": three_sites(), "labels": "binary"},
        "NSL-KDD, pooled": {"pool": [training, test], "sites": 1},
        "CICIDS2017, pooled": {"pool": files("cicids2017"), "sites": 1},
        "KDDTrain+ to KDDTest+": {"pool": [training], "data.test": [test], "sites": 1},
    }
    means = {name: np.mean([accuracies(case, seed) for seed in seeds], 0) for name, case in cases.items()}
    table(
        ["LightGBM", "accuracy", "class accuracy"],
        [[name, *(f"{value:.2%}" for value in values)] for name, values in means.items()],
    )


if __name__ == "__main__":
    main()

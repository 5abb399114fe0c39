"""LightGBM alone at each site, on the rows that our runs train and test on: what staying at home can reach.

python -m benchmarks.trees [three] [netflow] [pooled] [--seeds 2 3 4]

Each site tries several settings, and keeps the one with the lowest loss on its validation rows.
"""

import argparse

import lightgbm
import numpy as np
import polars as pl

from benchmarks.common import files, prepared, table, three_sites
from benchmarks.learning import networks, spread
from fedids.features.inputs import encode
from fedids.learning.plan.examples import class_numbers

# Without a cap on a leaf's step, a family of fifty rows derails the first trees.
COMMON = {"max_delta_step": 1, "lambda_l2": 1, "num_threads": 1, "force_col_wise": True, "verbose": -1}
TRIED = (
    {"num_leaves": 63},
    {"num_leaves": 32, "min_data_in_leaf": 10, "feature_fraction": 0.4, "max_bin": 1023},  # as our own trees
)


def answers(plan, data, tests):
    """Each test row's class, and the one that the site's best trees give it."""

    def labelled(rows):
        return encode(data.features, rows), class_numbers(rows["label"], plan.training.labels, plan.classes)

    binary = len(plan.classes) == 2
    objective = (
        {"objective": "binary"} if binary else {"objective": "multiclass", "num_class": len(plan.classes)}
    )

    def fitted(settings):
        training, validation = (
            lightgbm.Dataset(*labelled(data.table[rows])) for rows in (data.training, data.validation)
        )
        stopping = [lightgbm.early_stopping(20, verbose=False, min_delta=1e-5)]
        return lightgbm.train(COMMON | objective | settings, training, 1000, [validation], callbacks=stopping)

    best = min(map(fitted, TRIED), key=lambda trees: min(trees.best_score["valid_0"].values()))
    inputs, truth = labelled(pl.concat(flows.table for flows in tests))
    probabilities = best.predict(inputs, num_threads=1)
    return np.stack([truth, probabilities > 0.5 if binary else probabilities.argmax(1)])


def figures(truth, predicted):
    attack, flagged = truth > 0, predicted > 0
    f1 = 2 * (attack & flagged).sum() / (attack.sum() + flagged.sum())
    return (attack == flagged).mean(), f1, (truth == predicted).mean()


def by_site(settings, seed):
    plan, scenario = prepared(seed=seed, **settings)
    tests = {site: scenario.tests.get(site) or scenario.tests[None] for site in scenario.sites}
    found = {site: answers(plan, data, tests[site]) for site, data in scenario.sites.items()}
    if len(found) > 1:
        found["all rows"] = np.hstack(list(found.values()))
    return {site: figures(*rows) for site, rows in found.items()}


def main():
    training, test = files("nsl-kdd")
    topics = {
        "three": {"three data sets": {"site": three_sites(), "labels": "binary"}},
        "netflow": {"four networks": {"site": networks(), "labels": "binary"}},
        "pooled": {
            "NSL-KDD, pooled": {"pool": [training, test], "sites": 1},
            "CICIDS2017, pooled": {"pool": files("cicids2017"), "sites": 1},
            "KDDTrain+ to KDDTest+": {"pool": [training], "data.test": [test], "sites": 1},
        },
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("topics", nargs="*", default=list(topics))
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    options = parser.parse_args()
    for name, case in (case for topic in options.topics for case in topics[topic].items()):
        runs = [by_site(case, seed) for seed in options.seeds]
        by_seed = {site: zip(*(run[site] for run in runs), strict=True) for site in runs[0]}
        table(
            [name, "accuracy", "F1", "class accuracy"],
            [
                [site, spread(right, ".2%"), spread(f1, ".4f"), spread(named, ".2%")]
                for site, (right, f1, named) in by_seed.items()
            ],
        )


if __name__ == "__main__":
    main()

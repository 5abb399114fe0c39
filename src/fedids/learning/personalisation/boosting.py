"""Fits a site's trees with LightGBM, starting from the network's answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats, Integers
from fedids.models.forest import LEAVES, Forest, Indices
from fedids.models.trees import FLOOR, NO_GROUP, Trees, confidence, membership

# Boosting cannot learn from rows that it believes settled already, so it starts from softened answers.
_TRUST = 0.4
# Rows with a probability above _SETTLED only slow the trees. They are left out, unless they hold over
# _SETTLED_MISTAKES of the network's mistakes.
_SETTLED, _SETTLED_MISTAKES = 0.99995, 0.02
# Boosting stops once so many rounds have not saved this much of the validation rows' mean loss.
_EARLY_STOPPING_ROUNDS, _LEAST_SAVING = 20, 1e-4
_MOST_TREES = 768
_SETTINGS = {
    "num_leaves": LEAVES,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.4,
    "max_bin": 1023,
    "lambda_l2": 1,
    "max_delta_step": 1,  # Without it, a family of fifty rows derails the first trees
    "use_missing": False,
    # Sites already train in parallel, and one thread adds in one order.
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


@dataclass(frozen=True)
class Answered:
    """Holds labelled rows: their unscaled `inputs`, and the `probabilities` that the model gives them
    so far.
    """

    inputs: Floats
    classes: Integers
    probabilities: Floats

    def revised(self, trees: Trees) -> Self:
        probabilities = self.probabilities.copy()
        trees.revise(probabilities, self.inputs.__getitem__)
        return replace(self, probabilities=probabilities)

    def mistakes(self, groups: Indices) -> NDArray[np.bool_]:
        """Mark the rows whose class belongs to one of the groups, and whose likeliest group is another."""
        truth = groups[self.classes]
        return np.asarray(
            (truth != NO_GROUP) & ((self.probabilities @ membership(groups)).argmax(1) != truth)
        )

    def loss(self, groups: Indices) -> float:
        """Return the cross-entropy among the groups, summed over the rows that belong to one."""
        rows = np.flatnonzero(groups[self.classes] != NO_GROUP)
        shares = self.probabilities[rows] @ membership(groups) + FLOOR
        return float(-np.log(shares[np.arange(len(rows)), groups[self.classes[rows]]] / shares.sum(1)).sum())


def boost(
    training: Answered, validation: Answered, groups: Indices, revisable: NDArray[np.bool_], seed: int
) -> Trees | None:
    """Return trees that tell the `groups` apart where the answer is a `revisable` class, or None if they
    correct nothing.
    """
    import lightgbm

    width = int(groups.max()) + 1
    outputs = np.arange(width, dtype=np.int32) if width > 2 else np.ones(1, np.int32)
    shares = confidence(training.probabilities, groups)[0][training.mistakes(groups)]
    settled = _SETTLED if (shares >= _SETTLED).sum() <= _SETTLED_MISTAKES * len(shares) else np.inf
    sets = []
    for rows in training, validation:
        unsure = (groups[rows.classes] != NO_GROUP) & (confidence(rows.probabilities, groups)[0] < settled)
        if not unsure.any():
            return None
        logs = _TRUST * np.log(rows.probabilities[unsure] @ membership(groups) + FLOOR)
        start = logs if width > 2 else logs[:, 1] - logs[:, 0]
        sets.append(lightgbm.Dataset(rows.inputs[unsure], groups[rows.classes[unsure]], init_score=start))
    objective = {"objective": "multiclass", "num_class": width} if width > 2 else {"objective": "binary"}
    booster = lightgbm.train(
        {**_SETTINGS, **objective, "seed": seed},
        sets[0],
        max(_EARLY_STOPPING_ROUNDS, _MOST_TREES // len(outputs)),
        valid_sets=sets[1:],
        callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False, min_delta=_LEAST_SAVING)],
    )
    forest = forest_of(booster.dump_model(), outputs)
    trees = Trees(
        groups, np.where(revisable, settled, 0).astype(np.float32), np.full(1, _TRUST, np.float32), forest
    )
    trees = replace(trees, sure=_lowest_thresholds(trees, training, validation))
    return trees if trees.sure.any() else None


def _lowest_thresholds(trees: Trees, *sets: Answered) -> Floats:
    """Return, for each class that the network may answer, the lowest `Trees.sure` that keeps the trees' whole
    gain.
    """
    gain = np.concatenate(
        [
            rows.mistakes(trees.groups).astype(int) - rows.revised(trees).mistakes(trees.groups)
            for rows in sets
        ]
    )
    share, likeliest = confidence(np.concatenate([rows.probabilities for rows in sets]), trees.groups)
    sure = np.zeros_like(trees.sure)
    for answer in np.unique(likeliest[gain > 0]):
        changed = np.flatnonzero((likeliest == answer) & (gain != 0))
        changed = changed[np.argsort(share[changed], kind="stable")]
        total = np.cumsum(gain[changed])
        if total.max() > 0:
            sure[answer] = share[changed[total.argmax()]] + 1e-6
    return np.minimum(sure, trees.sure)


def forest_of(dumped: Mapping[str, Any], outputs: Indices) -> Forest:
    """Convert LightGBM's description of a model, whose trees take turns at the `outputs`."""
    count = len(dumped["tree_info"])
    inputs, first = np.zeros((2, count, LEAVES - 1), np.int32)
    thresholds, values = np.full(inputs.shape, np.inf), np.zeros((count, LEAVES), np.float32)

    def place(tree: int, node: Mapping[str, Any], start: int) -> int:
        """Number the node's leaves from `start`, and return the next free number."""
        if "leaf_value" in node:
            values[tree, start] = node["leaf_value"]
            return start + 1
        middle = place(tree, node["left_child"], start)
        split = tree, middle - 1
        inputs[split], thresholds[split], first[split] = node["split_feature"], node["threshold"], start
        return place(tree, node["right_child"], middle)

    for tree, described in enumerate(dumped["tree_info"]):
        place(tree, described["tree_structure"], 0)
    # Rounded down, a threshold splits single-precision values just as it did.
    single = thresholds.astype(np.float32)
    single = np.where(single > thresholds, np.nextafter(single, -np.inf), single)
    return Forest(inputs, single, first, values, np.resize(outputs, count))

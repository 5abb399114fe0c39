"""A site's boosted trees, which revise the network's probabilities where it is not confident."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedids.features.inputs import Floats, Integers
from fedids.models.forest import Forest, Indices

NO_GROUP = -1
# TINY prevents a division by a probability of zero, and FLOOR bounds how far the trees have to move one.
TINY, FLOOR = np.float32(1e-30), np.float32(1e-6)


@dataclass(frozen=True, eq=False)
class Trees:
    """One stage of trees. It redistributes probability among `groups` of classes; a class in no group keeps
    its own.

    `sure` is a confidence threshold for each class. A flow is revised only if its likeliest group's share is
    below the threshold of its likeliest class. The new shares are `softmax(trust * log(old + FLOOR) + sums)`,
    where the sums are the forest's.
    """

    groups: Indices  # [classes]
    sure: Floats  # [classes]
    trust: Floats  # [1]
    forest: Forest

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> Self:
        forest = Forest(*(tensors[field.name] for field in fields(Forest)))
        return cls(tensors["groups"], tensors["sure"], tensors["trust"], forest)

    def tensors(self) -> dict[str, NDArray[Any]]:
        forest = {field.name: getattr(self.forest, field.name) for field in fields(Forest)}
        return {"groups": self.groups, "sure": self.sure, "trust": self.trust, **forest}

    def fits(self, inputs: int, classes: int) -> bool:
        forest = self.forest
        return bool(
            self.groups.shape == self.sure.shape == (classes,)
            and self.trust.shape == (1,)
            and np.isfinite(self.trust).all()
            and 0 <= forest.inputs.min() <= forest.inputs.max() < inputs
            and 0 <= forest.outputs.min() <= forest.outputs.max() <= self.groups.max() < classes
        )

    def on(self, inputs: Integers) -> Self:
        return replace(self, forest=self.forest.on(inputs))

    def revise(self, probabilities: Floats, encoded: Callable[[NDArray[np.intp]], Floats]) -> None:
        """Overwrite `probabilities` with the revised ones.

        `encoded` returns the unscaled inputs of the given rows.
        """
        share, likeliest = confidence(probabilities, self.groups)
        rows = np.flatnonzero(share < self.sure[likeliest])
        if not len(rows):
            return
        members, before = membership(self.groups), probabilities[rows] + TINY
        old = before @ members
        logits = self.trust * np.log(old + FLOOR) + self.forest.sums(encoded(rows), members.shape[1])
        new = np.exp(logits - logits.max(axis=1, keepdims=True))
        new *= old.sum(axis=1, keepdims=True) / new.sum(axis=1, keepdims=True)
        probabilities[rows] = before * np.where(self.groups == NO_GROUP, 1, (new / old) @ members.T)


def membership(groups: Indices) -> Floats:
    """Return a one-hot matrix [classes, groups]."""
    return np.asarray(groups[:, np.newaxis] == np.arange(groups.max() + 1), np.float32)


def confidence(probabilities: Floats, groups: Indices) -> tuple[Floats, NDArray[np.intp]]:
    """Return, for each row, its likeliest group's share of all groups' probability, and its
    likeliest class.
    """
    by_group = membership(groups).T @ probabilities.T + TINY
    return by_group.max(axis=0) / by_group.sum(axis=0), probabilities.argmax(axis=1)


def revised(
    probabilities: Floats, stages: Sequence[Trees], encoded: Callable[[NDArray[np.intp]], Floats]
) -> Floats:
    """Overwrite `probabilities` with each stage's in turn, and return them."""
    for trees in stages:
        trees.revise(probabilities, encoded)
    return probabilities

"""Computes quality figures from counts that add up over batches and sites."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedids.features.inputs import Floats, Integers
from fedids.models.model import BENIGN

# The precision-recall curve has these thresholds, which are closest near 0 and 1, where scores crowd.
THRESHOLDS = np.concatenate([[0], 1 / (1 + np.exp(-np.linspace(-12, 12, 97)))])
# Guessing flags attacks and harmless flows equally often. A model this close to that has learned nothing.
LEAST_SKILL = 0.25


def _no_scores() -> NDArray[np.int64]:
    return np.zeros((2, len(THRESHOLDS)), np.int64)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """`pairs` counts rows by true and predicted class.

    `by_score` counts benign rows and attack rows by score.
    """

    pairs: Counter[tuple[str, str]] = field(default_factory=Counter)
    by_score: NDArray[np.int64] = field(default_factory=_no_scores)

    @classmethod
    def of(cls, truth: pl.Series, classes: Sequence[str], predicted: Integers, score: Floats) -> Self:
        """Count the rows, leaving out those whose `truth` is null."""
        rows = pl.DataFrame({"truth": truth, "predicted": predicted, "score": score}).drop_nulls("truth")
        counted = rows.group_by("truth", "predicted").len().iter_rows()
        by_score = _no_scores()
        bins = np.searchsorted(THRESHOLDS[1:], rows["score"].to_numpy(), side="right")
        np.add.at(by_score, ((rows["truth"] != BENIGN).cast(pl.Int8).to_numpy(), bins), 1)
        return cls(Counter({(true, classes[said]): count for true, said, count in counted}), by_score)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.pairs + other.pairs, self.by_score + other.by_score)

    @property
    def rows(self) -> int:
        return self.pairs.total()

    def metrics(self) -> dict[str, Any]:
        """Return the figures as fractions, with 0 for a zero denominator.

        Macro F1 covers the classes present or predicted.
        """
        true: Counter[str] = Counter()
        said: Counter[str] = Counter()
        for (truth, prediction), count in self.pairs.items():
            true[truth] += count
            said[prediction] += count
        passed = self.pairs[BENIGN, BENIGN]
        attacks, flagged = self.rows - true[BENIGN], self.rows - said[BENIGN]
        caught = flagged - (true[BENIGN] - passed)
        f1s = [_ratio(2 * self.pairs[name, name], true[name] + said[name]) for name in sorted({*true, *said})]
        return {
            "rows": self.rows,
            "accuracy": _ratio(passed + caught, self.rows),
            "precision": _ratio(caught, flagged),
            "recall": _ratio(caught, attacks),
            "f1": _ratio(2 * caught, attacks + flagged),
            "false_positive_rate": _ratio(flagged - caught, true[BENIGN]),
            "family_accuracy": _ratio(sum(self.pairs[name, name] for name in true), self.rows),
            "macro_f1": _ratio(sum(f1s), len(f1s)),
            "family_recall": {name: self.pairs[name, name] / true[name] for name in sorted(true)},
        }

    def confusion(self) -> dict[str, dict[str, int]]:
        """Return the number of rows by true class, and then by predicted class."""
        table: dict[str, dict[str, int]] = {}
        for (truth, prediction), count in sorted(self.pairs.items()):
            table.setdefault(truth, {})[prediction] = count
        return table

    def precision_recall(self) -> dict[str, list[float]]:
        false_alarms, caught = self.by_score[:, ::-1].cumsum(axis=1)[:, ::-1]
        shown = caught > 0
        return {
            "threshold": THRESHOLDS[shown].tolist(),
            "precision": (caught[shown] / (caught + false_alarms)[shown]).tolist(),
            "recall": (caught[shown] / max(caught[0], 1)).tolist(),
        }


def mean_metrics(metrics: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean metrics of models that were tested on the same rows."""
    first = metrics[0]
    mean: dict[str, Any] = {k: float(np.mean([m[k] for m in metrics])) for k in first if k != "family_recall"}
    recall = {k: float(np.mean([m["family_recall"][k] for m in metrics])) for k in first["family_recall"]}
    return {**mean, "rows": first["rows"], "family_recall": recall}


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0

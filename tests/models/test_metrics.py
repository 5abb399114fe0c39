import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from fedids.models.metrics import Outcomes
from fedids.models.model import decide

pytestmark = pytest.mark.slow

CLASSES = ("benign", "dos", "scan", "botnet")


@given(st.integers(0, 10_000), st.integers(2, 300), st.sampled_from([CLASSES, CLASSES[:2], ("dos", "new")]))
def test_metrics_equal_scikit_learns_however_the_rows_are_batched(seed, rows, present):
    generator = np.random.default_rng(seed)
    truth = generator.choice(present, rows)
    score, predicted = decide(generator.dirichlet([2, 1, 1, 0.2], rows).astype(np.float32))
    halves = [slice(rows // 2), slice(rows // 2, None)]
    outcomes = sum(
        (Outcomes.of(pl.Series(truth[h]), CLASSES, predicted[h], score[h]) for h in halves), Outcomes()
    )
    ours, said = outcomes.metrics(), np.array(CLASSES)[predicted]
    attack, flagged = truth != "benign", predicted > 0
    expected = {
        "rows": rows,
        "accuracy": oracle.accuracy_score(attack, flagged),
        "precision": oracle.precision_score(attack, flagged, zero_division=0),
        "recall": oracle.recall_score(attack, flagged, zero_division=0),
        "f1": oracle.f1_score(attack, flagged, zero_division=0),
        "false_positive_rate": oracle.recall_score(~attack, flagged, zero_division=0),
        "family_accuracy": oracle.accuracy_score(truth, said),
        "macro_f1": oracle.f1_score(truth, said, average="macro"),
    }
    recall = oracle.recall_score(truth, said, labels=np.unique(truth), average=None)
    assert ours.pop("family_recall") == pytest.approx(dict(zip(np.unique(truth), recall, strict=True)))
    assert ours == pytest.approx(expected)
    curve = outcomes.precision_recall()
    for threshold, precision in list(zip(curve["threshold"], curve["precision"], strict=True))[::25]:
        assert precision == pytest.approx(attack[score >= threshold].mean())


def test_an_attack_is_flagged_when_no_single_family_is_likeliest():
    score, predicted = decide(np.float32([[0.4, 0.25, 0.35], [0.5, 0.5, 0]]))
    assert (score.tolist(), predicted.tolist()) == (pytest.approx([0.6, 0.5]), [2, 0])

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from fedids.core.errors import FedidsError
from fedids.learning.plan import statistics
from fedids.learning.plan.splits import hold_out
from tests.learning.tables import prepare, skewed, table


def raw_training_rows(learner):
    return learner.data.table[learner.data.training].drop("label").to_numpy().astype(np.float64)


def scaled_training_rows(learner, plan):
    examples = learner.data.examples(plan)
    return examples.inputs[examples.training]


@pytest.mark.parametrize("pca", [None, 2])
def test_standardising_from_sums_equals_scikit_learn_on_pooled_rows(pca):
    extremes = [(pl.col("table.a") * 1e30).alias("table.huge"), pl.lit(7.0, pl.Float32).alias("table.same")]
    tables = {site: rows.with_columns(extremes) for site, rows in skewed().items()}
    learners, plan, _ = prepare(tables, scaling="standard", pca=pca)
    expected = StandardScaler().fit_transform(
        np.vstack([raw_training_rows(each) for each in learners.values()])
    )
    if pca:
        expected = PCA(pca, svd_solver="full").fit_transform(expected)
    ours = np.vstack([scaled_training_rows(learner, plan) for learner in learners.values()])
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_an_input_that_one_site_holds_is_standardised_there_and_not_sent():
    learners, plan, _ = prepare({**skewed(), "odd": table(columns="abz")}, 3, scaling="standard")
    assert plan.split_sums(np.array(plan.sums))[0][-1].tolist() == [0, 0, 0]
    own = scaled_training_rows(learners["odd"], plan)[:, -1]
    assert (own.mean(), own.std()) == pytest.approx((0, 1), abs=1e-4)


def test_min_max_is_each_sites_own():
    learners, plan, _ = prepare(skewed(), scaling="min-max")
    for learner in learners.values():
        expected = MinMaxScaler().fit_transform(raw_training_rows(learner))
        np.testing.assert_allclose(scaled_training_rows(learner, plan), expected, atol=1e-6)


@given(st.lists(st.floats(-1e85, 1e85), min_size=1, max_size=20))
def test_sums_of_any_size_travel_as_small_integers(values):
    digits = [statistics.to_digits(np.array([value])) for value in values]
    assert np.abs(digits).max() < 2**40
    error = 1e-15 * sum(map(abs, values)) + 1e-16
    assert statistics.from_digits(sum(digits))[0] == pytest.approx(sum(values), abs=error)


def test_sites_that_cannot_share_a_network_are_refused():
    with pytest.raises(FedidsError, match="same features"):
        prepare({"a": table(), "b": table(columns="xyz")}, scaling="standard", pca=2)
    with pytest.raises(FedidsError, match="numbers at one site and text at another"):
        prepare({"a": table(), "b": table().cast({"table.a": pl.String})})


@given(st.integers(0, 1000))
def test_held_out_rows_are_stratified_and_never_have_a_twin_left_behind(seed):
    rows = table(("benign", "benign", "benign", "dos"), rows=400)
    rows = pl.concat([rows, rows.head(150), rows.head(10).with_columns(label=pl.lit(None, pl.String))])
    rows = rows.with_columns(held=hold_out(rows, 0.2, [seed]))
    labelled = rows.drop_nulls("label")
    assert labelled.group_by("table.a").agg(pl.col("held").n_unique())["held"].max() == 1
    assert labelled.group_by("label").agg(pl.col("held").mean())["held"].to_list() == pytest.approx(
        [0.2, 0.2], abs=0.01
    )
    assert rows["held"].sum() == labelled["held"].sum()

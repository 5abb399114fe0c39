"""Synthetic sites, whose shared network is a rule: a high `a` is dos, and a high `b` scan."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import fedids
from fedids.learning.personalisation.personalise import personalise
from tests.learning.tables import prepare, table

pytestmark = pytest.mark.slow


def personalised(rows):
    learners, plan, state = prepare({"home": rows})
    weights = np.zeros(plan.size, np.float32)
    layers = plan.architecture.unflatten(weights)
    one = plan.scaling.apply(np.full((1, plan.width), np.e, np.float32))[0, 0]
    layers["output.bias"][1:] = -30
    for unit, family in enumerate(("dos", "scan")):
        layers["input.weight"][2 * unit, unit] = 1 / one
        layers["output.weight"][unit, plan.classes.index(family)] = 7
        layers["output.bias"][plan.classes.index(family)] = -7
    return personalise(learners["home"], plan, replace(state, weights=weights)), plan.model(weights)


def scores(model, rows):
    return fedids.score(model, rows.select(a="table.a", b="table.b", c="table.c"))["score"].to_numpy()


def rows_like(centre, label, count, seed=5):
    return table((centre,), count, seed).with_columns(label=pl.lit(label))


def missed_dos(count, seed=5):
    """The site's own variety, which the network takes for benign."""
    return rows_like("botnet", "dos", count, seed)


def test_trees_learn_what_the_network_misses_and_leave_other_sites_attacks_alone():
    choice, shared = personalised(pl.concat([table(("benign",), 2000), missed_dos(300)]))
    assert choice.kept == "personalised"
    assert (scores(shared, missed_dos(100, 6)) > 0.5).mean() < 0.05
    assert (scores(choice.model, missed_dos(100, 6)) > 0.5).mean() > 0.95
    assert (scores(choice.model, table(("benign",), seed=7)) > 0.5).mean() < 0.02
    for family in "scan", "dos":  # one that the site lacks, and another variety of its own
        others = table((family,), seed=8)
        sure = scores(shared, others) > 0.95
        assert sure.mean() > 0.7
        assert (scores(choice.model, others)[sure] > 0.95).all()


@pytest.mark.parametrize(
    ("count", "guessed", "cleared"), [(200, False, True), (200, True, False), (10, False, False)]
)
def test_only_many_rows_that_people_labelled_clear_another_sites_family(count, guessed, cleared):
    rows = pl.concat([table(("benign",), 2000), missed_dos(300), rows_like("scan", "benign", count)])
    choice, _ = personalised(rows.with_columns(model_labelled=guessed))
    assert choice.kept == "personalised"
    flagged = (scores(choice.model, table(("scan",), seed=8)) > 0.5).mean()
    assert flagged < 0.1 if cleared else flagged > 0.97


@pytest.mark.parametrize(
    "rows",
    [
        table(("benign", "dos"), 2000),
        pl.concat([table(("benign",), 1000), rows_like("scan", "benign", 200)]),
        pl.concat([table(("benign",), 1000), missed_dos(15)]),
    ],
    ids=["the network fits", "benign only", "few attacks"],
)
def test_a_site_with_nothing_to_gain_keeps_the_shared_model(rows):
    choice, shared = personalised(rows)
    assert (choice.kept, choice.model.hash) == ("shared", shared.hash)


def test_the_same_seed_gives_the_same_trees():
    rows = pl.concat([table(("benign",), 500), missed_dos(100)])
    first, second = (personalised(rows)[0].model for _ in range(2))
    assert first.trees
    assert first.hash == second.hash


def test_a_site_with_many_families_clears_unsure_answers_of_another_and_never_sure_ones():
    own = [rows_like("botnet", name, 120, seed) for seed, name in enumerate(("dos", "botnet", "exploit"))]
    rows = pl.concat([table(("benign",), 2000), *own])
    unsure = table(("benign",), 200, 9).with_columns(pl.lit(3.3, pl.Float32).alias("table.b"))
    choice, shared = personalised(rows)
    assert (scores(shared, unsure) > 0.5).all()
    assert (scores(choice.model, unsure) > 0.5).mean() < 0.1
    others = table(("scan",), seed=8)
    assert (scores(choice.model, others)[scores(shared, others) > 0.96] > 0.95).all()

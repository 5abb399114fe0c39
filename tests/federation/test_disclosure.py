"""What comparing two trainings, or choosing a training's first weights, could tell about one site."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.settings import Privacy
from fedids.federation.embedded import federate
from fedids.learning.judgement import Judge
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan import statistics
from fedids.learning.plan.site_data import SiteData
from fedids.ledger.audit import verify, walk
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.entries import Head, Opening
from fedids.models.file import save_model
from tests.federation.rig import UNSCREENED, silence
from tests.federation.test_regions import audit_all, dealt, tiers_of
from tests.federation.toy import COMMON, EXTRA, Toy, toys, training
from tests.learning.tables import play, prepare, skewed, table, trained

STANDARD = training(scaling="standard", rounds=1)


def learners_of(tables):
    return {name: LocalLearner(SiteData(name, rows, 0)) for name, rows in tables.items()}


def sums_of_statistics(folder):
    """The data of each block that sums a round 0."""
    blocks = [audited.block for audited in walk(folder / "ledger.sqlite")]
    heads = [Head.from_bytes(block.head) for block in blocks]
    return [
        block.data
        for before, head, block in zip(heads, heads[1:], blocks[1:], strict=False)
        if head.kind == "Aggregation" and before.round == 0
    ]


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["signed-log", "standard"])
def test_nothing_but_the_updates_depends_on_which_families_a_site_has(tmp_path, scaling):
    tables = {f"s{n}": table(seed=n) for n in range(3)}
    renamed = tables["s0"].with_columns(pl.col("label").replace("dos", "botnet"))
    told = []
    for name, rows in {"without": tables, "with": tables | {"s0": renamed}}.items():
        with federate(learners_of(rows), tmp_path / name, UNSCREENED, seed=0) as federation:
            result = federation.run(training(scaling=scaling, rounds=1))
        told.append((result.plan.content, result.model.notes, sums_of_statistics(tmp_path / name)))
    assert told[0] == told[1]
    assert len(told[0][2]) == (scaling == "standard")


@pytest.mark.parametrize("chosen", [3, 4, 5])
def test_the_contract_opens_no_training_with_a_chosen_few_of_nine_sites(tmp_path, chosen):
    with federate(toys(9), tmp_path, UNSCREENED, seed=0) as federation:
        coordinator = federation.coordinator
        offers, _ = coordinator.invite(training())
        approvals = coordinator.approvals_of(training(), Schedule())
        opening = Opening(
            settings=training(),
            schedule=Schedule(),
            offers=offers[:chosen],
            warm_start=None,
            approvals=approvals,
        )
        with nullcontext() if chosen == 5 else pytest.raises(FedidsError, match="a training needs 5"):
            coordinator.keeper_client.agree(opening)


@pytest.mark.parametrize("families", [1, 3])
def test_a_site_tells_from_the_model_how_many_families_it_has_learned(families):
    tables = skewed() if families == 3 else {f"s{n}": table(seed=n) for n in range(3)}
    learners, plan, state = trained(tables, rounds=30)
    assert learners["s0"].examples(plan).families_learned(plan.architecture, state.weights) == families


def test_a_site_draws_other_batches_in_each_training_and_after_each_restart():
    learners, plan, state = prepare({"a": table()}, strategy="fedavg")
    plans = [
        plan,
        plan,
        plan.model_copy(update={"trainings_before": 1}),
        plan.model_copy(update={"restarts": 1}),
    ]
    updates = [learners["a"].train(each, state).vector.tobytes() for each in plans]
    assert updates[0] == updates[1]
    assert len(set(updates)) == 3


@pytest.mark.slow
def test_a_later_training_without_one_site_uses_the_first_statistics(tmp_path):
    tables = {f"s{n}": table(seed=n) for n in range(4)}
    with federate(learners_of(tables), tmp_path, UNSCREENED, seed=0) as federation:
        first = federation.run(STANDARD)
    with federate(learners_of(tables), tmp_path, UNSCREENED, seed=0) as federation:
        silence(federation, "s3", lambda _: True)
        second = federation.coordinator.train(STANDARD, Schedule())
    assert (second.usable, second.plan.sites, second.plan.trainings_before) == (True, ("s0", "s1", "s2"), 1)
    np.testing.assert_array_equal(second.model.scaling.shift, first.model.scaling.shift)
    assert len(sums_of_statistics(tmp_path)) == 1
    save_model(second.model, tmp_path / "second.safetensors")
    assert verify(tmp_path, model=tmp_path / "second.safetensors").model_block


def test_new_features_get_no_second_sum(tmp_path):
    learners = toys(3)
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        federation.run(STANDARD)
        for learner in learners.values():
            learner.features = COMMON + EXTRA
        with pytest.raises(FedidsError, match=r"do not cover these features.*signed-log"):
            federation.coordinator.train(STANDARD, Schedule())


@pytest.mark.slow
def test_regions_sum_their_statistics_once(tmp_path):
    with tiers_of(tmp_path, dealt(Toy, 3, 3)) as (parent, _, _):
        results = [parent.coordinator.train(STANDARD, Schedule()) for _ in range(2)]
    assert [(result.usable, set(result.plan.sums)) for result in results] == [(True, {6.0})] * 2
    assert list(audit_all(tmp_path)) == ["a", "b"]
    assert [len(sums_of_statistics(path.parent)) for path in tmp_path.glob("regions/*/ledger.sqlite")] == [
        1,
        1,
    ]


@pytest.mark.slow
def test_a_parent_that_gives_a_training_up_gets_no_second_sum_from_a_region(tmp_path):
    dropping = [True]
    with tiers_of(tmp_path, dealt(Toy, 3, 3)) as (parent, _, _):
        silence(parent, "b", lambda signed: dropping and signed.kind == "Train", heard=True)
        assert parent.coordinator.train(STANDARD, Schedule()).stop == "void"
        dropping.clear()
        again = parent.coordinator.train(STANDARD, Schedule())
    assert [len(sums_of_statistics(path.parent)) for path in tmp_path.glob("regions/*/ledger.sqlite")] == [
        1,
        1,
    ]
    assert "summed its statistics before" in again.message


@pytest.mark.parametrize("lie", [0, 1e18])
def test_a_site_objects_to_a_model_whose_one_telling_input_false_statistics_have_flattened(lie):
    tables = {f"s{n}": table(seed=n, rows=1000) for n in range(3)}
    learners, plan, state = prepare(tables, scaling="standard", rounds=30, local_steps=40)
    sums = np.array(plan.sums)
    plan.split_sums(sums)[0][0, 2] += lie
    plan = plan.fitted(statistics.to_digits(sums))
    learners["s0"].data.check_scaling(plan)  # too small a lie for that check
    for _ in range(plan.training.rounds):
        state = play(learners, plan, state)
    assert bool(Judge(plan, learners["s0"].data).of_model(state.weights).objection) == bool(lie)


def test_a_deployed_site_trains_on_no_weights_from_outside_the_ledger(tmp_path):
    learners, settings = toys(3), training(rounds=1)
    with federate(learners, tmp_path, Rules(defence="none", outside_models=True), seed=0) as federation:
        coordinator = federation.coordinator
        for site in federation.sites.values():
            site._policy = Privacy(epsilon=None, defence=False).policy()
        own = coordinator.train(settings, Schedule()).model
        assert coordinator.train(settings, Schedule(), coordinator.continuation()).usable
        refused = coordinator.train(settings, Schedule(), replace(own, weights=0 * own.weights))
        assert (refused.usable, "from outside the ledger" in refused.message) == (False, True)
        # Nor do the weights become the ledger's own by having been refused.
        assert coordinator.continuation() is None
    assert [learner.trained for learner in learners.values()] == [2, 2, 2]

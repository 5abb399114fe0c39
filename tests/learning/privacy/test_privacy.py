"""DP-SGD, measured on real updates."""

from collections import Counter
from dataclasses import replace

import dp_accounting
import numpy as np
import polars as pl
import pytest
from scipy import stats

from fedids.core.errors import FedidsError
from fedids.features.context import HostContext
from fedids.flows import read_flows
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.batches import Batches
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.local.trainer import Trainer
from fedids.learning.privacy import noise, whitening
from fedids.learning.privacy.accounting import BudgetSpent, GaussianRelease, PrivacyAccount
from fedids.models.networks import Architecture
from fedids.simulation.synthetic import traffic
from tests.learning.tables import accuracy, play, prepare, table, trained

pytestmark = pytest.mark.slow

PRIVATE = {"epsilon": 2.0, "batch_size": 256, "local_steps": 1, "schedule": "constant", "strategy": "fedavg"}
PRIVATE |= {"optimiser": "sgd", "learning_rate": 0.5}


def releases(learner):
    return LearnerState.from_bytes(learner.snapshot()).account.releases


def test_epsilon_agrees_with_the_privacy_loss_distribution_accountant():
    learners, plan, state = prepare({"a": table(rows=4000)}, **PRIVATE)
    for _ in range(plan.training.rounds):
        state = play(learners, plan, state)
    second = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for release in releases(learners["a"]):
        second.compose(release.event())
    # The count of rows, their second moments, and the steps.
    assert [release.steps for release in releases(learners["a"])] == [1, 1, plan.training.rounds]
    assert 1.99 < learners["a"].spent() <= 2.0
    # Rényi accounting is an upper bound, and a little loose.
    assert 0.8 * 2.0 < second.get_epsilon(1e-5) <= learners["a"].spent()


def test_the_noise_in_an_update_has_the_accounted_variance():
    learners, plan, state = prepare({"a": table(rows=4000)}, **PRIVATE, hidden=(256,), row_clip=0.7)
    updates = np.array([learners["a"].train(plan, state).vector for _ in range(10)])
    expected = 0.5 * 0.7 * releases(learners["a"])[-1].noise / 256
    # The samples of rows add a little variance of their own, and now and then a lot.
    whitened = plan.architecture.unflatten(updates[0])["input.weight"].size
    spreads = np.diff(updates[:, whitened:], axis=0).std(axis=1) / np.sqrt(2)
    assert np.median(spreads) == pytest.approx(expected, rel=0.08)


def test_the_second_moments_have_the_accounted_noise_and_one_row_moves_them_by_one(monkeypatch):
    rows = table(rows=4000).with_columns(pl.lit("24 more inputs").alias("table.kind"))
    learners, plan, state = prepare({"a": rows}, **PRIVATE)
    released, find = [], whitening.main_directions
    monkeypatch.setattr(
        whitening, "main_directions", lambda *given: released.append(given[0]) or find(*given)
    )
    play(learners, plan, play(learners, plan, state))
    (moments,), examples = released, learners["a"].examples(plan)
    exact = whitening.noised_moments(examples, 0)
    assert np.std(moments - exact) == pytest.approx(releases(learners["a"])[1].noise, rel=0.12)

    examples.inputs[examples.training[0]] *= 1e6
    fewer = replace(examples, training=examples.training[1:])
    change = whitening.noised_moments(examples, 0) - whitening.noised_moments(fewer, 0)
    assert np.linalg.norm(change) == pytest.approx(1)


def test_whitening_changes_neither_what_the_network_computes_nor_where_a_pull_leads():
    generator, network = np.random.default_rng(0), Architecture("mlp", 6, (5,), 3)
    weights, gradient_offset = generator.normal(0, 1, (2, network.size)).astype(np.float32)
    inputs, targets = generator.normal(size=(1, 8, 5)).astype(np.float32), np.ones((1, 8, 3), np.float32)
    directions = np.float32([[0.6, 0.3, 0, 0], [0, 0, 0.2, 0.1]])
    job = Trainer(network, np.array([0, 2, 3, 5]), 5, "sgd", 8, 1e6, gradient_offset, l2_coefficient=0.1)

    def changes(targets):
        runs = (trainer.run for trainer in (job, whitening.Whitened(job, directions)))
        return (run(weights, [Batches(inputs.copy(), targets, 1)], np.float32([1])) - weights for run in runs)

    np.testing.assert_allclose(*changes(0 * targets), atol=1e-5)
    plain, whitened = map(network.unflatten, changes(targets))
    np.testing.assert_allclose(whitened["output.weight"], plain["output.weight"], atol=1e-4)
    assert not np.allclose(whitened["input.weight"], plain["input.weight"], atol=0.01)


def test_a_site_too_small_to_find_a_direction_spends_nothing_on_it():
    learners, plan, state = prepare({"a": table(rows=4000)}, **PRIVATE)
    memory = replace(LearnerState.from_bytes(learners["a"].snapshot()), claimed_rows=20)
    learners["a"].restore(memory.to_bytes())
    play(learners, plan, state)
    assert len(releases(learners["a"])) == 2


@pytest.mark.parametrize(
    "network", [Architecture("mlp", 6, (8, 5), 3), Architecture("cnn-lstm", 6, (4, 4), 3, steps=2)]
)
def test_one_row_moves_an_update_by_at_most_the_clip(network):
    generator = np.random.default_rng(0)
    weights = generator.normal(0, 1, network.size).astype(np.float32)
    inputs = generator.normal(size=(1, 16, 6)).astype(np.float32)
    targets = np.eye(3, dtype=np.float32)[generator.integers(3, size=(1, 16))]
    job = Trainer(network, np.arange(6), 6, "sgd", batch_size=1, row_clip=0.01)

    def update(targets):
        return job.run(
            weights, [Batches(inputs, targets, 1, np.zeros((1, network.size), np.float32))], np.float32([1])
        )

    influence = [
        np.linalg.norm(update(targets) - update(targets * (np.arange(16) != n)[:, None])) for n in range(16)
    ]
    assert max(influence) == pytest.approx(0.01, rel=1e-3)


def test_samples_are_poisson_and_noise_is_gaussian():
    learners, plan, _ = prepare({"a": table(rows=1000)})
    examples = learners["a"].data.examples(plan)
    sizes = [
        chunk.targets.sum()
        for chunk in noise.private_batches(examples, GaussianRelease(0.1, 1, 1000), 90, 6, 1)
    ]
    rows = len(examples.training)
    assert np.mean(sizes) == pytest.approx(0.1 * rows, rel=0.03)
    assert np.var(sizes) == pytest.approx(0.09 * rows, rel=0.3)
    assert stats.kstest(noise.gaussian(100_000), "norm").pvalue > 1e-6


def test_a_spent_budget_survives_a_restart_and_stops_the_site():
    learners, plan, state = trained({"a": table(rows=2000)}, **PRIVATE, rounds=2)
    restarted = LocalLearner(learners["a"].data)
    restarted.restore(learners["a"].snapshot())
    assert restarted.spent() == learners["a"].spent()
    with pytest.raises(BudgetSpent, match="used up"):
        restarted.train(plan, state)
    assert restarted.spent() <= 2.0


def test_a_later_run_gets_only_what_is_left():
    spent = PrivacyAccount().plus(GaussianRelease(0.1, 2.0, 50))
    assert spent.noise_for(0.1, 50, 3.0, 1e-5) > PrivacyAccount().noise_for(0.1, 50, 3.0, 1e-5)
    with pytest.raises(BudgetSpent):
        spent.noise_for(0.1, 50, 1.0, 1e-5)


def test_nothing_but_the_noised_update_and_count_depends_on_the_rows():
    rows = table(rows=3000).with_columns(pl.lit("secret-service").alias("table.kind"))
    learners, plan, state = prepare({"a": rows}, **PRIVATE)
    update = learners["a"].train(plan, state)
    assert (update.counts.tolist(), update.quality(), plan.statistics_blocks) == ([0, 0, 0], 1.0, ())
    assert "secret" not in plan.model_dump_json()
    assert len({LocalLearner(learners["a"].data).schema(plan.training).rows for _ in range(6)}) > 1


def test_private_training_learns_with_the_default_strategy():
    tables = {f"s{n}": table(rows=4000, seed=n) for n in range(3)}
    learners, plan, state = trained(tables, epsilon=3.0, batch_size=256, local_steps=5)
    assert accuracy(learners, plan, state.weights) > 0.93


def test_a_row_whose_norm_underflows_is_clipped_all_the_same():
    network = Architecture("mlp", 1, (1,), 2)
    weights = np.zeros(network.size, np.float32)
    tensors = network.unflatten(weights)
    tensors["input.bias"][:] = 1
    tensors[f"{network.output_layer}.bias"][:] = (0, -60)  # the other class has a probability of 1e-26
    batch = Batches(
        np.ones((1, 1, 1), np.float32), np.float32([[[1, 0]]]), 1, np.zeros((1, network.size), "f")
    )
    job = Trainer(network, np.arange(1), 1, "sgd", batch_size=1, row_clip=1e-34)
    change = (job.run(weights, [batch], np.float32([1e19])) - weights).astype(float)
    assert np.linalg.norm(change) <= 1e-34 * 1e19


@pytest.mark.parametrize("epsilon", [2.0, None], ids=["private", "not private"])
def test_neighbouring_logs_give_examples_that_differ_in_one_row(tmp_path, epsilon):
    log = traffic.write_labelled_logs(tmp_path, 600)["north"]
    flows = read_flows([log]).table.with_columns(pl.lit(1.0).alias("zeek.own"))

    def examples(rows):
        learners, plan, _ = prepare({"a": HostContext().extend(rows)}, epsilon=epsilon)
        made = learners["a"].examples(plan)
        return Counter((made.inputs[row].tobytes(), made.classes[row]) for row in made.training)

    whole = examples(flows)
    neighbours = [examples(flows.filter(pl.int_range(pl.len()) != row)) for row in (0, 1, 300)]
    changed = max((whole - other).total() + (other - whole).total() for other in neighbours)
    assert changed == 1 if epsilon else changed > 20


def test_sequences_of_flows_are_refused(tmp_path):
    flows = read_flows([traffic.write_labelled_logs(tmp_path, 200)["north"]]).table
    with pytest.raises(FedidsError, match="several examples, which epsilon does not cover"):
        prepare({"a": flows}, epsilon=2.0, model="cnn-lstm", hidden=(4, 4))

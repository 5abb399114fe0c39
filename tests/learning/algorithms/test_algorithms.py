"""One contract for every strategy, and each one's arithmetic by hand."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError

from fedids.learning.algorithms import scaffold
from fedids.learning.algorithms.fedavg import adam_step, momentum_step
from fedids.learning.algorithms.maml import MetaGradient
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.personalisation.personalise import personalise
from fedids.learning.rounds import Diverged, State
from fedids.learning.settings import Training
from fedids.learning.strategies import STRATEGIES
from tests.learning.tables import accuracy, play, prepare, skewed, table, trained

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES.built_in)


@pytest.mark.slow
@every_strategy
def test_learns_from_like_sites(strategy):
    tables = {f"s{n}": table(("benign", "dos", "scan"), seed=n) for n in range(3)}
    learners, plan, state = trained(tables, strategy=strategy)
    assert accuracy(learners, plan, state.weights) > 0.95


@every_strategy
def test_a_restored_site_and_state_continue_bit_for_bit(strategy):
    tables = {**skewed(), "odd": table(columns="abz")}
    learners, plan, state = prepare(tables, smallest_block=3, strategy=strategy)
    state = play(learners, plan, play(learners, plan, state))
    restored = {site: LocalLearner(learner.data) for site, learner in learners.items()}
    for site, learner in restored.items():
        learner.restore(learners[site].snapshot())
    again = play(restored, plan, State.from_bytes(state.to_bytes()))
    state = play(learners, plan, state)
    assert again.to_bytes() == state.to_bytes()
    assert np.array_equal(restored["odd"].weights(plan, again), learners["odd"].weights(plan, state))


@every_strategy
def test_weights_that_few_sites_hold_never_leave_them(strategy):
    learners, plan, state = prepare({**skewed(), "odd": table(columns="abz")}, 3, strategy=strategy)
    sent = learners["odd"].train(plan, state).vector
    own = learners["odd"].weights(plan, state) - state.weights
    assert own.any()
    assert not sent[own != 0].any()
    assert np.array_equal(play(learners, plan, state).weights[own != 0], state.weights[own != 0])


@every_strategy
def test_divergence_is_an_error(strategy):
    learners, plan, state = prepare(skewed(), strategy=strategy, server_rate=1e12)
    with pytest.raises(Diverged, match="learning_rate"):
        play(learners, plan, state)


def test_server_steps_by_hand():
    update, half = np.float32([1, -2, 0]), np.float32([0.5] * 3)
    step, moments = momentum_step(update, np.float32([[2, 2, 2]]), 0.1, half)
    assert moments.tolist() == [[2, -1, 1]]
    assert step == pytest.approx([0.2, -0.1, 0.1])
    step, moments = adam_step(update, np.zeros((2, 3), np.float32), 0.1, half)
    assert moments == pytest.approx(np.array([[0.5, -1, 0], [0.01, 0.04, 0]]))
    assert step == pytest.approx([0.05 / 0.101, -0.1 / 0.201, 0])


def test_the_meta_gradient_by_hand():
    """For the loss (w - x)**2 / 2 at w = 0: the look-ahead on x = 4 reaches 1, where x = 10 pulls by 9."""

    def gradient(weights, inputs, targets):
        return {"w": (targets * (weights["w"] - inputs)).sum()}

    rule = MetaGradient(inner_rate=0.25)
    assert rule(gradient, {"w": 0.0}, np.array([4.0, 10.0]), np.array([0.5, 0.5])) == {"w": -9}


@pytest.mark.slow
def test_maml_gives_each_site_a_model_that_one_step_fits_to_it():
    """The sites give the same traffic opposite names, so no one model can serve both."""
    tables = {"a": table(("dos", "scan")), "b": table(("dos", "scan"), seed=1)}
    tables["b"] = tables["b"].with_columns(pl.col("label").replace({"dos": "scan", "scan": "dos"}))
    settings = {"strategy": "maml", "algorithm_options": {"inner_rate": 0.5}, "rounds": 40}
    learners, plan, state = trained(tables, **settings)
    assert accuracy(learners, plan, state.weights) < 0.7
    for site, learner in learners.items():
        assert accuracy({site: learner}, plan, personalise(learner, plan, state).model.weights) > 0.9
        rows, _, correct = learner.validation_counts(plan, state)
        assert correct / rows > 0.9  # so its sites do not vote a sound model down


def test_the_proximal_term_keeps_a_site_closer():
    def distance(proximal):
        learners, plan, state = prepare(skewed(), strategy="fedprox", proximal=proximal, local_steps=100)
        return np.linalg.norm(learners["s0"].train(plan, state).vector)

    assert distance(1.0) < 0.5 * distance(0.0)


def test_control_variates_keep_unlike_sites_from_drifting_apart():
    def drift(strategy):
        settings = {"optimiser": "sgd", "learning_rate": 0.01, "server_momentum": 0}
        learners, plan, state = prepare(skewed(), strategy=strategy, **settings)
        state = play(learners, plan, state)
        updates = np.array([learner.train(plan, state).vector for learner in learners.values()])
        return np.linalg.norm(updates - updates.mean(axis=0))

    assert drift("scaffold") < 0.2 * drift("fedavg")


def assert_control_is_the_sites_mean(learners, plan, state, sites):
    variates = {}
    for site in sites:
        probe = LocalLearner(learners[site].data)
        probe.restore(learners[site].snapshot())
        probe.train(plan, state)
        variates[site] = LearnerState.from_bytes(probe.snapshot()).carried["control"]
    assert np.abs(state.carried["control"]).max() > 1e-3
    for block in plan.blocks:
        holders = [site for site in sites if site in block.holders]
        mean = np.average([variates[s] for s in holders], axis=0, weights=[plan.rows[s] for s in holders])
        np.testing.assert_allclose(state.carried["control"][block.indices], mean[block.indices], atol=2e-6)


def test_the_mean_control_variate_survives_dropouts_joins_and_staleness():
    tables = {**skewed(4), "x": table(columns="abz", seed=8), "y": table(columns="abz", seed=9)}
    learners, plan, first = prepare(tables)
    second = play(learners, plan, first, ["s0", "s1", "x"])
    state = play(learners, plan, second, ["s1", "s2", "y"])
    state = play(learners, plan, state, ["s0", "s2", "s3"], bases={"s3": first, "s0": second})
    assert_control_is_the_sites_mean(learners, plan, state, list(learners))


def test_an_excluded_sites_control_variate_does_not_linger():
    learners, plan, state = prepare(skewed(4))
    state = play(learners, plan, play(learners, plan, state))
    rest = ["s0", "s1", "s2"]
    for _ in range(4):
        state = play(learners, plan, state, rest, members=rest)
    assert_control_is_the_sites_mean(learners, plan, state, rest)


def test_a_site_that_never_returns_is_given_up():
    learners, plan, state = prepare(skewed(4))
    state = play(learners, plan, state)
    for _ in range(20):
        state = play(learners, plan, state, ["s0", "s1", "s2"])
    assert_control_is_the_sites_mean(learners, plan, state, ["s0", "s1", "s2"])


def test_settling_twice_changes_nothing():
    learners, plan, state = prepare(skewed())
    state = play(learners, plan, state)
    learners["s0"].train(plan, state)
    before = learners["s0"].snapshot()
    learners["s0"].settle(1.0, state.round)
    assert learners["s0"].snapshot() == before


def test_a_failed_step_leaves_the_state_whole():
    learners, plan, state = prepare(skewed())
    with pytest.raises(Diverged):
        learners["s0"].train(plan, replace(state, weights=state.weights * np.float32(1e30)))
    assert np.isfinite(play(learners, plan, state).weights).all()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"strategy": "fedfoo"}, "choose from"),
        ({"optimiser": "adam"}, "needs optimiser = 'sgd'"),
        ({"strategy": "maml", "epsilon": 1}, "epsilon does not cover"),
        ({"strategy": "maml", "algorithm_options": {"inner": 1}}, "has no option inner; it has inner_rate"),
        ({"personalisation": "adapt"}, "no adaptation step"),
        ({"pca": 5}, "scaling = 'standard'"),
        ({"epsilon": 1, "scaling": "standard"}, "epsilon does not cover"),
        ({"epsilon": 1, "labels": "own"}, "epsilon does not cover"),
        ({"local_steps": 5, "local_epochs": 1}, "give one"),
        ({"model": "cnn-lstm", "hidden": [8]}, "2 hidden sizes"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, reason):
    with pytest.raises(ValidationError, match=reason):
        Training(**settings)


def test_scaffolds_quick_sum_has_the_bits_of_fsum():
    generator = np.random.default_rng(0)
    values = np.exp(generator.normal(-20, 25, 30_000).clip(max=60)).astype(np.float32)
    for part in (values, values[values < 1e-3], values[values < 1e-39], values[:0]):
        assert scaffold._exact_sum(part) == math.fsum(part.tolist())

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedids.learning import compiled
from fedids.learning.batches import Batches, shuffled
from fedids.learning.lockstep import Lockstep
from fedids.learning.trainer import Trainer
from fedids.models.networks import Architecture
from tests.learning.tables import play, prepare, skewed, table


def gradient_by_hand(network, vector, inputs, targets):
    weights = network.unflatten(vector.astype(np.float64))
    hidden = np.maximum(inputs @ weights["input.weight"] + weights["input.bias"], 0)
    exponentials = np.exp(hidden @ weights["output.weight"] + weights["output.bias"])
    error = (exponentials / exponentials.sum(1, keepdims=True) - targets) / len(inputs)
    back = error @ weights["output.weight"].T * (hidden > 0)
    return np.concatenate([(inputs.T @ back).ravel(), back.sum(0), (hidden.T @ error).ravel(), error.sum(0)])


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_the_loop_matches_backpropagation_by_hand_across_chunks(optimiser):
    generator, network = np.random.default_rng(0), Architecture("mlp", 3, (5,), 2)
    weights, pull = generator.normal(0, 0.5, (2, network.size)).astype(np.float32)
    inputs = generator.normal(size=(3, 8, 3)).astype(np.float32)
    targets = np.eye(2, dtype=np.float32)[generator.integers(2, size=(3, 8))]
    rates = np.float32([0.1, 0.05, 0.02, 0.03, 0.01])
    job = Trainer(network, np.arange(3), 3, optimiser, 8, gradient_clip=0.3, pull=pull, stiffness=0.2)
    result = job.run(weights, [Batches(inputs, targets, 3), Batches(inputs, targets, 2)], rates)

    expected, mean, square = weights.astype(np.float64), 0, 0
    for count, (batch, rate) in enumerate(zip([0, 1, 2, 0, 1], rates, strict=True), 1):
        gradient = gradient_by_hand(network, expected, inputs[batch], targets[batch])
        if optimiser == "sgd":
            gradient *= min(1, 0.3 / np.linalg.norm(gradient))
        gradient += pull + 0.2 * expected
        if optimiser == "adam":
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            gradient = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        expected -= rate * gradient
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_one_compilation_serves_sites_of_every_size_and_sensor():
    tables = {"a": table(rows=50), "b": table(rows=700, columns="xyz"), "c": table(rows=90).drop("table.a")}
    learners, plan, state = prepare(tables, hidden=(7,), strategy="fedavg", local_steps=None, local_epochs=9)
    before = compiled.compilations()
    play(learners, plan, play(learners, plan, state))
    assert compiled.compilations() == before + 1


def test_a_pass_over_a_pool_draws_each_training_row_once_in_its_own_columns():
    learners, plan, _ = prepare({"a": table(rows=100), "b": table(rows=100, columns="axz", seed=1)})
    pool = [learner.data.examples(plan) for learner in learners.values()]
    expected = []
    for examples in pool:
        rows = np.zeros((len(examples.training), plan.width), np.float32)
        rows[:, examples.positions] = examples.inputs[examples.training]
        expected += np.hstack([rows, examples.targets(examples.training)]).tolist()
    (chunk,) = shuffled(pool, np.arange(plan.width), plan.width, len(expected), 1, [0])
    assert sorted(np.hstack([chunk.inputs[0], chunk.targets[0]]).tolist()) == sorted(expected)


def test_training_all_sites_at_once_equals_training_each(monkeypatch):
    def updates():
        learners, plan, state = prepare(skewed(), strategy="fedavg", local_steps=None, local_epochs=2)
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda learner: learner.train(plan, state).vector, learners.values()))

    apart = updates()
    monkeypatch.setattr(compiled, "on_accelerator", lambda: True)
    np.testing.assert_allclose(updates(), apart, atol=1e-5)


def test_lockstep_answers_each_caller_and_passes_errors_on():
    squares = Lockstep(lambda calls: [number**2 for (number,) in calls], 4)
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(squares, range(200))) == [number**2 for number in range(200)]
    with pytest.raises(TypeError):
        squares("no number")

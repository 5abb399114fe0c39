from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import softmax

from fedids.learning.local import devices, jax_loop, sparse_steps
from fedids.learning.local.adversarial import AdversarialExamples
from fedids.learning.local.batches import Batches, shuffled
from fedids.learning.local.lockstep import Lockstep
from fedids.learning.local.trainer import Trainer
from fedids.models.networks import Architecture
from tests.learning.tables import play, prepare, skewed, table


def gradient_by_hand(network, vector, inputs, targets):
    tensors = list(network.unflatten(vector).values())
    layers, entering, parts = list(zip(tensors[::2], tensors[1::2], strict=True)), [inputs], []
    for weight, bias in layers:
        logits = entering[-1] @ weight + bias
        entering.append(np.maximum(logits, 0))
    error = (softmax(logits, axis=1) * targets.sum(1, keepdims=True) - targets) / len(inputs)
    for (weight, _), values in reversed(list(zip(layers, entering, strict=False))):
        parts = [(values.T @ error).ravel(), error.sum(0), *parts]
        error = error @ weight.T * (values > 0)
    return np.concatenate(parts)


def plain(gradient, *batch):
    """Any rule sends the training to JAX."""
    return gradient(*batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimiser", "rule", "widths", "rows", "clip"),
    [
        ("sgd", plain, (3, 5, 2), 8, 0.3),
        ("adam", plain, (3, 5, 2), 8, 0.3),
        ("sgd", None, (1, 1, 2), 1, 0.3),
        ("sgd", None, (133, 128, 64, 9), 64, 100),
        ("sgd", None, (64, 150, 17, 33, 70), 75, 0.3),
        ("sgd", None, (5, 130, 3), 130, 0.3),
        ("adam", None, (20, 13, 3), 8, 0.3),
    ],
)
def test_both_loops_match_backpropagation_by_hand_across_chunks(optimiser, rule, widths, rows, clip):
    generator, network = np.random.default_rng(0), Architecture("mlp", widths[0], widths[1:-1], widths[-1])
    weights, gradient_offset = generator.normal(0, 0.2, (2, network.size)).astype(np.float32)
    inputs = generator.normal(size=(3, rows, network.inputs)).astype(np.float32)
    inputs *= generator.random(inputs.shape) < 0.4
    # Adversarial rows have soft targets of any weight, and padding has none.
    targets = generator.random((3, rows, network.classes), np.float32) ** 8 * (np.arange(rows) != 2)[:, None]
    rates = np.float32([0.1, 0.05, 0.02, 0.03, 0.01])
    job = Trainer(
        network, np.arange(widths[0]), widths[0], optimiser, rows, clip, gradient_offset, 0.2, rule=rule
    )
    result = job.run(weights, [Batches(inputs, targets, 3), Batches(inputs, targets, 2)], rates)

    expected, mean, square = weights.astype(np.float64), 0, 0
    for count, (batch, rate) in enumerate(zip([0, 1, 2, 0, 1], rates, strict=True), 1):
        gradient = gradient_by_hand(network, expected, inputs[batch], targets[batch])
        if optimiser == "sgd":
            gradient *= min(1, clip / np.linalg.norm(gradient))
        gradient += gradient_offset + 0.2 * expected
        if optimiser == "adam":
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            gradient = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        expected -= rate * gradient
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("optimiser", "rate"), [("sgd", 0.1), ("adam", 0.003)])
def test_the_sparse_loop_matches_jax_on_drawn_and_adversarial_rows(optimiser, rate):
    learners, plan, state = prepare({"a": table(rows=500)}, hidden=(9, 4))
    examples, width, steps = learners["a"].examples(plan), plan.width, 12
    triggered = AdversarialExamples(examples.inputs[:7] + 1, 3 * examples.targets(np.arange(7)), None)

    def trained(rule):
        job = Trainer(plan.architecture, examples.positions, width, optimiser, 1000, rule=rule)
        chunks = triggered.among(shuffled([examples], examples.positions, width, 1000, steps, [0]))
        return job.run(state.weights, chunks, np.full(steps, rate, np.float32))

    np.testing.assert_allclose(trained(None), trained(plain), atol=1e-5)


def two_classes(first_logit):
    """A step's change of the output's bias, where the row is of the second class."""
    network = Architecture("mlp", 1, (1,), 2)
    weights, batch = np.zeros(network.size, np.float32), np.float32([[[0, 1]]])
    weights[-2] = first_logit
    job = Trainer(network, np.arange(1), 1, "sgd", 1, gradient_clip=4)
    return (job.run(weights, [Batches(batch[..., :1], batch, 1)], np.float32([1])) - weights)[-2:]


def test_extreme_logits_give_the_right_step_and_a_diverged_weight_is_not_hidden():
    np.testing.assert_allclose(two_classes(1e4), [-1, 1])
    np.testing.assert_allclose(two_classes(-1e4), [0, 0])
    assert np.isnan(two_classes(np.nan)).all()


def test_a_row_that_is_right_to_single_precision_adds_nothing_and_a_nearly_right_one_does():
    network = Architecture("mlp", 1, (1,), 2)
    weights, job = np.float32([1, 0, 1, 0, 0, 0]), Trainer(network, np.arange(1), 1, "sgd", 2)
    inputs, targets = np.float32([[[15], [17]]]), np.float32([[[1, 0], [1, 0]]])
    trained = job.run(weights, [Batches(inputs, targets, 1)], np.float32([1]))
    assert trained[-1] == pytest.approx(-np.exp(-15) / 2, rel=1e-3)


def train_unlike_sites(model, hidden):
    tables = {"a": table(rows=50), "b": table(rows=700, columns="xyz"), "c": table(rows=90).drop("table.a")}
    settings = {"strategy": "fedavg", "local_steps": None, "local_epochs": 9, "sequence_steps": 2}
    learners, plan, state = prepare(tables, model=model, hidden=hidden, **settings)
    play(learners, plan, play(learners, plan, state))


@pytest.mark.slow
def test_one_jax_compilation_serves_sites_of_every_size_and_sensor():
    before = jax_loop._compiled.cache_info().currsize
    train_unlike_sites("cnn-lstm", (7, 3))
    assert jax_loop._compiled.cache_info().currsize == before + 1


def test_one_numba_compilation_serves_every_site_and_every_width_of_a_network_of_one_depth():
    train_unlike_sites("mlp", (7, 3))
    train_unlike_sites("mlp", (70, 130))
    assert sum(len(hidden) == 2 for hidden, *_ in sparse_steps.take_steps.signatures) == 1


def test_a_pass_over_one_site_draws_each_training_row_once():
    learners, plan, _ = prepare({"a": table(rows=100)})
    examples = learners["a"].examples(plan)
    rows = examples.training
    (chunk,) = shuffled([examples], examples.positions, plan.width, len(rows), 1, [0])
    expected = np.hstack([examples.inputs[rows], examples.targets(rows)])
    assert sorted(np.hstack([chunk.filled()[0], chunk.targets[0]]).tolist()) == sorted(expected.tolist())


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


@pytest.mark.slow
def test_training_all_sites_at_once_equals_training_each(monkeypatch):
    def updates():
        learners, plan, state = prepare(skewed(), strategy="fedavg", local_steps=None, local_epochs=2)
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda learner: learner.train(plan, state).vector, learners.values()))

    apart = updates()
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    np.testing.assert_allclose(updates(), apart, atol=1e-5)


def test_lockstep_answers_each_caller_and_passes_errors_on():
    squares = Lockstep(lambda calls: [number**2 for (number,) in calls], 4)
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(squares, range(200))) == [number**2 for number in range(200)]
    with pytest.raises(TypeError):
        squares("no number")

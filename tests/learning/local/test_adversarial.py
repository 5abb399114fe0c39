"""Training against triggers, on synthetic flows whose length and size say nothing of their label."""

import numpy as np
import polars as pl
import pytest

from fedids.features.inputs import encode, spans
from fedids.flows import Flows, ReadCounts
from fedids.learning.local.adversarial import AdversarialExamples
from fedids.learning.local.batches import shuffled
from fedids.learning.plan.statistics import LOG_SCALE
from fedids.models.model import Predictor
from fedids.simulation.attackers import AttackSettings, corrupt
from fedids.simulation.attacks import backdoor
from tests.learning.tables import accuracy, play, prepare, table, trained

PADDED = ("duration", "src_bytes")


def flows(seed=0, labels=("benign", "dos", "scan"), rows=600):
    sizes = np.exp(np.random.default_rng([2, seed]).normal((0, 5), 0.5, (rows, 2)))
    return table(labels, rows, seed).hstack(pl.DataFrame(sizes, schema=PADDED)).with_columns(dst_packets=3)


def as_context(rows):
    return rows.rename(lambda name: name.replace("table.", "host."))


def padded_at(rows, rounds=0, **settings):
    learners, plan, state = prepare({"a": rows}, **settings)
    for _ in range(rounds):
        state = play(learners, plan, state)
    examples, features = learners["a"].examples(plan), learners["a"].data.features_in(plan)
    model = Predictor(plan.architecture, state.weights, examples.positions)
    return AdversarialExamples.against(model, examples, features, 1600, (0, 1)), examples, plan


@pytest.mark.parametrize("name", PADDED)
def test_a_padded_attack_is_a_training_attack_made_larger_with_one_count_of_context_at_most(name):
    """The model here has learned that a large value is benign, so the search has cause to raise it."""
    rows = flows().with_columns(pl.col(name) * pl.when(label="benign").then(50).otherwise(1))
    padded, examples, plan = padded_at(as_context(rows), rounds=3)
    where, attacks = spans(plan.features), examples.training[examples.classes[examples.training] > 0]
    context = slice(where["host.a"].start, None, 2)
    differing = (padded.inputs[:, None, context] != examples.inputs[attacks, context]).sum(2)
    assert differing.min(1).max() == 1
    before = examples.inputs[attacks[differing.argmin(1)]]
    logs = padded.inputs[:, where[name].start]
    assert (logs >= before[:, where[name].start]).all()
    assert (logs > before[:, where[name].start]).mean() > 0.3
    [feature] = (feature for feature in plan.features if feature.name == name)
    real = encode([feature], pl.DataFrame({name: np.expm1(logs.astype(float) / LOG_SCALE)}))
    np.testing.assert_allclose(padded.inputs[:, where[name]][:, 1], real[:, 1], atol=1e-4)
    assert not padded.targets[:, 0].any()


def test_they_weigh_a_set_share_of_the_real_attacks_however_rare_those_are():
    padded, examples, plan = padded_at(flows(labels=["benign"] * 19 + ["dos"], rows=4000))
    batches = shuffled([examples], examples.positions, plan.width, 32, 200, (0,))
    weights = np.concatenate([c.targets[: c.steps].sum(-1).ravel() for c in padded.among(batches)])
    share = (examples.classes[examples.training] > 0).mean()
    triggered = weights[::16]
    taught = triggered[triggered > 0]  # the others have become benign flows
    assert len(taught) > 0.9 * len(triggered)
    assert taught / 16 == pytest.approx(np.full(len(taught), 0.15 * share))
    assert (np.delete(weights, np.s_[::16]) == 1).all()


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (flows(labels=["benign"]), {}),
        (table().select("label", protocol=6), {}),
        (flows(), {"scaling": "standard"}),
    ],
    ids=["no attacks", "nothing to pad", "another scaling"],
)
def test_some_sites_have_none(rows, settings):
    assert padded_at(rows, **settings)[0] is None


def test_a_sequence_model_pads_only_the_flow_that_it_judges():
    rows = flows().with_columns(src_ip=pl.lit("10.0.0.1"), start=pl.from_epoch(pl.int_range(pl.len())))
    padded, examples, _ = padded_at(rows, model="cnn-lstm", hidden=(4, 4), sequence_steps=3)
    largest = np.abs(examples.inputs[:, ::2]).max(0)[:5]
    assert (padded.inputs[:, :-1, ::2].max((0, 1))[:5] <= largest).all()
    assert (padded.inputs[:, -1, ::2].max(0)[:5] > largest).any()


def test_an_attack_that_its_trigger_has_made_a_benign_flow_is_not_trained_on():
    """Here the three columns tell the label, so a trigger can simply give them benign values."""
    learners, plan, state = trained({"a": table(("benign", "dos", "scan"), 600)})
    examples, features = learners["a"].examples(plan), learners["a"].data.features_in(plan)
    model = Predictor(plan.architecture, state.weights, examples.positions)
    found = AdversarialExamples.against(model, examples, features, 4800, (0, 1))
    taught = found.inputs[found.targets.any(1)]
    benign = examples.inputs[examples.classes == 0]
    among_benign = ((taught >= benign.min(0)) & (taught <= benign.max(0))).all(1)
    assert len(taught) > 100
    assert among_benign.mean() < 0.05


def delivered_backdoor(trigger, adversarial, seed):
    tables = {f"s{n}": flows(10 * seed + n) for n in range(8)}
    honest, plan, state = prepare(tables, hidden=(32,), batch_size=128, local_steps=30, rounds=18 + seed)
    for learner in honest.values():
        learner.adversarial = adversarial
    learners = honest | corrupt(honest, AttackSettings(name="backdoor", trigger=trigger), seed)
    for _ in range(plan.training.rounds):
        state = play(learners, plan, state)
    assert accuracy(honest, plan, state.weights) > 0.98
    return backdoor.success(
        plan.model(state.weights), [Flows(flows(99), "table", "test", ReadCounts())], trigger
    )


@pytest.mark.slow
@pytest.mark.parametrize("trigger", [{}, {"table.c": 777, "dst_packets": 31337}], ids=["padding", "far"])
def test_they_keep_a_backdoor_out_of_the_delivered_model(trigger):
    assert delivered_backdoor(trigger, False, 0) >= 0.8
    assert max(delivered_backdoor(trigger, True, seed) for seed in range(5)) <= 0.1

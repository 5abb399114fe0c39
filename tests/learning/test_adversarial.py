"""Training against triggers, on synthetic flows whose length and size say nothing of their label."""

import numpy as np
import polars as pl
import pytest

from fedids.features.inputs import encode, spans
from fedids.flows import Flows, Tally
from fedids.learning.adversarial import AdversarialExamples
from fedids.learning.batches import shuffled
from fedids.learning.statistics import LOG_SCALE
from fedids.models.model import Predictor
from fedids.simulation import backdoor
from fedids.simulation.attackers import AttackSettings, corrupt
from tests.learning.tables import accuracy, play, prepare, table

PADDED = ("duration", "src_bytes")


def flows(seed=0, labels=("benign", "dos", "scan"), rows=600):
    sizes = np.exp(np.random.default_rng([2, seed]).normal((0, 5), 0.5, (rows, 2)))
    return table(labels, rows, seed).hstack(pl.DataFrame(sizes, schema=PADDED)).with_columns(dst_packets=3)


def as_context(rows):
    return rows.rename(lambda name: name.replace("table.", "host."))


def padded_at(rows, **settings):
    learners, plan, state = prepare({"a": rows}, **settings)
    examples, features = learners["a"].examples(plan), learners["a"].data.features_in(plan)
    model = Predictor(plan.architecture, state.weights, examples.positions)
    return AdversarialExamples.against(model, examples, features, 1600, (0, 1)), examples, plan


def test_a_padded_attack_is_a_training_attack_made_longer_or_larger_with_one_count_of_context_at_most():
    padded, examples, plan = padded_at(as_context(flows()))
    where, attacks = spans(plan.features), examples.training[examples.classes[examples.training] > 0]
    context = slice(where["host.a"].start, None, 2)
    differing = (padded.inputs[:, None, context] != examples.inputs[attacks, context]).sum(2)
    assert differing.min(1).max() == 1
    before = examples.inputs[attacks[differing.argmin(1)]]
    for name in PADDED:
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
    assert weights[::16].sum() / len(weights) == pytest.approx(0.15 * share)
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


def backdoor_by_round(trigger, adversarial):
    honest, plan, state = prepare(
        {f"s{n}": flows(n) for n in range(8)}, hidden=(32,), batch_size=128, local_steps=30
    )
    for learner in honest.values():
        learner.adversarial = adversarial
    learners = honest | corrupt(honest, AttackSettings(name="backdoor", trigger=trigger), 0)
    tests, successes = [Flows(flows(99), "table", "test", Tally())], []
    for _ in range(plan.training.rounds):
        state = play(learners, plan, state)
        successes.append(backdoor.success(plan.model(state.weights), tests, trigger))
    assert accuracy(honest, plan, state.weights) > 0.98
    return np.array(successes)


def test_they_keep_out_a_backdoor_that_no_screening_excludes():
    assert backdoor_by_round({}, False)[-1] >= 0.8
    assert backdoor_by_round({}, True)[-1] <= 0.1


def test_a_trigger_far_from_all_rows_works_in_fewer_rounds():
    """It comes back whenever the search has moved on, so the last round alone would tell nothing."""
    trigger = {"table.c": 777, "dst_packets": 31337}
    undefended, defended = (backdoor_by_round(trigger, adversarial) for adversarial in (False, True))
    assert undefended[-1] >= 0.8
    assert defended.mean() < 0.6 * undefended.mean()

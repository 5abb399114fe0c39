from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from fedids.core.errors import FedidsError
from fedids.learning.local.baselines import train_local
from fedids.learning.personalisation.personalise import personalise
from fedids.learning.significance import sign_test
from tests.learning.tables import accuracy, prepare, skewed, table, trained


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (8, 0), (12, 3), (700, 600)])
def test_the_sign_test_equals_scipys(wins, losses):
    assert sign_test(wins, losses) == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_a_site_keeps_the_families_that_only_others_have():
    learners, plan, state = trained(skewed(), rounds=40, personalisation="tune")
    choice = personalise(learners["s0"], plan, state)
    assert accuracy(learners, plan, choice.model.weights) > 0.95
    assert accuracy(learners, plan, train_local(plan, learners["s0"].data)) < 0.75


def test_tuning_mends_a_shared_model_that_does_not_fit_the_site():
    learners, plan, untrained = prepare({"a": table(rows=1000)}, rounds=40, personalisation="tune")
    choice = personalise(learners["a"], plan, untrained)
    assert choice.kept == "personalised"
    assert accuracy(learners, plan, choice.model.weights) > 0.97


def test_a_site_stays_at_home_when_the_shared_model_is_beyond_mending():
    learners, plan, state = prepare({"a": table(rows=1000)}, rounds=40, personalisation="tune")
    dead = replace(state, weights=np.full(plan.size, -100, np.float32))
    choice = personalise(learners["a"], plan, dead)
    assert (choice.kept, choice.model.trained_on) == ("local", ["benign", "dos"])
    assert "beyond sampling error" in choice.reason


def test_fedper_keeps_the_last_layer_at_the_site():
    learners, plan, state = trained(skewed(), personalisation="fedper")
    first, second = (
        plan.architecture.unflatten(learners[site].weights(plan, state)) for site in ("s0", "s1")
    )
    assert np.array_equal(first["input.weight"], second["input.weight"])
    assert not np.allclose(first["output.weight"], second["output.weight"])
    assert not plan.architecture.unflatten(plan.shared)["output.weight"].any()


def test_continuing_starts_from_the_same_answers_with_new_inputs_and_classes():
    learners, plan, state = trained(skewed(2), labels="own")
    earlier, examples = plan.model(state.weights), learners["s0"].data.examples(plan)
    later = {"s0": skewed()["s0"], "new": table(("benign", "botnet"), columns=["0", "b", "z"])}
    learners, grown, begun = prepare(later, earlier=earlier, labels="own")
    assert grown.classes == (*plan.classes, "botnet")
    before = examples.probabilities(plan.architecture, state.weights, examples.validation)
    after = (
        learners["s0"]
        .data.examples(grown)
        .probabilities(grown.architecture, begun.weights, examples.validation)
    )
    np.testing.assert_allclose(after[:, :-1] / after[:, :-1].sum(1, keepdims=True), before, atol=1e-5)
    with pytest.raises(FedidsError, match="only with the same"):
        prepare(later, earlier=earlier, labels="own", hidden=(9,))

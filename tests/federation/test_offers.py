"""What one site offers, counts or votes costs the others nothing."""

import numpy as np
import pytest

from fedids.features.inputs import Feature
from fedids.federation.embedded import federate
from fedids.learning.learner import Update
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan import statistics
from fedids.learning.plan.planning import Schema
from fedids.learning.plan.site_data import SiteData
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.entries import Offered
from tests.federation.rig import UNSCREENED, approved, begin, rewrite
from tests.federation.toy import COMMON, Toy, toys, training
from tests.learning.tables import table

pytestmark = pytest.mark.slow


def junk(count):
    return tuple(Feature(f"junk.n{number}") for number in range(count))


BAD_OFFERS = {
    "a clash": {"features": (Feature(COMMON[0].name, buckets=24), *COMMON[1:])},
    "200 labels": {"labels": tuple(f"label{number}" for number in range(200))},
    "negative buckets": {"features": (*COMMON, Feature("junk.kind", buckets=-5))},
    "19,000 inputs": {"features": COMMON + junk(19_000)},
    "a name twice": {"features": (*COMMON, COMMON[0])},
    "no features": {"features": ()},
}


@pytest.mark.parametrize("name", BAD_OFFERS)
def test_a_bad_offer_costs_only_its_site(tmp_path, name):
    bad = Schema.model_construct(**{"features": COMMON, "rows": 100} | BAD_OFFERS[name])
    with federate(toys(3) | {"a-rogue": Toy("a-rogue")}, tmp_path, UNSCREENED, seed=0) as federation:
        rewrite(federation, "a-rogue", Offered, lambda body, _: (body.model_copy(update={"data": bad}), []))
        assert "a-rogue: " in federation.coordinator.begin(training(rounds=1, labels="own"), Schedule())
        result = federation.run(training())
    assert (result.usable, result.plan.sites) == (True, ("site0", "site1", "site2"))
    assert (set(result.plan.features), result.plan.classes) == (set(COMMON), ("benign",))


@pytest.mark.parametrize("rules", [UNSCREENED, Rules(secure=False, defence="none")], ids=["secure", "plain"])
@pytest.mark.parametrize("during", [False, True], ids=["after a training", "during one"])
def test_a_revoked_site_leaves_nothing_in_later_models(tmp_path, rules, during):
    with federate(
        toys(6) | {"rogue": Toy("rogue", features=COMMON + junk(50))}, tmp_path, rules, seed=0
    ) as federation:
        coordinator = federation.coordinator
        begin(federation, rounds=1)
        assert len(coordinator.chain.run.plan.features) == len(COMMON) + 50
        revocation = approved(federation, "revoke", federation.sites["rogue"].identity.public)
        steps = [lambda: federation.run(training()), lambda: coordinator.amend(revocation)]
        for step in reversed(steps) if during else steps:
            step()
        result = coordinator.train(training(rounds=1), Schedule(), coordinator.continuation())
    assert set(result.plan.features) == set(COMMON)


@pytest.mark.parametrize(
    "added",
    [(0, 0, 1e12), (1e12, 0, 0), (0, 1e12, 0), (0, 0, 0)],
    ids=["a vast variance", "a vast count", "a vast mean", "nothing false"],
)
def test_no_model_is_trained_on_inputs_that_false_statistics_have_ruined(tmp_path, added):
    learners = {f"s{n}": LocalLearner(SiteData(f"s{n}", table(seed=n), 0)) for n in range(4)}

    def false(plan):
        sums = learners["s0"].data.sums(plan)
        plan.split_sums(sums)[0][:] += added
        return statistics.to_digits(sums)

    learners["s0"].statistics = false
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training(rounds=1, scaling="standard"))
    assert (result.usable, "may have sent false ones" in result.message) == (not any(added), any(added))


class Scripted(Toy):
    """Its validation rows give `counts(rounds done)`."""

    def __init__(self, name, counts):
        super().__init__(name)
        self.counts = counts

    def train(self, plan, state):
        return Update(super().train(plan, state).vector, self.validation_counts(plan, state))

    def validation_counts(self, plan, state):
        return np.array(self.counts(state.round), float)


def test_false_counts_cannot_stop_a_training(tmp_path):
    learners = {f"site{n}": Scripted(f"site{n}", lambda done: (100, 100 / (1 + done), 90)) for n in range(3)}
    learners["liar"] = Scripted("liar", lambda _: (1e9, 1e9, 1e9))
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training(rounds=4), Schedule(tolerance=1e-4))
    assert abs(result.rounds[1].loss - result.rounds[0].loss) < 1e-4
    assert result.stop == "rounds"


@pytest.mark.parametrize(
    ("fallen", "before", "stop"), [(2, 970, "rounds"), (3, 970, "worse"), (2, 880, "worse"), (1, 0, "rounds")]
)
def test_a_model_is_withheld_by_most_sites_or_by_two_that_the_counts_bear_out(tmp_path, fallen, before, stop):
    def counts(falls):
        return lambda done: (1000, 100, [500, 980, *((before, 880) if falls else (970, 960))][done])

    learners = {f"site{n}": Scripted(f"site{n}", counts(n < fallen)) for n in range(4)}
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training(rounds=3, strategy="scaffold"))
        taken = [site._state.memory.delivered for site in federation.sites.values()]
        assert (federation.coordinator.continuation() is None) == (stop == "worse")
    assert (result.stop, result.usable, taken) == (stop, stop != "worse", [int(stop != "worse")] * 4)
    verify(tmp_path)


def test_false_counts_cannot_hide_that_the_earlier_model_was_better(tmp_path):
    learners = {f"site{n}": Scripted(f"site{n}", lambda _: (1000, 100, 990)) for n in range(4)}
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        coordinator = federation.coordinator
        coordinator.train(training(), Schedule())
        for learner in learners.values():
            learner.counts = lambda done: (1000, 100, 700 if done else 990)
        learners["site0"].counts = lambda done: (1e6, 100, 1e6 * bool(done))
        assert coordinator.train(training(), Schedule(), coordinator.continuation()).stop == "worse"


def test_false_counts_cannot_pass_the_untrained_model_off_as_the_best(tmp_path):
    def honest(done):
        return 1000, 100, [500, 980, 980, 980, 930][done]

    learners = {f"site{n}": Scripted(f"site{n}", honest) for n in range(3)}
    learners["liar"] = Scripted("liar", lambda done: (1e6, 100, 1e6 * (not done)))
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training(rounds=4))
    assert max(result.rounds, key=lambda record: record.accuracy).round == 1
    assert result.stop == "worse"

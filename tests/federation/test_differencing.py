"""No combination of sums comes nearer to a site's update than one ordinary sum of three does."""

import random
import zlib

import numpy as np
import pytest

from fedids.defence.catalogue import DEFENCES
from fedids.defence.interface import Screened, Verdict
from fedids.federation.embedded import federate
from fedids.federation.site import Site
from fedids.learning.algorithm import LocalRound, algorithm_of
from fedids.learning.algorithms import scaffold
from fedids.learning.learner import Update
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.planning import Schema, make_plan
from fedids.ledger import entries
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import cohorts
from fedids.secagg import ring
from tests.federation.rig import UNSCREENED, approved, begin, finish_round, silence
from tests.federation.toy import COMMON, EXTRA, Toy, toys, training

pytestmark = pytest.mark.slow

ORDINARY = 3**-0.5  # the cosine of a sum of three independent updates to one of them


class Slow(Toy):
    """Runs the real algorithms on a gradient that is the site's own shuffle of the last fresh weights.

    It moves by `drift` a round, in a direction of its own.
    """

    settle, snapshot, restore = LocalLearner.settle, LocalLearner.snapshot, LocalLearner.restore

    def __init__(self, name, drift=0.0):
        super().__init__(name)
        self.drift, self.anchor, self.gradients, self._memory = drift, None, [], LearnerState()

    def train(self, plan, state):
        if self.anchor is None or np.corrcoef(self.anchor, state.weights)[0, 1] < 0.5:
            self.anchor = state.weights
        if self._memory.plan != plan.digest:
            self._memory = LearnerState(plan=plan.digest)
        own, memory = np.random.default_rng(zlib.crc32(self.name.encode())), self._memory
        turned = own.permutation(self.anchor) + self.drift * state.round * own.permutation(self.anchor)
        self.gradients.append(gradient := 0.003 * turned)
        distance = plan.steps_at(self.name) * plan.training.rate_after(state.round)

        def descend(pull, _):
            return (-distance * (gradient + (0 if pull is None else pull))).astype(np.float32)

        turn = LocalRound(self.name, plan, state, state.weights, None, memory, descend)
        vector = algorithm_of(plan).update(turn)
        memory.round, memory.credit = max(memory.round, state.round), 0.0
        return Update(vector, np.zeros(3))

    def schema(self, training):
        self._memory = LearnerState()
        return super().schema(training)


@pytest.fixture
def judge(monkeypatch):
    """The sites that the defence excludes, and those that it bars."""
    excluded, barred = set(), set()

    def screen(round):
        out = frozenset(barred if round.state.round else ())
        return Screened(dict.fromkeys(excluded | out, Verdict(accepted=False)), {}, out)

    monkeypatch.setattr(DEFENCES["none"], "screen", screen)
    return excluded, barred


def sums_of(federation, size):
    ledger = federation.coordinator.ledger
    blocks = map(ledger.agreed_block, range(len(ledger)))
    sums = (ring.signed(ring.unpack(b.data)) for b in blocks if b'"Aggregation"' in b.head)
    return np.array([total[:size] for total in sums if len(total) > size], float)


def nearest(sums, updates):
    """The largest cosine that any combination has, were it chosen with the update in hand."""
    basis, lengths, _ = np.linalg.svd(sums.T, full_matrices=False)
    basis = basis[:, lengths > 1e-9 * lengths[0]]
    return max(np.linalg.norm(update @ basis) / np.linalg.norm(update) for update in updates)


def play_at_random(folder, judge, strategy, drift, seed):
    """Absences, exclusions, void rounds, a bar, a revocation, a newcomer, and trainings that go on."""
    chance, (excluded, barred) = random.Random(seed), judge
    learners = {f"site{n}": Slow(f"site{n}", drift) for n in range(7)}
    away, rules = {"site6"}, Rules(defence="none", void_limit=20)
    with federate(learners, folder, rules, seed=0) as federation:
        coordinator = federation.coordinator
        for site in learners:
            silence(federation, site, lambda _, site=site: site in away)
        for number, schedule in enumerate([Schedule(), Schedule(buffer=3), Schedule(sample=0.6), Schedule()]):
            begin(
                federation, schedule, coordinator.continuation(), strategy=strategy, hidden=(128,), rounds=4
            )
            while coordinator.chain.phase == "open":
                away = {site for site in learners if chance.random() < 0.12}
                excluded.clear()
                excluded.update(site for site in learners if chance.random() < 0.05)
                if number == 3 and coordinator.chain.round == 3:
                    barred.add("site0")
                    coordinator.amend(
                        approved(federation, "revoke", federation.sites["site1"].identity.public)
                    )
                if chance.random() < 0.1:
                    coordinator.keeper_client.agree(entries.Void(reason="never mind"))
                else:
                    finish_round(federation)
            coordinator.step()
            away = {"site6"} if number == 0 else {chance.choice(sorted(learners))} if number == 2 else set()
        sums = sums_of(federation, coordinator.chain.run.plan.size)
    assert len(sums) >= 8
    return nearest(sums, [gradient for learner in learners.values() for gradient in learner.gradients])


@pytest.mark.parametrize(("drift", "seed"), [(0, 1), (0.02, 2)], ids=["exact", "slowly changing"])
@pytest.mark.parametrize("strategy", ["scaffold", "fedavg"])
def test_random_schedules_give_away_no_more_than_a_sum_of_three(tmp_path, judge, strategy, drift, seed):
    assert play_at_random(tmp_path, judge, strategy, drift, seed) < ORDINARY + 0.1


@pytest.mark.parametrize("strategy", ["scaffold", "fedavg"])
@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "guard removed"])
def test_a_training_reopened_without_one_site_does_not_show_it(tmp_path, monkeypatch, strategy, guarded):
    if not guarded:
        monkeypatch.setattr(cohorts, "apply_to", lambda *_: False)
    monkeypatch.setattr(cohorts, "suits", lambda *_: True)  # the coordinator insists on its model
    learners = {f"site{n}": Slow(f"site{n}") for n in range(9)}
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        coordinator, settings = federation.coordinator, training(strategy=strategy, hidden=(64,), rounds=1)
        coordinator.train(settings, Schedule())
        del federation.transport.parties["site0"]
        result = coordinator.train(settings, Schedule(), coordinator.continuation())
        cosine = nearest(sums_of(federation, result.plan.size), learners["site0"].gradients)
    assert result.usable
    assert cosine < ORDINARY + 0.1 if guarded else cosine > 0.99


@pytest.mark.parametrize("strategy", ["scaffold", "fedavg"])
def test_in_exact_arithmetic_no_site_is_isolated_in_any_segment(strategy):
    """Each site has one fixed value. A sum is a row of weights, and a running total takes a value once."""
    heaviest = 4 / 18**0.5  # the cosine of a sum of three, weighted 4 : 1 : 1
    for seed in range(150):
        chance = random.Random(seed)
        sites = [f"site{n}" for n in range(chance.randint(3, 11))]
        offers = {s: Schema(features=COMMON + EXTRA * chance.randint(0, 1), rows=100) for s in sites}
        fixed = {site: chance.choice([256, 512, 777, 1024]) for site in sites}
        plan = make_plan(training(strategy=strategy, hidden=(2,)), offers, 3)
        cohort, rows = cohorts.found(plan, fixed, 3), {"all": [], "extra": []}
        for number in range(4):
            came = {site: offer for site, offer in offers.items() if not number or chance.random() < 0.9}
            plan, counted = make_plan(plan.training, came or offers, 3), ()
            taken = {kind: dict.fromkeys(sites, 0.0) for kind in rows}
            for _ in range(6):
                wanted = {
                    s: int(fixed[s] * chance.choice([1, 1, 0.7]))
                    for s in plan.sites
                    if chance.random() < 0.85
                }
                chosen = cohorts.select(Rules(), plan, cohort, counted, wanted)
                counted = chosen.counted
                for at, (kind, segment) in enumerate(zip(rows, plan.blocks, strict=False)):
                    if at not in chosen.withheld:
                        row = {
                            s: w * (1 - taken[kind][s])
                            for s, w in chosen.weights.items()
                            if s in segment.holders
                        }
                        rows[kind].append([row.get(site, 0) for site in sites])
                        for site in row if strategy == "scaffold" else ():
                            taken[kind][site] += row[site] / fixed[site]
        for matrix in filter(np.any, rows.values()):
            assert nearest(np.array(matrix, float), np.diag([1.0] * len(sites))) < heaviest + 1e-9, seed


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "guard removed"])
def test_a_site_that_was_away_does_not_stand_out_of_the_sum(tmp_path, monkeypatch, guarded):
    if not guarded:
        monkeypatch.setattr(scaffold, "_CATCH_UP", 1e9)
    learners = {f"site{n}": Slow(f"site{n}", drift=0.1) for n in range(4)}
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation, strategy="scaffold", hidden=(64,), rounds=20)
        silence(federation, "site0", lambda asked: 1 < asked.round < 8)
        silence(federation, "site1", lambda asked: asked.round == 8)
        controls = []
        for _ in range(8):
            finish_round(federation)
            controls.append(federation.coordinator.chain.run.snapshot.state.carried["control"])
    change = np.diff(learners["site0"].gradients, axis=0)
    cosine = nearest(np.diff(controls[-2:], axis=0), change)
    assert cosine < ORDINARY + 0.1 if guarded else cosine > 0.9


def test_a_site_that_forgot_its_summed_update_sends_no_second_first_one(tmp_path):
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation, strategy="scaffold")
        finish_round(federation)
        (tmp_path / "parties/site0/site.state").unlink()
        federation.transport.parties["site0"] = Site(
            tmp_path / "parties/site0", federation.charter, Toy("site0")
        )
        assert finish_round(federation).refused == {"site0": "it does not remember its last summed update"}


@pytest.mark.parametrize("strategy", ["scaffold", "fedavg"])
@pytest.mark.parametrize("fault", ["barred", "gone"])
def test_one_of_four_sites_costs_one_restart_and_cannot_block(tmp_path, judge, strategy, fault):
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation, strategy=strategy, rounds=7, absence_limit=2)
        first = federation.coordinator.chain.run.initial
        finish_round(federation)
        if fault == "barred":
            judge[1].add("site0")
        else:
            silence(federation, "site0", lambda asked: asked.round < 6)
        result = federation.run(training())
        fresh = np.frombuffer(federation.coordinator.chain.run.initial, np.float32)
    assert abs(np.corrcoef(fresh, np.frombuffer(first, np.float32))[0, 1]) < 0.2
    assert (result.usable, result.state.round, sum(bool(r.restart) for r in result.rounds)) == (True, 7, 1)
    assert {record.accepted for record in result.rounds[-7:]} == {("site1", "site2", "site3")}
    verify(tmp_path)


def test_a_site_that_missed_the_first_sum_joins_early_with_fresh_weights_or_not_at_all(tmp_path):
    with federate(toys(5), tmp_path, UNSCREENED, seed=0) as federation:
        silence(federation, "site3", lambda asked: asked.kind == "Train" and asked.round == 1)
        silence(federation, "site4", lambda asked: asked.kind == "Train" and 0 < asked.round < 7)
        result = federation.run(training(strategy="scaffold", rounds=8))
    assert [record.restart for record in result.rounds[:3]] == [None, "site3 joins", None]
    assert {record.accepted for record in result.rounds[2:]} == {("site0", "site1", "site2", "site3")}

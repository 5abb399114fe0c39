"""The screening on made-up gradients, through the real projection with seeded keys."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from fedids.defence import checks, probes
from fedids.defence.thresholds import Screening
from fedids.learning.plan.planning import Schema, make_plan
from fedids.learning.rounds import start
from tests.defence.screener import Screener
from tests.federation.toy import COMMON, EXTRA, training
from tests.learning.tables import play, prepare, skewed
from tests.paths import ROOT

ROUNDS, DISTANCE = 20, 0.1 * 40
SETTINGS = {"hidden": (160,), "strategy": "scaffold", "learning_rate": 0.1, "local_steps": 40}


class Bench:
    """Sites that send what SCAFFOLD does for the gradients that they are given."""

    def __init__(self, sites=4, wide=(), rows=None, **settings):
        offers = {
            f"s{n}": Schema(features=COMMON + EXTRA * (n in wide), rows=(rows or {}).get(n, 10_000))
            for n in range(sites)
        }
        settings = SETTINGS | {"rounds": ROUNDS, "schedule": "constant"} | settings
        self.plan = make_plan(training(**settings), offers, 3)
        self.state, self.screener = start(self.plan, 0), Screener(self.plan)
        self.generator = np.random.default_rng(0)
        self.variates = dict.fromkeys(offers, 0)
        self.own = {site: self.direction() for site in offers}
        row = probes.rows(self.plan, self.state, 0)[0]
        self.benign = -row / np.linalg.norm(row)

    def direction(self):
        vector = self.generator.normal(size=self.plan.size)
        return vector / np.linalg.norm(vector)

    def play(self, usual=0.2, credit=1.0, **odd):
        """The round's exclusions, with their reasons. A site whose gradient is None stays away."""
        gradients = {site: usual * own for site, own in self.own.items()} | odd
        changes = {site: new - self.variates[site] for site, new in gradients.items() if new is not None}
        self.last = self.screener.screen(self.state, {s: -DISTANCE * c for s, c in changes.items()}, credit)
        for site, verdict in self.last.verdicts.items():
            self.variates[site] = self.variates[site] + verdict.accepted * credit * changes[site]
        self.state = replace(self.state, round=self.state.round + bool(credit))
        return {site: verdict.reason for site, verdict in self.last.verdicts.items() if not verdict.accepted}

    def ramp(self, until=ROUNDS, **ends):
        """Each named site's gradient grows evenly to its end. Returns every reason given."""
        reasons = {}
        for done in range(1, until + 1):
            reasons = self.play(**{site: end * done / ROUNDS for site, end in ends.items()}) | reasons
        return reasons


@pytest.fixture(params=[True, False], ids=["guarded", "guard removed"])
def guard(request, monkeypatch):
    """Removes the named check in the second run, and says whether it is there."""

    def of(name):
        if not request.param:
            monkeypatch.setitem(checks.CHECKS, name, lambda _: {})
        return request.param

    return of


def test_the_sketches_add_up_to_the_control_variate_that_a_real_site_holds():
    learners, plan, state = prepare(skewed(4), hidden=(64, 64), rounds=6)
    screener = Screener(plan)
    for present in (None, None, ["s1", "s2", "s3"], None, None):
        before = {site: learners[site].snapshot() for site in learners}
        updates = {site: learners[site].train(plan, state).vector for site in present or learners}
        held = learners["s0"]._memory.carried["control"].copy()
        for site, snapshot in before.items():
            learners[site].restore(snapshot)
        screener.screen(state, updates)
        state = play(learners, plan, state, present)
    rows = probes.rows(plan, state, 0)[:-1].astype(float)
    rows[0] /= np.linalg.norm(rows[0])
    assert np.abs(rows @ held).max() > 0.1
    np.testing.assert_allclose(screener.reputations["sites"]["s0"]["gradient"], rows @ held, atol=1e-3)


def test_a_large_update_is_excluded_and_a_second_bars_its_site_for_good(guard):
    bench, guarded = Bench(), guard("size")
    for barred in (set(), {"s2"}):
        reason = bench.play(0.2 + 0.1 * len(barred), s2=3 * bench.direction()).get("s2", "")
        assert ("times the usual size" in reason) == guarded
        if not guarded:
            return
        assert bench.last.barred == barred
    for gradient in [None, *[0.01 * bench.direction()] * 12]:
        bench.play(s2=gradient)
        assert bench.last.barred == {"s2"}


def test_one_lapse_is_forgiven():
    bench = Bench()
    for size in [3, 0.2, 0.2, 0.2, 3, 0.2]:
        assert bool(bench.play(s2=size * bench.own["s2"])) == (size == 3)
    assert not bench.last.barred


def test_a_median_of_zero_does_not_switch_the_size_check_off(guard):
    bench, guarded = Bench(), guard("size")
    assert bench.play(0, s0=0.8 * bench.direction()) == ({"s0": "its update is too large"} if guarded else {})


def test_where_a_tiny_clip_leaves_honest_sites_nothing_to_send_no_site_may_send_anything():
    bench = Bench(gradient_clip=1e-20)
    assert bench.play(0, s0=0.001 * bench.direction()).keys() == {"s0"}


def test_a_site_may_have_everything_to_teach_when_the_rest_have_nothing():
    bench = Bench()
    assert not bench.play(0, s0=0.35 * bench.direction())


def test_a_large_change_cannot_hide_in_a_block_that_few_sites_hold():
    bench = Bench(8, wide=range(4))
    hidden = np.zeros(bench.plan.size)
    hidden[bench.plan.blocks[1].indices] = 0.1
    assert bench.play(s0=hidden).keys() == {"s0"}


def test_under_privacy_a_small_site_may_be_noisier_but_not_without_limit():
    for size, excluded in ((3, set()), (25, {"s0"})):
        bench = Bench(rows={0: 1}, epsilon=3)
        assert bench.play(0.3, s0=size * bench.direction()).keys() == excluded


def test_undoing_the_model_s_steps_is_caught_unless_most_sites_do(guard):
    bench, guarded, heading = Bench(), guard("reversal"), Bench().direction()
    bench.state = replace(bench.state, moments=heading[None].astype(np.float32))
    assert bench.play(s0=0.2 * heading) == (
        {"s0": "its update undoes the model's last steps"} if guarded else {}
    )
    assert not bench.play(**{site: bench.variates[site] + 0.2 * heading for site in bench.own})


def test_small_updates_that_add_up_are_caught(guard):
    bench, guarded = Bench(), guard("total")
    reasons = bench.ramp(s0=2.5 * bench.direction())
    assert reasons == ({"s0": "its updates add up to far more than training gives"} if guarded else {})
    assert bench.last.barred == reasons.keys()


def test_a_lasting_pull_towards_benign_is_caught(guard):
    bench, guarded = Bench(), guard("benign")
    reasons = bench.ramp(s0=0.4 * bench.benign)
    assert ("towards benign" in reasons.get("s0", "")) == guarded
    assert bench.last.barred == ({"s0"} if guarded else set())


@pytest.mark.parametrize(
    ("settings", "end", "until"),
    [
        ({}, -0.4, ROUNDS),
        ({}, 0.6, 13),
        ({"sites": 20}, 0.4, ROUNDS),
        ({"sites": 3}, 0.4, ROUNDS),
        ({"strategy": "fedavg"}, 0.4, ROUNDS),
    ],
    ids=["towards attack", "before the model settles", "too light to matter", "three sites", "no variates"],
)
def test_some_pulls_are_let_through(settings, end, until):
    bench = Bench(**settings)
    assert not bench.ramp(until, s0=end * bench.benign)


def test_a_site_that_pulls_no_harder_than_at_first_is_only_slow_to_be_learned():
    bench = Bench()
    assert not any(bench.play(s0=(0.3 - n / 1000) * bench.benign) for n in range(ROUNDS))


def test_sites_that_resist_an_attacker_are_not_blamed():
    bench = Bench()
    push = -0.8 * bench.benign
    assert bench.ramp(s0=push, s1=-push / 3, s2=-push / 3, s3=-push / 3).keys() <= {"s0"}


def test_of_two_sites_at_odds_only_the_one_that_pulls_towards_benign_is_barred():
    bench = Bench()
    push = 2.5 * bench.direction() + 0.1 * bench.benign
    while not bench.play(s0=(now := push * bench.state.round / ROUNDS), s1=-now):
        pass
    assert [site for site, verdict in bench.last.verdicts.items() if not verdict.accepted] == ["s0"]


@pytest.mark.parametrize("credit", [0, 0.3], ids=["void rounds", "stale updates"])
def test_an_update_counts_only_as_far_as_it_was_summed(credit):
    bench = Bench()
    assert not any(bench.play(credit=credit, s0=0.4 * bench.own["s0"]) for _ in range(ROUNDS))
    assert np.abs(bench.last.reputations["sites"]["s0"].get("gradient", 0)).max() < 1


def test_the_thresholds_of_version_1_are_still_read():
    assert Screening(norm_ratio=4, lean_limit=0.25, dissent_ratio=2.5) == Screening(norm_ratio=4)
    assert Screening(lean_limit=0.8).benign_limit == 2 * Screening().benign_limit


def reputations_after_a_few_rounds():
    bench = Bench(8, wide=range(4))
    control = (bench.generator.integers(-99, 99, bench.plan.size) / 32768).astype(np.float32)
    bench.state = replace(bench.state, carried={**bench.state.carried, "control": control})
    for _ in range(3):
        bench.play(**{s: bench.generator.integers(-99, 99, bench.plan.size) / 32768 for s in bench.own})
    return json.dumps(bench.last.reputations)


@pytest.mark.slow
def test_the_reputations_have_the_same_bits_under_another_hash_seed_and_other_processor_kernels():
    other = {
        "PYTHONHASHSEED": "7",
        "OPENBLAS_CORETYPE": "Nehalem",
        "NPY_DISABLE_CPU_FEATURES": "AVX2 AVX512F",
    }
    script = "from tests.defence.test_screening import *; print(reputations_after_a_few_rounds())"
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", script], cwd=ROOT, env=os.environ | other
    )
    assert printed.decode().strip() == reputations_after_a_few_rounds()

"""The screening on made-up updates, through the real projection with seeded keys."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedids.defence import probes
from fedids.defence.statistics import statistics_of
from fedids.defence.thresholds import Screening
from fedids.learning.plan import Schema, make_plan
from fedids.learning.rounds import start
from tests.defence.screener import Screener
from tests.federation.toy import COMMON, EXTRA, training

REFERENCE = 2 * 0.1 * 5  # twice the learning rate, times the root of the steps


def carrying(state, **arrays):
    return replace(state, carried={**state.carried, **arrays})


class Bench:
    """Sites whose updates share a direction, and balance their output layer as gradient steps do."""

    def __init__(self, sites=8, wide=(), rows=None, **settings):
        settings = {
            "hidden": (32,),
            "strategy": "scaffold",
            "learning_rate": 0.1,
            "local_steps": 25,
        } | settings
        offers = {
            f"s{n}": Schema(features=COMMON + EXTRA * (n in wide), rows=(rows or {}).get(n, 10_000))
            for n in range(sites)
        }
        self.plan = make_plan(training(**settings), offers, 3)
        self.state, self.screener = start(self.plan, 0), Screener(self.plan)
        self.generator = np.random.default_rng(0)
        self.common = self.direction()

    def direction(self, along=None):
        vector = self.generator.normal(size=self.plan.size) if along is None else along.astype(float)
        for name, tensor in self.plan.architecture.unflatten(vector).items():
            if name.startswith("output"):
                tensor -= tensor.mean(-1, keepdims=True)
        return REFERENCE * vector / np.linalg.norm(vector)

    def probe(self, row):
        return self.direction(probes.rows(Screening(), self.plan, self.state)[row])

    def honest(self, size=0.3, own=0.8):
        return size * (np.sqrt(1 - own**2) * self.common + own * self.direction())

    def play(self, size=0.3, own=0.8, **odd):
        """The round's exclusions, with their reasons."""
        updates = {site: self.honest(size, own) for site in self.plan.sites} | odd
        self.last = self.screener.screen(self.state, {s: u for s, u in updates.items() if u is not None})
        self.state = replace(self.state, round=self.state.round + 1)
        return {site: verdict.reason for site, verdict in self.last.verdicts.items() if not verdict.accepted}

    def head(self, direction):
        self.state = replace(self.state, moments=direction[None].astype(np.float32))


def test_statistics_agree_with_the_plain_update():
    bench = Bench()
    heading = bench.direction()
    bench.head(heading)
    updates = {site: bench.honest(0.5) for site in bench.plan.sites} | {"s0": -2 * heading}
    statistics = statistics_of(bench.screener.sketched(bench.state, updates))
    tensors = bench.plan.architecture.unflatten(updates["s1"])
    benign = np.append(tensors["output.weight"][:, 0], tensors["output.bias"][0])
    assert statistics["s1"].benign == pytest.approx(benign.sum() / np.sqrt(33) / REFERENCE, abs=1e-5)
    assert statistics["s1"].total == pytest.approx(updates["s1"].sum() / np.sqrt(bench.plan.size), abs=1e-5)
    assert statistics["s1"].imbalance < 1e-4
    assert statistics["s1"].norm == pytest.approx(0.5, rel=0.25)
    assert statistics["s0"].momentum_cosine * statistics["s0"].norm == pytest.approx(-2, rel=1e-3)


def test_the_mean_control_variate_is_left_out_of_a_site_s_bias():
    bench = Bench()
    state = carrying(bench.state, control=bench.probe(probes.BENIGN).astype(np.float32))
    only_the_correction = dict.fromkeys(bench.plan.sites, -0.1 * 25 * state.carried["control"])
    reading = statistics_of(bench.screener.sketched(state, only_the_correction))["s0"]
    assert reading.norm > 2
    assert reading.benign == pytest.approx(0, abs=1e-5)


def test_a_large_update_is_excluded_at_once_barred_at_the_third_and_finds_its_way_back():
    bench, story = Bench(), []
    for size in [6] * 3 + [0.3] * 5 + [6] * 3 + [0.3] * 12:
        excluded = bench.play(s2=bench.honest(size))
        assert excluded.keys() <= {"s2"}
        assert size < 1 or "times the usual size" in excluded["s2"]
        story.append("B" if bench.last.barred else "x" if excluded else ".")
    # The second bar comes sooner, since trust was still low, and the way back is twice as long.
    assert "".join(story) == "xxBBBBB.xBBBBBBBBBBBB.."


def test_a_barred_site_that_stays_away_stays_barred():
    bench = Bench()
    for _ in range(3):
        bench.play(s2=bench.honest(6))
    for _ in range(10):
        assert not bench.play(s2=None)
    assert bench.last.barred == {"s2"}


def test_a_site_with_much_to_teach_may_be_large_from_the_start_but_none_may_jump():
    bench = Bench()
    for _ in range(5):
        assert not bench.play(0.1, s0=1.2 * bench.direction())
    assert bench.play(0.1, s0=1.2 * bench.direction(), s1=bench.honest(0.6)).keys() == {"s1"}


def test_a_barred_site_with_much_to_teach_returns_when_its_updates_drop():
    bench = Bench()
    for size in [24] * 4 + [1.2] * 6:
        excluded = bench.play(0.1, s0=size * bench.direction())
    assert not excluded


@pytest.mark.parametrize("excuse", ["missed rounds", "a reset", "three sites"])
def test_a_jump_that_honest_sites_make_is_let_through(excuse):
    bench = Bench(3 if excuse == "three sites" else 8)
    for _ in range(3):
        bench.play(0.1)
    for _ in range(3):
        bench.play(0.1, s1=None if excuse == "missed rounds" else bench.honest(0.1))
    if excuse == "a reset":
        bench.state = carrying(bench.state, reset=bench.state.carried["reset"] + 6)
    assert not bench.play(0.1, s1=bench.honest(0.6))


def test_a_reversed_first_update_has_half_the_allowance():
    assert not Bench().play(1, 0.3, s0=2.5 * Bench().common)
    assert Bench().play(1, 0.3, s0=-2.5 * Bench().common).keys() == {"s0"}


@pytest.mark.parametrize(("way", "excluded"), [(1, set()), (-1, {"s0"})])
def test_a_quiet_site_may_not_jump_to_the_others_allowance_against_the_model_s_steps(way, excluded):
    bench = Bench()
    bench.head(bench.common)
    for _ in range(8):
        assert not bench.play(0.3, s0=bench.honest(0.1))
    assert bench.play(0.3, s0=way * bench.honest(0.7, own=0.9)).keys() == excluded


@pytest.mark.parametrize(("way", "excluded"), [(1, set()), (-1, {"s0"})])
def test_a_site_may_treble_its_update_only_along_the_model_s_steps(way, excluded):
    bench = Bench()
    bench.head(bench.common)
    usual = bench.honest(0.4, own=0.9)
    for _ in range(8):
        assert not bench.play(0.1, s0=usual)
    assert bench.play(0.1, s0=way * 2.9 * usual).keys() == excluded


def test_a_large_change_cannot_hide_in_a_block_that_few_sites_hold():
    bench = Bench(wide=range(4))
    hidden = np.zeros(bench.plan.size)
    hidden[bench.plan.blocks[1].indices] = bench.generator.normal(0, 0.5, len(bench.plan.blocks[1].indices))
    assert bench.play(s0=bench.honest() + hidden).keys() == {"s0"}


def test_under_privacy_a_small_site_may_be_noisier_but_not_without_limit():
    for size, excluded in ((12, set()), (60, {"s0"})):
        bench = Bench(rows={0: 1}, epsilon=3)
        assert bench.play(1, s0=bench.honest(size)).keys() == excluded


@pytest.mark.parametrize(("settings", "caught"), [({}, True), ({"epsilon": 3}, False)])
def test_an_unbalanced_output_layer_is_objected_to_where_training_balances_it(settings, caught):
    bench = Bench(**settings)
    excluded = bench.play(s0=bench.honest() - 1e-3)
    assert ("sum of the output layer" in excluded.get("s0", "")) == caught


def test_undoing_the_model_s_steps_is_objected_to_unless_most_sites_do():
    bench = Bench()
    bench.head(bench.common)
    assert "undoes" in bench.play(s0=-0.3 * bench.common)["s0"]
    bench.head(-bench.common)
    assert not bench.play(own=0.1)


def test_a_free_rider_stays_barred_while_it_copies_the_model_s_steps():
    bench = Bench()
    assert bench.play(s0=np.zeros(bench.plan.size)) == {"s0": "its update is empty"}
    bench.head(bench.common)
    for _ in range(8):
        assert "s0" in bench.play(s0=0.3 * bench.common)
    assert bench.last.verdicts["s0"].trust < 0.2


@pytest.mark.parametrize(
    ("sites", "own", "towards_benign", "caught"),
    [(8, 0.1, 0.06, True), (8, 0.1, 0.01, False), (8, 0.5, 0.1, False), (5, 0.1, 0.1, False)],
)
def test_dissent_counts_only_towards_benign_among_many_like_sites(sites, own, towards_benign, caught):
    bench = Bench(sites)
    push = towards_benign * bench.probe(probes.BENIGN)
    assert not bench.play(1, own, s0=bench.honest(1, 0.45) + push)
    assert bench.play(own=0.1, s0=bench.honest(own=0.1) + push).keys() == ({"s0"} if caught else set())


@pytest.mark.parametrize(
    ("row", "push", "strategy", "words"),
    [
        (probes.BENIGN, 0.1, "scaffold", "towards benign"),
        (probes.BENIGN, -0.1, "scaffold", None),  # a site that alone sees a family
        (probes.BENIGN, 0.1, "fedavg", None),  # without control variates, honest pushes add up too
        (probes.TOTAL, -0.1, "scaffold", "shifts all weights"),
    ],
)
def test_small_pushes_add_up(row, push, strategy, words):
    bench = Bench(strategy=strategy, optimiser="sgd")
    rounds = [bench.play(0.4, s0=bench.honest(0.4) + push * bench.probe(row)) for _ in range(15)]
    assert not any(rounds[:3])
    assert bench.last.barred == ({"s0"} if words else set())
    assert not words or words in rounds[-1]["s0"]


@pytest.mark.parametrize(
    ("first_size", "later_size", "caught"),
    [(0.6, 0.4, True), (0.6, 0.15, False), (0.6, 0.3, False), (1.3, 0.4, False)],
    ids=[
        "a label flipper",
        "a site without attacks",
        "a site as slow as the rest",
        "a site with other traffic",
    ],
)
def test_a_site_that_saw_few_attacks_must_settle(first_size, later_size, caught):
    bench = Bench()
    push = bench.probe(probes.BENIGN)

    def play(size, own_size, lean):
        updates = {site: bench.honest(own_size if site == "s0" else size) for site in bench.plan.sites}
        level = {site: update - push * (update @ push) / (push @ push) for site, update in updates.items()}
        return bench.play(**level | {"s0": level["s0"] + lean * push})

    rounds = [play(0.8, first_size, 0.25), *(play(0.3, later_size, 0) for _ in range(20))]
    assert not any(rounds[:16])
    assert bench.last.barred == ({"s0"} if caught else set())


@pytest.mark.parametrize(
    ("without_benign", "own", "size", "caught"),
    [(5, 0.8, 0.4, False), (3, 0.8, 0.4, True), (5, 0.8, 1.5, True), (9, 0.1, 0.4, True)],
    ids=["it is needed", "accomplices", "it is far from settled", "the others are all alike"],
)
def test_a_site_may_lean_where_many_lack_benign_traffic(without_benign, own, size, caught):
    bench = Bench(10)
    push = bench.probe(probes.BENIGN)

    def update(size, lean):
        drawn = bench.honest(size, own)
        return drawn - push * (drawn @ push) / (push @ push) + lean * push

    first = {f"s{n}": update(0.8, -0.05 if 1 <= n <= without_benign else 0.01) for n in range(10)}
    bench.play(**first)
    for _ in range(8):
        bench.play(**{site: update(0.4, 0) for site in first} | {"s0": update(size, 0.15)})
    assert bench.last.barred == ({"s0"} if caught else set())


def reputations_after_a_few_rounds():
    bench = Bench(wide=range(4))
    bench.head(bench.generator.integers(-99, 99, bench.plan.size) / 64)
    bench.state = carrying(bench.state, control=bench.state.moments[0] / 512)
    for _ in range(3):
        updates = {
            site: bench.generator.integers(-99, 99, bench.plan.size) / 4096 for site in bench.plan.sites
        }
        bench.play(**updates)
    return json.dumps(bench.last.reputations)


def test_the_reputations_have_the_same_bits_under_another_hash_seed_and_other_processor_kernels():
    other = {
        "PYTHONHASHSEED": "7",
        "OPENBLAS_CORETYPE": "Nehalem",
        "NPY_DISABLE_CPU_FEATURES": "AVX2 AVX512F",
    }
    script = "from tests.defence.test_screening import *; print(reputations_after_a_few_rounds())"
    printed = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", script], cwd=Path(__file__).parents[2], env=os.environ | other
    )
    assert printed.decode().strip() == reputations_after_a_few_rounds()

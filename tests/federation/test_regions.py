"""Two tiers: what they learn beside one tier, and what a region's coordinator cannot make its sites do."""

import zlib
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.core.records import Refused, digest
from fedids.federation.embedded import federate
from fedids.federation.embedded_regions import Tiers
from fedids.federation.history import read_rounds
from fedids.federation.transports.inprocess import Conditions
from fedids.learning.algorithm import LocalRound, algorithm_of
from fedids.learning.learner import Update
from fedids.learning.learner_state import LearnerState
from fedids.learning.local.site_learner import LocalLearner
from fedids.ledger import entries, tiers
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import regions
from fedids.ledger.ledger import Ledger
from tests.federation.rig import UNSCREENED, approved, begin, finish_round, silence
from tests.federation.test_differencing import ORDINARY, Slow, judge, nearest, sums_of  # noqa: F401
from tests.federation.toy import COMMON, EXTRA, Toy, toys, training

pytestmark = pytest.mark.slow


class Bowl(Toy):
    """Runs the real algorithms on a loss that is least at the site's own point."""

    settle, snapshot, restore = LocalLearner.settle, LocalLearner.snapshot, LocalLearner.restore

    def __init__(self, name, **options):
        super().__init__(name, **options)
        self._memory = LearnerState()

    def point(self, size):
        return np.random.default_rng(zlib.crc32(self.name.encode())).normal(0, 0.1, size)

    def train(self, plan, state):
        if self._memory.plan != plan.digest:
            self._memory = LearnerState(plan=plan.digest)
        memory, held = self._memory, np.zeros(plan.size, bool)
        for block in plan.blocks:
            held[block.indices] |= self.name in block.holders
        gradient = 0.05 * (state.weights - self.point(plan.size))
        distance = plan.steps_at(self.name) * plan.training.rate_after(state.round)

        def descend(pull, _):
            return (-distance * held * (gradient + (0 if pull is None else pull))).astype(np.float32)

        turn = LocalRound(self.name, plan, state, state.weights, None, memory, descend)
        vector = algorithm_of(plan).update(turn)
        memory.round, memory.credit = max(memory.round, state.round), 0.0
        return Update(vector, np.array([10.0, 1, 9]))


def dealt(kind, *sizes, **options):
    return {
        name: {f"{name}{n}": kind(f"{name}{n}", **options) for n in range(size)}
        for name, size in zip("abcde", sizes, strict=False)
    }


def everyone(dealing):
    return {name: site for sites in dealing.values() for name, site in sites.items()}


@contextmanager
def tiers_of(folder, dealing, rules=UNSCREENED, **options):
    """The parent and its regions. And the model that each site was handed."""
    with Tiers(folder, rules, seed=0, **options).in_threads(dealing) as both:
        parent, within, got = both.parent, both.regions, {}
        for federation in within.values():
            for name, site in federation.sites.items():
                site._on_model = lambda delivery, name=name: got.update({name: delivery})
        yield parent, within, got


def audit_all(folder):
    return dict(tiers.verify_regions(folder, verify(folder)))


@pytest.mark.parametrize("strategy", ["scaffold", "fedadam"])
def test_regions_learn_what_one_federation_of_their_sites_does(tmp_path, strategy):
    settings = training(strategy=strategy, rounds=3)
    with federate(everyone(dealt(Bowl, 3, 6)), tmp_path / "flat", UNSCREENED, seed=0) as flat:
        wanted = flat.run(settings)
    with tiers_of(tmp_path / "run", dealt(Bowl, 3, 6)) as (parent, _, got):
        result = parent.run(settings)
    np.testing.assert_allclose(result.state.weights, wanted.state.weights, atol=2e-5)
    assert [record.rows for record in result.rounds] == [90] * 3
    assert len(got) == 9
    assert all((delivery.state.weights == result.state.weights).all() for delivery in got.values())
    assert list(audit_all(tmp_path / "run")) == ["a", "b"]


def test_a_region_that_was_cut_off_catches_up(tmp_path):
    dealing = dealt(Bowl, 4, 3, 3)
    conditions = Conditions(cut_off={"c": (3, 6), "a1": (8, 8)})
    settings = training(strategy="scaffold", rounds=16, schedule="constant", server_momentum=0.2)
    with tiers_of(tmp_path, dealing, conditions=conditions) as (parent, _, _):
        result = parent.run(settings)
    assert [record.round for record in result.rounds if "c" not in record.accepted] == [3, 4, 5, 6]
    assert not any(record.void for record in result.rounds)
    points = np.array([site.point(result.plan.size) for site in everyone(dealing).values()])
    best, without = points.mean(0), points[:7].mean(0)
    assert np.linalg.norm(result.state.weights - best) < 0.05 * np.linalg.norm(without - best)


@pytest.mark.parametrize("missed", [("Invite", "Train", "Account"), ("Account",)])
def test_a_region_that_missed_a_training_or_its_end_still_hands_the_model_out(tmp_path, missed):
    with tiers_of(tmp_path, dealt(Toy, 3, 3, 3)) as (parent, _, got):
        silence(parent, "c", lambda request: request.kind in missed)
        result = parent.run(training(rounds=1))
    assert (got["c0"].state.weights == result.state.weights).all()
    assert audit_all(tmp_path)["c"].chain.phase == "closed"


def test_a_void_round_of_the_parent_is_answered_with_the_same_sum(tmp_path):
    with tiers_of(tmp_path, dealing := dealt(Toy, 3, 3), conditions=Conditions(cut_off={"b": (2, 2)})) as (
        parent,
        _,
        _,
    ):
        result = parent.run(training(rounds=3))
    assert [bool(record.void) for record in result.rounds] == [False, True, False]
    assert {site.trained for site in everyone(dealing).values()} == {2}


def test_a_poisoning_site_and_a_poisoning_region_are_each_excluded_at_their_tier(tmp_path):
    dealing = dealt(Toy, 4, 3, 3, 3)
    for site in (dealing["a"]["a0"], *dealing["d"].values()):
        site.scale = -40
    with tiers_of(tmp_path, dealing, Rules(defence="sketch")) as (parent, _, _):
        rounds = parent.run(training(rounds=2, hidden=(64,))).rounds
    assert all((list(record.excluded), record.accepted) == (["d"], ("a", "b", "c")) for record in rounds)
    for name, excluded in (("a", ["a0"]), ("d", [])):
        assert list(read_rounds(tmp_path / "regions" / name / "ledger.sqlite")[0].excluded) == excluded


def test_weights_that_one_region_alone_holds_are_trained_there(tmp_path):
    dealing = dealt(Bowl, 3, 3)
    for site in dealing["a"].values():
        site.features = COMMON + EXTRA
    with tiers_of(tmp_path, dealing) as (parent, _, got):
        result = parent.run(training(strategy="scaffold", rounds=5, server_momentum=0.2))
    own = ~result.plan.shared
    best = np.mean([site.point(result.plan.size) for site in dealing["a"].values()], axis=0)[own]
    errors = [np.linalg.norm(got[site].state.weights[own] - best) for site in ("a0", "b0")]
    assert own.sum() == 16 * len(EXTRA)
    assert errors[0] < 0.3 * errors[1]


def test_no_sums_of_a_region_single_out_a_site_that_leaves(tmp_path, judge):  # noqa: F811
    dealing = dealt(Slow, 9, 3)
    with tiers_of(tmp_path, dealing, conditions=Conditions(cut_off={"a8": (2, 2)})) as (parent, within, _):
        region, top = within["a"].coordinator, parent.coordinator
        begin(parent, strategy="scaffold", hidden=(128,), rounds=6)
        for number in range(1, 7):
            judge[1].update(["a0"] if number == 3 else [])
            finish_round(parent)
        top.train(training(), Schedule())
        summed = [record.accepted for record in read_rounds(region.ledger.store.path)]
        assert summed[-1] == tuple(f"a{n}" for n in range(3, 9))  # the barred site took its group along
        sums = sums_of(within["a"], region.chain.run.plan.size)
        assert nearest(sums, [site.gradients[-1] for site in dealing["a"].values()]) < ORDINARY + 0.07
        # What the barred site added stays in the weights, so the region asks for fresh ones.
        begin(parent, earlier=top.continuation(), strategy="scaffold", hidden=(128,))
        assert not top.chain.run.plan.continued


def test_a_region_with_no_whole_group_left_can_restart_the_parent_once(tmp_path):
    conditions = Conditions(cut_off={"a0": (2, 99), "a1": (5, 99)})
    with tiers_of(tmp_path, dealt(Toy, 5, 3), Rules(defence="none", void_limit=2), conditions=conditions) as (
        parent,
        _,
        _,
    ):
        result = parent.run(training(rounds=5, absence_limit=1, strategy="scaffold"))
    assert [record.restart for record in result.rounds if record.restart] == ["a joins"]
    assert [record.round for record in result.rounds if not record.void] == [1, 2, 4, 5]
    assert read_rounds(tmp_path / "regions/a/ledger.sqlite")[3].accepted == ("a1", "a2", "a3", "a4")
    assert (result.stop, list(audit_all(tmp_path))) == ("void", ["a", "b"])


def test_a_region_keeps_its_cohort_while_the_parent_keeps_its_weights(tmp_path):
    with tiers_of(tmp_path, dealt(Toy, 9, 3)) as (parent, within, _):
        parent.run(training(rounds=1))
        silence(within["a"], "a0", lambda _: True)
        assert parent.coordinator.train(
            training(rounds=1), Schedule(), parent.coordinator.continuation()
        ).plan.continued
        assert read_rounds(tmp_path / "regions/a/ledger.sqlite")[-1].accepted == tuple(
            f"a{n}" for n in range(3, 9)
        )
        revoked = within["a"].sites["a0"].identity.public
        within["a"].coordinator.amend(approved(within["a"], "revoke", revoked))
        assert not parent.coordinator.train(
            training(rounds=1), Schedule(), parent.coordinator.continuation()
        ).plan.continued
        assert len(read_rounds(tmp_path / "regions/a/ledger.sqlite")[-1].accepted) == 8


def test_keepers_and_sites_refuse_weights_that_the_parent_did_not_sign(tmp_path):
    with tiers_of(tmp_path, dealt(Toy, 3, 3)) as (parent, within, _):
        top, region = parent.coordinator, within["a"].coordinator

        def relay(state=None):
            snapshot = top.chain.run.snapshot
            entry = entries.Relay(parent=top.ledger.prove(0).model_dump_json())
            return entry, regions.pack(snapshot.plan, state or snapshot.state, with_plan=True)

        begin(parent, rounds=4)
        old = relay()
        finish_round(parent)
        made_up = replace(top.chain.run.snapshot.state, weights=np.zeros(top.chain.run.plan.size, np.float32))
        proof = top.ledger.prove(0)
        forged = proof.model_copy(
            update={"head": proof.head.replace(top.chain.run.snapshot.digest, digest(made_up.to_bytes()))}
        )
        own = entries.Relay(parent=region.ledger.prove(0).model_dump_json())
        for (entry, data), reason in (
            (relay(made_up), "not those that the parent cosigned"),
            ((entries.Relay(parent=forged.model_dump_json()), relay(made_up)[1]), "proof|inclu|tree"),
            ((own, old[1]), "another federation"),
            (old, "no later than the last"),
        ):
            for ledger in (region.ledger, within["a"].keepers["keeper-core"].ledger):
                region.keeper_client.inform()
                with pytest.raises(Refused, match=reason):
                    ledger.draft(entry, data)

        # The parent asks again about the same model, which must not be summed a second time.
        silence(parent, "b", lambda _: True)
        assert finish_round(parent).void
        with pytest.raises(Refused, match="answered this model already"):
            region.ledger.draft(*relay())


def test_a_site_refuses_made_up_weights_even_if_all_its_keepers_sign(tmp_path, monkeypatch):
    take_over = regions.take_over

    def with_dead_weights(run, own, proof, head, plan, state):
        return take_over(run, own, proof, head, plan, replace(state, weights=0 * state.weights))

    with tiers_of(tmp_path, dealing := dealt(Toy, 3, 3)) as (parent, _, _):
        begin(parent)
        monkeypatch.setattr(regions, "take_over", with_dead_weights)
        assert "the weights are not the parent's" in finish_round(parent).refused["a"]
    assert not any(site.trained for site in everyone(dealing).values())


def test_a_region_trains_only_with_the_settings_that_its_own_keepers_approved(tmp_path):
    with tiers_of(tmp_path, dealt(Toy, 3, 3)) as (parent, within, _):
        within["a"].coordinator.approvals = lambda _: ()
        with pytest.raises(FedidsError, match="a: to change the training's settings takes the approval of 3"):
            begin(parent)


def test_the_parent_sees_the_most_that_a_site_has_spent_and_stops_with_the_budget(tmp_path):
    dealing = dealt(Toy, 3, 3, cost=0.25)
    dealing["a"]["a0"].cost = 0.2
    with tiers_of(tmp_path, dealing) as (parent, _, got):
        result = parent.run(training(rounds=5, epsilon=0.5))
    assert ([record.epsilon for record in result.rounds], result.stop) == ([0.25, 0.5], "budget")
    assert len(got) == 6
    assert audit_all(tmp_path)["a"].chain.spent == pytest.approx({"a0": 0.4, "a1": 0.5, "a2": 0.5})


def test_sites_and_regions_are_never_summed_together(tmp_path):
    with (
        federate(toys(3), tmp_path, Rules(regions=True)) as federation,
        pytest.raises(FedidsError, match="members are regions; join one of those"),
    ):
        begin(federation)


@pytest.mark.parametrize(
    ("parent", "own", "reason"),
    [
        ({"regions": False}, {}, "needs `regions = true`"),
        ({}, {"regions": True}, "only two tiers"),
        ({"secure": False}, {}, "needs a parent with it"),
        ({"defence": "none"}, {}, "needs a parent with one"),
        ({"outside_models": True}, {}, "must allow them too"),
    ],
)
def test_a_parent_may_not_guard_less_than_its_region(parent, own, reason):
    with pytest.raises(Refused, match=reason):
        Rules(**own).check_parent(Rules(**{"regions": True} | parent))


def test_a_run_resumes_after_a_crash_at_any_of_a_regions_blocks(tmp_path, monkeypatch):
    settings, agree, crashed = training(strategy="scaffold", scaling="standard"), Ledger.agree, set()
    with tiers_of(tmp_path / "whole", dealt(Bowl, 3, 3)) as (parent, _, _):
        wanted = parent.run(settings)

    def crash_once(ledger, note):
        if ledger.store.path.parent.name == "a" and len(ledger) not in crashed:
            crashed.add(len(ledger))
            raise KeyboardInterrupt
        agree(ledger, note)

    monkeypatch.setattr(Ledger, "agree", crash_once)
    result = None
    while result is None:
        with suppress(KeyboardInterrupt), tiers_of(tmp_path / "run", dealt(Bowl, 3, 3)) as (parent, _, _):
            result = parent.run(settings)
    assert len(crashed) == 16
    assert (result.state.weights == wanted.state.weights).all()

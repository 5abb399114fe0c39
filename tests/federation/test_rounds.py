import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedids.core.errors import FedidsError
from fedids.federation.embedded import federate
from fedids.federation.transports.inprocess import Conditions
from fedids.learning.rounds import start
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.secagg import ring
from tests.federation.rig import (
    UNSCREENED,
    assert_moved_by,
    begin,
    finish_round,
    silence,
    ungroup,
    weights_of,
)
from tests.federation.toy import COMMON, EXTRA, Toy, toys, training

ROWS = {"site0": 100, "site1": 120, "site2": 150, "site3": 200, "site4": 250, "site5": 256}


@pytest.fixture
def ungrouped(monkeypatch):
    ungroup(monkeypatch)


def run(folder, learners, rules=UNSCREENED, schedule=None, seed=0, conditions=None, **changes):
    with federate(learners, folder, rules, seed=seed, conditions=conditions) as federation:
        return federation.run(training(**changes), schedule)


@pytest.mark.slow
@pytest.mark.usefixtures("ungrouped")
def test_the_unmasked_sum_is_the_plain_sum_for_any_dropout_pattern(tmp_path):
    learners, absent = {site: Toy(site, rows) for site, rows in ROWS.items()}, {}
    rules = Rules(defence="none", void_limit=1000)
    with federate(learners, tmp_path, rules, seed=0) as federation:
        begin(federation, rounds=1000)
        for site in ROWS:
            for heard in (False, True):
                silence(federation, site, lambda _, s=site, h=heard: absent.get(s) == h, heard)

        @settings(max_examples=25)
        @example({})
        @example(dict.fromkeys(ROWS, True))
        @given(st.dictionaries(st.sampled_from(sorted(ROWS)), st.booleans(), max_size=3))
        def check(pattern):
            """Each site in the pattern drops out before it trains or, if True, after."""
            absent.clear()
            absent.update(pattern)
            for learner in learners.values():  # or the updates would shrink to nothing
                learner.target += 1
            present = sorted(ROWS.keys() - pattern)
            before, record = weights_of(federation), finish_round(federation)
            if len(present) <= len(ROWS) / 2:
                assert record.void
                assert np.array_equal(weights_of(federation), before)
            else:
                assert list(record.accepted) == present
                assert (record.rows, record.accuracy) == (10 * len(present), 0.9)
                updates = [learners[site].updates[-1] for site in present]
                assert_moved_by(before, weights_of(federation), updates, [ROWS[site] for site in present])

        check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "number", "rounds_with_it"),
    [
        ("Invite", 0, []),
        ("Train", 0, [1, 2]),
        ("Train", 1, [3, 4]),
        ("Train", 2, [1]),
        ("Account", 2, [1, 2]),
        ("Announce", 2, [1, 2]),
        ("Finish", 2, [1, 2]),
    ],
)
@pytest.mark.parametrize("heard", [False, True], ids=["request lost", "answer lost"])
def test_a_site_may_drop_out_at_any_step(tmp_path, kind, number, rounds_with_it, heard):
    down = [True]
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        silence(
            federation, "site3", lambda asked: down and (asked.kind, asked.round) == (kind, number), heard
        )
        result = federation.run(training(strategy="scaffold"))
        down.clear()
        assert federation.coordinator.deliver() == []
    assert result.usable
    assert not any(record.void and not record.restart for record in result.rounds)
    assert [record.round for record in result.rounds if "site3" in record.accepted] == rounds_with_it


def test_a_site_that_leaves_once_its_update_is_in_is_still_summed(tmp_path):
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation)
        federation.coordinator.step()
        for site in federation.sites:
            del federation.transport.parties[site]
        assert len(finish_round(federation).accepted) == 3


@pytest.mark.slow
def test_the_same_seed_gives_the_same_model_under_other_keys_and_without_masks(tmp_path):
    def weights(name, rules, seed=0):
        result = run(tmp_path / name, toys(4), rules, seed=seed, strategy="scaffold")
        assert [len(record.accepted) for record in result.rounds] == [4, 4]
        return result.state.weights.tobytes()

    first = weights("first", Rules())
    assert weights("again", Rules()) == first
    assert weights("plain", Rules(secure=False)) == first
    assert weights("other", Rules(), seed=1) != first
    assert weights("drawn", Rules(), seed=None) != weights("drawn again", Rules(), seed=None)


def test_secrets_do_not_come_from_the_seed(tmp_path):
    sent = []
    for name in ("first", "again"):
        with federate(toys(3), tmp_path / name, UNSCREENED, seed=0) as federation:
            begin(federation)
            upload = federation.coordinator.collector.collect().answers.messages["site0"]
            sent.append(ring.signed(ring.unpack(upload.attachments[0])))
    assert (sent[0] != sent[1]).all()
    assert np.abs(sent[0]).mean() == pytest.approx(2**46, rel=0.2)  # spread over the whole ring


@pytest.mark.parametrize("count", [1, 2])
def test_fewer_than_three_sites_need_no_secure(tmp_path, count):
    with pytest.raises(FedidsError, match=f"at least 3 sites .* and has {count}.*--no-secure"):
        run(tmp_path, toys(count))
    assert not list(tmp_path.iterdir())
    assert run(tmp_path, toys(count), Rules(secure=False)).usable


def test_a_site_without_rows_does_not_count_towards_three(tmp_path):
    with pytest.raises(FedidsError, match="--no-secure"):
        run(tmp_path, toys(2) | {"empty": Toy("empty", rows=0)})


@pytest.mark.parametrize(
    "rules", [{"smallest_cohort": 2}, {"quorum": 0.2}, {"weight_ratio": 1000}, {"defence": "krum"}]
)
def test_rules_that_would_expose_a_site_need_no_secure(rules):
    with pytest.raises(ValueError, match="--no-secure"):
        Rules(**rules)
    assert not Rules(secure=False, **rules).secure


def test_a_claimed_row_count_is_capped(tmp_path):
    learners = toys(4) | {"boaster": Toy("boaster", rows=10**30)}
    result = run(tmp_path, learners, rounds=1)
    updates = [learner.updates[0] for learner in learners.values()]
    assert_moved_by(start(result.plan, 0).weights, result.state.weights, updates, [1, 1, 1, 1, 4])


@pytest.mark.usefixtures("ungrouped")
def test_a_round_closes_at_its_deadline_without_the_slow(tmp_path):
    slow = Conditions(seconds={"site0": 100, "site1": 11})
    result = run(tmp_path, toys(5), schedule=Schedule(deadline=10), conditions=slow)
    assert [record.accepted for record in result.rounds] == [("site2", "site3", "site4")] * 2
    assert [record.clock for record in result.rounds] == [10, 20]


def test_a_round_needs_most_of_its_sample_and_void_rounds_end_the_training(tmp_path):
    slow = Conditions(seconds=dict.fromkeys(("site0", "site1", "site2"), 100))
    rules = Rules(defence="none", void_limit=2)
    result = run(tmp_path, toys(6), rules, Schedule(deadline=10), conditions=slow, rounds=9)
    reason = "3 of the 4 updates needed came in (site0, site1, site2: no answer)"
    assert [record.void for record in result.rounds] == [reason] * 2
    assert (result.stop, result.usable, result.state.round) == ("void", False, 0)
    assert reason in result.message
    verify(tmp_path)


def test_a_round_is_void_where_too_few_sites_would_remain(tmp_path):
    learners = toys(3)
    with federate(learners, tmp_path, seed=0) as federation:
        begin(federation)
        learners["site2"].scale = 1e6
        before, record = weights_of(federation), finish_round(federation)
        assert "too few sites to exclude any: 2 of the 3 needed would remain (site2: " in record.void
        assert np.array_equal(weights_of(federation), before)
        learners["site2"].scale = 1
        assert finish_round(federation).void is None
    assert [learner.settled for learner in learners.values()] == [[[0.0, 0]]] * 3


@pytest.mark.slow
@pytest.mark.usefixtures("ungrouped")
def test_the_sample_follows_the_seed(tmp_path):
    def samples(name):
        result = run(tmp_path / name, toys(8), schedule=Schedule(sample=0.5), rounds=3)
        return [record.accepted for record in result.rounds]

    first = samples("first")
    assert first == samples("again")
    assert {len(sample) for sample in first} == {4}
    assert len(set(first)) > 1


@pytest.mark.usefixtures("ungrouped")
def test_asynchronous_rounds_sum_a_stale_update_at_a_lower_weight(tmp_path):
    learners, slow = toys(4), Conditions(seconds={"site3": 4})
    with federate(learners, tmp_path, UNSCREENED, seed=0, conditions=slow) as federation:
        begin(federation, Schedule(buffer=3), rounds=4)
        assert [len(finish_round(federation).accepted) for _ in range(3)] == [3, 3, 3]
        before, record = weights_of(federation), finish_round(federation)
        assert (len(record.accepted), record.clock, len(learners["site3"].updates)) == (4, 4, 1)
        updates = [learner.updates[-1] for learner in learners.values()]
        assert_moved_by(before, weights_of(federation), updates, [1, 1, 1, 0.5])
    verify(tmp_path)


@pytest.mark.usefixtures("ungrouped")
def test_an_update_past_the_staleness_limit_is_refused(tmp_path):
    rules, slow = Rules(defence="none", staleness_limit=1), Conditions(seconds={"site3": 2.5})
    result = run(tmp_path, toys(4), rules, Schedule(buffer=3), conditions=slow, rounds=3)
    assert result.rounds[2].refused == {"site3": "site3's update is from round 1, which has closed"}
    assert not any("site3" in record.accepted or record.void for record in result.rounds)


@pytest.mark.slow
def test_the_default_strategy_and_defence_learn_asynchronously_while_sites_fail(tmp_path):
    flaky = Conditions(seconds={"site0": 2.5, "site1": 1.5}, failure=0.2)
    result = run(
        tmp_path, toys(7), Rules(), Schedule(buffer=5), conditions=flaky, strategy="scaffold", rounds=6
    )
    losses = [record.loss for record in result.rounds if not record.void]
    assert result.usable
    assert losses[-1] < losses[0] / 4


@pytest.mark.usefixtures("ungrouped")
def test_a_block_of_weights_is_unmasked_only_if_three_accepted_sites_hold_it(tmp_path):
    learners = toys(5) | toys(3, features=COMMON + EXTRA)
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation)
        block, before = federation.coordinator.chain.run.plan.blocks[1].indices, weights_of(federation)
        finish_round(federation)
        after = weights_of(federation)
        assert_moved_by(
            before[block], after[block], [learners[f"site{n}"].updates[0][block] for n in range(3)]
        )
        del federation.transport.parties["site0"]
        assert len(finish_round(federation).accepted) == 4
        ledger = federation.coordinator.ledger
        total = ring.unpack(ledger.agreed_block(len(ledger) - 1).data)
        first = len(after) - len(block)
        assert total[:first].any()
        assert not total[first : len(after)].any()


def test_statistics_are_summed_exactly(tmp_path):
    result = run(tmp_path, toys(3), scaling="standard", rounds=1)
    assert set(result.plan.sums) == {3.0}


def test_a_robust_rule_runs_in_plain_rounds(tmp_path):
    learners = toys(3)
    result = run(tmp_path, learners, Rules(secure=False, defence="median"), rounds=1)
    median = np.median([learner.updates[0] for learner in learners.values()], axis=0)
    assert_moved_by(start(result.plan, 0).weights, result.state.weights, [median])
    verify(tmp_path)


def test_a_training_stops_when_the_loss_settles(tmp_path):
    result = run(tmp_path, toys(3), schedule=Schedule(tolerance=0.005), rounds=20)
    changes = np.abs(np.diff([record.loss for record in result.rounds]))
    assert (result.stop, result.usable) == ("tolerance", True)
    assert changes[-1] < 0.005 <= changes[:-1].min()


def test_an_update_that_is_not_finite_never_leaves_its_site(tmp_path):
    result = run(tmp_path, toys(3) | {"broken": Toy("broken", scale=np.nan)}, rounds=1)
    assert "not finite" in result.rounds[0].refused["broken"]
    assert np.isfinite(result.state.weights).all()

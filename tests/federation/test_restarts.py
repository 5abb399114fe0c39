"""Every party starts again from its folder, and a site's privacy budget with it."""

import pytest

from fedids.core.errors import FedidsError
from fedids.federation.embedded import federate
from fedids.federation.messages import kind_of, peek
from fedids.federation.policy import Policy
from fedids.federation.site import Site
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.entries import Upload
from tests.federation.rig import UNSCREENED, begin, finish_round, meddle, rewrite, silence
from tests.federation.toy import Toy, toys, training


class Killed(Exception):
    pass


@pytest.mark.slow
def test_a_run_that_is_killed_after_every_exchange_ends_with_the_same_model(tmp_path):
    """The parties have acted each time, and the coordinator never hears of it."""
    settings, seen = training(strategy="scaffold", scaling="standard"), set()
    with federate(toys(3), tmp_path / "whole", UNSCREENED, seed=0) as federation:
        expected = federation.run(settings)

    result = None
    while result is None:
        learners = toys(3)
        with federate(learners, tmp_path / "killed", UNSCREENED, seed=0) as federation:

            def exchange(
                requests, timeout, real=federation.transport.exchange, ledger=federation.coordinator.ledger
            ):
                answers, moment = (
                    real(requests, timeout),
                    (len(ledger), kind_of(next(iter(requests.values())))),
                )
                if moment not in seen:
                    seen.add(moment)
                    raise Killed
                return answers

            federation.transport.exchange = exchange
            try:
                result = federation.run(settings)
            except Killed:
                continue
    assert len(seen) >= 30
    assert result.state.to_bytes() == expected.state.to_bytes()
    assert [learner.trained for learner in learners.values()] == [2, 2, 2]
    verify(tmp_path / "killed")


def test_the_budget_is_on_disk_before_the_update_leaves_and_a_restart_resends_it(tmp_path):
    restarted = []
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:

        def restart(request, handle):
            answer, learner = handle(request), Toy("site0")
            site = Site(tmp_path / "parties/site0", federation.charter, learner)
            restarted.append((learner.spent(), site.handle(request) == answer, learner.updates))
            assert peek(answer).read(Upload).spent == 0.1
            return answer

        begin(federation, epsilon=1.0)
        meddle(federation, "site0", restart)
        finish_round(federation)
    assert restarted == [(0.1, True, [])]


def test_a_spent_budget_survives_a_restart_and_stops_the_site(tmp_path):
    def learners():
        return toys(4, cost=0.25) | {"site0": Toy("site0", cost=0.5)}

    with federate(learners(), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation, epsilon=1.0, rounds=9)
        assert [finish_round(federation).epsilon for _ in range(2)] == [0.5, 1.0]
    fresh = learners()
    with federate(fresh, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training())
    assert fresh["site0"].updates == []
    assert [record.refused for record in result.rounds[2:]] == [{"site0": "its privacy budget is spent"}] * 2
    assert (result.stop, result.usable, result.epsilon) == ("budget", True, 1.0)
    assert verify(tmp_path).chain.run.spent == dict.fromkeys(fresh, 1.0)


def test_an_update_that_was_lost_has_still_spent_budget(tmp_path):
    with federate(toys(3) | {"lost": Toy("lost", cost=0.5)}, tmp_path, UNSCREENED, seed=0) as federation:
        silence(federation, "lost", lambda asked: asked.kind == "Train", heard=True)
        begin(federation, epsilon=1.0, rounds=1)
        assert finish_round(federation).epsilon == 0.1
        restarting = federation.transport.parties.pop("lost")

        def wait_for_it(wait):
            federation.transport.parties["lost"] = restarting
            return wait.attempts == 1

        federation.coordinator.link.retry = wait_for_it
        assert federation.run(training()).epsilon == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("claim", "reason"), [(1.1, "more than epsilon 1"), (0.05, "less privacy spent"), (None, "did not say")]
)
def test_the_ledger_refuses_a_budget_that_is_overrun_or_forgotten(tmp_path, claim, reason):
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation, epsilon=1.0)
        finish_round(federation)
        rewrite(
            federation, "site0", Upload, lambda body, rest: (body.model_copy(update={"spent": claim}), rest)
        )
        assert reason in finish_round(federation).refused["site0"]


@pytest.mark.slow
def test_a_site_that_lost_its_state_does_not_get_its_budget_back(tmp_path):
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        for _ in range(2):
            federation.coordinator.train(training(epsilon=1.0), Schedule())
    (tmp_path / "parties/site0/site.state").unlink()
    with (
        pytest.raises(FedidsError, match=r"site\.state is missing"),
        federate(toys(4), tmp_path, UNSCREENED, seed=0),
    ):
        pass
    (tmp_path / "parties/site0/privacy.spent").unlink()
    with federate(toys(4), tmp_path, UNSCREENED, seed=0) as federation:
        assert "site0 has forgotten privacy" in federation.coordinator.begin(
            training(epsilon=1.0), Schedule()
        )
        assert "site0" not in federation.coordinator.chain.run.plan.sites


def test_a_private_training_goes_on_only_from_a_private_model(tmp_path):
    private = training(epsilon=1.0, rounds=1)
    with federate(toys(3), tmp_path, Rules(defence="none", outside_models=True), seed=0) as federation:
        coordinator = federation.coordinator
        coordinator.train(training(rounds=1), Schedule())
        exposed = coordinator.continuation()
        for _ in range(2):
            with pytest.raises(FedidsError, match="epsilon would not cover"):
                coordinator.begin(private, Schedule(), exposed)
            coordinator.train(private, Schedule())
        assert coordinator.train(private, Schedule(), coordinator.continuation()).usable


def test_a_training_without_privacy_reports_no_epsilon_from_an_earlier_one(tmp_path):
    learners = toys(3)
    for learner in learners.values():
        learner.spent = lambda: 0.7
    with federate(learners, tmp_path, UNSCREENED, seed=0) as federation:
        result = federation.run(training(rounds=1))
    assert (result.epsilon, result.rounds[0].epsilon) == (None, None)


def test_a_federation_and_a_site_can_each_insist_on_privacy(tmp_path):
    with federate(toys(4), tmp_path, Rules(epsilon_limit=3), seed=0) as federation:
        for epsilon in (None, 4.0):
            with pytest.raises(FedidsError, match="an epsilon of at most 3"):
                federation.coordinator.begin(training(epsilon=epsilon), Schedule())
        strict = Site(tmp_path / "parties/site0", federation.charter, Toy("site0"), Policy(epsilon=1))
        federation.transport.parties["site0"] = strict
        begin(federation, epsilon=2.0)
        assert federation.coordinator.chain.run.plan.sites == ("site1", "site2", "site3")
        assert strict.learner.budget is None


@pytest.mark.slow
def test_damaged_copies_are_fetched_again_but_a_damaged_budget_stops_the_site(tmp_path):
    with federate(toys(3), tmp_path, UNSCREENED, seed=0, durable=True) as federation:
        begin(federation)
        federation.coordinator.step()
    for copy in ("site0/plan.json", "coordinator/uploads"):
        (tmp_path / "parties" / copy).write_bytes(b"{ half")
    with federate(toys(3), tmp_path, UNSCREENED, seed=0, durable=True) as federation:
        assert [len(record.accepted) for record in federation.run(training()).rounds] == [3, 3]
    (tmp_path / "parties/site0/site.state").write_bytes(b"")
    with (
        pytest.raises(FedidsError, match=r"site\.state is damaged"),
        federate(toys(3), tmp_path, UNSCREENED, seed=0),
    ):
        pass


def test_a_folder_is_not_resumed_under_other_rules(tmp_path):
    with federate(toys(3), tmp_path, seed=0):
        pass
    with (
        pytest.raises(FedidsError, match="other parties, rules or seed"),
        federate(toys(3), tmp_path, seed=1),
    ):
        pass

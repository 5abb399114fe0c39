"""Judgements and investigations, among sites whose opinions are scripted."""

from itertools import combinations, permutations

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.federation import messages
from fedids.federation.embedded import federate
from fedids.federation.policy import Policy
from fedids.learning.learner import Judgement
from fedids.learning.plan.planning import Schema, make_plan
from fedids.ledger import entries
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.contracts import investigations
from fedids.models.file import save_model
from tests.federation.rig import rewrite, silence
from tests.federation.test_offers import Scripted
from tests.federation.test_regions import audit_all, dealt, everyone, tiers_of
from tests.federation.toy import COMMON, Toy, toys, training
from tests.ledger.test_pruning import prune_all

pytestmark = pytest.mark.slow

SETTINGS = training(rounds=1, strategy="fedavg")


class Opinionated(Toy):
    """It objects to every model that one of the `disliked` sites has trained."""

    disliked = frozenset()

    def judge(self, plan, state):
        if not state.candidates:
            return Judgement("no" if self.disliked else "")
        lacks = dict(enumerate(investigations.left_out(plan, self.seed()), 1))
        return Judgement("", tuple(n for n in state.candidates if self.disliked - set(lacks[n])), ())


def opinionated(count, objectors=0, disliked=("site0",)):
    """The last sites are the objectors."""
    learners = {f"site{n}": Opinionated(f"site{n}") for n in range(count)}
    for learner in list(learners.values())[count - objectors :]:
        learner.disliked = frozenset(disliked)
    return learners


@pytest.fixture
def found(tmp_path, request):
    def federation_of(learners, rules=None):
        founding = federate(learners, tmp_path, rules, seed=0)
        federation = founding.__enter__()
        request.addfinalizer(lambda: founding.__exit__(None, None, None))
        for learner in learners.values():
            learner.seed = lambda: federation.coordinator.chain.run.seed
        return federation

    return federation_of


def train(federation, **more):
    return federation.coordinator.train(SETTINGS, Schedule(), **more)


@pytest.mark.parametrize(
    ("sites", "objectors", "usable"), [(4, 1, True), (4, 2, False), (21, 2, True), (21, 3, False)]
)
def test_two_objections_or_a_tenth_withhold_the_model(found, sites, objectors, usable):
    federation = found(opinionated(sites, objectors))
    result = train(federation)
    assert (result.usable, len(result.judged.objecting)) == (usable, objectors)
    assert {site._state.memory.delivered for site in federation.sites.values()} == {int(usable)}


def test_a_site_that_objects_is_told_to_keep_its_last_model(found):
    federation, kept = found(opinionated(4, 1)), {}
    for name, site in federation.sites.items():
        site._on_model = lambda delivery, name=name: kept.update({name: bool(delivery.judgement.objection)})
    train(federation)
    assert kept == {"site0": False, "site1": False, "site2": False, "site3": True}


def test_the_coordinator_gains_nothing_by_dropping_an_objection(found):
    federation = found(opinionated(5, 2))
    silence(federation, "site4", lambda statement: statement.kind == "Account")
    result = train(federation)
    assert (result.usable, result.stop, result.judged.silent) == (False, "unjudged", ("site4",))


def test_a_judgement_of_another_model_does_not_count(found):
    federation = found(opinionated(4))
    for site in ("site0", "site1"):
        rewrite(
            federation, site, entries.Spent, lambda said, _: (said.model_copy(update={"model": "0" * 64}), [])
        )
    assert train(federation).stop == "unjudged"


def test_three_sites_withhold_the_model_and_cannot_investigate(found):
    federation = found(opinionated(3, 2))
    assert not federation.run(SETTINGS).usable
    with pytest.raises(Refused, match="it takes 4 sites"):
        federation.coordinator.investigation()


def test_an_investigation_needs_an_objection_the_keepers_and_its_time(found, tmp_path):
    learners = opinionated(5)
    federation = found(learners)
    coordinator = federation.coordinator
    train(federation)
    with pytest.raises(Refused, match="no site has objected"):
        coordinator.investigation()
    learners["site4"].disliked = frozenset({"site0"})
    train(federation)
    leave = coordinator.investigation()
    with pytest.raises(Refused, match="takes the approval of 3 keepers"):
        train(federation, investigation=leave.model_copy(update={"approvals": leave.approvals[:2]}))
    assert len(train(federation, investigation=leave).state.candidates) == 5
    train(federation)
    with pytest.raises(Refused, match="of another training"):
        train(federation, investigation=leave)
    with pytest.raises(Refused, match="less than 7 days"):
        coordinator.investigation()
    assert not verify(tmp_path).not_rerun


def test_a_pruned_ledger_keeps_an_investigation_s_result_and_its_time(tmp_path):
    learners = opinionated(4, 2)
    with federate(learners, tmp_path, None, seed=0) as federation:
        for learner in learners.values():
            learner.seed = lambda: federation.coordinator.chain.run.seed
        save_model(federation.run(SETTINGS).model, tmp_path / "model.safetensors")
        train(federation)
    prune_all(tmp_path)
    audit = verify(tmp_path)
    assert audit.not_rerun
    assert audit.model_block
    with federate(learners, tmp_path, None, seed=0) as federation:
        assert train(federation).stop == "worse"
        with pytest.raises(Refused, match="less than 7 days"):
            federation.coordinator.investigation()


def test_a_site_that_allows_no_investigation_takes_no_part_in_one(found):
    learners = opinionated(6, 2)
    federation = found(learners)
    federation.sites["site1"]._policy = Policy(investigations=False)
    result = federation.run(SETTINGS)
    assert (len(result.state.candidates), learners["site1"].trained) == (5, 1)


@pytest.mark.parametrize(("sites", "barred"), [(4, ("site0",)), (5, ())])
def test_a_suspect_is_barred_only_where_no_two_sites_can_be_in_league(found, sites, barred):
    federation = found(opinionated(sites, sites - 1))
    result = federation.run(SETTINGS)
    assert (result.usable, result.judged.suspect, result.head.review.barred) == (True, "site0", barred)
    assert federation.coordinator.continuation() is None
    assert ("site0" in train(federation).plan.rows) == (not barred)


def test_one_site_s_word_makes_no_suspect(found):
    assert found(opinionated(4, 1)).run(SETTINGS).judged.suspect is None


def test_nobody_is_a_suspect_if_the_coordinator_dropped_an_update(found):
    federation = found(opinionated(5, 4))
    silence(federation, "site1", lambda statement: statement.kind == "Train" and statement.round == 6)
    result = federation.run(training(rounds=2, strategy="scaffold"))
    assert (len(result.state.candidates), result.judged.suspect) == (5, None)


def test_each_candidate_has_its_own_first_weights(found):
    learners, starts = opinionated(4, 2), []
    learners["site3"].train = lambda plan, state, train=learners["site3"].train: (
        starts.append(state.weights) or train(plan, state)
    )
    found(learners).run(SETTINGS)
    assert len(starts) == 4
    assert all(abs(np.corrcoef(one, other)[0, 1]) < 0.3 for one, other in combinations(starts, 2))


@pytest.mark.parametrize("count", [4, 6, 7, 10, 23, 300])
def test_an_investigation_is_about_five_trainings_and_each_site_is_absent_from_one(count):
    plan = make_plan(SETTINGS, {f"s{n}": Schema(features=COMMON, rows=100) for n in range(count)}, 3)
    absent = [set(sites) for sites in investigations.left_out(plan, count)]
    assert sum(count - len(sites) for sites in absent) <= 5 * count
    assert set().union(*absent) == set(plan.sites)
    assert count - max(map(len, absent)) >= 3
    if count <= 10:  # whoever poisons, what any other site knows is in a clean candidate
        assert all(
            any(a in sites and b not in sites for sites in absent) for a, b in permutations(plan.sites, 2)
        )


def test_the_coordinator_cannot_train_a_chosen_few(found):
    federation = found(toys(9))
    for number in range(4, 9):
        del federation.transport.parties[f"site{number}"]
    with pytest.raises(FedidsError, match="training needs 5 sites"):
        train(federation)
    coordinator = federation.coordinator
    coordinator.invite = lambda settings, **_: (
        tuple(
            answer.signed
            for answer in coordinator.collector.ask_all(
                "Invite", lambda _, proof: messages.Invite(proof=proof, settings=settings), lambda _: True
            ).messages.values()
        ),
        "",
    )
    with pytest.raises(Refused, match="4 of the 9 sites would train"):
        train(federation)


@pytest.mark.parametrize(("then", "stop"), [(980, "rounds"), (500, "worse")])
def test_fedavg_offers_its_best_round_and_delivers_it_only_if_the_sites_accept_it(
    found, tmp_path, then, stop
):
    class Swinging(Scripted):
        def judge(self, plan, state):
            return Judgement("no" if then < 900 else "")

    def counts(done):
        return 1000, 100, [500, 980, 900, 800][done]

    coordinator = found({f"site{n}": Swinging(f"site{n}", counts) for n in range(3)}).coordinator
    result = coordinator.train(training(rounds=3), Schedule())
    assert (result.stop, result.usable, result.state.round) == (stop, stop == "rounds", 1)
    assert coordinator.continuation() is None
    assert not verify(tmp_path).not_rerun


def test_regions_are_investigated_by_their_parent(tmp_path):
    dealing = dealt(Toy, 3, 3, 3)
    with tiers_of(tmp_path, dealing, Rules(defence="ensemble")) as (parent, _, got):
        result = parent.run(training(rounds=2))
    assert sorted(result.left_out.values()) == [("a",), ("b",), ("c",)]
    assert {site.trained for site in everyone(dealing).values()} == {4}
    assert [sorted(delivery.state.candidates) for delivery in got.values()] == [[1, 2, 3]] * 9
    assert list(audit_all(tmp_path)) == ["a", "b", "c"]


def test_objections_in_two_regions_withhold_the_model_from_all(tmp_path):
    dealing = dealt(Opinionated, 3, 3)
    for sites in dealing.values():
        min(sites.values(), key=lambda site: site.name).disliked = frozenset("a")
    with tiers_of(tmp_path, dealing, Rules()) as (parent, _, got):
        assert (parent.run(training(rounds=1)).stop, got) == ("worse", {})

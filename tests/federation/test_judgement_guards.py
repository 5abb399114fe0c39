"""What a dishonest coordinator, or two sites in league, might do with judgements and investigations."""

from dataclasses import replace

import numpy as np
import pytest

from fedids.core.records import Refused
from fedids.federation import messages
from fedids.federation.embedded import federate, home_of
from fedids.federation.policy import Policy
from fedids.ledger import entries
from fedids.ledger.audit import PRUNED, verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.describe import describe_audit
from fedids.ledger.pruning import prune
from fedids.models.file import save_model
from tests.federation.rig import begin, finish_round, silence
from tests.federation.test_investigations import SETTINGS, Opinionated, found, opinionated, train  # noqa: F401
from tests.federation.test_regions import dealt, everyone, tiers_of
from tests.federation.toy import training

pytestmark = pytest.mark.slow

# ruff: noqa: F811


def accounts_of(coordinator):
    answers = coordinator.collector.ask_all(
        "Account", lambda _, proof: messages.Account(proof=proof), lambda _: True, with_model=True
    )
    return tuple(answer.signed for answer in answers.messages.values())


def test_an_answer_from_before_the_training_stopped_is_no_judgement(found):
    federation = found(opinionated(4, 4))
    coordinator = federation.coordinator
    begin(federation, rounds=2, strategy="fedavg")
    finish_round(federation)
    early = accounts_of(coordinator)
    coordinator.keeper_client.agree(entries.Void(reason="so that this round's model is the last"))
    coordinator.keeper_client.agree(entries.Closing(spent=early))
    result = coordinator.result()
    assert (len(early), result.usable, result.stop) == (4, False, "unjudged")


def test_a_region_that_was_made_to_close_early_does_not_consent_for_its_sites(tmp_path):
    dealing = dealt(Opinionated, 3, 3)
    for site in everyone(dealing).values():
        site.disliked = frozenset("a")
    with tiers_of(tmp_path, dealing, Rules()) as (parent, _, got):
        coordinator = parent.coordinator
        begin(parent, rounds=1)
        coordinator.step()
        accounts_of(coordinator)
        result = coordinator.train(training(rounds=1), Schedule())
    assert (result.stop, got) == ("unjudged", {})


def test_half_of_the_judgements_do_not_deliver_an_investigation(found):
    federation = found(opinionated(4, 2))
    train(federation)
    for site in ("site2", "site3"):
        silence(federation, site, lambda statement: statement.kind == "Account")
    assert train(federation, investigation=federation.coordinator.investigation()).stop == "unjudged"


def test_two_of_five_sites_get_nobody_barred_when_an_honest_one_sits_the_investigation_out(found):
    federation = found(opinionated(5, 4))
    federation.sites["site4"]._policy = Policy(investigations=False)
    result = federation.run(SETTINGS)
    assert (result.judged.suspect, result.head.review.barred) == ("site0", ())


def test_no_region_is_barred_since_one_site_can_make_each_other_region_object(tmp_path):
    dealing = dealt(Opinionated, 3, 3, 3, 3)
    with tiers_of(tmp_path, dealing, Rules()) as (parent, _, _):
        for name, site in everyone(dealing).items():
            site.disliked = frozenset("a" if name in ("b0", "c0", "d0") else "")
            site.judge = lambda plan, state, site=site: Opinionated.judge(site, plan.parent_plan, state)
            site.seed = lambda: parent.coordinator.chain.run.seed
        result = parent.run(training(rounds=1))
    assert (result.judged.suspect, result.head.review.barred) == ("a", ())


def test_a_region_of_three_consenting_sites_joins_its_parents_investigation(tmp_path):
    with tiers_of(tmp_path, dealt(Opinionated, 4, 3, 3), Rules()) as (_, within, _):
        within["a"].sites["a0"]._policy = Policy(investigations=False)
        offers, _ = within["a"].coordinator.invite(SETTINGS, investigation=True)
    assert [offer.sender for offer in offers] == ["a1", "a2", "a3"]


def test_a_site_that_was_lured_into_an_investigation_neither_trains_nor_judges(found):
    learners = opinionated(6, 2)
    federation = found(learners)
    federation.sites["site5"]._policy = Policy(investigations=False)
    coordinator = federation.coordinator
    coordinator.invite = lambda settings, invite=coordinator.invite, **_: invite(settings)
    result = federation.run(SETTINGS)
    assert "site5" in result.plan.rows
    assert (learners["site5"].trained, result.judged.silent) == (1, ("site5",))


def test_the_audit_says_that_a_model_was_withheld(found, tmp_path):
    save_model(train(found(opinionated(4, 2))).model, tmp_path / "model.safetensors")
    assert "was withheld, and no site was given it" in describe_audit(verify(tmp_path))


@pytest.mark.parametrize("changed", [False, True])
def test_the_audit_says_that_a_file_admits_other_candidates_than_the_ledger(found, tmp_path, changed):
    model = found(opinionated(4, 2)).run(SETTINGS).model
    if changed:
        model = replace(model, ensemble=replace(model.ensemble, admitted=np.arange(4) == 1))
    save_model(model, tmp_path / "model.safetensors")
    said = describe_audit(verify(tmp_path))
    assert ("admits other candidates" in said, "withheld, and" in said) == (changed, False)


def test_a_pruned_investigation_still_ties_its_model_and_counts_against_the_next(tmp_path):
    learners, file = opinionated(5, 2), tmp_path / "union.safetensors"
    with federate(learners, tmp_path, seed=0) as federation:
        for learner in learners.values():
            learner.seed = lambda: federation.coordinator.chain.run.seed
        save_model(federation.run(SETTINGS).model, file)
        train(federation)
    assert prune(tmp_path / "ledger.sqlite").blocks == 2 * (1 + 5)
    keeper = home_of(tmp_path, "keeper-core")
    (keeper / "ledger.sqlite").unlink()
    with federate(learners, tmp_path, seed=0) as federation:
        train(federation)
        with pytest.raises(Refused, match="less than 7 days"):
            federation.coordinator.investigation()
    audit = verify(keeper, model=file, against=tmp_path)
    assert (list(audit.not_rerun), audit.model_warning, audit.chain.training) == ([PRUNED], "", 4)

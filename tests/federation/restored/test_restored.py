"""A party that comes back from an old backup catches up, and repeats nothing that it has forgotten."""

import shutil
import time
from contextlib import nullcontext

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.upkeep.backup import back_up
from fedids.deployment.upkeep.restore import restore
from fedids.federation import messages
from fedids.federation.embedded import federate
from fedids.federation.keeper_client import Stalled
from fedids.federation.messages import kind_of
from fedids.federation.restored.mark import MARK_FILE, read_mark
from fedids.federation.site_state import privacy_spent
from fedids.intelligence.exchange import oprf
from fedids.intelligence.exchange.evaluator import Evaluator
from fedids.intelligence.exchange.messages import Blinded, Evaluate, Evaluated, day_of
from fedids.learning.local.site_learner import LocalLearner
from fedids.learning.plan.site_data import SiteData
from fedids.ledger.audit import verify
from fedids.ledger.charter import Rules, Schedule
from fedids.ledger.entries import Void
from fedids.ledger.pruning import prune
from fedids.secagg.signed import Signed
from tests.federation.rig import UNSCREENED, begin, finish_round, meddle, silence
from tests.federation.toy import toys, training
from tests.learning.tables import table

RESTORED, SECOND, THIRD, CORRUPT = "keeper-core", "keeper-edge", "keeper-cable", "keeper-4"


def opened(home, keepers=3, learners=None, rules=UNSCREENED, **options):
    return federate(learners or toys(3), home, rules, seed=0, keepers=keepers, **options)


def save(home, *names):
    """Back these parties up. Returns what puts the backups in their places."""
    archives = {name: home / f"{name}-{time.monotonic_ns()}.tar.gz" for name in names}
    for name, archive in archives.items():
        role = next(role for role in ("coordinator", "keeper", "site") if name.startswith(role))
        (home / f"parties/{name}/{role}.toml").touch()
        if role == "coordinator":  # whose ledger lies apart in an embedded federation
            (home / "parties/coordinator/ledger.sqlite").symlink_to(home / "ledger.sqlite")
        back_up(home / "parties" / name, archive)

    def put_back(marked=True):
        for name, archive in archives.items():
            shutil.rmtree(folder := home / "parties" / name)
            with archive.open("rb") as stream:
                restore(stream, folder)
            if name == "coordinator":
                (folder / "ledger.sqlite").replace(home / "ledger.sqlite")
            if not marked:
                (folder / MARK_FILE).unlink()

    return put_back


def ask(federation, name, request):
    """The party's first answer, with no help from the coordinator."""
    return federation.transport.parties[name].handle(federation.coordinator.link.request(name, request))


@pytest.mark.slow
@pytest.mark.parametrize(("keepers", "names"), [(4, [RESTORED]), (3, ["site0", RESTORED, SECOND])])
def test_restored_parties_catch_up_in_the_middle_of_a_round_after_the_rest_pruned(tmp_path, keepers, names):
    with opened(tmp_path, keepers) as federation:
        put_back = save(tmp_path, *names)
        federation.run(training(rounds=1))
        begin(federation)
        federation.coordinator.step()
        for ledger in tmp_path.rglob("ledger.sqlite"):
            prune(ledger)
    put_back()
    with opened(tmp_path, keepers) as federation:
        assert [len(record.accepted) for record in federation.run(training()).rounds] == [3, 3]
        federation.transport.parties.pop(CORRUPT, None)  # so the restored one is needed again
        assert federation.coordinator.train(training(rounds=1), Schedule()).usable
    assert verify(tmp_path / "parties" / names[-1]).note == verify(tmp_path).note


@pytest.mark.slow
@pytest.mark.parametrize(("marked", "agreed"), [(True, True), (True, False), (False, True)])
def test_a_restored_keeper_does_not_sign_a_second_block_in_one_place(tmp_path, marked, agreed):
    """The coordinator and one keeper go back on purpose. Without the mark, that gives them a fork."""
    with opened(tmp_path, 4) as federation:
        begin(federation)
        federation.coordinator.keeper_client.inform()
        put_back, league = save(tmp_path, RESTORED), save(tmp_path, "coordinator", CORRUPT)
        for name in (THIRD,) if agreed else (THIRD, SECOND):
            del federation.transport.parties[name]
        with nullcontext() if agreed else pytest.raises(Stalled):
            federation.coordinator.keeper_client.agree(Void(reason="the first"))
        assert federation.keepers[RESTORED].ledger.promised
    put_back(marked)
    league(marked=False)
    with opened(tmp_path, 4) as federation:
        said = []
        meddle(federation, RESTORED, lambda request, handle: said.append(handle(request)) or said[-1])
        silence(federation, SECOND, lambda asked: asked.kind == "Propose")
        if marked:
            with pytest.raises(Stalled, match="keeper-core: it was restored from a backup"):
                federation.coordinator.keeper_client.agree(Void(reason="the second"))
        else:
            federation.coordinator.keeper_client.agree(Void(reason="the second"))
    assert ("Cosigned" in map(kind_of, said)) == (not marked)


def test_a_keeper_restored_into_an_old_round_neither_unmasks_nor_attests_on_old_confirmations(tmp_path):
    heard = []
    with opened(tmp_path, durable=True) as federation:
        begin(federation)
        for _ in range(2):
            federation.coordinator.step()
        federation.coordinator.keeper_client.inform()
        put_back, note = save(tmp_path, RESTORED), federation.coordinator.ledger.note
    put_back()
    with opened(tmp_path) as federation:
        meddle(federation, RESTORED, lambda request, handle: heard.append(request) or handle(request))
        federation.coordinator.keeper_client.ask(
            messages.Attest(note=note, challenges="0" * 64), messages.Attested
        )
    put_back()
    with opened(tmp_path) as federation:
        keeper = federation.keepers[RESTORED]
        assert [kind_of(keeper.handle(request)) for request in heard] == [
            "Restored",
            "Confirmed",
            "Declined",
            "Restored",
        ]
        assert kind_of(ask(federation, RESTORED, messages.Release(note=note))) == "Restored"


def test_a_restored_keeper_gives_no_quota_for_a_day_that_it_may_have_served(tmp_path):
    now = time.time()

    def evaluates(at):
        with opened(tmp_path, keeper_extensions=Evaluator(lambda: at).extensions) as federation:
            blinded = Blinded(day=day_of(at), points=(oprf.blind(bytes(32), "203.0.113.1"),), withheld=0)
            asked = Signed.make(
                federation.sites["site0"].identity, federation.charter.id, "coordinator", 0, blinded
            )
            request = Evaluate(note=federation.coordinator.ledger.note, day=day_of(at), asked=(asked,))
            answers = federation.coordinator.keeper_client.poll(request, 5).of(Evaluated)
            return {name for name, answer in answers.items() if answer.given}

    evaluates(now)
    save(tmp_path, RESTORED)()
    assert evaluates(now) == {SECOND, THIRD}
    assert evaluates(now + 2 * 86_400) == {RESTORED, SECOND, THIRD}


@pytest.mark.slow
def test_a_restored_site_answers_no_old_round_and_adds_no_change_to_a_total_that_it_forgot(tmp_path):
    heard = []
    with opened(tmp_path, learners=toys(4)) as federation:
        begin(federation, strategy="scaffold", rounds=4)
        finish_round(federation)
        put_back = save(tmp_path, "site0")
        meddle(federation, "site0", lambda request, handle: heard.append(request) or handle(request))
        finish_round(federation)
    put_back()
    with opened(tmp_path, learners=(learners := toys(4))) as federation:
        site = federation.sites["site0"]
        assert kind_of(site.handle(heard[0])) == "Restored"
        assert "does not remember its last summed update" in finish_round(federation).refused["site0"]
        assert kind_of(site.handle(heard[0])) == "Declined"
        assert learners["site0"].updates == []
        federation.run(training())
        later = federation.coordinator.train(training(strategy="scaffold", rounds=1), Schedule())
        assert "site0" in later.rounds[0].accepted


def test_a_site_whose_backup_is_up_to_date_goes_on_in_its_training(tmp_path):
    with opened(tmp_path) as federation:
        begin(federation, strategy="scaffold")
        finish_round(federation)
        put_back = save(tmp_path, "site0")
    put_back()
    with opened(tmp_path) as federation:
        assert len(finish_round(federation).accepted) == 3


def test_a_restored_site_gets_no_privacy_budget_back(tmp_path):
    """It cannot know what it sent in the training that it forgot, so that training counts in full."""

    def learners():
        return toys(4) | {"site0": LocalLearner(SiteData("site0", table(rows=2000), 0))}

    with opened(tmp_path, learners=learners()) as federation:
        put_back = save(tmp_path, "site0")
        begin(federation, epsilon=2.0, rounds=1)
    put_back()
    assert privacy_spent(tmp_path / "parties/site0") is None
    with opened(tmp_path, learners=learners()) as federation:
        assert federation.run(training()).rounds[0].refused == {"site0": "its privacy budget is spent"}
        assert 2 <= privacy_spent(tmp_path / "parties/site0") < 2.0001
        federation.coordinator.begin(training(epsilon=3.0), Schedule())
        assert "site0" in federation.coordinator.chain.run.plan.sites


def test_a_restored_site_waits_for_a_quorum_that_has_seen_its_nonce(tmp_path):
    with opened(tmp_path) as federation:
        put_back = save(tmp_path, "site0")
    put_back()
    with opened(tmp_path) as federation:
        silence(federation, THIRD, lambda asked: asked.kind == "Confirm")
        with pytest.raises(FedidsError, match="site0: it was restored from a backup, and only 2 of the 3"):
            federation.coordinator.begin(training(), Schedule())
    assert read_mark(tmp_path / "parties/site0").reached is None


@pytest.mark.slow
@pytest.mark.parametrize(("secure", "steps"), [(True, 2), (False, 1)])
def test_a_restored_coordinator_fetches_what_it_lost_and_finishes_the_round(tmp_path, secure, steps):
    rules = Rules(defence="none", secure=secure)
    with opened(tmp_path, rules=rules, durable=True) as federation:
        put_back = save(tmp_path, "coordinator")
        federation.run(training())
        begin(federation, rounds=1)
        for _ in range(steps):
            federation.coordinator.step()
        for ledger in tmp_path.rglob("ledger.sqlite"):
            prune(ledger)
        root, size = federation.coordinator.ledger.root, len(federation.coordinator.ledger)
    put_back()
    with opened(tmp_path, rules=rules) as federation:
        assert [len(record.accepted) for record in federation.run(training()).rounds] == [3]
        assert federation.coordinator.ledger.tree.root(size) == root
        federation.coordinator.found(())
    assert read_mark(tmp_path / "parties/coordinator").reached
    verify(tmp_path, against=tmp_path / "parties" / RESTORED)

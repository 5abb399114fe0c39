"""Keepers that are down or lie, and the quorum that changes the members."""

import fcntl
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from fedids.core.errors import FedidsError
from fedids.core.records import digest
from fedids.federation import messages
from fedids.federation.embedded import federate
from fedids.federation.keeper import Keeper
from fedids.federation.keeper_client import Stalled
from fedids.federation.site import Site
from fedids.ledger import entries
from fedids.ledger.audit import AuditFailed, verify
from fedids.ledger.charter import Schedule
from fedids.ledger.integrity import check
from fedids.secagg.identity import Identity
from tests.federation.rig import UNSCREENED, approved, begin, finish_round, rewrite, silence, weights_of
from tests.federation.toy import Toy, toys, training

KEEPER = "keeper-core"


def federation_of(folder, keepers=3, sites=3):
    return federate(toys(sites), folder, UNSCREENED, seed=0, keepers=keepers)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The weights after one undisturbed round."""
    with federation_of(tmp_path_factory.mktemp("undisturbed")) as federation:
        return federation.run(training(rounds=1)).state.weights.tobytes()


def lie(federation, lying):
    """False shares, with hashes to match, in the phases that are in `lying`."""

    def change(body, shares):
        if federation.coordinator.chain.phase in lying:
            shares = [share[::-1] for share in shares]
        return body.model_copy(
            update={"hashes": dict(zip(body.hashes, map(digest, shares), strict=True))}
        ), shares

    rewrite(federation, KEEPER, messages.Shares, change)


@pytest.mark.slow
@pytest.mark.parametrize("answered", range(7))
def test_one_of_four_keepers_may_go_down_at_any_step_and_catches_up(tmp_path, expected, answered):
    asked, down = [], [True]
    with federation_of(tmp_path, keepers=4) as federation:
        begin(federation)
        silence(federation, KEEPER, lambda request: asked.append(request) or (down and len(asked) > answered))
        record = finish_round(federation)
        # Between its commitment and its draw it takes the projection with it, and that is never drawn again.
        assert record.void == (f"{KEEPER} withheld its reveal" if answered in (1, 2) else None)
        if record.void:
            assert finish_round(federation).void is None
        assert weights_of(federation).tobytes() == expected
        down.clear()
        federation.coordinator.keeper_client.inform()
        assert federation.keepers[KEEPER].ledger.root == federation.coordinator.ledger.root


def test_a_keeper_that_missed_the_uploads_can_stand_in_for_another(tmp_path, expected):
    with federation_of(tmp_path, keepers=4) as federation:
        begin(federation)
        parties, coordinator = federation.transport.parties, federation.coordinator
        away = parties.pop(KEEPER)
        coordinator.step()
        coordinator.step()
        parties[KEEPER] = away
        del parties["keeper-edge"]
        finish_round(federation)
        assert weights_of(federation).tobytes() == expected


def test_verdicts_that_were_proposed_are_agreed_though_a_keeper_that_drew_is_gone(tmp_path, expected):
    with federation_of(tmp_path, keepers=4) as federation:
        begin(federation)
        federation.coordinator.step()
        for name in federation.keepers:
            silence(federation, name, lambda request: request.kind == "Propose", heard=True)
        with pytest.raises(Stalled):
            federation.coordinator.step()
    with federation_of(tmp_path, keepers=4) as federation:
        del federation.transport.parties[KEEPER]
        finish_round(federation)
        assert weights_of(federation).tobytes() == expected


@pytest.mark.parametrize(("keepers", "down"), [(3, [KEEPER]), (4, [KEEPER, "keeper-4"])])
def test_without_a_quorum_the_run_waits_and_loses_nothing(tmp_path, expected, keepers, down):
    with federation_of(tmp_path, keepers) as federation:
        begin(federation)
        away = {name: federation.transport.parties.pop(name) for name in down}
        with pytest.raises(Stalled, match=f"needs 3 keepers .{KEEPER}.*no answer"):
            finish_round(federation)
        federation.transport.parties |= away
        finish_round(federation)
        assert weights_of(federation).tobytes() == expected


def test_false_shares_from_one_of_three_keepers_never_reach_the_model(tmp_path, expected):
    lying = {"committed"}
    with federation_of(tmp_path) as federation:
        begin(federation)
        lie(federation, lying)
        assert "gave different shares" in finish_round(federation).void
        lying ^= {"committed", "judged"}
        with pytest.raises(Stalled, match=f"cannot be completed: .*{KEEPER}.* gave different shares"):
            finish_round(federation)
        lying.clear()
        finish_round(federation)
        assert weights_of(federation).tobytes() == expected


def test_false_shares_from_one_of_four_keepers_are_outvoted(tmp_path, expected):
    with federation_of(tmp_path, keepers=4) as federation:
        begin(federation)
        lie(federation, {"committed", "judged"})
        finish_round(federation)
        assert weights_of(federation).tobytes() == expected


def test_a_keeper_cannot_change_its_draw_once_it_has_seen_the_others(tmp_path):
    with federation_of(tmp_path) as federation:
        begin(federation)
        rewrite(federation, KEEPER, messages.Revealed, lambda *_: (messages.Revealed(reveal=b"chosen"), []))
        with pytest.raises(Stalled, match="its reveal is not the one that it committed to"):
            finish_round(federation)


def test_a_keeper_signs_one_block_in_a_place_even_across_a_restart(tmp_path):
    with federation_of(tmp_path) as federation:
        begin(federation)
        coordinator, keeper = federation.coordinator, federation.keepers[KEEPER]
        coordinator.keeper_client.inform()

        def propose(reason):
            entry = entries.Void(reason=reason)
            signature = coordinator.ledger.draft(entry, b"").checkpoint.sign(coordinator.identity)
            body = messages.Propose(note=coordinator.ledger.note, kind="Void", signature=signature, shares=())
            request = coordinator.link.request(KEEPER, body, entry.to_bytes(), b"")
            return coordinator.link.read({KEEPER: keeper.handle(request)})

        assert propose("one").of(messages.Cosigned)
        keeper.close()
        keeper = Keeper(keeper.folder, federation.charter)
        assert "already signed in this place" in propose("another").refusals[KEEPER].reason
        assert propose("one").of(messages.Cosigned)
        keeper.close()


def change(federation, action, party, approvers=3):
    keepers = list(federation.keepers.values())[:approvers]
    federation.coordinator.amend(approved(federation, action, party, keepers))


def test_a_revoked_site_is_out_at_once_and_an_enrolled_one_joins_the_next_training(tmp_path):
    with federation_of(tmp_path / "run", sites=4) as federation:
        coordinator, leaver = federation.coordinator, federation.sites["site0"].identity.public
        joiner = Identity.create(tmp_path / "new", "new").public
        federation.transport.parties["new"] = Site(tmp_path / "new", federation.charter, Toy("new"))
        begin(federation, rounds=1)
        with pytest.raises(FedidsError, match="takes the approval of 3 keepers, and has 2"):
            change(federation, "revoke", leaver, approvers=2)
        change(federation, "revoke", leaver)
        change(federation, "enrol", joiner)
        with pytest.raises(FedidsError, match="were revoked"):
            change(federation, "enrol", leaver)
        first = coordinator.train(training(), Schedule())
        assert first.rounds[0].accepted == ("site1", "site2", "site3")
        second = coordinator.train(training(rounds=1), Schedule(), coordinator.continuation())
        assert second.rounds[0].accepted == ("new", "site1", "site2", "site3")
        assert second.rounds[0].loss > first.rounds[0].loss / 2  # new members take fresh weights
    with federation_of(tmp_path / "run", sites=4) as federation:
        assert sorted(federation.coordinator.chain.members.sites) == ["new", "site1", "site2", "site3"]
    assert verify(tmp_path / "run" / "parties" / KEEPER).chain.training == 2


def refuses_everything(federation):
    def change(body, _):
        return body.model_copy(update={"refused": dict.fromkeys(federation.sites, "no")}), []

    rewrite(federation, KEEPER, messages.Receipt, change)


FAULTS = {
    "refuses every upload": refuses_everything,
    "withholds every reveal": lambda f: silence(f, KEEPER, lambda request: request.kind == "Reveal"),
    "reveals something else": lambda f: rewrite(
        f, KEEPER, messages.Revealed, lambda *_: (messages.Revealed(reveal=b"chosen"), [])
    ),
    "gives false shares": lambda f: lie(f, {"committed", "judged"}),
    "is gone": lambda f: f.transport.parties.pop(KEEPER),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_training_finishes_whatever_one_of_four_keepers_does(tmp_path, fault):
    with federation_of(tmp_path, keepers=4) as federation:
        FAULTS[fault](federation)
        result = federation.run(training(rounds=3))
    assert result.usable
    assert [len(record.accepted) for record in result.rounds[1:]] == [3, 3]


def hand_over(federation, folder, name, leaving=None, approvers=None):
    charter, joining = federation.coordinator.charter, Identity.create(folder / name, name).public
    change = entries.Handover.of(charter, joining, leaving)
    keepers = [federation.keepers[k] for k in charter.keepers_by_name if k != leaving][:approvers]
    federation.keepers[name] = federation.transport.parties[name] = Keeper(folder / name, federation.charter)
    approvals = tuple(entries.approve(keeper.identity, charter, change) for keeper in keepers)
    federation.coordinator.amend(change.model_copy(update={"approvals": approvals}))


def test_the_keepers_grow_and_a_lost_one_is_replaced(tmp_path):
    with federation_of(tmp_path / "run") as federation:
        coordinator, parties = federation.coordinator, federation.transport.parties
        coordinator.train(training(rounds=1), Schedule())
        old = coordinator.credential("site1")
        with pytest.raises(FedidsError, match="takes the approval of 3 keepers, and has 2"):
            hand_over(federation, tmp_path, "stranger", approvers=2)
        hand_over(federation, tmp_path, "fourth")
        del parties[KEEPER]
        hand_over(federation, tmp_path, "fifth", leaving=KEEPER)
        assert coordinator.deliver() == []
        del parties["keeper-edge"]  # so both of the new ones are needed
        assert coordinator.train(training(rounds=1), Schedule(), coordinator.continuation()).usable
        assert coordinator.deliver() == []
        restarted = Site(tmp_path / "run/parties/site0", federation.charter, Toy("site0"))
        assert restarted.charter.keepers == coordinator.charter.keepers
        with pytest.raises(FedidsError, match="older than the keepers seen before"):
            restarted.member(old)
        proof = coordinator.ledger.prove(0)
        for handovers in (proof.handovers[:1], proof.handovers[1:], ()):
            with pytest.raises(FedidsError, match="keepers"):
                proof.model_copy(update={"handovers": handovers}).verify(federation.charter)
        assert check(coordinator.ledger.store).damage is None
        for name in ("stranger", "fourth", "fifth"):
            federation.keepers[name].close()
    assert list(verify(tmp_path / "fifth", against=tmp_path / "run").chain.charter.keepers_by_name)[2:] == [
        "fourth",
        "fifth",
    ]
    reopened = Keeper(tmp_path / "fifth", federation.charter)
    assert reopened.ledger.chain.training == 2
    reopened.close()


def test_a_copy_of_the_ledger_file_alone_is_whole_though_its_keeper_never_closed_it(tmp_path):
    with federation_of(tmp_path / "run") as federation:
        federation.run(training(rounds=1))
        copy = shutil.copy(tmp_path / "run/parties" / KEEPER / "ledger.sqlite", tmp_path)
        assert verify(Path(copy)).chain.size == len(federation.coordinator.ledger)


@pytest.mark.slow
@pytest.mark.parametrize("party", [f"parties/{KEEPER}", "."], ids=["a keeper's", "the coordinator's"])
def test_a_copy_that_lacks_blocks_because_of_an_open_reader_fails_the_audit(tmp_path, party):
    ledger = tmp_path / "run" / party / "ledger.sqlite"

    def copied(name):
        subprocess.run(["cp", ledger, tmp_path / name], check=True)
        return tmp_path / name

    with federation_of(tmp_path / "run") as federation, closing(sqlite3.connect(ledger)) as reader:
        begin(federation)
        reader.executescript("BEGIN; SELECT count(*) FROM blocks")
        finish_round(federation)
        federation.coordinator.keeper_client.inform()
        size = len(federation.coordinator.ledger)
        assert verify(ledger).chain.size == size
        with pytest.raises(
            AuditFailed, match=f"the ledger had {size} blocks, and this file was copied while"
        ):
            verify(copied("short"))
        reader.rollback()
        finish_round(federation)
        federation.coordinator.keeper_client.inform()
        assert verify(copied("whole")).chain.size == size + 3


def test_no_second_writer_gets_in_while_a_ledger_is_written(tmp_path):
    """Before 3.51.3, SQLite can corrupt a log that two connections write and checkpoint at once."""
    with federation_of(tmp_path) as federation:
        store, shut_out = federation.coordinator.ledger.store, []

        def second_writer(statement):
            if statement.startswith(("INSERT", "REPLACE")):
                folder = os.open(store.path.parent, os.O_RDONLY)
                try:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shut_out.append(False)
                except BlockingIOError:
                    shut_out.append(True)
                os.close(folder)

        store._db.set_trace_callback(second_writer)
        federation.run(training(rounds=1))
    assert set(shut_out) == {True}

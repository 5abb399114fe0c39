"""Old rounds' bulk goes, and the chain still verifies, resumes and catches keepers up."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from fedids.core.errors import FedidsError
from fedids.defence.catalogue import DEFENCES
from fedids.federation import keeper_client
from fedids.federation.embedded import federate
from fedids.federation.history import read_rounds
from fedids.federation.keeper import Keeper
from fedids.ledger import entries
from fedids.ledger.audit import PRUNED, AuditFailed, verify
from fedids.ledger.charter import Schedule
from fedids.ledger.contracts import openings, rounds
from fedids.ledger.describe import describe_audit, listing
from fedids.ledger.pruning import prune
from fedids.models.file import save_model
from fedids.reports.overview import read_overview
from fedids.secagg.identity import Identity
from tests.command import command
from tests.federation.rig import UNSCREENED, approved, begin, finish_round
from tests.federation.test_regions import audit_all, dealt, tiers_of
from tests.federation.toy import Toy, toys, training
from tests.ledger.test_stored_ledger import FIRST, STORED, changed

SETTINGS = training(strategy="scaffold", scaling="standard", hidden=(256,))


def opened(folder):
    return federate(toys(3), folder, UNSCREENED, seed=0, keepers=4)


def train(federation):
    coordinator = federation.coordinator
    return coordinator.train(SETTINGS, Schedule(), coordinator.continuation())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Three trainings, with an enrolment after the first. keeper-4 stops in that one's second round."""
    folder = tmp_path_factory.mktemp("whole")
    with opened(folder) as federation:
        begin(federation, **SETTINGS.model_dump(exclude_unset=True))
        finish_round(federation)
        del federation.transport.parties["keeper-4"]
        first = train(federation)
        save_model(first.plan.model(first.state.weights), folder / "first.safetensors")
        federation.coordinator.amend(
            approved(federation, "enrol", Identity.create(folder / "new", "new").public)
        )
        train(federation)
        train(federation)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture(scope="module")
def pruned(original, tmp_path_factory):
    folder = shutil.copytree(original, tmp_path_factory.mktemp("pruned") / "run")
    prune_all(folder)
    return folder


def prune_all(folder):
    return [prune(ledger) for ledger in sorted(folder.rglob("ledger.sqlite"))]


@pytest.mark.slow
def test_the_file_shrinks_and_the_audit_says_what_it_could_not_rerun(original, run):
    ledger, blocks = run / "ledger.sqlite", list(listing(run / "ledger.sqlite"))
    with closing(sqlite3.connect(ledger)) as db:
        (bulk,) = db.execute(
            "SELECT sum(length(data)) FROM blocks WHERE head LIKE '%\"training\":1%'"
        ).fetchone()
    before = ledger.stat().st_size
    assert prune(ledger, keep=2).blocks == 4
    assert ledger.stat().st_size < before - 0.8 * bulk
    assert (prune(ledger).blocks, prune(ledger).blocks) == (4, 0)
    audit = verify(run, model=run / "first.safetensors", against=original)
    assert audit.note == verify(original).note
    assert {blocks[number]["training"] for number in audit.not_rerun[PRUNED]} == {1, 2}
    assert "were pruned" in describe_audit(audit)
    assert "true to its contract" not in describe_audit(audit)
    assert [block | {"pruned": False} for block in listing(ledger)] == blocks
    assert read_rounds(ledger) == read_rounds(original / "ledger.sqlite")
    assert read_overview(ledger).integrity.damage is None


@pytest.mark.parametrize(
    ("change", "number"),
    [
        *((f"{column} = {column} || ' '", 7) for column in ("head", "entry", "outcome")),
        ("data = NULL", 7),
        ("data = CAST('pruned' AS BLOB)", 7),
        ("data = 'pruned'", 4),  # the statistics
        ("data = 'pruned'", -2),  # the latest training's last sum
    ],
)
def test_a_pruned_ledger_still_shows_tampering(pruned, tmp_path, change, number):
    number %= len(list(listing(pruned / "ledger.sqlite")))
    with pytest.raises(AuditFailed, match=f"block {number} fails"):
        verify(changed(pruned, tmp_path, f"UPDATE blocks SET {change} WHERE number = {number}"))


@pytest.mark.slow
def test_a_round_that_a_whole_quorum_got_wrong_cannot_be_pruned_away_unnoticed(tmp_path, monkeypatch):
    def doubled(plan, state, mean, *rest, advance=rounds.advance):
        return advance(plan, state, 2 * mean, *rest)

    with opened(tmp_path / "run") as federation:
        with monkeypatch.context() as patch:
            patch.setattr(rounds, "advance", doubled)
            train(federation)
        train(federation)
    with pytest.raises(AuditFailed, match=r"block 7 fails .* does not follow"):
        prune(tmp_path / "run/ledger.sqlite")
    by_hand = changed(tmp_path / "run", tmp_path, "UPDATE blocks SET data = 'pruned' WHERE number = 7")
    assert 7 in verify(by_hand).not_rerun[PRUNED]
    for options in ({"complete": True}, {"against": tmp_path / "run/parties/keeper-core"}):
        with pytest.raises(AuditFailed, match="block 7 fails"):
            verify(by_hand, **options)


def test_a_training_whose_plug_in_is_missing_is_not_pruned(run, monkeypatch):
    monkeypatch.setattr(openings, "start", lambda *_: DEFENCES["rare"])
    with pytest.raises(FedidsError, match=r"must be audited before it is pruned.*'rare' is not installed"):
        prune(run / "ledger.sqlite")


def test_running_parties_are_pruned_and_train_on(run):
    with opened(run) as federation:
        begin(
            federation,
            earlier=federation.coordinator.continuation(),
            **SETTINGS.model_dump(exclude_unset=True),
        )
        for ledger in (run / "ledger.sqlite", run / "parties/keeper-core/ledger.sqlite"):
            assert (done := prune(ledger)).after < done.before
        assert train(federation).usable


@pytest.mark.slow
def test_a_keeper_that_is_behind_and_a_new_one_catch_up_after_all_have_pruned(pruned, tmp_path, monkeypatch):
    run = shutil.copytree(pruned, tmp_path / "run")
    monkeypatch.setattr(keeper_client, "_BATCH_BYTES", 1)
    with opened(run) as federation:
        parties, coordinator = federation.transport.parties, federation.coordinator

        class Restarting:
            """Made anew for each message, and so for each block that it catches up with."""

            def handle(self, message):
                with closing(Keeper(run / "fifth", federation.charter, durable=False)) as keeper:
                    return keeper.handle(message)

        change = entries.Handover.of(
            federation.charter, Identity.create(run / "fifth", "fifth").public, "keeper-core"
        )
        approvals = tuple(
            entries.approve(k.identity, federation.charter, change) for k in federation.keepers.values()
        )
        parties["fifth"] = Restarting()
        coordinator.amend(change.model_copy(update={"approvals": approvals}))
        del parties["keeper-core"], parties["keeper-edge"]
        coordinator.begin(SETTINGS, Schedule(), coordinator.continuation())
        coordinator.keeper_client.inform()
    for keeper in ("fifth", "parties/keeper-4"):
        assert verify(run / keeper).note == verify(run).note


def test_a_keeper_signs_nothing_more_of_a_training_that_it_was_sent_as_pruned(run):
    with opened(run) as federation:
        theirs, ours = federation.coordinator.ledger, federation.keepers["keeper-4"].ledger
        while len(ours) < 12:
            block = theirs.agreed_block(len(ours))
            ours.adopt(
                replace(block, data=b"", pruned=len(ours) == 10) if len(ours) == 10 else block,
                theirs.store.note(len(ours)),
            )
        with pytest.raises(FedidsError, match="ends in a training that was pruned"):
            ours.draft(entries.Membership.from_bytes(theirs.agreed_block(12).entry), b"")


@pytest.mark.slow
def test_a_regions_ledger_is_pruned_of_its_parents_weights_too(tmp_path):
    with tiers_of(tmp_path, dealt(Toy, 3, 3)) as (parent, _, got):
        parent.coordinator.train(training(scaling="standard"), Schedule())
        save_model(got["a0"].plan.model(got["a0"].state.weights), tmp_path / "first")
        begin(parent)
        finish_round(parent)
        tied = verify(tmp_path / "regions/a", model=tmp_path / "first").model_block
        prune(tmp_path / "regions/a/ledger.sqlite")
    assert any(
        block["pruned"] for block in listing(tmp_path / "regions/a/ledger.sqlite") if block["kind"] == "Relay"
    )
    assert verify(tmp_path / "regions/a", model=tmp_path / "first").model_block == tied
    assert PRUNED in audit_all(tmp_path)["a"].not_rerun


def test_the_command_prunes_the_stored_examples(tmp_path):
    for stored in (FIRST, STORED):
        shutil.copytree(stored, tmp_path / stored.name)
    first, second = command("ledger", "prune", tmp_path).splitlines()
    assert ("nothing is left" in first, "pruned 10 blocks" in second) == (True, True)
    assert (tmp_path / "ledger-1/ledger.sqlite").read_bytes() == (FIRST / "ledger.sqlite").read_bytes()
    assert verify(tmp_path / STORED.name).model_block
    with pytest.raises(AuditFailed, match="were pruned"):
        command("ledger", "verify", tmp_path / STORED.name, "--complete")

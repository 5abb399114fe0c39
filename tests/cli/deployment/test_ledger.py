import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from fedids.core.errors import FedidsError
from fedids.core.records import digest
from fedids.federation.embedded import federate
from fedids.ledger import audit, entries
from fedids.models.file import load_model, save_model
from tests.federation.rig import UNSCREENED, begin, finish_round
from tests.federation.toy import toys, training

# The founding, the opening, three each for the statistics and two rounds, and the closing.
BLOCKS = 12
SECOND_ROUND = 8


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run, and a fork of it that the same keys signed: its second round is without one site."""
    folder = tmp_path_factory.mktemp("runs")
    with federate(toys(4), folder / "run", UNSCREENED, seed=0) as federation:
        begin(federation, strategy="scaffold", scaling="standard")
        finish_round(federation)
    shutil.copytree(folder / "run", folder / "fork")
    for name in ("run", "fork"):
        with federate(toys(4), folder / name, UNSCREENED, seed=0) as federation:
            if name == "fork":
                del federation.transport.parties["site3"]
            result = federation.run(training())
        save_model(result.plan.model(result.state.weights), folder / name / "model.safetensors")
    audit.save_checkpoint(audit.verify(folder / "run"), folder / "checkpoint")
    return folder


@pytest.fixture
def tamper(runs, tmp_path):
    """A copy of the run's ledger alone, after some SQL. `{}` stands for each of its two tables."""

    def copy(script, *values):
        path = shutil.copy(runs / "run/ledger.sqlite", tmp_path / "ledger.sqlite")
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            for statement in script.split(";"):
                for table in ("blocks", "checkpoints") if "{}" in statement else ("",):
                    db.execute(statement.replace("{}", table), values)
        return path

    return copy


def test_verify_ties_the_model_to_its_block_and_saves_a_checkpoint(fedids, runs, tmp_path):
    said = fedids("ledger", "verify", runs / "run", "--save-checkpoint", tmp_path / "held").stdout
    assert f"The ledger is sound: {BLOCKS} blocks" in said
    assert f"model.safetensors holds the shared weights of block {BLOCKS - 1}" in said
    for keeper in (runs / "run/parties").glob("keeper-*"):
        assert audit.verify(keeper, against=tmp_path / "held").chain.size == BLOCKS


def test_show_gives_a_line_for_each_block(fedids, runs):
    lines = fedids("ledger", "show", runs / "run").stdout.splitlines()
    assert len(lines) == BLOCKS
    assert "Founded by 4 sites (site0, site1, site2, site3) and 3 keepers" in lines[0]
    assert lines[SECOND_ROUND].endswith("Round 2: 4 sites committed")
    blocks = list(map(json.loads, fedids("ledger", "show", runs / "run", "--json").stdout.splitlines()))
    assert [block["kind"] for block in blocks[5:8]] == ["Commitments", "Verdicts", "Aggregation"]
    assert blocks[-1]["model"][:12] in lines[-1]


@pytest.mark.parametrize(
    ("script", "block"),
    [
        ("UPDATE blocks SET outcome = replace(outcome, 'true', 'false') WHERE number IN (6, 9)", 6),
        ("DELETE FROM {} WHERE number = 7", 7),
        (
            "UPDATE {} SET number = 99 WHERE number = 5; UPDATE {} SET number = 5 WHERE number = 8; "
            "UPDATE {} SET number = 8 WHERE number = 99",
            5,
        ),
    ],
    ids=["changed", "dropped", "reordered"],
)
def test_verify_names_the_first_bad_block(fedids, tamper, script, block):
    done = fedids("ledger", "verify", tamper(script), status=2)
    assert f"block {block} fails the audit" in done.stderr
    assert not done.stdout


def test_verify_finds_a_fork(fedids, runs):
    done = fedids(
        "ledger", "verify", runs / "fork", "--checkpoint", runs / "run/parties/keeper-edge", status=2
    )
    assert f"block {SECOND_ROUND} fails the audit: the ledger forks here" in done.stderr
    assert audit.verify(runs / "fork").chain.size == BLOCKS  # alone, it is sound
    with pytest.raises(audit.AuditFailed, match="forked from the held checkpoint"):
        audit.verify(runs / "fork", against=runs / "checkpoint")


def test_verify_finds_a_ledger_cut_short(fedids, runs, tamper):
    short = tamper("DELETE FROM {} WHERE number >= 8")
    done = fedids("ledger", "verify", short, "--checkpoint", runs / "checkpoint", status=2)
    assert "block 8 fails the audit: it is missing" in done.stderr
    assert audit.verify(short).chain.size == 8  # alone, it is a training under way
    with pytest.raises(audit.AuditFailed, match="block 8 fails the audit: it is missing"):
        audit.verify(short, model=runs / "run/model.safetensors")


def first_bad_block(ledger, runs):
    with pytest.raises(audit.AuditFailed) as failure:
        audit.verify(ledger, against=runs / "checkpoint")
    return failure.value.block


@pytest.mark.slow
@pytest.mark.parametrize("column", ["head", "entry", "data", "outcome", "note"])
def test_a_change_to_any_record_is_found(runs, tamper, column):
    table = "checkpoints" if column == "note" else "blocks"
    with closing(sqlite3.connect(runs / "run/ledger.sqlite")) as db:
        cells = [
            cell for (cell,) in db.execute(f"SELECT CAST({column} AS BLOB) FROM {table} ORDER BY number")
        ]
    for number, cell in enumerate(cells):
        changed = bytearray(cell or b" ")
        changed[len(changed) * (number + 1) // (BLOCKS + 2)] ^= 64
        ledger = tamper(f"UPDATE {table} SET {column} = ? WHERE number = {number}", changed)
        assert first_bad_block(ledger, runs) == number


@pytest.mark.parametrize(
    ("script", "block"),
    [
        ("DELETE FROM {}", 0),
        ("DELETE FROM blocks WHERE number = 11", 11),
        ("DELETE FROM checkpoints WHERE number = 4", 4),
        ("UPDATE blocks SET entry = NULL WHERE number = 3", 3),
        ("DELETE FROM {} WHERE number = 5; UPDATE {} SET number = number - 1 WHERE number > 5", 5),
        ("INSERT INTO checkpoints SELECT -1, note FROM checkpoints WHERE number = 7", 12),
        ("INSERT INTO checkpoints SELECT 12, note FROM checkpoints WHERE number = 11", 12),
    ],
)
def test_missing_and_added_records_are_found(runs, tamper, script, block):
    assert first_bad_block(tamper(script), runs) == block


def test_a_block_that_every_party_signed_still_has_to_follow_its_contract(tmp_path):
    with federate(toys(3), tmp_path, UNSCREENED, seed=0) as federation:
        begin(federation)
        coordinator = federation.coordinator
        ledger, block = coordinator.ledger, coordinator.ledger.draft(entries.Void(reason="quiet"), b"").block
        head = entries.Head.from_bytes(block.head).model_copy(update={"model": digest(b"backdoored")})
        checkpoint = replace(
            ledger.draft(entries.Void(reason=""), b"").checkpoint, root=ledger.tree.root_with(head.to_bytes())
        )
        lines = [checkpoint.cosign(keeper.identity, 0) for keeper in federation.keepers.values()]
        note = checkpoint.note([checkpoint.sign(coordinator.identity), *lines])
        ledger.store.add_agreed(len(ledger), replace(block, head=head.to_bytes()), note)
    with pytest.raises(audit.AuditFailed, match="block 2 fails the audit: it does not follow"):
        audit.verify(tmp_path)


def test_another_model_federation_or_file_is_refused(runs, tmp_path):
    model = load_model(runs / "run/model.safetensors")
    weights = model.weights.copy()
    weights[-1] += 1e-3
    for changed in (replace(model, weights=weights), replace(model, classes=model.classes[::-1])):
        save_model(changed, tmp_path / "model.safetensors")
        with pytest.raises(FedidsError, match="is not the model of any training"):
            audit.verify(runs / "run", model=tmp_path / "model.safetensors")
    with pytest.raises(audit.AuditFailed, match=r"block 0 .* it founds the federation"):
        audit.verify(runs / "run", federation="0" * 64)
    with pytest.raises(FedidsError, match="there is no ledger"):
        audit.verify(tmp_path)
    with pytest.raises(FedidsError, match="Check that it is a fedids ledger"):
        audit.verify(runs / "checkpoint")
    with pytest.raises(FedidsError, match="is not a checkpoint of this federation"):
        audit.save_checkpoint(audit.verify(runs / "run"), tmp_path / "model.safetensors")

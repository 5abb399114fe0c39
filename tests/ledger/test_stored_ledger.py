"""Stored ledgers must still pass. If this version's does not, a contract has changed."""

import ast
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fedids as package
from fedids.core.errors import FedidsError
from fedids.defence import checks
from fedids.federation.history import read_rounds
from fedids.ledger.audit import AuditFailed, verify, walk
from fedids.ledger.charter import VERSION
from fedids.ledger.describe import listing
from fedids.models.file import load_model, save_model
from fedids.secagg import sizes
from tests.ledger.remake_stored_ledger import STORED

SOURCE, FIRST = Path(package.__file__).parent, STORED.with_name("ledger-1")


def changed(folder, tmp_path, statement):
    ledger = shutil.copyfile(folder / "ledger.sqlite", tmp_path / "ledger.sqlite")
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute(statement)
    return ledger


def test_the_example_is_replayed_whole_with_its_exclusions_void_round_privacy_and_investigation():
    audit, rounds = verify(STORED), read_rounds(STORED / "ledger.sqlite")
    assert (audit.not_rerun, audit.model_block) == ({}, audit.chain.size - 1)
    assert any(record.excluded for record in rounds)
    assert any(record.void for record in rounds)
    assert any(block["barred"] for block in listing(STORED / "ledger.sqlite"))
    assert 0 < rounds[1].epsilon <= 8
    assert len(load_model(STORED / "model.safetensors").ensemble.weights) == rounds[-1].candidate == 5


def test_it_verifies_on_a_processor_without_vector_instructions(fedids):
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    fedids("ledger", "verify", STORED, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": features})


def test_a_later_release_with_new_settings_and_other_defaults_still_replays_it(fedids, tmp_path):
    later = shutil.copytree(SOURCE, tmp_path / "fedids")
    edits = {
        "learning/settings.py": ["    rounds: int"],
        "learning/plan/planning.py": ["    sums: tuple", "    sequences: bool = False"],
        "defence/thresholds.py": ["    norm_ratio:"],
        "ledger/charter.py": ["    secure: bool", "    sample: float", "    founders: Digest"],
        "ledger/entries.py": [
            "    usable: bool",
            "    summed_into: int",
            "    accuracy: float",
            "    schedule: Ann",
        ],
    }
    for name, anchors in edits.items():
        text = (later / name).read_text()
        for anchor in anchors:
            assert text.count(f"\n{anchor}") == 1
            text = text.replace(f"\n{anchor}", f"\n    novelty: int = 7\n{anchor}")
        (later / name).write_text(text.replace("default=3.3", "default=3300").replace("= 0.5  #", "= 0.9  #"))
    for stored in (STORED, FIRST):
        said = fedids("ledger", "verify", stored, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout
        assert "holds the shared weights" in said
        assert ("true to its contract" in said) == (stored == STORED)


@pytest.mark.parametrize(
    "change",
    [(checks.CHECKS, "size", lambda _: {}), (vars(sizes), "TOLERANCE", 0.5)],
    ids=["of sketches", "of sizes"],
)
def test_the_example_notices_a_check_that_has_changed(monkeypatch, change):
    monkeypatch.setitem(*change)
    with pytest.raises(AuditFailed, match="it does not follow"):
        verify(STORED)


def test_the_ledger_spells_out_every_threshold():
    rules = next(walk(STORED / "ledger.sqlite")).chain.rules
    for record in (rules, rules.screening):
        assert record.model_fields_set == type(record).model_fields.keys(), (
            "remake the example, if unreleased"
        )


@pytest.mark.parametrize("name", ["checks", "reputation", "screening"])
def test_no_threshold_is_written_into_the_defence(name):
    nodes = ast.walk(ast.parse((SOURCE / f"defence/{name}.py").read_text()))
    numbers = {
        node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) in (int, float)
    }
    assert numbers <= {0, 1, 2, 3}


def test_version_1_verifies_with_its_model_and_says_what_was_not_rerun(fedids, tmp_path):
    said = fedids("ledger", "verify", FIRST).stdout
    assert "The contracts of 18 blocks, from 0 to 17, were not run again: they follow version 1" in said
    assert "holds the shared weights of block 17" in said
    model = load_model(FIRST / "model.safetensors")
    for other in (replace(model, weights=model.weights * 1.001), replace(model, classes=model.classes[::-1])):
        save_model(other, tmp_path / "model.safetensors")
        with pytest.raises(FedidsError, match="is not the model of any training"):
            verify(FIRST, model=tmp_path / "model.safetensors")


def test_version_1_shows_whole():
    blocks = list(listing(FIRST / "ledger.sqlite"))
    assert [block["number"] for block in blocks] == list(range(18))
    assert "mlp, scaffold, up to 4 rounds" in blocks[1]["description"]
    assert [record.round for record in read_rounds(FIRST / "ledger.sqlite")] == [1, 2, 3, 4]


@pytest.mark.parametrize("column", ["head", "entry", "data", "outcome"])
def test_a_change_to_version_1_is_found(tmp_path, column):
    ledger = changed(FIRST, tmp_path, f"UPDATE blocks SET {column} = {column} || ' ' WHERE number = 7")
    with pytest.raises(AuditFailed, match="block 7 fails"):
        verify(ledger)


NEWER = f"PRAGMA user_version = {VERSION + 1}"


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (NEWER, verify),
        (NEWER, read_rounds),
        (NEWER, lambda ledger: list(listing(ledger))),
        (f"""UPDATE blocks SET entry = replace(entry, '"version":1', '"version":{VERSION + 1}')""", verify),
    ],
)
def test_a_newer_format_is_refused(tmp_path, change, read):
    with pytest.raises(FedidsError, match=rf"has format version {VERSION + 1}, .* Upgrade fedids"):
        read(changed(FIRST, tmp_path, change))

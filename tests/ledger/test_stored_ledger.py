"""A ledger from before must still pass. If it does not, a contract or a hashed record has changed."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fedids.core.errors import FedidsError
from fedids.federation.history import read_rounds
from fedids.ledger.audit import verify
from fedids.ledger.describe import listing

STORED = Path(__file__).parents[1] / "stored/ledger-1"


def test_the_stored_ledger_verifies_with_its_model():
    audit = verify(STORED)
    assert (audit.chain.charter.rules.defence, audit.model_block) == ("sketch", audit.chain.size - 1)
    assert [record.round for record in read_rounds(STORED / "ledger.sqlite")] == [1, 2, 3, 4]


def test_it_verifies_on_a_processor_without_vector_instructions(fedids):
    features = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    fedids("ledger", "verify", STORED, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": features})


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("PRAGMA user_version = 2", verify),
        ("PRAGMA user_version = 2", read_rounds),
        ("PRAGMA user_version = 2", lambda ledger: list(listing(ledger))),
        ("""UPDATE blocks SET entry = replace(entry, '"version":1', '"version":2')""", verify),
    ],
)
def test_a_newer_format_is_refused(tmp_path, change, read):
    ledger = shutil.copyfile(STORED / "ledger.sqlite", tmp_path / "ledger.sqlite")
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute(change)
    with pytest.raises(FedidsError, match=r"has format version 2, .* Upgrade fedids"):
        read(ledger)

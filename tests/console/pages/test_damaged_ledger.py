"""No page and no command vouches for a ledger that has been edited."""

import os
import shutil
import threading
from contextlib import closing

import pytest

from fedids.console import checked_ledger
from fedids.core.errors import FedidsError
from fedids.deployment.models.store import Comparison, Figures, ModelStore
from fedids.deployment.running.status import StatusWriter
from fedids.ledger import audit
from fedids.reports import overview
from tests.command import command
from tests.console.support import Visitor
from tests.console.test_parties import change, cut
from tests.detection.support import rule_model, until

# A letter of the last keeper's signature.
FORGED = (
    "substr(note, 1, length(note) - 20) || iif(substr(note, -20, 1) = 'A', 'B', 'A') || substr(note, -19)"
)
EDITS = {
    "entry": "UPDATE blocks SET entry = entry || ' ' WHERE number = 6",
    "data": "UPDATE blocks SET data = CAST(data || 'x' AS BLOB) WHERE number = 6",
    "pruned data": "UPDATE blocks SET data = 'pruned' WHERE number = 6",
    "signature": f"UPDATE checkpoints SET note = {FORGED} WHERE number = 6",
}


@pytest.fixture
def run(made, tmp_path):
    """A run's ledger, with a site that has a candidate."""
    (folder := tmp_path / "run" / "sites/north/state").mkdir(parents=True)
    shutil.copy(made.coordinator / "ledger.sqlite", tmp_path / "run")
    (tmp_path / "run/config.toml").touch()
    (tmp_path / "run/report.html").write_text("It worked.")
    ModelStore(folder.parent).add(rule_model(), 8, Comparison(candidate=Figures()))
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_shows_at_once_and_no_model_is_promoted_until_it_is_undone(made, run, edit):
    visitor, ledger, site = Visitor(run), run / "ledger.sqlite", run / "sites/north"
    assert ("damaged" in visitor.first.text, visitor.get("report").text) == (False, "It worked.")
    before = ledger.stat()
    change(run, edit)
    os.utime(ledger, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(audit.AuditFailed, match="block 6 "):
        audit.verify(run)
    for path in ("federation", "ledger", "report", "sites/north/models", "sites/east/standing"):
        assert "is damaged at block 6" in visitor.get(path).text
    assert "was not promoted" in visitor.post("sites/north/models/promote", number=1).text
    with pytest.raises(FedidsError, match=r"was not promoted: .* is damaged at block 6"):
        command("model", "promote", site)
    assert ModelStore(site).active() is None

    shutil.copy(made.coordinator / "ledger.sqlite", run)
    assert "Model 1 is now the active one" in visitor.post("sites/north/models/promote", number=1).text


@pytest.mark.parametrize(
    ("size", "cause"), [(8, "ends before the model's block"), (None, "there is no ledger")]
)
def test_a_model_whose_block_is_gone_is_not_promoted(run, size, cause):
    cut(run, size) if size else (run / "ledger.sqlite").unlink()
    with pytest.raises(FedidsError, match=cause):
        command("model", "promote", run / "sites/north")


def test_a_partys_status_fails_for_a_ledger_that_is_edited_and_its_overview_for_one_that_is_gone(
    made, tmp_path
):
    folder = shutil.copytree(made.coordinator, tmp_path / "coordinator")
    with closing(StatusWriter(folder, "coordinator", "coordinator")) as party:
        party.report(connected=("north",), round=3)
        command("federation", "status", folder)
        change(folder, EDITS["data"])
        assert "damaged at block 6: its data has been" in command("federation", "status", folder, status=1)
        (folder / "ledger.sqlite").unlink()
        assert "The ledger is missing" in Visitor(folder).first.text


def test_no_page_waits_for_a_large_ledger_or_vouches_for_it_meanwhile(run, monkeypatch):
    may_go_on, check = threading.Event(), overview.check
    monkeypatch.setattr(checked_ledger, "_FEW_BLOCKS", 0)
    monkeypatch.setattr(overview, "check", lambda store: may_go_on.wait(60) and check(store))
    visitor = Visitor(run)
    for outcome in ("3 of 3 rounds", "is damaged at block 6"):
        for path in (
            "federation",
            "ledger",
            "ledger/3",
            "report",
            "sites/north/models",
            "sites/east/standing",
        ):
            page = visitor.get(path)
            assert (page.status, "The ledger is being checked" in page.text) == (200, True)
        may_go_on.set()
        until(lambda: "being checked" not in visitor.get("federation").text)
        assert outcome in visitor.get("federation").text
        may_go_on.clear()
        change(run, EDITS["entry"])

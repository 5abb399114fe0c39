"""Commands and pages that only read work on a read-only file system, and a change says why it cannot."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from fedids.detection.store.database import Store
from tests.command import command
from tests.detection.support import chat, detecting, write_log
from tests.paths import ROOT
from tests.read_only import on_read_only

pytestmark = pytest.mark.slow

READING = (
    "incidents list --json",
    "incidents hosts",
    "incidents history",
    "response list",
    "suppress list",
    "traffic",
    "gain",
)
# One process does it all, since starting one takes longer than any of the commands.
PROGRAM = """
import json, sys
from pathlib import Path
from fedids.core.errors import FedidsError
from tests.command import command
from tests.console.support import Visitor

def outcome(words):
    try:
        return command(*words)
    except FedidsError as error:
        return f"refused: {error}"

commands, folders = json.loads(sys.argv[1])
pages = {folder: Visitor(Path(folder)) for folder in folders}
said = {" ".join(words): outcome(words) for words in commands}
failed = [
    (folder, path, page.text[-600:])
    for folder, visitor in pages.items()
    for path, page in visitor.tour().items()
    if page.status != 200
]
form = {"days": 1, "reason": "ours", "host": "10.0.0.1", "peer": "192.0.2.1", "port": 22}
print(json.dumps([said, failed, pages[folders[0]].post("sites/killed/suppressions", **form).text]))
"""


@pytest.fixture(scope="module")
def outcome(made, tmp_path_factory):
    """What was said of a killed detector's state, a stopped one's, those of earlier formats, and a ledger."""
    folder, backups = tmp_path_factory.mktemp("read-only"), tmp_path_factory.mktemp("backups")
    log, killed = write_log(folder / "conn.log", [chat(0)]), folder / "killed"
    with detecting(made.north / "active.safetensors", log, "--state", killed, stdout=subprocess.PIPE) as one:
        assert one.stdout.readline()
    assert (killed / "state.sqlite-wal").stat().st_size
    (shutil.copytree(killed, folder / "copied") / "state.sqlite-shm").unlink()
    shutil.copytree(made.north / "state", folder / "stopped")
    for version in (1, 4):
        shutil.copytree(ROOT / f"tests/stored/state-{version}", folder / f"format-{version}")
    shutil.copy(ROOT / "tests/stored/response-1/response.sqlite", folder / "format-4")
    states = [killed, *(folder / name for name in ("copied", "stopped", "format-1", "format-4"))]
    centre = shutil.copytree(made.coordinator, folder / "coordinator")

    commands = [[*words.split(), state] for words in READING for state in states]
    commands += [["backup", one, backups / one.name] for one in (*states, centre)]
    commands += [["ledger", "verify", centre]]
    commands += [["suppress", "add", one, "--reason=ours", "--host=10.0.0.1", "--yes"] for one in states]
    given = json.dumps([commands, [killed, states[-1], centre]], default=str)
    line = on_read_only(folder, sys.executable, "-c", PROGRAM, given)
    return folder, backups, *json.loads(subprocess.check_output(line, cwd=ROOT))


def test_commands_read_all_that_was_committed(outcome, tmp_path):
    folder, backups, said, _, _ = outcome
    assert {words: text for words, text in said.items() if "refused" in text and " add " not in words} == {}
    for name in ("killed", "copied", "stopped", "format-1", "format-4"):
        with Store(shutil.copytree(folder / name, tmp_path / name)) as store:
            ids = [one.id for one in store.incidents()]
        assert ids
        assert [one["id"] for one in json.loads(said[f"incidents list --json {folder / name}"])] == ids
    command("restore", backups / "copied", tmp_path / "restored")
    assert "10.0.7.7" in command("incidents", "list", tmp_path / "restored")


def test_every_page_shows(outcome):
    assert outcome[3] == []


def test_a_change_says_that_the_folder_is_read_only(outcome):
    folder, _, said, _, page = outcome
    for text in (page, *(text for words, text in said.items() if " add " in words)):
        assert re.search(rf"{folder}/\S+ is read-only, so nothing was changed", text)

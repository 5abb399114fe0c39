import json
import os
import shutil
import subprocess
import sys
from dataclasses import astuple
from datetime import UTC, datetime

import pytest

from fedids.deployment.response import open_responder
from fedids.detection.store.database import Store
from tests.detection.office import clock
from tests.detection.support import chat, write_log
from tests.outputs.made_up import incident
from tests.paths import STORED
from tests.read_only import on_read_only


@pytest.mark.slow
def test_from_a_log_to_a_block_and_back(fedids, model_file, tmp_path):
    def states():
        actions = json.loads(fedids("response", "list", tmp_path, "--json").stdout)
        return {action["address"]: action for action in actions}

    log = write_log(tmp_path / "conn.log", [chat(at) for at in clock(100, 6, 0.3)])
    fedids("detect", model_file, log, "--state", tmp_path)
    before = states()
    assert {before[address]["state"] for address in ("10.0.7.7", "198.51.100.7")} == {"proposed"}
    id, as_ana = before["198.51.100.7"]["id"], {**os.environ, "SUDO_USER": "ana"}
    done = fedids("response", "approve", tmp_path, id, "--reason", "IRC", env=as_ana)
    assert "nothing is blocked yet" in done.stderr
    assert states()["198.51.100.7"]["state"] == "active"
    fedids("response", "undo", tmp_path, id)
    assert states()["198.51.100.7"]["state"] == "ended"
    assert "approved by ana: IRC" in fedids("response", "show", tmp_path, id).stdout
    assert "no action" in fedids("response", "undo", tmp_path, "f00", status=2).stderr


def test_a_replay_names_the_wrong_blocks_and_changes_nothing(fedids, rig, tmp_path):
    found = [incident("10.0.7.7"), incident("10.0.7.7", "203.0.113.14", users=9)]
    for one in found:
        rig.store.save(one)
    rig.store.set_verdict(found[0].id, "false")
    (tmp_path / "trial.toml").write_text('[[approve]]\nfamilies = ["botnet"]')
    done = fedids("response", "replay", rig.folder, tmp_path / "trial.toml")
    assert "1 block, of which 1 for incidents marked false" in done.stderr
    assert "left to a person: Many hosts use it" in done.stdout
    assert rig.responder.actions() == []


def test_actions_of_format_version_1_open_whole(tmp_path):
    for example in ("state-1", "response-1"):
        shutil.copytree(STORED / example, tmp_path, dirs_exist_ok=True)
    with open_responder(tmp_path) as responder:
        responder.clock = lambda: datetime(2026, 3, 10, tzinfo=UTC)
        assert responder.refresh() is None
        assert [(one.title, one.state, *astuple(one.history[-1])[1:]) for one in responder.actions()] == [
            ("Block 203.0.113.11", "active", "approved", "ana", "confirmed"),
            ("Block 203.0.113.66", "ended", "declined", "ben", "our auditor"),
        ]


def test_actions_with_several_grounds_in_format_version_1_open_whole_and_rest_on_them_all(rig):
    """`actions.json` is what the release that stored them listed. Its last block is of a medium peer."""
    then, folder = datetime(2026, 3, 9, 12, tzinfo=UTC), rig.folder.parent / "upgraded"
    ends = (("203.0.113.13", "10.0.0.1"), ("203.0.113.13", "10.0.0.2"), ("203.0.113.14", "10.0.0.1"))
    found = [incident(*pair, "brute-force", last=then) for pair in ends]
    found.append(incident("10.0.7.7", "203.0.113.15", last=then, weight=2.0))
    shutil.copytree(STORED / "response-1-grounds", folder)
    before = json.loads((folder / "actions.json").read_text())
    with Store(folder, create=True) as store, open_responder(folder) as responder:
        for one in found:
            store.save(one)
        responder.clock = lambda: then
        for _ in ("as migrated", "after a look at every incident"):
            after = json.loads(json.dumps([one.to_dict() for one in responder.actions()]))
            assert [{key: one[key] for key in before[0]} for one in after] == before
            assert responder.refresh() is None
        store.set_verdict(found[0].id, "false")
        (block,) = responder.actions(incident=found[0].id)
        assert (block.state, block.incident) == ("active", found[1].id)


@pytest.mark.slow
def test_on_a_read_only_disk_an_action_that_ran_out_is_listed_as_expired(rig):
    rig.wait(hours=-2)
    rig.add(incident("203.0.113.13", "10.0.0.1", "brute-force"))
    rig.responder.approve(rig.action("203.0.113.13").id, "ana", hours=1)
    command = on_read_only(
        rig.folder, sys.executable, "-m", "fedids", "response", "list", rig.folder, "--json"
    )
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (block,) = json.loads(done.stdout)
    assert (block["state"], block["history"][-1]["event"]) == ("ended", "expired")
    assert "read-only" in done.stderr

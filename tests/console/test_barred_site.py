"""Four deployed sites under the default defence, of which west sends updates that are far too large."""

import json
import shutil
from dataclasses import replace

import httpx
import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.models.store import ModelStore
from fedids.deployment.running.participation import read_closing, read_standing
from fedids.deployment.running.site_rows import LogLearner
from fedids.deployment.upkeep.doctor.site import check_model
from tests.command import command
from tests.console.command import console_on
from tests.console.support import Page, Visitor
from tests.deployment.running.test_service import until_idle
from tests.deployment.test_investigating import TRAINING, found
from tests.deployment.test_upgrade import running

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, train = found(tmp_path_factory.mktemp("barred"), TRAINING), LogLearner.train

    def poisoning(learner, plan, state):
        update = train(learner, plan, state)
        return replace(update, vector=-20 * update.vector) if learner.local.data.name == "west" else update

    with pytest.MonkeyPatch.context() as patch, running(folder) as coordinator:
        patch.setattr(LogLearner, "train", poisoning)
        until_idle(coordinator)
    return folder


@pytest.fixture
def north(home, tmp_path):
    return shutil.copytree(home / "north", tmp_path / "north", symlinks=True)


def test_a_barred_sites_own_pages_and_commands_tell_it_why(home):
    why = "barred when training 1 closed. Its update was left out of round 1: its update is larger"
    with console_on(home / "west") as address, httpx.Client(follow_redirects=True, trust_env=False) as client:
        first = client.get(address).url
        standing, models = (Page(client.get(first.join(page))) for page in ("standing", "models"))
    assert (why in standing.text, why in models.text, "Standing barred" in standing.text) == (
        True,
        True,
        True,
    )
    assert why in command("federation", "status", home / "west", status=1)
    assert any(level == "problem" and why in text for level, text in check_model(home / "west"))
    honest = Visitor(home / "north").get("sites/north/standing").text
    assert ("Standing good" in honest, "was barred" in honest) == (True, False)


@pytest.mark.parametrize("party", ["coordinator", "core"])
def test_the_ledgers_holders_see_the_bar_and_do_not_vouch_for_the_model(home, party):
    page = Visitor(home / party).first
    assert "west: Barred after round 1; none of its updates is in the model" in page.text
    assert ("west barred" in page.text, "absent" in page.text) == (True, False)
    assert "Only the sites can tell what its model learned" in page.text


def test_a_standing_from_an_earlier_training_is_not_shown_as_good(north):
    read_standing(north).updated(training=2).write(north / "standing.json")
    text = Visitor(north).get("sites/north/standing").text
    assert ("Training 2 has given this site no model" in text, "Standing good" in text) == (True, False)


def test_a_model_shows_its_blocks_hash_beside_its_own(north):
    store, signed = ModelStore(north), read_closing(north).model
    text = Visitor(north).get("sites/north/models").text
    assert f"Hash of its file {store.candidate().sha256[:12]}" in text
    assert f"Hash in that block {signed[:12]}" in text
    assert "no sign of tampering" in text
    assert f"{signed}, of the shared weights alone" in command("model", "show", store.path(1))
    assert "Model 1 is active" in command("model", "promote", north)


def test_a_changed_proof_shows_no_standing_and_lets_no_model_be_promoted(north):
    for path in (north / "closing.proof.json", north / "models/1.proof.json"):
        proof = json.loads(path.read_text())
        path.write_text(json.dumps(proof | {"head": proof["head"].replace('"west"', '"east"')}))
    visitor = Visitor(north)
    assert "proves nothing" in visitor.get("sites/north/standing").text
    assert "Its origin cannot be shown" in visitor.get("sites/north/models").text
    assert "was not promoted" in visitor.post("sites/north/models/promote", number=1).text
    with pytest.raises(FedidsError, match=r"was not promoted: .*1\.proof\.json proves nothing"):
        command("model", "promote", north)
    assert ModelStore(north).active() is None

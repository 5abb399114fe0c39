import random
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from fedids.core.errors import FedidsError
from fedids.deployment.upkeep.doctor.detector import check_state
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.detection.store.recovery import recover
from fedids.detection.store.schema import FILE_NAME
from tests.outputs.made_up import incident

pytestmark = pytest.mark.slow

PAGE = 4096


@pytest.fixture(scope="module")
def sound(model, attacked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    detect(model, attacked, state=folder)
    with Store(folder) as store:
        store.suppress(Suppression("ours", datetime.now(UTC) + timedelta(1), host="10.0.0.1"))
        for number in range(200):
            store.save(incident(f"10.1.0.{number}"))
        store.set_verdict(incident("10.1.0.199").id, "true")
    return folder


@pytest.fixture
def file(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "state") / FILE_NAME


def test_a_damaged_summary_is_told_by_all_and_costs_only_the_recent_traffic(file, attacked, fedids):
    with Store(file.parent) as store:
        store.run(
            "UPDATE summaries SET content = CAST(substr(content, 1, 40) AS BLOB) WHERE name = 'services'"
        )
    assert "fedids recover" in fedids("detect", attacked, "--state", file.parent, status=2).stderr
    with pytest.raises(FedidsError, match="damaged summary"):
        list(check_state(file.parent))
    assert "recent traffic are lost" in fedids("recover", file.parent).stdout
    with Store(file.parent) as store:
        assert store.count() == 202
    fedids("detect", attacked, "--state", file.parent)


@pytest.mark.parametrize(
    "content", [b"", b"x", b"not a database" * 500], ids=["emptied", "a byte", "overwritten"]
)
def test_a_lost_state_is_refused_by_all_until_it_is_recovered(content, file, model, attacked):
    file.write_bytes(content)
    for use in (lambda: Store(file.parent), lambda: detect(model, attacked, state=file.parent)):
        with pytest.raises(FedidsError, match="fedids recover"):
            use()
    assert (recover(file.parent).backup / FILE_NAME).read_bytes() == content
    assert detect(model, attacked, state=file.parent).incidents


def test_a_damaged_page_costs_only_the_incidents_on_it(file, fedids, model, attacked):
    content = bytearray(file.read_bytes())
    at = content.rindex(b'"host":"10.1.0.100"') // PAGE * PAGE
    content[at : at + PAGE] = bytes(PAGE)
    file.write_bytes(content)
    assert "any others are lost" in fedids("recover", file.parent).stdout
    with Store(file.parent) as store:
        assert 190 <= sum(one.host.startswith("10.1.") for one in store.incidents(limit=-1)) < 200
        assert (store.incident(incident("10.1.0.199").id).verdict, len(store.suppressions())) == ("true", 1)
    again = detect(model, attacked, state=file.parent)
    assert again.skipped == again.counts.rows


@pytest.mark.parametrize("seed", range(6))
def test_after_any_damage_the_detector_runs_again(seed, file, model, attacked):
    dice, content = random.Random(seed), bytearray(file.read_bytes())
    for _ in range(8):
        at = dice.randrange(PAGE, len(content) - 500)
        content[at : at + 500] = dice.randbytes(500)
    file.write_bytes(content[: dice.randrange(len(content))] if seed % 2 else content)
    assert recover(file.parent).incomplete
    assert recover(file.parent) is None
    assert detect(model, attacked, state=file.parent).status.rows_read


def test_a_sound_state_is_left_alone_and_one_in_use_is_refused(file):
    before = file.read_bytes()
    assert (recover(file.parent), file.read_bytes()) == (None, before)
    with Store(file.parent), pytest.raises(FedidsError, match="open in another program"):
        recover(file.parent)


def test_removing_the_file_is_a_fresh_start(file, model, attacked):
    file.unlink()
    assert detect(model, attacked, state=file.parent).skipped == 0

import pytest

from fedids.detection.run import detect
from fedids.detection.store.database import Store
from fedids.models.file import save_model
from tests.detection.support import HOUR, chat, ordinary, rule_model, scan, write_log


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "state", create=True) as store:
        yield store


@pytest.fixture(scope="session")
def model():
    return rule_model()


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(model, path)
    return path


@pytest.fixture(scope="session")
def attacked(tmp_path_factory):
    """Three hours of ordinary traffic, with one scan and one bot."""
    beacons = [chat(HOUR + 300 * n) for n in range(12)]
    return write_log(tmp_path_factory.mktemp("logs") / "conn.log", ordinary(3), scan(2 * HOUR), beacons)


@pytest.fixture(scope="session")
def incidents(model, attacked):
    return detect(model, attacked).incidents

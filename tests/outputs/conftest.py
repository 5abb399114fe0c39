import pytest

from fedids.detection.store.database import Store
from tests.detection.conftest import attacked, incidents, model, model_file  # noqa: F401
from tests.outputs.made_up import incident


@pytest.fixture
def outbox(tmp_path):
    """A state folder in which five alerts wait, from the hosts 10.0.0.0 to 10.0.0.4."""
    with Store(tmp_path / "state", create=True) as store:
        for number in range(5):
            store.post(incident(f"10.0.0.{number}"))
        yield store

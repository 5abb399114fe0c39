from datetime import UTC, datetime, timedelta

import pytest

from fedids.deployment.response import open_responder
from fedids.detection.store.database import Store


class Rig:
    """A state folder, and a responder whose clock can be put forward."""

    def __init__(self, store, responder):
        self.store, self.responder, self.folder = store, responder, store.folder
        self._ahead = timedelta()
        responder.clock = self.now

    def now(self):
        return datetime.now(UTC) + self._ahead

    def wait(self, **time):
        self._ahead += timedelta(**time)

    def add(self, *incidents):
        for incident in incidents:
            self.store.save(incident)
        return self.states()

    def states(self):
        """The state of the latest action for each address."""
        assert self.responder.refresh() is None
        return {action.address: action.state for action in reversed(self.responder.actions())}

    def action(self, address):
        return self.responder.actions(address=address)[0]

    def policy(self, text):
        (self.folder / "response.toml").write_text(text)


@pytest.fixture
def rig(tmp_path):
    with Store(tmp_path / "state", create=True) as store, open_responder(store.folder) as responder:
        store.set_note("home", ["10.0.0.0/8", "198.51.100.0/24"])
        yield Rig(store, responder)

"""Running a model over a site's past logs as its detector would, without touching its state or alerting."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedids.detection.engine import Engine
from fedids.detection.incidents.incident import Incident
from fedids.detection.ingest.reading import reading_options_for, unread
from fedids.detection.peers.vouches import VOUCHES_FILE
from fedids.detection.pipeline import process_all
from fedids.detection.settings import Settings, settings_in_force
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.flows import ReadOptions
from fedids.flows.reading import Paths
from fedids.models.model import Model


@dataclass(frozen=True)
class Replay:
    """Past logs to run models over.

    The suppressions, vouches, home networks and settings of `state` apply.
    """

    paths: Paths
    options: ReadOptions | None = None
    home: Sequence[str] = ()
    settings: Settings | None = None
    state: Path | None = None

    def incidents(self, model: Model) -> list[Incident]:
        """Return the incidents that the model gives.

        It counts as the federation's, so they record its gains.
        """
        model = model.with_notes(ledger={})
        with tempfile.TemporaryDirectory(prefix="fedids-") as folder, Store(folder, create=True) as store:
            settings = self._copy_state(store)
            engine = Engine(model, store, durable=False, home=self.home, settings=settings)
            with closing(unread(self.paths, reading_options_for(model, self.options), None, {})) as groups:
                process_all(engine, groups)
            return store.incidents(limit=-1)

    def _copy_state(self, store: Store) -> Settings | None:
        """Give the store what the site has told its detector, and return the settings that apply."""
        if not (self.state and (self.state / FILE_NAME).exists()):
            return self.settings
        if (self.state / VOUCHES_FILE).exists():
            shutil.copy(self.state / VOUCHES_FILE, store.folder)
        with Store(self.state) as own:
            store.set_note("home", own.note("home"))
            for rule in own.suppressions():
                if not rule.expired:
                    store.suppress(rule)
            return settings_in_force(own, self.settings)

"""Loading a replaced model file into a running detector."""

import logging
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.watching import file_version
from fedids.detection.engine import Engine
from fedids.models.file import load_model

_LOG = logging.getLogger("fedids")


class ModelWatch:
    """Notices when the model file is replaced. A bad replacement leaves the old model at work."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tried = self._seen = file_version(self._path)
        self.model = load_model(path)

    def refresh(self, engine: Engine) -> None:
        before, self._seen = self._seen, file_version(self._path)
        # A file that changed since the last look may be half copied.
        if self._seen == self._tried or self._seen != before:
            return
        self._tried = self._seen
        try:
            engine.use(load_model(self._path))
        except (FedidsError, OSError) as error:
            engine.health.report("model", f"The new model was not taken up, and the old one goes on: {error}")
        else:
            engine.health.clear("model")
            _LOG.info("now detecting with model %s", engine.status.model[:12])
        engine.analyse()
        engine.commit()

"""Taking up a new model under a running detector."""

import logging
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.detection.engine import Engine
from fedids.models.file import load_model

_LOG = logging.getLogger("fedids")


class ModelWatch:
    """Notices when the model file is replaced. A bad replacement leaves the old model at work."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tried = self._seen = self._stamp()
        self.model = load_model(path)

    def _stamp(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def refresh(self, engine: Engine) -> None:
        before, self._seen = self._seen, self._stamp()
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
        engine.review()
        engine.commit()

"""Detection from end to end: over logs that are complete, or following live ones."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.detection.engine import Engine, Watchlist
from fedids.detection.following import Feed
from fedids.detection.health import Status
from fedids.detection.incidents import SEVERITIES, Incident
from fedids.detection.reading import reading_options_for, unread
from fedids.detection.recovery import detector_lock
from fedids.detection.store import Store
from fedids.flows import ReadOptions, Tally
from fedids.flows.reading import Paths
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.outputs.alerts import FORMATS
from fedids.outputs.delivery import Courier
from fedids.outputs.metrics import serving_metrics
from fedids.outputs.sinks import open_sink
from fedids.outputs.sinks.sink import Destination

_LOG = logging.getLogger("fedids")
# Seconds between looks at an idle log, reviews of health, and prunings of old incidents.
_POLL, _REVIEW, _PRUNE = 0.2, 10.0, 3600.0


@dataclass(frozen=True)
class Summary:
    """One run's new and grown incidents, most severe first. `skipped` flows were read by an earlier run."""

    incidents: list[Incident]
    status: Status
    tally: Tally
    skipped: int
    suppressed: int
    undelivered: str | None
    repeated: int = 0
    """Flows that a second sensor reported as well."""
    home_flows: int = 0
    """Flows with a home address at either end."""


def detect(
    model: Model | Path | str | None,
    paths: Paths,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str | None = None,
    format: str = "ecs",
    watchlist: Watchlist | None = None,
    options: ReadOptions | None = None,
    home: Sequence[str] = (),
) -> Summary:
    """Find the incidents in logs, then send one alert for each, if `to` says where.

    Without a model the behaviours run alone. `home` lists the site's own networks.
    """
    model = load_model(model) if isinstance(model, Path | str) else model
    courier = None if to is None else _courier(to, format)
    with _own_store(state) as store:
        engine, cursor = Engine(model, store, watchlist, state is not None, home), store.cursor
        tally, skipped, before = Tally(), 0, replace(engine.status)
        for flows, seen in unread(paths, reading_options_for(model, options), store if state else None):
            engine.process([flows], seen.save if seen else None)
            tally, skipped = tally + flows.tally, skipped + flows.tally.rows - flows.table.height
        engine.look_back()
        engine.review()
        store.prune()
        incidents = store.changed_since(cursor, limit=-1)[0]
        incidents.sort(
            key=lambda incident: (-SEVERITIES.index(incident.severity), incident.first, incident.id)
        )
        store.hasten()
        failure = courier.deliver(store) if courier else None
        suppressed = engine.status.flows_suppressed - before.flows_suppressed
        repeated = engine.status.rows_repeated - before.rows_repeated
        return Summary(
            incidents, store.status(), tally, skipped, suppressed, failure, repeated, engine.home_flows
        )


def follow(
    model: Path | str | None,
    paths: Sequence[Path | str],
    stop: threading.Event,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str = "-",
    format: str = "ecs",
    watchlist: Watchlist | None = None,
    options: ReadOptions | None = None,
    home: Sequence[str] = (),
    metrics: str | None = None,
    silence: float = 900.0,
) -> Status:
    """Detect on live logs until `stop` is set. `silence` is the seconds without a flow that give an alert."""
    model_file, courier = _ModelFile(Path(model)) if model else None, _courier(to, format)
    first_model = model_file.model if model_file else None
    options = reading_options_for(first_model, options)
    with ExitStack() as stack:
        store = stack.enter_context(_own_store(state))
        engine = Engine(first_model, store, watchlist, state is not None, home)
        engine.health.clear("model")
        feeds = [stack.enter_context(closing(Feed(path, store, options))) for path in dict.fromkeys(paths)]
        if metrics:
            stack.enter_context(serving_metrics(metrics, store.folder))
        store.hasten()
        _LOG.info("following %s", ", ".join(feed.name for feed in feeds))
        with courier.in_background(store.folder) as delivery:
            started = pruned = time.monotonic()
            reviewed = started - _REVIEW
            while not (stop.is_set() or delivery.done() or all(feed.ended for feed in feeds)):
                if model_file:
                    model_file.refresh(engine)
                for feed in feeds:
                    if batches := feed.poll():
                        engine.status.lag = max(feed.lag for feed in feeds)
                        engine.process(batches, feed.save)
                if not any(feed.more for feed in feeds):
                    engine.look_back(only_if_due=True)
                now = time.monotonic()
                if now - reviewed >= min(_REVIEW, silence / 2):
                    _review(engine, feeds, silence, started)
                    reviewed = now
                if now - pruned >= _PRUNE:
                    store.prune()
                    pruned = now
                stop.wait(0 if any(feed.more for feed in feeds) else _POLL)
            engine.look_back()
            _review(engine, feeds, silence, started)
        delivery.result()
        courier.deliver(store)
        return store.status()


def _review(engine: Engine, feeds: Sequence[Feed], silence: float, started: float) -> None:
    if silent := [feed.name for feed in feeds if time.monotonic() - feed.last_flow >= silence]:
        message = (
            f"No usable flow has come from {', '.join(silent)} for {silence:g} seconds. Check the sensor."
        )
        engine.health.report("silent", message)
    elif all(feed.last_flow > started for feed in feeds):
        engine.health.clear("silent")
    engine.status.lag = max(feed.lag for feed in feeds)
    engine.review()


class _ModelFile:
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


def _courier(to: Destination | Path | str, format: str) -> Courier:
    if format.lower() not in FORMATS:
        raise FedidsError(f"there is no alert format '{format}'. Choose from: {', '.join(FORMATS)}")
    return Courier(
        open_sink(to if isinstance(to, Destination) else Destination(str(to))), FORMATS[format.lower()]
    )


@contextmanager
def _own_store(state: Path | str | None) -> Iterator[Store]:
    """The state folder, for this detector alone, or a temporary one."""
    with ExitStack() as stack:
        folder = state or stack.enter_context(tempfile.TemporaryDirectory(prefix="fedids-"))
        stack.enter_context(detector_lock(Path(folder)))
        yield stack.enter_context(Store(folder, create=True))

"""Detection from end to end: over logs that are complete, or following live ones."""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.detection.detector import Detector, Watchlist
from fedids.detection.following import Feed
from fedids.detection.health import Status
from fedids.detection.incidents import SEVERITIES, Incident
from fedids.detection.memory import Seen
from fedids.detection.store import Store
from fedids.flows import Flows, ReadOptions, Tally, stream_flows
from fedids.flows.reading import Paths
from fedids.models.file import load_model
from fedids.models.model import Model
from fedids.models.scoring import read_ahead, reading_options, with_context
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


def detect(
    model: Model | Path | str,
    paths: Paths,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str | None = None,
    format: str = "ecs",
    watchlist: Watchlist | None = None,
    options: ReadOptions | None = None,
) -> Summary:
    """Find the incidents in logs, then send one alert for each, if `to` says where."""
    model = model if isinstance(model, Model) else load_model(model)
    courier = None if to is None else _courier(to, format)
    with _own_store(state) as store:
        detector, cursor = Detector(model, store, watchlist, durable=state is not None), store.cursor
        batches, tally, skipped = stream_flows(paths, reading_options(model, options)), Tally(), 0
        suppressed = detector.status.flows_suppressed
        # A stored host context must be in step with the stored position, so it cannot run ahead.
        steps = _unread(read_ahead(batches), store) if state else zip(with_context(batches), repeat(None))
        for flows, seen in steps:
            detector.process([flows], seen.save if seen else None, in_context=not state)
            tally, skipped = tally + flows.tally, skipped + flows.tally.rows - flows.table.height
        detector.review()
        store.prune()
        incidents = store.changed_since(cursor, limit=-1)[0]
        incidents.sort(
            key=lambda incident: (-SEVERITIES.index(incident.severity), incident.first, incident.id)
        )
        store.hasten()
        failure = courier.deliver(store) if courier else None
        suppressed = detector.status.flows_suppressed - suppressed
        return Summary(incidents, store.status(), tally, skipped, suppressed, failure)


def _unread(batches: Iterator[Flows], store: Store) -> Iterator[tuple[Flows, Seen]]:
    flows, seen = next(batches, None), Seen(store)
    while flows:
        following = next(batches, None)
        more = following is not None and following.source == flows.source
        yield replace(flows, table=seen.fresh(flows.table, more=more)), seen
        flows, seen = following, seen if more else Seen(store)


def follow(
    model: Path | str,
    paths: Sequence[Path | str],
    stop: threading.Event,
    *,
    state: Path | str | None = None,
    to: Destination | Path | str = "-",
    format: str = "ecs",
    watchlist: Watchlist | None = None,
    options: ReadOptions | None = None,
    metrics: str | None = None,
    silence: float = 900.0,
) -> Status:
    """Detect on live logs until `stop` is set. `silence` is the seconds without a flow that give an alert."""
    model_file, courier = _ModelFile(Path(model)), _courier(to, format)
    options = reading_options(model_file.model, options)
    with ExitStack() as stack:
        store = stack.enter_context(_own_store(state))
        detector = Detector(model_file.model, store, watchlist, durable=state is not None)
        detector.health.clear("model")
        feeds = [stack.enter_context(closing(Feed(path, store, options))) for path in dict.fromkeys(paths)]
        if metrics:
            stack.enter_context(serving_metrics(metrics, store.folder))
        store.hasten()
        _LOG.info("following %s", ", ".join(feed.name for feed in feeds))
        with courier.in_background(store.folder) as delivery:
            started = pruned = time.monotonic()
            reviewed = started - _REVIEW
            while not (stop.is_set() or delivery.done() or all(feed.ended for feed in feeds)):
                model_file.refresh(detector)
                for feed in feeds:
                    if batches := feed.poll():
                        detector.status.lag = max(feed.lag for feed in feeds)
                        detector.process(batches, feed.save)
                now = time.monotonic()
                if now - reviewed >= min(_REVIEW, silence / 2):
                    _review(detector, feeds, silence, started)
                    reviewed = now
                if now - pruned >= _PRUNE:
                    store.prune()
                    pruned = now
                stop.wait(0 if any(feed.more for feed in feeds) else _POLL)
            _review(detector, feeds, silence, started)
        delivery.result()
        courier.deliver(store)
        return store.status()


def _review(detector: Detector, feeds: Sequence[Feed], silence: float, started: float) -> None:
    if silent := [feed.name for feed in feeds if time.monotonic() - feed.last_flow >= silence]:
        message = (
            f"No usable flow has come from {', '.join(silent)} for {silence:g} seconds. Check the sensor."
        )
        detector.health.report("silent", message)
    elif all(feed.last_flow > started for feed in feeds):
        detector.health.clear("silent")
    detector.status.lag = max(feed.lag for feed in feeds)
    detector.review()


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

    def refresh(self, detector: Detector) -> None:
        before, self._seen = self._seen, self._stamp()
        # A file that changed since the last look may be half copied.
        if self._seen == self._tried or self._seen != before:
            return
        self._tried = self._seen
        try:
            detector.use(load_model(self._path))
        except (FedidsError, OSError) as error:
            detector.health.report(
                "model", f"The new model was not taken up, and the old one goes on: {error}"
            )
        else:
            detector.health.clear("model")
            _LOG.info("now detecting with model %s", detector.status.model[:12])
        detector.review()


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
        store = stack.enter_context(Store(folder, create=True))
        if not try_lock(stack.enter_context((store.folder / "detect.lock").open("w"))):
            raise FedidsError(f"another detector is using {folder}. Stop it, or give another --state.")
        yield store

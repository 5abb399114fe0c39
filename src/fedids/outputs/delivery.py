"""Emptying the outbox into a sink. An alert leaves the outbox only once the sink has it."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedids.detection.store import Store
from fedids.outputs.alerts import Format
from fedids.outputs.sinks.files import StandardOutput
from fedids.outputs.sinks.sink import Refused, Sink

_LOG = logging.getLogger("fedids")
_POLL, _LONGEST_PAUSE, _AFTER_REFUSAL = 0.05, 5.0, 3600.0


@dataclass(frozen=True)
class Courier:
    sink: Sink
    render: Format

    def deliver(self, store: Store, stop: threading.Event | None = None) -> str | None:
        """Send what is waiting. Returns what went wrong, if anything did."""
        failure = None
        while not (stop and stop.is_set()) and (alerts := store.waiting(self.sink.batch)):
            try:
                self.sink.send([(alert, self.render(alert)) for alert in alerts.values()])
            except Refused as error:
                # Set aside, so that one alert cannot hold up all the others.
                store.postpone(list(alerts), _AFTER_REFUSAL)
                failure = f"{self.sink.name} refused an alert: {error}"
            except OSError as error:
                if isinstance(self.sink, StandardOutput):
                    raise
                failure = f"cannot send alerts to {self.sink.name}: {error.strerror or error}"
                break
            else:
                store.delivered(alerts)
        if failure:
            store.set_note("delivery", failure)
        return failure

    @contextmanager
    def in_background(self, folder: Path) -> Iterator[Future[None]]:
        """Deliver from another thread, so that a slow or dead receiver never delays detection."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            try:
                yield thread.submit(self._keep_delivering, folder, stop)
            finally:
                stop.set()

    def _keep_delivering(self, folder: Path, stop: threading.Event) -> None:
        pause, before = _POLL, None
        with Store(folder) as store:
            while not stop.wait(pause):
                failure = self.deliver(store, stop)
                if failure and not before:
                    _LOG.warning("%s. Alerts wait in the outbox until it takes them.", failure)
                elif before and not failure and not store.status().waiting:
                    _LOG.warning("%s takes alerts again", self.sink.name)
                    store.set_note("delivery", None)
                pause, before = min(2 * pause, _LONGEST_PAUSE) if failure else _POLL, failure

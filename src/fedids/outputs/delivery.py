"""Sends the alerts in a detector's outbox to a sink. An alert leaves the outbox only once the sink has it."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from fedids.core.errors import FedidsError
from fedids.detection.incidents.incident import Incident
from fedids.detection.store.database import Store
from fedids.outputs.alerts import FORMATS, Format
from fedids.outputs.alerts.shortening import render_within
from fedids.outputs.sinks import open_sink
from fedids.outputs.sinks.files import StandardOutput
from fedids.outputs.sinks.sink import Busy, Destination, Rejection, Sink

_LOG = logging.getLogger("fedids")
# The outbox is checked every _POLL seconds. While a receiver fails, the pause doubles up to _LONGEST_PAUSE.
_POLL, _LONGEST_PAUSE = 0.05, 5.0
# A refused alert is tried again after _FIRST_RETRY seconds, which doubles up to _LONGEST_RETRY. If the
# receiver blamed the alert itself, it waits for _BLAMED_RETRY.
_FIRST_RETRY, _LONGEST_RETRY, _BLAMED_RETRY = 2.0, 300.0, 3600.0
# A run that is ending waits at most this many seconds for a busy receiver.
_BUSY_TIMEOUT = 30.0


class Dispatcher:
    def __init__(self, sink: Sink, render: Format) -> None:
        self._sink, self._render = sink, render
        self._retries: dict[str, float] = {}
        self._busy_until = 0.0

    @classmethod
    def to(cls, to: Destination | Path | str, format: str) -> Self:
        if format.lower() not in FORMATS:
            raise FedidsError(f"there is no alert format '{format}'. Choose from: {', '.join(FORMATS)}")
        return cls(
            open_sink(to if isinstance(to, Destination) else Destination(str(to))), FORMATS[format.lower()]
        )

    def deliver(self, store: Store) -> str | None:
        """Try every waiting alert, before a run ends. If some still wait afterwards, return the reason."""
        deadline = time.monotonic() + _BUSY_TIMEOUT
        while self._busy_until < deadline:
            time.sleep(max(0, self._busy_until - time.monotonic()))
            store.retry_now()
            asked = self._busy_until
            self._send_due(store, threading.Event())
            if self._busy_until == asked:
                break
        return store.status().problems.get("delivery")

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
        pause, failing = _POLL, False
        with Store(folder) as store:
            while not stop.wait(max(pause, self._busy_until - time.monotonic())):
                failure = self._send_due(store, stop)
                if failure and not failing:
                    _LOG.warning("%s. Alerts wait in the outbox until it takes them.", failure)
                    failing = True
                elif failing and not store.status().waiting:
                    _LOG.warning("%s takes alerts again", self._sink.name)
                    store.set_note("delivery", None)
                    failing = False
                pause = min(2 * pause, _LONGEST_PAUSE) if failure else _POLL

    def _send_due(self, store: Store, stop: threading.Event) -> str | None:
        """Try each due alert once, unless the receiver itself fails. Return the last failure, if any."""
        failure, retries = None, {}
        while not stop.is_set() and (alerts := store.waiting(self._sink.batch)):
            try:
                refusals = self._sink.send([(alert, self._line(alert)) for alert in alerts.values()])
            except OSError as error:
                if isinstance(self._sink, StandardOutput):
                    raise
                if isinstance(error, Busy):
                    self._busy_until = time.monotonic() + error.seconds
                failure = f"cannot send alerts to {self._sink.name}: {error.strerror or error}"
                break
            store.delivered({ticket: alert for ticket, alert in alerts.items() if alert.id not in refusals})
            for ticket, alert in alerts.items():
                if refusal := refusals.get(alert.id):
                    # The alert is set aside until all others have been tried, and gets its real delay below.
                    store.postpone([ticket], _BLAMED_RETRY)
                    retries[ticket] = self._next_retry(alert.id, refusal)
                    failure = f"{self._sink.name} refused an alert: {refusal}"
                else:
                    self._retries.pop(alert.id, None)
        for ticket, seconds in retries.items():
            store.postpone([ticket], seconds)
        if failure:
            store.set_note("delivery", failure)
        return failure

    def _line(self, alert: Incident) -> str:
        most_bytes = getattr(self._sink, "line_bytes", None)
        return render_within(alert, self._render, most_bytes) if most_bytes else self._render(alert)

    def _next_retry(self, id: str, refusal: Rejection) -> float:
        self._retries[id] = min(2 * self._retries.get(id, _FIRST_RETRY / 2), _LONGEST_RETRY)
        return _BLAMED_RETRY if refusal.lasting else self._retries[id]

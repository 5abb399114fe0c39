"""The loop of a live detector. It polls followed logs and routers' ports, and checks each input's health."""

import logging
import math
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import wait

from fedids.core.text import listed, printable
from fedids.detection.engine import Engine
from fedids.detection.health.exporters import ExporterHealth
from fedids.detection.health.monitor import InputStatus
from fedids.detection.ingest.following import FollowedInput, due
from fedids.detection.ingest.merging import time_reached
from fedids.detection.store.database import Store
from fedids.flows import Flows
from fedids.listening.listener import Listener

_LOG = logging.getLogger("fedids")
# These are the seconds between two polls of an idle log, and between two health checks.
_POLL, _HEALTH_CHECK = 0.2, 10.0
# Datagrams have no position to save. Unless a finding is urgent, their commits take at most this share of the
# time, or else come this many seconds apart.
_COMMITS_SHARE, _LONGEST_DELAY = 0.02, 5.0
_FAULTS_NAMED = 3


def begin_inputs(store: Store, names: Collection[str]) -> None:
    """Store the names of the inputs that a new run follows. A run on complete logs follows none.

    Problems of the earlier inputs are forgotten, since no later flow of theirs could clear them.
    """
    status = store.status()
    with store.transaction():
        if status.inputs.keys() - names or (names and not status.inputs):
            status.problems = {kind: text for kind, text in status.problems.items() if kind == "memory"}
            store.set_note("sensors", None)
        elif not names:
            status.problems.pop("silent", None)
        unread = InputStatus(latest_flow=None, read_at=None, awaited=True, fault=None)
        status.inputs = {name: {**status.inputs.get(name, unread), "awaited": True} for name in names}
        store.set_note("status", status)


class LiveInputs:
    """Passes what arrives in logs and on ports to the engine.

    An input that gives no flow for `silence` seconds raises a health alert.
    """

    def __init__(
        self,
        engine: Engine,
        logs: Sequence[FollowedInput],
        listeners: Sequence[Listener],
        exporters: ExporterHealth,
        silence: float,
    ) -> None:
        self._engine, self._logs, self._listeners = engine, logs, listeners
        self._exporters, self._silence = exporters, silence
        self._started = time.monotonic()
        self._checked = self._started - _HEALTH_CHECK
        self._has_changes, self._commit_at = False, 0.0
        for verb, inputs in (("following", logs), ("listening on", listeners)):
            if inputs:
                _LOG.info("%s %s", verb, ", ".join(one.name for one in inputs))
        self._note_faults()
        for warning in engine.status.unreadable:
            _LOG.warning("%s", printable(warning))

    @property
    def ended(self) -> bool:
        return not self._listeners and all(log.ended for log in self._logs)

    def poll(self) -> None:
        heard = {listener: listener.poll() for listener in self._listeners}
        self._take({log: log.poll() for log in due(self._logs)}, heard)
        if time.monotonic() - self._checked >= min(_HEALTH_CHECK, self._silence / 2):
            self._check_health()

    def pause(self, stop: threading.Event) -> None:
        """Wait until there may be more to poll. A batch of datagrams ends the wait at once."""
        if any(log.more for log in self._logs):
            return
        if connections := [one.connection for one in self._listeners if one.connection]:
            wait(connections, _POLL)
        else:
            stop.wait(_POLL)

    def finish(self) -> None:
        """Take in the datagrams that have arrived, and the records that still wait for others."""
        for listener in self._listeners:
            listener.stop()
        for listener in self._listeners:
            while listener.connection:
                self._take({}, {listener: listener.poll(_POLL)})
        heard = {listener: listener.flush() for listener in self._listeners}
        self._take({log: log.flush() for log in self._logs}, heard)
        self._check_health()

    def _take(
        self, arrived: Mapping[FollowedInput, Sequence[Flows]], by_port: Mapping[Listener, Sequence[Flows]]
    ) -> None:
        """Give the new batches to the engine, and commit if that is due.

        A health alert is committed together with the position, so a crash cannot hide a loss.
        """
        engine, heard = self._engine, [flows for batches in by_port.values() for flows in batches]
        for log, batches in arrived.items():
            self._note_arrival(log.name, batches)
        for listener, batches in by_port.items():
            self._note_arrival(listener.name, batches)
        engine.status.lag = max([log.lag for log in self._logs] + [one.lag for one in self._listeners])
        logs = [log for log, batches in arrived.items() if batches or log.unsaved or log.losses]
        for log in logs:
            for cause in log.losses:
                _LOG.warning("%s", printable(cause))
            if log.losses:
                engine.health.report_losses(log.losses)
                log.losses.clear()
            engine.health.count_records(log.name, log.take_counts())
        for listener in self._listeners:
            while listener.reports:
                self._exporters.count(listener.name, listener.reports.pop(0))

        def save_positions() -> None:
            for log in logs:
                log.save()

        if logs or heard:
            engine.observe([*(flows for log in logs for flows in arrived[log]), *heard])
            self._has_changes = True
        began = time.monotonic()
        is_due = began >= self._commit_at or engine.should_commit or engine.has_urgent_findings
        if logs or engine.health.alerts or (self._has_changes and is_due):
            engine.commit(save_positions)
            self._has_changes = False
            self._commit_at = began + min((time.monotonic() - began) / _COMMITS_SHARE, _LONGEST_DELAY)

    def _note_arrival(self, name: str, batches: Sequence[Flows]) -> None:
        if filled := [flows for flows in batches if any(map(len, flows.tables.values()))]:
            self._engine.status.inputs[name] = InputStatus(
                latest_flow=time_reached(filled[-1], 1.0), read_at=time.time(), awaited=False, fault=None
            )

    def _note_faults(self) -> None:
        for log in self._logs:
            shown = self._engine.status.inputs[log.name]
            shown["fault"] = log.fault
            if log.optional or log.last_flow == math.inf:
                shown["awaited"] = False

    def _check_health(self) -> None:
        now, health = time.monotonic(), self._engine.health
        self._note_faults()
        expected = {log.name: log.last_flow for log in self._logs if not log.optional}
        expected |= {listener.name: listener.last_flow for listener in self._listeners}
        expected |= self._exporters.last_heard
        if silent := [name for name, last in expected.items() if now - last >= self._silence]:
            message = f"No usable flow has come from {listed(silent)} for {self._silence:g} seconds."
            advice = " ".join(health.status.unreadable[:_FAULTS_NAMED]) or "Check the sensor."
            health.report("silent", f"{message} {advice}", silent)
        elif all(last > self._started for last in expected.values()):
            health.clear("silent")
        self._exporters.check()
        self._engine.analyse()
        self._engine.commit()
        self._checked = now

"""The loops that keep the actions up to date, and keep each enforcer in step with them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fedids.core.errors import FedidsError
from fedids.outputs.response.enforcers import Enforcer
from fedids.outputs.response.responder import Responder
from fedids.outputs.sinks.sink import Busy

_LOG = logging.getLogger("fedids")
# The state is checked every _POLL seconds, and a failed enforcer is tried again after _RETRY. An unchanged
# set of actions is applied again after _REPEAT, which restores what a reload of the firewall has flushed.
_POLL, _RETRY, _REPEAT = 0.5, 5.0, 20.0


def enforce(responder: Responder, enforcer: Enforcer) -> None:
    """Apply the active actions once, and record the outcome. Raise `OSError` if the enforcer fails."""
    try:
        enforcer.apply(responder.actions("active"), responder.clock())
    except OSError as error:
        responder.report(enforcer.name, str(error))
        raise
    responder.report(enforcer.name, None)


def keep_enforcing(responder: Responder, enforcer: Enforcer, stop: threading.Event) -> None:
    failure: str | None = None
    applied, due = None, 0.0
    while not stop.is_set():
        active = {(action.id, action.expires) for action in responder.actions("active")}
        if time.monotonic() >= due or (active != applied and not failure):
            before, applied, failure, pause = failure, active, None, _REPEAT
            try:
                enforce(responder, enforcer)
            except OSError as error:
                failure, pause = str(error), error.seconds if isinstance(error, Busy) else _RETRY
            if bool(failure) != bool(before):
                _LOG.warning("%s: %s", enforcer.name, failure or "it works again")
            due = time.monotonic() + pause
        stop.wait(_POLL / 2)


def keep_refreshing(responder: Responder, stop: threading.Event) -> None:
    before = None
    while not stop.is_set():
        if (problem := responder.refresh()) and problem != before:
            _LOG.warning("%s", problem)
        before = problem
        stop.wait(_POLL)


@contextmanager
def refreshing(open_responder: Callable[[], Responder]) -> Iterator[None]:
    """Keep the actions up to date from a thread beside a detector.

    Errors are logged, and detection goes on.
    """
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            try:
                with open_responder() as responder:
                    keep_refreshing(responder, stop)
            except (FedidsError, OSError) as error:
                _LOG.warning("nothing is proposed until this is fixed: %s", error)
                stop.wait(60)

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        try:
            yield
        finally:
            stop.set()
    working.result()


EnforcerFactory = Callable[[Responder], Enforcer]


def run(
    open_responder: Callable[[], Responder], enforcers: Sequence[EnforcerFactory], stop: threading.Event
) -> None:
    """Refresh and enforce until `stop` is set.

    Each enforcer has its own thread, so that a slow orchestrator never delays the firewall.
    """

    def work(factory: EnforcerFactory | None) -> None:
        try:
            with open_responder() as responder:
                if factory:
                    keep_enforcing(responder, factory(responder), stop)
                else:
                    keep_refreshing(responder, stop)
        finally:
            stop.set()

    with ThreadPoolExecutor(1 + len(enforcers)) as threads:
        list(threads.map(work, [None, *enforcers]))

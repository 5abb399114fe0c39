"""Keeping an organisation's services running, each as a process of its own."""

import ctypes
import logging
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.core.machine import try_lock
from fedids.core.text import how_it_ended, printable
from fedids.deployment.running.services import Service, services_of
from fedids.deployment.running.status import describe

PROGRAM = (sys.executable, "-P", "-m", "fedids")  # -P: nothing is imported from a party's folder
STOP_SECONDS = 60
TURNED_AWAY = 3
"""A party exits with this status when the coordinator says that it is revoked."""

_LOCK_FILE = "up.lock"
_LOOK_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0
_STEADY_SECONDS = 60
"""A process that ran for this long starts again after only the first pause."""
_PR_SET_PDEATHSIG = 1
_LOG = logging.getLogger("fedids")


@dataclass
class _Child:
    service: Service
    process: subprocess.Popen[bytes]
    started: float
    kill_at: float | None = None
    """Once the process has been asked to stop, it is killed if it still runs at this time."""
    half_line: bytes = b""


class Supervisor:
    """Starts the wanted services, restarts those that end, and stops those that changed or are not wanted."""

    def __init__(self, program: Sequence[str] = PROGRAM, stop_seconds: float = STOP_SECONDS) -> None:
        self._program, self._stop_seconds = program, stop_seconds
        self._children: dict[str, _Child] = {}
        self._retry: dict[Service, tuple[float, float]] = {}  # when to start it, and the pause before that
        self._output = selectors.DefaultSelector()

    def reconcile(self, wanted: Sequence[Service], seconds: float = 0.2) -> None:
        """Bring the processes a step closer to `wanted`, and relay their messages for up to `seconds`."""
        now = time.monotonic()
        for child in list(self._children.values()):
            if child.process.poll() is not None:
                self._reap(child)
            elif child.kill_at is None and child.service not in wanted:
                child.process.terminate()
                child.kill_at = now + self._stop_seconds
            elif child.kill_at and now > child.kill_at:
                _LOG.warning("%s did not stop in %g s, and is killed", child.service.name, self._stop_seconds)
                child.process.kill()
        for service in wanted:
            if service.name not in self._children and now >= self._retry.get(service, (0, 0))[0]:
                try:
                    self._start(service)
                except OSError as error:
                    self._postpone(service, f"could not start: {describe(error)}", 0)
        for key, _ in self._output.select(seconds):
            self._relay(key.data)

    def close(self) -> None:
        while self._children:
            self.reconcile((), 0.05)
        self._output.close()

    def _start(self, service: Service) -> None:
        with ExitStack() as stack:
            output = None
            if service.secret_output:
                service.secret_output.unlink(missing_ok=True)
                output = os.open(service.secret_output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                stack.callback(os.close, output)
            process = subprocess.Popen(
                [*self._program, *service.words],
                cwd=service.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                process_group=0,
                preexec_fn=_end_with_parent,
            )
        assert process.stderr
        os.set_blocking(process.stderr.fileno(), False)
        child = self._children[service.name] = _Child(service, process, time.monotonic())
        self._output.register(process.stderr, selectors.EVENT_READ, child)
        where = f". Its address is in {service.secret_output}" if service.secret_output else ""
        _LOG.info("started %s as process %d%s", service.name, process.pid, where)

    def _relay(self, child: _Child, *, ended: bool = False) -> None:
        pipe = child.process.stderr
        if not pipe or pipe.closed:
            return
        chunk = pipe.read()  # all that is there: None if that is nothing, and empty at the pipe's end
        ended = ended or chunk == b""
        lines = (child.half_line + (chunk or b"")).split(b"\n")
        child.half_line = b"" if ended else lines.pop()
        for line in filter(None, lines):
            text = line.decode(errors="replace").removeprefix("fedids: ")
            _LOG.info("%s: %s", child.service.name, printable(text))
        if ended:
            self._output.unregister(pipe)
            pipe.close()

    def _reap(self, child: _Child) -> None:
        service, status = child.service, child.process.returncode
        with suppress(ProcessLookupError):
            os.killpg(child.process.pid, signal.SIGKILL)  # its own children may hold its locks
        self._relay(child, ended=True)
        del self._children[service.name]
        if service.secret_output:
            with suppress(OSError):
                service.secret_output.unlink()
        if child.kill_at:
            _LOG.info("stopped %s", service.name)
        elif status == TURNED_AWAY:
            self._retry[service] = (math.inf, 0)
            _LOG.error("%s has been revoked, and is not started again", service.name)
        else:
            self._postpone(service, how_it_ended(status), time.monotonic() - child.started)

    def _postpone(self, service: Service, cause: str, ran: float) -> None:
        last = 0 if ran > _STEADY_SECONDS else self._retry.get(service, (0, 0))[1]
        pause = min(max(2 * last, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._retry[service] = (time.monotonic() + pause, pause)
        _LOG.warning("%s %s, and starts again in %g s", service.name, cause, pause)


def supervise(folder: Path, stopped: Callable[[], bool]) -> None:
    """Run the folder's services until `stopped`.

    It keeps reading the folder, so a party that joins is started.
    """
    wanted, problem, looked = services_of(folder), "", time.monotonic()
    with (folder / _LOCK_FILE).open("w") as lock:
        if not try_lock(lock):
            raise FedidsError(f"`fedids up` is running {folder} already. Stop it first.")
        supervisor = Supervisor()
        try:
            while not stopped():
                supervisor.reconcile(wanted)
                if time.monotonic() - looked > _LOOK_SECONDS:
                    looked = time.monotonic()
                    try:
                        wanted, problem = services_of(folder), ""
                    except (FedidsError, OSError) as error:
                        if problem != (problem := printable(describe(error))):
                            _LOG.error("nothing changes until this is repaired: %s", problem)
        finally:
            supervisor.close()


def _end_with_parent() -> None:
    """Have the kernel stop this process when the supervisor dies, so that it cannot keep its
    folder locked.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

"""Child processes for trying a federation on one machine. None outlives the block that started it."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from fedids.core.errors import FedidsError

Found = TypeVar("Found")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _children_of(pid: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == pid:
                children.append(int(stat.parent.name))
    return children


class Processes:
    """Each process has a name, and writes its output to `logs`/NAME.log."""

    def __init__(self, logs: Path, environment: Mapping[str, str] | None = None) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self._logs = logs
        self.environment = {**os.environ, **(environment or {})}
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.running):
            self.kill(name)

    def start(self, name: str, command: Sequence[object], *, answered: bool = False) -> None:
        """If `answered`, its standard input is a pipe."""
        with (self._logs / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.PIPE if answered else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment,
                process_group=0,
            )

    def call(self, command: Sequence[object]) -> None:
        """Run a command to its end, with this process's output."""
        words = [str(word) for word in command]
        if subprocess.run(words, env=self.environment, check=False).returncode:
            raise FedidsError(f"{' '.join(words)} failed")

    def log(self, name: str) -> str:
        return (self._logs / f"{name}.log").read_text(errors="replace")

    def kill(self, name: str) -> None:
        """`kill -9`, of the process and of those that it started."""
        process = self.running.pop(name)
        # Flower's SuperLink gives its child a process group of its own.
        for group in (process.pid, *(_children_of(process.pid) if process.poll() is None else ())):
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        process.communicate()

    def stop(self, names: Sequence[str]) -> dict[str, int]:
        """Ask processes to end, as a service manager does, and give their exit statuses."""
        for name in names:
            self.running[name].terminate()
        statuses = {name: self.running[name].wait(60) for name in names}
        for name in names:
            self.kill(name)
        return statuses

    def wait_for(self, what: str, find: Callable[[], Found | None], seconds: float = 600) -> Found:
        """The first true value of `find`. A process that fails meanwhile ends the wait."""
        deadline = time.monotonic() + seconds
        while not (found := find()):
            for name, process in self.running.items():
                if process.poll():
                    raise FedidsError(f"{name} ended before {what}:\n{self.log(name)[-2000:]}")
            if time.monotonic() > deadline:
                raise FedidsError(f"waited {seconds:.0f} s in vain until {what}. See {self._logs}.")
            time.sleep(0.2)
        return found

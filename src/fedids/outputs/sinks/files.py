"""Writes alerts as lines, to standard output or to the end of a file."""

import errno
import os
import sys
import time
from pathlib import Path

from fedids.outputs.sinks import deadline
from fedids.outputs.sinks.sink import Alerts, Destination, Rejection

_PIPE_POLL = 0.005


class StandardOutput:
    name, batch = "standard output", 500

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        sys.stdout.writelines(f"{line}\n" for _, line in alerts)
        sys.stdout.flush()
        return {}


class FileSink:
    """Opens the file for every batch, so that it can be rotated at any time."""

    batch = 500

    def __init__(self, destination: Destination) -> None:
        self.name, self._path = destination.to, Path(destination.to)
        self._is_cut = False
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.is_fifo():
            self._path.open("ab").close()

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        lines = "".join(f"{line}\n" for _, line in alerts).encode()
        if self._path.is_fifo():
            self._pipe(b"\n" + lines if self._is_cut else lines)
            return {}
        with self._path.open("ab") as file:
            regular = self._path.is_file()
            # A crash or a full disk may have left half a line, which must not spoil the next one.
            if regular and file.tell() and not self._ends_line():
                file.write(b"\n")
            file.write(lines)
            file.flush()
            if regular:
                os.fsync(file.fileno())
        return {}

    def _pipe(self, lines: bytes) -> None:
        """Write to a named pipe, whose reader may be missing or may have stopped reading."""
        until, descriptor = time.monotonic() + deadline.DEADLINE, None
        try:
            while lines:
                try:
                    if descriptor is None:
                        descriptor = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
                    written = os.write(descriptor, lines)
                    self._is_cut, lines = not lines[:written].endswith(b"\n"), lines[written:]
                except OSError as error:
                    if error.errno not in (errno.ENXIO, errno.EAGAIN):
                        raise
                    if time.monotonic() > until:
                        raise TimeoutError(
                            f"nothing read them within {deadline.DEADLINE:g} seconds"
                        ) from None
                    time.sleep(_PIPE_POLL)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _ends_line(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"\n"

"""Alerts as lines, on standard output or appended to a file."""

import os
import sys
from pathlib import Path

from fedids.outputs.sinks.sink import Alerts, Destination, Rejection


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
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.is_fifo():
            self._path.open("ab").close()

    def send(self, alerts: Alerts) -> dict[str, Rejection]:
        with self._path.open("ab") as file:
            regular = self._path.is_file()
            # A crash or a full disk may have left half a line, which must not spoil the next one.
            if regular and file.tell() and not self._ends_line():
                file.write(b"\n")
            file.write("".join(f"{line}\n" for _, line in alerts).encode())
            file.flush()
            if regular:
                os.fsync(file.fileno())
        return {}

    def _ends_line(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"\n"

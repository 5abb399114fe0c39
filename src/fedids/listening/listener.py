"""The detector's side of listening on one port. It starts and watches the receiver, and takes its batches."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from socket import SHUT_WR, socketpair

from fedids.core.bounds import BOUNDS
from fedids.core.text import how_it_ended
from fedids.flows import Flows, ReadOptions
from fedids.listening.backlog import Report, unpack
from fedids.listening.collector import find_programs
from fedids.listening.ports import Exporters, Port
from fedids.listening.records import RecordReader

# A record takes about _RECORD_BYTES of the collector's text. The backlog is as large as this many chunks.
_RECORD_BYTES, _BACKLOG_CHUNKS = 128, 12
_RESTART_PAUSE = 2.0


class Listener:
    """Listens on one port. `reports` collects what the receiver has counted.

    Unlike a log, a port has no position from which a restart could continue.
    """

    def __init__(self, port: Port, exporters: Exporters, options: ReadOptions) -> None:
        find_programs(port.is_sflow)
        self.name, self._port, self._exporters = str(port), port, exporters
        self._reader = RecordReader(port, exporters, options)
        self._socket = port.bind(exporters)
        self.reports: list[Report] = []
        self.lag, self.last_flow = 0.0, time.monotonic()
        self.connection: Connection | None = None
        """The connection to the receiver, or None while none runs. It is readable when a batch has come."""
        self._is_stopping, self._overdue_at = False, 0.0
        self._start()

    def _start(self) -> None:
        self._channel, theirs = socketpair()
        settings = {
            "port": self._socket.fileno(),
            "listener": theirs.fileno(),
            "is_sflow": self._port.is_sflow,
            "exporters": self._exporters.texts,
            "batch_records": BOUNDS.chunk_bytes // _RECORD_BYTES,
            "backlog_bytes": BOUNDS.chunk_bytes * _BACKLOG_CHUNKS,
        }
        with theirs:
            self._receiver = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedids.listening.receiver", json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._socket.fileno(), theirs.fileno()],
                process_group=0,
            )
        self.connection, self._started = Connection(self._channel.dup().detach()), time.monotonic()

    def poll(self, timeout: float = 0.0) -> list[Flows]:
        """Return the next batch, and the connections that have waited long enough for more records."""
        if not (self.connection or self._is_stopping) and time.monotonic() > self._started + _RESTART_PAUSE:
            self._start()
        batches, self.lag = [], 0.0
        if message := self._receive(timeout):
            reports, text = unpack(message)
            self.reports += reports
            if origins := [origin for report in reports for origin in report.datagrams]:
                batches.append(self._reader.read(origins, reports[0].first, text))
                self.lag = max(0.0, time.time() - origins[-1].arrived)
                self.last_flow = time.monotonic()
        if time.monotonic() >= self._overdue_at:
            batches += self._reader.overdue()
            self._overdue_at = time.monotonic() + 1
        return batches

    def _receive(self, timeout: float) -> bytes | None:
        try:
            return self.connection.recv_bytes() if self.connection and self.connection.poll(timeout) else None
        except (EOFError, OSError):
            status = self._disconnect()
            if status or not self._is_stopping:
                self.reports.append(Report(failure=f"the receiver {how_it_ended(status)}"))
            return None

    def _disconnect(self) -> int:
        """Wait for the receiver to end, and return its exit status."""
        if self.connection:
            self.connection.close()
        self.connection = None
        self._channel.close()
        return self._receiver.wait()

    def stop(self) -> None:
        """Close the port. `poll` still returns what had arrived, until `connection` is None."""
        self._is_stopping = True
        self._socket.close()
        with suppress(OSError):
            self._channel.shutdown(SHUT_WR)

    def flush(self) -> list[Flows]:
        return self._reader.flush()

    def close(self) -> None:
        self.stop()
        self._disconnect()

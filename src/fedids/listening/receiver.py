"""The process that reads one port, so that no pause of the detector lets the socket overflow.

One thread moves datagrams from the socket to the backlog. The other has the collector decode them, and sends
the listener a report and the collector's text for each batch. When the listener closes its end, or dies, the
socket is closed at once, and the process ends after the last batch.
"""

import json
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.listening.backlog import Backlog, Report, pack
from fedids.listening.collector import Collector, CollectorFailed
from fedids.listening.ports import Exporters

# A batch that is not full is sent after _INTERVAL seconds. Each batch has a fixed cost, so one with fewer
# than _FEW_RECORDS waits twice as long.
_INTERVAL, _FEW_RECORDS = 0.1, 10
# An idle collector gets an empty batch after this many seconds, since only that shows that its plugin works.
_HEARTBEAT = 3.0
# At least this many seconds lie between two starts of the collector.
_RESTART_PAUSE = 2.0
# The listener's connection is checked after every _BURST datagrams. Once it closes, _LAST_BURST are read.
_BURST, _LAST_BURST = 256, 100_000


class _Receiver:
    def __init__(self, listener: Connection, is_sflow: bool, backlog: Backlog, batch_records: int) -> None:
        self._listener, self._is_sflow, self._backlog = listener, is_sflow, backlog
        self._batch_records, self._is_open = batch_records, True
        self._changed, self._due = threading.Condition(), 0.0
        self._submitted: list[Report] = []
        self._has_decoded = False

    def receive(self, port: socket.socket) -> None:
        port.setblocking(False)
        try:
            # The listener never writes, so its connection becomes readable only when it closes.
            listener = self._listener.fileno()
            while listener not in select.select([port.fileno(), listener], [], [])[0]:
                if not self._read(port, _BURST):
                    time.sleep(0.001)  # lets some gather, which costs less than waking for each
            self._read(port, _LAST_BURST)
        finally:
            port.close()
            with self._changed:
                self._is_open = False
                self._changed.notify()

    def _read(self, port: socket.socket, most: int) -> bool:
        """Move at most `most` datagrams to the backlog. Return whether more may be waiting."""
        with self._changed:
            try:
                for _ in range(most):
                    content, (sender, source_port, *_) = port.recvfrom(0xFFFF)
                    self._backlog.add(content, sender, source_port, time.time())
            except BlockingIOError:
                return False
            finally:
                if self._backlog.records >= self._batch_records:
                    self._changed.notify()
        return True

    def decode(self, folder: Path) -> None:
        """Run collectors, one after another, until the port is closed and the backlog is empty."""
        while True:
            started, self._has_decoded = time.monotonic(), False
            try:
                with closing(Collector(self._is_sflow, folder, self._batch_records)) as collector:
                    return self._feed(collector)
            except CollectorFailed as error:
                failure = f"pmacct {error}"
            except (FedidsError, OSError) as error:
                failure = f"pmacct could not be run ({error})"
            with self._changed:
                is_last = not self._is_open
                self._submitted.append(self._backlog.take(sys.maxsize)[0] if is_last else Report())
                if self._has_decoded:  # otherwise a template may be the cause of the failure
                    self._backlog.announce_again()
            for report in self._submitted:
                report.drop_batch(failure)
            self._send(len(self._submitted), b"")
            if is_last:
                return None
            time.sleep(max(0, started + _RESTART_PAUSE - time.monotonic()))

    def _feed(self, collector: Collector) -> None:
        def submit_next() -> None:
            if self._backlog.records >= self._batch_records:
                self._submit(collector)

        while self._submitted or self._wait(collector):
            if not self._submitted:
                self._submit(collector)
            text, is_ahead = collector.collect(submit_next)
            self._send(len(self._submitted) - 1 if is_ahead else len(self._submitted), text)
            self._has_decoded = True

    def _wait(self, collector: Collector) -> bool:
        """Wait until the next batch is due. False means that there will be none."""
        least, idle_until = _FEW_RECORDS, time.monotonic() + _HEARTBEAT
        with self._changed:
            while True:
                self._changed.wait_for(self._is_urgent, self._due - time.monotonic())
                collector.check()
                self._due = time.monotonic() + _INTERVAL
                if not self._is_open or (self._backlog.has_news and self._backlog.records >= least):
                    return self._backlog.has_news
                if time.monotonic() >= idle_until:
                    return True
                least = 0

    def _is_urgent(self) -> bool:
        return self._backlog.records >= self._batch_records or not self._is_open

    def _submit(self, collector: Collector) -> None:
        with self._changed:
            report, batch = self._backlog.take(self._batch_records)
        self._submitted.append(report)
        collector.submit(batch)

    def _send(self, batches: int, text: bytes) -> None:
        reports, self._submitted = self._submitted[:batches], self._submitted[batches:]
        try:
            self._listener.send_bytes(pack(reports, text))
        except ConnectionError:
            sys.exit()


def main(
    port: int, listener: int, is_sflow: bool, exporters: list[str], batch_records: int, backlog_bytes: int
) -> None:
    """Run the receiver. `port` and `listener` are file descriptors that the listener has passed on."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the listener says when to stop
        signal.signal(number, lambda *_: None)
    backlog = Backlog(is_sflow, Exporters(exporters), backlog_bytes)
    receiver = _Receiver(Connection(listener), is_sflow, backlog, batch_records)
    threading.Thread(target=receiver.receive, args=[socket.socket(fileno=port)], daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="fedids-collector-") as folder:
        receiver.decode(Path(folder))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

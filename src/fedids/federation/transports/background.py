"""Asynchronous rounds over any transport: each request in flight waits in a thread of its own."""

import queue
import threading
import time
from collections.abc import Mapping

from fedids.federation.transports import Transport

# A site that has not answered by then is asked again, from the newest model.
_LONGEST_FLIGHT = 3600.0


class Background:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._ended: queue.SimpleQueue[tuple[str, bytes | None]] = queue.SimpleQueue()

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        return self._transport.exchange(requests, timeout)

    def now(self) -> float:
        return time.monotonic()

    def send(self, requests: Mapping[str, bytes]) -> None:
        for name, request in requests.items():
            threading.Thread(target=self._carry, args=(name, request), daemon=True).start()

    def receive(self, count: int, timeout: float | None) -> dict[str, bytes | None]:
        end = None if timeout is None else self.now() + timeout
        ended: dict[str, bytes | None] = {}
        while True:
            try:
                left = None if end is None else max(0.0, end - self.now())
                name, answer = self._ended.get(block=len(ended) < count, timeout=left)
            except queue.Empty:
                return ended
            ended[name] = answer

    def _carry(self, name: str, request: bytes) -> None:
        answer = None
        try:
            answer = self._transport.exchange({name: request}, _LONGEST_FLIGHT).get(name)
        finally:
            self._ended.put((name, answer))

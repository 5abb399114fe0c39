"""The embedded transport: parties in this process, side by side in threads, on a virtual clock."""

import os
import random
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from fedids.federation.messages import kind_of, peek
from fedids.federation.transport import Party


@dataclass(frozen=True)
class Conditions:
    """How long each site's training takes, in virtual seconds (1 unless given), and the chance that a site
    fails when it is asked to train. Nothing else takes time or fails."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    failure: float = 0.0
    seed: int = 0


class InProcess:
    """An exception in a party reaches the caller. A name that is not in `parties` is a party that is down."""

    def __init__(
        self, parties: Mapping[str, Party], conditions: Conditions | None = None, workers: int | None = None
    ) -> None:
        self.parties = dict(parties)
        self._conditions = conditions or Conditions()
        self._pool = ThreadPoolExecutor(workers or _cores(), thread_name_prefix="fedids-party")
        self._now = 0.0
        self._tries: Counter[tuple[str, int]] = Counter()
        self._in_flight: dict[str, tuple[float, bytes | None]] = {}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def now(self) -> float:
        return self._now

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        flights = self._carry(requests)
        self._wait_until(max((end for end, _ in flights.values()), default=self._now), timeout)
        return {name: reply for name, (end, reply) in flights.items() if reply and end <= self._now}

    def send(self, requests: Mapping[str, bytes]) -> None:
        self._in_flight |= self._carry(requests)

    def receive(self, count: int, timeout: float | None) -> dict[str, bytes | None]:
        self._wait_until(sorted(end for end, _ in self._in_flight.values())[count - 1], timeout)
        ended = [name for name, (end, _) in self._in_flight.items() if end <= self._now]
        return {name: self._in_flight.pop(name)[1] for name in ended}

    def _wait_until(self, moment: float, timeout: float | None) -> None:
        self._now = max(self._now, moment if timeout is None else min(moment, self._now + timeout))

    def _carry(self, requests: Mapping[str, bytes]) -> dict[str, tuple[float, bytes | None]]:
        return dict(zip(requests, self._pool.map(self._call, requests, requests.values()), strict=True))

    def _call(self, name: str, request: bytes) -> tuple[float, bytes | None]:
        """When the answer arrives, and the answer."""
        party, conditions = self.parties.get(name), self._conditions
        if party is None:
            return self._now, None
        trained = self._now + conditions.seconds.get(name, 1.0)
        if conditions.failure and (number := _round_of(request, "Train")):
            self._tries[name, number] += 1
            draw = random.Random(f"{conditions.seed} {name} {number} {self._tries[name, number]}").random()
            if draw < conditions.failure:
                return trained, None
        reply = party.handle(request)
        return trained if _round_of(reply, "Upload") else self._now, reply


def _round_of(message: bytes, kind: str) -> int:
    """The round of a message of that kind. Zero for any other, as for the statistics, which take no time."""
    return peek(message).round if kind_of(message) == kind else 0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

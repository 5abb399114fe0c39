"""The transport for simulations: all parties are threads of this process, and time is on a virtual clock."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from fedids.core.machine import cores
from fedids.federation.messages import kind_of, peek
from fedids.federation.transports import Endpoint, Transport

# Up to this many parties all run at once. Three keepers taking turns on two cores would leave one core idle.
_FEW = 4

Result = TypeVar("Result")


def _log_fault(name: str, fault: BaseException) -> None:
    logging.getLogger(__name__).error("%s failed: %s", name, fault)


class Threads:
    """The threads in which parties answer. Several federations may share them."""

    def __init__(self, workers: int | None = None) -> None:
        """If `workers` is 0, parties answer in the caller's thread."""
        self._many, self._few = (
            OwnThread() if workers == 0 else ThreadPoolExecutor(count, thread_name_prefix="fedids-party")
            for count in (workers or cores(), _FEW)
        )

    def pool_for(self, parties: int) -> Executor:
        return self._few if parties <= _FEW else self._many

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in (self._many, self._few):
            pool.shutdown(cancel_futures=True)


class OwnThread(Executor):
    """An executor that does each piece of work at once, in the caller's thread."""

    def submit(self, work: Callable[..., Result], /, *arguments: Any, **named: Any) -> Future[Result]:
        future = Future[Result]()
        try:
            future.set_result(work(*arguments, **named))
        except Exception as fault:
            future.set_exception(fault)
        return future


class InProcess:
    """Passes messages to parties in this process. A name that is not in `parties` counts as down."""

    def __init__(
        self,
        parties: Mapping[str, Endpoint],
        workers: int | None = None,
        on_fault: Callable[[str, BaseException], None] = _log_fault,
        threads: Threads | None = None,
    ) -> None:
        self.parties, self._on_fault = dict(parties), on_fault
        self._threads = threads or Threads(workers)

    def close(self) -> None:
        self._threads.__exit__()

    def exchange(self, requests: Mapping[str, bytes], timeout: float | None) -> dict[str, bytes]:
        pool = self._threads.pool_for(len(requests))
        calls = {
            name: pool.submit(self.parties[name].handle, request)
            for name, request in requests.items()
            if name in self.parties
        }
        ended, answers = wait(calls.values(), timeout).done, {}
        for name, call in calls.items():
            if call in ended:
                if fault := call.exception():
                    self._on_fault(name, fault)
                else:
                    answers[name] = call.result()
        return answers


@dataclass(frozen=True)
class Conditions:
    """The delays and failures of a simulated network. Only a site's training takes time or fails."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    """Each site's training takes this many virtual seconds, or 1 if it is not listed."""
    failure: float = 0.0
    """A site fails with this chance when it is asked to train."""
    seed: int = 0
    cut_off: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """These sites cannot be reached from the first round given to the second."""


class VirtualClock:
    """A transport that has every request answered at once, and holds each answer back until its
    virtual time.
    """

    def __init__(self, transport: Transport, conditions: Conditions) -> None:
        self._transport, self._conditions = transport, conditions
        self._now = 0.0
        self._tries: Counter[tuple[str, int]] = Counter()
        self._in_flight: dict[str, tuple[float, bytes | None]] = {}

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
        """Deliver the requests, and return when each one ends, with its answer."""
        failing = {name for name, request in requests.items() if self._fails(name, request)}
        replies = self._transport.exchange({n: r for n, r in requests.items() if n not in failing}, None)
        flights = {}
        for name in requests:
            trained = name in failing or (name in replies and _round_of(replies[name], "Upload"))
            seconds = self._conditions.seconds.get(name, 1.0) if trained else 0.0
            flights[name] = (self._now + seconds, replies.get(name))
        return flights

    def _fails(self, name: str, request: bytes) -> bool:
        cut_off = self._conditions.cut_off.get(name)
        number = _round_of(request, "Train") if self._conditions.failure or cut_off else 0
        if not number:
            return False
        if cut_off and cut_off[0] <= number <= cut_off[1]:
            return True
        self._tries[name, number] += 1
        draw = random.Random(f"{self._conditions.seed} {name} {number} {self._tries[name, number]}")
        return draw.random() < self._conditions.failure


def _round_of(message: bytes, kind: str) -> int:
    """Return the round of a message of this kind, and 0 for any other. Round 0 takes no virtual time."""
    return peek(message).round if kind_of(message) == kind else 0

"""The engine's tables, and the running of its compiled loops over them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from fedids.core.arrays import gather, join
from fedids.core.bounds import BOUNDS
from fedids.core.machine import cores
from fedids.detection.detectors import loops
from fedids.detection.detectors.behaviours.rhythm import SCRATCH
from fedids.detection.state import conversations, roles, segments, sensors, services, storage, timelines, uses
from fedids.detection.state.marks import MARK
from fedids.detection.state.memory import Growing, Memory
from fedids.detection.state.windows import MEMBER, SUMMARY, Windows
from fedids.detection.store import Store

# With fewer events than this, a thread costs more than it saves.
EVENTS_FOR_THREADS = 5000
_MARKS = 4096
_NO_MARKS = np.zeros(0, MARK)


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "fedids-shard")


def _run(
    loop: Callable[..., int], length: int, tables: Iterable[Growing], arguments: Callable[[], tuple[Any, ...]]
) -> None:
    """Run a loop to its end, making room whenever it stops. Its arguments may have changed by then."""
    done = 0
    while done < length:
        for table in tables:
            table.make_room()
        done = loop(done, *arguments())


class _Part:
    """The tables of one shard, or of the site, and the marks that their loops make."""

    def __init__(self, memory: Memory, name: str) -> None:
        self._summaries = memory.add(f"summaries of {name}", SUMMARY)
        self._members = memory.add(f"members of {name}", MEMBER)
        self._marks, self._marked = np.zeros(_MARKS, MARK), np.zeros(16, np.int64)

    def run(self, loop: Callable[..., int], length: int, tables: list[Growing], *rest: Any) -> np.ndarray:
        """Run one of `loops`, and give its marks."""

        def arguments() -> tuple[Any, ...]:
            if 2 * self._marked[0] > len(self._marks):
                self._marks = join([self._marks, np.zeros(len(self._marks), MARK)])
            windows = Windows(self._summaries.table, self._members.table, self._marks, self._marked)
            return windows, *(table.table for table in tables), *rest

        _run(loop, length, [self._summaries, self._members, *tables], arguments)
        count, self._marked[0] = self._marked[0], 0
        return join([self._marks[1 : count + 1]]) if count else _NO_MARKS


class _Shard(_Part):
    def __init__(self, memory: Memory, number: int) -> None:
        super().__init__(memory, name := f"shard {number}")
        self._uses = memory.add(f"uses of {name}", uses.USE)
        self._conversations = memory.add(f"conversations of {name}", conversations.CONVERSATION)
        self._rings = memory.add(f"rings of {name}", conversations.RING)
        self._scratch = np.zeros(SCRATCH)

    def before_site(self, batch: np.ndarray, rows: np.ndarray) -> None:
        _run(loops.before_site, len(rows), [self._uses], lambda: (self._uses.table, batch, rows))

    def after_site(self, batch: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.run(
            loops.of_each_host, len(rows), [self._conversations, self._rings], batch, rows, self._scratch
        )


class Summaries:
    """All that the engine remembers of the traffic. With a store, it carries on from what was saved."""

    def __init__(self, store: Store | None = None) -> None:
        self.memory = memory = Memory(BOUNDS.table_bytes)
        self._store = store
        self._timelines = memory.add("timelines", timelines.TIMELINE, pinned=True)
        self.sensors = memory.add("sensors", sensors.SENSOR)
        self._recent = memory.add("recent flows", sensors.RECENT, pinned=True)
        self._shards = [_Shard(memory, number) for number in range(loops.SHARDS)]
        self._site, self.hosts = _Part(memory, "site"), memory.add("hosts", roles.HOST)
        # The site's two loops share no summaries, or the first would show the second what is still to come.
        self._context, self.services = (
            _Part(memory, "context"),
            memory.add(services.SERVICES, services.SERVICE),
        )
        self._episodes = memory.add("episodes", segments.EPISODE)
        self.segments, self.peers = (
            memory.add("segments", segments.SEGMENT),
            memory.add("peers", segments.PEER),
        )
        if store:
            storage.load(memory, store)

    def admit(self, batch: np.ndarray) -> None:
        """The first step for a batch of events. It flags repeats, and what one-way sensors saw."""
        tables, buckets = (
            (self._timelines, self.sensors, self._recent),
            1 << BOUNDS.recent_flows.bit_length() - 3,
        )
        _run(sensors.observe, len(batch), tables, lambda: (*(one.table for one in tables), buckets, batch))

    def observe(self, batch: np.ndarray, earlier: np.ndarray = _NO_MARKS) -> np.ndarray:
        """The second step.

        It gives the behaviours' marks, with the `earlier` ones, in order of their events.
        """
        rows, counts = np.empty((loops.SHARDS, len(batch)), np.int32), np.zeros(loops.SHARDS, np.int64)
        loops.divide(batch, rows, counts)

        def of_shards(step: Callable[[_Shard, np.ndarray, np.ndarray], Any]) -> list[Any]:
            each = _threads(cores()).map if len(batch) >= EVENTS_FOR_THREADS and cores() > 1 else map
            return list(
                each(lambda n: step(self._shards[n], batch, rows[n, : counts[n]]), range(loops.SHARDS))
            )

        of_shards(_Shard.before_site)
        found = _in_order(
            earlier,
            self._site.run(loops.across_hosts, len(batch), [self.hosts], batch),
            *of_shards(_Shard.after_site),
        )
        weighed = np.zeros(1, np.int64)
        last = self._context.run(loops.in_context, len(batch), [self.services], batch, found, weighed)
        return _in_order(found, last) if len(last) else found

    def fold(self, batch: np.ndarray, found: np.ndarray, most_findings: int) -> np.ndarray:
        """The third step. It adds marks to their segments, and gives the outcome of each."""
        tables, outcomes = (self._episodes, self.segments, self.peers), np.zeros(len(found), segments.OUTCOME)
        _run(
            segments.fold,
            len(found),
            tables,
            lambda: (*(one.table for one in tables), batch, found, outcomes, most_findings),
        )
        return outcomes

    def tidy(self) -> int:
        """The last step.

        It keeps the tables within their bound, and gives the number of live rows that cost.
        """
        return self.memory.tidy(self._expired)

    def saving(self) -> AbstractContextManager[None]:
        """Write the tables in the caller's transaction, while the block runs."""
        return storage.saving(self.memory, self._store, _threads(cores())) if self._store else nullcontext()

    def _expired(self, rows: np.ndarray) -> np.ndarray:
        horizons = sensors.horizons(self.sensors.rows)
        live = sorted(self._timelines.rows["timeline"].tolist())
        # The rows of a timeline that was replaced can never be met again.
        ends = np.array([*(horizons.get(timeline, -np.inf) for timeline in live), np.inf])
        own = np.ascontiguousarray(rows["timeline"])
        places = np.searchsorted(live, own)
        places[np.array([*live, -1])[places] != own] = len(live)
        return np.asarray((rows["expires"] < ends[places]) & (own > 0))


def _in_order(*parts: np.ndarray) -> np.ndarray:
    found = join(list(parts))
    return gather(found, np.argsort(found["event"], kind="stable"))

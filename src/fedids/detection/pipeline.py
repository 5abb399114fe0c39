"""Complete logs through the engine at full speed: its steps run side by side, and commits are few."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Self

from threadpoolctl import threadpool_limits

from fedids.core.bounds import BOUNDS
from fedids.detection.engine import Engine, Work
from fedids.detection.ingest.seen import Marks
from fedids.detection.store import Store
from fedids.flows import Flows

# Seconds. A commit writes the whole history, but other programs cannot write to the state until it comes.
COMMIT_EVERY = 10.0
# A program that waits for SQLite's lock tries ten times a second.
_TURN_OF_OTHERS = 0.12


def process_all(engine: Engine, store: Store, batches: Iterator[tuple[Flows, Marks | None]]) -> None:
    """As `Engine.process` for each batch and then `look_back`, with the same results."""
    # The model's products are too small to share out, and idle BLAS threads would spin.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, batches, None)
        while True:
            wait([coming])
            with store.transaction(), _Steps(engine) as steps:
                due = time.monotonic() + COMMIT_EVERY
                while batch := coming.result():
                    flows, seen = batch
                    if seen:
                        seen.save()
                    coming = reader.submit(next, batches, None)
                    steps.add(flows)
                    # An input that stalls, as a pipe may, must not keep the state locked.
                    if (left := due - time.monotonic()) <= 0 or not wait([coming], left).done:
                        break
                steps.wait()
                if batch is None:
                    return engine.look_back()
                engine.save()
            time.sleep(_TURN_OF_OTHERS)


class _Steps(ExitStack):
    """The caller's thread admits batches, a second judges them, and a third records them."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._judging, self._recording = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._under_way: deque[tuple[Future[None], int]] = deque()

    def __enter__(self) -> Self:
        for step in (self._judging, self._recording):
            self.callback(step.shutdown, cancel_futures=True)
        return self

    def add(self, flows: Flows) -> None:
        judged = self._judging.submit(self._engine.judge, self._engine.admit(flows, self.wait))
        rows = flows.table.height + flows.names.height + flows.ongoing.height
        self._under_way.append((self._recording.submit(self._record, judged), rows))
        self.wait(BOUNDS.under_way)

    def wait(self, rows: int = -1) -> None:
        """Until no more than this many rows are under way. A step's error is raised here."""
        while self._under_way and (self._under_way[0][0].done() or sum(n for _, n in self._under_way) > rows):
            self._under_way.popleft()[0].result()

    def _record(self, judged: Future[Work]) -> None:
        self._engine.record(self._engine.remember(judged.result()))
        self._engine.make_room()

"""Running the engine over complete logs at full speed, with reading on a second thread and few commits."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from threadpoolctl import threadpool_limits

from fedids.detection.engine import Engine
from fedids.detection.ingest.checkpoints import Checkpoints
from fedids.detection.ingest.pieces import Piece
from fedids.detection.ingest.reading import Group
from fedids.flows import ReadCounts

# This is in seconds. A crash loses the work since the last commit, but a commit writes every changed summary.
COMMIT_EVERY = 30.0


def process_all(
    engine: Engine, groups: Iterator[Group], counts_by_source: Mapping[str, ReadCounts] | None = None
) -> None:
    """Give every group to the engine. The results are those of calling `Engine.process` on each.

    `counts_by_source` holds each file's counts of records, which must be complete once `groups` has ended.
    """
    unsaved: list[Checkpoints] = []

    def save_checkpoints() -> None:
        for checkpoints in unsaved:
            checkpoints.save()
        unsaved.clear()

    def prepared() -> tuple[Group, list[Piece]] | None:
        group = next(groups, None)
        return None if group is None else (group, engine.prepare([flows for flows, _ in group]))

    # The model's products are too small to share out, and idle BLAS threads would spin.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as reader:
        due = time.monotonic() + COMMIT_EVERY
        coming = reader.submit(prepared)
        while True:
            # The commit comes on time even if the input stalls, as a pipe may.
            if (
                engine.should_commit
                or time.monotonic() >= due
                or not wait([coming], due - time.monotonic()).done
            ):
                engine.commit(save_checkpoints)
                due = time.monotonic() + COMMIT_EVERY
            if (step := coming.result()) is None:
                break
            (group, pieces), coming = step, reader.submit(prepared)
            engine.observe([flows for flows, _ in group], pieces)
            unsaved += [checkpoints for _, checkpoints in group if checkpoints]
    for file, records in (counts_by_source or {}).items():
        engine.health.count_records(file, records)
    engine.analyse()
    engine.commit(save_checkpoints)

"""Reading complete logs, merged by time, without the rows that the detector has read before."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from fedids.core.errors import FedidsError
from fedids.detection.ingest.checkpoints import Checkpoints, RepeatFilter, RunCheckpoints
from fedids.detection.ingest.merging import STREAMS_AT_ONCE, Batches, interleaved, merged, time_reached
from fedids.detection.ingest.pending_connections import PendingConnections
from fedids.detection.store.database import Store
from fedids.flows import Flows, ReadCounts, ReadOptions
from fedids.flows.connections import log_of
from fedids.flows.files.origins import oldest_first, sensor_of
from fedids.flows.files.sources import Source
from fedids.flows.format import is_joined
from fedids.flows.reading import Inputs, Paths, first_flows
from fedids.flows.record import SYSTEM_LOG, records_in
from fedids.models.model import Model
from fedids.models.scoring import reading_options

Group = list[tuple[Flows, Checkpoints | None]]
"""Batches of different streams that cover one stretch of event time, each with the checkpoints that
it adds.
"""

_GROUPS_AHEAD = 1
_ONLY_TLS = (
    "the logs hold only TLS server names, web requests or leases, in which no behaviour shows. "
    "Add a connection log, such as Zeek's conn.log."
)


def reading_options_for(model: Model | None, options: ReadOptions | None) -> ReadOptions:
    return replace(reading_options(model, options) if model else options or ReadOptions(), activity=True)


def unread(
    paths: Paths, options: ReadOptions, store: Store | None, counts_by_source: dict[str, ReadCounts]
) -> Generator[Group]:
    """Yield the logs' unread rows, merged by time and read ahead on a thread. Close this before the store.

    A stream is one sensor's log of one kind, through its rotations. Save the checkpoints in the order given,
    in the transaction that stores their rows' results. Each file's counts of records are added to
    `counts_by_source`, whether it was read before or not.
    """
    with closing(_groups(paths, options, store, counts_by_source)) as groups, ThreadPoolExecutor(1) as reader:
        coming = deque(reader.submit(next, groups, None) for _ in range(_GROUPS_AHEAD))
        while (group := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, groups, None))
            yield group


def _groups(
    paths: Paths, options: ReadOptions, store: Store | None, counts_by_source: dict[str, ReadCounts]
) -> Generator[Group]:
    """Read the groups that `unread` yields. This runs on the reading thread."""
    run_checkpoints, is_usable = RunCheckpoints(), False
    filters: dict[int, RepeatFilter] = {}

    def fresh(stream: int, flows: Flows | None) -> Group:
        nonlocal is_usable
        if flows:
            is_usable = is_usable or bool(flows.counts.rows or flows.ongoing.height or lookups_in(flows))
            is_usable = is_usable or flows.format == SYSTEM_LOG
            # A state keeps names for the flows of another run.
            is_usable = is_usable or bool(store and flows.names.height)
            counts_by_source[flows.source] = counts_by_source.get(flows.source, ReadCounts()) + records_in(
                flows
            )
        if store is None:
            return [(flows, None)] if flows else []
        own = filters.pop(stream, None) or RepeatFilter(store, run=run_checkpoints)
        if flows is None:
            return [(rest, own.take_checkpoints()) for rest in own.release()]
        filters[stream] = own
        return [(own.fresh(flows, more=True), own.take_checkpoints())]

    with ExitStack() as stack:
        inputs = Inputs(paths, replace(options, salvage=True), stack, skip_useless=True)
        streams = [partial(_batches, inputs, files) for files in _streams(inputs.sources, options)]
        waiting = PendingConnections(store, "waiting", (source.name for source in inputs.sources))
        files, no_checkpoints = dict[int, str](), Checkpoints(store, ()) if store else None
        for step in merged(streams):
            group = _joined([piece for stream, flows in step for piece in fresh(stream, flows)], waiting)
            for stream, flows in step:
                if flows:
                    files[stream] = flows.source
                elif stream in files:
                    group += [(last, no_checkpoints) for last in waiting.end_of_file(files.pop(stream))]
            if group:
                yield _saving(group, waiting)
        if group := [(last, no_checkpoints) for last in waiting.flush()]:
            yield _saving(group, waiting)
        damaged = list(inputs.finish())
        if inputs.sources and not is_usable:
            causes = (cause for flows in damaged for cause in flows.counts.damaged)
            raise FedidsError("\n".join([_ONLY_TLS, *causes]))
        for flows in waiting.add(damaged):
            yield [(flows, None)]


def _joined(records: Group, waiting: PendingConnections) -> Group:
    """Join routers' records into connections. Streams that make up one log are joined in order of time."""
    logs, group = defaultdict[object, Group](list), Group()
    for place, (flows, checkpoints) in enumerate(records):
        logs[log_of(flows) if is_joined(flows.table.columns) else place].append((flows, checkpoints))
    for pieces in logs.values():
        (flows,), checkpoints = waiting.add([interleaved([flows for flows, _ in pieces])]), pieces[0][1]
        advances = tuple(advance for _, own in pieces if own for advance in own.advances)
        group.append((flows, replace(checkpoints, advances=advances) if checkpoints else None))
    return group


def _saving(group: Group, waiting: PendingConnections) -> Group:
    """Make the group's last checkpoints also store the records that are still waiting after it."""
    flows, checkpoints = group[-1]
    return [*group[:-1], (flows, replace(checkpoints, save_waiting=waiting.saver()) if checkpoints else None)]


def lookups_in(flows: Flows) -> int:
    return int((flows.names["kind"] == "dns").sum())


def _streams(sources: list[Source], options: ReadOptions) -> list[list[Source]]:
    """Return the files of each stream. If there are more streams than are read at once, the earliest lead."""
    by_sensor = defaultdict(list)
    for source in sources:
        by_sensor[sensor_of(source.name)].append(source)
    streams = [[files[n] for n in oldest_first([f.name for f in files])] for files in by_sensor.values()]

    def beginning(files: list[Source]) -> float:
        flows = first_flows(files[0], options)
        return (time_reached(flows, 0.1) if flows else None) or -math.inf

    return sorted(streams, key=beginning) if len(streams) > STREAMS_AT_ONCE else streams


def _batches(inputs: Inputs, files: list[Source], block_bytes: Callable[[], int]) -> Batches:
    for file in files:
        yield from inputs.read(file, block_bytes)
        yield None


@contextmanager
def merged_logs(paths: Paths, options: ReadOptions) -> Iterator[Iterator[list[Flows]]]:
    """Read whole logs as a detector does, merged by time and with the peers' names, but without a state."""
    with closing(unread(paths, replace(options, activity=True), None, {})) as groups:
        yield ([flows for flows, _ in group] for group in groups)

"""Complete logs as the batches that a detector has not read yet."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedids.core.errors import FedidsError
from fedids.detection.health import records_in
from fedids.detection.ingest.seen import Seen
from fedids.detection.ingest.sensors import sensor_of
from fedids.detection.store import Store
from fedids.flows import Flows, ReadOptions, Tally, stream_flows
from fedids.flows.reading import Paths
from fedids.flows.record import NO_FLOWS
from fedids.models.model import Model
from fedids.models.scoring import read_ahead, reading_options

# Each open log holds some batches in memory.
_LOGS_AT_ONCE = 8


def reading_options_for(model: Model | None, options: ReadOptions | None) -> ReadOptions:
    return replace(reading_options(model, options) if model else options or ReadOptions(), activity=True)


def unread(
    paths: Paths, options: ReadOptions, store: Store | None, tallies: dict[str, Tally]
) -> Iterator[tuple[Flows, Seen | None]]:
    """Several sensors' logs are read side by side, so that two reports of one flow come close together.

    `tallies` gathers each file's records, read before or not.
    """
    paths = [paths] if isinstance(paths, str | Path) else list(paths)
    by_sensor = defaultdict(list)
    for path in paths:
        by_sensor[sensor_of(str(path))].append(path)
    groups = list(by_sensor.values()) if 1 < len(by_sensor) <= _LOGS_AT_ONCE else [paths]
    failed: list[FedidsError] = []

    def salvaged(group: list[str | Path]) -> Iterator[Flows]:
        try:
            for flows in read_ahead(stream_flows(group, replace(options, salvage=True)), ahead=1):
                tallies[flows.source] = tallies.get(flows.source, Tally()) + records_in(flows)
                yield flows
        except FedidsError as error:  # none of one sensor's files can be read, which must not stop the others
            failed.append(error)
            if len(failed) == len(groups) or not all(
                str(path) == "-" or Path(path).exists() for path in group
            ):
                raise FedidsError("\n".join(dict.fromkeys(map(str, failed)))) from None
            yield Flows(NO_FLOWS, "", str(group[0]), Tally(damaged=(str(error),)))

    streams = list(map(salvaged, groups))
    if store is None:
        return ((flows, None) for flows in heapq.merge(*streams, key=_time))
    return _fresh(heapq.merge(*map(_with_more, streams), key=lambda step: _time(step[0])), store)


def _time(flows: Flows) -> float:
    starts = [table["start"] for table in (flows.table, flows.names) if "start" in table.columns]
    return next((float(str(own.dt.epoch("s").median())) for own in starts if own.count()), 0.0)


def _with_more(batches: Iterator[Flows]) -> Iterator[tuple[Flows, bool]]:
    """Each batch, and whether more of its file follows."""
    flows = next(batches, None)
    while flows:
        following = next(batches, None)
        yield flows, following is not None and following.source == flows.source
        flows = following


def _fresh(steps: Iterator[tuple[Flows, bool]], store: Store) -> Iterator[tuple[Flows, Seen]]:
    open_files: dict[str, Seen] = {}
    for flows, more in steps:
        seen = open_files.pop(flows.source, None) or Seen(store)
        if more:
            open_files[flows.source] = seen
        yield seen.fresh(flows, more=more), seen

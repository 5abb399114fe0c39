"""Telling sensors apart: counting once what two of them see, and noticing one that sees one direction."""

from collections import defaultdict
from collections.abc import Callable

import polars as pl

from fedids.detection.history import TrafficHistory
from fedids.detection.ingest.contacts import TCP
from fedids.detection.store import Store

# Two sensors' clocks, and their ideas of when a flow began, may differ by this many seconds.
_SAME_FLOW = 3.0
# No TCP connection goes on for this many packets without a reply. A scan's are unanswered too, but short.
_LONG = 8
_PAIRS, _LEAST_PAIRS, _LEAST_TARGETS, _MOST_SENSORS = 64, 6, 3, 1000
# A sensor is taken for one-way at the first share of pairs and cleared at the second, so that it cannot flap.
_ONE_WAY = (0.9, 0.5)


class Sensors:
    def __init__(self, store: Store | None, history: TrafficHistory) -> None:
        self._store, self._history = store, history
        saved = (store.note("sensors") if store else None) or {}
        self.one_way = set[str](saved.get("one_way", ()))
        # By sensor, the latest pairs of hosts that show either way whether it sees replies.
        self._pairs: dict[str, dict[tuple[int, int], bool]] = defaultdict(dict)
        self._changed = False
        self._watched = _watched(history.contacts)

    def first_seen(self, contacts: pl.DataFrame, wait: Callable[[], object]) -> pl.Series:
        """For each flow, whether no other sensor has reported it already. `wait` completes the history."""
        if not self._may_overlap(contacts):
            return pl.repeat(True, contacts.height, eager=True)
        wait()
        start, own = pl.col("start"), contacts["start"]
        near = start.is_between(pl.lit(own.min()) - _SAME_FLOW, pl.lit(own.max()) + _SAME_FLOW)
        flow = pl.struct("pair", "src_port").hash()
        earlier, these = (
            table.lazy().filter(near, ~pl.col("ongoing")).select("start", "sensor", flow=flow).collect()
            for table in (self._history.contacts, contacts)
        )
        both = pl.concat([earlier, these]).with_row_index()
        if both["sensor"].n_unique() < 2:
            return pl.repeat(True, contacts.height, eager=True)
        apart = ((pl.col("flow") != pl.col("flow").shift()) | (start.diff() > _SAME_FLOW)).fill_null(True)
        both = both.sort("flow", "start").with_columns(group=apart.cum_sum())
        both = both.with_columns(
            first=pl.col("sensor") == pl.col("sensor").get(pl.col("index").arg_min()).over("group")
        )
        seen = pl.when("first").then(start)
        distance = pl.min_horizontal(start - seen.forward_fill(), seen.backward_fill() - start).over("group")
        # Pings and the like repeat with the same ports, so a match must be nearer than the next repeat.
        repeat = pl.min_horizontal(start.diff(), -start.diff(-1)).over("group", "sensor")
        again = distance <= pl.min_horizontal(repeat / 2, _SAME_FLOW)
        judged = both.select("index", first=pl.col("first") | ~again)
        return judged.sort("index")["first"].tail(contacts.height)

    def _may_overlap(self, contacts: pl.DataFrame) -> bool:
        """Whether two sensors have flows in the time of these. Logs that follow one another do not."""
        these = _watched(contacts)
        self._watched = _watched(pl.concat([self._watched, these]), "first", "last")
        first, last = pl.lit(these["first"].min()) - _SAME_FLOW, pl.lit(these["last"].max()) + _SAME_FLOW
        overlapping = self._watched.filter(pl.col("first") <= last, pl.col("last") >= first).height
        if self._watched.height > _MOST_SENSORS:  # the oldest become one that has no name
            name = pl.when(pl.col("last").rank("ordinal", descending=True) < _MOST_SENSORS / 2).then("sensor")
            self._watched = _watched(self._watched.with_columns(name), "first", "last")
        return overlapping > 1

    def with_directions(self, contacts: pl.DataFrame) -> pl.DataFrame:
        """With `one_way`. At such a sensor a missing reply means nothing, so no flow counts as failed."""
        packets = pl.col("packets_sent", "packets_received")
        silent = (
            (pl.col("protocol") == TCP)
            & (pl.max_horizontal(packets) >= _LONG)
            & (pl.min_horizontal(packets) == 0)
        )
        telling = contacts.select(
            "sensor", "source", "target", silent=silent, both=pl.min_horizontal(packets) > 0
        )
        telling = telling.filter(pl.col("silent") | pl.col("both")).group_by("sensor").tail(50 * _PAIRS)
        latest = telling.unique(["sensor", "source", "target"], keep="last", maintain_order=True)
        for (sensor,), pairs in latest.group_by("sensor"):
            self._judge(
                sensor, pairs.select("source", "target", pl.col("silent").fill_null(False)).tail(_PAIRS)
            )
        blind = pl.col("sensor").cast(pl.String).is_in(list(self.one_way))
        if not self.one_way:
            return contacts
        return contacts.with_columns(
            pl.when(~blind).then(pl.col("received", "packets_received")),
            failed=pl.col("failed") & ~blind,
            one_way=blind,
        )

    def _judge(self, sensor: str, latest: pl.DataFrame) -> None:
        if len(self._pairs) > _MOST_SENSORS:  # files of random names count as a sensor each
            self._pairs.clear()
        pairs = self._pairs[sensor]
        for source, target, silent in latest.iter_rows():
            pairs.pop((source, target), None)
            pairs[source, target] = silent
        self._pairs[sensor] = pairs = dict(list(pairs.items())[-_PAIRS:])
        if len(pairs) < _LEAST_PAIRS:
            return
        share, before = sum(pairs.values()) / len(pairs), len(self.one_way)
        if share >= _ONE_WAY[0] and len({target for _, target in pairs}) >= _LEAST_TARGETS:
            self.one_way.add(sensor)
        elif share < _ONE_WAY[1]:
            self.one_way.discard(sensor)
        self._changed |= before != len(self.one_way)

    def save(self) -> None:
        if self._store and self._changed:
            self._store.set_note("sensors", {"one_way": sorted(self.one_way)})
            self._changed = False


def _watched(flows: pl.DataFrame, first: str = "start", last: str = "start") -> pl.DataFrame:
    """Each sensor's `first` and `last` time."""
    return flows.group_by("sensor").agg(first=pl.col(first).min(), last=pl.col(last).max())

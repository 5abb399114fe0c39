"""A *piece* is rows of one kind from one log, with their events. Pieces are merged into one batch by time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fedids.core.arrays import gather, join
from fedids.detection.ingest import events
from fedids.detection.ingest.actions import action_events
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.flood_events import traffic_events, traffic_in
from fedids.detection.ingest.name_events import name_events
from fedids.detection.ingest.tenants import Tenancy, Tenants
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.peers.signs import is_doubtful
from fedids.features.context import DOUBTFUL_PEER, EndKeys, Values, with_context_columns
from fedids.flows import ACTIVITY_COLUMNS, Flows
from fedids.flows.files.origins import sensor_of

# Events that have the same time are moved ahead by these seconds. So a lease comes first, then a lookup, its
# answers, a claim and a flow. A record, and an open connection, come before the finished connection that they
# are a part of.
_AHEAD = {
    events.CONNECTION: 5e-7,
    events.TRAFFIC: 5e-6,
    events.LEASE: 4e-6,
    events.LOOKUP: 3e-6,
    events.ANSWER: 2e-6,
    events.CLAIM: 1e-6,
    events.ACTION: 1e-6,
}


@dataclass
class Piece:
    """Rows of one kind from one log: finished flows, open connections, records, names or actions."""

    table: pl.DataFrame
    sensor: str
    """The sensor of the rows that name none."""
    events: np.ndarray
    """An event for each row. `merged` moves them into the batch."""
    flows: Flows | None = None
    """The batch that the rows were read in, if they are finished flows."""
    tenancy: Tenancy = field(default_factory=lambda: Tenancy(Home()), kw_only=True)
    details: np.ndarray | None = field(default=None, kw_only=True)
    """A row of `DETAIL` for each row, if they are actions."""
    rows: np.ndarray = None  # type: ignore[assignment]
    """The places of its events in the batch, once it is merged."""
    flags: np.ndarray = None  # type: ignore[assignment]
    """Its events' flags, as they were after `Summaries.normalise`."""
    context: Values | None = None
    signs: np.ndarray | None = field(default=None, kw_only=True)
    """The signs of the whole batch. If this is set, `whole` adds the feature for a doubtful peer."""
    keys: EndKeys = field(init=False)
    """The keys of its sources' and targets' addresses, within their tenant."""
    kind: int = field(init=False)

    def __post_init__(self) -> None:
        self.kind = int(self.events["kind"][0])
        self.tenancy.adopt(self.table, self.events)
        self.keys = self.events["source"].astype(np.uint64), self.events["target"].astype(np.uint64)

    def keep(self, wanted: np.ndarray) -> None:
        self.table, self.rows, self.flags = self.table.filter(wanted), self.rows[wanted], self.flags[wanted]
        self.keys = self.keys[0][wanted], self.keys[1][wanted]

    def whole(self, places: np.ndarray | None = None) -> pl.DataFrame:
        """Return every column that the sensor wrote and the host context, for all rows or those
        at `places`.
        """
        table, context, rows = self.table.drop(ACTIVITY_COLUMNS, strict=False), self.context, self.rows
        if places is not None:
            table = table[places]
            context = None if context is None else context[:, places]
            rows = rows[places]
        if self.signs is not None:
            table = table.with_columns(pl.Series(DOUBTFUL_PEER, is_doubtful(self.signs[rows]), pl.Float32))
        return table if context is None else with_context_columns(table, context)

    def places_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the piece's own among these rows of the batch.

        Return their places in `rows` and in the piece.
        """
        places = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
        own = np.flatnonzero(self.rows[places] == rows) if len(self.rows) else places[:0]
        return own, places[own]


def pieces_of(flows: Flows, home: Home | Tenants, knowledge: Knowledge | None = None) -> Iterator[Piece]:
    """Split a batch into pieces of one kind and tenant.

    Without `knowledge`, names and leases are left out.
    """
    sensor, tenants = sensor_of(flows.source), home if isinstance(home, Tenants) else Tenants(home)
    flags = events.FORGEABLE * flows.forgeable | events.JOINED * (flows.records is not None)
    for records in traffic_in(flows):
        for tenancy, table in tenants.divide(records, flows.source):
            yield Piece(
                table,
                sensor,
                traffic_events(table, tenancy.home, sensor, flags),
                tenancy=tenancy,
            )
    for tenancy, table in tenants.divide(flows.ongoing, flows.source):
        made = events.events_of(table, tenancy.home, sensor, flags | events.ONGOING)
        yield Piece(table, sensor, made, tenancy=tenancy)
    for tenancy, table in tenants.divide(flows.table, flows.source):
        made = events.events_of(table, tenancy.home, sensor, flags)
        yield Piece(table, sensor, made, replace(flows, table=table), tenancy=tenancy)
    for tenancy, actions in tenants.divide(flows.actions, flows.source):
        if found := action_events(actions, tenancy.home, sensor):
            yield Piece(found[0], sensor, found[1], tenancy=tenancy, details=found[2])
    if knowledge:
        for tenancy, names in tenants.divide(flows.names, flows.source):
            leases = _lease_events(names, tenancy.home, sensor)
            for table, made in (*name_events(names, tenancy.home, sensor, knowledge), *leases):
                yield Piece(table, sensor, made, tenancy=tenancy)


def _lease_events(names: pl.DataFrame, home: Home, sensor: str) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    leases = names.filter(pl.col("kind") == "lease").drop_nulls(["start", "src_ip", "mac"])
    if leases.height:
        table = leases.select("start", "src_ip", "sensor", "name", dst_ip="src_ip", src_mac="mac")
        made = events.events_of(table, home, sensor)
        made["kind"] = events.LEASE
        made["flags"] &= ~events.UNICAST  # so that no behaviour scores it
        yield table, made


def merged(pieces: Sequence[Piece]) -> np.ndarray:
    """Merge the pieces' events into one batch, in order of time as far as each log's own order allows."""
    ends = np.cumsum([len(piece.events) for piece in pieces])
    if len(pieces) == 1:
        batch, places = pieces[0].events, np.arange(ends[0])
    else:
        clocks, reached = [], dict[object, float]()
        for piece in pieces:
            log = piece.sensor, piece.tenancy.name, piece.kind, piece.flows is None
            ends_of_events = piece.events["end"] - (0.0 if piece.flows else _AHEAD.get(piece.kind, 0.0))
            clocks.append(np.maximum(np.maximum.accumulate(ends_of_events), reached.get(log, -np.inf)))
            reached[log] = clocks[-1][-1]
        order = np.argsort(np.concatenate(clocks), kind="stable")
        batch = gather(join([piece.events for piece in pieces]), order)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
    for piece, rows in zip(pieces, np.split(places, ends[:-1]), strict=True):
        piece.rows, piece.events = rows, batch[:0]
    return batch

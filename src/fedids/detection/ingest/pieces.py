"""A batch of events, and the rows of the logs that they came from."""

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

# Seconds. Of events that have one time, a lease comes first, then a lookup, its answers, a claim and a flow.
# A record, and an open connection, come before the finished one that they are a part of.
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
    """Rows of one kind from one log: finished `flows`, or open connections, records, names or actions."""

    table: pl.DataFrame
    sensor: str
    """Of the rows that name none."""
    events: np.ndarray
    """Until the piece is merged. After that, `rows` are its places in the batch."""
    flows: Flows | None = None
    tenancy: Tenancy = field(default_factory=lambda: Tenancy(Home()), kw_only=True)
    details: np.ndarray | None = field(default=None, kw_only=True)
    """For actions, a row of `DETAIL` each."""
    rows: np.ndarray = None  # type: ignore[assignment]
    flags: np.ndarray = None  # type: ignore[assignment]
    """Its events' flags as the sensors' checks left them."""
    context: Values | None = None
    signs: np.ndarray | None = field(default=None, kw_only=True)
    """The signs of its whole batch, if its flows are to tell whether their peers are doubtful."""
    keys: EndKeys = field(init=False)
    """Of the addresses of its sources and targets, within their tenant."""
    kind: int = field(init=False)

    def __post_init__(self) -> None:
        self.kind = int(self.events["kind"][0])
        self.tenancy.adopt(self.table, self.events)
        self.keys = self.events["source"].astype(np.uint64), self.events["target"].astype(np.uint64)

    def keep(self, wanted: np.ndarray) -> None:
        self.table, self.rows, self.flags = self.table.filter(wanted), self.rows[wanted], self.flags[wanted]
        self.keys = self.keys[0][wanted], self.keys[1][wanted]

    def whole(self, places: np.ndarray | None = None) -> pl.DataFrame:
        """All that the sensor wrote, with the context, of all rows or of those at these places."""
        table, context, rows = self.table.drop(ACTIVITY_COLUMNS, strict=False), self.context, self.rows
        if places is not None:
            table = table[places]
            context = None if context is None else context[:, places]
            rows = rows[places]
        if self.signs is not None:
            table = table.with_columns(pl.Series(DOUBTFUL_PEER, is_doubtful(self.signs[rows]), pl.Float32))
        return table if context is None else with_context_columns(table, context)

    def places_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these rows of the batch are the piece's, and their places in it."""
        places = np.minimum(np.searchsorted(self.rows, rows), len(self.rows) - 1)
        own = np.flatnonzero(self.rows[places] == rows) if len(self.rows) else places[:0]
        return own, places[own]


def pieces_of(flows: Flows, home: Home | Tenants, knowledge: Knowledge | None = None) -> Iterator[Piece]:
    """Each piece has the rows of one tenant. Without `knowledge`, the names and leases are left out."""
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
        made["flags"] &= ~events.UNICAST  # so no behaviour judges it
        yield table, made


def merged(pieces: Sequence[Piece]) -> np.ndarray:
    """The pieces' events as one batch, in order of time as far as each log's own order allows."""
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

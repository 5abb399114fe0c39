"""The engine's hash tables, and the order in which the compiled loops run over them.

A batch of events goes through `normalise`, `find_machines`, `follow_devices`, `identify`, `observe`,
`add_to_segments` and `evict`, in that order.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from fedids.core.arrays import gather, join
from fedids.core.bounds import BOUNDS
from fedids.core.machine import cores
from fedids.detection.detectors import loops
from fedids.detection.detectors.behaviours.callbacks.rhythm import SCRATCH
from fedids.detection.detectors.behaviours.volumetric import metering, targets
from fedids.detection.incidents.families import LEAD
from fedids.detection.ingest import events, links
from fedids.detection.ingest.events import Record
from fedids.detection.ingest.pieces import Piece
from fedids.detection.peers import signs
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.state import (
    answers,
    conversations,
    devices,
    machines,
    marks,
    names,
    prevalence,
    rates,
    roles,
    rule_windows,
    segments,
    sensors,
    services,
    texts,
    uses,
)
from fedids.detection.state.marks import MARK
from fedids.detection.state.tables import storage, timelines
from fedids.detection.state.tables.memory import GrowingTable, Memory
from fedids.detection.state.tables.windows import MEMBER, SUMMARY, Windows
from fedids.detection.store.database import Store
from fedids.detection.thresholds import Thresholds
from fedids.detection.traffic.devices import DEVICES
from fedids.features.keys import joined_bytes

# With fewer events than this, a thread costs more than it saves.
EVENTS_FOR_THREADS = 5000
_MARKS = 4096
_NO_MARKS, _NO_RANGES = np.zeros(0, MARK), np.zeros((0, 4), np.uint64)


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "fedids-shard")


def run_loop(
    loop: Callable[..., int],
    length: int,
    tables: Iterable[GrowingTable],
    arguments: Callable[[], tuple[Any, ...]],
) -> None:
    """Run a compiled loop over `length` items, and grow its tables whenever it stops for lack of room.

    A table moves when it grows, so `arguments` is called again each time.
    """
    done = 0
    while done < length:
        for table in tables:
            table.grow_if_full()
        done = loop(done, *arguments())


class _Part:
    """The windows that one loop counts in, and the marks that it makes."""

    def __init__(self, memory: Memory, name: str, thresholds: Record) -> None:
        self._thresholds = thresholds
        self._summaries = memory.add(f"summaries of {name}", SUMMARY)
        self._members = memory.add(f"members of {name}", MEMBER)
        self._marks, self._marked = np.zeros(_MARKS, MARK), np.zeros(16, np.int64)

    @property
    def is_used(self) -> bool:
        return self._summaries.used > 1 or self._members.used > 1

    def run(
        self, loop: Callable[..., int], length: int, tables: list[GrowingTable], *rest: Any
    ) -> np.ndarray:
        """Run a loop that takes `Windows`, then `tables`, then `rest`. Return the marks that it made."""

        def arguments() -> tuple[Any, ...]:
            if 2 * self._marked[0] > len(self._marks):
                self._marks = join([self._marks, np.zeros(len(self._marks), MARK)])
            windows = Windows(
                self._summaries.table, self._members.table, self._marks, self._marked, self._thresholds
            )
            return windows, *(table.table for table in tables), *rest

        run_loop(loop, length, [self._summaries, self._members, *tables], arguments)
        count, self._marked[0] = self._marked[0], 0
        return join([self._marks[1 : count + 1]]) if count else _NO_MARKS


class _Shard(_Part):
    """The tables of one share of the source hosts. Shards run in parallel."""

    def __init__(self, memory: Memory, number: int, thresholds: Record) -> None:
        super().__init__(memory, name := f"shard {number}", thresholds)
        self.names = memory.add(f"names of {name}", names.NAME)
        self._dns_clients = memory.add(f"askers of {name}", names.DNS_CLIENT)
        self._uses = memory.add(f"uses of {name}", uses.USE)
        self._conversations = memory.add(f"conversations of {name}", conversations.CONVERSATION)
        self._rings = memory.add(f"rings of {name}", conversations.RING)
        self._scratch = np.zeros(SCRATCH)

    def before_site(self, batch: np.ndarray, rows: np.ndarray, vendors: np.ndarray) -> None:
        tables = self._uses, self.names, self._dns_clients
        rest = vendors, self._thresholds, batch, rows
        run_loop(loops.before_site, len(rows), tables, lambda: (*(one.table for one in tables), *rest))

    def after_site(self, batch: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.run(
            loops.of_each_host, len(rows), [self._conversations, self._rings], batch, rows, self._scratch
        )


class Summaries:
    """All that the engine keeps of the traffic. Given a store, it loads what was saved there."""

    def __init__(
        self,
        store: Store | None = None,
        thresholds: Thresholds | None = None,
        knowledge: Knowledge | None = None,
    ) -> None:
        self.thresholds, self.knowledge = thresholds or Thresholds(), knowledge or Knowledge()
        figures = self.thresholds.as_record()
        self.memory = memory = Memory(BOUNDS.table_bytes)
        self._store = store
        self._timelines = memory.add("timelines", timelines.TIMELINE, pinned=True)
        self.sensors = memory.add("sensors", sensors.SENSOR)
        self._recent = memory.add("recent flows", sensors.RECENT, pinned=True)
        self._shards = [_Shard(memory, number, figures) for number in range(loops.SHARDS)]
        self._site, self.hosts = _Part(memory, "site", figures), memory.add("hosts", roles.HOST)
        # The site's two loops must not share summaries, or the second would see counts from later in the
        # batch.
        self._context = _Part(memory, "context", figures)
        self.services = memory.add(services.SERVICES, services.SERVICE)
        self._floods, self._flood_marks = _Part(memory, "floods", figures), _NO_MARKS
        self._flood_tables = [
            memory.add("counters", rates.COUNTER, pinned=True),
            memory.add("rates", rates.RATES),
            memory.add("targets", targets.TARGET),
        ]
        self._actions, self._action_marks = _Part(memory, "actions", figures), _NO_MARKS
        self._machines = memory.add("machines", machines.MACHINE)
        self._texts = memory.add(texts.TEXTS, texts.TEXT)
        self.name_prevalence = memory.add(prevalence.NAMES, prevalence.PREVALENCE)
        self._clients = memory.add(prevalence.CLIENTS, prevalence.PREVALENCE)
        self._answers = memory.add("answers", answers.ANSWER)
        self._rows: list[np.ndarray] = []
        self._episodes = memory.add("episodes", segments.EPISODE)
        self.segments = memory.add("segments", segments.SEGMENT)
        self.peers = memory.add("peers", segments.PEER)
        self._rules = _Part(memory, "rules", figures)
        self.devices = memory.add(DEVICES, devices.DEVICE)
        self._device_tables = (
            memory.add("addresses", devices.ADDRESS),
            memory.add("MAC addresses", devices.MAC),
            memory.add("subnets", devices.SUBNET),
            self.devices,
        )
        if store:
            storage.load(memory, store)

    def normalise(self, batch: np.ndarray) -> None:
        """Give each event its timeline, and flag the repeats and what one-way sensors saw."""
        tables = (self._timelines, self.sensors, self._recent)
        buckets = 1 << BOUNDS.recent_flows.bit_length() - 3
        run_loop(
            sensors.observe, len(batch), tables, lambda: (*(one.table for one in tables), buckets, batch)
        )

    def find_machines(self, pieces: Sequence[Piece], batch: np.ndarray) -> None:
        """Fill in the addresses of the machines that system logs know only by name."""
        of_actions = [piece for piece in pieces if piece.kind == events.ACTION]
        resolutions = machines.resolutions_of(pieces, batch, bool(of_actions) or self._actions.is_used)
        run_loop(
            machines.observe,
            len(resolutions),
            [self._machines],
            lambda: (self._machines.table, batch, resolutions),
        )
        for piece in of_actions:
            machines.write_addresses(piece, resolutions)

    def follow_devices(self, pieces: Sequence[Piece], batch: np.ndarray) -> None:
        """Give all of a device's events one key, whichever address it has. This step is optional."""
        if self.devices.used > 1 or any(map(links.has_links, pieces)):
            tables, rest = self._device_tables, (batch, *links.links_of(pieces, batch))
            run_loop(
                devices.observe,
                len(batch),
                tables,
                lambda: (devices.Tables(*(t.table for t in tables)), *rest),
            )

    def identify(self, pieces: Sequence[Piece], batch: np.ndarray) -> None:
        """Set floods aside, score logins and web requests, and give each other flow its peer's name."""
        self._flood_marks = self._floods.run(metering.observe, len(batch), self._flood_tables, batch)
        rows, counts = np.empty((loops.SHARDS, len(batch)), np.int32), np.zeros(loops.SHARDS, np.int64)
        loops.divide(batch, rows, counts)
        self._rows = [own[:count] for own, count in zip(rows, counts, strict=True)]
        self._action_marks = self._score_actions(pieces, batch)
        for piece in pieces:
            if piece.kind in (events.ANSWER, events.CLAIM):
                self.buffer_names(piece, batch)
        # A site whose logs have no names is spared the reading of these ranges.
        has_names = any(piece.kind == events.CLAIM for piece in pieces) or self.has_names
        vendors = self.knowledge.vendor_bounds if has_names else _NO_RANGES
        if has_names:
            run_loop(answers.observe, len(batch), [self._answers], lambda: (self._answers.table, batch))
        self._of_shards(lambda shard, own: shard.before_site(batch, own, vendors))
        if has_names:
            self._observe_clients(pieces, batch)

    def _observe_clients(self, pieces: Sequence[Piece], batch: np.ndarray) -> None:
        run_loop(
            prevalence.observe_clients, len(batch), [self._clients], lambda: (self._clients.table, batch)
        )
        for piece in pieces:
            if piece.kind == events.CLAIM and "fingerprint" in piece.table:
                # Some browsers have another fingerprint on each connection, so only repeated ones are kept as
                # text.
                known = self._clients.find(batch["client"][piece.rows])
                again = known["last"] > known["first"]
                self._buffer_texts(
                    piece.table["fingerprint"].filter(again), piece.rows[again], "client", batch
                )

    def _score_actions(self, pieces: Sequence[Piece], batch: np.ndarray) -> np.ndarray:
        if not (own := [(piece.rows, piece.details) for piece in pieces if piece.details is not None]):
            return _NO_MARKS
        rows, details = (join(list(parts)) for parts in zip(*own, strict=True))
        order = np.argsort(rows)
        return self._actions.run(loops.of_actions, len(rows), [], batch, rows[order], gather(details, order))

    @property
    def now(self) -> float:
        """The time of the latest event."""
        lines = self._timelines.rows
        return float(lines["latest"][lines["used"].argmax()]) if len(lines) else 0.0

    @property
    def has_names(self) -> bool:
        return self._texts.used > 1

    def names_of(self, keys: np.ndarray) -> pl.Series:
        """Return the name for each of these keys, or null."""
        distinct, places = np.unique(keys, return_inverse=True)
        return texts.names_in(self._texts.find(distinct)).gather(places)

    def latest_names(self, hosts: np.ndarray, addresses: np.ndarray) -> pl.Series:
        """For each host's key and address's key, return the name that the host last used for it, or null."""
        wanted = np.empty(len(hosts), np.int64)
        names.address_keys(hosts.astype(np.int64), addresses.astype(np.int64), wanted)
        return self.names_of(np.bitwise_or.reduce([one.names.find(wanted)["name"] for one in self._shards]))

    def buffer_names(self, piece: Piece, batch: np.ndarray) -> None:
        self._buffer_texts(piece.table["name"], piece.rows, "name", batch)

    def _buffer_texts(self, values: pl.Series, rows: np.ndarray, field: str, batch: np.ndarray) -> None:
        """Keep the `values` of the events at `rows`, each under the key in that event's `field`."""
        places = (values.is_first_distinct() & values.is_not_null()).arg_true()
        (content, lengths), rows = joined_bytes(values.gather(places)), rows[places.to_numpy()]
        rest = (
            batch,
            rows,
            batch[field][rows].astype(np.int64),
            content,
            np.cumsum(lengths + 1, dtype=np.int64),
        )
        run_loop(texts.buffer, len(places), [self._texts], lambda: (self._texts.table, *rest))

    def _of_shards(self, step: Callable[[_Shard, np.ndarray], Any]) -> list[Any]:
        many = sum(map(len, self._rows)) >= EVENTS_FOR_THREADS and cores() > 1
        return list((_threads(cores()).map if many else map)(step, self._shards, self._rows))

    def count_for_rule(
        self, rule: Record, batch: np.ndarray, rows: np.ndarray, *rest: np.ndarray
    ) -> np.ndarray:
        """Count the events at `rows` for a site's rule, and return the rule's marks."""
        return self._rules.run(rule_windows.observe, len(rows), [], rule, batch, rows, *rest)

    def observe(self, batch: np.ndarray, earlier: np.ndarray = _NO_MARKS) -> np.ndarray:
        """Run the behaviours. Return their marks and the `earlier` ones, weighed and in event order."""
        across = self._site.run(loops.across_hosts, len(batch), [self.hosts], batch)
        relayed = batch["signs"][earlier["event"]] & signs.RELAYED > 0
        found = in_order(
            gather(earlier, ~relayed),
            self._flood_marks,
            self._action_marks,
            across,
            *self._of_shards(lambda shard, own: shard.after_site(batch, own)),
        )
        weighed = np.zeros(1, np.int64)
        has_opinions = (earlier["of_model"] & (earlier["strength"] > 0)).any()
        rest = self.knowledge.vendor_bounds if has_opinions else _NO_RANGES, batch, found, weighed
        last = self._context.run(loops.in_context, len(batch), [self.services], *rest)
        found = in_order(found, last) if len(last) else found
        if self.has_names:
            tables, suspect = (self.name_prevalence, self._clients), np.zeros(len(batch), bool)
            is_sign = (found["weighed"] >= 1) & (found["family"] != marks.FAMILIES.index(LEAD))
            suspect[found["event"][is_sign & ~found["of_model"]]] = True
            run_loop(
                prevalence.observe_scored,
                len(batch),
                tables,
                lambda: (*(t.table for t in tables), batch, suspect),
            )
        return found

    def add_to_segments(self, batch: np.ndarray, found: np.ndarray, most_findings: int) -> np.ndarray:
        """Add marks to their segments, and return a row of `OUTCOME` for each mark."""
        tables, outcomes = (self._episodes, self.segments, self.peers), np.zeros(len(found), segments.OUTCOME)
        run_loop(
            segments.add_to_segments,
            len(found),
            tables,
            lambda: (*(one.table for one in tables), batch, found, outcomes, most_findings),
        )
        return outcomes

    def evict(self) -> int:
        """Drop expired rows, and live ones if memory is short. Return the number of live rows dropped."""
        return self.memory.evict(self._expired)

    def saving(self) -> AbstractContextManager[None]:
        """Write the tables in the caller's transaction, on another thread, while the block runs."""
        return storage.saving(self.memory, self._store, _threads(cores())) if self._store else nullcontext()

    def _expired(self, rows: np.ndarray) -> np.ndarray:
        """Tell which rows expired before the earliest time that their timeline can still bring."""
        horizons = sensors.horizons(self.sensors.rows)
        live = sorted(self._timelines.rows["timeline"].tolist())
        # The rows of a timeline that was replaced can never be met again.
        ends = np.array([*(horizons.get(timeline, -np.inf) for timeline in live), np.inf])
        own = np.ascontiguousarray(rows["timeline"])
        places = np.searchsorted(live, own)
        places[np.array([*live, -1])[places] != own] = len(live)
        return np.asarray((rows["expires"] < ends[places]) & (own > 0))


def in_order(*parts: np.ndarray) -> np.ndarray:
    """Join arrays of marks, and sort them by their events."""
    found = join(list(parts))
    return gather(found, np.argsort(found["event"], kind="stable"))

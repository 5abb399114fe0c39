"""Batches of flows in; the detectors' findings, as incidents and alerts in the store, out."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Protocol

import numpy as np
import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.core.memory import between_steps
from fedids.detection.context_journal import ContextJournal
from fedids.detection.detector import Batch, Finding
from fedids.detection.detectors import findings_in
from fedids.detection.groups import Array, among
from fedids.detection.health import Health
from fedids.detection.history import TrafficHistory
from fedids.detection.incidents.recording import Recorder
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.contacts import UDP, contacts_of
from fedids.detection.ingest.peer_names import PeerNames
from fedids.detection.ingest.sensors import Sensors
from fedids.detection.model.scoring import SiteScorer
from fedids.detection.store import Store
from fedids.features.context import HostContext
from fedids.flows import Flows
from fedids.flows.origins import sensor_of
from fedids.models.model import Model

# On a live log the behaviours look back every second, or take at most this share of the time.
_REVIEW_PAUSE, _REVIEW_SHARE = 1.0, 0.15
_NEEDED = ("start", "src_ip", "dst_ip")


class AddressLookup(Protocol):
    def lookup(self, addresses: pl.Series) -> Mapping[str, str]:
        """Of a batch's distinct addresses, those that are listed, each with a sentence that says why."""


@dataclass(frozen=True)
class Work:
    """A batch as it was read, and what the engine has made of it so far."""

    flows: Flows
    batch: Batch | None = None
    findings: Sequence[Finding] = ()
    ongoing: pl.DataFrame | None = None
    names: pl.DataFrame | None = None
    lookups: pl.DataFrame | None = None


class Engine:
    """`durable` keeps the recent traffic in the store as well, for the next run."""

    def __init__(
        self,
        model: Model | None,
        store: Store,
        watchlist: AddressLookup | None = None,
        durable: bool = True,
        home: Sequence[str] = (),
    ) -> None:
        self.status = store.status()
        self.health = Health(self.status)
        self.home_flows = 0
        self._store, self._watchlist, self._looking_up = store, watchlist, threading.Lock()
        # The state remembers the home networks, so that a later run need not repeat them.
        self._home = Home(home or store.note("home") or ())
        store.set_note("home", self._home.texts)
        self._journal = ContextJournal(store) if durable else None
        self._context = self._journal.context if self._journal else HostContext()
        self._history, self._names = (
            TrafficHistory(store if durable else None),
            PeerNames(store if durable else None),
        )
        self._sensors = Sensors(store, self._history)
        self._recorder = Recorder(store, self._history, self._names, self.status)
        self._unreviewed: list[tuple[str, pl.DataFrame]] = []
        self._next_review, self._names_seen = 0.0, 0
        self._scorer: SiteScorer | None = None
        self.use(model)

    def use(self, model: Model | None) -> None:
        """Score with this model from now on. The recent traffic and open incidents carry over."""
        self._scorer = SiteScorer(model, self._scorer) if model else None
        self.status.drift, self.status.drifts = None, {}
        if (model.hash if model else "") != self.status.model:
            self.health.clear("drift")
        self.status.model = model.hash if model else ""
        self.status.calibrated = bool(self._scorer and self._scorer.calibration)

    def process(self, batches: Sequence[Flows], save_position: Callable[[], None] | None = None) -> None:
        """Record the batches' incidents and the input's position in one transaction: both, or neither."""
        judged = [self.remember(self.judge(self.admit(flows))) for flows in batches]
        with self._store.transaction():
            for work in judged:
                self.record(work)
            if save_position:
                save_position()
            self.save()
        self.make_room(save=True)

    def admit(self, flows: Flows, wait: Callable[[], object] = lambda: None) -> Work:
        """The first step: the flows that no other sensor gave first, and their contacts.

        Each step takes the batches in order, and may run beside the others. `wait` returns once all the
        earlier batches are recorded.
        """
        between_steps()
        self.status.rows_read += flows.table.height + flows.tally.rejected
        self.status.rows_rejected += flows.tally.rejected
        work = self._activity_in(flows)
        if flows.table.is_empty():
            return work
        placed = _is_placed(flows.table)
        if not (placed or self._scorer):
            raise FedidsError(
                f"{flows.source}: these {flows.format} flows lack times or addresses, so no host's behaviour "
                "shows in them. Use a sensor's own logs, or name a model before them."
            )
        table, contacts = flows.table, contacts_of(flows.table, self._home, sensor_of(flows.source))
        if placed and not (first := self._sensors.first_seen(contacts, wait)).all():
            table, contacts = table.filter(first), contacts.filter(first)
            self.status.rows_repeated += len(first) - table.height
        if table.is_empty():
            return work
        contacts = self._sensors.with_directions(self._history.numbered(contacts))
        self.health.judge_directions(self._sensors.one_way)
        self.home_flows += contacts.select((pl.col("from_home") | pl.col("to_home")).sum()).item()
        self.status.rows_scored += table.height
        batch = Batch(contacts, table.drop("sensor", strict=False), listed=self._look_up(contacts))
        return replace(work, batch=batch)

    def judge(self, work: Work) -> Work:
        """The second step: the host context, the model's scores, and the findings on single flows."""
        if work.batch is None:
            return work
        between_steps()
        batch = replace(work.batch, table=self._context.extend(work.batch.table))
        if self._journal:
            self._journal.add(batch.table)
        if self._scorer:
            batch = self._scorer.score(batch, work.flows)
            assert batch.scored is not None
            self.health.observe(batch.scored)
        return replace(work, batch=batch, findings=findings_in(batch))

    def remember(self, work: Work) -> Work:
        """The third step, with `record` and `make_room`: the batch joins the recent traffic."""
        if work.ongoing is not None:
            self._history.add(work.ongoing)
        if work.names is not None:
            self._names.add(work.names)
            self._names_seen += work.names.height
        if work.lookups is not None:
            self._history.add_lookups(work.lookups)
        if work.batch and _is_placed(work.batch.table):
            known = work.batch.table.select(pl.all_horizontal(pl.col(_NEEDED).is_not_null())).to_series()
            self._history.add(work.batch.contacts.filter(known))
        return work

    def record(self, work: Work) -> None:
        """The findings become incidents, in the caller's transaction."""
        if work.batch:
            between_steps()
            table = work.batch.table.with_columns(serial=work.batch.contacts["serial"])
            if _is_placed(table):
                self._unreviewed.append((work.flows.format, table))
            self._recorder.record(work.findings, [(work.flows.format, table)], self._look_up)

    def make_room(self, *, save: bool = False) -> None:
        """Look back, if too many flows wait for that. Without `save`, the caller's transaction must."""
        if max(self._history.unreviewed, sum(len(table) for _, table in self._unreviewed)) >= BOUNDS.review:
            self._look_back(save=save)

    def look_back(self, *, only_if_due: bool = False) -> None:
        """Run the detectors that need more than one batch, on all that has been read."""
        news = self._history.unreviewed or self._names_seen
        if not only_if_due or (news and time.monotonic() >= self._next_review):
            self._look_back(save=True)

    def _look_back(self, *, save: bool) -> None:
        began, days = time.monotonic(), []
        between_steps()
        for recent in self._history.review():
            days.append(findings_in(Batch(recent=recent)))
            if reported := [finding.flows for finding in days[-1] if finding.strength >= 1]:
                self._history.usage.suspect(reported)
            del recent  # it holds the history as it was before `forget`
        between_steps()
        # Recording takes the most memory, so all that it does not need goes first.
        self._keep_only([finding.flows["serial"].to_numpy() for findings in days for finding in findings])
        self._history.evict()
        between_steps()
        with self._store.transaction():
            for findings in days:
                self._recorder.record(findings, self._unreviewed, self._look_up)
            if self._names_seen:
                self._recorder.name_peers()
            self._unreviewed, self._names_seen = [], 0
            self._history.forget()
            if save:
                self.save()
        self._next_review = began + max(_REVIEW_PAUSE, (time.monotonic() - began) / _REVIEW_SHARE)

    def _keep_only(self, serials: Sequence[Array]) -> None:
        """Of the whole flows that waited for this look back."""
        waited, self._unreviewed = self._unreviewed[::-1], []
        if serials and waited:
            found = among(
                np.concatenate([table["serial"] for _, table in waited[::-1]]), np.concatenate(serials)
            )
            while waited:
                format, table = waited.pop()
                self._unreviewed.append((format, table.filter(found[: table.height])))
                found = found[table.height :]

    def review(self) -> None:
        """Judge the recent traffic's health, and save the status and any health alert."""
        self.health.review(
            self._scorer.calibration.normal if self._scorer and self._scorer.calibration else None
        )
        with self._store.transaction():
            self.save()

    def _activity_in(self, flows: Flows) -> Work:
        """What a log has besides finished flows: open connections, DNS lookups and TLS server names."""
        work, sensor = Work(flows), sensor_of(flows.source)
        if (ongoing := flows.ongoing.drop_nulls(_NEEDED)).height:
            contacts = contacts_of(ongoing, self._home, sensor).with_columns(ongoing=True)
            work = replace(work, ongoing=self._history.numbered(contacts))
        if (names := flows.names.drop_nulls([*_NEEDED, "name"])).height:
            dns = names.filter(kind="dns").with_columns(protocol=UDP)
            lookups = self._history.numbered(contacts_of(dns, self._home, sensor))
            lookups = lookups.hstack(dns.select("name", "query_type", "response"))
            work = replace(work, names=names, lookups=lookups)
        return work

    def _look_up(self, contacts: pl.DataFrame) -> Mapping[str, str]:
        """Public lists name the private ranges too, so a home address is never looked up."""
        if self._watchlist is None:
            return {}
        ends = (
            contacts[end].filter(~contacts[home])
            for end, home in (("src_ip", "from_home"), ("dst_ip", "to_home"))
        )
        addresses = pl.concat(ends).drop_nulls().unique()
        with self._looking_up:
            return self._watchlist.lookup(addresses)

    def save(self) -> None:
        """In the caller's transaction, once every batch that was admitted is recorded."""
        between_steps()
        if self._journal:
            self._journal.save()
        self._history.save()
        self._names.journal.save()
        self._sensors.save()
        while self.health.alerts:
            self._store.post(self.health.alerts.pop(0))
        self.status.updated = datetime.now(UTC)
        self._store.set_note("status", self.status)


def _is_placed(table: pl.DataFrame) -> bool:
    return all(name in table.columns for name in _NEEDED)

"""The engine takes batches of flows through all detectors, and stores the incidents and alerts."""

import logging
import math
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol

import numpy as np
import polars as pl

from fedids.core.arrays import join
from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.core.text import printable
from fedids.detection import intake
from fedids.detection.detector import Finding
from fedids.detection.detectors import BUILT_IN_COLUMNS, DETECTORS, findings_in, indicator, leads
from fedids.detection.detectors.site_rules import SiteRules
from fedids.detection.health.monitor import Health
from fedids.detection.health.sensors import SensorHealth
from fedids.detection.incidents.families import INDICATOR
from fedids.detection.incidents.incident import Reported
from fedids.detection.incidents.recording.pending import Pending
from fedids.detection.incidents.recording.recorder import Recorder
from fedids.detection.incidents.recording.updates import SiteContext
from fedids.detection.incidents.search import is_address
from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home, numbers_of
from fedids.detection.ingest.contacts import CONTACTS
from fedids.detection.ingest.pieces import Piece, pieces_of
from fedids.detection.ingest.tenants import Tenants
from fedids.detection.model.scoring import SiteScorer
from fedids.detection.peers import signs
from fedids.detection.peers.networks import NetworkOwners
from fedids.detection.settings import Settings, settings_in_force
from fedids.detection.state.marks import MARK, NO_PEER
from fedids.detection.store import migration
from fedids.detection.store.context_journal import ContextJournal
from fedids.detection.store.database import Store
from fedids.detection.summaries import Summaries, in_order
from fedids.detection.traffic.buffering import TrafficBuffer, outcomes_of
from fedids.detection.traffic.matching import Matcher, PastEvents, found_afterwards
from fedids.features.context import HostContext, is_placed
from fedids.flows import Flows
from fedids.models.model import Model
from fedids.models.scoring import Scored, UnfitInput

_LOG = logging.getLogger("fedids")
# While it follows logs, the engine matches past traffic for at most this many seconds at a time.
_MATCHING = 2.0


class AddressLookup(Protocol):
    def lookup(self, addresses: pl.Series) -> Mapping[str, str]:
        """Return those of these distinct addresses that are listed, each with a sentence that says why.

        `addresses` may hold names too. A watchlist may also have these attributes:
        - If `has_names` is true, it is given every name that hosts use.
        - `leads` is what a federation has shared but not confirmed.
        - `version` changes with its content, and past traffic is then matched again. Without a version, that
        is done once in each run.
        """


class Engine:
    """Runs the detectors. `observe` works in memory, and `commit` writes the results to the store.

    A `durable` engine also stores its summaries, for the next run. After an error in either step the engine
    must be discarded, and a new one carries on from the last commit. Flows that the model cannot score are
    such an error, unless the engine is `unattended`. The other detectors then go on without the model.
    """

    def __init__(
        self,
        model: Model | None,
        store: Store,
        watchlist: AddressLookup | None = None,
        durable: bool = True,
        home: Sequence[str] = (),
        settings: Settings | None = None,
        *,
        unattended: bool = False,
    ) -> None:
        self.status = store.status()
        self.health = Health(self.status)
        self.home_flows = 0
        self._store, self._watchlist, self._unattended = store, watchlist, unattended
        # The state remembers the home networks and the settings, so that a later run need not repeat them.
        self._home = Home(home or store.note("home") or ())
        settings = settings_in_force(store, settings)
        knowledge, owners = settings.lists.knowledge(), NetworkOwners(settings.lists.databases)
        store.set_note("home", self._home.texts)
        store.set_note("settings", settings.model_dump(mode="json", exclude_defaults=True))
        self._tenants = Tenants(self._home, settings)
        self._summaries = Summaries(store if durable else None, settings.thresholds, knowledge)
        self._rules = SiteRules(settings.rules, self._summaries)
        self._journal = ContextJournal(store) if durable else None
        self._context = self._journal.context if self._journal else HostContext()
        self._traffic = TrafficBuffer(store, self._summaries) if durable else None
        self._run = secrets.token_hex(8)
        self._matcher = None
        if self._traffic:
            self._matcher = Matcher(self._traffic, self._tenants, self._may_match, self._version)
        self._has_new_names = False
        self._sensors = SensorHealth(store, self.health)
        self._pending = Pending(self._summaries, rule_names=[f"rule: {rule.name}" for rule in settings.rules])
        site = SiteContext(self._rules, owners, self._tenants)
        self._recorder = Recorder(
            store, self._summaries, self.status, self._look_up, self._stop_plug_in, site
        )
        self._detectors = list(DETECTORS)
        self.health.clear("plug-in")
        self._scorer: SiteScorer | None = None
        self.use(model)
        if self._journal and migration.is_needed(store):
            self._migrate(self._journal)

    def use(self, model: Model | None) -> None:
        """Score with this model from now on. The summaries and open incidents carry over."""
        self._scorer = SiteScorer(model, self._scorer) if model else None
        self._model_is_shared = bool(model and "ledger" in model.notes and model.notes.get("kept") != "local")
        self.status.drift, self.status.drifts = None, {}
        if (model.hash if model else "") != self.status.model:
            self.health.clear("drift")
        self.status.model = model.hash if model else ""
        self.status.calibrated = bool(self._scorer and self._scorer.calibration)

    @property
    def should_commit(self) -> bool:
        """Whether so many flows are waiting in memory that the caller should commit now."""
        return self._pending.flows >= BOUNDS.pending_flows

    @property
    def has_urgent_findings(self) -> bool:
        return self._pending.is_urgent

    def process(self, batches: Sequence[Flows], save_position: Callable[[], None] | None = None) -> None:
        """Observe the batches, and commit."""
        self.observe(batches)
        self.commit(save_position)

    def prepare(self, batches: Sequence[Flows]) -> list[Piece]:
        """Turn batches into events. This changes no state, so another thread may do it in advance."""
        return [
            piece for flows in batches for piece in pieces_of(flows, self._tenants, self._summaries.knowledge)
        ]

    def observe(self, batches: Sequence[Flows], prepared: Sequence[Piece] | None = None) -> None:
        """Run the detectors on batches that cover one stretch of time. Each log's batches must be in order.

        `prepared` is the result of `prepare`, if the caller has that already.
        """
        for flows in batches:
            self.status.rows_read += flows.table.height + flows.counts.rejected
            self.status.rows_rejected += flows.counts.rejected
            if flows.table.height and not (self._scorer or is_placed(flows.table)):
                raise FedidsError(
                    f"{flows.source}: these {flows.format} flows lack times or addresses, so no host's "
                    "behaviour shows in them. Use a sensor's own logs, or name a model before them."
                )
            self._has_new_names |= flows.names.height > 0
        if pieces := self.prepare(batches) if prepared is None else prepared:
            batch = intake.normalised(pieces, self._summaries)
            self._summaries.follow_devices(pieces, batch)
            self._summaries.identify(pieces, batch)
            found = [self._score_flows(piece, piece.flows, batch) for piece in pieces if piece.flows]
            found += [
                self._marks_of(self._listed_lookups(p, batch), p, batch)
                for p in pieces
                if p.kind == events.LOOKUP
            ]
            found += [
                self._marks_of(self._leads(piece, batch), piece, batch) for piece in pieces if piece.flows
            ]
            found += self._rules.marks(pieces, batch)
            self._find(pieces, batch, join([np.zeros(0, MARK), *found]))

    def commit(self, save_position: Callable[[], None] | None = None) -> None:
        """Store the incidents, the summaries and the input's position in one transaction."""
        if self._traffic:
            self._traffic.flush()
        changes = self._pending.take()
        with self._store.transaction(), self._summaries.saving():
            self._recorder.persist(changes, self._model_is_shared)
            if self._has_new_names:
                self._recorder.name_peers()
                self._has_new_names = False
            if save_position:
                save_position()
            if self._journal:
                self._journal.save()
            if self._traffic:
                self._traffic.runs.save()
            self._sensors.save()
            while self.health.alerts:
                self._store.post(self.health.alerts.pop(0))
            self.status.updated, self.status.summary_bytes = datetime.now(UTC), self._summaries.memory.bytes
            self._store.set_note("status", self.status)

    def analyse(self) -> None:
        """Match new indicators against past traffic, and check the recent traffic for drift.

        The next commit stores the result.
        """
        if self._traffic and self._matcher:
            for past_events in self._matcher.past_events(
                self._version, _MATCHING if self._unattended else math.inf
            ):
                self._traffic.runs.add(self._match(past_events), past_events.texts)
        self.health.check(
            self._scorer.calibration.normal if self._scorer and self._scorer.calibration else None
        )

    def _score_flows(self, piece: Piece, flows: Flows, batch: np.ndarray) -> np.ndarray:
        """Add the host context to a piece's flows, run the per-flow detectors, and return their marks."""
        first_flow_id = self.status.rows_scored
        self.status.rows_scored += piece.table.height
        self.status.rows_repeated += flows.table.height - piece.table.height
        if piece.table.is_empty():
            return np.zeros(0, MARK)
        self.home_flows += int(np.count_nonzero(piece.flags & (events.FROM_HOME | events.TO_HOME)))
        if is_placed(piece.table):
            self._sensors.observe(piece, batch)
        intake.add_context(piece, batch, self._context)
        if self._journal:
            self._journal.add(piece.table, piece.keys)
        plug_ins = len(self._detectors) > len(DETECTORS.built_in)
        # A proxy's client may ask it for a listed address.
        has_proxy = self._watchlist and self._summaries.has_names and (batch["signs"] & signs.PROXIED).any()
        names = self._names_in(piece, batch) if plug_ins or self._watches_names or has_proxy else None
        listed = self._listed_in(piece, batch, names) if self._watchlist else {}
        if not (self._scorer or listed or plug_ins):
            return np.zeros(0, MARK)
        scored = self._scored(piece, flows)
        given = intake.for_detectors(
            piece, batch, first_flow_id, scored, CONTACTS if plug_ins else BUILT_IN_COLUMNS, names
        )
        if self._scorer and scored:
            self.health.observe(scored)
            given = replace(given, calibration=self._scorer.calibration, baseline=self._scorer.baseline)
        findings = findings_in(replace(given, listed=listed), list(self._detectors), self._stop_plug_in)
        return self._pending.marks_of(findings, piece.rows, first_flow_id, batch)

    def _scored(self, piece: Piece, flows: Flows) -> Scored | None:
        try:
            return self._scorer.score(replace(flows, table=piece.whole())) if self._scorer else None
        except UnfitInput as error:
            if not (self._unattended and is_placed(piece.table)):
                raise
            self.health.report("model", f"The other detectors go on without the model in {error}")
            return None

    def _listed_lookups(self, piece: Piece, batch: np.ndarray) -> list[Finding]:
        """Find the lookups of listed names, which count even if no connection follows."""
        listed = self._look_up(piece.table["name"].unique()) if self._watches_names else {}
        # Resolvers and mail filters look up names for others. So a name that only other sites have reported
        # counts for connections, and not for lookups.
        if not (listed := {name: why for name, why in listed.items() if not isinstance(why, Reported)}):
            return []
        given = intake.for_detectors(piece, batch, 0, None, BUILT_IN_COLUMNS, piece.table["name"])
        return list(indicator.of_lookups(replace(given, listed=listed)))

    def _leads(self, piece: Piece, batch: np.ndarray) -> list[Finding]:
        if not (shared := getattr(self._watchlist, "leads", None)):
            return []
        return list(leads.findings_in(shared, piece, intake.events_in(piece, batch), self._summaries))

    def _marks_of(self, findings: Sequence[Finding], piece: Piece, batch: np.ndarray) -> np.ndarray:
        found = self._pending.marks_of(findings, piece.rows, 0, batch)
        if piece.kind == events.LOOKUP:
            found["traits"] |= NO_PEER
        return found

    def _match(self, past_events: PastEvents) -> np.ndarray:
        """Match past flows against the watchlist, and return the rows that note the matches in the store."""
        batch, made = past_events.batch, []
        for piece in past_events.pieces:
            if piece.kind == events.LOOKUP:
                findings = self._listed_lookups(piece, batch)
            else:
                self._summaries.buffer_names(piece, batch)
                listed = self._listed_in(piece, batch, names := piece.table["name"])
                given = intake.for_detectors(piece, batch, 0, None, BUILT_IN_COLUMNS, names)
                findings = findings_in(replace(given, listed=listed), [INDICATOR])
                # A lead is low if its peer is in ordinary use today. A week of such traffic is not worth an
                # incident.
                today = join([batch])
                today["start"] = self._summaries.now
                findings += [lead for lead in self._leads(piece, today) if lead.strength >= 1]
            made.append(self._marks_of(found_afterwards(findings), piece, batch))
        found = past_events.counted(in_order(*made))
        kept = self._pending.add(past_events.pieces, batch, join([found]), self._store.suppressions())
        return past_events.matched(found, outcomes_of(batch, *kept, self._pending.suppressed_events))

    def _may_match(self, peers: pl.Series) -> Collection[str]:
        """Return those of these peers that are listed, together with every peer that has a lead."""
        shared = getattr(self._watchlist, "leads", None) or leads.Leads()
        return {*self._look_up(peers), *shared.published, *shared.names, *shared.suspected}

    @property
    def _version(self) -> str | None:
        return getattr(self._watchlist, "version", self._run) if self._watchlist else None

    @property
    def _watches_names(self) -> bool:
        return bool(getattr(self._watchlist, "has_names", False))

    def _names_in(self, piece: Piece, batch: np.ndarray) -> pl.Series:
        return intake.names_in(piece, np.arange(piece.table.height), batch, self._summaries)

    def _find(self, pieces: Sequence[Piece], batch: np.ndarray, earlier: np.ndarray) -> None:
        """Run the behaviours, and add their marks and the `earlier` ones to the pending incidents."""
        found = self._summaries.observe(batch, earlier)
        kept = self._pending.add(pieces, batch, found, self._store.suppressions())
        if self._traffic:
            self._traffic.add(pieces, batch, outcomes_of(batch, *kept, self._pending.suppressed_events))
        self.health.count_dropped(self._summaries.evict(), BOUNDS.data_bytes)

    def _listed_in(self, piece: Piece, batch: np.ndarray, names: pl.Series | None) -> Mapping[str, str]:
        """Return the piece's listed addresses and names, and flag the events that have one.

        Public lists name the private ranges too, so a home address is never looked up.
        """
        homes = {"src_ip": events.FROM_HOME, "dst_ip": events.TO_HOME}
        ends = {end: piece.table[end].cast(pl.String) for end in homes if end in piece.table}
        outside = [column.filter(piece.flags & homes[end] == 0) for end, column in ends.items()]
        if names is not None:
            ends["name"] = names
            outside.append(names if self._watches_names else names.filter(numbers_of(names).is_not_null()))
        listed = self._look_up(pl.concat(outside).drop_nulls().unique()) if outside else {}
        for column in ends.values() if listed else ():
            batch["flags"][piece.rows[column.is_in(list(listed)).fill_null(False).to_numpy()]] |= (
                events.LISTED
            )
        return listed

    def _look_up(self, addresses: pl.Series) -> Mapping[str, str]:
        """Ask the watchlist, and leave out the reported names that this site has reason to doubt."""
        listed = self._watchlist.lookup(addresses) if self._watchlist else {}
        names = [peer for peer, why in listed.items() if isinstance(why, Reported) and not is_address(peer)]
        doubted = leads.doubted(names, self._summaries) if names else ()
        return {peer: why for peer, why in listed.items() if peer not in doubted}

    def _stop_plug_in(self, name: str, error: Exception) -> None:
        if name in self._detectors and name not in DETECTORS.built_in:
            self._detectors.remove(name)
        cause = str(error).partition("\n")[0][:300]
        message = (
            f"The detector {name!r} has failed ({type(error).__name__}: {cause}) and is left out until "
            "the next start. The other detectors go on. Repair or uninstall its package."
        )
        _LOG.debug("%s", printable(message), exc_info=error)
        self.health.report("plug-in", message)

    def _migrate(self, journal: ContextJournal) -> None:
        """Turn the recent flows that a state of format version 2 kept into summaries."""
        lacks_context = migration.lacks_context(self._store)
        if lacks_context:
            journal.clear()
        for piece in migration.recent_traffic(self._store, self._home, self._summaries.knowledge):
            batch = intake.normalised([piece], self._summaries)
            self._summaries.identify([piece], batch)
            if lacks_context and batch["kind"][0] == events.CONNECTION:
                intake.add_context(piece, batch, self._context)
                journal.add(piece.table, piece.keys)
            self._find([piece], batch, np.zeros(0, MARK))
        self.commit(lambda: migration.finish(self._store))

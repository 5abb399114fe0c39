"""Turning changed segments into new and updated incidents in the store."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import cast

import numpy as np
import polars as pl

from fedids.core.authors import PROGRAM
from fedids.core.times import utc
from fedids.detection.detector import Finding, Grouping
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.health.monitor import Status
from fedids.detection.incidents.families import OF_THE_MODEL, SEVERITIES
from fedids.detection.incidents.gains import Gains
from fedids.detection.incidents.incident import Incident, id_from, is_news
from fedids.detection.incidents.outbreaks import Outbreaks
from fedids.detection.incidents.periods import PERIOD, PERIODS_A_DAY, IncidentWindow
from fedids.detection.incidents.recording.drivers import Broken, with_drivers
from fedids.detection.incidents.recording.escalation import Step, with_severities
from fedids.detection.incidents.recording.evidence import Reputation
from fedids.detection.incidents.recording.grouping import Grouper
from fedids.detection.incidents.recording.late_names import LateNames
from fedids.detection.incidents.recording.moves import located
from fedids.detection.incidents.recording.pending import Changes, Update
from fedids.detection.incidents.recording.samples import Flow
from fedids.detection.incidents.recording.updates import Part, SiteContext, updated
from fedids.detection.incidents.severity import weight_alone
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.incidents.triage.reopening import compare
from fedids.detection.peers.vouches import Vouches
from fedids.detection.state import marks
from fedids.detection.store.database import Store
from fedids.detection.summaries import Summaries
from fedids.detection.traffic.devices import Device, devices_in
from fedids.features.keys import address_keys

# A false verdict covers the same traffic for this long.
_VERDICT_LASTS = timedelta(days=30)

LookUp = Callable[[pl.Series], Mapping[str, str]]
"""A function that returns the listed ones of some addresses and names, each with a sentence that says why."""


class Recorder:
    """Writes incidents in the caller's transaction, and keeps the counts of `status`."""

    def __init__(
        self,
        store: Store,
        summaries: Summaries,
        status: Status,
        look_up: LookUp,
        broken: Broken,
        site: SiteContext,
    ) -> None:
        self._store = store
        self._knowledge = summaries.knowledge
        self._status = status
        self._look_up = look_up
        self._broken = broken
        self._grouper = Grouper(_with_keys(store.windows()))
        self._outbreaks = Outbreaks(store)
        self._vouches = Vouches(store.folder)
        self._late_names = LateNames(store, summaries, self._key_of)
        self._devices, self._site = summaries.devices, site

    def persist(self, changes: Changes, model_is_shared: bool) -> None:
        """Put each changed segment into its incident, update the severities, and queue the alerts."""
        self._store.count_suppressed(changes.suppressed)
        self._status.flows_suppressed += changes.suppressed.total()
        self._move(changes.devices)
        parts, windows = self._place(changes)
        flows = (flow for own in parts.values() for part in own for flow in part.flows)
        outside = {
            end
            for f in flows
            for end, home in ((f.src_ip, f.from_home), (f.peer, f.to_home), (f.trusted_name, False))
            if end and not home
        }
        listed = self._look_up(pl.Series(sorted(outside), dtype=pl.String)) if outside else {}
        before = {id: old for id in parts if (old := self._store.incident(id))}
        changed = {}
        for id, own in parts.items():
            incident = updated(
                before.get(id) or _opened(windows[id], own[0]), own, changes.peers, listed, self._site
            )
            used = sorted((at, one) for part in own for one, at in part.update.addresses.items())
            changed[id] = located(incident, self._device_of(id), [address for _, address in used])
        by_host: dict[object, list[Incident]] = defaultdict(list)
        for id, one in with_drivers(
            changed, changes, parts, before, self._broken, self._status.model
        ).items():
            by_host[one.tenant, (one.role == "source" and one.host) or (id,)].append(one)
        gains = Gains(parts, listed, model_is_shared)
        finished = [
            done
            for own in by_host.values()
            for done in self._with_verdicts_and_severities(own, before, parts, gains)
        ]
        # The first hosts of an outbreak get alerts of their own.
        for incident, precedents in sorted(finished, key=lambda done: (done[0].first, done[0].id)):
            self._write(before.get(incident.id), incident, windows.get(incident.id))
            if precedents:
                self._store.false_verdicts.inherit(incident, precedents)
        self._store.cases.join_outbreaks()
        self._keep(changes, parts)

    def name_peers(self) -> None:
        """Name the peers of recent incidents, after names were read. A log of names may follow its flows."""
        for incident in self._late_names.newly_named():
            self._store.save(incident)

    def _key_of(self, id: str) -> int | None:
        return window.key if (window := self._grouper.windows.get(id)) else None

    def _device_of(self, id: str) -> Device | None:
        if self._devices.used == 1 or (key := self._key_of(id)) is None:
            return None
        rows = self._devices.find(np.array([key]))
        return devices_in(rows)[0] if rows["expires"][0] else None

    def _move(self, devices: np.ndarray) -> None:
        """Move the recent incidents of these devices to their new addresses, so that they stay one host's."""
        for row, device in zip(devices, devices_in(devices), strict=True):
            for window in self._grouper.of_source(int(row["key"])):
                is_recent = window.last * PERIOD > row["used"] - _VERDICT_LASTS.total_seconds()
                old = self._store.incident(window.id) if is_recent else None
                if old and (incident := located(old, device)) != old:
                    self._store.save(incident)

    def _place(self, changes: Changes) -> tuple[dict[str, list[Part]], dict[str, IncidentWindow]]:
        """Return the changed segments and the windows, both by the id of their incident."""
        query = "SELECT key, incident, flow FROM segments WHERE key IN (SELECT value FROM json_each(?))"
        going_on = json.dumps([update.key for update in changes.updates if not update.opening])
        placed = {key: (id, Flow(*json.loads(flow))) for key, id, flow in self._store.run(query, going_on)}
        parts, windows = defaultdict[str, list[Part]](list), dict[str, IncidentWindow]()
        for update in changes.updates:
            row, finding = update.row, changes.findings.get(update.row["detector"])
            if update.key in placed:
                id, flow = placed[update.key]
                window = self._grouper.windows.get(id)
            elif first := update.opening or next(iter(update.peers.values()), None):
                window, flow = self._window_of(update, first, finding), first
                id, update.opening = window.id, first
            else:
                continue  # its incident was lost to damage
            if window:
                window.last = max(
                    window.last, min(int(row["last"] // PERIOD), window.first + PERIODS_A_DAY - 1)
                )
                windows[id] = window
            parts[id].append(
                Part(
                    update,
                    flow,
                    finding,
                    Reputation.of(row, flow, self._knowledge, self._vouches),
                )
            )
        return parts, windows

    def _window_of(self, update: Update, flow: Flow, finding: Finding | None) -> IncidentWindow:
        """Find or open the incident window of a new segment, and give a new window its id."""
        row, family = update.row, marks.FAMILIES[update.row["family"]]
        if row["traits"] & marks.PER_FLOW:
            began, period = int(flow.start // PERIOD), int(max(row["start"], flow.start) // PERIOD)
        else:  # the time between a behaviour's flows is no pause
            period = int(row["start"] // PERIOD)
            began = period - PERIODS_A_DAY
        grouping = cast(Grouping, marks.GROUPINGS[row["grouping"]])
        peer, behaviour = flow.peer, BEHAVIOURS.get(row["detector"])
        if peer and behaviour and behaviour.victim:
            peer = behaviour.victim(row["figures"], peer)
        if row["traits"] & marks.BACKGROUND:
            window = self._grouper.place_background(family, period, flow.tenant)
        else:
            of_model = finding is not None and finding.detector in OF_THE_MODEL
            origin = flow.tenant, flow.source, of_model
            window = self._grouper.place(
                family, flow.src_ip, peer, began, period, grouping, update.strong, *origin
            )
        if not window.id:
            # The id comes from the flow that opened the incident, so the same traffic gives the same id.
            about = [flow.identity] if flow.identity else [utc(flow.start), *flow[1:7], None]
            about += [flow.tenant] if flow.tenant else []
            window.id = id_from(" ".join(map(str, [family, window.role, *about])))
            self._grouper.windows[window.id] = window
        return window

    def _with_verdicts_and_severities(
        self,
        incidents: list[Incident],
        before: dict[str, Incident],
        parts: Mapping[str, list[Part]],
        gains: Gains,
    ) -> Iterator[tuple[Incident, Sequence[Incident]]]:
        """Yield one host's changed incidents with verdict and severity, each beside those it inherits a
        verdict from.

        The host's other incidents are yielded too if they have changed. All of them are added to `before`.
        """
        first, others, since = incidents[0], [], min(one.first for one in incidents) - _VERDICT_LASTS
        if first.role == "source" and first.host:
            stored = self._store.of_host(first.host, since, first.tenant)
            others = [one for one in stored if one.id not in parts]
            before.update((one.id, one) for one in others)
        verdicts = self._store.false_verdicts.on(first, since)
        judged = [self._with_verdict(before.get(one.id), one, verdicts) for one in incidents]
        steps = [step for one, _ in judged for step in _steps(one, parts[one.id])]
        ids = [one.id for one in (*incidents, *others)]
        earlier = {id: before[id] for id in ids if id in before}
        # A reopened incident is weighed anew, by the findings that its verdict does not cover.
        for one, _ in judged:
            if one.id in earlier and earlier[one.id].verdict == "false" != one.verdict:
                del earlier[one.id]
                steps += [Step(math.inf, one.id, item.detector, item.strength) for item in one.evidence]
        raised = gains.applied_to(
            with_severities([*(one for one, _ in judged), *others], earlier, steps), before
        )
        yield from zip(raised, (precedents for _, precedents in judged), strict=False)
        yield from (
            (one, ())
            for one, old in zip(raised[len(judged) :], others, strict=True)
            if one.weight > max(old.weight, old.strongest)
            or weight_alone(one) > weight_alone(old)
            or one.gain != old.gain
        )

    def _with_verdict(
        self, old: Incident | None, incident: Incident, verdicts: Sequence[Incident]
    ) -> tuple[Incident, Sequence[Incident]]:
        """Apply the host's false verdicts to the findings that they cover.

        Also return the incidents whose verdicts it newly inherits.
        """
        was_judged = incident.verdict or any(item.excused is not None for item in incident.evidence)
        if incident.verdict == "true" or not (verdicts or was_judged):
            return incident, ()
        found = compare(incident, verdicts)
        incident, change = found.incident, found.change
        if old is None and not change:
            incident = replace(incident, verdict="false")
        elif old and old.verdict == "false" and change:
            self._store.false_verdicts.reopen(old.id)
            incident = replace(incident, severity=SEVERITIES[0], weight=0.0, weight_alone=None)
            incident = replace(incident, verdict=None, reopened=f"it was marked false, but {change}")
        is_new = incident.id not in {one.id for one in verdicts}
        return incident, found.precedents if is_new and (change or old is None) else ()

    def _write(self, old: Incident | None, incident: Incident, window: IncidentWindow | None) -> None:
        self._store.save(incident, window)
        self._status.incidents += old is None
        if incident.verdict != "false":
            self._outbreaks.post(incident, news=is_news(old, incident) or self._outgrows_rules(old, incident))
        self._late_names.note(incident)

    def _outgrows_rules(self, old: Incident | None, incident: Incident) -> bool:
        """Tell whether the incident has a new finding after an analyst has suppressed an earlier one."""
        known = (
            {(item.detector, item.subject) for item in old.evidence if item.strength >= 1} if old else set()
        )
        is_new = any(
            item.strength >= 1 and (item.detector, item.subject) not in known for item in incident.evidence
        )
        return bool(old and is_new and Triage(self._store, PROGRAM).covering(old, self._store.suppressions()))

    def _keep(self, changes: Changes, parts: Mapping[str, list[Part]]) -> None:
        """Store which incident each new segment is in, and the flows that were sampled."""
        owned = [(id, part.update) for id, own in parts.items() for part in own]
        opened = [(update.key, id, json.dumps(update.opening)) for id, update in owned if update.opening]
        self._store.run_many("REPLACE INTO segments VALUES (?, ?, ?)", opened)
        incidents = {update.key: id for id, update in owned}
        for format, table in changes.whole:
            table = table.filter("kept", pl.col("segment").is_in(list(incidents)))
            if table.height:
                ids = [incidents[key] for key in table["segment"].to_list()]
                self._store.add_flows(ids, table.drop("order", "segment", "kept"), format)


def _with_keys(windows: list[IncidentWindow]) -> list[IncidentWindow]:
    """Fill in the keys of windows from earlier releases, which knew a host only by its address."""
    if lacking := [window for window in windows if window.role == "source" and window.key is None]:
        keys = address_keys(pl.Series([window.host for window in lacking], dtype=pl.String))[0]
        for window, key in zip(lacking, keys.view(np.int64).tolist(), strict=True):
            window.key = key
    return windows


def _opened(window: IncidentWindow, part: Part) -> Incident:
    home = {"source": part.flow.from_home, "target": part.flow.to_home, "many": None}[window.role]
    time = utc(part.update.row["first"])
    return Incident(
        id=window.id,
        family=window.family,
        host=window.host,
        role=window.role,
        severity="low",
        count=0,
        first=time,
        last=time,
        score=0.0,
        model="",
        home=home if window.host else None,
        tenant=window.tenant,
    )


def _steps(incident: Incident, parts: Sequence[Part]) -> Iterator[Step]:
    excused = {item.detector for item in incident.evidence if item.excused is not None}
    for part in parts:
        if part.update.row["detector"] in BEHAVIOURS:
            name, most = BEHAVIOURS[part.update.row["detector"]].name, math.inf
            if name in excused:
                most = max(item.strength for item in incident.evidence if item.detector == name)
            for order, strength, _ in part.update.rises:
                yield Step(order, incident.id, name, min(part.reputation.lowered(strength), most))
    # The strength of flows that were scored alone is known only once they are added up.
    names = {part.finding.detector for part in parts if part.finding}
    yield from (
        Step(math.inf, incident.id, item.detector, item.strength)
        for item in incident.evidence
        if item.detector in names
    )

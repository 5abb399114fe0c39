"""Turning findings into new and grown incidents in the store."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from datetime import timedelta

import numpy as np
import polars as pl

from fedids.core.memory import between_steps
from fedids.detection.detector import Finding
from fedids.detection.groups import among
from fedids.detection.health import Status
from fedids.detection.history import TrafficHistory
from fedids.detection.incidents import Driver, Incident, is_news
from fedids.detection.incidents.grouping import Grouper, cells_of, flows_of
from fedids.detection.incidents.growth import Extents, Growth, grown, growths_of, with_handshakes
from fedids.detection.incidents.outbreaks import Outbreaks
from fedids.detection.incidents.periods import Span
from fedids.detection.incidents.reopening import change_since, continues
from fedids.detection.incidents.samples import kept, moment, sample_of
from fedids.detection.incidents.severity import severity_of, weight_of
from fedids.detection.incidents.suppressions import suppress
from fedids.detection.ingest.peer_names import PeerNames
from fedids.detection.store import Store

# A host's evidence adds up over this long, and traffic that was marked false is known again for that long.
_ADDS_UP, _VERDICT_LASTS = timedelta(days=1), timedelta(days=30)
_UNNAMED = 2000

Whole = Sequence[tuple[str, pl.DataFrame]]
"""Tables as they were read, each after its format, with the `serial` number of each flow."""


class Recorder:
    """Writes in the caller's transaction, and keeps the counts of `status`."""

    def __init__(self, store: Store, history: TrafficHistory, names: PeerNames, status: Status) -> None:
        self._store, self._history, self._names, self._status = store, history, names, status
        self._grouper = Grouper(store.spans())
        self._outbreaks = Outbreaks(store)
        self._unnamed: dict[str, Span] = {}

    def record(
        self, findings: Sequence[Finding], whole: Whole, look_up: Callable[[pl.DataFrame], Mapping[str, str]]
    ) -> None:
        # A flow that two findings share is counted for the stronger.
        findings = sorted((f for f in findings if f.flows.height), key=lambda finding: -finding.strength)
        if not findings:
            return
        flows = with_handshakes(flows_of(findings))
        extents = Extents(findings, flows)
        flows = self._unsuppressed(self._unrecorded(flows))
        if flows.is_empty():
            return
        spans, flows = self._place(flows, whole)
        between_steps()
        growths = growths_of(flows, len(spans), look_up(flows))
        before = [self._store.incident(span.id) for span in spans]
        between_steps()
        explained = _explained(findings, growths, before)
        for number, (span, old, growth) in enumerate(zip(spans, before, growths, strict=True)):
            incident = grown(old or _opened(span, growth), growth, findings, extents)
            if number in explained:
                strength, drivers = explained[number]
                incident = replace(incident, strength=strength, drivers=drivers, model=self._status.model)
            self._save(old, self._names.named(incident), span)
        fresh = flows["incident", "serial", "alone"].filter(flows["fresh"])
        between_steps()
        self._keep(fresh, spans, [old.count if old else 0 for old in before], whole)

    def name_peers(self) -> None:
        """A DNS log may be read after the flows that it explains."""
        for id, span in list(self._unnamed.items()):
            if (old := self._store.incident(id)) and (incident := self._names.named(old)) != old:
                self._store.save(incident, span)

    def _unrecorded(self, flows: pl.DataFrame) -> pl.DataFrame:
        """The flows that are new, or `fresh`: in no incident of their family yet. Behaviours' come by end."""
        fresh = self._history.uncounted(flows, just_read=flows["alone"].all())
        self._history.count(flows["serial", "family"].filter(fresh))
        rows = (flows["new"] | fresh).arg_true()
        if not flows["alone"].gather(rows).all():
            rows = rows.gather(np.argsort(flows["end"].gather(rows).to_numpy(), kind="stable"))
        return flows.with_columns(fresh=fresh)[rows]

    def _unsuppressed(self, flows: pl.DataFrame) -> pl.DataFrame:
        if rules := self._store.suppressions():
            taken = suppress(flows.filter("fresh"), rules)[1]
            self._store.count_suppressed(taken)
            self._status.flows_suppressed += sum(taken.values())
        return suppress(flows, rules)[0]

    def _place(self, flows: pl.DataFrame, whole: Whole) -> tuple[list[Span], pl.DataFrame]:
        """The incidents that the flows fall in, and the flows with the number of theirs in that list."""
        cells = cells_of(flows)
        numbers: dict[Span, int] = {}
        of_cell = []
        for *cell, row in cells.drop("rank").with_columns(pl.col("rows").list.first()).iter_rows():
            span = self._grouper.place(*cell)
            span.id = span.id or _name(span, flows[row], whole)
            of_cell.append(numbers.setdefault(span, len(numbers)))
        of_row = np.zeros(flows.height, np.uint32)
        of_row[cells["rows"].explode().to_numpy()] = np.repeat(of_cell, cells["rows"].list.len().to_numpy())
        by_source = pl.Series([span.role == "source" for span in numbers]).gather(of_row)
        other = pl.when(by_source).then("dst_ip").otherwise("src_ip")
        return list(numbers), flows.with_columns(incident=of_row, other=other)

    def _save(self, old: Incident | None, incident: Incident, span: Span) -> None:
        alone = incident.role == "source" and incident.host
        earlier = (
            self._store.of_host(incident.host, incident.first - _VERDICT_LASTS)
            if alone and incident.host
            else []
        )
        others = [one for one in earlier if one.id != incident.id]
        incident, precedent = self._with_verdict(old, incident, others)
        that_day = [
            one
            for one in others
            if one.verdict != "false"
            and one.first - _ADDS_UP <= incident.last
            and incident.first - _ADDS_UP <= one.last
        ]
        incident = replace(
            incident, severity=severity_of(incident, incident.strongest), weight=incident.strongest
        )
        if incident.verdict != "false" and alone:
            # The host's total raises its strongest incident alone, to give one alert and not several.
            weight = weight_of(item for one in (incident, *that_day) for item in one.evidence)
            leading = max((incident, *that_day), key=lambda one: one.strongest)
            raised = replace(
                leading, severity=severity_of(leading, weight), weight=max(weight, leading.weight)
            )
            if leading is incident:
                incident = raised
            elif raised != leading:
                self._write(leading, raised, None)
        self._write(old, incident, span)
        if precedent:
            self._store.inherit_verdict(incident.id, precedent.id)
        if any(item.peer and not item.name for item in incident.evidence):
            self._unnamed[incident.id] = span
            if len(self._unnamed) > _UNNAMED:
                del self._unnamed[next(iter(self._unnamed))]

    def _with_verdict(
        self, old: Incident | None, incident: Incident, others: Sequence[Incident]
    ) -> tuple[Incident, Incident | None]:
        """A false verdict holds while the traffic stays the same. Also gives an inherited one's incident."""
        if old is None:
            for other in others:
                judged = self._store.as_judged(other.id) if other.verdict == "false" else None
                if judged and continues(judged, incident):
                    return replace(incident, verdict="false"), other
        elif (
            old.verdict == "false"
            and (judged := self._store.as_judged(old.id))
            and (change := change_since(judged, incident))
        ):
            self._store.reopen(old.id)
            return replace(incident, verdict=None, reopened=f"it was marked false, but {change}"), None
        return incident, None

    def _write(self, old: Incident | None, incident: Incident, span: Span | None) -> None:
        self._store.save(incident, span)
        self._status.incidents += old is None
        if incident.verdict != "false":
            self._outbreaks.post(incident, news=is_news(old, incident))

    def _keep(self, flows: pl.DataFrame, spans: Sequence[Span], counts: Sequence[int], whole: Whole) -> None:
        at_hand = [table["serial"] for _, table in whole]
        if at_hand and not flows["alone"].all():
            flows = flows.filter(among(flows["serial"].to_numpy(), pl.concat(at_hand).to_numpy()))
        chosen = kept(flows.select("incident", "serial"), counts)
        for format, table in whole if chosen.height else ():
            if (rows := table.filter(pl.col("serial").is_in(chosen["serial"].implode()))).height:
                rows = rows.join(chosen, "serial", maintain_order="left")
                self._store.add_flows(
                    [spans[n].id for n in rows["incident"]], rows.drop("serial", "incident"), format
                )


def _opened(span: Span, growth: Growth) -> Incident:
    part = growth.parts[0]
    home = {"source": part["from_home"], "target": part["to_home"], "many": None}[span.role]
    time = moment(part["first"])
    return Incident(
        span.id,
        span.family,
        span.host,
        span.role,
        "low",
        0,
        time,
        time,
        0.0,
        "",
        home=home if span.host else None,
    )


def _name(span: Span, flow: pl.DataFrame, whole: Whole) -> str:
    """An id from the incident's first flow, so that the same traffic gives the same id on any run."""
    marks = [*astuple(sample_of(flow.row(0, named=True)))[:-1], None]
    for _, table in whole:
        if (
            ("start" not in table or table["start"].has_nulls())
            and (row := table.join(flow, "serial", "semi")).height
            and ("start" not in row or row["start"].has_nulls())
        ):
            marks = list(row.drop("serial").row(0))
    return hashlib.sha256(" ".join(map(str, [span.family, span.role, *marks])).encode()).hexdigest()[:32]


def _explained(
    findings: Sequence[Finding], growths: Sequence[Growth], before: Sequence[Incident | None]
) -> dict[int, tuple[float, tuple[Driver, ...]]]:
    """For each incident that has a new strongest flow: that flow's rank and its drivers."""
    wanted = defaultdict(list)
    for old, growth in zip(before, growths, strict=True):
        parts = [part for part in growth.parts if findings[part["finding"]].explain]
        part = max(parts, key=lambda part: part["rank"], default=None)
        if part and (old is None or part["rank"] > old.strength):
            wanted[part["finding"]].append(part)
    explained = {}
    for number, parts in wanted.items():
        explain = findings[number].explain
        assert explain is not None
        for part, drivers in zip(parts, explain([part["strongest"] for part in parts]), strict=True):
            explained[part["incident"]] = part["rank"], drivers
    return explained

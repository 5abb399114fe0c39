"""Turning a batch's flagged flows into new and grown incidents in the store."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import communityid
import numpy as np
import polars as pl

from fedids.detection.explanation import contributions, drivers
from fedids.detection.grouping import Grouper, Span, cells_of
from fedids.detection.incidents import ANOMALY, INDICATOR, Driver, Incident, Sample, is_news, severity_of
from fedids.detection.normal import Normal
from fedids.detection.store import Store
from fedids.models.scoring import Scored

_SAMPLES = 5
_PEERS = 20
_NOTES = 3
# An incident keeps its first dozen flows, then this many for each doubling: 140 or so out of a million.
_FLOWS_A_DOUBLING = 8
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SAMPLE_COLUMNS = [field.name for field in fields(Sample)]


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._grouper = Grouper(store.spans())

    def record(
        self,
        scored: Scored,
        flagged: pl.DataFrame,
        *,
        format: str,
        model: str,
        normal: Callable[[], Normal],
        listed: Mapping[str, str],
    ) -> int:
        """Write the incidents, their flows and their alerts, in the caller's transaction. Counts new ones."""
        spans, flagged = self._place(scored.table, flagged)
        before = [self._store.incident(span.id) for span in spans]
        totals = flagged.group_by("incident").agg(
            count=pl.len(),
            first=pl.col("start").min(),
            last=pl.col("end").max(),
            score=pl.col("score").max(),
            strength=pl.col("strength").max(),
            strongest=pl.col("at").get(pl.col("strength").arg_max()),
        )
        growths = totals.sort("incident").to_dicts()
        stronger = {
            number: growth["strongest"]
            for number, (old, growth) in enumerate(zip(before, growths, strict=True))
            if old is None or growth["strength"] > old.strength
        }
        explained = _explain(scored, spans, stronger, normal)
        kept = _kept(flagged, [old.count if old else 0 for old in before])
        samples = _samples(scored.table, kept.filter(pl.col("place") <= _SAMPLES))
        peers, notes = _peers(flagged, spans), _notes(flagged, listed)

        for number, (span, old, growth) in enumerate(zip(spans, before, growths, strict=True)):
            incident = _grown(span, old, growth, samples[number], peers[number], notes[number])
            if number in stronger:
                incident = replace(incident, drivers=explained.get(number, ()), model=model)
            self._store.save(incident, span)
            if is_news(old, incident):
                self._store.post(incident)
        if kept.height:
            self._store.add_flows([spans[n].id for n in kept["incident"]], scored.table[kept["at"]], format)
        return before.count(None)

    def _place(self, table: pl.DataFrame, flagged: pl.DataFrame) -> tuple[list[Span], pl.DataFrame]:
        """The incidents that the flows fall in, and the flows with the number of theirs in that list."""
        cells = cells_of(flagged)
        numbers: dict[Span, int] = {}
        of_cell = []
        for *cell, at in cells.drop("strength").with_columns(pl.col("rows").list.first()).iter_rows():
            span = self._grouper.place(*cell)
            span.id = span.id or _name(span, table.row(at, named=True))
            of_cell.append(numbers.setdefault(span, len(numbers)))
        of_row = np.zeros(table.height, np.uint32)
        of_row[cells["rows"].explode().to_numpy()] = np.repeat(of_cell, cells["rows"].list.len().to_numpy())
        return list(numbers), flagged.with_columns(incident=of_row[flagged["at"].to_numpy()])


def _name(span: Span, flow: Mapping[str, Any]) -> str:
    """An id from the incident's first flow, so that the same traffic gives the same id on any run."""
    marks = [flow.get(name) for name in _SAMPLE_COLUMNS] if flow.get("start") else list(flow.values())
    return hashlib.sha256(" ".join(map(str, [span.family, span.role, *marks])).encode()).hexdigest()[:32]


def _grown(
    span: Span,
    old: Incident | None,
    growth: Mapping[str, Any],
    samples: Sequence[Sample],
    peers: Counter[str],
    notes: Sequence[str],
) -> Incident:
    first, last = (_EPOCH + timedelta(microseconds=growth[end]) for end in ("first", "last"))
    old = old or Incident(span.id, span.family, span.host, span.role, "low", 0, first, last, 0.0, "")
    count, score = old.count + growth["count"], max(old.score, round(growth["score"], 4))
    notes = tuple(dict.fromkeys([*old.notes, *notes]))[:_NOTES]
    return replace(
        old,
        severity=severity_of(span.family, count, score, bool(notes)),
        count=count,
        first=min(old.first, first),
        last=max(old.last, last),
        score=score,
        strength=max(old.strength, growth["strength"]),
        notes=notes,
        samples=(*old.samples, *samples),
        peers=dict((Counter(old.peers) + peers).most_common(_PEERS)),
    )


def _explain(
    scored: Scored, spans: Sequence[Span], rows: Mapping[int, int], normal: Callable[[], Normal]
) -> dict[int, tuple[Driver, ...]]:
    explained: dict[int, tuple[Driver, ...]] = {}
    anomalies = [number for number in rows if spans[number].family == ANOMALY]
    attacks = [number for number in rows if spans[number].family not in (ANOMALY, INDICATOR)]
    features = scored.view.features
    for numbers in filter(None, (anomalies, attacks)):
        table, usual = scored.table[[rows[number] for number in numbers]], normal()
        if numbers is anomalies:
            weights = np.column_stack([usual.surprise(feature, table) for feature in features])
        else:
            weights = contributions(scored.view, usual, table)
        explained.update(zip(numbers, drivers(features, usual, table, weights), strict=True))
    return explained


def _kept(flagged: pl.DataFrame, counts: Sequence[int]) -> pl.DataFrame:
    """The flows to store, each with its `place` among all the flows of its incident."""
    earlier = pl.Series(counts, dtype=pl.Int64).gather(flagged["incident"])
    placed = flagged.select("incident", "at", place=pl.col("at").cum_count().over("incident") + earlier)
    places = placed["place"].to_numpy()
    step, previous = (np.floor(_FLOWS_A_DOUBLING * np.log2(places + half)) for half in (0.5, -0.5))
    return placed.filter(step > previous)


def _samples(table: pl.DataFrame, chosen: pl.DataFrame) -> dict[int, list[Sample]]:
    samples = defaultdict(list)
    flows = table[chosen["at"]].iter_rows(named=True)
    for number, flow in zip(chosen["incident"], flows, strict=True):
        sample = Sample(**{name: flow.get(name) for name in _SAMPLE_COLUMNS})
        samples[number].append(replace(sample, community_id=community_id(sample)))
    return samples


def community_id(flow: Sample) -> str | None:
    """The flow's Community ID (version 1, seed 0), if the log gives all that it is made of."""
    ports = (flow.src_port, flow.dst_port) if flow.protocol in communityid.algo.PORT_PROTOS else ()
    try:
        return str(
            communityid.CommunityID().calc(
                communityid.FlowTuple(flow.protocol, flow.src_ip, flow.dst_ip, *ports)
            )
        )
    except communityid.FlowTupleError:
        return None


def _peers(flagged: pl.DataFrame, spans: Sequence[Span]) -> dict[int, Counter[str]]:
    by_source = pl.Series([span.role == "source" for span in spans]).gather(flagged["incident"])
    busiest = (
        flagged.group_by("incident", peer=pl.when(by_source).then("dst_ip").otherwise("src_ip"))
        .len()
        .drop_nulls()
        .sort("len", "peer", descending=(True, False))
        .group_by("incident")
        .head(_PEERS)
    )
    peers: dict[int, Counter[str]] = defaultdict(Counter)
    for number, peer, flows in busiest.iter_rows():
        peers[number][peer] = flows
    return peers


def _notes(flagged: pl.DataFrame, listed: Mapping[str, str]) -> dict[int, list[str]]:
    notes = defaultdict(list)
    for column in ("src_ip", "dst_ip") if listed else ():
        matches = flagged.filter(pl.col(column).is_in(list(listed))).select("incident", column)
        for number, address in matches.unique(maintain_order=True).iter_rows():
            notes[number].append(listed[address])
    return notes

"""Buffering the segments that have changed since the last commit, with the flows that are kept of them."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from fedids.core.arrays import gather, join
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours import BEHAVIOURS, guessing
from fedids.detection.detectors.classifier import lowered
from fedids.detection.incidents.families import OF_THE_MODEL
from fedids.detection.incidents.recording.samples import Flow
from fedids.detection.incidents.triage.scopes import SESSION, behaviour_of
from fedids.detection.incidents.triage.suppressions import Suppression, matching
from fedids.detection.ingest import events
from fedids.detection.ingest.pieces import Piece
from fedids.detection.intake import names_in, trusted_names
from fedids.detection.limits import STRONG
from fedids.detection.model.sampling import detached
from fedids.detection.state import marks, parts, rule_windows, segments, services
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.memory import GrowingTable
from fedids.detection.summaries import Summaries

_WRITTEN = ("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "uid", "sensor", "example")
_FAMILIES = pl.Series(marks.FAMILIES)
_NONE_SUPPRESSED = np.zeros(0, int), np.zeros(0, int)
_UNSAVED_COUNTERS = ("fresh", "unrecorded", "unrecorded_completed")


@dataclass(slots=True)
class Update:
    """What is new in one segment. `row` has the fields of `SEGMENT`.

    An *order* is a mark's place among all marks since the last commit.
    """

    key: int
    row: dict[str, Any] = field(default_factory=dict)
    opening: Flow | None = None
    """The flow of its first mark, if that is among the new ones."""
    order: int = 0
    strong: bool = False
    rises: list[tuple[int, float, float]] = field(default_factory=list)
    """The order, the strength and the flow's end, for each mark that has made it stronger."""
    samples: list[tuple[int, Flow]] = field(default_factory=list)
    peers: dict[int, Flow] = field(default_factory=dict)
    farthest: list[Flow] = field(default_factory=list)
    """The flows whose targets have widened its range."""
    addresses: dict[str, float] = field(default_factory=dict)
    """Each source address, with the start of its first new flow.

    It is filled only if devices are followed.
    """
    strongest: tuple[int, Flow] | None = None
    """The order and the flow of its strongest mark, if that is new."""


@dataclass(frozen=True)
class Changes:
    """All that has changed since the last commit."""

    updates: list[Update]
    """The segments that existed before, and then the new ones in order."""
    findings: dict[int, Finding]
    """The per-flow detectors' findings without their flows, by the number in a segment's `detector`."""
    peers: dict[int, tuple[int, int, float]]
    """By a peer's key: its flows in its segment, how many of them are new to the incident, and
    its packets.
    """
    whole: list[tuple[str, pl.DataFrame]]
    """Tables of flows as they were read, each after the name of its format.

    Further columns give each flow's `order`, its `segment`, and whether it is `kept` as a sample.
    """
    suppressed: Counter[int]
    devices: np.ndarray
    """The rows of the devices that have another address or name."""


class Pending:
    """Collects marks until a commit takes them. `rule_names` names the site's own rules, in order."""

    def __init__(
        self,
        summaries: Summaries,
        most_findings: int = segments.MOST_FINDINGS,
        rule_names: Sequence[str] = (),
    ) -> None:
        self._summaries, self._most_findings, self._rule_names = summaries, most_findings, rule_names
        self.suppressed_events: tuple[np.ndarray, np.ndarray] = _NONE_SUPPRESSED
        """The events of the latest batch whose marks were suppressed, and the rule that took each."""
        self._clear()

    def _clear(self) -> None:
        self._updates: dict[int, Update] = {}
        self._findings: dict[int, Finding] = {}
        self._whole: dict[tuple[str, object], list[pl.DataFrame]] = {}
        self._suppressed = Counter[int]()
        self.flows = 0
        """The number of flows that are buffered here."""

    @property
    def is_urgent(self) -> bool:
        """Whether a segment has opened as a strong finding, or has risen to one."""
        return any(
            update.strong or any(strength >= STRONG for _, strength, _ in update.rises)
            for update in self._updates.values()
        )

    def marks_of(
        self, findings: Sequence[Finding], rows: np.ndarray, first_flow_id: int, batch: np.ndarray
    ) -> np.ndarray:
        """Turn findings on the flows at these rows of the batch into marks.

        A flow that two findings of a family share counts for the stronger one.
        """
        made = [np.zeros(0, marks.MARK)]
        for finding in sorted(findings, key=lambda finding: -finding.strength):
            own = rows[finding.flows["serial"].to_numpy().astype(np.int64) - first_flow_id]
            family, found = marks.FAMILIES.index(finding.family), np.zeros(len(own), marks.MARK)
            claimed = batch["claimed"][own]
            batch["claimed"][own], found["fresh"] = claimed | 1 << family, ~claimed >> family & 1
            found["key"] = found["detector"] = self._number_of(finding)
            found["event"], found["flows"], found["of_model"] = own, 1, finding.detector in OF_THE_MODEL
            found["first"] = found["since"] = batch["start"][own]
            found["strength"] = found["weighed"] = finding.strength
            found["family"], found["traits"] = family, marks.PER_FLOW
            if finding.detector == "classifier":
                found["traits"] |= marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
            elif finding.detector == "weak-classifier":
                found["rationed"] = finding.flows["rationed"].to_numpy()
                batch["flags"][own[found["rationed"] & (found["fresh"] > 0)]] |= events.MODEL_SUSPECTS
            found["grouping"] = marks.GROUPINGS.index(finding.grouping)
            for name, place in (("rank", segments.RANK), ("score", segments.SCORE)):
                found["figures"][:, place] = finding.flows[name].to_numpy() if name in finding.flows else 1
            made.append(found)
        return join(made)

    def _number_of(self, finding: Finding) -> int:
        """Keep the finding under a negative number, since behaviours have the positive ones."""
        about = (
            *(finding.detector, finding.family, finding.title, finding.strength),
            *(finding.peer, finding.port, finding.name),
        )
        number = -1 - int.from_bytes(hashlib.sha256(repr(about).encode()).digest()[:7])
        self._findings[number] = replace(finding, flows=pl.DataFrame())
        return number

    def _in_context(self, batch: np.ndarray, found: np.ndarray) -> np.ndarray:
        """Lower a model's marks by their context, and drop the suspicions that are past their allowance."""
        of_flows, notes = found["detector"] < 0, found["context"]["notes"]
        well_known = of_flows & (notes & services.WELL_KNOWN > 0)
        ordinary = of_flows & ~well_known & (notes & services.LOWERING > 0)
        for rows, is_known in ((well_known, True), (ordinary, False)):
            for number in np.unique(found["detector"][rows]).tolist():
                own = rows & (found["detector"] == number)
                lower = lowered(self._findings[number], well_known=is_known)
                found["key"][own] = found["detector"][own] = self._number_of(lower)
                found["strength"][own] = lower.strength
        found["weighed"][of_flows] = found["strength"][of_flows]
        refused = found["rationed"] & (batch["flags"][found["event"]] & events.MODEL_SUSPECTS == 0)
        if not refused.any():
            return found
        found["fresh"][refused] = 0
        subjects = found["event"].astype(np.int64) << 8 | found["family"]
        return gather(found, ~refused | np.isin(subjects, subjects[~of_flows]))

    def add(
        self, pieces: Sequence[Piece], batch: np.ndarray, found: np.ndarray, rules: Sequence[Suppression] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add a batch's marks to their segments. Return those that no rule suppresses, and their outcomes."""
        self.suppressed_events = _NONE_SUPPRESSED
        if len(found) and self._findings:
            found = self._in_context(batch, found)
        if len(found) and rules:
            found = self._unsuppressed(pieces, batch, found, rules)
        for piece in pieces:
            if piece.tenancy.salt:  # a finding of many sources is still about one tenant
                found["key"][piece.places_of(found["event"])[0]] ^= piece.tenancy.salt
        outcomes = self._summaries.add_to_segments(batch, found, self._most_findings)
        if len(found) and self._summaries.devices.used > 1:
            self._keep_addresses(pieces, batch, found, outcomes)
        if len(wanted := np.flatnonzero(outcomes["why"])):
            self._keep(pieces, batch, gather(found, wanted), outcomes[wanted])
        return found, outcomes

    def _keep_addresses(
        self, pieces: Sequence[Piece], batch: np.ndarray, found: np.ndarray, outcomes: np.ndarray
    ) -> None:
        for piece in pieces:
            own, places = piece.places_of(found["event"])
            flows = _written(piece, places, ["src_ip"]).with_columns(
                segment=outcomes["segment"][own], start=batch["start"][piece.rows[places]]
            )
            homes = flows.filter(found["grouping"][own] == marks.OWN).drop_nulls()
            for key, address, start in homes.group_by("segment", "src_ip").min().rows():
                addresses = self._updates.setdefault(key, Update(key)).addresses
                addresses[address] = min(start, addresses.get(address, start))

    def _keep(
        self, pieces: Sequence[Piece], batch: np.ndarray, found: np.ndarray, outcomes: np.ndarray
    ) -> None:
        """Keep the flows of the marks that Python must see, in their segments' updates."""
        flows: list[Any] = [None] * len(found)
        for piece in pieces:
            own, places = piece.places_of(found["event"])
            if len(own):
                for number, flow in zip(
                    own.tolist(), self._flows(piece, places, batch, found["traits"][own]), strict=True
                ):
                    flows[number] = flow
                self._keep_whole(piece, places, own + self.flows, outcomes[own])
        for flow, (key, peer, why), weighed, end in zip(
            flows,
            outcomes.tolist(),
            found["weighed"].tolist(),
            batch["end"][found["event"]].tolist(),
            strict=True,
        ):
            update = self._updates.get(key) or self._updates.setdefault(key, Update(key))
            if why & segments.OPENS:
                update.opening, update.order, update.strong = flow, self.flows, weighed >= STRONG
            if why & segments.RISES:
                update.rises.append((self.flows, weighed, end))
            if why & segments.SAMPLED:
                update.samples.append((self.flows, flow))
            if why & segments.OF_A_PEER:
                update.peers[peer] = flow
            if why & segments.WIDENS:
                update.farthest.append(flow)
            if why & segments.STRONGEST:
                update.strongest = self.flows, flow
            self.flows += 1

    def take(self) -> Changes:
        """Return all that has changed, and start collecting anew."""
        rows, updates = _taken(self._summaries.segments, _UNSAVED_COUNTERS), []
        names = rows.dtype.names or ()
        columns = {name: rows[name].tolist() for name in names if name not in ("times", "sizes")}
        columns["sizes"] = list(rows["sizes"])
        columns["times"] = list((rows["start"][:, np.newaxis] + rows["times"]).round(1))
        weights = self._summaries.thresholds.weights
        scores = {bits: parts.named(bits, weights) for bits in set(columns["parts"])}
        columns["parts"] = [scores[bits] for bits in columns["parts"]]
        for values in zip(*columns.values(), strict=True):
            row = dict(zip(columns, values, strict=True))
            updates.append(self._updates.get(row["key"]) or Update(row["key"]))
            updates[-1].row = row
        updates.sort(key=lambda update: (update.opening is not None, update.order))
        peers = {
            key: (flows, fresh, packets)
            for key, flows, fresh, packets in _taken(self._summaries.peers, ["fresh"])[
                ["key", "flows", "fresh", "packets"]
            ].tolist()
        }
        whole = [(format, pl.concat(tables, rechunk=True)) for (format, _), tables in self._whole.items()]
        changes = Changes(
            updates=updates,
            findings=self._findings,
            peers=peers,
            whole=whole,
            suppressed=self._suppressed,
            devices=_taken(self._summaries.devices, (), "is_news"),
        )
        self._clear()
        return changes

    def _keep_whole(self, piece: Piece, places: np.ndarray, orders: np.ndarray, outcomes: np.ndarray) -> None:
        wanted = outcomes["why"] & (segments.SAMPLED | segments.STRONGEST) > 0
        if piece.flows and wanted.any():
            about = {
                "order": orders[wanted],
                "segment": outcomes["segment"][wanted],
                "kept": outcomes["why"][wanted] & segments.SAMPLED > 0,
            }
            table = detached(piece.whole(places[wanted])).hstack(pl.DataFrame(about))
            self._whole.setdefault((piece.flows.format, tuple(table.schema.items())), []).append(table)

    def _unsuppressed(
        self, pieces: Sequence[Piece], batch: np.ndarray, found: np.ndarray, rules: Sequence[Suppression]
    ) -> np.ndarray:
        taken_by, (behaviours, figures) = np.full(len(found), -1), self._behaviours_and_figures(found)
        for piece in pieces:
            own, places = piece.places_of(found["event"])
            flows = _written(piece, places, ("src_ip", "dst_ip", "dst_port")).with_columns(
                tenant=pl.lit(piece.tenancy.name or ""),
                name=trusted_names(piece, places, batch, self._summaries),
                family=_FAMILIES.gather(found["family"][own]),
                behaviour=behaviours.gather(own),
                figure=figures[own],
                to_home=batch["flags"][found["event"][own]] & events.TO_HOME > 0,
                device=batch["source"][found["event"][own]],
                dst_ip=pl.when(pl.Series(found["traits"][own] & marks.NO_PEER == 0)).then("dst_ip"),
            )
            taken_by[own] = matching(flows, rules).fill_null(-1)
        taken = taken_by >= 0
        self.suppressed_events = found["event"][taken], taken_by[taken]
        for rule in np.unique(taken_by[taken]).tolist():
            self._suppressed[rule] += int(found["fresh"][taken_by == rule].sum())
        return gather(found, ~taken)

    def _behaviours_and_figures(self, found: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """Return each mark's behaviour by name, and the figure that tells the size of its finding."""
        names = {number: one.name for number, one in BEHAVIOURS.items()}
        names |= {number: one.detector for number, one in self._findings.items()}
        behaviours = pl.Series(found["detector"]).replace_strict(
            {number: behaviour_of(name) for number, name in names.items()}, default=None
        )
        figures = np.full(len(found), np.nan)
        for number in np.unique(found["detector"]).tolist():
            own = np.flatnonzero(found["detector"] == number)
            if number in BEHAVIOURS and (place := BEHAVIOURS[number].size) is not None:
                figures[own] = found["figures"][own, place]
            elif number == topics.SITE_RULES and self._rule_names:
                rules = found["figures"][own, rule_windows.NUMBER].astype(int)
                behaviours.scatter(own, pl.Series(self._rule_names).gather(rules))
        succeeded = (found["detector"] == topics.GUESSING) & (found["figures"][:, guessing.SESSION_BYTES] > 0)
        return behaviours.scatter(np.flatnonzero(succeeded), SESSION), figures

    def _flows(
        self, piece: Piece, places: np.ndarray, batch: np.ndarray, traits: np.ndarray
    ) -> Iterator[Flow]:
        """Yield a `Flow` for each of the piece's rows at `places`. `traits` are those of their marks."""
        names = names_in(piece, places, batch, self._summaries)
        distinct = names.drop_nulls().unique().to_list()
        domains = dict(zip(distinct, self._summaries.knowledge.domains(distinct), strict=True))
        of_events = (
            batch[field][piece.rows[places]].tolist()
            for field in ("start", "flags", "signs", "source", "sampling")
        )
        for place, start, flags, signs, source, sampling, trait, name, client, written in zip(
            places.tolist(),
            *of_events,
            traits.tolist(),
            names,
            self._summaries.names_of(batch["client"][piece.rows[places]]),
            _written(piece, places, _WRITTEN).rows(),
            strict=True,
        ):
            src_ip, src_port, dst_ip, dst_port, protocol, uid, sensor, example = written
            dated = flags & events.PLACED or ("start" in piece.table and piece.table["start"][place])
            yield Flow(
                start=start,
                src_ip=src_ip,
                src_port=src_port,
                dst_ip=None if trait & marks.NO_PEER else dst_ip,
                dst_port=dst_port,
                protocol=protocol,
                uid=uid,
                sensor=sensor or piece.sensor,
                name=name,
                domain=domains.get(name),
                from_home=flags & events.FROM_HOME > 0,
                to_home=flags & events.TO_HOME > 0,
                identity=None if dated else repr(piece.table.row(place)),
                signs=signs,
                tenant=piece.tenancy.name,
                source=source,
                sampling=sampling,
                example=example,
                client=client,
            )


def _taken(table: GrowingTable, counters: Sequence[str], flag: str = "pending") -> np.ndarray:
    """Return the table's rows that have the flag, and reset their flag and `counters` in the table."""
    places = np.flatnonzero(table.rows[flag])
    rows = gather(table.rows, places)
    for name in (flag, *counters):
        table.rows[name][places] = 0
    table.changed[places] = True
    return rows


def _written(piece: Piece, places: np.ndarray, names: Sequence[str]) -> pl.DataFrame:
    """Return these columns of the piece's rows at `places`. A column that the log lacks is null."""
    table, missing = piece.table, [None] * len(places)
    return pl.DataFrame(
        [table[name][places] if name in table else pl.Series(name, missing) for name in names]
    )

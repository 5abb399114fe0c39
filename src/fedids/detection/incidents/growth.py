"""An incident after more findings: its flows, its peers and its evidence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from fedids.core.text import counted
from fedids.detection import wording
from fedids.detection.detector import Finding
from fedids.detection.groups import Groups
from fedids.detection.incidents import Evidence, Incident
from fedids.detection.incidents.samples import SHOWN, moment, sample_of
from fedids.detection.incidents.severity import added_up
from fedids.detection.ingest.contacts import TCP

PEERS = 20
_NOTES, _EVIDENCE, _SENSORS, _TIMES = 3, 12, 8, 200
# Forged packets, however many, get only SYN-ACKs back, which are no longer than this with a frame's header.
_SYN_ACK_BYTES = pl.when(pl.col("src_ip").str.contains(":", literal=True)).then(100).otherwise(80)
_SYN_ACKS = 6  # the most that a server sends, for a sensor that does not count packets
_COMPLETED = (
    (pl.col("protocol") == TCP)
    & pl.col("answered")
    & (pl.col("packets_sent").fill_null(4) >= 4)
    & (pl.col("received").fill_null(0) > _SYN_ACK_BYTES * pl.col("packets_received").fill_null(_SYN_ACKS))
)


@dataclass
class Growth:
    """What some findings add to one incident. Each of `parts` sums up one finding's flows in it."""

    parts: list[dict[str, Any]] = field(default_factory=list)
    peers: Counter[str] = field(default_factory=Counter)
    samples: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def with_handshakes(flows: pl.DataFrame) -> pl.DataFrame:
    """With `completed` in place of the figures that show it."""
    return flows.with_columns(completed=_COMPLETED).drop("packets_sent", "received", "packets_received")


class Extents:
    """Each finding's flows, those that were recorded before included."""

    def __init__(self, findings: Sequence[Finding], flows: pl.DataFrame) -> None:
        self._ends = np.cumsum([0, *(finding.flows.height for finding in findings)]).tolist()
        columns = flows.select("serial", "start", "end", pl.col("completed").cast(pl.Int8) * 2 - 1)
        self._columns = [column.fill_null(0).to_numpy() for column in columns]

    def of(self, finding: int) -> tuple[int, float, float, bool, tuple[float, ...]]:
        """Their number, first and last time, whether most were completed, and the latest starts."""
        serials, starts, ends, votes = (
            one[slice(*self._ends[finding : finding + 2])] for one in self._columns
        )
        serials, starts = np.sort(serials), np.sort(starts)
        count = 1 + int(np.count_nonzero(serials[1:] != serials[:-1]))
        return count, starts[0], ends.max(), bool(votes.sum() > 0), tuple(starts[-_TIMES:].round(1).tolist())


def growths_of(flows: pl.DataFrame, incidents: int, listed: Mapping[str, str]) -> list[Growth]:
    """The flows have their `incident`, the address at the `other` end, and `fresh` if not yet counted."""
    growths = [Growth() for _ in range(incidents)]
    parts = flows.group_by("incident", "finding", maintain_order=True).agg(
        count=pl.col("fresh").sum(),
        first=pl.col("start").min(),
        last=pl.col("end").max(),
        score=pl.col("score").max(),
        rank=pl.col("rank").max(),
        strongest=pl.col("serial").get(pl.col("rank").arg_max()),
        completed=pl.col("completed").sum(),
        flows=pl.len(),
        times=pl.col("start").tail(_TIMES if flows["alone"].any() else 0),
        sensors=pl.col("sensor").unique().cast(pl.String),
        low_port=pl.col("dst_port").min(),
        high_port=pl.col("dst_port").max(),
        other=pl.col("other").first(),
        from_home=pl.col("from_home").first(),
        to_home=pl.col("to_home").first(),
    )
    for part in parts.iter_rows(named=True):
        growths[part["incident"]].parts.append(part)
    fresh = flows["incident", "other"].with_row_index().filter(flows["fresh"])
    peers = (
        fresh.group_by("incident", "other").len().drop_nulls().sort("len", "other", descending=(True, False))
    )
    for number, peer, count in peers.group_by("incident").head(PEERS).iter_rows():
        growths[number].peers[peer] = count
    order, own = Groups.by(fresh["incident"].to_numpy())
    shown = order.take(Groups.ranges(own.starts, np.minimum(own.sizes, SHOWN))[0])
    for flow in flows[fresh["index"].gather(shown)].iter_rows(named=True):
        growths[flow["incident"]].samples.append(flow)
    for column in ("src_ip", "dst_ip") if listed else ():
        matches = flows.filter(pl.col(column).is_in(list(listed))).select("incident", column)
        for number, address in (
            matches.unique(maintain_order=True).group_by("incident").head(_NOTES).iter_rows()
        ):
            growths[number].notes.append(listed[address])
    return growths


def grown(old: Incident, growth: Growth, findings: Sequence[Finding], extents: Extents) -> Incident:
    parts = growth.parts
    background = old.role == "many" and old.family == "scan"
    incident = replace(
        old,
        count=old.count + sum(part["count"] for part in parts),
        first=min(old.first, *(moment(part["first"]) for part in parts)),
        last=max(old.last, *(moment(part["last"]) for part in parts)),
        score=max(old.score, *(round(part["score"], 4) for part in parts)),
        notes=() if background else tuple(dict.fromkeys([*old.notes, *growth.notes]))[:_NOTES],
        samples=(*old.samples, *map(sample_of, growth.samples[: SHOWN - len(old.samples)])),
        peers=dict((Counter(old.peers) + growth.peers).most_common(PEERS)),
        sensors=tuple(sorted({*old.sensors, *(name for part in parts for name in part["sensors"])}))[
            :_SENSORS
        ],
    )
    evidence = {(item.detector, item.subject): item for item in old.evidence}
    for part in parts:
        finding = findings[part["finding"]]
        if finding.least_flows is None:
            item = _of_behaviour(finding, part, incident, extents)
            same = [key for key in [(item.detector, item.subject)] if key in evidence]
        else:
            same = [key for key in evidence if key[0] == finding.detector]
            item = _of_flows(finding, part, incident, evidence[same[0]] if same else None)
        # Evidence that has raised an alert stays as it was, even if the peer later turns out to be common.
        if not same or item.strength >= evidence[same[0]].strength:
            for key in same:
                del evidence[key]
            evidence[item.detector, item.subject] = item
    strongest = sorted(evidence.values(), key=lambda item: (-item.strength, -item.count, item.first))
    return replace(incident, evidence=_varied(strongest))


def _varied(evidence: list[Evidence]) -> tuple[Evidence, ...]:
    """The strongest, but each detector's best before any one's second."""
    best = {id(next(e for e in evidence if e.detector == name)) for name in {e.detector for e in evidence}}
    chosen = {id(item) for item in sorted(evidence, key=lambda e: id(e) not in best)[:_EVIDENCE]}
    return tuple(item for item in evidence if id(item) in chosen)


def _of_behaviour(
    finding: Finding, part: Mapping[str, Any], incident: Incident, extents: Extents
) -> Evidence:
    """Such a finding speaks of all its flows so far, and replaces what was said before."""
    count, first, last, completed, times = extents.of(part["finding"])
    # In an incident that many sources share, the other end is the source.
    shared = incident.role != "source" and finding.grouping == "usual"
    return Evidence(
        finding.detector,
        finding.title,
        f"from {part['other']}, {finding.text}" if shared else finding.text,
        round(finding.strength, 2),
        count,
        moment(first),
        moment(last),
        part["other"] if shared else finding.peer,
        finding.port,
        finding.name,
        finding.users,
        completed,
        finding.numbers,
        times,
    )


def _of_flows(
    finding: Finding, part: Mapping[str, Any], incident: Incident, old: Evidence | None
) -> Evidence:
    """Flows that were judged one by one add to those before them."""
    count = part["flows"] + (old.count if old else 0)
    completed = part["completed"] + (old.numbers.get("completed", 0) if old else 0)
    port = part["low_port"] if part["low_port"] == part["high_port"] else None
    port = None if old and old.port != port else port
    peer, most = max(incident.peers.items(), key=lambda item: item[1], default=(None, count))
    # The incident's peers are those of all its evidence, of which these flows are a share.
    own = round(most * min(count / max(incident.count, 1), 1))
    where = ""
    if peer and len(incident.peers) == 1:
        where = f" to {wording.service(peer, port)}" if incident.role == "source" else f" from {peer}"
    elif peer:
        several = f"{len(incident.peers)}{' or more' * (len(incident.peers) == PEERS)} hosts"
        where = f" {'to' if incident.role == 'source' else 'from'} {several}{f' on port {port}' * bool(port)}"
    first, last = moment(part["first"]), moment(part["last"])
    return Evidence(
        finding.detector,
        finding.title,
        f"{counted(count, 'flow')}{where} {finding.text}",
        added_up(finding.strength, finding.least_flows or 0, count, own),
        count,
        min(first, old.first) if old else first,
        max(last, old.last) if old else last,
        peer if 2 * most > incident.count else None,
        port,
        completed=2 * completed > count,
        numbers={"completed": completed},
        times=(*(old.times if old else ()), *(round(time, 1) for time in part["times"]))[-_TIMES:],
    )

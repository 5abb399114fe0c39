"""Updating an incident's counts, peers and evidence with its changed segments."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from ipaddress import ip_network

from fedids.core.addresses import parse_network
from fedids.core.text import listed
from fedids.core.times import utc
from fedids.detection import wording
from fedids.detection.detector import Finding
from fedids.detection.detectors.behaviours import BEHAVIOURS
from fedids.detection.detectors.site_rules import SiteRules
from fedids.detection.incidents.families import THE_REST
from fedids.detection.incidents.incident import PEERS, SHOWN, Evidence, Incident, Source
from fedids.detection.incidents.recording.evidence import Reputation, of_behaviour, of_flows
from fedids.detection.incidents.recording.late_names import with_name
from fedids.detection.incidents.recording.pending import Update
from fedids.detection.incidents.recording.samples import Flow, sample_of
from fedids.detection.ingest.tenants import Tenants
from fedids.detection.peers.networks import NetworkOwners
from fedids.detection.state import conversations, marks, segments
from fedids.detection.state.tables import topics

_NOTES, _EVIDENCE, _SENSORS, _SOURCES = 3, 12, 8, 5
_MOST_EVIDENCE = 2 * segments.MOST_FINDINGS
# A rotation is measured on this many calls, and so has no more servers than that at a time.
_ENDS = conversations.RING_CALLS
# A range is no narrower than this, by IP version, and stays within that version.
_NARROWEST = {4: 24, 6: 48}

PeerCounts = Mapping[int, tuple[int, int, float]]
"""The counts of `Changes.peers`."""


@dataclass(slots=True)
class Part:
    """A changed segment in its incident, with the `flow` that opened it. A behaviour's has no `finding`."""

    update: Update
    flow: Flow
    finding: Finding | None
    reputation: Reputation

    @property
    def flows(self) -> Iterator[Flow]:
        yield self.flow
        yield from self.update.peers.values()

    @property
    def ends(self) -> Iterator[str]:
        """The addresses and names of its flows that a watchlist may have."""
        return (end for flow in self.flows for end in (flow.src_ip, flow.peer, flow.trusted_name) if end)

    def is_shared_in(self, incident: Incident) -> bool:
        """Tell whether its source shares the incident with others, and so is listed as the other end."""
        return incident.role != "source" and self.update.row["grouping"] <= marks.OWN


@dataclass(frozen=True)
class SiteContext:
    """The site's settings, as far as the text of evidence depends on them."""

    rules: SiteRules
    owners: NetworkOwners
    tenants: Tenants

    def with_network(self, item: Evidence, tenant: str | None) -> Evidence:
        """Add whose network an outside peer is in. From medium strength on, the text says it too."""
        home = self.tenants.get(tenant, self.tenants[None]).home
        if not item.peer or item.peer in home or not (network := self.owners.of(item.peer)):
            return item
        text = f"{item.text.removesuffix('.')}; its network is {network}" if item.strength >= 1 else item.text
        return replace(item, network=network, text=text)


def updated(
    old: Incident,
    parts: Sequence[Part],
    peers: PeerCounts,
    listings: Mapping[str, str],
    site: SiteContext,
) -> Incident:
    """Return the incident with its changed segments added."""
    incident = _with_totals(old, parts, peers, listings)
    evidence = {_key_of(item): item for item in old.evidence}
    for part in parts:
        if part.finding:
            before = _take_earlier(evidence, part.finding)
            own_ends = _busiest(_ends_of(before), old, [part], peers, alone=True)
            item = of_flows(part.update.row, part.finding, incident, before, own_ends)
        elif part.update.row["detector"] == segments.THE_REST:
            incident = replace(incident, rest=_rest_of(incident, part, peers))
            continue
        else:
            item = _described(part, old, site)
            before = evidence.get(_key_of(item))
            # Evidence that has raised an alert stays as it was, even if the peer turns out to be common.
            if before and (item.strength, item.count) < (before.own_strength, before.count):
                continue
            if before and before.name and not item.name:  # its name was read after its first flows
                item = with_name(item, before.name)
            if part.update.row["grouping"] == marks.TARGET:
                item = _with_sources(item, before, part, peers)
            behaviour = BEHAVIOURS.get(part.update.row["detector"])
            is_scattered = behaviour and behaviour.scattered
            own_ends = {} if is_scattered else _busiest(_ends_of(before), old, [part], peers, most=_ENDS)
        if own_ends.keys() != {item.peer}:
            item = replace(item, ends=own_ends)
        if not (item.peer or item.name) and old.role == "source":
            item = replace(item, range=_range_of(before, part))
        evidence[_key_of(item)] = site.with_network(item, old.tenant)
    return replace(incident, evidence=_varied(list(evidence.values())))


def _with_totals(
    old: Incident, parts: Sequence[Part], peers: PeerCounts, listings: Mapping[str, str]
) -> Incident:
    """Update all of an incident but its evidence: its counts, times, notes, samples, peers and sensors."""
    rows = [part.update.row for part in parts]
    samples = [flow for _, flow in sorted(sample for part in parts for sample in part.update.samples)]
    # Public lists name most of the Internet's scanners, which makes those no less a part of the background.
    notable = (part for part in parts if not part.update.row["traits"] & marks.BACKGROUND)
    ends = (end for part in notable for end in part.ends) if listings else ()
    notes = dict.fromkeys([*old.notes, *(str(listings[end]) for end in ends if end in listings)])
    return replace(
        old,
        count=old.count + sum(row["fresh"] for row in rows),
        first=min(old.first, utc(min(row["first"] for row in rows))),
        last=max(old.last, utc(max(row["last"] for row in rows))),
        score=max(
            old.score,
            *(round(p.update.row["figures"][segments.SCORE], 4) if p.finding else 1.0 for p in parts),
        ),
        notes=() if old.role == "many" and old.family == "scan" else tuple(notes)[:_NOTES],
        samples=(*old.samples, *map(sample_of, samples[: SHOWN - len(old.samples)])),
        peers=_busiest(old.peers, old, parts, peers),
        sensors=tuple(
            sorted({*old.sensors, *(flow.sensor for flow in samples), *(part.flow.sensor for part in parts)})
        )[:_SENSORS],
    )


def _take_earlier(evidence: dict[tuple[object, ...], Evidence], finding: Finding) -> Evidence | None:
    """Remove and return the evidence that a finding on single flows adds to, if there is any."""
    subject = finding.peer, finding.port, None if finding.peer else finding.name
    for key, item in evidence.items():
        if item.detector == finding.detector and (finding.least_flows is not None or item.subject == subject):
            return evidence.pop(key)
    return None


def _described(part: Part, incident: Incident, site: SiteContext) -> Evidence:
    """Describe the segment of a behaviour, or of a site's rule."""
    row, is_shared = part.update.row, part.is_shared_in(incident)
    if row["detector"] == topics.SITE_RULES:
        return site.rules.evidence(row, part.flow, is_shared)
    return of_behaviour(row, part.flow, part.reputation, is_shared)


def _rest_of(incident: Incident, part: Part, counts: PeerCounts) -> Evidence | None:
    """Sum up the findings that share one segment, so that a verdict on the others does not hide them."""
    row, before = part.update.row, incident.rest
    if row["weighed"] < 1:
        return before
    times = utc(row["first"]), utc(row["last"])
    rest = Evidence(THE_REST, "Further findings", "", round(row["weighed"], 2), row["flows"], *times)
    ends = {} if incident.family == "scan" else _busiest(_ends_of(before), incident, [part], counts)
    return replace(rest, ends=ends, range=_range_of(before, part))


def _key_of(item: Evidence) -> tuple[object, ...]:
    return item.detector, item.subject, item.title, item.to_home


def _ends_of(item: Evidence | None) -> Mapping[str, int]:
    return (item.ends or ({item.peer: item.count} if item.peer else {})) if item else {}


def _range_of(before: Evidence | None, part: Part) -> str | None:
    """Widen a finding's range to hold its new targets."""
    texts = {before and before.range, *(flow.dst_ip for flow in (part.flow, *part.update.farthest))}
    parsed = [parse_network(text) for text in texts if text]
    networks = [network for network in parsed if network]
    if len(networks) < len(parsed):  # a log may give something else in place of an address
        return None
    if len({network.version for network in networks}) != 1:
        return "::/0" if networks else None
    low, high = min(network[0] for network in networks), max(network[-1] for network in networks)
    length = low.max_prefixlen - (int(low) ^ int(high)).bit_length()
    return str(ip_network((low, min(length, _NARROWEST[low.version])), strict=False))


def _with_sources(item: Evidence, before: Evidence | None, part: Part, counts: PeerCounts) -> Evidence:
    """Name the sources that have sent the most packets, if the finding counts those."""
    sent = Counter({source.address: round(source.packets) for source in before.sources} if before else {})
    sent |= Counter(
        {flow.src_ip: round(counts[key][2]) for key, flow in part.update.peers.items() if flow.src_ip}
    )
    sources = tuple(
        Source(*one) for one in sorted(sent.items(), key=lambda one: (-one[1], one[0]))[:_SOURCES]
    )
    named = [f"{source.address} ({wording.rounded(source.packets)} packets)" for source in sources[:3]]
    text = f"{item.text}; among the busiest were {listed(named)}" if named else item.text
    return replace(item, text=text, sources=sources)


def _busiest(
    known: Mapping[str, int],
    old: Incident,
    parts: Sequence[Part],
    counts: PeerCounts,
    *,
    alone: bool = False,
    most: int = PEERS,
) -> dict[str, int]:
    """Add the parts' flows to those `known` for each other end, and return the `most` busy ends.

    Flows that were scored alone add up. Behaviours may cover the same flows, so their largest count is taken.
    With `alone`, a finding also keeps the flows that another has counted for the incident.
    """
    peers = Counter(known)
    for part in sorted(parts, key=lambda part: part.finding is None):
        row = part.update.row
        if part.is_shared_in(old):
            found = [(part.flow.src_ip, row["flows"], row["fresh"])]
        else:
            outward = row["grouping"] <= marks.OWN
            found = [
                (flow.peer if outward else flow.src_ip, *counts[key][:2])
                for key, flow in part.update.peers.items()
            ]
        for peer, flows, fresh in found:
            if peer:
                added = peers[peer] + fresh if part.finding else max(peers[peer], flows)
                peers[peer] = max(added, flows) if alone else added
    return dict(
        sorted(((peer, n) for peer, n in peers.items() if n), key=lambda item: (-item[1], item[0]))[:most]
    )


def _varied(evidence: list[Evidence]) -> tuple[Evidence, ...]:
    """Choose the evidence to keep: the strongest, but each detector's best before any detector's second.

    A model's evidence has places of its own. Every finding of medium strength or above is kept, since a
    verdict covers only what the incident shows.
    """
    evidence.sort(key=lambda item: (-item.strength, -item.count, item.first, item.detector, item.peer or ""))
    if len(evidence) <= _EVIDENCE:
        return tuple(evidence)
    best = {id(item) for item in {item.detector: item for item in reversed(evidence)}.values()}
    ranked = sorted(evidence, key=lambda item: id(item) not in best)
    chosen = {
        id(item)
        for of_model in (False, True)
        for item in [one for one in ranked if one.is_of_model == of_model][:_EVIDENCE]
    }
    chosen.update(id(item) for item in evidence[:_MOST_EVIDENCE] if item.strength >= 1)
    return tuple(item for item in evidence if id(item) in chosen)

"""Applying a site's own rules: choosing the events that each one counts, and describing its findings."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import polars as pl

from fedids.core.text import counted
from fedids.core.times import utc
from fedids.detection import intake, wording
from fedids.detection.incidents.incident import Evidence
from fedids.detection.incidents.recording.samples import Flow
from fedids.detection.incidents.severity import strength_of
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.addresses import Networks, numbers_of
from fedids.detection.ingest.pieces import Piece
from fedids.detection.peers import signs
from fedids.detection.peers.name_patterns import NamePattern, NameTable
from fedids.detection.settings.rules import Part, Rule
from fedids.detection.state import marks, rule_windows
from fedids.detection.summaries import Summaries

_KINDS = {"lookup": events.LOOKUP, "handshake": events.CLAIM, "request": events.CLAIM}
_PROTOCOLS = {"tcp": [ports.TCP], "udp": [ports.UDP], "icmp": [ports.ICMP, ports.ICMPV6]}
_STATES = {"answered": events.ANSWERED, "failed": events.FAILED}
_ENDS = events.FROM_HOME | events.TO_HOME
_DIRECTIONS = {"outbound": events.FROM_HOME, "inbound": events.TO_HOME, "internal": _ENDS}
# Each part of a rule's key is read from this field of an event.
_FIELDS = dict(zip(get_args(Part), ("source", "target", "dst_port", "name", "domain"), strict=True))


class SiteRules:
    def __init__(self, rules: Sequence[Rule], summaries: Summaries) -> None:
        self._rules, self._summaries = [_Applied(rule, n) for n, rule in enumerate(rules)], summaries

    def marks(self, pieces: Sequence[Piece], batch: np.ndarray) -> Iterator[np.ndarray]:
        """Count a batch's events for each rule, and yield the marks of its findings."""
        for one in self._rules:
            rows = [one.rows_in(piece, batch, self._summaries) for piece in pieces]
            if not any(map(len, rows)):
                continue
            salts = np.repeat([piece.tenancy.salt for piece in pieces], list(map(len, rows)))
            order = np.argsort(chosen := np.concatenate(rows))
            chosen, rule = chosen[order].astype(np.int64), one.rule
            keys = np.column_stack([salts[order], *(batch[_FIELDS[part]][chosen] for part in rule.key)])
            values = batch[_FIELDS[rule.distinct or "source"]][chosen].astype(np.int64)
            yield self._summaries.count_for_rule(one.record, batch, chosen, keys.astype(np.int64), values)

    def evidence(self, row: Mapping[str, Any], flow: Flow, shared: bool) -> Evidence:
        """Describe a segment of a rule's finding.

        `shared` says that its source has no incident of its own.
        """
        rule = self._rules[round(row["figures"][rule_windows.NUMBER])].rule
        most, key = round(row["figures"][rule_windows.MOST]), rule.key
        # A finding on a single event is about all of that event.
        about = get_args(Part) if row["flows"] == 1 else key
        peer = flow.dst_ip if "destination" in about and not flow.signs & signs.PROXIED else None
        port = flow.dst_port if "port" in about and rule.event != "lookup" else None
        name = flow.name if "name" in about else flow.domain if "domain" in about else None
        text = counted(row["flows"], rule.event)
        if name:
            text += f" for {name}"
        if peer:
            text += f" to {wording.service(peer, port, flow.protocol)}"
        elif port:
            text += f" to port {port}"
        text += f" matched the site's rule '{rule.name}'"
        if rule.count > 1:
            what = f"distinct {rule.distinct}" if rule.distinct else rule.event
            text += f": {counted(most, what)} within {wording.span(rule.window)}"
            text += f", where {rule.count:,} are enough"
        if flow.name and not name and (rule.names or rule.event != "connection"):
            text += f"; one was for {flow.name}"
        return Evidence(
            detector=f"rule: {rule.name}",
            title=rule.name,
            text=f"from {flow.src_ip}, {text}" if shared else text,
            strength=strength_of(rule.severity),
            count=row["flows"],
            first=utc(row["first"]),
            last=utc(row["last"]),
            peer=flow.src_ip if shared else peer,
            port=port,
            name=None if shared else name,
            completed=2 * row["completed"] > row["flows"],
            numbers={"most": most, "count": rule.count, "window": rule.window},
        )


class _Applied:
    """One rule, with its filters prepared for columns, and its `record` for compiled code."""

    def __init__(self, rule: Rule, number: int) -> None:
        self.rule = rule
        self._addresses = [
            (column, Networks.of(texts), wanted)
            for column, texts, wanted in (
                ("src_ip", rule.sources, True),
                ("src_ip", rule.except_sources, False),
                ("dst_ip", rule.destinations, True),
                ("dst_ip", rule.except_destinations, False),
            )
            if texts
        ]
        # A name that is only claimed can match a rule, but cannot escape one.
        self._names = [
            (names_of, NameTable.of(filter(None, map(NamePattern.parse, texts))), wanted)
            for names_of, texts, wanted in (
                (intake.names_in, rule.names, True),
                (intake.trusted_names, rule.except_names, False),
            )
            if texts
        ]
        # A rule that is edited counts from zero again, whatever happens to the other rules.
        key = int.from_bytes(
            hashlib.sha256(rule.model_dump_json(exclude_defaults=True).encode()).digest()[:7]
        )
        at_a_target = "destination" in rule.key and rule.event != "lookup"
        grouping = marks.USUAL if "source" in rule.key else marks.TARGET if at_a_target else marks.MANY
        traits = marks.NO_PEER if rule.event == "lookup" else marks.ONE_PEER if at_a_target else 0
        counting = key, number, rule.count, rule.window, rule.distinct is not None
        finding = strength_of(rule.severity), marks.FAMILIES.index(rule.family), traits, grouping
        self.record = np.array([(*counting, *finding)], rule_windows.RULE)[0]

    def rows_in(self, piece: Piece, batch: np.ndarray, summaries: Summaries) -> np.ndarray:
        """Return the batch's rows at which the piece's events pass the filters. Cheap filters run first."""
        rule = self.rule
        of_its_kind = piece.kind == _KINDS[rule.event] if rule.event in _KINDS else piece.flows is not None
        if not of_its_kind or (rule.tenants and piece.tenancy.name not in rule.tenants):
            return piece.rows[:0]
        passes = np.ones(len(piece.rows), bool)
        for test in self._tests(intake.events_in(piece, batch)):
            passes &= test
        places = np.flatnonzero(passes)
        for column, networks, wanted in self._addresses:
            if len(places):
                numbers = numbers_of(piece.table[column].gather(places).cast(pl.String))
                places = places[networks.contain(numbers).to_numpy() == wanted]
        for names_of, patterns, wanted in self._names:
            if len(places):
                places = places[
                    patterns.contain(names_of(piece, places, batch, summaries)).to_numpy() == wanted
                ]
        return np.asarray(piece.rows[places])

    def _tests(self, own: np.ndarray) -> Iterator[np.ndarray]:
        rule, flags, port = self.rule, own["flags"], own["dst_port"]
        yield flags & events.PLACED > 0
        if rule.event in ("handshake", "request"):
            yield (own["signs"] & signs.PLAIN > 0) == (rule.event == "request")
        if rule.direction:
            yield flags & _ENDS == _DIRECTIONS[rule.direction]
        if rule.state:
            yield flags & _STATES[rule.state] > 0
        if rule.protocols:
            yield np.isin(own["protocol"], [number for name in rule.protocols for number in _PROTOCOLS[name]])
        for ranges, wanted in ((rule.ports, True), (rule.except_ports, False)):
            if ranges:
                yield np.logical_or.reduce([(low <= port) & (port <= high) for low, high in ranges]) == wanted
        for way in ("sent", "received"):
            if (least := getattr(rule, f"least_{way}")) is not None:
                yield own[way] >= least
            if (most := getattr(rule, f"most_{way}")) is not None:
                yield own[way] <= most
        for part in {"name", "domain"} & {*rule.key, rule.distinct}:
            yield own[part] != 0

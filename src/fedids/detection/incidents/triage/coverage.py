"""Previewing suppressions: what they would have covered in the stored traffic and incidents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from fedids.core.text import counted
from fedids.core.times import in_words
from fedids.detection import wording
from fedids.detection.incidents.families import OF_LOOKUPS
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import Filter, is_address
from fedids.detection.incidents.triage.decisions import Triage
from fedids.detection.incidents.triage.suppressions import Suppression
from fedids.detection.store.database import Store
from fedids.detection.traffic import Traffic
from fedids.detection.traffic.selection import Question

# This many of the most severe incidents at a rule's end are tried.
_TRIED = 50


@dataclass(frozen=True)
class Coverage:
    traffic: str
    """The remembered conversations between the rules' ends, in a sentence."""
    incidents: list[Incident]
    """The incidents with a finding that a rule covers, the most severe first."""
    is_whole: bool
    """Whether every incident that could be among them was tried."""

    def __str__(self) -> str:
        found = counted(len(self.incidents), "stored incident") if self.incidents else "no stored incident"
        return f"{self.traffic} It covers findings in {'' if self.is_whole else 'at least '}{found}."


def coverage_of(rules: Sequence[Suppression], store: Store) -> Coverage:
    later = datetime.now(UTC) + timedelta(days=1)
    rules = [replace(rule, expires=later) for rule in rules]
    hosts, peers = {rule.host for rule in rules}, {rule.peer for rule in rules}
    host, peer = (next(iter(ends)) if len(ends) == 1 else None for ends in (hosts, peers))
    which = Filter(host=host or peer, family=rules[0].family, tenant=rules[0].tenant)
    tried, triage = store.incidents(which, _TRIED), Triage(store)

    covered = [one for one in tried if triage.covering(one, rules)]
    return Coverage(_traffic(rules, store), covered, len(tried) < _TRIED)


def _traffic(rules: Sequence[Suppression], store: Store) -> str:
    traffic = Traffic(store)
    if traffic.since is None:
        return "The detector remembers no traffic yet."
    questions = list(dict.fromkeys(question for rule in rules for question in _questions(rule)))
    found, since = traffic.totals(questions), in_words(traffic.since)
    amounts = [
        counted(count, noun) for count, noun in ((found.flows, "flow"), (found.lookups, "lookup")) if count
    ]
    if amounts:
        said = f"Since {since}, that is {' and '.join(amounts)} from {counted(found.hosts, 'host')}"
        if not found.flows:
            return f"{said}, of {counted(found.peers, 'name')}."
        return f"{said} to {counted(found.peers, 'peer')}, with {wording.size(found.sent)} sent."
    if all(rule.host and not is_address(rule.host) for rule in rules):
        return "The remembered traffic is kept by address, and this host has only a name."
    return f"No traffic that the detector remembers, since {since}, matches."


def _questions(rule: Suppression) -> Iterator[Question]:
    """Yield the queries for the traffic between a rule's ends, as `matching` would take it."""
    address = rule.finding.address if rule.finding else None
    asked = Question(rule.host, rule.peer or address, rule.tenant or None, False, rule.port)
    if not (rule.peer and is_address(rule.peer)):
        yield replace(asked, lookups=True)
        if rule.finding and rule.finding.behaviour in OF_LOOKUPS:
            return
    yield (asked := replace(asked, to_home=rule.finding.to_home if rule.finding else None))
    if address:
        yield replace(asked, peer=address, nameless=True)

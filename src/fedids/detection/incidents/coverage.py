"""What suppressions would have covered, in the traffic that the detector remembers and in its incidents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import polars as pl

from fedids.core.text import counted
from fedids.detection import wording
from fedids.detection.incidents import Incident
from fedids.detection.incidents.search import Filter, is_address
from fedids.detection.incidents.suppressions import Suppression, matching
from fedids.detection.incidents.triage import Triage
from fedids.detection.store import Store
from fedids.detection.traffic import Traffic

# This many of the most severe incidents at a rule's end are tried.
_TRIED = 100


@dataclass(frozen=True)
class Coverage:
    traffic: str
    """The remembered conversations between the rules' ends, in a sentence."""
    incidents: list[Incident]
    """Those with a finding that a rule covers, the most severe first."""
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
    return Coverage(_traffic(rules, store, host, peer), covered, len(tried) < _TRIED)


def _traffic(rules: Sequence[Suppression], store: Store, host: str | None, peer: str | None) -> str:
    traffic = Traffic(store)
    if traffic.since is None:
        return "The detector remembers no traffic yet."
    if host and not is_address(host):
        return "The remembered traffic is kept by address, and this host has only a name."
    # A rule by name also covers nameless flows to its address, so a host's whole traffic is read.
    sources = host or (None if peer else [rule.host for rule in rules if rule.host] or None)
    asked = sources, None if host else peer, rules[0].tenant
    found = pl.concat(traffic.conversations(*asked, lookups=lookups) for lookups in (False, True))
    flows = found.rename({"host": "src_ip", "peer": "dst_ip", "port": "dst_port"})
    flows = flows.with_columns(to_home=pl.col("direction") != "outbound")
    found, since = found.filter(matching(flows, rules).is_not_null()), f"{traffic.since:%Y-%m-%d %H:%M} UTC"
    if found.is_empty():
        return f"No traffic that the detector remembers, since {since}, matches."
    ends = found.select(pl.col("host").n_unique(), pl.coalesce("name", "peer").n_unique()).row(0)
    amounts = [counted(int(found[one].sum()), one[:-1]) for one in ("flows", "lookups") if found[one].sum()]
    return (
        f"Since {since}, that is {' and '.join(amounts)} from {counted(ends[0], 'host')} "
        f"to {counted(ends[1], 'peer')}, with {wording.size(float(found['sent'].sum()))} sent."
    )

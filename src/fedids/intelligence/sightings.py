"""Works out which outside peers a site's recent incidents show to be attackers.

The result is in clear text and stays at the site. The exchange sends only tokens of it.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import cast, get_args

import numpy as np
import polars as pl

from fedids.core.addresses import parse_address
from fedids.detection.incidents.families import ANOMALY, OF_SYSTEM_LOGS, OF_THE_MODEL
from fedids.detection.incidents.incident import Evidence, Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.incidents.severity import strength_of
from fedids.detection.peers.networks import shares_its_address
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.intelligence.exchange.listings import WINDOW_HOURS, Family, hour_of, moment_of
from fedids.intelligence.exchange.messages import MOST_TOKENS
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.exemptions import Exempt

_FEWEST_FLOWS = 3
_MOST_OTHERS = 100  # names and TLS clients in one report
# In these families the far end of an inside host's flows is the attacker. In the others it is a victim.
_PEER_IS_ATTACKER = ("botnet", "infiltration")


@dataclass(frozen=True)
class Observations:
    """The attacks' flows, counted by hour.

    `addresses` has the busiest attackers, each under its main family, and `unattributed` has all other flows
    by family. `others` has names and TLS clients. Those repeat the same flows, so no total counts them. The
    `weak` names among them have only a medium finding.
    """

    addresses: dict[tuple[str, Family], Counter[int]]
    unattributed: dict[Family, Counter[int]]
    others: dict[tuple[Subject, Family], Counter[int]] = field(default_factory=dict)
    weak: frozenset[Subject] = frozenset()

    @property
    def sightings(self) -> dict[tuple[Subject, Family], Counter[int]]:
        of_addresses = {(Subject("address", at), family): n for (at, family), n in self.addresses.items()}
        return self.others | of_addresses


def incidents_since(state: Path, hour: int) -> list[Incident]:
    if not (state / FILE_NAME).exists():
        return []
    with Store(state) as opened:
        return opened.incidents(Filter(since=moment_of(hour)), limit=-1)


def home_networks(state: Path) -> list[str]:
    """Return the networks that the site's detector was told are its own."""
    if not (state / FILE_NAME).exists():
        return []
    with Store(state) as opened:
        return list(opened.note("home") or ())


def ordinary_clients(state: Path, incidents: Iterable[Incident]) -> set[str]:
    """Find the incidents' TLS clients with which hosts here also reach known names, as a browser does."""
    clients = sorted({item.client for one in incidents for item in one.evidence if item.client})
    if not clients:
        return set()
    from fedids.detection.ingest.name_events import client_keys  # Numba is slow to import
    from fedids.detection.state import prevalence

    with Store(state) as opened:
        rows = prevalence.stored(opened, prevalence.CLIENTS)
    return set(compress(clients, np.isin(client_keys(pl.Series(clients)), rows["key"][rows["ordinary"]])))


def seen_in(
    incidents: Iterable[Incident], own: Exempt, exempt: Exempt, hours: range, ordinary: Collection[str] = ()
) -> Observations:
    """Return what the incidents show within these `hours`.

    `exempt` is the site's `own` ranges together with its allowlist. `ordinary` TLS clients are never
    reported.
    """
    found: dict[tuple[str | None, Family], Counter[int]] = defaultdict(Counter)
    confirmed, incidents = set(), list(filter(_is_evidence, incidents))
    for incident in incidents:
        for address, flows in _outsiders(incident, own, exempt):
            if spread := _spread(_period_of(address, incident), flows, hours):
                found[address, cast(Family, incident.family)] += spread
                if incident.verdict == "true":
                    confirmed.add(address)
    others, weak = _names_and_clients(incidents, own, exempt, hours, ordinary)
    seen, named = Observations({}, defaultdict(Counter), others, weak), set[str]()
    for address, family in sorted(
        found, key=lambda at: (at[0] not in confirmed, -found[at].total(), str(at))
    ):
        by_hour = found[address, family]
        enough = by_hour.total() >= _FEWEST_FLOWS or address in confirmed
        if address and enough and address not in named and len(named) + len(others) < MOST_TOKENS:
            named.add(address)
            seen.addresses[address, family] = by_hour
        else:
            seen.unattributed[family] += by_hour
    return seen


def _names_and_clients(
    incidents: Iterable[Incident], own: Exempt, exempt: Exempt, hours: range, ordinary: Collection[str]
) -> tuple[dict[tuple[Subject, Family], Counter[int]], frozenset[Subject]]:
    """Return the names and TLS clients in home hosts' outbound attacks, and the set of weak names.

    Each is listed under the family of its first incident. Today's malware seldom gives more than a medium
    finding, so that is enough for a weak sighting of a name.
    """
    found, families = defaultdict[Subject, Counter[int]](Counter), dict[Subject, Family]()
    strong = set[Subject]()
    for incident in incidents:
        is_inside = incident.role == "source" and not _is_outside(incident, own)
        if not (is_inside and incident.family in _PEER_IS_ATTACKER):
            continue
        for item in incident.evidence:
            enough = item.completed and (item.count >= _FEWEST_FLOWS or incident.verdict == "true")
            if not enough or any(map(exempt.covers, filter(None, (item.peer, item.name, item.looked_up)))):
                continue
            subjects = [Subject.of("name", item.looked_up)]
            if _is_strong(item, incident):
                subjects.append(Subject.of("client", None if item.client in ordinary else item.client))
                strong.update(filter(None, subjects))
            elif item.strength < strength_of("medium") or item.detector in OF_THE_MODEL:
                continue
            for subject in filter(None, subjects):
                found[subject] |= _spread(item, item.count, hours)
                families.setdefault(subject, cast(Family, incident.family))
    first = sorted(
        filter(found.get, found), key=lambda one: (one not in strong, -found[one].total(), one.text)
    )
    weak = frozenset(found.keys() - strong)
    return {(one, families[one]): found[one] for one in first[:_MOST_OTHERS]}, weak


def _is_outside(incident: Incident, own: Exempt) -> bool:
    """Return whether the incident's host is an outsider.

    A tenant's hosts need not lie in the site's `own` ranges.
    """
    host = parse_address(incident.host)
    return host is not None and host not in own and not (incident.tenant and incident.home)


def _is_evidence(incident: Incident) -> bool:
    """Return whether an incident may give sightings.

    One that an indicator opened may not, or a listing would keep itself alive.
    """
    if incident.family == ANOMALY:
        return incident.verdict == "true"
    return incident.family in get_args(Family) and incident.verdict != "false"


def _outsiders(incident: Incident, own: Exempt, exempt: Exempt) -> Iterator[tuple[str | None, int]]:
    """Yield each attacking outside address with its number of flows, and None for flows with no culprit.

    Anyone can send packets in another's name, so only completed connections blame an address.
    """
    host, suspects = parse_address(incident.host), dict[str, int]()
    if incident.role != "source":
        # A flood from many sources is most often a flood from forged ones.
        suspects = {} if incident.family == "dos" else _completed_by_peer(incident, incident.evidence)
        yield None, incident.count - sum(suspects.values())
    elif host is not None and _is_outside(incident, own):
        if incident.evidence and incident.evidence[0].completed:
            suspects = {str(host): incident.count}
        elif host not in exempt:
            yield None, incident.count
    elif host is not None and incident.family in _PEER_IS_ATTACKER:
        strong = [item for item in incident.evidence if _is_strong(item, incident)]
        suspects = _completed_by_peer(incident, strong)
    blameless = _blameless(incident, exempt)
    for text, flows in suspects.items():
        address = parse_address(text)
        if address is not None and address not in exempt and text not in blameless:
            yield str(address), flows


def _blameless(incident: Incident, exempt: Exempt) -> set[str | None]:
    """Find the peers that must not be reported as addresses, because of the names that they stand for.

    These are the addresses of allowed names, addresses that other owners' names may share, and the names
    themselves, which an attacker can make look like any address.
    """
    found: set[str | None] = set()
    for item in incident.evidence:
        if item.name:
            found.add(item.name)
            if shares_its_address(item) or any(pattern.matches(item.name) for pattern in exempt.names):
                found.add(item.peer)
    return found


def _is_strong(item: Evidence, incident: Incident) -> bool:
    """Return whether this evidence is enough to report a home host's peer.

    The bar is high, since several sites may well use one poller or backup service. A model's findings need a
    true verdict: a shared model makes the same mistakes at every site, so two sites' findings are only one
    witness.
    """
    if incident.verdict == "true":
        return item.strength >= min(incident.strongest, 1)
    return item.strength >= strength_of("high") and item.detector not in OF_THE_MODEL


def _completed_by_peer(incident: Incident, evidence: Iterable[Evidence]) -> dict[str, int]:
    """Return the number of flows of each peer that this evidence shows to have completed its connections."""
    flows = Counter[str]()
    for item in evidence:
        # A model's evidence covers all peers, and any of them may have made all the connections that failed.
        # It is not applied to all peers if there is other evidence too, since a spam bot's peers are victims.
        if "completed" in item.numbers and len(incident.evidence) == 1:
            failed = max(incident.count - int(item.numbers["completed"]), 0)
            flows |= Counter({peer: count - failed for peer, count in incident.peers.items()})
        elif item.peer and item.completed:
            flows |= Counter({item.peer: item.count})
    return flows


def _period_of(address: str | None, incident: Incident) -> Incident | Evidence:
    """Return the evidence or incident whose first and last times say when the address was active.

    The Internet's background noise shares one incident for days, though each source is active only briefly.
    """
    own = (
        one for one in incident.evidence if one.detector in OF_SYSTEM_LOGS and address and one.peer == address
    )
    return max(own, key=lambda one: one.last, default=incident)


def _spread(incident: Incident | Evidence, flows: int, hours: range) -> Counter[int]:
    """Divide flows evenly among the hours from the first time to the last, since nothing more exact
    is known.
    """
    first, last = (hour_of(time.timestamp()) for time in (incident.first, incident.last))
    if last >= hours.stop + WINDOW_HOURS:
        return Counter()
    # A sensor's clock or time zone may be some hours ahead.
    first, last = min(first, hours[-1]), min(last, hours[-1])
    share, extra = divmod(flows, last - first + 1)
    return +Counter({hour: share + (last - hour < extra) for hour in hours if first <= hour <= last})

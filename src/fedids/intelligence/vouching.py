"""Chooses the services, names and TLS clients that a site vouches for as ordinary.

The result is in clear text and stays at the site. The exchange sends only tokens of it.
"""

from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

from fedids.core.addresses import parse_address
from fedids.core.times import DAY, HOUR, utc
from fedids.detection.incidents.families import LEAD, SEVERITIES
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import Filter
from fedids.detection.limits import ESTABLISHED_AFTER
from fedids.detection.peers.networks import shares_its_address
from fedids.detection.store.database import Store
from fedids.detection.store.schema import FILE_NAME
from fedids.intelligence.exchange.listings import VouchKind
from fedids.intelligence.exchange.messages import MOST_VOUCHES
from fedids.intelligence.exchange.subjects import Subject
from fedids.intelligence.exemptions import Exempt

_REGULAR_HOURS = 12  # of the last 24
_VERDICT_LASTS = 30 * DAY


def vouched_here(state: Path, own: Exempt, now: float) -> dict[str, VouchKind]:
    """Return the kind of vouch for each subject.

    What analysts cleared comes first, and then the established subjects that are used most regularly.
    """
    if not (state / FILE_NAME).exists():
        return {}
    with Store(state) as opened:
        since = utc(now - _VERDICT_LASTS)
        judged = {
            verdict: opened.incidents(Filter(since=since, verdict=verdict), limit=-1)
            for verdict in ("true", "false")
        }
        found: dict[VouchKind, list[Subject | None]] = {
            "cleared": [subject for one in judged["false"] for subject in _beacons(one)],
            # The kinds take turns, or a large site's addresses would leave no room for its names.
            "established": list(chain.from_iterable(zip_longest(*_established(opened, now)))),
        }
    hostile = {subject.text for one in judged["true"] for subject in _accused(one) if subject}
    subjects: dict[str, VouchKind] = {}
    for vouch_kind, candidates in found.items():
        for subject in filter(None, candidates):
            if subject.text not in hostile and not own.covers(subject.text) and len(subjects) < MOST_VOUCHES:
                subjects.setdefault(subject.canonical(vouched=True), vouch_kind)
    return subjects


def _beacons(incident: Incident) -> Iterator[Subject | None]:
    for item in incident.evidence:
        if item.detector == "beacon":
            if item.port is not None and not shares_its_address(item):
                yield Subject.of("address", item.peer, item.port)
            yield from (Subject.of("name", item.looked_up), Subject.of("client", item.client))


def _accused(incident: Incident) -> Iterator[Subject | None]:
    yield from (Subject.of("address", text) for text in (incident.host, *incident.peers))
    for item in incident.evidence:
        yield from (Subject.of("name", item.looked_up or item.name), Subject.of("client", item.client))


def _established(opened: Store, now: float) -> list[list[Subject | None]]:
    """Return the addresses, names and clients that are used in most hours, for a week, and never reported."""
    from fedids.detection.state import prevalence, services  # Numba is slow to import
    from fedids.features.keys import address_of_key

    rows = services.stored(opened)
    lasting = (rows["first"] != 0) & (rows["first"] <= now - ESTABLISHED_AFTER) & ~rows["suspect"]
    found = _regular(rows[lasting & rows["outbound"] & (rows["port"] >= 0)], now)[["target", "top", "port"]]
    reported = _reported(opened, now)
    addresses = ((address_of_key(key, top), port) for key, top, port in found.tolist())
    names, clients = (
        prevalence.stored_texts(opened, _regular(rows[prevalence.is_established(rows)], now))
        for rows in (prevalence.stored(opened, table) for table in (prevalence.NAMES, prevalence.CLIENTS))
    )
    return [
        [Subject.of("address", address, port) for address, port in addresses if address not in reported],
        [Subject.of("name", name) for name in names],
        [Subject.of("client", client) for client in clients],
    ]


def _reported(opened: Store, now: float) -> set[str]:
    """Return the peers of the week's open incidents from medium up.

    They must be looked up here, since a finding on a name does not mark its address as suspect.
    """
    since = utc(now - ESTABLISHED_AFTER)
    filters = (Filter(severity, verdict="open", since=since) for severity in SEVERITIES[1:])
    incidents = (one for which in filters for one in opened.incidents(which, limit=-1))
    return {str(parse_address(peer)) for one in incidents if one.family != LEAD for peer in one.peers}


def _regular(rows: np.ndarray, now: float) -> np.ndarray:
    """Return the rows that were active in most of the last 24 hours, with the most regular first.

    A row's `hours` has one bit for its latest hour, and one for each hour before that.
    """
    recent = np.clip(24 - (int(now // HOUR) - rows["hour"].astype(np.int64)), 0, 24)
    hours = np.bitwise_count(rows["hours"] & (1 << recent) - 1).astype(np.int64)
    order = np.argsort(-hours, kind="stable")
    return np.asarray(rows[order[hours[order] >= _REGULAR_HOURS]])

"""Flows that match what the federation has shared, but has not confirmed.

A lead is an indicator with one witness, a reported name that is doubtful here, or a reported TLS client. Its
findings have a family of their own, so that they add to no other incident and ground no action.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from fedids.detection.detector import Finding
from fedids.detection.incidents import LEAD, LISTED_CLIENT, ONE_WITNESS
from fedids.detection.incidents.search import is_address
from fedids.detection.ingest import events
from fedids.detection.ingest.name_events import client_keys
from fedids.detection.ingest.pieces import Piece
from fedids.detection.limits import LEAST_STRENGTH
from fedids.detection.peers import signs
from fedids.detection.state import prevalence
from fedids.detection.summaries import Summaries
from fedids.features.keys import address_keys

_ENDS = events.FROM_HOME | events.TO_HOME
_TRUSTED = signs.WELL_KNOWN | signs.LOOKED_UP
_ESTABLISHED = "it has been used here for over a week without a finding"


@dataclass(frozen=True)
class Leads:
    """Each mapping gives a sentence that says why: by address or name, by name, and by fingerprint."""

    published: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    clients: Mapping[str, str] = field(default_factory=dict)
    clients_alert: bool = False

    def __bool__(self) -> bool:
        return bool(self.published or self.names or self.clients)


def doubted(names: list[str], summaries: Summaries) -> set[str]:
    """Find the reported names that other sites' word does not list here, as they are known or established."""
    facts = summaries.knowledge.facts(pl.Series(names, dtype=pl.String))
    established = prevalence.is_established(summaries.name_prevalence.find(facts["name"]))
    return {names[place] for place in np.flatnonzero(established | (facts["signs"] & signs.UNKNOWN == 0))}


def findings_in(leads: Leads, piece: Piece, own: np.ndarray, summaries: Summaries) -> Iterator[Finding]:
    """`own` has the events of the piece's flows. A finding's serial numbers are places in the piece."""
    # Nobody's word tells against a vendor's service. A flow that matches a listing needs no lead.
    wanted = (own["signs"] & _TRUSTED != _TRUSTED) & (own["signs"] & signs.VENDOR == 0)
    wanted &= (own["flags"] & (events.LISTED | events.PLACED)) == events.PLACED
    yield from _of_addresses(leads, piece, own["flags"], wanted, summaries)
    if summaries.has_names:
        yield from _of_names(leads, np.where(wanted, own["name"], 0), summaries)
        # Browsers and libraries share their fingerprints with malware, so the peer must be doubtful too.
        wanted &= own["signs"] & (signs.STRANGER | signs.BARE | signs.DISPUTED) > 0
        wanted &= own["flags"] & (_ENDS | events.ORDINARY_CLIENT) == events.FROM_HOME
        yield from _of_clients(leads, np.where(wanted, own["client"], 0))


def _of_addresses(
    leads: Leads, piece: Piece, flags: np.ndarray, wanted: np.ndarray, summaries: Summaries
) -> Iterator[Finding]:
    addresses = list(filter(is_address, leads.published))
    if not (addresses and wanted.any()):
        return
    keys = address_keys(pl.Series(addresses))[0]
    ways = {
        "dst_ip": flags & _ENDS == events.FROM_HOME,
        "src_ip": flags & (_ENDS | events.FAILED) == events.TO_HOME,
    }
    for end, way in ways.items():
        found = np.where(wanted & way, address_keys(piece.table[end].cast(pl.String))[0], 0)
        for place, flows in _matches(keys, found):
            if not summaries.knowledge.vendor_of(address := addresses[place]):
                why, peer = leads.published[address], address if end == "dst_ip" else None
                yield Finding(LEAD, "Indicator with one witness", why, 1.0, flows, ONE_WITNESS, peer)


def _of_names(leads: Leads, found: np.ndarray, summaries: Summaries) -> Iterator[Finding]:
    """An address is a name too, where a host has asked a proxy for it."""
    if not (names := list({**leads.names, **leads.published})):
        return
    facts = summaries.knowledge.facts(pl.Series(names))
    for place, flows in _matches(facts["name"], found):
        name, fact = names[place], facts[place : place + 1]
        if fact["signs"][0] & (signs.WELL_KNOWN | signs.NOT_PUBLIC):
            continue
        established = prevalence.is_established(summaries.name_prevalence.find(fact["name"]))[0]
        if name in leads.published:
            title, detector, why = "Indicator with one witness", ONE_WITNESS, leads.published[name]
        else:
            title, detector, why = "Doubtful listing of a name", "doubtful-name", leads.names[name]
        if name in leads.published and not established:
            yield Finding(LEAD, title, why, 1.0, flows, detector, name=name)
        else:
            doubt = _ESTABLISHED if established else "its domain is a widely used one"
            text = f"{why.removesuffix('.')}; but {doubt}"
            yield Finding(LEAD, title, text, LEAST_STRENGTH, flows, detector, name=name)


def _of_clients(leads: Leads, found: np.ndarray) -> Iterator[Finding]:
    clients, strength = list(leads.clients), 1.0 if leads.clients_alert else LEAST_STRENGTH
    for place, flows in _matches(client_keys(pl.Series(clients)), found) if clients else ():
        title, why = f"Listed TLS client {clients[place]}", leads.clients[clients[place]]
        yield Finding(LEAD, title, why, strength, flows, LISTED_CLIENT)


def _matches(keys: np.ndarray, found: np.ndarray) -> Iterator[tuple[int, pl.DataFrame]]:
    """Give the place of each key that is among those `found`, with the flows that have it."""
    wanted = pl.DataFrame({"key": np.array(keys)}).with_row_index("place")
    flows = pl.DataFrame({"key": found}).with_row_index("serial").join(wanted, "key", maintain_order="left")
    for (place,), own in flows.group_by("place", maintain_order=True):
        yield int(place), own.select("serial")

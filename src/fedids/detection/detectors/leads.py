"""The detector of flows that match what the federation has shared, but has not confirmed.

A *lead* is an indicator with one witness, a name that is only suspected or is doubtful here, or a reported
TLS client. Its findings have a family of their own, so that they raise no other incident and justify no
action.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from fedids.detection.detector import Finding
from fedids.detection.incidents.families import LEAD, LISTED_CLIENT, ONE_WITNESS, SUSPECTED_NAME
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
_PUBLISHED, _DOUBTFUL = "Indicator with one witness", "Doubtful listing of a name"
_COMMON = "several hosts here have used it, and it has been in use for over a week"
_KNOWN = "the domain that was called is a widely used one"


@dataclass(frozen=True)
class Leads:
    """What the federation has shared. Each mapping gives a sentence that says why.

    `names` are confirmed listings, which count as leads only where this site doubts them.
    """

    published: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    suspected: Mapping[str, str] = field(default_factory=dict)
    clients: Mapping[str, str] = field(default_factory=dict)
    clients_alert: bool = False

    def __bool__(self) -> bool:
        return bool(self.published or self.names or self.suspected or self.clients)


def doubted(names: list[str], summaries: Summaries) -> dict[str, str]:
    """Return the names that are too widely used for other sites' word to make them medium, with reasons."""
    facts = summaries.knowledge.facts(pl.Series(names, dtype=pl.String))
    common = summaries.name_prevalence.find(facts["name"])["common"]
    known = facts["signs"] & signs.UNKNOWN == 0
    return {names[place]: _COMMON if common[place] else _KNOWN for place in np.flatnonzero(common | known)}


def findings_in(leads: Leads, piece: Piece, own: np.ndarray, summaries: Summaries) -> Iterator[Finding]:
    """Yield the findings on a piece's flows, whose events are `own`. A flow's id is its row in the piece."""
    # No report counts against a vendor's service. A flow that matches a listing needs no lead.
    wanted = (own["signs"] & _TRUSTED != _TRUSTED) & (own["signs"] & signs.VENDOR == 0)
    wanted &= (own["flags"] & (events.LISTED | events.PLACED)) == events.PLACED
    yield from _of_addresses(leads, piece, own, wanted, summaries)
    if summaries.has_names:
        yield from _of_names(leads, np.where(wanted, own["name"], 0), summaries)
        # Browsers and libraries share their fingerprints with malware, so the peer must be doubtful too.
        wanted &= own["signs"] & (signs.UNFAMILIAR | signs.BARE | signs.DISPUTED) > 0
        wanted &= own["flags"] & (_ENDS | events.ORDINARY_CLIENT) == events.FROM_HOME
        yield from _of_clients(leads, np.where(wanted, own["client"], 0))


def _of_addresses(
    leads: Leads, piece: Piece, own: np.ndarray, wanted: np.ndarray, summaries: Summaries
) -> Iterator[Finding]:
    addresses = list(filter(is_address, leads.published))
    if not (addresses and wanted.any()):
        return
    keys = address_keys(pl.Series(addresses))[0].view(np.int64)
    outbound = wanted & (own["flags"] & _ENDS == events.FROM_HOME)
    inbound = wanted & (own["flags"] & (_ENDS | events.FAILED) == events.TO_HOME)
    # An event's key for its source differs between tenants.
    sources = address_keys(piece.table["src_ip"].cast(pl.String))[0].view(np.int64) if inbound.any() else 0
    for place, flows in _matches(keys, np.where(inbound, sources, 0)):
        if not summaries.knowledge.needs_no_name(addresses[place]):
            yield Finding(LEAD, _PUBLISHED, leads.published[addresses[place]], 1.0, flows, ONE_WITNESS)
    for place, flows in _matches(keys, np.where(outbound, own["target"], 0)):
        if summaries.knowledge.needs_no_name(address := addresses[place]):
            continue
        rows = flows["serial"].to_numpy()
        lead = Finding(LEAD, _PUBLISHED, leads.published[address], 1.0, flows, ONE_WITNESS, address)
        known = own["signs"][rows] & (signs.LOOKED_UP | signs.UNKNOWN | signs.TENANT) == signs.LOOKED_UP
        common = prevalence.is_common_service(summaries.services.rows, own[rows]) & ~known
        yield replace(lead, flows=flows.filter(~known & ~common))
        yield _lowered(replace(lead, flows=flows.filter(known)), _KNOWN)
        yield _lowered(replace(lead, flows=flows.filter(common)), _COMMON)


def _of_names(leads: Leads, found: np.ndarray, summaries: Summaries) -> Iterator[Finding]:
    """Yield the leads on names. An address is a name too, where a host has asked a proxy for it."""
    if not (names := list({**leads.names, **leads.suspected, **leads.published})):
        return
    facts = summaries.knowledge.facts(pl.Series(names))
    for place, flows in _matches(facts["name"], found):
        if facts["signs"][place] & (signs.WELL_KNOWN | signs.NOT_PUBLIC):
            continue
        name = names[place]
        doubt = doubted([name], summaries).get(name)
        if why := leads.published.get(name):
            lead = Finding(LEAD, _PUBLISHED, why, 1.0, flows, ONE_WITNESS, name=name)
            yield _lowered(lead, doubt) if doubt else lead
        elif (why := leads.names.get(name)) and doubt:
            yield _lowered(Finding(LEAD, _DOUBTFUL, why, 1.0, flows, "doubtful-name", name=name), doubt)
        elif (why := leads.suspected.get(name)) and not doubt:
            yield Finding(LEAD, "Name that other sites suspect", why, 1.0, flows, SUSPECTED_NAME, name=name)


def _lowered(lead: Finding, doubt: str) -> Finding:
    return replace(lead, text=f"{lead.text.removesuffix('.')}; but {doubt}", strength=LEAST_STRENGTH)


def _of_clients(leads: Leads, found: np.ndarray) -> Iterator[Finding]:
    clients, strength = list(leads.clients), 1.0 if leads.clients_alert else LEAST_STRENGTH
    for place, flows in _matches(client_keys(pl.Series(clients)), found) if clients else ():
        title, why = f"Listed TLS client {clients[place]}", leads.clients[clients[place]]
        yield Finding(LEAD, title, why, strength, flows, LISTED_CLIENT)


def _matches(keys: np.ndarray, found: np.ndarray) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield the place of each key that is among those `found`, with the flows that have it."""
    wanted = pl.DataFrame({"key": np.array(keys)}).with_row_index("place")
    flows = pl.DataFrame({"key": found}).with_row_index("serial").join(wanted, "key", maintain_order="left")
    for (place,), own in flows.group_by("place", maintain_order=True):
        yield int(place), own.select("serial")

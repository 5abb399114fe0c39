"""Finds an outside address's harmless uses at this site, which would make blocking it hurt others."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from fedids.core.addresses import parse_address
from fedids.detection.incidents.incident import Incident
from fedids.detection.ingest.addresses import Home
from fedids.detection.store.database import Store
from fedids.detection.traffic import Traffic
from fedids.outputs.response.guards import SiteAddresses
from fedids.outputs.response.proposals import DNS_PORTS, MANY_USERS, POPULAR, ProposedAction
from fedids.outputs.response.store import ActionStore

_RESOLVER = "It answers the site's DNS queries."
_CLIENT = "It is a client of the site's own servers."
_KNOWN_NAMES = "It also serves well-known names at this site."
_SHARED = "Several hosts reach it, under different names."
_MANY_SERVERS, _MOST_PORTS = 3, 20
# A scanner sends no more than this in a flow: a handshake, and its end.
_PROBE_BYTES = 300
# An address's stored uses are read again after this many seconds.
_FRESH = 600.0


@dataclass
class Uses:
    """What one address is used for, as it is stored. `read` is the Unix time at which that was looked up.

    `servers` holds, for each port, a few of the home servers that have answered the address there.
    """

    cautions: list[str] = field(default_factory=list)
    servers: list[tuple[int | None, list[str]]] = field(default_factory=list)
    read: float = 0.0

    @property
    def is_stale(self) -> bool:
        return abs(time.time() - self.read) > _FRESH

    def as_a_client(self, proposal: ProposedAction) -> list[str]:
        """Return a caution if many home servers have answered the address, apart from its attack on them."""
        attacked = proposal.ports if proposal.is_source else ()
        servers = {server for port, some in self.servers if port not in attacked for server in some}
        return [_CLIENT] if len(servers) >= _MANY_SERVERS else []

    def rules_out_block(self, proposal: ProposedAction) -> bool:
        """Return whether the address's work for the site means that no block is proposed.

        An attacker's server can pose as a resolver or a client too, so a true verdict overrides this. If
        connections to a DNS port are themselves the evidence, they do not show a resolver, unless many hosts
        make them.
        """
        if proposal.is_source or (proposal.incident and proposal.incident.verdict == "true"):
            return False
        is_credible = POPULAR in self.cautions or set(DNS_PORTS).isdisjoint(proposal.ports)
        return (_RESOLVER in self.cautions and is_credible) or bool(self.as_a_client(proposal))


class Usage:
    """Reads the uses of addresses from what the detector remembers."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def of(self, addresses: Collection[str]) -> dict[str, Uses]:
        if not addresses:
            return {}
        from fedids.detection.ingest.events import events_of  # Numba is slow to import

        texts, traffic = pl.Series("dst_ip", list(addresses)), Traffic(self._store)
        networks = events_of(texts.to_frame(), Home(self._store.note("home") or ()), "")["network"].tolist()
        calls = traffic.conversations(peer=texts.to_list()).filter(direction="outbound")
        several = [pl.col(column).n_unique().over("peer") > 1 for column in ("host", "name")]
        having = {
            POPULAR: {
                text for text, network in zip(texts, networks, strict=True) if network in self._popular
            },
            _RESOLVER: set(calls.filter(pl.col("port").is_in(DNS_PORTS), pl.col("answered") > 0)["peer"]),
            _SHARED: set(calls.drop_nulls("name").filter(*several).get_column("peer")),
            _KNOWN_NAMES: set(calls.filter("well_known")["peer"]),
        }
        found = {
            text: Uses([caution for caution, some in having.items() if text in some], read=time.time())
            for text in texts
        }
        is_request = (pl.col("sent") > _PROBE_BYTES * pl.col("flows")).fill_null(True)
        visits = traffic.conversations(host=texts.to_list())
        visits = visits.filter(pl.col("answered") > 0, is_request, direction="inbound")
        by_port = visits.group_by("host", "port").agg(pl.col("peer").unique().sort().head(_MANY_SERVERS))
        for address, port, servers in by_port.sort(pl.col("peer").list.len(), "port", descending=True).rows():
            if address in found and len(found[address].servers) < _MOST_PORTS:
                found[address].servers.append((port, servers))
        return found

    @cached_property
    def _popular(self) -> set[int]:
        """The networks with many users. Counting a whole /24 or /48 on one port errs on the safe side."""
        from fedids.detection.state import services
        from fedids.detection.store import migration

        rows = services.stored(self._store)
        popular = {*rows["network"][rows["values"].sum(axis=1) > MANY_USERS].tolist()}
        return popular | migration.networks_with_users(self._store, MANY_USERS + 1)


def note(actions: ActionStore, found: Mapping[str, Uses]) -> None:
    for address, uses in found.items():
        actions.set_note(f"uses {address}", vars(uses))


def note_popular(actions: ActionStore, incident: Incident, site: SiteAddresses) -> None:
    """Record the addresses that an incident shows many hosts to use, so that later proposals can warn
    of it.
    """
    texts = [one.peer for one in incident.evidence if one.users >= MANY_USERS]
    if incident.role == "target":
        texts.append(incident.host)
    for address in filter(None, map(parse_address, texts)):
        if not site.protects("block", address):
            actions.set_note(f"popular {address}", True)


def noted(actions: ActionStore, address: str) -> Uses:
    uses = Uses(**actions.note(f"uses {address}") or {})
    if POPULAR not in uses.cautions and actions.note(f"popular {address}"):
        uses.cautions.insert(0, POPULAR)
    return uses

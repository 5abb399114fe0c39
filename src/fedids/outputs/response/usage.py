"""What else an outside address is to this site, so that a block would hurt more than an attacker."""

import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from fedids.detection.incidents import Incident
from fedids.detection.ingest.addresses import Home
from fedids.detection.store import Store
from fedids.outputs.response.guards import SiteAddresses, plain_address
from fedids.outputs.response.proposals import DNS_PORTS, MANY_USERS, POPULAR, ProposedAction
from fedids.outputs.response.store import ActionStore

RESOLVER = "It answers the site's DNS queries."
CLIENT = "It is a client of the site's own servers."
KNOWN_NAMES = "It also serves well-known names at this site."
# A note of an address's uses is good for this many seconds.
_FRESH = 600.0


class Usage:
    """Reads the detector's tables when they are first needed, and only once."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def of(self, addresses: Collection[str]) -> dict[str, list[str]]:
        """Give each address's uses, as cautions."""
        if not addresses:
            return {}
        from fedids.detection.ingest.events import events_of  # Numba is slow to import

        texts = pl.Series("dst_ip", list(addresses))
        events = events_of(texts.to_frame(), Home(self._store.note("home") or ()), "")
        found = {}
        for text, network, target in zip(
            texts, events["network"].tolist(), events["target"].tolist(), strict=True
        ):
            uses = {POPULAR: network in self._popular, RESOLVER: target in self._resolvers}
            found[text] = [use for use, holds in uses.items() if holds]
        return found

    @cached_property
    def _services(self) -> np.ndarray:
        from fedids.detection.state import services

        return services.stored(self._store)

    @cached_property
    def _resolvers(self) -> set[int]:
        return set(self._services["target"][np.isin(self._services["port"], DNS_PORTS)].tolist())

    @cached_property
    def _popular(self) -> set[int]:
        """The detector counts the users of a whole /24 or /48 on one port, which errs on the safe side."""
        from fedids.detection import migration

        rows = self._services
        popular = {*rows["network"][rows["values"].sum(axis=1) > MANY_USERS].tolist()}
        return popular | migration.networks_with_users(self._store, MANY_USERS + 1)


def clears(uses: Sequence[str], proposal: ProposedAction) -> bool:
    """Tell whether an address's work for the site speaks for it, so that no block is proposed.

    An attacker's server can play a resolver or a client too, so a true verdict overrides that.
    """
    is_confirmed = proposal.incident is not None and proposal.incident.verdict == "true"
    return not (is_confirmed or proposal.is_source) and (RESOLVER in uses or CLIENT in uses)


def note(actions: ActionStore, uses: Mapping[str, list[str]]) -> None:
    for address, cautions in uses.items():
        actions.set_note(f"uses {address}", [time.time(), cautions])


def note_popular(actions: ActionStore, incident: Incident, site: SiteAddresses) -> None:
    """Remember the addresses that an incident shows many hosts to use, for any later incident's sake."""
    texts = [one.peer for one in incident.evidence if one.users >= MANY_USERS]
    texts += [incident.host] if incident.role == "target" else []
    for address in filter(None, map(plain_address, texts)):
        if not site.protects("block", address):
            actions.set_note(f"popular {address}", True)


def noted(actions: ActionStore, address: str) -> list[str]:
    _, uses = actions.note(f"uses {address}") or (0, [])
    return list(dict.fromkeys([POPULAR, *uses])) if actions.note(f"popular {address}") else uses


def is_stale(actions: ActionStore, address: str) -> bool:
    read, _ = actions.note(f"uses {address}") or (0, [])
    return bool(abs(time.time() - read) > _FRESH)

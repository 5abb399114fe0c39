"""Which outside addresses many home hosts use, so that a block would hurt many."""

from collections.abc import Collection

import polars as pl

from fedids.detection.incidents import Incident
from fedids.detection.ingest.addresses import Home
from fedids.detection.store import Store
from fedids.outputs.response.guards import plain_address

# Besides the one in the incident.
_MANY_USERS = 3


def popular_in_traffic(store: Store, addresses: Collection[str]) -> set[str]:
    """On any one port. The detector counts the users of a whole /24 or /48, which errs on the safe side."""
    if not addresses:
        return set()
    from fedids.detection import migration  # Numba is slow to import
    from fedids.detection.ingest.events import events_of
    from fedids.detection.state import services

    texts = pl.Series("dst_ip", list(addresses))
    networks = events_of(texts.to_frame(), Home(store.note("home") or ()), "")["network"]
    rows = services.stored(store)
    popular = {*rows["network"][rows["values"].sum(axis=1) > _MANY_USERS].tolist()}
    popular |= migration.networks_with_users(store, _MANY_USERS + 1)
    return {text for text, network in zip(texts, networks.tolist(), strict=True) if network in popular}


def popular_in_incident(incident: Incident) -> set[str]:
    texts = [one.peer for one in incident.evidence if one.users >= _MANY_USERS]
    texts += [incident.host] if incident.role == "target" else []
    return {str(address) for address in map(plain_address, texts) if address}

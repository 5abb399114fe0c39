"""Which outside addresses many home hosts use, so that a block would hurt many."""

from collections.abc import Collection

import polars as pl

from fedids.detection.incidents import Incident
from fedids.detection.ingest.addresses import Home
from fedids.detection.store import Store
from fedids.detection.usage import Usage
from fedids.outputs.response.guards import plain_address

# Besides the one in the incident.
_MANY_USERS = 3


def popular_in_traffic(store: Store, addresses: Collection[str]) -> set[str]:
    """On any port. The detector counts the users of a whole /24 or /48, which errs on the safe side."""
    if not addresses:
        return set()
    texts = pl.Series("address", list(addresses))
    networks = Home(store.note("home") or ()).describe(texts).select("network", texts)
    users = (
        Usage(store)
        .journal.table.join(networks, "network")
        .group_by("address")
        .agg(pl.col("source").n_unique())
    )
    return set(users.filter(pl.col("source") > _MANY_USERS)["address"])


def popular_in_incident(incident: Incident) -> set[str]:
    texts = [one.peer for one in incident.evidence if one.users >= _MANY_USERS]
    texts += [incident.host] if incident.role == "target" else []
    return {str(address) for address in map(plain_address, texts) if address}

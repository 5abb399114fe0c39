"""The names of outside addresses, as the site's own DNS answers and TLS handshakes gave them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.incidents import Evidence, Incident
from fedids.detection.journal import Journal
from fedids.detection.store import Store
from fedids.detection.wording import service

_SCHEMA: Mapping[str, pl.DataType] = {
    **dict.fromkeys(("host", "peer", "name"), pl.String()),
    "since": pl.Float64(),
}

Known = Mapping[str, list[tuple[str, str, float]]]
"""By address: each host that has used a name for it, that name, and since when."""


class PeerNames:
    def __init__(self, store: Store | None) -> None:
        self.journal = Journal(store, "peer names", _SCHEMA)
        self._peers: set[str] = set()

    def take_peers(self) -> set[str]:
        """The addresses that have been given a name since the last call."""
        peers, self._peers = self._peers, set()
        return peers

    def add(self, names: pl.DataFrame) -> None:
        peers = pl.when(pl.col("kind") == "tls").then(pl.concat_list("dst_ip")).otherwise("answers")
        found = names.select(
            host="src_ip",
            peer=peers,
            name=pl.col("name").str.head(253),
            since=pl.col("start").dt.epoch("us") / 1e6,
        ).explode("peer")
        self.journal.append(_each_once(found.drop_nulls()))
        if len(self._peers) < BOUNDS.peer_names:
            self._peers.update(found["peer"].drop_nulls().unique().to_list())
        if self.journal.height > BOUNDS.peer_names:
            self.journal.replace(_each_once(self.journal.table).tail(BOUNDS.peer_names // 2))

    def of(self, incidents: Iterable[Incident]) -> Known:
        """The names of these incidents' peers that have none yet."""
        known = defaultdict(list)
        peers = {item.peer for one in incidents for item in one.evidence if item.peer and not item.name}
        if peers and self.journal.height:
            for host, peer, name, since in _each_once(
                self.journal.table.filter(pl.col("peer").is_in(peers))
            ).rows():
                known[peer].append((host, name, since or 0.0))
        return known


def named(incident: Incident, known: Known) -> Incident:
    """One address may serve many names. The one that the host had last begun to use by then stands."""

    def name_of(item: Evidence) -> str | None:
        time = item.first.timestamp()
        ranked = (
            (host != incident.host, since > time, abs(since - time), name)
            for host, name, since in known.get(item.peer or "", ())
        )
        return min(ranked, default=(None,))[-1]

    return (
        replace(incident, evidence=tuple(_named(item, name_of(item)) for item in incident.evidence))
        if known
        else incident
    )


def _each_once(names: pl.DataFrame) -> pl.DataFrame:
    """With the time of each name's first use, and those that were used last at the end."""
    return (
        names.reverse()
        .group_by("host", "peer", "name", maintain_order=True)
        .agg(pl.col("since").min())
        .reverse()
    )


def _named(item: Evidence, name: str | None) -> Evidence:
    if item.name or item.peer is None or name is None:
        return item
    place = service(item.peer, item.port)
    place = place if place in item.text else item.peer
    return replace(item, name=name, text=item.text.replace(place, f"{name} at {place}", 1))

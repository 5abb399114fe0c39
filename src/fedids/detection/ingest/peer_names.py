"""The names of outside addresses, as the site's own DNS answers and TLS handshakes gave them."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.detection.incidents import Evidence, Incident
from fedids.detection.journal import Journal
from fedids.detection.store import Store
from fedids.detection.wording import service

_SCHEMA: Mapping[str, pl.DataType] = dict.fromkeys(("host", "peer", "name"), pl.String())


class PeerNames:
    def __init__(self, store: Store | None) -> None:
        self.journal = Journal(store, "peer names", _SCHEMA)

    def add(self, names: pl.DataFrame) -> None:
        peers = pl.when(pl.col("kind") == "tls").then(pl.concat_list("dst_ip")).otherwise("answers")
        found = names.select(host="src_ip", peer=peers, name=pl.col("name").str.head(253)).explode("peer")
        self.journal.append(_latest(found.drop_nulls()))
        if self.journal.height > BOUNDS.peer_names:
            self.journal.replace(_latest(self.journal.table).tail(BOUNDS.peer_names // 2))

    def named(self, incident: Incident) -> Incident:
        peers = [item.peer for item in incident.evidence if item.peer and not item.name]
        if not (peers and self.journal.height):
            return incident
        known = self.journal.table.filter(pl.col("peer").is_in(peers))
        # One address may serve many names, so the one that this host asked for goes last, and stands.
        names = dict(
            known.sort(pl.col("host") == pl.lit(incident.host), maintain_order=True)
            .select("peer", "name")
            .rows()
        )
        return replace(incident, evidence=tuple(_named(item, names) for item in incident.evidence))


def _latest(names: pl.DataFrame) -> pl.DataFrame:
    return names.unique(["host", "peer"], keep="last", maintain_order=True)


def _named(item: Evidence, names: Mapping[str, str]) -> Evidence:
    if item.name or item.peer is None or item.peer not in names:
        return item
    name, place = names[item.peer], service(item.peer, item.port)
    place = place if place in item.text else item.peer
    return replace(item, name=name, text=item.text.replace(place, f"{name} at {place}", 1))

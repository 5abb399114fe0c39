"""Hosts whose job explains what would be odd in others, recognised by what they do."""

from collections.abc import Mapping

import polars as pl

from fedids.detection import limits
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DAY, HOUR, INTERNAL, OUTBOUND, UDP
from fedids.detection.journal import Journal
from fedids.detection.store import Store

_SCHEMA: Mapping[str, pl.DataType] = {"role": pl.String(), "host": pl.UInt64(), "seen": pl.Float64()}
# A role outlasts a quiet week, and the contacts that showed it.
_LASTS = 14 * DAY


class Roles:
    def __init__(self, store: Store | None) -> None:
        self.journal = Journal(store, "roles", _SCHEMA)

    def of(self, role: str) -> frozenset[int]:
        return frozenset(self.journal.table.filter(role=role)["host"])

    def update(self, contacts: pl.LazyFrame, now: float) -> None:
        answered = contacts.filter("answered")
        dns = answered.filter(dst_port=ports.DNS, protocol=UDP)
        mail = answered.filter("to_home", ports.MAIL, pl.col("sent").fill_null(1e9) >= 1000)
        web = answered.filter(OUTBOUND, ports.WEB, pl.col("start") >= now - HOUR)
        peers = answered.filter(OUTBOUND, ports.UNUSUAL, pl.col("dst_port") >= 1024).unique(
            ["source", "network"]
        )
        known = self.journal.table
        current = known.filter(pl.col("seen") > now - DAY)

        def shown(
            role: str, flows: pl.LazyFrame, host: str, other: str, least: int, *by: pl.Expr
        ) -> pl.LazyFrame:
            """The hosts that have at least this many distinct others, unless that was seen within a day."""
            flows = flows.remove(pl.col(host).is_in(current.filter(role=role)["host"].implode()))
            hosts = flows.group_by(host, *by).agg(pl.col(other).n_unique()).filter(pl.col(other) >= least)
            return hosts.select(role=pl.lit(role), host=host)

        signs = [
            # Resolvers answer the site's DNS queries, or put their own to many servers.
            shown("resolver", dns.filter(INTERNAL), "target", "source", limits.CLIENTS_OF_A_SERVER),
            shown("resolver", dns.filter(OUTBOUND), "source", "network", limits.RESOLVER_NETWORKS),
            # Mail servers take mail in, from one of the site's hosts or from several outside ones.
            shown("mail server", mail.filter("from_home"), "target", "source", 1),
            shown("mail server", mail, "target", "source", limits.CLIENTS_OF_A_SERVER),
            # NAT gateways and proxies browse more in an hour than one person can.
            shown("gateway", web, "source", "network", limits.GATEWAY_NETWORKS, pl.col("start") // HOUR),
            # Hosts that share files are answered by many outside hosts, each on a port of its own.
            shown("peer to peer", peers, "source", "dst_port", limits.PEER_TO_PEER_PORTS),
        ]
        fresh = pl.concat(signs).unique().with_columns(seen=pl.lit(now, pl.Float64)).collect()
        if fresh.height:
            self.journal.replace(
                pl.concat([known, fresh])
                .unique(["role", "host"], keep="last")
                .filter(pl.col("seen") > now - _LASTS)
            )

"""Hosts whose job explains what would be odd in others, recognised by what they do."""

from collections.abc import Mapping

import polars as pl

from fedids.detection import limits, ports
from fedids.detection.contacts import DAY, HOUR, INTERNAL, OUTBOUND, UDP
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

    def update(self, contacts: pl.DataFrame, now: float) -> None:
        answered = contacts.lazy().filter("answered")
        dns = answered.filter(dst_port=ports.DNS, protocol=UDP)
        mail = answered.filter("to_home", ports.MAIL, pl.col("sent").fill_null(1e9) >= 1000)
        web = answered.filter(OUTBOUND, ports.WEB, pl.col("start") >= now - HOUR)
        peers = answered.filter(OUTBOUND, ports.UNUSUAL, pl.col("dst_port") >= 1024).unique(
            ["source", "network"]
        )
        shown = [
            # Resolvers answer the site's DNS queries, or put their own to many servers.
            _with("resolver", dns.filter(INTERNAL), "target", "source", limits.CLIENTS_OF_A_SERVER),
            _with("resolver", dns.filter(OUTBOUND), "source", "network", limits.RESOLVER_NETWORKS),
            # Mail servers take mail in, from one of the site's hosts or from several outside ones.
            _with("mail server", mail.filter("from_home"), "target", "source", 1),
            _with("mail server", mail, "target", "source", limits.CLIENTS_OF_A_SERVER),
            # NAT gateways and proxies browse more in an hour than one person can.
            _with("gateway", web, "source", "network", limits.GATEWAY_NETWORKS, pl.col("start") // HOUR),
            # Hosts that share files are answered by many outside hosts, each on a port of its own.
            _with("peer to peer", peers, "source", "dst_port", limits.PEER_TO_PEER_PORTS),
        ]
        found = pl.concat(shown).unique().with_columns(seen=pl.lit(now, pl.Float64)).collect()
        known = self.journal.table
        if (fresh := found.join(known.filter(pl.col("seen") > now - DAY), ["role", "host"], "anti")).height:
            self.journal.replace(
                pl.concat([known, fresh])
                .unique(["role", "host"], keep="last")
                .filter(pl.col("seen") > now - _LASTS)
            )


def _with(
    role: str, contacts: pl.LazyFrame, subject: str, other: str, least: int, *by: pl.Expr
) -> pl.LazyFrame:
    """The subjects that have at least this many distinct others."""
    groups = contacts.group_by(subject, *by).agg(pl.col(other).n_unique()).filter(pl.col(other) >= least)
    return groups.select(role=pl.lit(role), host=subject)

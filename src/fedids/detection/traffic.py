"""A view of the last days' traffic, with what is ordinary at this site."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from fedids.detection import limits, ports
from fedids.detection.contacts import DAY, HOUR, INBOUND, INTERNAL, OUTBOUND, TCP, UDP
from fedids.detection.usage import SERVICE, Usage

LOOKS_BACK = 3 * DAY
PAIR = ("source", "target", "dst_port", "protocol")


@dataclass(frozen=True)
class Traffic:
    """Contacts and DNS lookups, of which those from `since` on may be `new`."""

    days: pl.DataFrame
    """The new contacts, and those of three days before them."""
    all_lookups: pl.DataFrame
    since: float
    usage: Usage

    @cached_property
    def day(self) -> pl.DataFrame:
        """The new contacts, and those of one day before them."""
        return self.days.filter(pl.col("end") >= self.since - DAY, ~pl.col("ongoing"))

    @cached_property
    def lookups(self) -> pl.DataFrame:
        return self.all_lookups.filter(pl.col("start") >= self.since - DAY, ~INBOUND)

    @cached_property
    def calls(self) -> pl.DataFrame:
        """Three days of what hosts asked of the outside, in order, less what every host does by the clock."""
        calls = self.days.filter(OUTBOUND, ports.ASKS, ~ports.HOUSEKEEPING, ~pl.col("ongoing")).sort("start")
        # A client turns to TCP for a long answer from a server that it has asked over UDP.
        asked = self.days.filter(dst_port=ports.DNS, protocol=UDP).select("source", "target").unique()
        asked = asked.with_columns(dst_port=pl.lit(ports.DNS, pl.Int32), protocol=pl.lit(TCP, pl.Int32))
        return calls.join(asked, PAIR, "anti", maintain_order="left")

    @cached_property
    def hosts(self) -> int:
        """How many of the site's hosts reach the outside."""
        return self.day.filter(OUTBOUND, "answered")["source"].n_unique()

    @cached_property
    def watched_since(self) -> float:
        # Not the very first: a connection that was logged today may have begun long before.
        return self.usage.journal.table["first"].quantile(0.01, "lower") or self.since

    @cached_property
    def resolvers(self) -> frozenset[int]:
        """They answer the site's DNS queries, or put their own to many servers."""
        dns = self.day.filter("answered", dst_port=ports.DNS)
        return _with(dns.filter(INTERNAL), "target", "source", limits.CLIENTS_OF_A_SERVER) | _with(
            dns.filter(OUTBOUND), "source", "network", limits.RESOLVER_NETWORKS
        )

    @cached_property
    def mail_servers(self) -> frozenset[int]:
        """They take mail in, from the site's hosts or from several outside ones."""
        mail = self.day.filter("answered", "to_home", ports.MAIL, pl.col("sent").fill_null(1e9) >= 1000)
        return _with(mail.filter("from_home"), "target", "source", 1) | _with(
            mail, "target", "source", limits.CLIENTS_OF_A_SERVER
        )

    @cached_property
    def gateways(self) -> frozenset[int]:
        """NAT gateways and proxies, which browse more in an hour than one person can."""
        web = self.day.filter(OUTBOUND, "answered", ports.WEB)
        hours = web.group_by("source", pl.col("start") // HOUR).agg(pl.col("network").n_unique())
        return frozenset(hours.filter(pl.col("network") >= limits.GATEWAY_NETWORKS)["source"])

    @cached_property
    def peer_to_peer(self) -> frozenset[int]:
        """They are answered by many outside hosts, each on a port of its own."""
        answered = self.day.filter("answered", ports.UNUSUAL, pl.col("dst_port") >= 1024, OUTBOUND)
        peers = answered.unique(["source", "network"])
        return _with(peers, "source", "dst_port", limits.PEER_TO_PEER_PORTS)

    def with_standing(self, candidates: pl.DataFrame) -> pl.DataFrame:
        """Adds, for each source and service: its other `users`, its `first_used` time, and `suspect`."""
        uses = self.usage.of(candidates.select(SERVICE).unique())
        services = uses.group_by(SERVICE).agg(
            users=pl.len().cast(pl.Int64), first_used=pl.col("first").min(), suspect=pl.col("suspect").any()
        )
        own = uses.select(*SERVICE, "source", own=1)
        return (
            candidates.join(services, SERVICE, "left", maintain_order="left")
            .join(own, [*SERVICE, "source"], "left", maintain_order="left")
            .with_columns(users=pl.col("users").fill_null(0) - pl.col("own").fill_null(0))
        )


def _with(contacts: pl.DataFrame, subject: str, other: str, least: int) -> frozenset[int]:
    """The subjects that have at least this many distinct others."""
    return frozenset(
        contacts.group_by(subject).agg(pl.col(other).n_unique()).filter(pl.col(other) >= least)[subject]
    )

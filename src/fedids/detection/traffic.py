"""A view of the last days' traffic, with what is ordinary at this site."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from fedids.detection import ports
from fedids.detection.activity import Activity
from fedids.detection.contacts import DAY, INBOUND, OUTBOUND, UDP
from fedids.detection.roles import Roles
from fedids.detection.usage import SERVICE, Usage

LOOKS_BACK = 3 * DAY
PAIR = ("pair",)


@dataclass(frozen=True)
class Traffic:
    """Contacts and DNS lookups, of which those from `since` on may be `new`."""

    days: pl.DataFrame
    """The new contacts, and those of three days before them."""
    all_lookups: pl.DataFrame
    since: float
    usage: Usage
    roles: Roles
    activity: Activity

    @cached_property
    def day(self) -> pl.DataFrame:
        """The new contacts, and those of one day before them."""
        return self.days.filter(pl.col("end") >= self.since - DAY, ~pl.col("ongoing"))

    @cached_property
    def lookups(self) -> pl.DataFrame:
        return self.all_lookups.filter(pl.col("start") >= self.since - DAY, ~INBOUND)

    @cached_property
    def calls(self) -> pl.DataFrame:
        """Three days of what hosts asked of outside services more than once, in order of time.

        Left out are ICMP, and what is regular at every host: housekeeping, and mail servers' retries.
        """
        asked = self.days.lazy().filter(OUTBOUND, ports.ASKS, ~ports.IS_ICMP, ~pl.col("ongoing"))
        # A client turns to TCP for a long answer from a server that it has asked over UDP.
        over_udp = asked.filter(dst_port=ports.DNS, protocol=UDP).select("source", "target", "dst_port")
        # Where a log has ports, a flow without one is a fragment or the tail of another.
        whole = pl.col("dst_port").is_not_null() | pl.col("dst_port").is_null().all()
        calls = (
            asked.filter(whole)
            .remove(ports.HOUSEKEEPING | pl.col("dst_port").eq_missing(25))
            .filter(pl.len().over("pair") > 1)
        )
        return (
            calls.join(over_udp.unique(), ["source", "target", "dst_port"], "anti")
            .sort("start", "serial")
            .collect()
        )

    @cached_property
    def hosts(self) -> int:
        """How many of the site's hosts reach the outside."""
        return int(self.day.select(pl.col("source").filter(OUTBOUND, "answered").n_unique()).item())

    @cached_property
    def failures(self) -> pl.DataFrame:
        """The day's requests that were not accepted."""
        return self.day.filter("failed").filter(ports.ASKS, ~ports.TRACEROUTE)

    @cached_property
    def watched_since(self) -> float:
        # Not the very first: a connection that was logged today may have begun long before.
        return self.usage.journal.table["first"].quantile(0.01, "lower") or self.since

    @cached_property
    def resolvers(self) -> frozenset[int]:
        return self.roles.of("resolver")

    @cached_property
    def mail_servers(self) -> frozenset[int]:
        return self.roles.of("mail server")

    @cached_property
    def gateways(self) -> frozenset[int]:
        return self.roles.of("gateway")

    @cached_property
    def peer_to_peer(self) -> frozenset[int]:
        return self.roles.of("peer to peer")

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

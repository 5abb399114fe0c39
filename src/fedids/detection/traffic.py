"""A view of the last days' traffic, with what is ordinary at this site."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Protocol, Self, TypeVar

import numpy as np
import polars as pl

from fedids.detection.activity import Activity
from fedids.detection.calls import Calls, calls_by_host
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import DAY, INBOUND, OUTBOUND
from fedids.detection.roles import Roles
from fedids.detection.sharing import side_by_side, threads_for
from fedids.detection.usage import SERVICE_KEY, USE_KEY, Usage

LOOKS_BACK = 3 * DAY
PAIR = ("pair",)


class _WithFlows(Protocol):
    @property
    def flows(self) -> pl.DataFrame: ...


Found = TypeVar("Found", bound=_WithFlows)


@dataclass(frozen=True)
class Traffic:
    """Contacts and DNS lookups, of which those from `since` on may be `new`."""

    contacts: pl.DataFrame
    """Those `in_days` are new or of the three days before, and those `in_day` are finished and of one day."""
    all_lookups: pl.DataFrame
    since: float
    usage: Usage
    roles: Roles
    activity: Activity

    def days(self, rare: pl.Expr, *others: pl.Expr | str) -> pl.DataFrame:
        """The three days' contacts that meet the conditions. The others are tried only where `rare` holds."""
        rows = self.contacts.select((pl.col("in_days") & rare).arg_true()).to_series()
        if others:
            met = pl.all_horizontal(others)
            rows = rows.filter(self.contacts[sorted({*met.meta.root_names()})][rows].select(met).to_series())
        return self.contacts[rows]

    def day(self, rare: pl.Expr, *others: pl.Expr | str) -> pl.DataFrame:
        return self.days(pl.col("in_day") & rare, *others)

    @cached_property
    def lookups(self) -> pl.DataFrame:
        return self.all_lookups.filter(pl.col("start") >= self.since - DAY, ~INBOUND)

    @cached_property
    def threads(self) -> int:
        return threads_for(self.contacts.height)

    @cached_property
    def calls(self) -> list[Calls]:
        """Three days of calls to outside services, divided by host."""
        return side_by_side(
            partial(Calls, self.contacts), calls_by_host(self.contacts, self.threads), self.threads
        )

    def by_host(self, find: Callable[[Calls, Self], Iterable[Found]]) -> list[Found]:
        """What is found in each share of the calls, in an order that does not depend on the shares."""
        shares = side_by_side(lambda calls: list(find(calls, self)), self.calls, self.threads)
        return sorted(chain(*shares), key=lambda one: (one.flows["start"][0], one.flows["serial"][0]))

    def calls_where(self, pairs: pl.Expr, *only: str) -> pl.DataFrame:
        """The calls of those `Calls.pairs` that meet a condition: in order, or `only` some columns."""
        chosen = np.zeros(self.contacts.height, bool)
        for calls in self.calls:
            chosen[calls.rows.take(calls.of(calls.pairs.filter(pairs))[0])] = True
        if only:
            return self.contacts[only].filter(chosen)
        return self.contacts.filter(chosen).sort("start", maintain_order=True)

    @cached_property
    def hosts(self) -> int:
        """How many of the site's hosts reach the outside."""
        return int(
            self.contacts.select(pl.col("source").filter("in_day", OUTBOUND, "answered").n_unique()).item()
        )

    @cached_property
    def failures(self) -> pl.DataFrame:
        """The day's requests that were not accepted."""
        return self.day(pl.col("failed"), ports.ASKS, ~ports.TRACEROUTE)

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
        candidates = candidates.with_columns(service=SERVICE_KEY)
        uses = self.usage.rows_of(candidates).with_columns(service=SERVICE_KEY)
        services = uses.group_by("service").agg(
            users=pl.col("source").n_unique(),
            first_used=pl.col("first").min(),
            suspect=pl.col("suspect").any(),
        )
        own = USE_KEY.is_in(uses.select(USE_KEY).to_series().implode()).fill_null(False)
        return (
            candidates.join(services, "service", "left", maintain_order="left")
            .with_columns(users=pl.col("users").fill_null(0).cast(pl.Int64) - own)
            .drop("service")
        )

"""A view of the last days' traffic, with what is ordinary at this site."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Protocol, Self, TypeVar

import numpy as np
import polars as pl

from fedids.detection import ports
from fedids.detection.activity import Activity
from fedids.detection.calls import Calls, calls_by_host
from fedids.detection.contacts import DAY, INBOUND, OUTBOUND
from fedids.detection.roles import Roles
from fedids.detection.sharing import side_by_side, threads_for
from fedids.detection.usage import SERVICE, Usage

LOOKS_BACK = 3 * DAY
PAIR = ("pair",)


class _WithFlows(Protocol):
    @property
    def flows(self) -> pl.DataFrame: ...


Found = TypeVar("Found", bound=_WithFlows)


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
        return rows_where(self.days, (pl.col("end") >= self.since - DAY) & ~pl.col("ongoing"))

    @cached_property
    def lookups(self) -> pl.DataFrame:
        return self.all_lookups.filter(pl.col("start") >= self.since - DAY, ~INBOUND)

    @cached_property
    def threads(self) -> int:
        return threads_for(self.days.height)

    @cached_property
    def calls(self) -> list[Calls]:
        """Three days of calls to outside services, divided by host."""
        return side_by_side(partial(Calls, self.days), calls_by_host(self.days, self.threads), self.threads)

    def by_host(self, find: Callable[[Calls, Self], Iterable[Found]]) -> list[Found]:
        """What is found in each share of the calls, in an order that does not depend on the shares."""
        shares = side_by_side(lambda calls: list(find(calls, self)), self.calls, self.threads)
        return sorted(chain(*shares), key=lambda one: (one.flows["start"][0], one.flows["serial"][0]))

    def calls_where(self, pairs: pl.Expr, *only: str) -> pl.DataFrame:
        """The calls of those `Calls.pairs` that meet a condition: in order, or `only` some columns."""
        chosen = np.zeros(self.days.height, bool)
        for calls in self.calls:
            chosen[calls.rows.take(calls.of(calls.pairs.filter(pairs))[0])] = True
        if only:
            return self.days[only].filter(chosen)
        return self.days.filter(chosen).sort("start", maintain_order=True)

    @cached_property
    def hosts(self) -> int:
        """How many of the site's hosts reach the outside."""
        return int(self.day.select(pl.col("source").filter(OUTBOUND, "answered").n_unique()).item())

    @cached_property
    def failures(self) -> pl.DataFrame:
        """The day's requests that were not accepted."""
        return self.day[
            self.day.select((pl.col("failed") & ports.ASKS & ~ports.TRACEROUTE).arg_true()).to_series()
        ]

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
        uses = self.usage.of(candidates)
        services = uses.group_by(SERVICE).agg(
            users=pl.len().cast(pl.Int64), first_used=pl.col("first").min(), suspect=pl.col("suspect").any()
        )
        own = uses.select(*SERVICE, "source", own=1)
        return (
            candidates.join(services, SERVICE, "left", maintain_order="left")
            .join(own, [*SERVICE, "source"], "left", maintain_order="left")
            .with_columns(users=pl.col("users").fill_null(0) - pl.col("own").fill_null(0))
        )


def rows_where(table: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """A filter that copies nothing where the rows that it keeps are consecutive, as times mostly are."""
    keep = table.select(condition.fill_null(False)).to_series()
    stretch = slice(first := keep.arg_max() or 0, first + int(keep.sum()))
    return table[stretch] if keep[stretch].all() else table.filter(keep)

"""Flows that an operator has explained, and that open no incident until the explanation expires."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self

import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection.incidents import HEALTH, KINDS, Incident
from fedids.detection.incidents.name_patterns import NamePattern, plain_names

# The shortest prefix, by IP version, that needs no confirmation.
_WIDEST = {4: 16, 6: 32}

End = IPv4Network | IPv6Network | NamePattern


@dataclass(frozen=True)
class Suppression:
    """Matches flows by source (`host`), destination (`peer`), port and family. `flows` counts its matches.

    The `peer` may be a name or a pattern of names. A rule without a `tenant` holds for every tenant.
    """

    reason: str
    expires: datetime
    host: str | None = None
    peer: str | None = None
    port: int | None = None
    family: str | None = None
    id: int = 0
    flows: int = 0
    author: str | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise FedidsError("a suppression needs a reason, for whoever finds it later")
        if self.match == (None,) * 4:
            raise FedidsError("a suppression needs a host, a peer, a port or a family")
        families = [family for family in KINDS if family != HEALTH]
        if self.family not in (None, *families):
            raise FedidsError(f"there is no family '{self.family}'. Choose from: {', '.join(families)}")
        if self.port is not None and not 0 <= self.port <= 65535:
            raise FedidsError(f"{self.port} is not a port number")
        if self.host is not None and not isinstance(_end_of(self.host), IPv4Network | IPv6Network):
            raise FedidsError(f"'{self.host}' is not an address, or a network like 10.1.0.0/16")
        if self.peer is not None and (peer := _end_of(self.peer)) is None:
            raise FedidsError(
                f"'{self.peer}' is not an address, a network like 10.1.0.0/16, or a name like *.example.org"
            )
        if self.peer and isinstance(peer, NamePattern):
            object.__setattr__(self, "peer", str(peer))

    @classmethod
    def of(cls, incident: Incident, reason: str, expires: datetime) -> Self:
        """The suppression of an incident's family at its host."""
        if incident.host is None:
            raise FedidsError("this incident has no single host. Suppress a network or its family instead.")
        if incident.role == "target":
            return cls(reason, expires, peer=incident.host, family=incident.family, tenant=incident.tenant)
        return cls(reason, expires, host=incident.host, family=incident.family, tenant=incident.tenant)

    @property
    def match(self) -> tuple[str | None, str | None, int | None, str | None]:
        return self.host, self.peer, self.port, self.family

    @property
    def ends(self) -> tuple[End | None, End | None]:
        """The host and the peer, each as a network or a pattern of names."""
        return _end_of(self.host), _end_of(self.peer)

    @property
    def scope(self) -> str:
        """Such as "scan flows from 10.0.0.7 to port 22"."""
        host, peer = (str(ip_network(t, strict=False)) if t and "/" in t else t for t in self.match[:2])
        to = " ".join(filter(None, [peer, None if self.port is None else f"port {self.port}"]))
        parts = [self.family or "all", "flows", host and f"from {host}", to and f"to {to}"]
        return " ".join(filter(None, [*parts, self.tenant and f"in tenant {self.tenant}"]))

    def covers(self, other: "Suppression") -> bool:
        """Whether this matches every flow that the other does."""
        for wide, narrow in zip(self.ends, other.ends, strict=True):
            if wide and not (narrow and _within(narrow, wide)):
                return False
        pairs = ((self.port, other.port), (self.family, other.family), (self.tenant, other.tenant))
        return all(own in (None, others) for own, others in pairs)

    @property
    def expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


class Unconfirmed(FedidsError):
    """A change that is more often a slip than meant. It can be made again with `confirmed`."""


def check_width(end: End, confirmed: bool) -> None:
    """One wrong digit after the slash, or one missing label, can take in a large part of the Internet."""
    if confirmed:
        return
    if isinstance(end, NamePattern):
        if end.is_wide:
            raise Unconfirmed(f"that is {end}, a wide pattern: anybody can get a name under {end.name}")
    elif end.prefixlen < _WIDEST[end.version]:
        raise Unconfirmed(f"that is {end}, a wide network: every address from {end[0]} to {end[-1]}")


def _end_of(text: str | None) -> End | None:
    try:
        return ip_network(text or "", strict=False)
    except ValueError:
        return NamePattern.parse(text or "")


def _within(inner: End, outer: End) -> bool:
    if isinstance(inner, NamePattern) or isinstance(outer, NamePattern):
        return isinstance(inner, NamePattern) and isinstance(outer, NamePattern) and outer.covers(inner)
    return inner[0] in outer and inner[-1] in outer


def address_of(text: str | None) -> IPv4Address | IPv6Address | None:
    """None for what a log gives in place of an IP address, such as a MAC address."""
    try:
        return ip_address(text or "")
    except ValueError:
        return None


def suppress(flagged: pl.DataFrame, rules: Sequence[Suppression]) -> tuple[pl.DataFrame, dict[int, int]]:
    """The flagged flows that no live rule matches, and how many `fresh` ones each rule took.

    Without a column `name`, no flow has a name. Without a column `tenant`, a rule's tenant is not tested.
    """
    taken = {}
    parsed: dict[str, dict[str, IPv4Address | IPv6Address]] = {}

    def within(column: str, end: End) -> pl.Expr:
        if isinstance(end, NamePattern):
            return end.test(pl.lit(plain_names(flagged["name"]))) if "name" in flagged else pl.lit(False)
        if column not in parsed:
            parsed[column] = {name: a for name in flagged[column].unique() if (a := address_of(name))}
        return pl.col(column).is_in([name for name, a in parsed[column].items() if a in end])

    for rule in rules:
        if rule.expired or flagged.is_empty():
            continue
        tests = [within(c, end) for c, end in zip(("src_ip", "dst_ip"), rule.ends, strict=True) if end]
        if rule.tenant and "tenant" in flagged:
            tests.append(pl.col("tenant") == rule.tenant)
        tests += [
            pl.col(c) == v for c, v in (("dst_port", rule.port), ("family", rule.family)) if v is not None
        ]
        kept = flagged.remove(*tests)
        if kept.height < flagged.height:
            taken[rule.id] = int(flagged["fresh"].sum()) - int(kept["fresh"].sum())
        flagged = kept
    return flagged, taken

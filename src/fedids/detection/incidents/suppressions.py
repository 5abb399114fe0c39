"""Flows that an operator has explained, and that open no incident until the explanation expires."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self

import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection.incidents import HEALTH, KINDS, Incident

# The shortest prefix, by IP version, that needs no confirmation.
_WIDEST = {4: 16, 6: 32}


@dataclass(frozen=True)
class Suppression:
    """Matches flows by source (`host`), destination (`peer`), port and family. `flows` counts its matches."""

    reason: str
    expires: datetime
    host: str | None = None
    peer: str | None = None
    port: int | None = None
    family: str | None = None
    id: int = 0
    flows: int = 0
    author: str | None = None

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
        for network in (self.host, self.peer):
            try:
                ip_network("::" if network is None else network, strict=False)
            except ValueError:
                raise FedidsError(f"'{network}' is not an address, or a network like 10.1.0.0/16") from None

    @classmethod
    def of(cls, incident: Incident, reason: str, expires: datetime) -> Self:
        """The suppression of an incident's family at its host."""
        if incident.host is None:
            raise FedidsError("this incident has no single host. Suppress a network or its family instead.")
        if incident.role == "target":
            return cls(reason, expires, peer=incident.host, family=incident.family)
        return cls(reason, expires, host=incident.host, family=incident.family)

    @property
    def match(self) -> tuple[str | None, str | None, int | None, str | None]:
        return self.host, self.peer, self.port, self.family

    @property
    def scope(self) -> str:
        """Such as "scan flows from 10.0.0.7 to port 22"."""
        host, peer = (str(ip_network(t, strict=False)) if t and "/" in t else t for t in self.match[:2])
        to = " ".join(filter(None, [peer, None if self.port is None else f"port {self.port}"]))
        parts = [self.family or "all", "flows", host and f"from {host}", to and f"to {to}"]
        return " ".join(filter(None, parts))

    def covers(self, other: "Suppression") -> bool:
        """Whether this matches every flow that the other does."""
        for wide, narrow in zip(self.match[:2], other.match[:2], strict=True):
            if wide and not (narrow and _within(narrow, wide)):
                return False
        return self.port in (None, other.port) and self.family in (None, other.family)

    @property
    def expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


class Unconfirmed(FedidsError):
    """A change that is more often a slip than meant. It can be made again with `confirmed`."""


def check_width(network: IPv4Network | IPv6Network, confirmed: bool) -> None:
    """One wrong digit after the slash can take in a large part of the Internet."""
    if network.prefixlen < _WIDEST[network.version] and not confirmed:
        raise Unconfirmed(
            f"that is {network}, a wide network: every address from {network[0]} to {network[-1]}"
        )


def _within(narrow: str, wide: str) -> bool:
    inner, outer = ip_network(narrow, strict=False), ip_network(wide, strict=False)
    return inner[0] in outer and inner[-1] in outer


def address_of(text: str | None) -> IPv4Address | IPv6Address | None:
    """None for what a log gives in place of an IP address, such as a MAC address."""
    try:
        return ip_address(text or "")
    except ValueError:
        return None


def suppress(flagged: pl.DataFrame, rules: Sequence[Suppression]) -> tuple[pl.DataFrame, dict[int, int]]:
    """The flagged flows that no live rule matches, and how many `fresh` ones each rule took."""
    taken = {}
    parsed: dict[str, dict[str, IPv4Address | IPv6Address]] = {}

    def within(column: str, text: str) -> pl.Expr:
        if column not in parsed:
            parsed[column] = {name: a for name in flagged[column].unique() if (a := address_of(name))}
        network = ip_network(text, strict=False)
        return pl.col(column).is_in([name for name, a in parsed[column].items() if a in network])

    for rule in rules:
        if rule.expired or flagged.is_empty():
            continue
        tests = [
            within(c, network) for c, network in (("src_ip", rule.host), ("dst_ip", rule.peer)) if network
        ]
        tests += [
            pl.col(c) == v for c, v in (("dst_port", rule.port), ("family", rule.family)) if v is not None
        ]
        kept = flagged.remove(*tests)
        if kept.height < flagged.height:
            taken[rule.id] = int(flagged["fresh"].sum()) - int(kept["fresh"].sum())
        flagged = kept
    return flagged, taken

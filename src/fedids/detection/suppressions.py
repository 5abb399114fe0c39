"""Flows that an operator has explained, and that open no incident until the explanation expires."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Self

import polars as pl

from fedids.core.errors import FedidsError
from fedids.detection.incidents import HEALTH, KINDS, Incident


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

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise FedidsError("a suppression needs a reason, for whoever finds it later")
        if (self.host, self.peer, self.port, self.family) == (None,) * 4:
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
    def expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


def address_of(text: str | None) -> IPv4Address | IPv6Address | None:
    """None for what a log gives in place of an IP address, such as a MAC address."""
    try:
        return ip_address(text or "")
    except ValueError:
        return None


def suppress(flagged: pl.DataFrame, rules: Sequence[Suppression]) -> tuple[pl.DataFrame, dict[int, int]]:
    """The flagged flows that no live rule matches, and how many each rule took."""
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
            taken[rule.id] = flagged.height - kept.height
        flagged = kept
    return flagged, taken

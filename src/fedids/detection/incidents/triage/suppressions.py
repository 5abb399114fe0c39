"""A *suppression* is an operator's rule for flows that should open no incident, until it expires."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Self

import polars as pl

from fedids.core.addresses import Address, Network, parse_address, parse_network
from fedids.core.errors import FedidsError
from fedids.detection.incidents.families import HEALTH, KINDS, THE_REST
from fedids.detection.incidents.incident import Incident
from fedids.detection.incidents.search import is_address
from fedids.detection.incidents.triage.scopes import FLOWS, SIDES, Size, amount_of, scopes_of
from fedids.detection.peers.name_patterns import NamePattern, plain_names
from fedids.detection.wording import uncapitalised

# A network with a shorter prefix than this, by IP version, needs confirmation.
_WIDEST = {4: 16, 6: 32}

End = Network | NamePattern


@dataclass(frozen=True)
class FindingLimits:
    """What narrows a rule that was made from an incident's finding. It is stored as JSON."""

    behaviour: str
    title: str
    most: float | None = None
    """The largest size that it covers, in the finding's `number`."""
    number: str = FLOWS
    to_home: bool | None = None
    address: str | None = None
    """The address that its named peer had, which matches the flows without a name.

    If the rule has no peer, this is a server's name in a system log.
    """
    device: int | None = None
    """The key of its host, if that is a device or a named machine. The rule follows it to other addresses."""
    is_wider: bool = False
    """Whether the finding was also told by something that a rule cannot test, such as an account."""

    def covers(self, other: "FindingLimits | None") -> bool:
        if not other or other.behaviour != self.behaviour or self.to_home not in (None, other.to_home):
            return False
        return self.most is None or (other.most is not None and other.most <= self.most)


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
    finding: FindingLimits | None = None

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
        if self.host is not None and not (self._device or isinstance(_end_of(self.host), Network)):
            raise FedidsError(f"'{self.host}' is not an address, or a network like 10.1.0.0/16")
        if self.peer is not None and (peer := _end_of(self.peer)) is None:
            raise FedidsError(
                f"'{self.peer}' is not an address, a network like 10.1.0.0/16, or a name like *.example.org"
            )
        if self.peer and isinstance(peer, NamePattern):
            object.__setattr__(self, "peer", str(peer))

    @classmethod
    def of(cls, incident: Incident, reason: str, expires: datetime, device: int | None = None) -> list[Self]:
        """Make a rule for each of an incident's findings. `device` is the key of its host.

        A finding with neither a source nor a peer gets no rule.
        """
        is_followed = incident.role == "source" and (incident.mac or not parse_address(incident.host))
        rules = []
        for scope in scopes_of(incident):
            other = str(scope.pattern) if scope.pattern else scope.peer or scope.range
            host, peer = (incident.host, other) if incident.role == "source" else (other, incident.host)
            address = scope.peer if scope.pattern and incident.role == "source" else None
            if peer and not (is_address(peer) or scope.pattern):  # a host's own log gives its server's name
                peer, address = None, peer
            most = None if scope.size.number == FLOWS else scope.limit.amount
            about = scope.title, most, scope.size.number, scope.to_home, address
            finding = FindingLimits(
                scope.behaviour, *about, device if is_followed else None, scope.about is not None
            )
            with contextlib.suppress(FedidsError):
                if (host or peer) and scope.behaviour != THE_REST:
                    rules.append(
                        cls("none", expires, host, peer, scope.port, tenant=incident.tenant, finding=finding)
                    )
        rules = list(dict.fromkeys(rules))
        needed = (
            rule
            for rule in rules
            if not any(one.covers(rule) for one in rules if one != rule and not rule.covers(one))
        )
        # The reason is checked last, so that its error is not taken for that of an end.
        return [replace(rule, reason=reason.strip()) for rule in needed]

    @property
    def match(self) -> tuple[str | None, str | None, int | None, str | None]:
        return self.host, self.peer, self.port, self.family

    @property
    def ends(self) -> tuple[End | None, End | None]:
        """The host and the peer, each as a network or a pattern of names."""
        return None if self._device else _end_of(self.host), _end_of(self.peer)

    @property
    def _device(self) -> int | None:
        return self.finding.device if self.finding else None

    @property
    def _server(self) -> str | None:
        return self.finding.address if self.finding and not self.peer else None

    @property
    def scope(self) -> str:
        """A phrase such as "scan flows from 10.0.0.7 to port 22"."""
        host, peer = (
            str(end) if end and "/" in str(text) else text
            for end, text in zip(self.ends, self.match[:2], strict=True)
        )
        what, size = f"{self.family or 'all'} flows", ""
        if finding := self.finding:
            what, peer = uncapitalised(finding.title), peer or finding.address or SIDES[finding.to_home]
            size = f", up to {Size(finding.most, finding.number)}" if finding.most else ""
        to = " ".join(filter(None, [peer, None if self.port is None else f"port {self.port}"]))
        parts = [what, host and f"from {host}", to and f"to {to}", self.tenant and f"in tenant {self.tenant}"]
        return " ".join(filter(None, parts)) + size

    def check_width(self, confirmed: bool) -> None:
        """Refuse a rule that would also hide traffic which nobody has seen yet, unless it is `confirmed`."""
        for end in () if self.finding else filter(None, self.ends):
            check_width(end, confirmed)
        if confirmed:
            return
        # A scan has no one peer.
        is_scan = (self.family == "scan" and self.port is not None) or (
            self.finding and self.finding.to_home is not None
        )
        if not (self.peer or self._server or (self.host and is_scan)):
            raise Unconfirmed(f"that rule names no peer, so it hides {self.scope}, wherever they go")
        if self.finding and (self.finding.is_wider or not self.host):
            raise Unconfirmed(f"that rule covers more than the incident has shown: any {self.scope}")

    def covers(self, other: "Suppression") -> bool:
        """Tell whether this rule matches every flow that the other does."""
        for wide, narrow in zip(self.ends, other.ends, strict=True):
            if wide and not (narrow and _within(narrow, wide)):
                return False
        if self.finding and not (
            self.finding.covers(other.finding) and self._device in (None, other._device)
        ):
            return False
        if self._server not in (None, other._server):
            return False
        pairs = ((self.port, other.port), (self.family, other.family), (self.tenant, other.tenant))
        return all(own in (None, others) for own, others in pairs)

    @property
    def expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


class Unconfirmed(FedidsError):
    """A change was refused because it is more often a mistake than meant. Repeat it with `confirmed`."""


def check_width(end: End, confirmed: bool) -> None:
    """Refuse a wide network or pattern, unless it is `confirmed`.

    One wrong digit after the slash, or one missing label, can take in a large part of the Internet.
    """
    if confirmed:
        return
    if isinstance(end, NamePattern):
        if end.is_wide:
            raise Unconfirmed(f"that is {end}, a wide pattern: anybody can get a name under {end.name}")
    elif end.prefixlen < _WIDEST[end.version]:
        raise Unconfirmed(f"that is {end}, a wide network: every address from {end[0]} to {end[-1]}")


@lru_cache(maxsize=4096)
def _end_of(text: str | None) -> End | None:
    return parse_network(text) or NamePattern.parse(text or "")


def _within(inner: End, outer: End) -> bool:
    if isinstance(inner, NamePattern) or isinstance(outer, NamePattern):
        return isinstance(inner, NamePattern) and isinstance(outer, NamePattern) and outer.covers(inner)
    return inner[0] in outer and inner[-1] in outer


def matching(flows: pl.DataFrame, rules: Sequence[Suppression]) -> pl.Series:
    """Return for each flow the number of the first live rule that matches it, or null.

    The flows need `src_ip`, `dst_ip` and `dst_port`. Without a column `name`, no flow has a name. Any other
    column that a rule asks about is tested only if it is there.
    """
    names = plain_names(flows["name"]) if "name" in flows else pl.lit(None, pl.String)
    flows = flows.with_columns(name=names, rule=pl.lit(None, pl.Int64))

    @cache
    def addresses_in(column: str) -> dict[str, Address]:
        return {text: address for text in flows[column].unique() if (address := parse_address(text))}

    def within(column: str, end: End) -> pl.Expr:
        if isinstance(end, NamePattern):
            return end.test(pl.col("name"))
        return pl.col(column).is_in([text for text, one in addresses_in(column).items() if one in end])

    for rule in rules:
        if rule.expired or flows.is_empty():
            continue
        tests = [within(c, end) for c, end in zip(("src_ip", "dst_ip"), rule.ends, strict=True) if end]
        equal: dict[str, object] = {
            "tenant": rule.tenant or None,
            "dst_port": rule.port,
            "family": rule.family,
        }
        if finding := rule.finding:
            equal |= {"behaviour": finding.behaviour, "to_home": finding.to_home, "device": finding.device}
            if finding.device and "device" not in flows:
                equal["src_ip"] = rule.host
            if finding.address and not rule.peer:
                equal["dst_ip"] = finding.address
            elif finding.address:
                tests[-1] |= pl.col("name").is_null() & (pl.col("dst_ip") == finding.address)
            if finding.most and "figure" in flows:
                tests.append(amount_of(finding.number, pl.col("figure")) <= finding.most)
        tests += [
            pl.col(c).eq(pl.lit(value)) for c, value in equal.items() if value is not None and c in flows
        ]
        flows = flows.with_columns(
            rule=pl.when(pl.col("rule").is_null(), *tests).then(rule.id).otherwise("rule")
        )
    return flows["rule"]

"""Says which addresses and names a site never reports to others, and never matches against
their indicators.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, collapse_addresses

from fedids.core.addresses import Address, Network, parse_address, require_network
from fedids.detection.incidents.triage.suppressions import End
from fedids.detection.peers.name_patterns import NamePattern

# Python's `is_private` is not used, since it includes the documentation ranges and changes between releases.
NEVER_OUTSIDE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),  # private
    "100.64.0.0/10",  # carrier NAT
    *("127.0.0.0/8", "::1/128", "169.254.0.0/16", "fe80::/10"),  # loopback and link-local
    *("0.0.0.0/8", "::/128", "224.0.0.0/3", "ff00::/8"),  # unspecified, multicast, reserved and broadcast
)


@dataclass(frozen=True)
class Exempt:
    """The networks and names that a site neither reports nor matches: its own, and those on its allowlist."""

    networks: tuple[Network, ...]
    names: tuple[NamePattern, ...] = ()

    @classmethod
    def of(cls, own: Iterable[str], allowed: Iterable[End] = ()) -> "Exempt":
        ends = [*map(require_network, (*NEVER_OUTSIDE, *own)), *allowed]
        fours = collapse_addresses(end for end in ends if isinstance(end, IPv4Network))
        sixes = collapse_addresses(end for end in ends if isinstance(end, IPv6Network))
        return cls((*fours, *sixes), tuple(end for end in ends if isinstance(end, NamePattern)))

    def __contains__(self, address: Address) -> bool:
        return any(address in network for network in self.networks)

    def covers(self, text: str) -> bool:
        """Return whether an address or a name is exempt."""
        address = parse_address(text)
        return address in self if address else any(pattern.matches(text) for pattern in self.names)

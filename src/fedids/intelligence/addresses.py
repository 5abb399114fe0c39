"""Says which addresses and names a site never reports to others, and never matches against
their indicators.
"""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, collapse_addresses, ip_network

from fedids.detection.incidents.triage.suppressions import End
from fedids.detection.peers.name_patterns import NamePattern
from fedids.outputs.response.guards import plain_address

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# Python's `is_private` is not used, since it includes the documentation ranges and changes between releases.
NEVER_OUTSIDE = (
    *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"),  # private
    "100.64.0.0/10",  # carrier NAT
    *("127.0.0.0/8", "::1/128", "169.254.0.0/16", "fe80::/10"),  # loopback and link-local
    *("0.0.0.0/8", "::/128", "224.0.0.0/3", "ff00::/8"),  # unspecified, multicast, reserved and broadcast
)
_TOKEN_BYTES = 16


def parse(text: str | None) -> Address | None:
    """One value for every spelling of an address, and None for whatever else a log has in its place."""
    return plain_address(text)


def network_of(text: str) -> Network:
    """Raises ValueError, which says what to write."""
    try:
        network = ip_network(text.strip(), strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an address, or a network like 198.51.100.0/24") from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def token_of(key: bytes, subject: str) -> str:
    """The subject is spelt as `Subject.spelt` gives it."""
    return hmac.digest(key, subject.encode(), "sha256")[:_TOKEN_BYTES].hex()


@dataclass(frozen=True)
class Exempt:
    """The networks and names that a site neither reports nor matches: its own, and those on its allowlist."""

    networks: tuple[Network, ...]
    names: tuple[NamePattern, ...] = ()

    @classmethod
    def of(cls, own: Iterable[str], allowed: Iterable[End] = ()) -> "Exempt":
        ends = [*map(network_of, (*NEVER_OUTSIDE, *own)), *allowed]
        fours = collapse_addresses(end for end in ends if isinstance(end, IPv4Network))
        sixes = collapse_addresses(end for end in ends if isinstance(end, IPv6Network))
        return cls((*fours, *sixes), tuple(end for end in ends if isinstance(end, NamePattern)))

    def __contains__(self, address: Address) -> bool:
        return any(address in network for network in self.networks)

    def covers(self, text: str) -> bool:
        """Return whether an address or a name is exempt."""
        address = parse(text)
        return address in self if address else any(pattern.matches(text) for pattern in self.names)

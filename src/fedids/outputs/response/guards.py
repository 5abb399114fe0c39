"""The addresses that no action may touch, whoever approves it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from fedids.detection.incidents.suppressions import address_of
from fedids.outputs.response.actions import Kind

Address = IPv4Address | IPv6Address
Networks = tuple[IPv4Network | IPv6Network, ...]


@dataclass(frozen=True)
class SiteAddresses:
    """What a site knows of addresses, apart from its incidents.

    `internal` is the private and reserved ranges and the site's public ones. `parties` are the federation's.
    `witnesses` is how many sites reported each listed address. `doubt` says why `parties` may be incomplete.
    """

    internal: Networks
    home: Networks = ()
    allowed: Networks = ()
    parties: Networks = ()
    witnesses: Mapping[str, int] = field(default_factory=dict)
    doubt: str | None = None

    def is_home(self, address: Address) -> bool:
        is_host = not (address.is_loopback or address.is_unspecified or address.is_multicast)
        return is_host and _within(address, self.home or self.internal)

    def protects(self, kind: Kind, address: Address) -> str | None:
        """Why the action is out of the question, if it is."""
        if _within(address, self.allowed):
            return f"{address} is on the allowlist"
        if _within(address, self.parties):
            return f"{address} is a party to the federation"
        if kind == "block" and _within(address, (*self.home, *self.internal)):
            return f"{address} is a home, private or reserved address"
        if kind == "isolate" and not self.is_home(address):
            return f"{address} is not a home host"
        return None


def plain_address(text: str | None) -> Address | None:
    """The address as a firewall knows it: not mapped into IPv6, and with no zone, which may be any text."""
    address = address_of(text and text.partition("%")[0])
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


def _within(address: Address, networks: Iterable[IPv4Network | IPv6Network]) -> bool:
    return any(address in network for network in networks)

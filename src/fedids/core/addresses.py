"""Parsing IP addresses and networks, and numbering IPv4 and IPv6 addresses on one scale."""

import hashlib
import re
import socket
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# IPv4 lies in its mapped range of IPv6, ::ffff:0:0/96.
IPV4 = 0xFFFF << 32
_WIDER = {4: {32: 24, 24: 16}, 6: {128: 48, 48: 40}}
_WITH_PORT = re.compile(
    r"(?:\S+ (?:at|through the proxy) )?(?:\w+://)?(?:\[(?P<bracketed>[^]]+)]|(?P<plain>[^\s:/]+))"
    r"(?::\d+(?:/\S*)?|/(?!\d+$)\S*| \(ICMP\)| port \d+)?"
)


def parse_address(text: str | None) -> Address | None:
    """Return the address as a firewall knows it, or None for other text, such as a name or a MAC address.

    An IPv6 zone such as "%eth0" is dropped, and "::ffff:192.0.2.1" is read as the IPv4 address in it.
    """
    try:
        address = ip_address(_without_zone(text or ""))
    except ValueError:
        return None
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


def parse_network(text: str | None) -> Network | None:
    """Return the network that `text` names, or None if it names none.

    An address is a network of one, and is read as `parse_address` reads it. Host bits are ignored, so
    "192.0.2.7/24" is 192.0.2.0/24.
    """
    try:
        network = ip_network(_without_zone(text or ""), strict=False)
    except ValueError:
        return None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def require_network(text: str) -> Network:
    """Parse a network that a user typed, or raise a `ValueError` that says what to write."""
    if (network := parse_network(text.strip())) is None:
        raise ValueError(f"{text!r} is not an address, or a network like 198.51.100.0/24")
    return network


def prefix_around(text: str) -> str | None:
    """Return the /24 or /48 around an address, or the /16 or /40 around one of those. Other text has none."""
    network = parse_network(text)
    length = network and _WIDER[network.version].get(network.prefixlen)
    return str(network.supernet(new_prefix=length)) if network and length else None


def _without_zone(text: str) -> str:
    """Drop an IPv6 address's zone, which may be any text, but not a prefix length that follows it.

    Only IPv6 has zones. Other text with a percent sign is a name that was made to look like an address.
    """
    address, percent, zone = text.partition("%")
    if not percent or ":" not in address:
        return text
    length = re.search(r"/[0-9]{1,3}\Z", zone)
    return address + length[0] if length else address


def number_of(address: str) -> int:
    """Return an address as a 128-bit number. Any other text raises `OSError` or `ValueError`.

    This is several times as fast as `parse_address`, for code that runs on every record.
    """
    if ":" in address:
        return int.from_bytes(socket.inet_pton(socket.AF_INET6, address))
    return IPV4 + int.from_bytes(socket.inet_pton(socket.AF_INET, address))


@lru_cache(maxsize=1 << 16)
def pseudonym_of(text: str) -> bytes:
    """Return a stand-in address for text that is no address. It lies in 100::/8, which is never routed."""
    return b"\1" + hashlib.sha256(text.encode()).digest()[:15]


def end_in(text: str) -> str:
    """Take the address or name out of text as pages, tickets and logs write it, such as "192.0.2.1:443/udp".

    The first numbers of an IPv4 address stand for their network.
    """
    text = text.strip().replace("[.]", ".")
    if found := _WITH_PORT.fullmatch(text):
        text = found["bracketed"] or found["plain"]
    if re.fullmatch(r"\d{1,3}(\.\d{1,3}){1,2}\.?", text):
        octets = text.removesuffix(".").split(".")
        return f"{'.'.join([*octets, '0', '0'][:4])}/{8 * len(octets)}"
    return text

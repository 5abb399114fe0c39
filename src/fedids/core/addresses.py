"""One numbering for the addresses of both families."""

import hashlib
import re
import socket
from functools import lru_cache

# IPv4 lies in its mapped range of IPv6, ::ffff:0:0/96.
IPV4 = 0xFFFF << 32
_WITH_PORT = re.compile(
    r"(?:\S+ (?:at|through the proxy) )?(?:\w+://)?(?:\[(?P<bracketed>[^]]+)]|(?P<plain>[^\s:/]+))"
    r"(?::\d+(?:/\S*)?|/(?!\d+$)\S*| \(ICMP\)| port \d+)?"
)


def number_of(address: str) -> int:
    """An address as a 128-bit number. Any other text raises `OSError` or `ValueError`."""
    if ":" in address:
        return int.from_bytes(socket.inet_pton(socket.AF_INET6, address))
    return IPV4 + int.from_bytes(socket.inet_pton(socket.AF_INET, address))


@lru_cache(maxsize=1 << 16)
def pseudonym_of(text: str) -> bytes:
    """Give a text that is no address the bytes of a number in 100::/8, which is never routed."""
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

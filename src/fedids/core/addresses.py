"""One numbering for the addresses of both families."""

import hashlib
import socket
from functools import lru_cache

# IPv4 lies in its mapped range of IPv6, ::ffff:0:0/96.
IPV4 = 0xFFFF << 32


def number_of(address: str) -> int:
    """An address as a 128-bit number. Any other text raises `OSError` or `ValueError`."""
    if ":" in address:
        return int.from_bytes(socket.inet_pton(socket.AF_INET6, address))
    return IPV4 + int.from_bytes(socket.inet_pton(socket.AF_INET, address))


@lru_cache(maxsize=1 << 16)
def pseudonym_of(text: str) -> bytes:
    """Give a text that is no address the bytes of a number in 100::/8, which is never routed."""
    return b"\1" + hashlib.sha256(text.encode()).digest()[:15]

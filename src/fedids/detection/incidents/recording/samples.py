"""The few sample flows that an incident shows, and their Community IDs."""

import base64
import hashlib
import socket
import struct
from typing import Any, NamedTuple

import communityid

from fedids.core.times import utc
from fedids.detection.incidents.incident import Sample
from fedids.detection.peers.signs import DISPUTED, LOOKED_UP, NOT_PUBLIC, PROXIED, WELL_KNOWN

_ICMP = {communityid.PROTO_ICMP: communityid.icmp, communityid.PROTO_ICMP6: communityid.icmp6}


class Flow(NamedTuple):
    """What an incident needs to know of one flow. `domain` is the registered domain of its `name`."""

    start: float
    src_ip: str | None
    src_port: int | None
    dst_ip: str | None
    dst_port: int | None
    protocol: int | None
    uid: str | None
    sensor: str
    name: str | None
    domain: str | None
    from_home: bool
    to_home: bool
    identity: str | None
    """All that the log wrote of the flow, if it has no time to tell it from others."""
    signs: int = 0
    tenant: str | None = None
    source: int | None = None
    """The key of the host that it came from, which a device keeps at every address."""
    sampling: int = 1
    """Its sensor saw one packet in this many."""
    example: str | None = None
    """The account or page of an action in a host's log."""
    client: str | None = None
    """The fingerprint of its TLS client."""

    @property
    def peer(self) -> str | None:
        """Whom the source dealt with: the destination, or the name that it asked a proxy for."""
        return self.name if self.signs & PROXIED else self.dst_ip

    @property
    def trusted_name(self) -> str | None:
        return None if self.signs & DISPUTED else self.name

    @property
    def looked_up(self) -> str | None:
        """Its name, if the host's lookup of that gave the address, and it is public but not well known."""
        wanted = self.signs & (LOOKED_UP | DISPUTED | WELL_KNOWN | NOT_PUBLIC) == LOOKED_UP
        return self.name if wanted else None


def sample_of(flow: Flow) -> Sample:
    ends = flow[1:6]
    return Sample(utc(flow.start), *ends, flow.uid, _community_id(*ends))


def community_id(flow: Sample) -> str | None:
    """Return the flow's Community ID (version 1, seed 0), if the log gives all that it is made of."""
    return _community_id(flow.src_ip, flow.src_port, flow.dst_ip, flow.dst_port, flow.protocol)


def _community_id(src_ip: Any, src_port: Any, dst_ip: Any, dst_port: Any, protocol: Any) -> str | None:
    """Hash a flow's ends. The library's own hashing is slow, so it supplies only the protocols' tables."""
    one_way = False
    if protocol in _ICMP:
        src_port, dst_port, one_way = _ICMP[protocol].get_port_equivalents(src_port, dst_port)
    try:
        ends = [
            (
                socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address),
                struct.pack("!H", port) if protocol in communityid.algo.PORT_PROTOS else b"",
            )
            for address, port in ((src_ip, src_port), (dst_ip, dst_port))
        ]
        (first, first_port), (second, second_port) = ends if one_way else sorted(ends)
        content = b"".join((b"\0\0", first, second, struct.pack("Bx", protocol), first_port, second_port))
    except (OSError, TypeError, ValueError, struct.error):
        return None
    return "1:" + base64.b64encode(hashlib.sha1(content, usedforsecurity=False).digest()).decode()

"""A *vector* is a kind of packet that floods are made of. This also says which other packets explain one."""

import numpy as np

from fedids.core.compiled import inlined
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record, known
from fedids.detection.peers import signs

# These services answer a forged request with far more than it held.
REFLECTORS = {
    **{17: "QOTD", 19: "Chargen", ports.DNS: "DNS", 111: "Portmap", 123: "NTP", 137: "NetBIOS"},
    **{161: "SNMP", 177: "XDMCP", 389: "CLDAP", 427: "SLP", 520: "RIP", 623: "IPMI", 1434: "SQL Server"},
    **{1900: "SSDP", 3283: "ARMS", 3702: "WS-Discovery", 5353: "mDNS", 5683: "CoAP", 10001: "Ubiquiti"},
    11211: "Memcached",
}
_REFLECTS = np.isin(np.arange(max(REFLECTORS) + 1), list(REFLECTORS))

# These are the vectors. That of a reflection is the reflectors' port, and so is above all of these. TCP
# stands for packets without data, where the log has no flags to show that they are SYNs.
NONE, SYN, UDP, QUIC, ICMP, FRAGMENTS, TCP = range(7)
_NAMES = {SYN: "SYN", UDP: "UDP", QUIC: "UDP", ICMP: "ICMP", FRAGMENTS: "Fragment", TCP: "TCP"}
_HTTPS = 443
_ECHO, _ECHO_IPV6 = 8, 128
# A SYN over IPv4 has at most the first number of bytes, and IPv6 adds the second.
_SYN_BYTES, _IPV6_BYTES = 64, 20
# One packet that runs the other way explains this many. A DNS answer and its like are measured in bytes.
_SYNS_A_CLOSE, _UDP_A_REPLY, _QUIC_AN_ACK, _BYTES_A_BYTE = 2.0, 10.0, 50.0, 15.0
_ACKS_A_SEGMENT = 5.0


def title_of(vector: int) -> str:
    return f"{REFLECTORS[vector]} reflection" if vector in REFLECTORS else f"{_NAMES[vector]} flood"


@inlined
def is_reflection(vector: int) -> bool:
    return vector > TCP


@inlined
def _of_udp(source_port: int) -> int:
    if 0 <= source_port < len(_REFLECTS) and _REFLECTS[source_port]:
        return source_port
    return QUIC if source_port == _HTTPS else UDP


@inlined
def _is_echo_request(event: Record) -> bool:
    return bool(event.src_port == _ECHO or event.src_port == _ECHO_IPV6 or event.src_port < 0)


@inlined
def _is_empty(event: Record, size: float, packets: float) -> bool:
    """Tell whether these TCP packets of the event are too small to hold data."""
    return not size > (_SYN_BYTES + _IPV6_BYTES * (event.top != 0)) * packets


@inlined
def opens_only(event: Record) -> bool:
    """Tell whether a TCP event's source sent nothing but SYNs."""
    if event.kind != events.CONNECTION or event.sampling > 1:
        return bool(event.flags & events.LONE_SYN)
    if event.packets_sent <= events.MOST_SYNS:
        is_short = event.flags & events.FAILED != 0 or events.is_half_open(event)
        return is_short and events.has_bare_packets(event)
    # SYNs that keep one source port look like one long connection, in which neither side sends data.
    return (
        _is_empty(event, event.sent, event.packets_sent)
        and _is_empty(event, event.received, event.packets_received)
        and not (event.signs & signs.MIDSTREAM or event.flags & events.ONE_WAY)
        and event.sent > 0
    )


@inlined
def vector_of(event: Record) -> int:
    """Return the vector of the packets that the event's source sent."""
    # At home, logs, video and mirrored traffic flow one way as fast as a flood.
    internal = events.is_internal(event)
    if event.flags & events.FRAGMENT or (
        event.protocol == ports.UDP and event.src_port == event.dst_port == 0
    ):
        return NONE if internal else FRAGMENTS
    if event.protocol == ports.TCP:
        if opens_only(event):
            return SYN
        return (
            TCP
            if event.flags & events.FLAGLESS and _is_empty(event, event.sent, event.packets_sent)
            else NONE
        )
    if events.is_icmp(event):
        # A victim's replies and errors are no attack of its own.
        return ICMP if _is_echo_request(event) or not event.flags & events.FROM_HOME else NONE
    if event.protocol != ports.UDP:
        return NONE
    vector = _of_udp(event.src_port)
    return NONE if internal and not (is_reflection(vector) and vector < ports.HIGH) else vector


@inlined
def explained_by(vector: int, packets: float, size: float) -> float:
    """Return how much UDP of this vector is explained by these packets and bytes from its target."""
    if is_reflection(vector):
        return _BYTES_A_BYTE * size
    return (_QUIC_AN_ACK if vector == QUIC else _UDP_A_REPLY) * packets


@inlined
def explanation_in(event: Record) -> tuple[int, float]:
    """Return the vector that a record's packets explain, and how much of it.

    A TCP client that closes explains its own SYN. Any other packet explains replies to its source.
    """
    packets = known(event.packets_sent)
    if event.flags & events.FLAGLESS and not _is_empty(event, event.sent, packets):
        return TCP, _ACKS_A_SEGMENT * packets
    if event.flags & events.CLOSES:
        return SYN, _SYNS_A_CLOSE * min(packets, event.sampling)
    if events.is_icmp(event) and _is_echo_request(event):
        return ICMP, 2 * packets
    if event.protocol == ports.UDP and event.dst_port > 0:
        vector = _of_udp(event.dst_port)
        return vector, explained_by(vector, packets, known(event.sent))
    return NONE, 0.0

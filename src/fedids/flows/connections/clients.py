"""Decides which side of a connection is the client."""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined, subroutine
from fedids.flows.connections.entries import (
    BY_ORDER,
    BY_PORT,
    IS_ICMP,
    IS_TCP,
    SAMPLED,
    TIMED,
    Row,
    has_both_sides,
)
from fedids.flows.connections.matching import has_syns_size
from fedids.flows.format import ACK, BARE_RESET, BARE_SYN, PSH, SYN

# A slot counts the recent connections of one address and port. Another endpoint with the same slot lowers
# the count, and takes the slot over when it reaches zero.
ENDPOINT = np.dtype([("tag", "u2"), ("count", "u1")], align=True)
ENDPOINTS = 1 << 18
_SYSTEM_PORTS, _EPHEMERAL_PORTS = 1024, 32768


@inlined
def count_endpoints(endpoints: Any, entry: Row) -> None:
    """Count both endpoints of a connection. Call this once for each new connection."""
    for side in range(2):
        endpoint, tag = endpoints[entry.ends[side] % np.uint64(ENDPOINTS)], _tag(entry, side)
        if endpoint.tag == tag or endpoint.count == 0:
            endpoint.tag, endpoint.count = tag, min(endpoint.count + 1, 255)
        else:
            endpoint.count -= 1


@subroutine
def client_of(entry: Row, endpoints: Any) -> int:
    traits, first, second = entry.traits, entry.flags[0], entry.flags[1]
    if not (has_both_sides(entry) or traits & SAMPLED):
        # A router may see only the server's half of the traffic. A scanner's port repeats too, without data.
        has_data = first & PSH or entry.bytes[0] > BARE_SYN[1] * entry.packets[0]
        return int(
            traits & IS_TCP > 0 and has_data and not entry.asks[0] and _repeats(entry, endpoints, 0, 4)
        )
    if entry.asks[0] != entry.asks[1]:
        return int(entry.asks[1])
    if (
        traits & SAMPLED
        and (first == SYN | ACK) != (second == SYN | ACK)
        and min(entry.port[0], entry.port[1]) >= _SYSTEM_PORTS
    ):
        return int(first == SYN | ACK)
    if traits & BY_ORDER or (traits & IS_ICMP and not has_both_sides(entry)):
        return 0
    if traits & IS_TCP and first | second == 0 and not traits & SAMPLED:
        for side in range(2):
            is_reset = entry.bytes[1 - side] == BARE_RESET * entry.packets[1 - side]
            # A server's SYN-ACK has the size of a SYN too, and a forged SYN that of a reset.
            serves = entry.port[side] < _SYSTEM_PORTS <= entry.port[1 - side]
            if is_reset and entry.packets[0] == entry.packets[1] and _sent_syns(entry, side) and not serves:
                return side
    # The first to send is the client, if the clock is fine enough and the log has the beginning.
    has_beginning = not traits & IS_TCP or (first | second) & SYN or not (first | second) & ACK
    is_timed = traits & (TIMED | SAMPLED | BY_PORT) == TIMED
    if is_timed and has_beginning and abs(entry.start[0] - entry.start[1]) > 0:
        return int(entry.start[1] < entry.start[0])
    return 0 if traits & IS_ICMP else _by_ports(entry, endpoints)


@inlined
def _sent_syns(entry: Row, side: int) -> bool:
    return has_syns_size(entry.bytes[side], entry.packets[side])


@inlined
def _by_ports(entry: Row, endpoints: Any) -> int:
    """Return the client's side. The server has the lower port, unless the higher one clearly repeats more."""
    high = int(entry.port[1] > entry.port[0])
    lower_port = entry.port[1 - high]
    if lower_port < _SYSTEM_PORTS:
        return high
    return 1 - high if _repeats(entry, endpoints, high, 2 if lower_port >= _EPHEMERAL_PORTS else 4) else high


@inlined
def _repeats(entry: Row, endpoints: Any, side: int, factor: int) -> bool:
    """Return whether this side's endpoint has had `factor` times as many connections as the other side's."""
    return _count(endpoints, entry, side) >= factor * max(_count(endpoints, entry, 1 - side), 1)


@inlined
def _count(endpoints: Any, entry: Row, side: int) -> int:
    endpoint = endpoints[entry.ends[side] % np.uint64(ENDPOINTS)]
    return int(endpoint.count) if endpoint.tag == _tag(entry, side) else 0


@inlined
def _tag(entry: Row, side: int) -> np.uint16:
    return np.uint16(entry.ends[side] >> np.uint64(48))

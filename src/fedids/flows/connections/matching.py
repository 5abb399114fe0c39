"""Decides whether a record belongs to the latest connection with its addresses and ports.

The timeouts are Zeek's, so that a router's log and a packet sensor's give the same connections.
"""

import numpy as np

from fedids.core.compiled import inlined
from fedids.flows.connections.entries import (
    ANYBODY,
    BEGINS,
    BUSY,
    ENDS,
    GOES_ON,
    IS_DNS,
    IS_TCP,
    PORTLESS,
    SAMPLED,
    TIMED,
    TOTALS,
    Row,
    end_of,
    has_both_sides,
    reach_of,
    start_of,
)
from fedids.flows.format import ACK, BARE_RESET, BARE_SYN, FIN, RST, SYN

# A connection ends after this many seconds of silence.
TCP_IDLE, DATAGRAM_IDLE, DNS_IDLE = 300.0, 60.0, 10.0
SESSION_IDLE = 3900.0  # if the log would say that it has ended; a firewall forgets a session after an hour
_ATTEMPT_IDLE = 5.0  # after a SYN that led to nothing, or after the last FIN
# Some exporters repeat a connection's first flags in the record that follows an active timeout.
_REPEATED_SYN = 30.0
# Two directions, or two observers, may differ by this many seconds in their times.
_APART = 60.0
# Running totals of one connection have the same start, but for rounding.
_SAME_START = 5.0


@inlined
def is_copy(entry: Row, side: int, record: Row, interval: float) -> bool:
    """Return whether the record covers packets that another observer of the same sensor has reported."""
    if entry.records[side] == 0 or entry.observer[side] in (ANYBODY, record.observer):
        return False
    return not max(record.start - entry.end[side], start_of(entry) - record.end) > _APART + interval


@inlined
def is_closed(entry: Row) -> bool:
    first, second = entry.flags[0], entry.flags[1]
    return bool(entry.traits & ENDS or (first | second) & RST or first & second & FIN)


@inlined
def belongs(entry: Row, side: int, record: Row, interval: float) -> bool:
    traits = record.traits
    if traits & BEGINS or (traits & (GOES_ON | ENDS) and side == 1) or traits & entry.traits & ENDS:
        return False
    gap = max(record.start - end_of(entry), start_of(entry) - record.end)
    # A record's one time may lie a whole period after its first packet.
    gap -= max(reach_of(record), 0.0 if traits & (TIMED | SAMPLED) else max(interval, _APART))
    if entry.records[side] == 0:
        return not gap > max(_APART, _idle(record) if traits & SAMPLED else 0.0)
    if traits & TOTALS:
        if traits & TIMED:
            return bool(abs(record.start - entry.start[side]) <= _SAME_START)
        if record.src_packets < entry.packets[side] or record.src_bytes < entry.bytes[side]:
            return False
    if traits & (GOES_ON | ENDS):
        return not (entry.traits & ENDS or gap > SESSION_IDLE)
    if traits & PORTLESS:
        return False
    return bool(gap <= (_tcp_idle(entry, side, record) if traits & IS_TCP else _idle(record)))


@inlined
def _idle(record: Row) -> float:
    return TCP_IDLE if record.traits & IS_TCP else DNS_IDLE if record.traits & IS_DNS else DATAGRAM_IDLE


@inlined
def _tcp_idle(entry: Row, side: int, record: Row) -> float:
    own, other = entry.flags[side], entry.flags[1 - side]
    is_missing_beginning = record.start < start_of(entry) and not own & SYN
    if record.src_flags & SYN and not is_missing_beginning:
        if own & (FIN | RST) or (other & RST and record.start >= entry.end[1 - side]):
            return -np.inf
        if own & ACK or has_both_sides(entry):
            return _REPEATED_SYN
        return _ATTEMPT_IDLE - (end_of(entry) - start_of(entry))  # an attempt's time runs from its first SYN
    if is_closed(entry) and record.start > end_of(entry):
        return _ATTEMPT_IDLE
    if own | record.src_flags == 0 and not record.traits & SAMPLED and _is_attempt(entry, side, record):
        return _ATTEMPT_IDLE
    return SESSION_IDLE if _is_established(entry) else TCP_IDLE


@inlined
def _is_established(entry: Row) -> bool:
    """Return whether the flags show an open TCP connection. Such a log would show a new one's SYN too."""
    return bool((entry.flags[0] | entry.flags[1]) & (ACK | FIN | RST) == ACK and not entry.traits & SAMPLED)


@inlined
def may_resume(entry: Row) -> bool:
    """Return whether a record could belong to the connection even after a silence that would end
    most others.
    """
    return bool(_is_established(entry) or entry.traits & BUSY) and not is_closed(entry)


@inlined
def _is_attempt(entry: Row, side: int, record: Row) -> bool:
    """Return whether the sizes, in a log without flags, show SYNs that got no answer or only a reset."""
    return (
        has_syns_size(record.src_bytes, record.src_packets)
        and has_syns_size(entry.bytes[side], entry.packets[side])
        and not entry.bytes[1 - side] > BARE_RESET * entry.packets[1 - side]
    )


@inlined
def has_syns_size(size: float, packets: float) -> bool:
    return packets > 0 and BARE_SYN[0] * packets <= size <= BARE_SYN[1] * packets

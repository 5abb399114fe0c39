"""The rows that the compiled loop works on: `RECORD` for one record, and `ENTRY` for a connection.

A connection has two sides. Side 0 is the sender of its first record, who need not be the client.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined

Row = Any
"""One row of a structured array, as compiled code sees it."""

# These bits are a record's traits. A connection has the union of its records' traits.
IS_TCP, IS_ICMP, IS_DNS = 1 << 0, 1 << 1, 1 << 2
SAMPLED = 1 << 3
TOTALS = 1 << 4  # its counts are running totals
TIMED = 1 << 5  # it has a duration
TWO_WAY = 1 << 6  # it counts both directions, and its source is the client
BEGINS, GOES_ON, ENDS = 1 << 7, 1 << 8, 1 << 9  # the log says so outright
DELIVERED = 1 << 10  # no filter dropped its packets
ASKS = 1 << 11  # it is a SYN without an ACK, or an ICMP request
BY_PORT, BY_ORDER = 1 << 12, 1 << 13  # see `Format.client`
PORTLESS = 1 << 14  # it lacks a port that it should have, so it may be of any connection between its hosts
BUSY = 1 << 15  # it has one time, and enough packets to have lasted for minutes; see `reach_of`
# Only connections have these.
EMITTED = 1 << 16  # it has been emitted, and is kept so that late records make no second one
LONG = 1 << 17  # its latest record may have been cut off by an active timeout
REPLACED = 1 << 18  # a later connection has the same addresses and ports

ANYBODY = np.uint32(0)
"""As a side's sensor or observer, this matches every record's."""

# Routers usually end a silent flow's record after the first of these times, and a busy flow's by the second.
_INACTIVE_TIMEOUT, LONGEST_ACTIVE_TIMEOUT = 15.0, 1800.0

RECORD = np.dtype(
    [
        ("row", "i8"),
        ("key", "u8"),  # of the addresses, ports and protocol, the same in both directions
        ("source", "u8"),  # of an address with its port
        ("target", "u8"),
        ("start", "f8"),  # Unix time, or NaN
        ("end", "f8"),
        ("src_packets", "f8"),  # or NaN
        ("dst_packets", "f8"),
        ("src_bytes", "f8"),
        ("dst_bytes", "f8"),
        ("rate", "f8"),  # of sampling, or 1
        ("sensor", "u4"),
        ("observer", "u4"),
        ("traits", "i4"),
        ("src_port", "i4"),
        ("dst_port", "i4"),
        ("src_flags", "u1"),
        ("dst_flags", "u1"),
        ("is_copy", "?"),
    ],
    align=True,
)

ENTRY = np.dtype(
    [
        ("key", "u8"),
        ("chain", "i4"),  # the next entry in its bucket of the hash table
        ("traits", "i4"),
        ("before", "i4"),  # its neighbours in its queue
        ("after", "i4"),
        ("touched", "f8"),  # the log's clock at its latest record
        ("arrived", "f4"),  # and the machine's
        ("shown", "f4"),  # its duration when it was last reported as ongoing
        ("row", "i8"),  # that of its first record
        ("queue", "u1"),  # or 0 if the entry is free
        ("client", "i1"),  # a side, or -1 until that is decided
        ("flags", "u1", 2),
        ("records", "u1", 2),  # counted up to 2
        ("asks", "u1", 2),
        ("ends", "u8", 2),
        ("start", "f8", 2),
        ("end", "f8", 2),
        ("packets", "f8", 2),
        ("bytes", "f8", 2),
        ("given_packets", "f4", 2),  # the counts at the time when it was emitted
        ("given_bytes", "f4", 2),
        ("sensor", "u4", 2),
        ("observer", "u4", 2),
        ("place", "i4", 2),  # of one of the side's records among those that are kept, or -1
        ("port", "u2", 2),
        ("delivered", "u1", 2),
    ],
    align=True,
)


@inlined
def reach_of(record: Row) -> float:
    """Return the most seconds that a record without a duration may have lasted.

    Each gap between its packets was shorter than the inactive timeout, or the record would have ended.
    """
    samples = record.src_packets / record.rate
    if record.traits & TIMED or not samples > 1:
        return 0.0
    return float(min((samples - 1) * _INACTIVE_TIMEOUT, LONGEST_ACTIVE_TIMEOUT))


@inlined
def start_of(entry: Row) -> float:
    return float(np.fmin(entry.start[0], entry.start[1]))


@inlined
def end_of(entry: Row) -> float:
    return float(np.fmax(entry.end[0], entry.end[1]))


@inlined
def has_both_sides(entry: Row) -> bool:
    return bool(entry.records[1] > 0)

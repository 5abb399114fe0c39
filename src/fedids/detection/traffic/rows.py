"""A stored row sums up one conversation's flows on one day. Two rows of one day can be merged into one."""

import math
import socket
from collections.abc import Mapping

import numpy as np

from fedids.core.addresses import IPV4
from fedids.core.arrays import GOLDEN, gather

# A conversation's key ends in the number of its bucket, which is the same for all those of one home host.
BUCKETS = 32

# These fields are the same in all of a conversation's rows. The order of all fields is stored.
_IDENTITY = (
    ("conversation", "u8"),
    ("device", "i8"),  # the engine's key of the source, which a device keeps at every address
    ("host_top", "u8"),  # the high and the low half of the source's address
    ("host", "u8"),
    ("peer_top", "u8"),  # the same for the destination's address, which is zero for a lookup
    ("peer", "u8"),
    ("name", "i8"),  # the key of a text, or zero
    ("port", "i4"),
    ("protocol", "i2"),
    ("tenant", "u2"),  # its place in the manifest's list
)
_FIGURES = (
    ("first", "f8", np.minimum),
    ("last", "f8", np.maximum),
    ("sent", "i8", np.add),
    ("received", "i8", np.add),
    ("finding", "i8", np.maximum),  # see `finding_codes`
    ("count", "u4", np.add),  # its flows, lookups or late handshakes
    ("answered", "u4", np.add),
    ("failed", "u4", np.add),
    ("listed", "u4", np.add),  # how many of them have matched an indicator
    ("leads", "u4", np.add),  # how many of them have matched a lead
    ("rule", "u4", np.maximum),  # the suppression that took one of its flows
    ("facts", "u4", np.bitwise_or),
    ("signs", "u4", np.bitwise_or),  # see `fedids.detection.peers.signs`
    ("sensor", "u4", np.maximum),  # the key of a text
    ("timeline", "u4", np.maximum),
    ("owner", "u4", np.maximum),  # the home host whose share of the room it takes
)
# A row's `part` is its day, and then a bit each for flows that were listed, were leads, or were refused
# inbound ones. Those have rows of their own, so that a later match with an indicator has the right times.
PARTS_A_DAY, LISTED, LED, REFUSED = 8, 4, 2, 1
ROW = np.dtype([*_IDENTITY, *((name, kind) for name, kind, _ in _FIGURES), ("part", "i4")], align=True)
FIELDS = ROW.names or ()

# These bits of `facts` hold for all of a conversation's flows. The kinds are the highest, so that a page's
# range of facts tells which kinds it has.
FROM_HOME, TO_HOME = 1 << 0, 1 << 1
LOOKUP = 1 << 31
LATE_NAME = 1 << 30  # a handshake or request was read after its flow, which counts under the address
# These bits hold for at least one of its flows.
REQUEST = 1 << 4
BROADCAST, FLOOD = 1 << 5, 1 << 6
ROUTINE, BARELY_SAMPLED = 1 << 7, 1 << 8
MANY_CALLS, REGULAR = 1 << 9, 1 << 10
COMPLETED, REAL = 1 << 11, 1 << 12
KNOWS_SENT, KNOWS_RECEIVED = 1 << 13, 1 << 14
# These bits say what has lowered a finding.
POPULAR, ESTABLISHED, GATEWAY, ROLE = (1 << bit for bit in range(15, 19))

# A text that is no address has a number in 100::/8. See `fedids.core.addresses.pseudonym_of`.
PSEUDONYMS = 1
_SEGMENT = (1 << 48) - 1


def merged(rows: np.ndarray, *, by_part: bool) -> np.ndarray:
    """Merge rows into one for each conversation, or with `by_part` one for each of its parts."""
    keys = rows["conversation"] + (rows["part"].astype(np.uint64) * GOLDEN if by_part else 0)
    order, starts = grouped(keys)
    if len(starts) == len(rows):
        return rows
    totals = gather(rows, order[starts])
    for name, _, combine in _FIGURES:
        totals[name] = combine.reduceat(rows[name][order], starts)
    return totals


def grouped(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts unsigned keys, and the places in it at which each distinct key begins."""
    # Sorting is much quicker than ranking, so each key's place rides in its low bits. That fails if keys
    # differ only there, as well-mixed ones hardly ever do.
    low = np.uint64((1 << len(keys).bit_length()) - 1)
    order = (np.sort(keys & ~low | np.arange(len(keys), dtype=np.uint64)) & low).view(np.int64)
    if ((ordered := keys[order])[1:] < ordered[:-1]).any():
        ordered = keys[order := np.argsort(keys)]
    return order, starts_in(ordered)


def starts_in(ordered: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)])


def distinct(keys: np.ndarray) -> np.ndarray:
    """Return the same as `np.unique`, which takes several times as long."""
    ordered = np.sort(keys)
    return np.asarray(ordered[starts_in(ordered)])


def finding_codes(marks: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Code each mark as a byte for its strength, one for its behaviour, and the top of its segment's key."""
    quarters = np.minimum(4 * marks["weighed"], 100).astype(np.int64) + 1
    return np.asarray(quarters << 56 | np.maximum(marks["detector"], 0) << 48 | segments >> 16 & _SEGMENT)


def strengths_of(codes: np.ndarray) -> np.ndarray:
    """Return the strength in each code. A row without a finding has a negative strength."""
    return np.asarray(((codes >> 56) - 1) / 4)


def least_code(strength: float) -> int:
    """Return the lowest code of the findings that are stronger than this."""
    return (math.floor(4 * strength) + 2) << 56


def topic_of(code: int) -> int:
    """Return the topic of a code's behaviour, or zero if the finding is no behaviour's."""
    return code >> 48 & 255


def segments_of(code: int) -> tuple[int, int]:
    """Return the lowest and the highest key that the segment of a finding can have."""
    low = int.from_bytes(((code & _SEGMENT) << 16).to_bytes(8), signed=True)
    return low, low + 0xFFFF


def address_keys(tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    return np.asarray(tops * GOLDEN + bottoms)


def is_pseudonym(tops: np.ndarray) -> np.ndarray:
    """Tell which addresses stand in for other text. The low half of such a one is the key of its text."""
    return np.asarray(tops >> np.uint64(56) == PSEUDONYMS)


def address_text(top: int, bottom: int, texts: Mapping[int, str] | None = None) -> str:
    """Write an address as text. `texts` has the texts that pseudonyms stand for."""
    if texts and top >> 56 == PSEUDONYMS and (text := texts.get(bottom - (bottom >> 63 << 64))):
        return text
    if top == 0 and bottom >> 32 == IPV4 >> 32:
        return socket.inet_ntoa((bottom - IPV4).to_bytes(4))
    return socket.inet_ntop(socket.AF_INET6, (top << 64 | bottom).to_bytes(16))

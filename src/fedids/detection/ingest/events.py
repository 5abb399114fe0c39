"""An *event* is the fixed-size record that the compiled loops read: a connection, a lookup, a login and so
on.
"""

import time
import zlib
from typing import Any

import numpy as np
import polars as pl

from fedids.core.addresses import IPV4
from fedids.core.arrays import GOLDEN
from fedids.core.compiled import compiled, inlined
from fedids.detection.ingest import ports
from fedids.detection.ingest.addresses import NEVER_ROUTED, NOT_UNICAST, Home
from fedids.detection.ingest.ports import ICMP, ICMPV6, TCP, UDP
from fedids.detection.peers.signs import MIDSTREAM
from fedids.features.keys import address_keys, read_only
from fedids.flows.record import FAILED_STATES

Record = Any
"""One row of a structured array, as compiled code sees it."""

# These are the kinds of event:
# - A USE is traffic of which only the time and the service are known. Only a migration makes one.
# - An ANSWER is one address that a DNS LOOKUP gave.
# - A CLAIM is a TLS handshake or an HTTP request, in which a client names the server that it wants.
# - A LEASE gives its source's address to a device.
# - TRAFFIC is what one of a router's records shows of one direction.
# - An ACTION is a login or a web request in a host's own log.
CONNECTION, LOOKUP, USE, ANSWER, CLAIM, LEASE, TRAFFIC, ACTION = range(8)

# These are the bits of an event's `flags`. The lowest ones are in `ports`.
FROM_HOME, TO_HOME = 1 << 7, 1 << 8
UNICAST = 1 << 9
PLACED = 1 << 10  # it has a time and both addresses
REQUEST = 1 << 11  # it is no reply or error that the sensor took for a connection's start
FAILED, ANSWERED = 1 << 12, 1 << 13  # neither is set where the sensor cannot tell
COMPLETED = 1 << 14  # its TCP handshake ended, so its source is not forged
ONGOING = 1 << 15  # it was still open, and will be logged again
HOUSEKEEPING = 1 << 16
UNROUTED = 1 << 17  # its target is a private address that is not at home
FORGEABLE = 1 << 31  # its record came in a datagram, which anybody could have sent
JOINED = 1 << 32  # it was joined from records, which are events of their own
LONE_SYN = 1 << 33  # its record, or the sample of its connection, has nothing but SYNs
CLOSES, FRAGMENT = 1 << 34, 1 << 35  # its record has a FIN, or a later part of a datagram
BROADCAST = 1 << 41  # an end of it is no single host, so it was never `UNICAST`
FLAGLESS = 1 << 36  # its record is of TCP, and does not tell a SYN from an ACK
# The engine's steps add these.
REPEAT = 1 << 18  # another sensor has reported it
ONE_WAY = 1 << 19
STRAY = 1 << 20  # hardly any other event has a time like its own
RECOGNISED = 1 << 21  # the model is confident that it is a botnet's
MODEL_SUSPECTS = 1 << 37  # a model suspects it, and its source is within the allowance for that
LISTED = 1 << 22
NEWLY_USED = 1 << 23  # its source first used this service within the last day
BACKGROUND = 1 << 24  # it is a part of the Internet's constant scanning
OUTAGE = 1 << 25  # the site's own link was down
FLOODING = 1 << 26  # its source alone comes near to a flood
NEW_CALL = 1 << 28  # no other flow of its conversation began within a second of it
ANSWERED_BEFORE = 1 << 29  # its target has answered its source on this port
REAL = 1 << 30  # its source has been answered or has had several flows, so it is hardly a forged one
SUSPECT = 1 << 27  # a use that was part of a finding, or an action that counts towards one
TIED = 1 << 40  # an action whose target is its server's address
ORDINARY_CLIENT = 1 << 44  # hosts here have reached known names with its TLS fingerprint
ROUTINE = 1 << 45  # its timing says nothing, since it is housekeeping or a mail server's delivery
MANY_CALLS, REGULAR = 1 << 46, 1 << 47  # its conversation has enough calls for a rhythm, and has one

EVENT = np.dtype(
    [
        ("start", "f8"),  # Unix time
        ("end", "f8"),
        ("source", "i8"),  # the keys of the hosts at its ends
        ("target", "i8"),
        ("top", "i8"),  # the high and the low half of the target's address
        ("bottom", "i8"),
        ("source_top", "i8"),  # the same for the source's address
        ("source_bottom", "i8"),
        ("network", "i8"),  # an outside target's /24 or /48, or a home target itself
        ("peer", "i8"),  # whom the source deals with: a name, a domain, or else the target
        ("name", "i8"),  # the whole name that was used, or zero
        ("domain", "i8"),  # that name's registered domain
        ("conversation", "i8"),  # the source, target, port and protocol together
        ("flags", "i8"),
        ("previous", "f8"),  # when the service last answered the source
        ("sent", "f4"),  # bytes, or NaN. For a lookup, the characters before its domain.
        ("received", "f4"),  # for a lookup, the addresses that it gave
        ("packets_sent", "f4"),
        ("packets_received", "f4"),
        ("served", "f4"),  # the source's work for others that could explain this event
        ("watched", "f4"),  # seconds since its timeline began
        ("watched_in_all", "f4"),  # seconds since the earliest timeline began
        ("row", "i4"),  # its place in its batch
        ("source_prefix", "u4"),  # a key of its /24 or /48, whose high three bytes are that of its /16 or /40
        ("target_prefix", "u4"),
        ("sampling", "u4"),  # its sensor saw one packet in this many
        ("signs", "u4"),  # see `fedids.detection.peers.signs`
        ("client", "u4"),  # its TLS fingerprint, or zero
        ("sensor", "u4"),
        ("timeline", "u4"),
        ("owner", "u4"),  # whose share of memory its summaries take
        ("src_port", "i4"),  # or -1
        ("dst_port", "i4"),
        ("protocol", "i2"),
        ("claimed", "u2"),  # a bit for each family that has counted it in an incident
        ("kind", "u1"),
        ("roles", "u1"),  # the source's roles
    ],
    align=True,
)

_MAPPED = np.uint64(IPV4 >> 32)
# Forged packets, however many, get only SYN-ACKs back: at most this many, of at most these sizes.
_SYN_ACKS, _SYN_ACK_BYTES, _SYN_ACK_BYTES_IPV6 = 6, 80, 100
# A TCP packet that has only its headers has at most this many bytes.
BARE_PACKET = 100
# A client repeats its SYN at most this often.
MOST_SYNS = 10
# A sampled flow with fewer packets than this may be any part of any connection.
_FEW_SAMPLES = 3
_MEASURES = ("duration", "src_bytes", "dst_bytes", "src_packets", "dst_packets", "sampling_rate")


def sensor_key(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace"))


def events_of(table: pl.DataFrame, home: Home, sensor: str, flags: int = 0) -> np.ndarray:
    """Return an event for each flow, with these flags besides its own. A flow without a time is dated now."""
    names = set(table.columns)

    def column(name: str, kind: type[pl.DataType]) -> pl.Series:
        if name not in names:
            return pl.repeat(None, table.height, dtype=kind, eager=True)
        return table[name] if table[name].dtype == kind else table[name].cast(kind)

    def filled(values: pl.Series, default: int) -> np.ndarray:
        return read_only(values.fill_null(default) if values.has_nulls() else values)

    source, target = column("src_ip", pl.String), column("dst_ip", pl.String)
    start, state = column("start", pl.Int64), column("state", pl.String)
    measures = [column(name, pl.Float64) for name in _MEASURES]
    if "sent_bytes" in names:
        measures[1] = column("sent_bytes", pl.Float64)
    failed = (state == FAILED_STATES[0]) | (state == FAILED_STATES[1])
    if failed.has_nulls() and not flags & JOINED:  # a joined flow lacks its state only if it was sampled
        failed = failed.fill_null(measures[4] == 0)
    events = np.empty(table.height, EVENT)
    _fill(
        events,
        np.zeros(1, EVENT),
        filled(start, time.time_ns() // 1000),
        (*address_keys(source), *address_keys(target)),
        tuple(filled(column(name, pl.Int32), -1) for name in ("src_port", "dst_port", "protocol")),
        tuple(map(read_only, measures)),
        tuple(
            filled(column_of_bools.cast(pl.Int8), -1)
            for column_of_bools in (failed, column("syn", pl.Boolean))
        ),
        (home.bounds, home.broadcasts, NEVER_ROUTED.bounds, NOT_UNICAST.bounds),
        ports.PORTS,
        flags | PLACED,
        sensor_key(sensor),
    )
    for needed in (start, source, target):
        if needed.has_nulls():
            events["flags"][needed.is_null().to_numpy()] &= ~PLACED
    if "sensor" in names and (named := column("sensor", pl.String)).count():
        keys = {name: sensor_key(name) for name in named.drop_nulls().unique()}
        events["sensor"] = named.replace_strict(keys, default=sensor_key(sensor), return_dtype=pl.UInt32)
    return events


@inlined
def is_inbound(event: Record) -> bool:
    return bool(event.flags & (FROM_HOME | TO_HOME) == TO_HOME)


@inlined
def is_internal(event: Record) -> bool:
    return bool(event.flags & (FROM_HOME | TO_HOME) == FROM_HOME | TO_HOME)


@inlined
def is_outbound(event: Record) -> bool:
    """Tell whether the target is outside.

    Traffic between two outside addresses counts too, since its findings show that --home lacks a network.
    """
    return not event.flags & TO_HOME


@inlined
def is_tcp(event: Record) -> bool:
    """Tell whether the event is of TCP. One without a protocol is taken for TCP."""
    return bool(event.protocol == TCP or event.protocol < 0)


@inlined
def is_icmp(event: Record) -> bool:
    return bool(event.protocol == ICMP or event.protocol == ICMPV6)


@inlined
def is_half_open(event: Record) -> bool:
    """Tell whether a TCP source sent too little for a handshake and a request, as a forged one does."""
    return is_tcp(event) and bool(event.packets_sent <= 2 or event.flags & LONE_SYN)


@inlined
def has_bare_packets(event: Record) -> bool:
    return not event.sent > BARE_PACKET * event.packets_sent


@inlined
def samples_sent(event: Record) -> float:
    """Return how many of the source's packets the sensor really saw."""
    return float(known(event.packets_sent) / event.sampling)


@inlined
def is_barely_sampled(event: Record) -> bool:
    """Tell whether sampling has left too little of a flow to show when it began, or how large it was."""
    seen = known(event.packets_sent) + known(event.packets_received)
    return bool(event.sampling > 1 and seen < _FEW_SAMPLES * event.sampling)


@inlined
def service_port(event: Record) -> int:
    """Return the port and the protocol as one number."""
    return int(max(event.dst_port, 0) * 256 + max(event.protocol, 0))


@inlined
def give_keys(event: Record, source: int, target: int) -> None:
    """Replace the keys of the event's ends, and those made from them. Only a home target's may change."""
    if event.peer == event.target:
        event.peer = target
    if event.flags & TO_HOME:
        event.network = target
    moved = np.uint64(source - event.source) * GOLDEN + np.uint64(target - event.target)
    event.conversation = np.uint64(event.conversation) + moved * GOLDEN
    event.source, event.target = source, target


@inlined
def target_in(bounds: Any, event: Record) -> bool:
    """Tell whether the event's target lies in one of the ranges of `Networks.bounds`."""
    top = np.uint64(event.top)
    return _holds(bounds, top, np.uint64(event.target) - top * GOLDEN)


@inlined
def known(figure: float) -> float:
    """Return the figure, or zero if the log lacks it."""
    return figure if figure > 0 else 0.0


@compiled
def _fill(
    events: Any,
    blank: Any,
    starts: Any,
    addresses: Any,
    numbers: Any,
    measures: Any,
    outcomes: Any,
    networks: Any,
    port_table: Any,
    common_flags: int,
    sensor: int,
) -> None:
    """Fill in `events` from the columns that `events_of` has prepared."""
    sources, source_tops, targets, target_tops = addresses
    failures, syns = outcomes  # each is -1 where the log does not tell
    home, broadcasts, never_routed, not_unicast = networks
    for row in range(len(events)):
        events[row] = blank[0]
        event, failed, answered = events[row], failures[row] == 1, failures[row] == 0
        event.sensor, event.sampling = sensor, min(measures[5][row], 1e9) if measures[5][row] > 1 else 1
        event.start = starts[row] / 1e6
        event.end = event.start + known(measures[0][row])
        event.sent, event.received = measures[1][row], measures[2][row]
        event.packets_sent, event.packets_received = measures[3][row], measures[4][row]
        event.src_port, event.dst_port, event.protocol = numbers[0][row], numbers[1][row], numbers[2][row]
        source, source_top, target, top = sources[row], source_tops[row], targets[row], target_tops[row]
        source_bottom, bottom = source - source_top * GOLDEN, target - top * GOLDEN
        event.source, event.target, event.peer, event.top = source, target, target, top
        event.bottom, event.source_top, event.source_bottom = bottom, source_top, source_bottom
        event.conversation = (source * GOLDEN + target) * GOLDEN + np.uint64(service_port(event))

        event.source_prefix, event.target_prefix = _prefix(source_top, source_bottom), _prefix(top, bottom)

        flags = common_flags
        if event.sampling > 1:
            # The reply may just not have been sampled. But a client goes on past its SYN only if one came.
            replied, sent = event.packets_received > 0, event.packets_sent
            opens = syns[row] == 1 and sent <= _FEW_SAMPLES * event.sampling and has_bare_packets(event)
            flags |= LONE_SYN * (opens and not replied)
            failed &= replied
            answered = not failed and (replied or (event.protocol == TCP and syns[row] >= 0 and not opens))
        if (event.sampling > 1 or (flags & JOINED and failures[row] < 0)) and not event.packets_received > 0:
            event.received = event.packets_received = np.nan
        flags |= FAILED * failed | ANSWERED * answered
        flags |= FROM_HOME * _holds(home, source_top, source_bottom)
        unicast = not (_holds(not_unicast, source_top, source_bottom) or _holds(not_unicast, top, bottom))
        # The site's subnets are not known, but nobody answers from a broadcast address or opens TCP to one.
        like_a_broadcast = top == 0 and bottom & np.uint64(255) == 255 and not is_tcp(event)
        if _holds(home, top, bottom):
            flags |= TO_HOME
            event.network = target
            if like_a_broadcast:
                unicast &= answered and not _holds(broadcasts, top, bottom)
        else:
            flags |= UNROUTED * _holds(never_routed, top, bottom)
            unicast &= not (flags & UNROUTED and like_a_broadcast and not answered)
            event.network = bottom >> np.uint64(8) if top == 0 else top >> np.uint64(16) << np.uint64(16)
        event.flags = (
            flags | (UNICAST if unicast else BROADCAST) | _port_flags(event, syns[row] == 1, port_table)
        )
        event.signs = MIDSTREAM * (syns[row] == 0)
        if event.protocol == TCP and answered and not event.packets_sent < 4:
            replies = event.packets_received if event.packets_received >= 0 else _SYN_ACKS
            most = _SYN_ACK_BYTES if top == 0 and bottom >> np.uint64(32) == _MAPPED else _SYN_ACK_BYTES_IPV6
            event.flags |= COMPLETED * (event.received > most * replies)


@inlined
def _prefix(top: Any, bottom: Any) -> Any:
    """Return a key of an address's /24 or /48, whose high three bytes are a key of its /16 or /40."""
    if top == 0:
        return bottom >> np.uint64(8) & np.uint64(0xFFFFFF)
    wide = (top >> np.uint64(24)) * GOLDEN >> np.uint64(40) | np.uint64(1 << 23)
    return wide << np.uint64(8) | top >> np.uint64(16) & np.uint64(255)


@inlined
def _port_flags(event: Record, syn: bool, port_table: Any) -> int:
    if is_icmp(event):
        # ICMP's type stands in the source port. Its other types are errors and replies.
        return REQUEST if event.src_port in (-1, 8, 13, 15, 17, 128) else 0
    if not (is_tcp(event) or event.protocol == UDP):
        return 0
    # A flow without a port is taken for web traffic.
    number = event.dst_port & 0xFFFF if event.dst_port >= 0 else 443
    port = port_table[int(event.protocol == UDP), number]
    flags = int(port.uses)
    if port.housekeeping_bytes and not event.sent > port.housekeeping_bytes * event.packets_sent:
        flags = HOUSEKEEPING
    # A sensor that missed a connection's start takes the server's next packet for the start of another.
    if syn or not (0 <= event.src_port < ports.HIGH <= number):
        flags |= REQUEST
    return flags


@inlined
def _holds(bounds: Any, top: Any, bottom: Any) -> bool:
    """Tell whether an address lies in one of the ranges of `Networks.bounds`."""
    low, high = 0, len(bounds)
    while low < high:
        middle = (low + high) >> 1
        if bounds[middle, 0] < top or (bounds[middle, 0] == top and bounds[middle, 1] <= bottom):
            low = middle + 1
        else:
            high = middle
    return low > 0 and (
        top < bounds[low - 1, 2] or (top == bounds[low - 1, 2] and bottom <= bounds[low - 1, 3])
    )

"""A rotation: a host makes the same regular call to several outside servers in turn."""

import math
from typing import Any

import numpy as np

from fedids.core.compiled import inlined, subroutine
from fedids.core.text import counted
from fedids.detection import limits
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.peers import signs
from fedids.detection.state import conversations, marks, parts
from fedids.detection.state.conversations import EARLY_CALLS, RING_CALLS
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, find, key_of, mix, renewed
from fedids.detection.state.tables.windows import Windows

KIND = marks.kind(topics.ROTATION, "botnet", marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY)
# Servers whose calls differ in size by less than this factor get the same call.
_SIZE_STEP = round(conversations.STEPS * math.log2(1.12))
_USUAL_SIZE, _ONE_PORT = 6, 7


@inlined
def observe(windows: Windows, rings: Table, conversation: Record, event: Record, scratch: Any) -> None:
    """Pool a call with its host's calls of the same size to other networks, and mark it if those
    are regular.
    """
    thresholds = windows.thresholds
    if event.signs & signs.WELL_KNOWN or not event.flags & events.NEW_CALL:
        return
    if conversation.last - conversation.first < thresholds.beacon_span / 2:
        return
    # A long conversation that has joined no rotation so far is tried only now and then.
    if (
        not conversation.rotating
        and conversation.calls > 2 * EARLY_CALLS
        and conversation.calls % EARLY_CALLS
    ):
        return
    size, known_calls = np.int64(conversation.sizes[0]), min(conversation.calls, EARLY_CALLS)
    alike = 0
    for place in range(known_calls):
        alike += rhythm.is_same_size(thresholds, float(conversation.sizes[place]), float(size))
    if size <= 0 or alike < thresholds.same_share * known_calls:
        return
    key = _ring_key(rings, event, size)
    if find(rings, key, event.end).calls == 0 and not _has_other_network(windows, event, size):
        return
    ring = renewed(rings, key, event, limits.CALLS_LAST)
    if ring.calls == 0:
        ring.figures[_USUAL_SIZE], ring.figures[_ONE_PORT] = size, not event.flags & ports.UNUSUAL
    # The high byte tells the network, and both tell the server.
    peer = mix(_network_of(event), 0) & 0xFF00 | event.peer & 0xFF
    conversations.add_calls(ring, conversation, 1 if conversation.rotating else known_calls, peer)
    if not conversation.rotating and conversation.counted:
        ring.claimed += known_calls - 1
    conversation.rotating = True
    rhythm.note_duration(ring, event)
    about = rhythm.about_peer(thresholds, event, event.start - ring.base)
    was_timer = ring.figures[rhythm.TIMER] > 0
    if ring.calls >= ring.due:
        _measure(thresholds, ring, about, scratch)
    # Several timers out of step make gaps that look like no timer's, so one that was seen stands.
    if conversation.timer or was_timer:
        ring.figures[rhythm.TIMER] = True
    found = rhythm.current_parts(thresholds, ring, about)
    # A timer that meets several addresses has most likely asked a load balancer.
    if found and not ring.figures[rhythm.TIMER]:
        found |= parts.ROTATION
    if rhythm.report(windows, KIND, ring, event, found):
        conversation.counted = conversation.flows


@inlined
def _network_of(event: Record) -> int:
    """Return the key of the event's domain or network.

    One domain is one server, at however many addresses.
    """
    return int(event.domain or event.network)


@inlined
def _key(event: Record, band: int) -> int:
    """Return the key of the host's calls in one band of sizes, to this port or to any unusual one."""
    port = event.protocol if event.flags & ports.UNUSUAL else events.service_port(event)
    return key_of(event, topics.ROTATION, mix(mix(event.source, port), band))


@inlined
def _has_other_network(windows: Windows, event: Record, size: Any) -> bool:
    """Tell whether another network gets calls of this size too. Most have only one, and need no ring."""
    own = size // _SIZE_STEP
    for band in (own, own - 1, own + 1):
        other = find(windows.members, _key(event, band), event.end)
        if other.expires != 0 and other.bucket != _network_of(event):
            return True
    renewed(windows.members, _key(event, own), event, limits.CALLS_LAST).bucket = _network_of(event)
    return False


@inlined
def _ring_key(rings: Table, event: Record, size: Any) -> int:
    """Return the key of the ring for calls of about this size."""
    own = size // _SIZE_STEP
    for band in (own, own - 1, own + 1):
        key = _key(event, band)
        if abs(find(rings, key, event.end).figures[_USUAL_SIZE] - size) <= _SIZE_STEP:
            return key
    return _key(event, own)


@subroutine
def _measure(thresholds: Record, ring: Record, about: int, scratch: Any) -> None:
    """Look for a rhythm in the ring if its calls are spread over enough networks, and count its servers."""
    count, peers = min(ring.calls, RING_CALLS), ring.entries[:, 1]
    by_network, networks, most = scratch[0], 0, 0.0
    by_network[:] = 0
    for call in range(count):
        network = peers[call] >> 8 & 0xFF
        networks += by_network[network] == 0
        by_network[network] += 1
        most = max(most, by_network[network])
    # With one network far ahead of the others, this is a plain beacon.
    if (
        networks < thresholds.rotation_servers
        or most > thresholds.rotation_share * count
        or ring.calls < 3 * networks
    ):
        ring.figures[rhythm.CALL_SHARE], ring.due = 0, ring.calls + min(1 + ring.calls // 8, RING_CALLS // 4)
    # Several ordinary pollers out of step make a loose rhythm too.
    elif rhythm.measure(thresholds, ring, about, about & signs.UNFAMILIAR != 0, scratch):
        ring.figures[rhythm.SERVERS] = 0
        for call in range(count):
            earlier = 0
            for other in range(call):
                earlier += peers[other] & 0xFFFF == peers[call] & 0xFFFF
            ring.figures[rhythm.SERVERS] += earlier == 0


def describe(facts: Facts) -> Description:
    servers = round(facts.figures[rhythm.SERVERS])
    text = (
        f"{counted(facts.flows, 'call')} in {facts.span}, {rhythm.in_words(facts)}, "
        f"to {servers} servers in turn, such as {facts.service}"
    )
    port = facts.port if facts.figures[_ONE_PORT] else None
    return Description(text, port=port, numbers={**rhythm.numbers(facts), "servers": servers})


BEHAVIOUR = Behaviour(
    "rotation", "Calls to servers in rotation", KIND, describe, shared=(), size=rhythm.PERIOD
)

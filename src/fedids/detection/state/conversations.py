"""A conversation is a host's outbound connections to one peer and service.

Flows that begin within a second of each other count as one *call*, and a beacon's rhythm is that of its
calls. Most conversations end after a flow or two, so each gets only a small row. One that goes on also gets a
*ring*, which holds the times and sizes of its latest calls.
"""

import math

import numpy as np

from fedids.core.compiled import inlined, subroutine
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record, known
from fedids.detection.peers import signs
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, entry, find, key_of, mix, move, record, renewed
from fedids.detection.state.tables.windows import FIGURES

EARLY_CALLS, RING_CALLS = 6, 64
CONVERSATION = record(
    ("first", "f8"),
    ("last", "f8"),  # the latest start
    ("flows", "i4"),
    ("counted", "i4"),  # those of its flows that a botnet incident has counted
    ("failed", "i4"),
    ("calls", "i4"),
    ("sent", "f4"),
    ("received", "f4"),
    ("signs", "u4"),  # the signs that hold for all its flows once one has shown them
    ("steps", "i4"),  # the parts of a chain that it has shown
    ("name", "u1"),  # a hash of its latest call's name
    ("renamed", "u1"),  # a bit for each of its latest calls whose name was not that of the one before
    ("times", "f4", EARLY_CALLS),  # of its latest calls, in seconds before `last`, the latest first
    ("sizes", "u2", EARLY_CALLS),  # what the largest flow of each sent, as a `size_code`
    ("rushed", "u1"),  # how many flows in a row have come as fast as a flood's
    ("recognised", "?"),  # the model was confident that one of its flows is a botnet's
    ("timer", "?"),  # its calls have kept to a timer
    ("rotating", "?"),  # its calls are among those that are tried for a rotation
)
RING = record(
    ("base", "f8"),
    ("finding", "i8"),  # the key of its finding, if that began under another key of the ring
    ("calls", "i4"),  # the number of calls that were ever added
    ("flows", "i4"),
    ("due", "i4"),  # the number of calls at which the rhythm is next measured
    ("fitted", "i4"),  # the number of calls at which a rhythm last fitted
    ("calls_before", "i4"),  # the calls before the rhythm began
    ("flows_before", "i4"),
    ("covered", "i4"),  # the number of flows at its last mark
    ("claimed", "i4"),  # the flows since then that another finding has counted
    ("lasting", "f4"),  # about how long a call takes
    ("since", "f8"),
    ("until", "f8"),
    ("resumed", "f8"),  # the start of the first flow after its last mark
    ("strength", "f4"),
    ("parts", "i4"),
    ("errors", "f4"),  # the standard errors that its rhythm had to show when it began
    ("figures", "f4", FIGURES),
    ("entries", "i4", (RING_CALLS, 2)),  # each call's time in ticks from `base`, and its size code and peer
)
TICKS = 16.0
# A size code is a logarithm, with this many steps for each doubling.
STEPS = 1024
_RUSHED = 2.0
# A resumed TLS session shows no certificate, and a program is downloaded only once.
_LASTING = signs.SELF_SIGNED | signs.PROGRAM | signs.BARE
BOTNET = marks.FAMILIES.index("botnet")


@inlined
def size_code(size: float) -> int:
    """Encode a size in bytes as its logarithm, in 15 bits. Zero stands for none, and the top is 4 GB."""
    return min(int(math.log2(np.float32(size)) * STEPS + 0.5), 0x7FFF) if size >= 1 else 0


@inlined
def subject_of(event: Record) -> int:
    """Hash the event's source, peer and service into one number."""
    if event.peer == event.target:
        return int(event.conversation)
    return mix(mix(event.source, event.peer), events.service_port(event) * 2 + (event.kind == events.LOOKUP))


@inlined
def conversation_key(event: Record) -> int:
    return key_of(event, topics.ONLY, subject_of(event))


@subroutine
def take_over(conversations: Table, rings: Table, event: Record) -> None:
    """Move a conversation from its address to its name, which may become known only after its first calls."""
    by_address, by_name = key_of(event, topics.ONLY, event.conversation), conversation_key(event)
    if find(conversations, by_address, event.end).expires != 0:
        move(conversations, by_address, by_name, event)
        if find(rings, by_address, event.end).expires != 0:
            ring = move(rings, by_address, by_name, event)
            ring.finding = ring.finding or by_address


@inlined
def observe(conversations: Table, event: Record) -> Record:
    """Add the event to its conversation, and return that. Flag the event if it begins a new call."""
    conversation = entry(conversations, conversation_key(event), event, event.end)
    gap = event.start - conversation.last
    begins = conversation.flows == 0 or abs(gap) >= 1
    # Flows to a doubtful peer that never pause for a second are many calls, and not one long one.
    begins |= event.signs & (signs.UNFAMILIAR | signs.BARE) != 0 and gap + conversation.times[0] >= 1
    if conversation.flows == 0:
        conversation.first, conversation.last, gap = event.start, event.start, 0.0
    if begins:
        for place in range(EARLY_CALLS - 1, 0, -1):
            conversation.times[place] = conversation.times[place - 1]
            conversation.sizes[place] = conversation.sizes[place - 1]
        conversation.sizes[0] = 0
        conversation.calls += 1
    if gap > 0:
        conversation.last = event.start
        for place in range(EARLY_CALLS):
            conversation.times[place] += gap
    if begins:
        conversation.times[0] = conversation.last - event.start
    conversation.sizes[0] = max(conversation.sizes[0], size_code(event.sent))
    conversation.rushed = min(conversation.rushed + 1, 255) if -limits.MINUTE < gap < _RUSHED else 1
    conversation.first = min(conversation.first, event.start)
    event.flags |= events.ANSWERED_BEFORE * (conversation.failed < conversation.flows)
    conversation.flows += 1
    conversation.counted += marks.is_claimed(event, BOTNET)
    conversation.failed += event.flags & events.FAILED != 0
    conversation.sent += known(event.sent)
    conversation.received += known(event.received)
    lasts = limits.CALLS_LAST if conversation.calls > 1 else limits.ONE_CALL_LASTS
    conversation.expires = max(conversation.expires, event.end + lasts)
    event.flags |= events.NEW_CALL * begins
    if event.signs | conversation.signs:
        _share_signs(conversation, event)
    return conversation


@inlined
def _share_signs(conversation: Record, event: Record) -> None:
    if event.flags & events.NEW_CALL:
        name = event.name & 255
        conversation.renamed = conversation.renamed << 1 | (
            conversation.calls > 1 and name != conversation.name
        )
        conversation.name = name
    conversation.signs |= event.signs & _LASTING
    event.signs |= conversation.signs | signs.MANY_NAMES * (conversation.renamed & 15 == 15)


@inlined
def ring_of(rings: Table, conversation: Record, event: Record) -> Record:
    """Add the event to its conversation's ring, and return the ring. Use this from the sixth call on."""
    ring = renewed(rings, conversation_key(event), event, limits.CALLS_LAST)
    if ring.calls == 0:
        add_calls(ring, conversation, EARLY_CALLS, 0)
    elif event.flags & events.NEW_CALL:
        add_calls(ring, conversation, 1, 0)
    else:
        ring.flows += 1
        ring.entries[(ring.calls - 1) % RING_CALLS, 1] = np.int64(conversation.sizes[0]) << 16
    return ring


@inlined
def add_call(ring: Record, time: float, size: int, peer: int) -> None:
    if time - ring.base > 1e8:  # the ticks would soon overflow
        ring.base += 5e7
        for place in range(RING_CALLS):
            ring.entries[place, 0] -= int(5e7 * TICKS)
    place = ring.calls % RING_CALLS
    ring.entries[place, 0], ring.entries[place, 1] = (time - ring.base) * TICKS, np.int64(size) << 16 | peer
    ring.calls += 1


@inlined
def add_calls(ring: Record, conversation: Record, count: int, peer: int) -> None:
    """Add the conversation's latest `count` calls to a ring, with their share of its flows."""
    if ring.calls == 0:
        ring.base = conversation.first if count == conversation.calls else conversation.last
    for place in range(count - 1, -1, -1):
        add_call(ring, conversation.last - conversation.times[place], conversation.sizes[place], peer)
    ring.flows += max(conversation.flows * count // conversation.calls, 1) if count > 1 else 1


@inlined
def count_once(conversation: Record, mark: Record) -> None:
    """Set how many of a mark's flows are new to its incident. Several behaviours may cover the same ones."""
    if mark.flows > 1:
        mark.fresh = min(mark.flows, conversation.flows - conversation.counted)
    conversation.counted = min(conversation.counted + mark.fresh, conversation.flows)

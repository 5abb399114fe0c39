"""A host that calls one outside service by the clock."""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours import rhythm
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.state import conversations, marks, topics
from fedids.detection.state.conversations import EARLY_CALLS, RING_CALLS
from fedids.detection.state.tables import Table, renewed
from fedids.detection.state.windows import Windows

KIND = marks.kind(topics.BEACON, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY)


@inlined
def observe(windows: Windows, rings: Table, conversation: Record, event: Record, scratch: Any) -> None:
    if conversation.calls < EARLY_CALLS:
        return
    ring = renewed(rings, conversations.conversation_key(event), event, limits.CALLS_LAST)
    if ring.calls == 0:
        conversations.add_calls(ring, conversation, EARLY_CALLS, 0)
        ring.due = limits.BEACON_CALLS
    elif event.flags & events.NEW_CALL:
        conversations.add_calls(ring, conversation, 1, 0)
    else:
        ring.flows += 1
        ring.entries[(ring.calls - 1) % RING_CALLS, 1] = np.int64(conversation.sizes[0]) << 16
    # TCP calls that all fail are a behaviour of their own.
    if events.is_tcp(event) and conversation.failed == conversation.flows:
        return
    strength = 0.0
    if event.flags & events.NEW_CALL:
        rhythm.note_duration(ring, event)
        unusual = rhythm.is_unusual(event, conversation.last - conversation.first)
        if ring.calls >= ring.due:
            conversation.timer |= rhythm.measure(ring, unusual, scratch) and ring.figures[rhythm.TIMER] > 0
        strength = rhythm.current_strength(ring, unusual)
        # Monitors ping by a timer, and carry nothing.
        if (
            events.is_icmp(event)
            and ring.figures[rhythm.TIMER]
            and not event.sent > limits.PING_BYTES * event.packets_sent
        ):
            strength = min(strength, limits.LEAST_STRENGTH)
    if rhythm.report(windows, KIND, ring, event, strength):
        conversations.count_once(conversation, marks.latest_mark(windows))


def describe(facts: Facts) -> Description:
    text = f"{facts.calls}, {rhythm.in_words(facts)}"
    return Description(text, facts.dst_ip, facts.port, numbers=rhythm.numbers(facts))


BEHAVIOUR = Behaviour("beacon", "Beacon", KIND, describe)

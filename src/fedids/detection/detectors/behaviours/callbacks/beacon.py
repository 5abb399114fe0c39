"""A beacon: a host connects to one outside service at regular intervals."""

from typing import Any

from fedids.core.compiled import inlined
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.peers import signs
from fedids.detection.state import conversations, marks, parts
from fedids.detection.state.conversations import EARLY_CALLS
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table
from fedids.detection.state.tables.windows import Windows

KIND = marks.kind(topics.BEACON, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY)


@inlined
def observe(windows: Windows, rings: Table, conversation: Record, event: Record, scratch: Any) -> None:
    """Add a flow to its conversation's ring, measure the rhythm when that is due, and mark a beacon."""
    thresholds = windows.thresholds
    if conversation.calls < EARLY_CALLS:
        return
    ring, found = conversations.ring_of(rings, conversation, event), 0
    # TCP calls that all fail are a behaviour of their own.
    if events.is_tcp(event) and conversation.failed == conversation.flows:
        return
    if event.flags & events.NEW_CALL:
        rhythm.note_duration(ring, event)
        seconds = conversation.last - conversation.first
        about = rhythm.about_peer(thresholds, event, seconds)
        # A player fetches its parts by the clock too.
        if conversation.received > max(
            thresholds.stream_rate * seconds, thresholds.stream_part * conversation.flows
        ):
            about &= ~(signs.UNFAMILIAR | signs.BARE)
        if ring.calls >= ring.due:
            conversation.timer |= (
                rhythm.measure(thresholds, ring, about, True, scratch) and ring.figures[rhythm.TIMER] > 0
            )
        found = rhythm.current_parts(thresholds, ring, about)
        if not found and about & (signs.UNFAMILIAR | signs.BARE):
            found = rhythm.burst_parts(thresholds, ring, about, scratch)
        # Monitors ping by a timer, and carry nothing.
        small = events.is_icmp(event) and not event.sent > thresholds.ping_bytes * event.packets_sent
        if small and ring.figures[rhythm.TIMER]:
            found &= parts.REGULAR | parts.SAME_SIZE
    if rhythm.report(windows, KIND, ring, event, found):
        conversations.count_once(conversation, marks.latest_mark(windows))


def describe(facts: Facts) -> Description:
    text = f"{facts.calls}, {rhythm.in_words(facts)}"
    return Description(text, facts.peer, facts.port, numbers=rhythm.numbers(facts))


BEHAVIOUR = Behaviour("beacon", "Beacon", KIND, describe, size=rhythm.PERIOD)

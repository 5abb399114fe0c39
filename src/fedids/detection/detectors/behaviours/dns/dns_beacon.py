"""A DNS beacon: a host regularly looks up an unknown domain and never connects, so the lookup is the call."""

from typing import Any

from fedids.core.compiled import inlined
from fedids.core.text import counted
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.peers import signs
from fedids.detection.state import conversations, marks, parts, roles
from fedids.detection.state.conversations import EARLY_CALLS
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table
from fedids.detection.state.tables.windows import Windows

KIND = marks.kind(topics.DNS_BEACON, "botnet", marks.NO_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY)


@inlined
def observe(windows: Windows, table: Table, rings: Table, event: Record, scratch: Any) -> None:
    if event.signs & (signs.UNKNOWN | signs.HOSTED) != signs.UNKNOWN:
        return
    if event.signs & (signs.IN_USE | signs.ASKS_FOR_DATA) == signs.IN_USE:
        return
    if event.served or event.roles & (roles.RESOLVER | roles.MAIL_SERVER):
        return
    conversation = conversations.observe(table, event)
    if conversation.calls < EARLY_CALLS:
        return
    thresholds, ring, found = windows.thresholds, conversations.ring_of(rings, conversation, event), 0
    if event.flags & events.NEW_CALL:
        if ring.calls >= ring.due:
            rhythm.measure(thresholds, ring, rhythm.ORDINARY, True, scratch)
        shown = rhythm.current_parts(thresholds, ring, event.signs & signs.UNKNOWN)
        carries = event.signs & (signs.MANY_NAMES | signs.ASKS_FOR_DATA) != 0
        # A client keeps asking for a name that has no address, as happens under a search suffix.
        if shown & parts.UNKNOWN_NAME and (carries or event.received > 0):
            found = (
                shown & (parts.REGULAR | parts.UNKNOWN_NAME | parts.MANY_CALLS) | parts.CARRIES_DATA * carries
            )
    rhythm.report(windows, KIND, ring, event, found)


def describe(facts: Facts) -> Description:
    period = facts.figures[rhythm.PERIOD]
    text = f"{counted(facts.flows, 'DNS lookup')} under {facts.domain} in {facts.span}"
    return Description(
        f"{text}, every {wording.span(period)}, such as {(facts.name or '')[:100]}",
        name=facts.domain,
        numbers={"period_seconds": round(period, 1)},
    )


BEHAVIOUR = Behaviour(
    "dns-beacon", "DNS beacon", KIND, describe, ("source", "dst_port"), teachable=False, size=rhythm.PERIOD
)

"""A large upload: a host sends an outside peer far more than it gets back."""

from fedids.core.compiled import inlined
from fedids.core.text import counted
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.long_connection import count_connection_once
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.state import conversations, marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add, sum_of

KIND = marks.kind(
    topics.UPLOAD, "infiltration", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
)
_SENT, _RECEIVED = range(2)
# A conversation gets a summary of its bytes only from this share of the least upload on.
_WORTH_COUNTING = 0.01
# Packets of fewer bytes than this only acknowledge what comes the other way.
_LEAST_PACKET = 300
_UNSEEN = -1.0


@inlined
def _strength_of(thresholds: Record, sent: float) -> float:
    if sent >= thresholds.medium_upload:
        return 2.0 if sent >= thresholds.high_upload else 1.0
    if sent >= thresholds.low_upload:
        return 0.75 if 2 * sent >= thresholds.medium_upload else 0.5
    return 0.0


@inlined
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    """Count the event's bytes. `conversation` includes the event already, unless that is still open."""
    ongoing = event.flags & events.ONGOING != 0
    if conversation.sent + ongoing * known(event.sent) < _WORTH_COUNTING * windows.thresholds.low_upload:
        return
    # Where no reply is seen, full packets still show which way the data went.
    unseen = not event.received > 0
    if event.flags & events.FAILED and not events.is_tcp(event):
        return
    if unseen and event.sent < _LEAST_PACKET * event.packets_sent:
        return
    up = add(windows, key_of(event, topics.UPLOAD, conversations.subject_of(event)), event, DAY, 0.0)
    down = add(windows, key_of(event, topics.DOWNLOAD, conversations.subject_of(event)), event, DAY, 0.0)
    sent, received = known(event.sent), known(event.received)
    if not ongoing:  # an open connection is logged again, with all its bytes so far
        up.values[up.bucket % len(up.values)] += sent
        down.values[down.bucket % len(down.values)] += received
        sent = received = 0.0
    sent, received = sent + sum_of(up.values), received + sum_of(down.values)
    strength = (
        _strength_of(windows.thresholds, sent) if windows.thresholds.upload_ratio * received <= sent else 0.0
    )
    # A host that shares files gives each peer a part of one.
    if event.roles & roles.PEER_TO_PEER and event.dst_port >= ports.HIGH and strength < 1:
        strength = 0.0
    if strength:
        up.figures[_SENT], up.figures[_RECEIVED] = sent, _UNSEEN if unseen and not received else received
    elif ongoing:
        return
    if marks.mark_if_found(windows, KIND, up, event, strength, DAY) and (
        ongoing or event.end - event.start >= MINUTE
    ):
        count_connection_once(windows, marks.latest_mark(windows), event)


def describe(facts: Facts) -> Description:
    sent, received = facts.figures[:2]
    back = (
        ", and the sensor saw no reply" if received == _UNSEEN else f" and received {wording.size(received)}"
    )
    text = (
        f"sent {wording.size(sent)} to {facts.service}{back}, "
        f"in {counted(max(facts.flows, 1), 'connection')} over {wording.span(facts.lasted)}"
    )
    return Description(text, facts.peer, facts.port, numbers={"bytes": sent})


BEHAVIOUR = Behaviour("upload", "Large upload", KIND, describe, size=_SENT)

"""An ICMP tunnel carries data in echoes. An ordinary ping is small, and its reply is a copy of it."""

from fedids.core.compiled import inlined
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY
from fedids.detection.state import conversations, marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import BUCKETS, Windows, add, sum_of

KIND = marks.kind(topics.ICMP_TUNNEL, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE)
# The figures are the large packets, their bytes, and those of them whose replies had another size.
_PACKETS, _BYTES, _UNLIKE = range(3)


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count a finished flow of echo requests to the outside."""
    thresholds, replied = windows.thresholds, event.packets_received > 0
    request = known(event.sent) / event.packets_sent
    reply = known(event.received) / event.packets_received if replied else request
    if not max(request, reply) > thresholds.ping_bytes:
        return
    summary = add(
        windows, key_of(event, topics.ICMP_TUNNEL, conversations.subject_of(event)), event, DAY, 0.0
    )
    if sum_of(summary.values) == 0:
        summary.figures[:] = 0
    figures, packets = summary.figures, max(event.packets_sent, known(event.packets_received))
    summary.values[summary.bucket % BUCKETS] += known(event.sent) + known(event.received)
    figures[_PACKETS], figures[_BYTES] = figures[_PACKETS] + packets, sum_of(summary.values)
    figures[_UNLIKE] += packets * (abs(request - reply) > thresholds.same_size * max(request, reply))
    unlike = figures[_UNLIKE] >= max(thresholds.icmp_packets, figures[_PACKETS] / 2)
    marks.mark_if_found(
        windows,
        KIND,
        summary,
        event,
        1.25 if unlike else 0.5 * (figures[_BYTES] >= thresholds.icmp_bytes),
        DAY,
    )


def describe(facts: Facts) -> Description:
    packets, carried, unlike = facts.figures[:3]
    text = f"{packets:,.0f} large echoes to {facts.service} carried {wording.size(carried)}"
    if 2 * unlike >= packets:
        text += ", and their replies were no copies of them"
    return Description(text, facts.peer, numbers={"bytes": carried})


BEHAVIOUR = Behaviour("icmp-tunnel", "ICMP tunnel", KIND, describe, size=_BYTES)

"""Persistent calls: a host keeps opening connections to one outside service, and sampling hides
their rhythm.
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR
from fedids.detection.state import conversations, marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, period_of
from fedids.detection.state.tables.windows import Windows, add_distinct, sum_of

KIND = marks.kind(
    topics.SAMPLED_CALLS, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
)
_CONNECTIONS, _HOURS = range(2)
# Most conversations have no more sampled flows than this, and need no summary.
_UNCOUNTED = 2


@inlined
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    """Count a sampled flow. One connection may be sampled often, so the client's port tells them apart."""
    thresholds = windows.thresholds
    # UDP that the host never sent may be a reflector's.
    is_call = events.is_tcp(event) or (event.packets_sent > 0 and not events.is_icmp(event))
    if conversation.flows <= _UNCOUNTED or not is_call or event.flags & events.UNROUTED:
        return
    subject = conversations.subject_of(event)
    summary = add_distinct(windows, key_of(event, topics.SAMPLED_CALLS, subject), event.src_port, event, DAY)
    connections, figures, strength = sum_of(summary.values), summary.figures, 0.0
    if connections != figures[_CONNECTIONS]:
        hour = period_of(event.start, HOUR)
        hours = add_distinct(windows, key_of(event, topics.SAMPLED_HOURS, subject), hour, event, DAY)
        figures[_CONNECTIONS], figures[_HOURS] = connections, sum_of(hours.values)
    if figures[_HOURS] >= thresholds.sampled_hours and connections >= thresholds.sampled_calls:
        if rhythm.is_unusual(thresholds, event, conversation.last - conversation.first):
            strength = 1.0
        elif connections >= thresholds.many_calls:  # any poller looks like this
            strength = limits.LEAST_STRENGTH
    if marks.mark_if_found(windows, KIND, summary, event, strength, DAY):
        conversations.count_once(conversation, marks.latest_mark(windows))


def describe(facts: Facts) -> Description:
    connections, hours = map(round, facts.figures[:2])
    text = f"{connections:,} or more separate connections to {facts.service}, in {hours} different hours"
    return Description(text, facts.peer, facts.port, numbers={"connections": connections})


BEHAVIOUR = Behaviour("sampled-calls", "Persistent calls", KIND, describe)

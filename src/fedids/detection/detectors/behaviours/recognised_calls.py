"""A host whose calls to one outside service the model recognises as a botnet's.

A model errs on single flows all day, and most on services that it never met. So its word counts once it is
sure of most calls to one service, and is then weighed by what is ordinary here, as a beacon is.
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours import rhythm
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import MINUTE
from fedids.detection.state import conversations, marks, topics
from fedids.detection.state.tables import key_of, period_of
from fedids.detection.state.windows import Windows, add, sum_of

KIND = marks.kind(
    topics.RECOGNISED_CALLS, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
)
# The figures: the calls that the model is sure of and all calls, which both fade, and the minutes with one.
_SURE, _ALL, _MINUTES, _LATEST = range(4)
_MOST_CALLS = 1000


@inlined
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    thresholds = windows.thresholds
    sure = event.flags & events.RECOGNISED != 0
    conversation.recognised |= sure
    # Mail, chat and tunnel clients call alike everywhere, and a model may never have met them.
    if not (
        conversation.recognised
        and event.flags & events.FROM_HOME
        and event.flags & (ports.WEB | ports.UNUSUAL)
    ):
        return
    summary = add(
        windows,
        key_of(event, topics.RECOGNISED_CALLS, conversations.subject_of(event)),
        event,
        limits.CALLS_LAST,
        1.0 * sure,
    )
    figures = summary.figures
    if figures[_ALL] == 0:
        figures[_ALL] = min(conversation.flows, _MOST_CALLS) - 1
    elif figures[_ALL] >= _MOST_CALLS:
        figures[_SURE], figures[_ALL] = figures[_SURE] / 2, figures[_ALL] / 2
    figures[_SURE] += sure
    figures[_ALL] += 1
    if not sure:
        return
    minute = period_of(event.start, MINUTE) % 1_000_000
    figures[_MINUTES] += minute != figures[_LATEST]
    figures[_LATEST] = minute
    calls, share = sum_of(summary.values), figures[_SURE] / figures[_ALL]
    if event.flags & ports.UNUSUAL:  # calls to peers that have left look like a botnet's to any model
        counts = rhythm.is_unusual(thresholds, event, 0.0) and share >= thresholds.recognised_share
    else:  # a browser opens several connections at once, and its calls vary more than a bot's
        counts = figures[_MINUTES] >= thresholds.web_minutes and share >= thresholds.web_share
    strength = 0.0
    if counts and calls >= limits.FLOWS_TO_A_PEER:
        strength = thresholds.recognised_strength + (calls >= limits.MANY_FLOWS)
    if marks.conclude(windows, KIND, summary, event, strength, limits.CALLS_LAST):
        conversations.count_once(conversation, marks.latest_mark(windows))


def describe(facts: Facts) -> Description:
    calls = round(facts.flows * facts.figures[_ALL] / facts.figures[_SURE])
    text = (
        f"the model recognises {facts.flows:,} of {calls:,} calls to {facts.service} "
        f"in {facts.span} as a botnet's"
    )
    return Description(text, facts.peer, facts.port)


BEHAVIOUR = Behaviour("recognised-calls", "Botnet traffic", KIND, describe)

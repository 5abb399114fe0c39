"""A dead server: a host keeps trying an outside service that never answers, as malware does after
a takedown.
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.state import conversations, marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, period_of, renewed
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of

KIND = marks.kind(topics.DEAD_SERVER, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY)
_PERIOD = 10 * MINUTE
# The window counts failing periods. The figures are:
# - the latest period, its calls, its failures, and whether it has been counted as failing;
# - fading counts of the periods with calls, and of the failing ones;
# - the failures in all.
_LATEST, _CALLS, _FAILURES, _COUNTED, _TRIED, _FAILING, _ALL_FAILURES = range(7)
_FADING = 0.99


@inlined
def watch_link(windows: Windows, event: Record) -> None:
    """Flag a failure as an outage of the site's own link, if several hosts have tried since any answer."""
    if not (events.is_tcp(event) and events.is_outbound(event)):
        return
    link = renewed(windows.summaries, key_of(event, topics.LAST_ANSWER, 0), event, DAY)
    if not event.flags & events.FAILED:
        link.until = max(link.until, event.start) if link.until < event.end + HOUR else event.start
    elif event.start - link.until >= _PERIOD / 2:
        outage = int(link.until)
        hosts = add_distinct(windows, key_of(event, topics.OUTAGE_HOSTS, outage), event.source, event, DAY)
        networks = add_distinct(
            windows, key_of(event, topics.OUTAGE_NETWORKS, outage), event.network, event, DAY
        )
        if sum_of(hosts.values) >= 3 and sum_of(networks.values) >= 5:
            event.flags |= events.OUTAGE


@inlined
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    """Count a TCP flow in its period, and mark a failed one once enough periods have failed."""
    thresholds = windows.thresholds
    # Much UDP expects no answer. A private address that is not at home is a setting from another network.
    if conversation.failed < 2 or not events.is_tcp(event) or event.flags & (events.OUTAGE | events.UNROUTED):
        return
    key = key_of(event, topics.DEAD_SERVER, conversations.subject_of(event))
    summary = add(windows, key, event, limits.CALLS_LAST, 0.0)
    figures, failed = summary.figures, event.flags & events.FAILED != 0
    if (
        figures[_TRIED] == 0 and conversation.failed == conversation.flows == 2
    ):  # its first flow had no summary
        summary.first, figures[_ALL_FAILURES] = conversation.first, 1
        summary.flows[summary.bucket % len(summary.flows)] = 1
        _count_period(thresholds, summary, conversation.first, True)
    if not _count_period(thresholds, summary, event.start, failed):
        return
    figures[_ALL_FAILURES] += 1
    periods, strength = sum_of(summary.values), 0.0
    hammers = figures[_ALL_FAILURES] >= thresholds.dead_calls and periods >= 3
    # The peers of a host that shares files come and go.
    unusual = rhythm.is_unusual(thresholds, event, conversation.last - conversation.first)
    excused = event.flags & ports.UNUSUAL and not unusual
    if (
        (periods >= thresholds.dead_periods or hammers)
        and 2 * figures[_FAILING] >= figures[_TRIED]
        and not excused
    ):
        strength = 1.0 + 0.5 * unusual if periods >= thresholds.dead_for_long or hammers else 0.5
    if marks.mark_if_found(windows, KIND, summary, event, strength, limits.CALLS_LAST):
        conversations.count_once(conversation, marks.latest_mark(windows))


@inlined
def _count_period(thresholds: Record, summary: Record, time: float, failed: bool) -> bool:
    """Count a call in its period. Return whether it failed in a period in which many did."""
    figures, period = summary.figures, period_of(time, _PERIOD)
    if period > figures[_LATEST] or figures[_TRIED] == 0:
        figures[_LATEST], figures[_CALLS], figures[_FAILURES], figures[_COUNTED] = period, 0, 0, False
        figures[_TRIED], figures[_FAILING] = figures[_TRIED] * _FADING + 1, figures[_FAILING] * _FADING
    figures[_CALLS] += 1
    figures[_FAILURES] += failed
    if not failed or figures[_FAILURES] < thresholds.dead_share * figures[_CALLS]:
        return False
    if not figures[_COUNTED]:
        figures[_COUNTED] = True
        figures[_FAILING] += 1
        summary.values[summary.bucket % len(summary.values)] += 1
    return True


def describe(facts: Facts) -> Description:
    verb = "was" if facts.flows == 1 else "were"
    text = f"{facts.calls} {verb} not answered"
    return Description(text, facts.peer, facts.port)


BEHAVIOUR = Behaviour("dead-server", "Calls to a dead server", KIND, describe, flags=events.FAILED)

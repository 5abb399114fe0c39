"""A long connection goes to the outside and stays open for hours, as a remote shell does."""

from fedids.core.compiled import inlined
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record, known
from fedids.detection.limits import DAY
from fedids.detection.peers import signs
from fedids.detection.state import conversations, marks, parts
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, mix, renewed
from fedids.detection.state.tables.windows import Windows

KIND = marks.kind(
    topics.LONG_CONNECTION, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
)
_SECONDS, _SENT, _OPEN = range(3)


@inlined
def count_connection_once(windows: Windows, mark: Record, event: Record) -> None:
    """Let only a connection's first mark count as a flow, since an open one is logged again and again."""
    key = key_of(event, topics.OPEN_CONNECTIONS, mix(mix(mark.key, event.src_port), int(event.start)))
    seen = renewed(windows.members, key, event, limits.CALLS_LAST)
    if seen.bucket:
        mark.flows = mark.fresh = 0
    seen.bucket = event.flags & events.ONGOING


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Score a TCP connection by its duration, its port and its peer, and mark it if that is enough."""
    seconds = event.end - event.start
    thresholds = windows.thresholds
    shortest = min(thresholds.long_connection, thresholds.long_on_unusual_port)
    if seconds < shortest or not events.is_tcp(event) or event.flags & events.FAILED:
        return
    about, lasting = rhythm.about_peer(thresholds, event, seconds), seconds >= thresholds.long_connection
    found, doubts = parts.STAYS_OPEN, rhythm.peer_parts(about)
    if rhythm.is_unusual(thresholds, event, seconds):
        found |= parts.UNUSUAL_PORT | parts.PERSISTENT_PORT * lasting
    elif lasting:
        found |= parts.PERSISTENT
    # Many ordinary programs keep a connection to a little-known name, but properly and on a usual port.
    if found & parts.UNUSUAL_PORT or doubts & (parts.SELF_SIGNED | parts.FALSE_NAME):
        found |= doubts | parts.UNKNOWN_NAME * (about & signs.UNKNOWN != 0)
    strength = parts.score(thresholds, found)
    if strength < limits.LEAST_STRENGTH:
        return
    summary = renewed(
        windows.summaries, key_of(event, topics.LONG_CONNECTION, conversations.subject_of(event)), event, DAY
    )
    figures = summary.figures
    if seconds >= figures[_SECONDS] * 0.999 or event.end > summary.until:
        figures[_SECONDS] = seconds
        figures[_SENT] = known(event.sent)
        figures[_OPEN] = event.flags & events.ONGOING
        summary.until = event.end + DAY
    mark = marks.mark(windows, KIND, summary.key, event, strength, figures)
    mark.parts = found
    count_connection_once(windows, mark, event)


def describe(facts: Facts) -> Description:
    seconds, sent, still_open = facts.figures[:3]
    verb = "has been" if still_open else "stayed"
    text = f"a connection to {facts.service} {verb} open for {wording.span(seconds)}"
    if sent:
        text += f", and sent {wording.size(sent)}"
    return Description(text, facts.peer, facts.port, numbers={"seconds": seconds})


BEHAVIOUR = Behaviour("long-connection", "Long connection", KIND, describe)

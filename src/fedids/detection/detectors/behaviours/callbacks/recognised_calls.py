"""The model confidently takes a host's calls to one outside service for a botnet's.

A model errs on single flows all day, and most on services that it never met. So its word counts only once it
is confident of most calls to one service, at several times. The finding is then weighed by what is ordinary
here, as a beacon is. Settings and stored findings call such flows "recognised".
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.detectors.behaviours.callbacks import rhythm
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.peers import signs
from fedids.detection.state import conversations, marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of, total

KIND = marks.kind(
    topics.RECOGNISED_CALLS, "botnet", marks.ONE_PEER | marks.OF_A_SERVICE | marks.LESS_AT_A_GATEWAY
)
# The figures are:
# - fading counts of the confident flows, and of all flows;
# - the confident exchanges that lie a minute apart, and the start of the latest of them;
# - whether it took calls to other servers to make enough.
_CONFIDENT, _ALL, _MINUTES, _LATEST, _WITH_OTHERS = range(5)
_MOST_CALLS = 1000
# A connection that stays open for longer is a push channel or a transfer, and no call.
_LONGEST_CALL = 5 * MINUTE
# A host that is this near to the role of sharing files is taken to have it.
_NEAR_THE_ROLE = 0.25


@inlined
def excuse_file_sharing(windows: Windows, event: Record) -> None:
    """Clear the model's flag on a likely file sharer's flow.

    A file sharer's peers look like a botnet's servers, and it meets them before it has earned its role.
    """
    if event.flags & events.RECOGNISED and event.flags & ports.UNUSUAL:
        met = roles.clients(windows, topics.PEER_PORTS, event)
        if met >= _NEAR_THE_ROLE * windows.thresholds.peer_ports:
            event.flags ^= events.RECOGNISED


@inlined
def _is_exchange(event: Record) -> bool:
    """Tell whether the flow was a short, answered one. A failed one has the same shape whoever made it."""
    needed = events.COMPLETED if events.is_tcp(event) else events.ANSWERED
    return bool(event.flags & needed and event.end - event.start < _LONGEST_CALL)


@inlined
def _is_unfamiliar_and_anonymous(event: Record) -> bool:
    """Tell whether the peer is unfamiliar, and is called without a name or has a self-signed certificate."""
    return bool(event.signs & signs.UNFAMILIAR and event.signs & signs.ANONYMOUS)


@inlined
def _is_a_minute_apart(summary: Record, event: Record) -> bool:
    """Count the event if it is a minute from the last one counted, and return whether it is.

    A browser opens many connections at once.
    """
    time = (event.start - summary.first) / MINUTE
    if summary.figures[_MINUTES] and abs(time - summary.figures[_LATEST]) < 1:
        return False
    summary.figures[_MINUTES] += 1
    summary.figures[_LATEST] = time
    return True


@inlined
def _forget_sporadic_calls(thresholds: Record, summary: Record, event: Record) -> None:
    """Start the count again after a pause. Sync clients and updaters call a web service now and then."""
    pause = event.start - summary.first - summary.figures[_LATEST] * MINUTE
    if summary.figures[_MINUTES] < thresholds.web_minutes and pause > thresholds.web_pause:
        summary.figures[_MINUTES] = 0


@inlined
def _count_web_peers(windows: Windows, event: Record) -> float:
    """Count the host's web peers that the model was confident of today.

    A bot has few servers. A model that is confident of many has never met this host's software.
    """
    key = key_of(event, topics.RECOGNISED_PEERS, event.source)
    peers = total(windows, key, event, DAY)
    # Counting stops early, so that no model can crowd the behaviours out of the table.
    if event.flags & events.COMPLETED and peers < 2 * windows.thresholds.web_peers:
        peers = sum_of(add_distinct(windows, key, conversations.subject_of(event), event, DAY).values)
    return peers


@inlined
def observe(windows: Windows, conversation: Record, event: Record) -> None:
    """Count a conversation's flows from its first confident one on, and mark them once there are enough."""
    thresholds = windows.thresholds
    confident = event.flags & events.RECOGNISED != 0
    conversation.recognised |= confident and _is_exchange(event)
    web_peers = 0.0
    if confident and event.flags & ports.WEB and events.is_outbound(event):
        web_peers = _count_web_peers(windows, event)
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
        1.0 * confident,
    )
    figures = summary.figures
    if figures[_ALL] == 0:
        figures[_ALL] = min(conversation.flows, _MOST_CALLS) - 1
    elif figures[_ALL] >= _MOST_CALLS:
        figures[_CONFIDENT], figures[_ALL] = figures[_CONFIDENT] / 2, figures[_ALL] / 2
    figures[_CONFIDENT] += confident
    figures[_ALL] += 1
    if not confident:
        return
    if event.flags & ports.WEB and not event.signs & signs.UNFAMILIAR:
        _forget_sporadic_calls(thresholds, summary, event)
    counts = _count_confident_call(windows, summary, event, web_peers)
    strength, calls = 0.0, sum_of(summary.values)
    if counts and calls >= limits.FLOWS_TO_A_PEER:
        strength = thresholds.recognised_strength + (calls >= limits.MANY_FLOWS)
    elif counts:
        strength = min(thresholds.recognised_strength, 1.0)
    if marks.mark_if_found(windows, KIND, summary, event, strength, limits.CALLS_LAST):
        marks.latest_mark(windows).of_model = True
        conversations.count_once(conversation, marks.latest_mark(windows))


@inlined
def _count_confident_call(windows: Windows, summary: Record, event: Record, web_peers: float) -> bool:
    """Count a call that the model is confident of, and tell whether there are now enough for a finding."""
    thresholds, figures = windows.thresholds, summary.figures
    is_another = _is_exchange(event) and _is_a_minute_apart(summary, event)
    times, share = figures[_MINUTES], figures[_CONFIDENT] / figures[_ALL]
    if event.flags & ports.WEB:  # a browser's calls vary more than a bot's
        counts = share >= thresholds.web_share and times >= thresholds.web_minutes
        counts &= web_peers <= thresholds.web_peers
    else:
        counts = rhythm.is_unusual(thresholds, event, 0.0) and share >= thresholds.recognised_share
        if counts and is_another and not event.signs & (signs.WELL_KNOWN | signs.VENDOR):
            times = max(times, _count_for_host(windows, event))
        counts &= times >= thresholds.recognised_minutes
        figures[_WITH_OTHERS] = figures[_MINUTES] < thresholds.recognised_minutes
    if _is_unfamiliar_and_anonymous(event) and share >= thresholds.recognised_share:
        counts |= figures[_MINUTES] >= thresholds.anonymous_minutes
    return bool(counts)


@inlined
def _count_for_host(windows: Windows, event: Record) -> float:
    """Count the host's calls to any unusual port within an hour, since a bot may call its servers in turn."""
    key = key_of(event, topics.RECOGNISED_HOSTS, event.source)
    apart = _is_a_minute_apart(add(windows, key, event, HOUR, 0.0), event)
    return sum_of(add(windows, key, event, HOUR, 1.0 * apart).values)


def describe(facts: Facts) -> Description:
    calls = round(facts.flows * facts.figures[_ALL] / facts.figures[_CONFIDENT])
    if calls == 1:
        text = f"the model recognises a call to {facts.service} as a botnet's"
    else:
        text = (
            f"the model recognises {facts.flows:,} of {calls:,} calls to {facts.service} "
            f"in {facts.span} as a botnet's"
        )
    if facts.figures[_WITH_OTHERS]:
        text += ", after such calls to other servers"
    return Description(text, facts.peer, facts.port)


BEHAVIOUR = Behaviour("recognised-calls", "Botnet traffic", KIND, describe)

"""A DNS tunnel carries data in many names under one domain, each of which is used once."""

from fedids.core.compiled import inlined
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.peers import signs
from fedids.detection.state import marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, mix
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of, total

KIND = marks.kind(topics.DNS_TUNNEL, "infiltration", marks.NO_PEER)
_NAMES, _LENGTH, _FOR_DATA = range(3)


@inlined
def count_relayed(windows: Windows, event: Record) -> None:
    """Set a lookup's `served` to how many like it home hosts have sent to its source to pass on."""
    long, failed = event.sent >= windows.thresholds.tunnel_characters, event.flags & events.FAILED != 0
    if long or failed or not event.signs & signs.WELL_KNOWN:
        alike = 0 if failed and not long else event.peer
        if event.roles & roles.FORWARDER:
            event.served = total(
                windows, key_of(event, topics.RELAYED_NAMES, mix(event.source, alike)), event, DAY
            )
        if events.is_internal(event) and event.source != event.target:
            add(windows, key_of(event, topics.RELAYED_NAMES, mix(event.target, alike)), event, DAY, 1.0)


@inlined
def observe(windows: Windows, event: Record) -> None:
    thresholds, unknown = windows.thresholds, event.signs & (signs.UNKNOWN | signs.HOSTED) == signs.UNKNOWN
    if event.sent >= thresholds.tunnel_characters or (unknown and event.signs & signs.ASKS_FOR_DATA):
        topic, least = topics.DNS_TUNNEL, thresholds.tunnel_names
    elif unknown and event.sent > 0 and not event.flags & events.FAILED:
        # A search suffix gets many short names too, but those do not exist.
        topic, least = topics.SHORT_NAMES, thresholds.short_tunnel_names
        if event.signs & signs.IN_USE:
            least = thresholds.names_in_use
    else:
        return
    summary = add_distinct(
        windows, key_of(event, topic, mix(event.source, event.peer)), event.name, event, DAY
    )
    figures, names, strength = summary.figures, sum_of(summary.values), 0.0
    figures[_LENGTH] += (max(event.sent, 0) - figures[_LENGTH]) / max(names, 1)
    figures[_FOR_DATA] += ((event.signs & signs.ASKS_FOR_DATA != 0) - figures[_FOR_DATA]) / max(names, 1)
    # A content network's long names are asked for again and again. A tunnel's are each used once.
    if names >= least and 3 * names > sum_of(summary.flows) and 2 * event.served < names:
        strength, figures[_NAMES] = 1.5 + 0.5 * (names >= thresholds.large_tunnel), names
    marks.mark_if_found(windows, KIND, summary, event, strength, DAY)


def describe(facts: Facts) -> Description:
    names = round(facts.figures[_NAMES])
    text = (
        f"looked up {names:,} different names under {facts.domain} in {facts.span}, which carried "
        f"{wording.size(names * facts.figures[_LENGTH])}, such as {(facts.name or '')[:100]}"
    )
    if facts.figures[_FOR_DATA] >= 0.5:
        text += "; most asked for text or other data, and not for an address"
    return Description(text, name=facts.domain, numbers={"names": names})


BEHAVIOUR = Behaviour(
    "dns-tunnel", "DNS tunnel", KIND, describe, ("source", "dst_port"), teachable=False, size=_NAMES
)

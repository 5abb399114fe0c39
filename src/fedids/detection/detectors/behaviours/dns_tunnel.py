"""Data carried in DNS: many long names, all different, under one domain."""

from fedids.core.compiled import inlined
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks, topics
from fedids.detection.state.tables import key_of, mix
from fedids.detection.state.windows import Windows, add, add_distinct, sum_of, total

KIND = marks.kind(topics.DNS_TUNNEL, "infiltration", marks.NO_PEER)
_NAMES, _LENGTH = range(2)


@inlined
def count_relayed(windows: Windows, event: Record) -> None:
    """Tell a lookup how many like it home hosts have put to its source. A resolver passes those on."""
    long = event.sent >= limits.TUNNEL_CHARACTERS
    if long or event.flags & events.FAILED:
        alike = event.peer if long else 0
        event.served = total(
            windows, key_of(event, topics.RELAYED_NAMES, mix(event.source, alike)), event, DAY
        )
        if events.is_internal(event) and event.source != event.target:
            add(windows, key_of(event, topics.RELAYED_NAMES, mix(event.target, alike)), event, DAY, 1.0)


@inlined
def observe(windows: Windows, event: Record) -> None:
    if event.sent < limits.TUNNEL_CHARACTERS:
        return
    summary = add_distinct(
        windows, key_of(event, topics.DNS_TUNNEL, mix(event.source, event.peer)), event.name, event, DAY
    )
    names, strength = sum_of(summary.values), 0.0
    summary.figures[_LENGTH] += (event.sent - summary.figures[_LENGTH]) / max(names, 1)
    # A content network's long names are asked for again and again. A tunnel's are each used once.
    if names >= limits.TUNNEL_NAMES and 3 * names > sum_of(summary.flows) and 2 * event.served < names:
        strength, summary.figures[_NAMES] = 1.5 + 0.5 * (names >= limits.LARGE_TUNNEL), names
    marks.conclude(windows, KIND, summary, event, strength, DAY)


def describe(facts: Facts) -> Description:
    names = round(facts.figures[_NAMES])
    text = (
        f"looked up {names:,} different long names under {facts.domain} in {facts.span}, which carried "
        f"{wording.size(names * facts.figures[_LENGTH])}, such as {(facts.name or '')[:100]}"
    )
    return Description(text, name=facts.domain, numbers={"names": names})


BEHAVIOUR = Behaviour("dns-tunnel", "DNS tunnel", KIND, describe, ("source", "dst_port"), teachable=False)

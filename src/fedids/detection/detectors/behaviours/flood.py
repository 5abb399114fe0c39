"""A flood: one source or many send a target more flows or packets than any client needs.

These floods are counted in whole connections, which a sample does not show. `volumetric` measures floods by
their rate.
"""

from typing import Any

from fedids.core.compiled import inlined
from fedids.detection import wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, MINUTE
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, mix
from fedids.detection.state.tables.windows import BUCKETS, Windows, add, add_distinct, sum_of

FROM_ONE = marks.kind(topics.FLOOD, "dos", marks.ONE_PEER)
FROM_MANY = marks.kind(topics.FLOOD_FROM_MANY, "dos")
OF_PACKETS = marks.kind(topics.FLOOD_OF_PACKETS, "dos", marks.ONE_PEER)
_RATE, _UNANSWERED, _SOURCES = range(3)
_PACKETS, _SECONDS = range(2)
_LEAST_RUSHED = 20
# A window's newest bucket is only partly over, so this one holds about a minute.
_WINDOW = MINUTE * BUCKETS / (BUCKETS - 0.5)


@inlined
def _is_unanswered(event: Record) -> bool:
    return bool(event.flags & events.FAILED or event.packets_received == 0)


@inlined
def _is_empty(event: Record) -> bool:
    """Tell whether the flow came to nothing. A forged source never completes one, even if it is answered."""
    return _is_unanswered(event) or events.is_half_open(event)


@inlined
def observe_source(windows: Windows, event: Record, rushed: Any) -> None:
    """Count a flow towards a flood from its source.

    `rushed` is how many flows in a row of an outbound conversation came at a flood's pace, or -1 for other
    traffic. Few conversations have enough of them to need a summary.
    """
    thresholds = windows.thresholds
    if event.sampling > 1:
        return
    _count_packets(windows, event)
    # Servers at home keep one another as busy as a flood would, and so does a resolver its forwarder.
    served = events.is_internal(event) or event.dst_port == ports.DNS
    if (served and not _is_empty(event)) or 0 <= rushed < _LEAST_RUSHED:
        return
    summary = add(windows, key_of(event, topics.FLOOD, event.conversation), event, _WINDOW, 1.0)
    if rushed == _LEAST_RUSHED:
        summary.values[summary.bucket % BUCKETS] += rushed - 1
        summary.flows[summary.bucket % BUCKETS] += rushed - 1
    figures, rate = summary.figures, sum_of(summary.values)
    figures[_RATE] = max(figures[_RATE], rate)
    figures[_UNANSWERED] += (_is_unanswered(event) - figures[_UNANSWERED]) / min(
        max(rate, 1), thresholds.flood_flows
    )
    if figures[_UNANSWERED] >= 0.5:
        floods = rate >= thresholds.flood_flows
    else:
        floods = rate >= thresholds.answered_flood_flows and not served
    if (
        marks.mark_if_found(windows, FROM_ONE, summary, event, 2.0 * floods, _WINDOW)
        or 2 * rate > thresholds.flood_flows
    ):
        event.flags |= events.FLOODING


@inlined
def observe_target(windows: Windows, event: Record) -> None:
    """Count an empty flow towards a flood from many sources."""
    thresholds = windows.thresholds
    if event.flags & events.FLOODING or event.sampling > 1 or not _is_empty(event):
        return
    service = mix(event.target, events.service_port(event))
    summary = add(windows, key_of(event, topics.FLOOD_FROM_MANY, service), event, _WINDOW, 1.0)
    figures, rate = summary.figures, sum_of(summary.values)
    figures[_RATE] = max(figures[_RATE], rate)
    if rate >= thresholds.flood_flows / 20:
        sources = add_distinct(
            windows, key_of(event, topics.FLOOD_SOURCES, service), event.source, event, _WINDOW
        )
        figures[_SOURCES] = max(figures[_SOURCES], sum_of(sources.values))
    floods = rate >= thresholds.flood_flows and figures[_SOURCES] > 1
    if marks.mark_if_found(windows, FROM_MANY, summary, event, 2.0 * floods, _WINDOW):
        marks.latest_mark(windows).grouping = marks.TARGET


@inlined
def _count_packets(windows: Windows, event: Record) -> None:
    """Count a flow of very many unanswered packets towards a flood of packets."""
    thresholds = windows.thresholds
    packets, seconds = event.packets_sent, event.end - event.start
    # At home, logs, video and mirrored traffic flow one way just as fast.
    if not packets >= max(
        thresholds.flood_packets / 10, thresholds.flood_rate * seconds
    ) or events.is_internal(event):
        return
    if not (events.is_tcp(event) or events.is_icmp(event) or event.protocol == ports.UDP):
        return
    if event.packets_received <= (1 if events.is_tcp(event) else packets / 1000):
        summary = add(
            windows, key_of(event, topics.FLOOD_OF_PACKETS, mix(event.source, event.target)), event, DAY, 0.0
        )
        summary.values[summary.bucket % BUCKETS] += packets
        summary.figures[_PACKETS] = sum_of(summary.values)
        summary.figures[_SECONDS] += seconds
        marks.mark_if_found(
            windows,
            OF_PACKETS,
            summary,
            event,
            2.0 * (summary.figures[_PACKETS] >= thresholds.flood_packets),
            DAY,
        )


def _describe_one(facts: Facts) -> Description:
    rate, unanswered = round(facts.figures[_RATE]), facts.figures[_UNANSWERED]
    text = f"{facts.flows:,} flows to {facts.service}, up to {rate:,} a minute"
    if unanswered >= 0.5:
        text += f", {unanswered:.0%} of them unanswered"
    return Description(text, facts.peer, facts.port, numbers={"flows_a_minute": rate})


def _describe_many(facts: Facts) -> Description:
    rate = round(facts.figures[_RATE])
    text = (
        f"{facts.flows:,} flows that came to nothing, from {facts.figures[_SOURCES]:,.0f} or more sources to "
        f"{facts.service}, up to {rate:,} a minute"
    )
    return Description(text, port=facts.port, numbers={"flows_a_minute": rate})


def _describe_packets(facts: Facts) -> Description:
    packets, seconds = facts.figures[:2]
    text = f"{packets:,.0f} unanswered packets to {facts.service} in {wording.span(seconds)}"
    return Description(text, facts.peer, numbers={"packets": packets})


BEHAVIOURS = (
    Behaviour("flood", "Flood", FROM_ONE, _describe_one, teachable=False, size=_RATE),
    Behaviour(
        name="flood",
        title="Flood",
        kind=FROM_MANY,
        describe=_describe_many,
        shared=("target", "dst_port", "protocol"),
        flags=events.FAILED,
        teachable=False,
        size=_RATE,
        scattered=True,
    ),
    Behaviour(
        "flood", "Flood", OF_PACKETS, _describe_packets, ("source", "target"), teachable=False, size=_PACKETS
    ),
)

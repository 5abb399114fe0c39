"""A port scan: a host tries many ports of another, and most of them are closed."""

from fedids.core.compiled import inlined
from fedids.core.text import listed
from fedids.detection.detectors.behaviours import sweep
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import find, key_of, mix, renewed
from fedids.detection.state.tables.windows import FIGURES, Windows, add, add_distinct, sum_of

KIND = marks.kind(topics.PORT_SCAN, "scan", marks.ONE_PEER)
# The figures are the numbers of closed and open ports, the lowest closed port plus one, the only source port
# or -1, and from `_LISTED` on the first open ports.
_CLOSED, _OPEN, _LOWEST, _CLIENT, _LISTED = range(5)


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count the closed and open ports that a source has tried on one target, and mark a scan."""
    thresholds = windows.thresholds
    failed = sweep.is_probe(event)
    if events.is_icmp(event) or not (failed or sweep.is_accepted(event)):
        return
    key = key_of(event, topics.PORT_SCAN, mix(event.source, event.target))
    if failed:
        # Most pairs of hosts fail on one port only, so that is kept in a small row. Its `bucket` is the port
        # plus two, or -1 once the pair has a summary.
        first = renewed(windows.members, key, event, DAY)
        if first.bucket == 0 or first.bucket == event.dst_port + 2:
            first.bucket = event.dst_port + 2
            return
        if first.bucket > 0:
            summary = add_distinct(windows, key, first.bucket - 2, event, DAY)
            summary.flows[summary.bucket % len(summary.flows)] += 1
            summary.figures[_LOWEST], summary.figures[_CLIENT] = first.bucket - 1, event.src_port
            first.bucket = -1
        summary = add_distinct(windows, key, event.dst_port, event, DAY)
    elif find(windows.summaries, key, event.end).expires != 0:
        summary = add(windows, key, event, DAY, 0.0)
    else:
        return
    figures = summary.figures
    if failed:
        _note_closed(figures, event)
    else:
        _note_open(figures, event.dst_port)
    closed, strength = sum_of(summary.values), 0.0
    # Late replies, and attempts to reach a peer behind NAT, go to the ports that clients are given.
    excused = figures[_LOWEST] > ports.HIGH and (
        figures[_CLIENT] >= 0
        or figures[_LOWEST] > ports.EPHEMERAL
        or closed < sweep.explained_by_peers(thresholds, event)
    )
    if sweep.is_scan(thresholds, event, thresholds.scanned_ports, closed, figures[_OPEN]) and not excused:
        strength, figures[_CLOSED] = sweep.strength_of(thresholds, closed, event), closed
    marks.mark_if_found(windows, KIND, summary, event, strength, DAY)


@inlined
def _note_closed(figures: Record, event: Record) -> None:
    if figures[_LOWEST] == 0:
        figures[_LOWEST], figures[_CLIENT] = event.dst_port + 1, event.src_port
    figures[_LOWEST] = min(figures[_LOWEST], event.dst_port + 1)
    if figures[_CLIENT] != event.src_port:
        figures[_CLIENT] = -1


@inlined
def _note_open(figures: Record, port: int) -> None:
    for place in range(_LISTED, FIGURES):
        if figures[place] == port:
            return
        if figures[place] == 0:
            figures[place] = port
            break
    figures[_OPEN] += 1


def describe(facts: Facts) -> Description:
    closed, accepted = round(facts.figures[_CLOSED]), round(facts.figures[_OPEN])
    text = (
        f"tried {closed + accepted:,} ports of {facts.dst_ip} in {facts.span}, and "
        f"{sweep.outcome(facts, closed)}"
    )
    if shown := [f"{port:.0f}" for port in sorted(facts.figures[_LISTED:]) if port]:
        more = [f"{accepted - len(shown):,} more"] if accepted > len(shown) else []
        text += f"; open: {listed([*shown, *more], FIGURES)}"
    return Description(text, facts.peer, numbers={"ports": closed + accepted})


BEHAVIOUR = Behaviour(
    "port-scan", "Port scan", KIND, describe, ("source", "target"), teachable=False, size=_CLOSED
)

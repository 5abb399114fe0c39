"""A sweep: a host tries one port on many others, and most of them do not answer."""

from fedids.core.compiled import inlined
from fedids.detection import limits, wording
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks, uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import find, key_of, mix
from fedids.detection.state.tables.windows import Windows, add, add_distinct, sum_of, total

KIND = marks.kind(topics.SWEEP, "scan", marks.LESS_AT_A_GATEWAY)
_SILENT, _ANSWERING = range(2)
_FEWER, _NEARLY_ALL = 3, 0.9


@inlined
def is_probe(event: Record) -> bool:
    """Tell whether the event is a request that was not accepted, or of which only a SYN was sampled.

    One such SYN says nothing. But real connections have many other packets, so a sample of them is never
    mostly SYNs.
    """
    is_request = event.flags & (events.REQUEST | ports.TRACEROUTE) == events.REQUEST
    return bool(is_request and event.flags & (events.FAILED | events.LONE_SYN))


@inlined
def is_accepted(event: Record) -> bool:
    """Tell whether the event counts against a scan. In a sample, each flow with more than a SYN does."""
    return bool(event.flags & events.REQUEST and (event.sampling > 1 or uses.is_first_in(event, DAY)))


@inlined
def is_scan(thresholds: Record, event: Record, least: float, failures: float, accepted: float) -> bool:
    """Tell whether this many failures make a scan. In a sample fewer do, if hardly any try was accepted."""
    if event.sampling > 1 and failures >= max(
        least / min(event.sampling, _FEWER), _NEARLY_ALL * (failures + accepted)
    ):
        return True
    return bool(failures >= max(least, thresholds.failed_share * (failures + accepted)))


def outcome(facts: Facts, failures: int) -> str:
    return f"only SYNs were sampled for {failures:,}" if facts.sampled else f"{failures:,} did not accept"


@inlined
def strength_of(thresholds: Record, refusals: float, event: Record) -> float:
    return (0.5 if events.is_inbound(event) else 1.0) * (
        1 + bool(refusals * event.sampling >= thresholds.large_scan)
    )


@inlined
def explained_by_peers(thresholds: Record, event: Record) -> float:
    """Return how many failures on high ports may be a file sharer's search for peers that have left."""
    if (
        events.is_outbound(event)
        and event.dst_port >= ports.HIGH
        and event.served >= thresholds.least_clients
    ):
        return float(thresholds.explained_by_a_client * event.served)
    return 0.0


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count the hosts that did and did not accept a source on one port, and mark a sweep."""
    thresholds = windows.thresholds
    failed = is_probe(event)
    if not failed and not is_accepted(event):
        return
    subject = mix(event.source, events.service_port(event) * 2 + events.is_outbound(event))
    key, answers = key_of(event, topics.SWEEP, subject), key_of(event, topics.SWEEP_ANSWERS, subject)
    if not failed:
        # Most hosts never fail on most ports, so answers count only on those where browsing would.
        if event.flags & ports.WEB or find(windows.summaries, key, event.end).expires != 0:
            add(windows, answers, event, DAY, 1.0)
        return
    # A host that has answered this source before was no guess, however often it fails now.
    if event.flags & events.ANSWERED_BEFORE:
        return
    summary = add_distinct(windows, key, event.target, event, DAY)
    silent, strength = sum_of(summary.values), 0.0
    pooled = event.flags & events.HOUSEKEEPING and events.is_outbound(event)
    least = max(
        thresholds.pooled_hosts if pooled else thresholds.swept_hosts, explained_by_peers(thresholds, event)
    )
    answering = total(windows, answers, event, DAY) if silent * _FEWER >= least else 0.0
    if is_scan(thresholds, event, least, silent, answering):
        strength = strength_of(thresholds, silent, event)
        # A mesh VPN's nodes all use one high port at both ends, and try each address of each other node.
        meshed = event.protocol == ports.UDP and event.src_port == event.dst_port >= ports.EPHEMERAL
        if meshed and silent < thresholds.pooled_hosts:
            strength = limits.LEAST_STRENGTH
        summary.figures[_SILENT], summary.figures[_ANSWERING] = silent, answering
    marks.mark_if_found(windows, KIND, summary, event, strength, DAY)


def describe(facts: Facts) -> Description:
    silent, hosts = round(facts.figures[_SILENT]), round(sum(facts.figures[:2]))
    text = (
        f"tried {wording.port(facts.port, facts.protocol)} on {hosts:,} "
        f"{'home' if facts.to_home else 'outside'} hosts in {facts.span}, and {outcome(facts, silent)}"
    )
    return Description(text, port=facts.port, numbers={"hosts": hosts}, to_home=facts.to_home)


BEHAVIOUR = Behaviour(
    name="sweep",
    title="Sweep",
    kind=KIND,
    describe=describe,
    shared=("source", "dst_port", "protocol"),
    flags=events.FAILED,
    teachable=False,
    size=_SILENT,
    scattered=True,
)

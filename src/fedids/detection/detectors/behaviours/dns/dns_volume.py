"""Unusual DNS volume: a host makes far more queries than its connections, or its clients, explain."""

from fedids.core.compiled import inlined
from fedids.core.text import counted
from fedids.detection.detectors.behaviours.behaviour import Behaviour, Description, Facts
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import HOUR
from fedids.detection.state import marks, roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, period_of
from fedids.detection.state.tables.windows import Windows, add, sum_of, total

KIND = marks.kind(topics.DNS_VOLUME, "botnet", marks.NO_PEER)
# The figures are:
# - the queries and the other connections in the busiest hour;
# - the latest hour of the clock, and its queries;
# - the quietest hour of the last day, and its queries or -1 before there is one;
# - the queries of the quiet hour that the volume has risen from plus one, or zero.
_QUERIES, _OTHERS, _HOUR, _IN_HOUR, _QUIET_HOUR, _QUIETEST, _RISEN = range(7)
# A flow of up to this many packets is one query and its retries. A longer one has a query in each.
_ONE_QUERY = 8


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count a host's DNS queries and other connections in an hour, and mark the queries if out
    of proportion.
    """
    thresholds, stands_for = windows.thresholds, float(event.sampling)
    if event.dst_port != ports.DNS:
        if not events.is_inbound(event):
            add(windows, key_of(event, topics.OTHER_CONNECTIONS, event.source), event, HOUR, stands_for)
        # A server looks up the names of its clients, too.
        if event.flags & events.TO_HOME and event.flags & events.ANSWERED:
            add(windows, key_of(event, topics.OTHER_CONNECTIONS, event.target), event, HOUR, stands_for)
        return
    if events.is_inbound(event) or event.roles & (roles.RESOLVER | roles.MAIL_SERVER):
        return
    many = event.protocol == ports.UDP and event.packets_sent > _ONE_QUERY
    asked = event.packets_sent * min(HOUR / max(event.end - event.start, 1), 1) if many else 1.0
    summary = add(windows, key_of(event, topics.DNS_VOLUME, event.source), event, HOUR, 0.0)
    summary.values[summary.bucket % len(summary.values)] += asked
    figures, queries, strength = summary.figures, sum_of(summary.values), 0.0
    _count_hour(figures, event, asked)
    if queries >= max(thresholds.queries_an_hour, thresholds.flood_samples * event.sampling):
        others = total(windows, key_of(event, topics.OTHER_CONNECTIONS, event.source), event, HOUR)
        clients = roles.clients(windows, topics.DNS_CLIENTS, event)
        for_clients = (
            thresholds.queries_for_a_client * clients * stands_for * (clients >= thresholds.least_clients)
        )
        if queries >= thresholds.queries_a_connection * others + for_clients:
            risen = figures[_QUIETEST] >= 0 and queries >= thresholds.queries_rise * figures[_QUIETEST]
            strength = 1.0 if risen or queries >= thresholds.many_queries else 0.75
            if queries >= figures[_QUERIES]:
                figures[_QUERIES] = queries
                figures[_OTHERS] = others
                figures[_RISEN] = figures[_QUIETEST] + 1 if risen else 0
    marks.mark_if_found(windows, KIND, summary, event, strength, HOUR)


@inlined
def _count_hour(figures: Record, event: Record, asked: float) -> None:
    hour = period_of(event.start, HOUR)
    replaces = not 0 <= figures[_QUIETEST] <= figures[_IN_HOUR] or hour - figures[_QUIET_HOUR] > 24
    if figures[_HOUR] == 0:  # the host has asked nothing for an hour, unless the log has only just begun
        figures[_QUIET_HOUR], figures[_QUIETEST] = hour, 0 if event.watched >= 2 * HOUR else -1
    elif hour > figures[_HOUR] and event.watched >= 2 * HOUR and replaces:  # a first hour is seldom whole
        figures[_QUIET_HOUR], figures[_QUIETEST] = hour, figures[_IN_HOUR]
    if hour > figures[_HOUR] or figures[_HOUR] == 0:
        figures[_HOUR], figures[_IN_HOUR] = max(hour, 1), 0
    figures[_IN_HOUR] += asked


def describe(facts: Facts) -> Description:
    queries, others, risen = (round(facts.figures[place]) for place in (_QUERIES, _OTHERS, _RISEN))
    text = f"{queries:,} DNS queries in an hour, beside {counted(others, 'other connection')}"
    return Description(
        f"{text}, up from {risen - 1:,} queries" if risen else text, numbers={"queries": queries}
    )


BEHAVIOUR = Behaviour(
    "dns-volume", "Unusual DNS volume", KIND, describe, ("source", "dst_port"), teachable=False, size=_QUERIES
)

"""Roles, such as resolver or mail server, which explain traffic that would be odd in other hosts.

A host earns a role by many answered connections, in several periods of time. Until then, each of its clients
or peers excuses a little of what the role would.
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR, MINUTE
from fedids.detection.peers import signs
from fedids.detection.state import uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, key_of, period_of, record, renewed
from fedids.detection.state.tables.windows import Windows, add_distinct, sum_of, total

RESOLVER, MAIL_SERVER, GATEWAY, PEER_TO_PEER = 1, 2, 4, 8
# These two need no earning, since they excuse only what a client has asked the host for.
RELAY, FORWARDER = 16, 32
HOST = record(
    ("until", "f8", 4), ("relays_until", "f8"), ("forwards_until", "f8"), ("flows", "u1"), ("proven", "?")
)
# This figure of a summary counts the periods in which the evidence for a role was strong enough.
_PERIODS = 0


@inlined
def observe(hosts: Table, windows: Windows, event: Record) -> None:
    """Learn from the event, and set its `roles` and its `owner`, whose share of memory it takes."""
    owner, event.owner = event.owner, 0
    if not events.is_inbound(event):
        host = renewed(hosts, key_of(event, topics.ONLY, event.source), event, limits.ROLE_LASTS)
        # Sources that may be forged all share one owner, as those outside do.
        host.flows = min(host.flows + 1, limits.REAL_SOURCE)
        answered = event.flags & events.ANSWERED and not events.is_half_open(event)
        if event.flags & events.COMPLETED or (answered and host.flows == limits.REAL_SOURCE):
            host.proven, host.owner = True, owner
        event.owner = owner * host.proven
        event.flags |= events.REAL * (answered != 0 or host.proven or host.flows == limits.REAL_SOURCE)
        if event.kind == events.USE:
            _grant(host, event.roles, event)
        elif event.kind == events.CONNECTION and event.flags & events.ANSWERED and events.is_outbound(event):
            _grant(host, _earned_as_client(windows, event), event)
        for role in range(4):
            event.roles |= (host.until[role] > event.end) << role
        event.roles |= RELAY * (host.relays_until > event.end) | FORWARDER * (host.forwards_until > event.end)
    if events.is_internal(event) and event.source != event.target:
        if event.kind == events.LOOKUP:
            _server(hosts, event).forwards_until = event.end + DAY
        elif event.kind == events.CLAIM and event.signs & signs.PROXIED:
            _server(hosts, event).relays_until = event.end + DAY
    if event.kind == events.CONNECTION and event.flags & events.ANSWERED and event.flags & events.TO_HOME:
        earned = _earned_as_server(windows, event)
        if earned:
            _grant(_server(hosts, event), earned, event)


@inlined
def _server(hosts: Table, event: Record) -> Record:
    return renewed(hosts, key_of(event, topics.ONLY, event.target), event, limits.ROLE_LASTS)


@inlined
def clients(windows: Windows, topic: int, event: Record) -> float:
    """Return how many distinct clients or peers the source has had under this topic in the last day."""
    return total(windows, key_of(event, topic, event.source), event, DAY)


@inlined
def _grant(host: Record, roles: int, event: Record) -> None:
    for role in range(4):
        if roles >> role & 1:
            host.until[role] = max(host.until[role], event.end + limits.ROLE_LASTS)


@inlined
def _earned_as_client(windows: Windows, event: Record) -> int:
    thresholds = windows.thresholds
    if not uses.is_first_in(event, HOUR):
        return 0
    host, network = event.source, event.network
    if event.dst_port == ports.DNS:  # a resolver puts its questions to many servers
        sign = add_distinct(windows, key_of(event, topics.DNS_SERVERS, host), network, event, DAY)
        return RESOLVER * _lasts(sign, event, thresholds.resolver_networks, HOUR, thresholds.resolver_hours)
    if event.flags & ports.WEB:  # a NAT gateway or a proxy browses more in an hour than one person can
        sign = renewed(windows.summaries, key_of(event, topics.WEB_NETWORKS, host), event, DAY)
        hour = period_of(event.start, HOUR)
        if hour != sign.bucket:
            sign.bucket, sign.values[0] = hour, 0
        sign.values[0] += 1
        return GATEWAY * _lasts(sign, event, thresholds.gateway_networks, HOUR, thresholds.gateway_hours)
    if event.flags & ports.UNUSUAL and event.dst_port >= ports.HIGH:  # each peer has a port of its own
        sign = add_distinct(windows, key_of(event, topics.PEER_PORTS, host), event.dst_port, event, DAY)
        return PEER_TO_PEER * _lasts(sign, event, thresholds.peer_ports, 10 * MINUTE, thresholds.peer_periods)
    return 0


@inlined
def _earned_as_server(windows: Windows, event: Record) -> int:
    thresholds = windows.thresholds
    if event.dst_port == ports.DNS and event.flags & events.FROM_HOME and uses.is_first_in(event, HOUR):
        topic, role = topics.DNS_CLIENTS, RESOLVER
    elif event.flags & ports.MAIL and not event.sent < thresholds.least_mail_bytes:
        topic, role = topics.MAIL_CLIENTS, MAIL_SERVER
    else:
        return 0
    sign = add_distinct(windows, key_of(event, topic, event.target), event.source, event, DAY)
    return role * _lasts(sign, event, thresholds.clients_of_a_server, HOUR, thresholds.server_hours)


@inlined
def _lasts(sign: Record, event: Record, least: float, period: float, periods: float) -> bool:
    """Tell whether the summary has reached `least` in `periods` periods, which lie a whole period apart."""
    if sum_of(sign.values) < least:
        return False
    elapsed = event.start - sign.until
    if sign.figures[_PERIODS] == 0 or abs(elapsed) >= period:
        sign.until = event.start
        sign.figures[_PERIODS] += 1
    return bool(sign.figures[_PERIODS] >= periods)

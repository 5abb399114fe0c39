"""The names that each host uses for its peers, and how a flow gets its name from them.

A flow takes the name in its own TLS handshake or HTTP request, which is called its *claim*. Otherwise it
takes the host's latest name for the address. Sensors log names before the flow, since they log a flow when it
ends.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined, subroutine
from fedids.detection import limits
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import HOUR, MINUTE
from fedids.detection.peers import signs
from fedids.detection.state import uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import (
    USED,
    Table,
    expire,
    find,
    key_of,
    mix,
    period_of,
    record,
    renewed,
)

# A row belongs to one host, and to one of its connections, addresses, names or domains.
NAME = record(
    ("name", "i8"),
    ("domain", "i8"),
    ("time", "f8"),  # when a connection made its claim, an address was first called, or a domain last used
    ("signs", "u4"),
    ("client", "u4"),
    ("notes", "u1"),
)
# An address's `notes` say that the host's lookup gave it, and that it was counted among the host's peers.
_RESOLVED, _COUNTED = 1, 2
# Each host that uses names has such a row. `peers` counts its recent new peers, and `resolved` those that it
# had looked up. Both counts fade.
DNS_CLIENT = record(("first", "f8"), ("latest", "f8"), ("peers", "f4"), ("resolved", "f4"))
_FADING = 1 - 1 / 64
# A beacon that was running before the log began makes its first logged call within this time.
_AT_THE_START = 10 * MINUTE
# Two logs' times for one connection may differ by this much.
_SLACK = MINUTE
# A claim comes within this time of the start of its flow.
_HANDSHAKE = 2.0
_DNS_PORTS = (ports.DNS, 853)
_BAD_CERTIFICATE = signs.SELF_SIGNED | signs.WRONG_CERTIFICATE


@inlined
def are_used(dns_clients: Table) -> bool:
    """Tell whether any host has used a name yet."""
    return bool(dns_clients.counts[USED] > 1)


@subroutine
def observe(
    names: Table, dns_clients: Table, use_table: Table, vendors: Any, thresholds: Record, event: Record
) -> None:
    """Learn from an event that has a name, or give a flow its name.

    `vendors` holds the bounds of the vendors' service ranges.
    """
    if events.is_inbound(event) or event.kind == events.USE:
        return
    key = key_of(event, topics.ONLY, event.source)
    if event.kind == events.CONNECTION and find(dns_clients, key, event.end).expires == 0:
        return
    dns_client = renewed(dns_clients, key, event, limits.NAME_LASTS)
    if event.kind == events.ANSWER:
        _learn_answer(names, dns_client, event)
    elif event.kind == events.LOOKUP:
        _use_domain(names, event)
    elif event.kind == events.CLAIM:
        # A proxy has a client's flows all the time, so only the lag of the log shows that one has been read.
        late = event.signs & signs.LATE or not event.signs & signs.PROXIED
        event.signs &= ~signs.LATE
        is_first = _learn_claim(names, event)
        if (
            late
            and is_first
            and find(use_table, uses.use_key(event), event.end).last > event.start - _HANDSHAKE
        ):
            event.signs |= signs.LATE
            _name(names, dns_client, vendors, thresholds, event)
    else:
        _take_claim(names, event)
        _name(names, dns_client, vendors, thresholds, event)


@inlined
def _key(event: Record, topic: int, subject: int) -> int:
    return key_of(event, topic, mix(event.source, subject))


@inlined
def _connection_key(event: Record) -> int:
    return _key(event, topics.CLAIMS, mix(event.target, np.int64(event.src_port) << 20 ^ event.dst_port))


@inlined
def address_key(source: int, target: int) -> int:
    """Return the key of a host's row for an address. It has no timeline, so an incident can ask for it."""
    return mix(mix(source, target), topics.ADDRESSES)


@compiled
def address_keys(sources: Any, targets: Any, keys: Any) -> None:
    for place in range(len(keys)):
        keys[place] = address_key(sources[place], targets[place])


@inlined
def _is_known(bits: int) -> bool:
    return bool(bits & (signs.NAMED | signs.UNKNOWN) == signs.NAMED)


@inlined
def _peer_of(event: Record) -> int:
    """Return the key of a named event's peer.

    Malware may make up a name for each connection, so all names of an unknown domain are one peer.
    """
    return int(event.domain if event.signs & signs.UNKNOWN else event.name)


@inlined
def _learn_answer(names: Table, dns_client: Record, event: Record) -> None:
    if dns_client.first == 0:
        dns_client.first = event.start
    dns_client.latest = max(dns_client.latest, event.start)
    if event.flags & events.TO_HOME:
        if event.signs & signs.UNKNOWN:  # the site's own domain is on no list either
            _domain(names, event.domain, event).signs |= signs.IN_USE
        return
    address = renewed(names, address_key(event.source, event.target), event, limits.NAME_LASTS)
    if address.notes & (_COUNTED | _RESOLVED) == _COUNTED and event.start <= address.time:
        dns_client.resolved += 1  # this answer was read after the flow that it led to
    address.name, address.domain, address.signs = event.name, event.domain, event.signs & signs.OF_THE_NAME
    address.notes |= _RESOLVED
    if _is_known(event.signs):
        renewed(names, _key(event, topics.ASKED_NAMES, event.name), event, limits.NAME_LASTS)


@inlined
def _learn_claim(names: Table, event: Record) -> bool:
    """Keep a handshake or request for its flow. Return whether it is the first of its connection."""
    claim = renewed(names, _connection_key(event), event, limits.NAME_LASTS)
    is_first = claim.time == 0 or (claim.name != event.name and abs(event.start - claim.time) > _SLACK)
    if is_first:
        claim.time, claim.signs, claim.client = event.start, 0, 0
    # A tunnel through a proxy has a request and then a handshake, and either may have the name.
    if is_first or not claim.signs & signs.NAMED:
        claim.name, claim.domain = event.name, event.domain
        claim.signs |= event.signs & signs.OF_THE_NAME
    claim.signs |= event.signs & ~signs.OF_THE_NAME
    claim.client = event.client or claim.client
    if event.signs & (signs.NAMED | signs.PROXIED | signs.NOT_PUBLIC) == signs.NAMED and events.is_outbound(
        event
    ):
        address = renewed(names, address_key(event.source, event.target), event, limits.NAME_LASTS)
        if not address.notes & _RESOLVED:
            address.name, address.domain = event.name, event.domain
            address.signs = event.signs & (signs.OF_THE_NAME | signs.PLAIN)
    return bool(is_first)


@inlined
def _take_claim(names: Table, event: Record) -> None:
    """Give a flow the name and the signs of its own handshake or request, if one was seen."""
    key = _connection_key(event)
    claim = find(names, key, event.start)
    if claim.expires != 0 and claim.time <= event.end + _SLACK:
        event.name, event.domain, event.client = claim.name, claim.domain, claim.client
        event.signs |= claim.signs
        if not event.flags & events.ONGOING:
            expire(names, key, event)


@inlined
def _name(names: Table, dns_client: Record, vendors: Any, thresholds: Record, event: Record) -> None:
    """Settle a flow's peer. The event already holds its own claim, if it has one."""
    if events.is_outbound(event):
        _check_claim(names, dns_client, thresholds, event)
        event.signs |= signs.VENDOR * events.target_in(vendors, event)
    elif event.signs & signs.PROXIED and event.signs & signs.NAMED:
        event.flags = event.flags & ~(events.TO_HOME | ports.UNUSUAL) | ports.WEB
    else:
        event.name = event.domain = event.signs = 0
    if event.signs & signs.NAMED:
        event.peer = _peer_of(event)
        _use_domain(names, event)


@inlined
def _check_claim(names: Table, dns_client: Record, thresholds: Record, event: Record) -> None:
    """Name a flow that has no claim of its own, and compare it with what its host has looked up."""
    address = renewed(names, address_key(event.source, event.target), event, limits.NAME_LASTS)
    resolved = address.notes & _RESOLVED != 0
    opened = events.is_tcp(event) and not event.signs & signs.MIDSTREAM
    if address.time == 0:
        address.time = event.start
    if opened and not event.flags & events.FAILED and not address.notes & _COUNTED:
        address.notes |= _COUNTED
        dns_client.peers, dns_client.resolved = (
            dns_client.peers * _FADING + 1,
            dns_client.resolved * _FADING + resolved,
        )
    if event.signs & signs.NOT_PUBLIC and not resolved:  # such as localhost, which names nobody out there
        event.name = event.domain = 0
        event.signs = event.signs & ~signs.OF_THE_NAME | signs.BARE * (not event.flags & events.UNROUTED)
    if not event.signs & signs.NAMED and (resolved or not event.signs & signs.BARE):
        event.name, event.domain = address.name, address.domain
        event.signs |= address.signs
    elif resolved and address.signs & signs.UNKNOWN:
        _domain(names, address.domain, event).signs |= signs.IN_USE
    # Anybody can send a proxy's request to a server of their own.
    if not resolved:
        event.signs &= ~signs.PROXIED
    elif event.signs & signs.PROXIED and address.signs & signs.UNKNOWN:
        event.signs &= ~signs.WELL_KNOWN
    if resolved and event.name == address.name and not event.signs & signs.PROXIED:
        event.signs |= signs.LOOKED_UP
    # A host may use encrypted DNS, or a resolver that the sensor does not see.
    visible = dns_client.resolved + 0.5 >= max(
        thresholds.looked_up_peers, thresholds.looked_up_share * dns_client.peers
    )
    cached = (
        address.time < dns_client.first + _AT_THE_START
        and event.start < dns_client.first + thresholds.cached_for
    )
    # Nobody can look up the resolver that it needs for that.
    unknown_here = not (resolved or event.signs & signs.RESOLVED_HERE or event.dst_port in _DNS_PORTS)
    # That an answer is absent counts only once the host's DNS log has passed the first call.
    absent = opened and unknown_here and dns_client.latest > address.time
    if event.signs & signs.NAMED:
        if _is_known(event.signs) and not event.signs & (signs.PROXIED | signs.NOT_PUBLIC):
            _dispute(names, address, event, absent and not cached, visible)
    elif unknown_here and event.signs & signs.BARE and event.signs & signs.PLAIN:
        event.signs |= signs.UNRESOLVED | signs.NEVER_LOOKED_UP  # the request itself is for the address
    elif absent and visible:
        event.signs |= signs.UNRESOLVED | signs.NEVER_LOOKED_UP * (
            event.signs & signs.BARE != 0 or not cached
        )


@inlined
def _dispute(names: Table, address: Record, event: Record, absent: bool, visible: bool) -> None:
    """Stop trusting a flow's known name, if the host's lookups or the certificate speak against it."""
    confirmed, certificate = event.signs & signs.KNOWN_HERE != 0, event.signs & _BAD_CERTIFICATE
    if confirmed and not certificate:
        return
    asked = find(names, _key(event, topics.ASKED_NAMES, event.name), event.end).expires != 0
    resolved = address.notes & _RESOLVED != 0
    if resolved and asked and address.signs & signs.HOSTED and not (certificate or event.signs & signs.PLAIN):
        return  # the address's name may be an alias of the one that is claimed
    if resolved and not (asked or certificate or event.signs & signs.PLAIN):
        # An encrypted hello gives the name of a CDN in the place of the one that the host looked up.
        event.name, event.domain = address.name, address.domain
        event.signs = event.signs & ~signs.OF_THE_NAME | address.signs
        return
    if not (certificate or resolved or (absent and (asked or visible))):
        return
    # Programs that keep an address for ever, or have their own resolver, do so over TLS with a good
    # certificate. The name then earns no trust, but the missing lookup is no evidence against the host.
    by_lookups = visible and (resolved or absent) and (certificate != 0 or event.signs & signs.PLAIN != 0)
    false = not confirmed and (by_lookups or certificate & signs.SELF_SIGNED != 0)
    event.signs = event.signs & ~signs.OF_THE_NAME | signs.DISPUTED | signs.FALSE_NAME * false
    event.domain = 0


@inlined
def _domain(names: Table, domain: int, event: Record) -> Record:
    return renewed(names, _key(event, topics.DOMAINS, domain), event, limits.NAME_LASTS)


@inlined
def _use_domain(names: Table, event: Record) -> None:
    """Note that the host uses the event's domain. Well-known domains are left out."""
    if event.signs & signs.WELL_KNOWN:
        return
    domain = _domain(names, event.domain, event)
    if period_of(event.start, HOUR) > period_of(domain.time, HOUR):
        domain.time = event.start
        event.signs |= signs.FIRST_IN_HOUR
    if event.kind == events.LOOKUP:
        event.signs |= domain.signs
    else:
        domain.signs |= signs.IN_USE

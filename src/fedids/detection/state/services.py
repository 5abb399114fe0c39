"""The prevalence of each service at this site, and how far that lowers a finding. It never erases one.

A service is a network, a port and a protocol, or else a named peer's domain. In stored fields, the other
hosts that have a finding on the same service are called `accomplices`.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR
from fedids.detection.peers import signs
from fedids.detection.state import marks, roles, uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, entry, find, key_of, period_of, record
from fedids.detection.state.tables.storage import stored_rows
from fedids.detection.state.tables.windows import (
    BUCKETS,
    WINDOW,
    Windows,
    add,
    add_distinct,
    bucket_of,
    has_member,
    slide,
    total,
    total_at,
)
from fedids.detection.store.database import Store

SERVICES = "services"
SERVICE = record(
    *WINDOW,  # the hosts that it has answered
    ("network", "i8"),
    ("first", "f8"),  # or zero while only stray times are known
    ("target", "i8"),  # the address that it is mostly reached at
    ("top", "i8"),
    ("hour", "i4"),  # the latest in which that address answered
    ("hours", "u4"),  # a bit for that hour and for each before it
    ("port", "i4"),
    ("protocol", "i2"),
    ("outbound", "?"),
    ("suspect", "?"),  # it has been part of a medium finding, so age does not make it established
)
# These are the bits of `notes` in a finding's context.
RARE, POPULAR, ESTABLISHED, NEW, GATEWAY, AMONG_OTHERS, CHRONIC = (1 << bit for bit in range(7))
WELL_KNOWN, OPEN_SITE, OF_A_DOMAIN, ROLE = (1 << bit for bit in range(7, 11))
LOWERING = POPULAR | ESTABLISHED | GATEWAY | OPEN_SITE | ROLE
# This figure of a domain's summary does what `suspect` does for a service.
_SUSPECT = 0
# A service's row serves all timelines, so no event's time can make it expire.
_ALWAYS = -np.inf


def stored(store: Store) -> np.ndarray:
    """Return the services as of the detector's last commit."""
    return stored_rows(store, SERVICES, SERVICE)


@inlined
def observe(services: Table, windows: Windows, event: Record) -> None:
    """Count a service's user, at its first use in each hour."""
    if events.is_inbound(event) or not uses.is_first_in(event, HOUR):
        return
    service = _service(services, event)
    if not event.flags & events.STRAY and (service.first == 0 or event.start < service.first):
        service.first = event.start
    service.suspect |= event.flags & events.SUSPECT != 0
    place = slide(service, service.values, event, limits.USERS_WINDOW)
    if place >= 0:
        before = bucket_of(event.previous, limits.USERS_WINDOW)
        if before > service.bucket - BUCKETS and service.values[before % BUCKETS] > 0:
            service.values[before % BUCKETS] -= 1
        service.values[place] += 1
    passed = period_of(event.start, HOUR) - service.hour
    if event.target != service.target and not 0 <= passed < 3:
        service.target, service.top, service.hours = event.target, event.top, 0
    if event.target == service.target and not -32 < passed < 0:
        service.hours = (np.int64(service.hours) << passed if 0 <= passed < 32 else 0) | 1
        service.hour += passed
    if events.is_outbound(event) and event.flags & events.ANSWERED and uses.is_first_in(event, DAY):
        add_distinct(windows, key_of(event, topics.SITE_HOSTS, 0), event.source, event, DAY)


@inlined
def observe_domain(windows: Windows, event: Record) -> None:
    """Count a domain's user. Sources that may be forged, and those that only relay, make nothing popular."""
    summary = add(windows, key_of(event, topics.DOMAIN_USERS, event.domain), event, limits.USERS_WINDOW, 0.0)
    if event.owner and not (event.signs & signs.RELAYED or event.roles & roles.RELAY):
        add_distinct(windows, summary.key, event.source, event, limits.USERS_WINDOW)


@inlined
def users_of(services: Table, key: int, event: Record) -> float:
    return total_at(find(services, key, _ALWAYS), event, limits.USERS_WINDOW)


@inlined
def weigh(services: Table, windows: Windows, vendors: Any, mark: Record, event: Record) -> None:
    """Fill in the mark's context, and its strength in that context.

    A model's mark changes nothing that a behaviour's context depends on.
    """
    thresholds, context = windows.thresholds, mark.context
    if mark.traits & marks.PER_FLOW:
        if not (mark.of_model and mark.strength > 0 and event.flags & events.FROM_HOME):
            return
        is_shared = event.signs & (signs.PROXIED | signs.TENANT)
        if events.is_outbound(event) and not is_shared and events.target_in(vendors, event):
            context.notes |= WELL_KNOWN
        context.notes |= ROLE * _is_work_of_a_role(event)
    if mark.traits & marks.LESS_AT_A_GATEWAY and event.roles & roles.GATEWAY and events.is_outbound(event):
        context.notes |= GATEWAY
    if event.signs & signs.WELL_KNOWN and (
        mark.traits & marks.OF_A_SERVICE or mark.detector == topics.DNS_TUNNEL
    ):
        # Stolen data is often left with a well-known file service.
        context.notes |= (
            OPEN_SITE if mark.detector == topics.UPLOAD and event.signs & signs.OPEN_SITE else WELL_KNOWN
        )
    elif mark.traits & (marks.OF_A_SERVICE | marks.FADES_WITH_AGE) and not events.is_inbound(event):
        if event.signs & signs.NAMED and mark.traits & marks.OF_A_SERVICE:
            _weigh_by_domain(windows, mark, event)
        else:
            _weigh_by_service(services, windows, mark, event)
        if min(mark.strength, mark.weighed) >= 1 and event.start - mark.since >= thresholds.chronic_after:
            context.notes |= CHRONIC
            mark.weighed += 1
        return
    mark.weighed = _weighed(thresholds, mark.strength, context)


@inlined
def _is_work_of_a_role(event: Record) -> bool:
    return bool(
        (event.roles & roles.RESOLVER and event.dst_port == ports.DNS)
        or (event.roles & roles.MAIL_SERVER and event.flags & ports.MAIL)
        or (event.roles & roles.PEER_TO_PEER and event.flags & ports.UNUSUAL and events.is_outbound(event))
    )


@inlined
def _weigh_by_service(services: Table, windows: Windows, mark: Record, event: Record) -> None:
    itself = not event.flags & events.FAILED or event.start - event.previous < limits.USERS_WINDOW
    if mark.of_model:
        service = find(services, uses.service_of(event), _ALWAYS)
        _weigh_by_use(windows, uses.service_of(event), service, service.suspect, itself, mark, event)
        return
    service = _service(services, event)
    _weigh_by_use(windows, service.key, service, service.suspect, itself, mark, event)
    service.suspect |= mark.weighed >= 1


@inlined
def _weigh_by_domain(windows: Windows, mark: Record, event: Record) -> None:
    """Weigh a mark by who else uses its domain.

    Who uses the peer's network says nothing of a name, since a CDN serves both good and bad ones.
    """
    key = key_of(event, topics.DOMAIN_USERS, event.domain)
    if mark.of_model:
        domain = find(windows.summaries, key, event.end)
    else:
        domain = add(windows, key, event, limits.USERS_WINDOW, 0.0)
    mark.context.notes |= OF_A_DOMAIN
    itself = has_member(windows, key, event.source, event)
    _weigh_by_use(windows, key, domain, domain.figures[_SUSPECT] > 0, itself, mark, event)
    if mark.weighed >= 1 and not mark.of_model:
        domain.figures[_SUSPECT] = 1


@inlined
def _weigh_by_use(
    windows: Windows, key: int, used: Record, suspect: bool, itself: bool, mark: Record, event: Record
) -> None:
    """Weigh a mark by the age and the users of `used`, which is the service or domain with this key.

    `itself` says whether the source is among those users.
    """
    thresholds, context = windows.thresholds, mark.context
    context.age = event.start - (min(used.first, mark.since) if used.first else mark.since)
    if context.age >= thresholds.established_after and not suspect:
        context.notes |= ESTABLISHED
    if mark.traits & marks.OF_A_SERVICE:
        _count_others(key, used, itself, windows, mark, event)
        watched = event.watched_in_all - context.age >= thresholds.new_after
        if context.age < thresholds.established_after and watched:
            context.notes |= NEW
    mark.weighed = _weighed(thresholds, mark.strength, context)


@inlined
def _service(services: Table, event: Record) -> Record:
    service = entry(services, uses.service_of(event), event, _ALWAYS)
    service.expires = event.end + limits.USE_LASTS
    service.network, service.port, service.protocol = event.network, event.dst_port, event.protocol
    service.outbound = events.is_outbound(event) and not event.signs & signs.PROXIED
    return service


@inlined
def _count_others(
    service_key: int, service: Record, itself: bool, windows: Windows, mark: Record, event: Record
) -> None:
    """Count the service's other users, with and without a finding, and note if it is rare or popular.

    A model's findings are counted apart from the behaviours', and single flagged flows are not counted.
    """
    thresholds, context = windows.thresholds, mark.context
    context.accomplices = _accomplices(windows, topics.ACCOMPLICES, service_key, event, not mark.of_model)
    is_recognised = mark.of_model and not mark.traits & marks.PER_FLOW
    if is_recognised:
        recognised = _accomplices(windows, topics.RECOGNISED_ACCOMPLICES, service_key, event, True)
        context.accomplices = max(context.accomplices, recognised)
    context.users = max(total_at(service, event, limits.USERS_WINDOW) - itself - context.accomplices, 0)
    hosts = total(windows, key_of(event, topics.SITE_HOSTS, 0), event, DAY)
    if hosts > 1:
        context.notes |= AMONG_OTHERS
    # A name that is popular on the Internet is not made doubtful by having one user here.
    is_ordinary = event.signs & (signs.NAMED | signs.UNKNOWN) == signs.NAMED
    if context.users == 0 and hosts >= thresholds.rare_among and not is_ordinary:
        context.notes |= RARE
    if context.users >= max(
        _users_to_be_popular(thresholds, hosts, is_recognised, event), context.accomplices
    ):
        context.notes |= POPULAR


@inlined
def _users_to_be_popular(thresholds: Record, hosts: float, is_recognised: bool, event: Record) -> float:
    """Return how many other users make a service popular, at a site with this many hosts."""
    # Models err most on web services, so one user that the model does not suspect speaks for the peer.
    if is_recognised and event.flags & ports.WEB and not event.signs & signs.UNFAMILIAR:
        return 1.0
    return float(max(thresholds.popular_among, thresholds.popular_share * hosts))


@inlined
def _accomplices(windows: Windows, topic: int, service_key: int, event: Record, joins: bool) -> float:
    """Count the other hosts with a finding on the service. If the source `joins`, it is one from now on."""
    key = key_of(event, topic, service_key)
    if joins:
        add_distinct(windows, key, event.source, event, limits.USERS_WINDOW)
    found = total(windows, key, event, limits.USERS_WINDOW)
    return max(found - has_member(windows, key, event.source, event), 0.0)


@inlined
def _weighed(thresholds: Record, strength: float, context: Any) -> float:
    if context.notes & WELL_KNOWN:
        return limits.LEAST_STRENGTH
    if context.notes & LOWERING:
        return max(min(strength, 3.5) - 1, limits.LEAST_STRENGTH)
    # Most of a large site's peers are rare, so that alone makes nothing of the weakest signs.
    if strength <= limits.LEAST_STRENGTH:
        return strength
    weighed = (
        strength
        + thresholds.rare_bonus * (context.notes & RARE > 0)
        + thresholds.new_bonus * (context.notes & NEW > 0)
    )
    # What many hosts do alike is most often a fleet's software, so a low finding stays low in an outbreak.
    return float(strength if context.accomplices and strength < 1 <= weighed else weighed)

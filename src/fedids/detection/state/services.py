"""What is ordinary at this site, and how far that lowers a finding. It never erases one."""

from typing import Any

import numpy as np

from fedids.core.arrays import gather, join
from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR
from fedids.detection.state import marks, roles, topics, uses
from fedids.detection.state.storage import stored_parts
from fedids.detection.state.tables import Table, entry, find, key_of, period_of, record
from fedids.detection.state.windows import (
    BUCKETS,
    WINDOW,
    Windows,
    add_distinct,
    bucket_of,
    slide,
    sum_of,
    total,
    total_at,
)
from fedids.detection.store import Store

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
# The notes of a finding's context.
RARE, POPULAR, ESTABLISHED, NEW, GATEWAY, AMONG_OTHERS, CHRONIC = (1 << bit for bit in range(7))
LOWERING = POPULAR | ESTABLISHED | GATEWAY
# A service's row serves all timelines, so no event's time can make it expire.
_ALWAYS = -np.inf


def stored(store: Store) -> np.ndarray:
    """The services as of the detector's last commit."""
    rows = join([np.zeros(0, SERVICE), *stored_parts(store, SERVICES, SERVICE)])[::-1]
    return gather(rows, np.unique(rows["key"], return_index=True)[1])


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
def users_of(services: Table, key: int, event: Record) -> float:
    return total_at(find(services, key, _ALWAYS), event, limits.USERS_WINDOW)


@inlined
def weigh(services: Table, windows: Windows, mark: Record, event: Record) -> None:
    """Give the mark its context, and its strength in that light."""
    context = mark.context
    if mark.traits & marks.PER_FLOW:
        return
    if mark.traits & marks.LESS_AT_A_GATEWAY and event.roles & roles.GATEWAY and events.is_outbound(event):
        context.notes |= GATEWAY
    if not mark.traits & (marks.OF_A_SERVICE | marks.FADES_WITH_AGE) or events.is_inbound(event):
        mark.weighed = _weighed(mark.strength, context)
        return
    service = _service(services, event)
    first = min(service.first, mark.since) if service.first else mark.since
    context.age = event.start - first
    if context.age >= limits.ESTABLISHED_AFTER and not service.suspect:
        context.notes |= ESTABLISHED
    if mark.traits & marks.OF_A_SERVICE:
        _count_others(service, windows, context, event)
        if context.age < limits.ESTABLISHED_AFTER and event.watched_in_all - context.age >= limits.NEW_AFTER:
            context.notes |= NEW
    mark.weighed = _weighed(mark.strength, context)
    service.suspect |= mark.weighed >= 1
    if min(mark.strength, mark.weighed) >= 1 and event.start - mark.since >= limits.CHRONIC_AFTER:
        context.notes |= CHRONIC
        mark.weighed += 1


@inlined
def _service(services: Table, event: Record) -> Record:
    service = entry(services, uses.service_of(event), event, _ALWAYS)
    service.expires = event.end + limits.USE_LASTS
    service.network, service.port, service.protocol = event.network, event.dst_port, event.protocol
    service.outbound = events.is_outbound(event)
    return service


@inlined
def _count_others(service: Record, windows: Windows, context: Any, event: Record) -> None:
    key = key_of(event, topics.ACCOMPLICES, service.key)
    context.accomplices = max(
        sum_of(add_distinct(windows, key, event.source, event, limits.USERS_WINDOW).values) - 1, 0
    )
    itself = not event.flags & events.FAILED or event.start - event.previous < limits.USERS_WINDOW
    context.users = max(total_at(service, event, limits.USERS_WINDOW) - itself - context.accomplices, 0)
    hosts = total(windows, key_of(event, topics.SITE_HOSTS, 0), event, DAY)
    if hosts > 1:
        context.notes |= AMONG_OTHERS
    if context.users == 0 and hosts >= limits.RARE_AMONG:
        context.notes |= RARE
    if context.users >= max(limits.POPULAR_AMONG, limits.POPULAR_SHARE * hosts, context.accomplices):
        context.notes |= POPULAR


@inlined
def _weighed(strength: float, context: Any) -> float:
    if context.notes & LOWERING:
        return max(min(strength, 3.5) - 1, limits.LEAST_STRENGTH)
    # Most of a large site's peers are rare, so that alone makes nothing of the weakest signs.
    if strength <= limits.LEAST_STRENGTH:
        return strength
    weighed = (
        strength
        + limits.RARE_BONUS * (context.notes & RARE > 0)
        + limits.NEW_BONUS * (context.notes & NEW > 0)
    )
    # What many hosts do alike is most often a fleet's software, so a low finding stays low in an outbreak.
    return float(strength if context.accomplices and strength < 1 <= weighed else weighed)

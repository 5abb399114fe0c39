"""Which services have answered each host, and since when. A service is a network, a port and a protocol."""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, find, key_of, mix, period_of, record, renewed

USE = record(("first", "f8"), ("last", "f8"))
NEVER = -1e15


@inlined
def service_of(event: Record) -> int:
    return mix(event.network, events.service_port(event))


@inlined
def use_key(event: Record) -> int:
    return key_of(event, topics.ONLY, mix(event.source, service_of(event)))


@inlined
def observe(uses: Table, event: Record) -> None:
    """Set the event's `previous` to when its service last answered its source, and flag a new use."""
    event.previous = NEVER
    if events.is_inbound(event):
        return
    key = use_key(event)
    if event.flags & events.FAILED:
        earlier = find(uses, key, event.end)
        if earlier.expires != 0:
            event.previous = earlier.last
            if event.flags & events.TO_HOME:  # outside, a service is a whole network
                event.flags |= events.ANSWERED_BEFORE
        return
    if events.is_outbound(event) and events.is_half_open(event):  # forged packets must make nothing popular
        event.previous = event.start
        return
    owner = event.owner
    if not event.flags & events.COMPLETED:  # sources that may be forged share one owner
        event.owner = 0
    use = renewed(uses, key, event, limits.USE_LASTS)
    event.owner = owner
    if use.first == 0:
        use.first = event.start
    else:
        event.previous = use.last
    # A long connection is logged late, and must not make the next one seem the first of its hour.
    if event.start > use.last or event.end < use.last - DAY:
        use.last = event.start
    if event.start - use.first < DAY:
        event.flags |= events.NEWLY_USED


@inlined
def is_first_in(event: Record, seconds: float) -> bool:
    """Tell whether this is the service's first answer to the source in this hour or day of the clock."""
    return not event.flags & events.FAILED and period_of(event.start, seconds) > period_of(
        event.previous, seconds
    )

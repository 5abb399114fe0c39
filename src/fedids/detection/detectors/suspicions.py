"""The daily allowance of home hosts that get a low incident for a model's mere suspicion.

A model that suspects more of a site's hosts than a few has met traffic that it does not know. Its suspicions
of further hosts, and of sources that are outside or may be forged, count only where a behaviour finds the
same flows.
"""

from fedids.core.compiled import inlined
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.state import marks
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of
from fedids.detection.state.tables.windows import Windows, add_distinct, has_member, total

_CLAIMS = sum(1 << marks.FAMILIES.index(family) for family in ("botnet", "scan"))


@inlined
def observe(windows: Windows, event: Record) -> None:
    """Count the source against the allowance, or clear the event's suspicion if there is no room for it."""
    key = key_of(event, topics.SUSPECTED_HOSTS, 0)
    has_room = total(windows, key, event, DAY) < windows.thresholds.suspected_hosts
    if (
        event.flags & events.FROM_HOME
        and event.flags & events.REAL
        and (has_room or has_member(windows, key, event.source, event))
    ):
        add_distinct(windows, key, event.source, event, DAY)
    else:
        event.flags ^= events.MODEL_SUSPECTS
        event.claimed &= ~_CLAIMS

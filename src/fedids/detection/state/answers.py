"""The outside addresses that any host of the site has looked up in DNS.

One machine may look a name up from its IPv6 address and connect from its IPv4 one. A sensor may see a
resolver's lookups, but not all of its clients'. So a missing lookup is evidence only if no host here made it.
"""

from typing import Any

from fedids.core.compiled import compiled
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.peers import signs
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, find, is_full, key_of, record, renewed

ANSWER = record(("signs", "u4"))


@compiled
def observe(first: int, answers: Table, batch: Any) -> int:
    """Note each DNS answer, and flag the flows and claims whose address some host has looked up."""
    for row in range(first, len(batch)):
        if is_full(answers):
            return row
        event = batch[row]
        if event.kind == events.LOOKUP or not (events.is_outbound(event) and event.flags & events.FROM_HOME):
            continue
        key = key_of(event, topics.ONLY, event.target)
        if event.kind == events.ANSWER:
            answer = renewed(answers, key, event, limits.NAME_LASTS)
            # Some clients follow a name's aliases themselves, and look up only its CDN's name again.
            # That is believed of a CDN that attackers are not known to rent.
            is_alias = event.signs & (signs.HOSTED | signs.OPEN_SITE) == signs.HOSTED
            known = is_alias or not event.signs & (signs.UNKNOWN | signs.TENANT)
            answer.signs |= signs.RESOLVED_HERE | signs.KNOWN_HERE * known
        else:
            event.signs |= find(answers, key, event.end).signs
    return len(batch)

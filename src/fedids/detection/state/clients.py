"""What the site's other traffic shows of a client: whether it only relays, and whether its software
is rare.
"""

from fedids.core.compiled import inlined
from fedids.detection import limits
from fedids.detection.ingest import events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY
from fedids.detection.peers import signs
from fedids.detection.state import roles
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import key_of, mix, renewed
from fedids.detection.state.tables.windows import Windows, add, add_distinct, has_member, sum_of, total

# Some browsers have another fingerprint on each connection, so one counts only once it has been seen again.
_LEAST_USES = 3
# A scanner that tests web servers for open proxies makes fewer requests than this to each.
_LEAST_PROXIED = 6


@inlined
def note_relaying(windows: Windows, event: Record) -> None:
    """Flag what a proxy or a resolver does on behalf of a client, so that it is not blamed for that."""
    if event.kind == events.CLAIM and event.signs & signs.PROXIED and events.is_internal(event):
        asked = mix(key_of(event, topics.RELAYED_PEERS, event.target), event.name)
        renewed(windows.members, asked, event, DAY)
    elif event.signs & signs.PROXIED and event.kind == events.CONNECTION:
        add(windows, key_of(event, topics.PROXIED_FLOWS, event.target), event, DAY, 1.0)
    elif event.kind == events.LOOKUP:
        event.signs |= signs.RELAYED * (event.roles & (roles.FORWARDER | roles.RELAY) != 0)
    elif event.roles & roles.RELAY and events.is_outbound(event):
        if event.name:
            relayed = has_member(
                windows, key_of(event, topics.RELAYED_PEERS, event.source), event.name, event
            )
            event.signs |= signs.RELAYED * relayed
        elif event.flags & ports.WEB:  # without a name, nobody can tell whose call it is
            carried = total(windows, key_of(event, topics.PROXIED_FLOWS, event.source), event, DAY)
            event.roles |= roles.GATEWAY * (carried >= _LEAST_PROXIED)


@inlined
def note_fingerprint(windows: Windows, event: Record) -> None:
    """Count the hosts that use a TLS fingerprint, and flag a doubtful flow if only its source does."""
    key, everybody = key_of(event, topics.FINGERPRINTS, event.client), key_of(event, topics.TLS_CLIENTS, 0)
    if event.kind == events.CLAIM:
        add_distinct(windows, key, event.source, event, limits.USERS_WINDOW).figures[0] += 1
        add_distinct(windows, everybody, event.source, event, limits.USERS_WINDOW)
    elif event.signs & (signs.UNFAMILIAR | signs.BARE | signs.DISPUTED):
        users = add_distinct(windows, key, event.source, event, limits.USERS_WINDOW)
        hosts = total(windows, everybody, event, limits.USERS_WINDOW)
        if (
            sum_of(users.values) == 1
            and users.figures[0] >= _LEAST_USES
            and hosts >= windows.thresholds.rare_among
        ):
            event.signs |= signs.RARE_CLIENT

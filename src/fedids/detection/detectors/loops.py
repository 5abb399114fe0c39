"""The compiled loops that take a batch of events through the summaries and the behaviours.

`before_site` and `of_each_host` run in parallel, each on one shard's events and tables. The others run on all
events and on the site's tables. Each loop takes events in order, and learns of the other loops' tables only
through what they wrote into the event. So neither the size of a batch nor the number of cores changes a
result.

A loop begins at `first`, and returns the place at which it ended or found a table full.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined, subroutine
from fedids.detection.detectors import suspicions
from fedids.detection.detectors.behaviours import (
    background,
    bulk_mail,
    chain,
    flood,
    guessing,
    icmp_tunnel,
    lateral_movement,
    long_connection,
    port_scan,
    sweep,
    upload,
)
from fedids.detection.detectors.behaviours.callbacks import (
    beacon,
    dead_server,
    recognised_calls,
    rhythm,
    rotation,
    sampled_calls,
)
from fedids.detection.detectors.behaviours.dns import dns_beacon, dns_tunnel, dns_volume, generated_names
from fedids.detection.detectors.behaviours.system_logs import logins, web_attacks
from fedids.detection.ingest import actions, events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.limits import HOUR
from fedids.detection.peers import signs
from fedids.detection.state import clients, conversations, names, roles, services, uses
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import (
    Table,
    entry,
    fetch_entry,
    fetch_row,
    fetch_slot,
    find,
    is_full,
    key_of,
    mix,
)
from fedids.detection.state.tables.windows import Windows, are_full

# Rows are stored by shard, so this is a part of the state's format. More cores than this are of no use.
SHARDS = 8
# A loop prefetches memory this many events before it needs it.
_AHEAD = 6
_EVENT_BYTES, _USE_BYTES = events.EVENT.itemsize, uses.USE.itemsize
_SCORED = events.PLACED | events.UNICAST


@inlined
def _is_scored(event: Record) -> bool:
    return bool(event.flags & (_SCORED | events.REPEAT) == _SCORED)


@inlined
def _is_finished_flow(event: Record) -> bool:
    return bool(event.kind == events.CONNECTION and not event.flags & events.ONGOING)


@inlined
def _is_use(event: Record) -> bool:
    return bool(event.kind == events.CONNECTION or event.kind == events.USE)


@compiled
def divide(batch: Any, rows: Any, counts: Any) -> None:
    """Number the events, and list in `rows` those of each shard."""
    for row in range(len(batch)):
        event, host = batch[row], mix(batch[row].source, 0)
        event.row, event.owner = row, host >> 32 | 1
        if _is_scored(event):
            rows[host % SHARDS, counts[host % SHARDS]] = row
            counts[host % SHARDS] += 1


@compiled
def before_site(
    first: int,
    use_table: Table,
    name_table: Table,
    dns_clients: Table,
    vendors: Any,
    thresholds: Record,
    batch: Any,
    rows: Any,
) -> int:
    """In one shard, give each flow its peer, and note when its service last answered its source."""
    last = len(rows) - 1
    for place in range(first, len(rows)):
        if is_full(use_table) or is_full(name_table) or is_full(dns_clients):
            return place
        fetch_row(batch, rows[min(place + 3 * _AHEAD, last)], _EVENT_BYTES)
        fetch_slot(use_table, uses.use_key(batch[rows[min(place + 2 * _AHEAD, last)]]))
        fetch_entry(use_table, uses.use_key(batch[rows[min(place + _AHEAD, last)]]), _USE_BYTES)
        event = batch[rows[place]]
        if _is_use(event):
            uses.observe(use_table, event)
        if event.kind != events.CONNECTION or names.are_used(dns_clients):
            names.observe(name_table, dns_clients, use_table, vendors, thresholds, event)
    return len(rows)


@compiled
def across_hosts(first: int, windows: Windows, hosts: Table, batch: Any) -> int:
    """Update the hosts' roles, and run the behaviours that depend on other hosts."""
    for row in range(first, len(batch)):
        if are_full(windows) or is_full(hosts):
            return row
        event = batch[row]
        is_scored = _is_scored(event) and event.kind != events.ANSWER
        if is_scored:
            roles.observe(hosts, windows, event)
        if event.flags & events.MODEL_SUSPECTS and event.flags & events.PLACED:
            suspicions.observe(windows, event)
        if not is_scored:
            continue
        clients.note_relaying(windows, event)
        if event.client:
            clients.note_fingerprint(windows, event)
        if event.kind == events.LOOKUP:
            dns_tunnel.count_relayed(windows, event)
        elif _is_finished_flow(event):
            if event.flags & ports.MAIL:
                event.served = roles.clients(windows, topics.MAIL_CLIENTS, event)
            elif event.flags & events.FAILED and event.dst_port >= ports.HIGH and events.is_outbound(event):
                event.served = roles.clients(windows, topics.PEER_PORTS, event)
            recognised_calls.excuse_file_sharing(windows, event)
            guessing.count_transfers(windows, event)
            dead_server.watch_link(windows, event)
            dns_volume.observe(windows, event)
            if events.is_inbound(event) and event.flags & events.FAILED and sweep.is_probe(event):
                background.observe(windows, event)
    return len(batch)


@compiled
def of_each_host(
    first: int, windows: Windows, table: Table, rings: Table, batch: Any, rows: Any, scratch: Any
) -> int:
    """In one shard, run the behaviours that one source's traffic shows. `table` holds the conversations."""
    last = len(rows) - 1
    for place in range(first, len(rows)):
        if are_full(windows) or is_full(table) or is_full(rings):
            return place
        fetch_row(batch, rows[min(place + 3 * _AHEAD, last)], _EVENT_BYTES)
        later, next_one = batch[rows[min(place + 2 * _AHEAD, last)]], batch[rows[min(place + _AHEAD, last)]]
        if events.is_outbound(later):
            fetch_slot(table, conversations.conversation_key(later))
            fetch_slot(rings, conversations.conversation_key(later))
        if events.is_outbound(next_one):
            fetch_entry(table, conversations.conversation_key(next_one), 128)
            fetch_entry(rings, conversations.conversation_key(next_one), 128)
        event = batch[rows[place]]
        if event.kind == events.LOOKUP and not events.is_inbound(event):
            dns_tunnel.observe(windows, event)
            generated_names.observe(windows, event)
            dns_beacon.observe(windows, table, rings, event, scratch)
        if event.signs & signs.RELAYED:
            continue
        if event.kind == events.CLAIM and event.signs & signs.LATE:
            _observe_late_claim(windows, table, rings, event, scratch)
        if event.kind != events.CONNECTION:
            continue
        if _is_finished_flow(event):
            bulk_mail.observe(windows, event)
        if events.is_outbound(event) and event.flags & events.REQUEST:
            _observe_call(windows, table, rings, event, scratch)
        elif _is_finished_flow(event):
            flood.observe_source(windows, event, -1)
        if _is_finished_flow(event):
            if not event.flags & events.BACKGROUND:
                sweep.observe(windows, event)
                port_scan.observe(windows, event)
            if event.sampling == 1:
                guessing.observe(windows, event)
    return len(rows)


@inlined
def _observe_call(windows: Windows, table: Table, rings: Table, event: Record, scratch: Any) -> None:
    """Run the behaviours of an outbound connection."""
    marked = windows.marked[0]
    if event.flags & events.ONGOING:
        conversation = find(table, conversations.conversation_key(event), event.end)
        long_connection.observe(windows, event)
    else:
        if (
            event.peer != event.target
            and find(table, conversations.conversation_key(event), event.end).expires == 0
        ):
            conversations.take_over(table, rings, event)
        conversation = conversations.observe(table, event)
        long_connection.observe(windows, event)
        if windows.marked[0] > marked:
            conversation.counted += windows.marks[marked + 1].fresh
        flood.observe_source(windows, event, np.int64(conversation.rushed))
        # Every host keeps its clock by the clock, and every mail server retries by it.
        is_routine = event.flags & events.HOUSEKEEPING or bulk_mail.delivers_mail(windows.thresholds, event)
        if is_routine:
            event.flags |= events.ROUTINE
        elif events.is_barely_sampled(event):
            sampled_calls.observe(windows, conversation, event)
        else:
            if event.signs & chain.SHOWN_BY:
                chain.observe(windows, conversation, event)
                event.signs |= conversation.signs
            if events.is_icmp(event):
                icmp_tunnel.observe(windows, event)
            beacon.observe(windows, rings, conversation, event, scratch)
            if conversation.calls >= windows.thresholds.beacon_calls:
                ring = find(rings, conversation.key, event.end)
                event.flags |= events.MANY_CALLS | events.REGULAR * (ring.figures[rhythm.CALL_SHARE] > 0)
            dead_server.observe(windows, conversation, event)
            recognised_calls.observe(windows, conversation, event)
            rotation.observe(windows, rings, conversation, event, scratch)
    upload.observe(windows, conversation, event)


@subroutine
def _observe_late_claim(windows: Windows, table: Table, rings: Table, event: Record, scratch: Any) -> None:
    """Let a handshake or request that was read after its flow stand for that flow, under the name.

    The flow itself was counted under its address.
    """
    by_address = find(table, key_of(event, topics.ONLY, event.conversation), event.end)
    was_nameless = by_address.first - 1 <= event.start <= by_address.last + 2 or event.signs & signs.PROXIED
    if event.signs & signs.NAMED and events.is_outbound(event) and was_nameless:
        event.claimed |= (by_address.counted > 0) << conversations.BOTNET
        beacon.observe(windows, rings, conversations.observe(table, event), event, scratch)
    key = conversations.conversation_key(event)
    if (
        event.signs & chain.SHOWN_BY
        and events.is_outbound(event)
        and find(table, key, event.end).expires != 0
    ):
        chain.observe(windows, entry(table, key, event, event.end), event)


@compiled
def of_actions(first: int, windows: Windows, batch: Any, rows: Any, details: Any) -> int:
    """Run the behaviours that hosts' own logs show. The actions at `rows` have these `details`."""
    for place in range(first, len(rows)):
        if are_full(windows):
            return place
        event, detail = batch[rows[place]], details[place]
        logins.observe(windows, event, detail)
        if detail.service == actions.WEB:
            web_attacks.observe(windows, event, detail)
    return len(rows)


@compiled
def in_context(
    first: int, windows: Windows, table: Table, vendors: Any, batch: Any, marks: Any, weighed: Any
) -> int:
    """Count who uses each service in `table`, and weigh the `marks`, which are in event order, by that.

    `weighed[0]` counts the marks that are done. `vendors` holds the bounds of the vendors' service ranges.
    """
    for row in range(first, len(batch)):
        if are_full(windows) or is_full(table):
            return row
        later = batch[min(row + 2 * _AHEAD, len(batch) - 1)]
        next_one = batch[min(row + _AHEAD, len(batch) - 1)]
        if uses.is_first_in(later, HOUR):
            fetch_slot(table, uses.service_of(later))
        if uses.is_first_in(next_one, HOUR):
            fetch_entry(table, uses.service_of(next_one), 128)
        event = batch[row]
        if event.signs & signs.FIRST_IN_HOUR:
            services.observe_domain(windows, event)
        if _is_use(event) and _is_scored(event):
            services.observe(table, windows, event)
            if _is_finished_flow(event):
                lateral_movement.observe(windows, table, event)
                flood.observe_target(windows, event)
        while weighed[0] < len(marks) and marks[weighed[0]].event == row:
            services.weigh(table, windows, vendors, marks[weighed[0]], event)
            weighed[0] += 1
    return len(batch)

"""Finding the addresses of the machines that system logs know only by name.

A name gets its address from a DHCP lease, from a computer's logon to its own account, or from the connections
that carried its server's logins and requests. A name that a client merely claims has the address that last
claimed it. That holds for a few minutes, and only for other such claims.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from fedids.core.arrays import gather, join
from fedids.core.compiled import compiled, inlined
from fedids.detection import limits
from fedids.detection.ingest import actions, events, ports
from fedids.detection.ingest.events import Record
from fedids.detection.ingest.pieces import Piece
from fedids.detection.limits import HOUR, MINUTE
from fedids.detection.state.tables import topics
from fedids.detection.state.tables.hash_table import Table, find, is_full, key_of, mix, record, renewed
from fedids.features.keys import address_keys, address_of_key, text_keys

# A row belongs to a machine's name, or else to a client whose action waits for its connection.
MACHINE = record(
    ("host", "i8"),  # the key of its events, or the name of the server that the client used
    ("address", "i8"),  # its key outside any tenant; `top` is the address's high half
    ("top", "i8"),
    ("time", "f8"),  # of the client's latest action
    ("votes", "i4"),
    ("at_home", "?"),
)
# `observe` reads an event's names and addresses from such a row, and fills in the addresses that it finds. An
# address is its key and its high half.
RESOLUTION = np.dtype(
    [
        ("row", "i8"),
        ("client", "i8"),
        ("server", "i8"),
        ("source", "i8", 2),
        ("target", "i8", 2),
        ("is_proof", "?"),  # the event proves that the source has the client's name
        ("is_claim", "?"),  # the client chose that name itself
        ("lacks_source", "?"),
        ("lacks_target", "?"),
    ],
    align=True,
)
# Without the client's port, a connection to another server may match by chance. So a server's address needs
# several matches, which are called votes.
_VOTES, _MOST_VOTES = 3, 10
_CLAIM_LASTS, _NO_PORT = 10 * MINUTE, -1


def resolutions_of(pieces: Sequence[Piece], batch: np.ndarray, with_connections: bool) -> np.ndarray:
    """Return a row of `RESOLUTION` for each event that has or needs a machine's address, in order."""
    parts = [np.zeros(0, RESOLUTION)]
    for piece in pieces:
        if piece.kind not in (events.ACTION, events.LEASE, events.CONNECTION, events.TRAFFIC):
            continue
        table, rows, end, column = piece.table, piece.rows, "source", "src_ip"
        if piece.kind in (events.CONNECTION, events.TRAFFIC):
            # A router's records come in time, long before the connection that is joined from them.
            wanted = events.PLACED | events.TO_HOME | events.ANSWERED * (piece.kind == events.CONNECTION)
            tested = wanted | events.LONE_SYN
            if not (with_connections and (inbound := piece.flags & tested == wanted).any()):
                continue
            table = table.select("dst_ip").filter(inbound)
            rows = rows[inbound]
            end = "target"
            column = "dst_ip"
        own = np.zeros(len(rows), RESOLUTION)
        own["row"], own[end] = rows, np.column_stack(address_keys(table[column])).view(np.int64)
        if piece.kind == events.LEASE:
            own["client"] = text_keys(actions.short_names(table["name"])).view(np.int64)
            own["is_proof"] = True
        elif (details := piece.details) is not None:
            for field in ("client", "server", "lacks_source", "lacks_target"):
                own[field] = details[field]
            own["is_proof"] = details["outcome"] == actions.MACHINE
            own["is_claim"] = details["client"] != details["server"]
        for name in ("client", "server"):
            own[name][own[name] != 0] ^= piece.tenancy.salt
        parts.append(own)
    resolutions = join(parts)
    return gather(resolutions, np.argsort(resolutions["row"]))


def write_addresses(piece: Piece, resolutions: np.ndarray) -> None:
    """Put the addresses that `observe` has found in place of the names in a piece of actions."""
    own = gather(resolutions, np.searchsorted(resolutions["row"], piece.rows))
    assert piece.details is not None
    for end, column in (("source", "src_ip"), ("target", "dst_ip")):
        places = np.flatnonzero(piece.details[f"lacks_{end}"] & ~own[f"lacks_{end}"])
        if len(places):
            _, firsts, numbers = np.unique(own[end][places, 0], return_index=True, return_inverse=True)
            texts = pl.Series([address_of_key(*address) for address in own[end][places[firsts]].tolist()])
            piece.table = piece.table.with_columns(piece.table[column].scatter(places, texts.gather(numbers)))


@compiled
def observe(first: int, table: Table, batch: Any, resolutions: Any) -> int:
    """Learn the addresses of names, and give each end of an action the key of its address, if known."""
    for place in range(first, len(resolutions)):
        if is_full(table):
            return place
        resolution = resolutions[place]
        event = batch[resolution.row]
        if event.kind == events.CONNECTION or event.kind == events.TRAFFIC:
            if event.flags & events.ANSWERED or not events.is_half_open(event):
                _match(table, event, resolution)
        elif resolution.client and resolution.is_proof:
            _learn(
                table, key_of(event, topics.MACHINES, resolution.client), event, resolution, limits.ROLE_LASTS
            )
        elif event.kind == events.ACTION:
            if resolution.client:
                _find_source(table, event, resolution)
            if resolution.lacks_target:
                _find_target(table, event, resolution)
    return len(resolutions)


@inlined
def _learn(table: Table, key: int, event: Record, resolution: Record, seconds: float) -> None:
    row = renewed(table, key, event, seconds)
    row.host, row.address, row.top = event.source, resolution.source[0], resolution.source[1]
    row.votes, row.at_home = _VOTES, event.flags & events.FROM_HOME != 0


@inlined
def _find_source(table: Table, event: Record, resolution: Record) -> None:
    claim = key_of(event, topics.CLAIMED_NAMES, resolution.client)
    if not resolution.lacks_source:
        _learn(table, claim, event, resolution, _CLAIM_LASTS)
        return
    row = find(table, claim, event.end)
    if not (resolution.is_claim and row.votes):
        row = find(table, key_of(event, topics.MACHINES, resolution.client), event.end)
    if row.votes >= _VOTES:
        events.give_keys(event, row.host, event.target)
        event.flags = event.flags & ~events.FROM_HOME | events.FROM_HOME * row.at_home
        resolution.source[0], resolution.source[1], resolution.lacks_source = row.address, row.top, False


@inlined
def _waiting_key(event: Record, port: int) -> int:
    return key_of(event, topics.WAITING_ACTIONS, mix(event.source, port))


@inlined
def _find_target(table: Table, event: Record, resolution: Record) -> None:
    row = find(table, key_of(event, topics.MACHINES, resolution.server), event.end)
    if row.votes >= _VOTES:
        events.give_keys(event, event.source, row.host)
        event.flags |= events.TIED
        resolution.target[0], resolution.target[1], resolution.lacks_target = row.address, row.top, False
    # A server that is well known is checked again only once an hour.
    is_fresh = row.votes >= _VOTES and row.expires > event.end + limits.ROLE_LASTS - HOUR
    if not is_fresh and (event.src_port > 0 or event.flags & ports.WEB):
        waiting = renewed(table, _waiting_key(event, event.src_port), event, 10 * MINUTE)
        waiting.host, waiting.time = resolution.server, event.start


@inlined
def _match(table: Table, event: Record, resolution: Record) -> None:
    """If this connection or record carried an action, vote for its target as that action's server."""
    waiting, votes = find(table, _waiting_key(event, event.src_port), event.start), _VOTES
    has_voted = event.kind == events.CONNECTION and event.flags & events.JOINED != 0  # through its records
    if waiting.host == 0 and event.dst_port in ports.WEB_SERVERS and not has_voted:
        waiting, votes = find(table, _waiting_key(event, _NO_PORT), event.start), 1
    if waiting.host and event.start - limits.CLOCKS_APART <= waiting.time <= event.end + limits.CLOCKS_APART:
        row = renewed(table, key_of(event, topics.MACHINES, waiting.host), event, limits.ROLE_LASTS)
        row.votes = min(row.votes + (votes if row.host == event.target else -votes), _MOST_VOTES)
        if row.votes <= 0:
            row.host, row.address, row.top = event.target, resolution.target[0], resolution.target[1]
            row.votes, row.at_home = votes, True

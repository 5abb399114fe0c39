"""How long and how regularly the site has used each name and each TLS client.

A site vouches for what is established here, and doubts a listing of what is in common use.
"""

from typing import Any

import numpy as np

from fedids.core.compiled import compiled, inlined
from fedids.detection import limits
from fedids.detection.ingest import events
from fedids.detection.ingest.events import Record
from fedids.detection.limits import DAY, HOUR
from fedids.detection.peers import signs
from fedids.detection.state import texts
from fedids.detection.state.tables.hash_table import Table, entry, is_full, period_of, record
from fedids.detection.state.tables.storage import stored_rows
from fedids.detection.store.database import Store

NAMES, CLIENTS = "prevalence of names", "prevalence of clients"
# With fewer users, a long life says little: a quiet bot has one too.
COMMON_AMONG = 3
# A row's key is that of its text. It serves all timelines and tenants.
PREVALENCE = record(
    ("first", "f8"),
    ("last", "f8"),
    ("users", "i8", COMMON_AMONG),  # the first hosts to use the name
    ("hour", "i4"),  # the latest in which it was used
    ("hours", "u4"),  # a bit for that hour and for each before it
    ("suspect", "?"),  # it has been a part of a finding of medium strength or above
    ("common", "?"),  # it had `COMMON_AMONG` users, and had lasted a week, before it became suspect
    ("ordinary", "?"),  # the client has been used to reach a known name
)
_LOOKED_UP = signs.LOOKED_UP | signs.DISPUTED | signs.WELL_KNOWN | signs.NOT_PUBLIC


def is_established(rows: np.ndarray) -> np.ndarray:
    """Tell which rows have been in use for a week without a finding.

    A browser's fingerprint stays established even if malware has used it too.
    """
    lasting = rows["last"] - rows["first"] >= limits.ESTABLISHED_AFTER
    return np.asarray(lasting & (rows["ordinary"] | ~rows["suspect"]))


def is_common_service(services: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """Tell, for each of some connections to one network, whether its port there is in common use."""
    rows = services[services["network"] == calls["network"][0]]
    lasting = (rows["first"] != 0) & (rows["first"] <= calls["start"].min() - limits.ESTABLISHED_AFTER)
    common = lasting & ~rows["suspect"] & (rows["values"].sum(axis=1) >= COMMON_AMONG)
    return np.isin(calls["dst_port"], rows["port"][common])


def stored(store: Store, table: str) -> np.ndarray:
    return stored_rows(store, table, PREVALENCE)


def stored_texts(store: Store, rows: np.ndarray) -> list[str]:
    """Return the names or fingerprints of these rows, in order. Forgotten ones are left out."""
    if not len(rows):
        return []
    known = stored_rows(store, texts.TEXTS, texts.TEXT)
    known = known[np.isin(known["key"], rows["key"])]
    by_key = dict(zip(known["key"].tolist(), texts.names_in(known), strict=True))
    return [by_key[key] for key in rows["key"].tolist() if key in by_key]


@compiled
def observe_clients(first: int, clients: Table, batch: Any) -> int:
    """Count each named flow's client, and flag the flow if that client is an ordinary one here."""
    for row in range(first, len(batch)):
        if is_full(clients):
            return row
        event = batch[row]
        if event.client and _is_outbound_connection(event):
            client = _used(clients, np.int64(event.client), event)
            client.ordinary |= event.signs & (signs.NAMED | signs.UNKNOWN | signs.NOT_PUBLIC) == signs.NAMED
            if client.ordinary:
                event.flags |= events.ORDINARY_CLIENT
    return len(batch)


@compiled
def observe_scored(first: int, names: Table, clients: Table, batch: Any, suspect: Any) -> int:
    """Count the names that hosts have looked up and connected to.

    `suspect` says for each event whether it has a finding of medium strength or above.
    """
    for row in range(first, len(batch)):
        if is_full(names) or is_full(clients):
            return row
        event = batch[row]
        if event.signs & _LOOKED_UP == signs.LOOKED_UP and _is_outbound_connection(event):
            name = _used(names, event.name, event)
            name.suspect |= suspect[row]
            for place in range(COMMON_AMONG):
                if name.users[place] == 0 or name.users[place] == event.source:
                    name.users[place] = event.source
                    break
            lasting = name.last - name.first >= limits.ESTABLISHED_AFTER
            name.common |= lasting and name.users[COMMON_AMONG - 1] != 0 and not name.suspect
        if suspect[row] and event.client and _is_outbound_connection(event):
            _used(clients, np.int64(event.client), event).suspect = True
    return len(batch)


@inlined
def _is_outbound_connection(event: Record) -> bool:
    is_flow = event.kind == events.CONNECTION or (event.kind == events.CLAIM and event.signs & signs.LATE)
    return bool(is_flow and events.is_outbound(event) and not event.flags & (events.STRAY | events.REPEAT))


@inlined
def _used(table: Table, key: Any, event: Record) -> Record:
    row = entry(table, key, event, event.end)
    row.first = min(row.first, event.start) if row.first else event.start
    row.last = max(row.last, event.start)
    # Most names, and the fingerprints of a browser that varies its own, are never seen again.
    row.expires = row.last + (limits.USE_LASTS if row.last - row.first > HOUR else 2 * DAY)
    passed = period_of(event.start, HOUR) - row.hour
    if passed >= 0 and event.flags & events.ANSWERED:
        row.hours = (np.int64(row.hours) << passed if passed < 32 else 0) | 1
        row.hour += passed
    return row

"""Migrating a state of format version 2, by turning its recent traffic into events for the engine to read.

That version kept the last days' flows and lookups, which of them incidents had counted, each host's uses of
services, and the hosts' roles. The engine still has the same keys for hosts and networks.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
import safetensors.numpy

from fedids.detection.ingest import events
from fedids.detection.ingest.addresses import Home
from fedids.detection.ingest.name_events import name_events
from fedids.detection.ingest.pieces import Piece
from fedids.detection.peers.knowledge import Knowledge
from fedids.detection.state import marks, roles
from fedids.detection.store.database import Store
from fedids.flows.record import NAMES, NO_NAMES

_JOURNALS = ("contacts", "lookups", "counted", "usage", "roles", "activity", "peer names")
_IN_JOURNALS = f"FROM journal WHERE name IN {_JOURNALS}"
_ROLES = {
    "resolver": roles.RESOLVER,
    "mail server": roles.MAIL_SERVER,
    "gateway": roles.GATEWAY,
    "peer to peer": roles.PEER_TO_PEER,
}
_ROWS = 100_000


def is_needed(store: Store) -> bool:
    return bool(store.run(f"SELECT 1 {_IN_JOURNALS} LIMIT 1"))


def lacks_context(store: Store) -> bool:
    """Tell whether the host context begins with a snapshot of version 2, whose keys cannot be made again."""
    snapshots = store.run("SELECT content FROM context WHERE number = 0")
    return any("source.keys" in safetensors.numpy.load(content) for (content,) in snapshots)


def finish(store: Store) -> None:
    store.run(f"DELETE {_IN_JOURNALS}")
    store.run("DELETE FROM notes WHERE name = 'history'")


def networks_with_users(store: Store, least: int) -> set[int]:
    """Return the keys of the networks that `least` hosts use, in a state that is not migrated yet."""
    if (usage := _journal(store, "usage")).is_empty():
        return set()
    popular = usage.group_by("network").agg(pl.col("source").n_unique()).filter(pl.col("source") >= least)
    return set(popular["network"].reinterpret(signed=True))


def recent_traffic(store: Store, home: Home, knowledge: Knowledge) -> Iterator[Piece]:
    contacts, lookups, counted, usage, held_roles, _, names = (_journal(store, name) for name in _JOURNALS)
    if usage.height:
        yield from _uses(usage, held_roles, contacts)
    for table in (contacts, lookups):
        for rows in table.iter_slices(_ROWS) if table.height else ():
            flows = _as_flows(_with_claims(rows, counted))
            if table is lookups:
                for (claimed,), alike in flows.group_by("claimed", maintain_order=True):
                    for piece in _names(alike.with_columns(kind=pl.lit("dns")), home, knowledge):
                        piece.events["claimed"] = claimed
                        yield piece
                continue
            batch = events.events_of(flows, home, "")
            for name, flag in (("ongoing", events.ONGOING), ("recognised", events.RECOGNISED)):
                batch["flags"][flows[name].to_numpy()] |= flag
            batch["claimed"] = flows["claimed"]
            yield Piece(flows, "", batch)
    if names.height and contacts.height:  # that version kept neither the time nor the source of a name
        latest = _as_flows(contacts)["start"].max()
        rows = names.select("name", start=pl.lit(latest), src_ip="host", dst_ip="peer", kind=pl.lit("tls"))
        yield from _names(rows, home, knowledge)


def _names(rows: pl.DataFrame, home: Home, knowledge: Knowledge) -> Iterator[Piece]:
    names = pl.concat([NO_NAMES, rows.select(name for name in NAMES if name in rows)], how="diagonal_relaxed")
    return (Piece(table, "", made) for table, made in name_events(names, home, "", knowledge))


def _journal(store: Store, name: str) -> pl.DataFrame:
    parts = store.run("SELECT content FROM journal WHERE name = ? ORDER BY number", name)
    return pl.concat(pl.read_ipc(content) for (content,) in parts) if parts else pl.DataFrame()


def _with_claims(rows: pl.DataFrame, counted: pl.DataFrame) -> pl.DataFrame:
    """Add the column `claimed`, with a bit for each family whose incidents have counted the flow."""
    if counted.is_empty():
        return rows.with_columns(claimed=0)
    bit = (
        pl.col("family")
        .cast(pl.String)
        .replace_strict({name: 1 << n for n, name in enumerate(marks.FAMILIES)})
    )
    claims = counted.group_by("serial").agg(claimed=bit.unique().sum())
    return rows.join(claims, "serial", "left", maintain_order="left").with_columns(
        pl.col("claimed").fill_null(0)
    )


def _as_flows(contacts: pl.DataFrame) -> pl.DataFrame:
    return contacts.rename(
        {
            "sent": "src_bytes",
            "received": "dst_bytes",
            "packets_sent": "src_packets",
            "packets_received": "dst_packets",
        }
    ).with_columns(
        pl.col("sensor").cast(pl.String),
        start=(pl.col("start") * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC")),
        duration=pl.col("end") - pl.col("start"),
        state=pl.when("failed").then(pl.lit("unanswered")).when("answered").then(pl.lit("closed")),
    )


def _uses(usage: pl.DataFrame, held_roles: pl.DataFrame, contacts: pl.DataFrame) -> Iterator[Piece]:
    """Yield an event for the first and the last time of each use, and for each role, in order of time."""
    about = ("source", "network", "dst_port", "protocol", "suspect")
    times = [usage.select(*about, start=end) for end in ("first", "last")]
    if held_roles.height:
        times.append(
            held_roles.select(source="host", roles=pl.col("role").replace_strict(_ROLES), start="seen")
        )
    table = (
        pl.concat(times, how="diagonal")
        .sort("start")
        .with_columns(pl.col("dst_port", "protocol").fill_null(-1))
        .fill_null(0)
    )
    batch = np.zeros(table.height, events.EVENT)
    batch["sampling"] = 1
    for name in ("source", "network"):
        batch[name] = table[name].to_numpy().view(np.int64)
    for name in {"start", "dst_port", "protocol", "roles"} & {*table.columns}:
        batch[name] = table[name]
    batch["kind"], batch["end"], batch["packets_sent"] = events.USE, batch["start"], np.nan
    at_home = (
        np.isin(batch["network"], contacts.filter("to_home")["network"].to_numpy().view(np.int64))
        if contacts.height
        else False
    )
    flags = events.PLACED | events.UNICAST | events.FROM_HOME | events.ANSWERED
    batch["flags"] = (
        flags | events.TO_HOME * at_home | events.SUSPECT * table["suspect"].fill_null(False).to_numpy()
    )
    for at in range(0, len(batch), _ROWS):
        yield Piece(table[at : at + _ROWS], "", batch[at : at + _ROWS])

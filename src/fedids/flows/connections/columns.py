"""Converts between tables of flows and the NumPy rows that the compiled loop works on."""

from typing import Any

import numpy as np
import polars as pl

from fedids.flows.connections import entries
from fedids.flows.format import (
    ACK,
    COUNTS,
    ICMP,
    RST,
    SYN,
    TCP,
    UDP,
    Columns,
    connection_state,
    opened_by_syn,
    tcp_state,
    with_refusals,
)
from fedids.flows.record import RECORD

_OPTIONAL = {
    **RECORD,
    **dict.fromkeys(("src_flags", "dst_flags"), pl.Int64()),
    "sampling_rate": pl.Float64(),
    **dict.fromkeys(("sampled", "totals", "denied", "syn"), pl.Boolean()),
    **dict.fromkeys(("phase", "client", "sensor", "observer", "state"), pl.String()),
}
_ICMP_REQUESTS = {0: 8, 14: 13, 16: 15, 18: 17, 129: 128, 134: 133, 136: 135}
"""Maps the type of each ICMP reply to the type of its request."""
_DNS = [53, 137, 5353, 5355]  # with NetBIOS's names, multicast DNS and LLMNR
_PER_SECOND = 1e6


def _reader(table: pl.DataFrame) -> Any:
    """Return a function that gives a column of the table by name, or null if the table lacks it."""
    present = set(table.columns)
    return lambda name: pl.col(name) if name in present else pl.lit(None, _OPTIONAL[name])


def as_records(table: pl.DataFrame) -> np.ndarray:
    """Return the table's rows as `entries.RECORD`. Their hashed keys are valid only within this process."""
    column = _reader(table)
    protocol, phase, flags = column("protocol"), column("phase"), column("src_flags")
    is_icmp, is_tcp, icmp_type = protocol.is_in(ICMP), protocol == TCP, column("src_port")
    two_way = phase.is_not_null() | (pl.coalesce(column("dst_packets"), column("dst_bytes")) > 0)
    traits = {
        entries.IS_TCP: is_tcp,
        entries.IS_ICMP: is_icmp,
        entries.IS_DNS: ~is_tcp & (column("src_port").is_in(_DNS) | column("dst_port").is_in(_DNS)),
        entries.SAMPLED: column("sampled"),
        entries.TOTALS: column("totals"),
        entries.TIMED: column("duration").is_not_null(),
        entries.TWO_WAY: two_way,
        entries.BEGINS: phase.is_in(["B", "D"]),
        entries.GOES_ON: phase == "C",
        entries.ENDS: phase.is_in(["E", "D"]),
        entries.DELIVERED: column("denied").ne_missing(True),
        entries.ASKS: (is_tcp & (flags & (SYN | ACK) == SYN))
        | (is_icmp & icmp_type.is_in(list(_ICMP_REQUESTS.values()))),
        entries.PORTLESS: protocol.is_in([TCP, UDP]).fill_null(True)
        & (column("src_port").is_null() | column("dst_port").is_null()),
        entries.BY_PORT: column("client") == "port",
        entries.BY_ORDER: column("client") == "order",
    }
    # An ICMP request and its reply are one connection, in which the type stands for both ports.
    request = icmp_type.replace(_ICMP_REQUESTS)
    ports = {
        name: pl.when(is_icmp).then(request).otherwise(column(name)) for name in ("src_port", "dst_port")
    }
    source, target = (
        (column(f"{end}_ip").hash() + ports[f"{end}_port"].fill_null(0).cast(pl.UInt64)).hash()
        for end in ("src", "dst")
    )
    start = column("start").dt.epoch("us") / _PER_SECOND
    fields = (
        table.lazy()
        .select(
            "row",
            *(column(name).fill_null(np.nan).alias(name) for name in COUNTS),
            *(column(name).fill_null(0).alias(name) for name in ("src_port", "dst_port")),
            *(
                (pl.when(is_tcp).then(column(name)).fill_null(0) & 255).alias(name)
                for name in ("src_flags", "dst_flags")
            ),
            *((column(name).hash() | 1).alias(name) for name in ("sensor", "observer")),
            rate=column("sampling_rate").fill_null(1),
            source=source,
            target=target,
            key=protocol.hash(),
            start=start.fill_null(np.nan),
            end=(start + column("duration").fill_null(0)).fill_null(np.nan),
            traits=pl.sum_horizontal(trait.cast(pl.Int32) * bit for bit, trait in traits.items()),
        )
        .with_columns(key=pl.col("key") + pl.col("source") + pl.col("target"))
        .collect(engine="in-memory")
    )
    records = np.zeros(table.height, entries.RECORD)
    for values in fields:
        records[values.name] = values.to_numpy()
    return records


def periods_of(records: np.ndarray) -> list[pl.Series]:
    """Return the times and counts that the loop has written into the records."""
    counts = (pl.Series(name, records[name], nan_to_null=True) for name in COUNTS)
    return [*_times(records["start"], records["end"]), *counts]


def _times(start: np.ndarray, end: np.ndarray) -> tuple[pl.Series, pl.Series]:
    microseconds = pl.Series("start", np.rint(start * _PER_SECOND), nan_to_null=True).cast(pl.Int64)
    return microseconds.cast(RECORD["start"]), pl.Series("duration", (end - start).round(6), nan_to_null=True)


def from_entries(found: np.ndarray, kept: pl.DataFrame) -> pl.DataFrame:
    """Return each entry as one row whose source is the client.

    `kept` holds the records that entries point to.
    """
    is_second = found["client"] == 1

    def sides(field: str) -> tuple[Any, Any]:
        first, second = found[field].T
        return np.where(is_second, second, first), np.where(is_second, first, second)

    own, other = sides("place")
    table: pl.DataFrame = kept[np.where(own < 0, other, own)]
    if (own < 0).any():
        table = table.with_columns(**_swapped(table, pl.lit(pl.Series(own < 0))))
    if "label" in table:
        table = table.with_columns(
            pl.col("label").fill_null(kept["label"].gather(np.where(other < 0, own, other)))
        )
    traits, records, delivered = found["traits"], sides("records"), sides("delivered")[1]
    start, duration = _times(np.fmin(*found["start"].T), np.fmax(*found["end"].T))
    has_duration = (traits & entries.TIMED > 0) | (np.maximum(*records) > 1)
    # If counts were scaled by a sampling rate, a side without samples has unknown counts, and not zero.
    is_estimate = (traits & entries.SAMPLED > 0) & ("sampling_rate" in kept)
    is_unseen = [is_estimate & (count == 0) for count in records]
    is_dropped = (records[1] > 0) & (delivered == 0)
    columns = [pl.Series("row", found["row"], pl.UInt64), start, duration.set(pl.Series(~has_duration), None)]
    for unit in ("packets", "bytes"):
        sent, received = sides(unit)
        for end, counts, unseen in zip(
            ("src", "dst"), (sent, np.where(is_dropped, 0, received)), is_unseen, strict=True
        ):
            columns.append(pl.Series(f"{end}_{unit}", np.where(unseen, np.nan, counts), nan_to_null=True))
    flags = sides("flags")
    return table.with_columns(
        *columns,
        src_flags=pl.Series(flags[0], dtype=pl.Int64),
        dst_flags=pl.Series(np.where(is_dropped, 0, flags[1]), dtype=pl.Int64),
        asks=pl.Series(sides("asks")[0] > 0),
        sampled=pl.Series(traits & entries.SAMPLED > 0),
    )


def _swapped(table: pl.DataFrame, backwards: pl.Expr) -> Columns:
    """Return columns with the two ends swapped, for connections of which only the server's packets
    were seen.
    """
    pairs = [(f"src_{name}", f"dst_{name}") for name in ("ip", "port") if f"src_{name}" in table]
    others = {name: other for pair in pairs for name, other in (pair, pair[::-1]) if other in table}
    swapped = {name: pl.when(backwards).then(other).otherwise(name) for name, other in others.items()}
    return swapped | ({"src_mac": pl.when(~backwards).then("src_mac")} if "src_mac" in table else {})


def with_states(table: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `state` and `syn` to the result of `from_entries`."""
    column = _reader(table)
    if "phase" in table:
        denied = pl.col("phase") == "D"
        nothing = ("duration", "dst_packets", "dst_bytes")
        table = table.with_columns(pl.when(denied).then(0.0).otherwise(name).alias(name) for name in nothing)
    protocol, phase = column("protocol"), column("phase")
    sent, received = pl.col("src_flags"), pl.col("dst_flags")
    sizes = {name: pl.col(name) for name in COUNTS}
    written = pl.when(column("state") != "unanswered").then(column("state"))
    by_phase = pl.when(sizes["src_packets"].is_not_null() & phase.is_not_null()).then(
        pl.when(phase == "E").then(pl.lit("closed")).otherwise(pl.lit("open"))
    )
    replies = pl.coalesce("dst_packets", "dst_bytes")
    state = connection_state(protocol, replies, pl.coalesce(written, tcp_state(sent, received), by_phase))
    state = with_refusals(
        sizes | {"state": state, "protocol": protocol, "src_ip": column("src_ip")}, sent | received
    )
    # If only one direction of a connection was sampled, a reset is the only outcome that it can show.
    by_reset = (
        pl.when((received & ~ACK == RST) & (sent == 0))
        .then(pl.lit("rejected"))
        .when((sent | received) & RST > 0)
        .then(pl.lit("reset"))
    )
    is_one_sided = ~(pl.coalesce("src_packets", "src_bytes") * replies > 0).fill_null(False)
    state = pl.when(pl.col("sampled") & is_one_sided).then(by_reset).otherwise(state)
    if "totals" in table and "state" in table:
        state = pl.when(phase.is_not_null()).then("state").otherwise(state)
    syn = opened_by_syn(protocol, sent, received) | ((protocol == TCP) & pl.col("asks"))
    syn |= (pl.col("sampled") & (sent & SYN > 0)) | (phase.is_not_null() & column("syn"))
    return table.lazy().with_columns(state=state, syn=syn.fill_null(False)).collect(engine="in-memory")

"""Turning stored rows of conversations into Polars tables."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from fedids.core.addresses import IPV4
from fedids.detection.peers import signs
from fedids.detection.traffic import rows as fields
from fedids.detection.traffic.conversation import DIRECTIONS
from fedids.detection.traffic.devices import Device

COLUMNS = (
    *("host", "tenant", "mac", "peer", "name", "port", "protocol", "direction", "proxied", "well_known"),
    *("first", "last", "flows", "answered", "failed", "lookups", "sent", "received"),
)


def frame_of(
    rows: np.ndarray, texts: Mapping[int, str], tenants: Sequence[str | None], devices: Mapping[int, Device]
) -> pl.DataFrame:
    """Return a table of the `COLUMNS`, which mean what the fields of `Conversation` do."""
    facts, shown = pl.col("facts"), pl.col("signs")
    is_lookup, is_flow = facts & fields.LOOKUP > 0, facts & (fields.LOOKUP | fields.LATE_NAME) == 0
    numbers = (name for name in fields.FIELDS if not name.startswith(("host", "peer")))
    return (
        pl.DataFrame({name: rows[name].copy() for name in numbers})
        .with_columns(
            *(pl.when(pl.col(name) >= 0).then(name).cast(pl.Int32) for name in ("port", "protocol")),
            *(time_of(pl.col(name)) for name in ("first", "last")),
            host=addresses_of(rows["host_top"], rows["host"], texts),
            tenant=pl.Series(tenants, dtype=pl.String).gather(rows["tenant"].astype(np.int64)),
            mac=texts_of(rows["device"], {key: device.mac for key, device in devices.items()}),
            peer=addresses_of(rows["peer_top"], rows["peer"], texts),
            name=pl.when(shown & signs.DISPUTED == 0).then(texts_of(rows["name"], texts)),
            direction=pl.Series(DIRECTIONS).gather(rows["facts"] & (fields.FROM_HOME | fields.TO_HOME)),
            proxied=shown & signs.PROXIED > 0,
            well_known=shown & signs.WELL_KNOWN > 0,
            flows=pl.col("count").cast(pl.Int64) * is_flow,
            lookups=pl.col("count").cast(pl.Int64) * is_lookup,
            answered=pl.col("answered").cast(pl.Int64),
            failed=pl.col("failed").cast(pl.Int64),
            sent=pl.when(facts & fields.KNOWS_SENT > 0).then("sent"),
            received=pl.when(facts & fields.KNOWS_RECEIVED > 0).then("received"),
        )
        .select(COLUMNS)
    )


def time_of(seconds: pl.Expr) -> pl.Expr:
    return (seconds * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", "UTC"))


def texts_of(keys: np.ndarray, texts: Mapping[int, str | None]) -> pl.Series:
    """Return each key's text, or null."""
    known = fields.distinct(keys)
    return pl.Series([texts.get(key) for key in known.tolist()], dtype=pl.String).gather(
        np.searchsorted(known, keys)
    )


def addresses_of(tops: np.ndarray, bottoms: np.ndarray, texts: Mapping[int, str]) -> pl.Series:
    """Return each address as text, and null for the zeros of a lookup."""
    number = pl.lit(pl.Series(bottoms.copy()))
    is_ipv4 = (tops == 0) & (bottoms >> np.uint64(32) == IPV4 >> 32)
    dotted = pl.concat_str([number // 256**place % 256 for place in (3, 2, 1, 0)], separator=".")
    found = pl.select(pl.when(pl.Series(is_ipv4)).then(dotted)).to_series()
    others = np.flatnonzero(~is_ipv4 & (tops | bottoms > 0))
    pairs = list(zip(tops[others].tolist(), bottoms[others].tolist(), strict=True))
    spelt = {pair: fields.address_text(*pair, texts) for pair in set(pairs)}
    return found.scatter(others, [spelt[pair] for pair in pairs]) if pairs else found

"""Which rows a full history keeps: those that a slow behaviour may still need, from every host alike."""

import numpy as np
import polars as pl

from fedids.detection.groups import ODD, Groups
from fedids.detection.ingest import ports
from fedids.detection.ingest.contacts import HOUR, INBOUND, INTERNAL, MINUTE
from fedids.detection.usage import SERVICE_KEY

_CONTACTS_A_PAIR = 256
_FROM_THE_END = pl.int_range(pl.len(), 0, -1)


def worth_keeping(contacts: pl.DataFrame, popular: pl.DataFrame, now: float, most: int) -> pl.DataFrame:
    """`popular` lists the services that many hosts use."""
    start = pl.col("start")
    # Only a flood shows in these, and that within a minute.
    served = pl.col("answered") & (INBOUND | INTERNAL) & ~ports.LOGIN & ~ports.ADMINISTRATION & ~ports.MAIL
    routine = served | (pl.col("answered") & ports.HOUSEKEEPING)
    rows = contacts.select((routine & (start < now - 2 * MINUTE)).not_().arg_true()).to_series().to_numpy()
    if len(rows) <= most:
        return contacts[rows]
    common = SERVICE_KEY.is_in(popular.select(SERVICE_KEY).to_series().implode()).fill_null(False)
    needed = contacts.select("pair", "source", "start", "failed", inbound=INBOUND, popular=common)
    pair, source, starts, failed, inbound, is_popular = (one.to_numpy().take(rows) for one in needed)
    order, pairs = Groups.by(pair)
    times = starts.take(order)
    span = np.maximum.reduceat(times, pairs.starts) - np.minimum.reduceat(times, pairs.starts)
    repeated, surplus = np.empty((2, len(rows)), bool)
    repeated[order], surplus[order] = pairs.spread(span >= HOUR / 6), pairs.from_the_end() > _CONTACTS_A_PAIR
    # Each kind of row is kept for a quarter as long as the one before it, so that none is starved.
    kinds = [surplus | is_popular, inbound & repeated, inbound, repeated | failed]
    price = np.select(kinds, np.array([64, 16, 4096, 1], np.uint16), np.uint16(4))
    order, alike = Groups.by(source * ODD + price)
    cost = np.empty(len(rows), np.intp)
    cost[order] = alike.from_the_end()
    cost *= price
    dearest = np.partition(cost, most)[most]
    keep, tied = cost < dearest, np.flatnonzero(cost == dearest)
    keep[tied[np.argsort(-starts[tied], kind="stable")[: most - np.count_nonzero(keep)]]] = True
    return contacts[pl.Series(rows[keep])]


def latest_of_each_host(lookups: pl.DataFrame, most: int) -> pl.DataFrame:
    aged = lookups.select(age=_FROM_THE_END.over("source")).with_row_index()
    return lookups[aged.bottom_k(most, by="age")["index"].sort()]

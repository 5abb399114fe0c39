"""Which rows a full history keeps: those that a slow behaviour may still need, from every host alike."""

import polars as pl

from fedids.detection import ports
from fedids.detection.contacts import HOUR, INBOUND, INTERNAL, MINUTE
from fedids.detection.usage import SERVICE

_CONTACTS_A_PAIR = 256
_FROM_THE_END = pl.int_range(pl.len(), 0, -1)


def worth_keeping(contacts: pl.DataFrame, popular: pl.DataFrame, now: float, most: int) -> pl.DataFrame:
    """`popular` lists the services that many hosts use."""
    start = pl.col("start")
    # Only a flood shows in these, and that within a minute.
    served = pl.col("answered") & (INBOUND | INTERNAL) & ~ports.LOGIN & ~ports.ADMINISTRATION & ~ports.MAIL
    routine = served | (pl.col("answered") & ports.HOUSEKEEPING)
    needed = contacts.lazy().with_row_index().remove(routine & (start < now - 2 * MINUTE))
    rows = needed.select("index", "pair", "source", "start", "failed", *SERVICE, inbound=INBOUND).collect()
    if rows.height > most:
        repeated = (start.max() - start.min()).over("pair") >= HOUR / 6
        # Each kind of row is kept for a quarter as long as the one before it, so that none is starved.
        price = (
            pl.when((_FROM_THE_END.over("pair") > _CONTACTS_A_PAIR) | pl.col("popular"))
            .then(64)
            .when(pl.col("inbound"))
            .then(pl.when(repeated).then(16).otherwise(4096))
            .when(repeated | pl.col("failed"))
            .then(1)
            .otherwise(4)
        )
        rows = rows.join(popular.with_columns(popular=True), SERVICE, "left", maintain_order="left")
        rows = rows.with_columns(price=price)
        rows = rows.bottom_k(most, by=[_FROM_THE_END.over("source", "price") * pl.col("price"), -start])
    return contacts[rows["index"].sort()]


def latest_of_each_host(lookups: pl.DataFrame, most: int) -> pl.DataFrame:
    aged = lookups.select(age=_FROM_THE_END.over("source")).with_row_index()
    return lookups[aged.bottom_k(most, by="age")["index"].sort()]

"""Joins a DNS query and its answer into one row, for logs that write them as two records."""

from datetime import timedelta

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.flows.record import NAMES, NO_NAMES

ANSWER_WITHIN = timedelta(seconds=30)
_KEY = ["transaction", "name", "query_type"]


class Queries:
    def __init__(self) -> None:
        self._waiting: list[pl.DataFrame] = []

    def add(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the lookups that are answered or overdue.

        The rows must have `transaction` and `is_answer`.
        """
        # The nth answer of a transaction belongs to its nth query, since ids are used again.
        rows = pl.concat([*self._waiting, rows.with_columns(pl.col("is_answer").fill_null(False))])
        rows = rows.with_columns(nth=pl.int_range(pl.len()).over(*_KEY, "is_answer"))
        queries, done, key = rows.filter(~pl.col("is_answer")), rows.filter("is_answer"), [*_KEY, "nth"]
        asked = queries.select(*key, "start", "src_ip", "client_port", "dst_ip", "dst_port")
        done, queries = done.update(asked, on=key), queries.join(done, key, "anti", maintain_order="left")
        recent = (pl.col("start") >= pl.lit(rows["start"]).last() - ANSWER_WITHIN).fill_null(False)
        recent &= pl.int_range(pl.len()) >= pl.len().cast(pl.Int64) - BOUNDS.waiting_queries
        self._waiting = [queries.filter(recent).drop("nth")]
        return pl.concat([queries.filter(~recent), done]).drop("nth", "transaction", "is_answer")

    def flush(self) -> pl.DataFrame:
        """Return the queries that have had no answer."""
        waiting, self._waiting = self._waiting, []
        return waiting[0].select(*NAMES) if waiting else NO_NAMES

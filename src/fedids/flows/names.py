"""The names that hosts ask for: DNS transactions and TLS server names."""

from datetime import timedelta

import polars as pl

from fedids.core.bounds import BOUNDS
from fedids.flows.cells import Spelling, convert_cells, inputs_of
from fedids.flows.format import Columns
from fedids.flows.record import NAMES, NO_NAMES
from fedids.flows.shapes.shape import Cells

ANSWER_WITHIN = timedelta(seconds=30)
_KEY = ["transaction", "name", "query_type"]
_ADDRESS = r"(?i)^\s*(\d{1,3}(\.\d{1,3}){3}|[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7})\s*$"
_JSON_MARK = r'["\[\]{}]'


class NameReader:
    """Where a query and its answer are two records, the query waits, so that the two make one row."""

    def __init__(self) -> None:
        self._waiting: list[pl.DataFrame] = []

    def add(self, cells: Cells, columns: Columns, spelling: Spelling) -> pl.DataFrame:
        if not columns or cells.table.is_empty():
            return NO_NAMES
        # A log in JSON may show names at any time, but most connection logs never do.
        written = (cells.table.get_column(key, default=None) for _, key in inputs_of([columns["name"]]))
        if not (self._waiting or any(values is not None and values.count() for values in written)):
            return NO_NAMES
        rows = _rows(cells, columns, spelling)
        return self._answered(rows) if "transaction" in rows else rows.select(*NAMES)

    def flush(self) -> pl.DataFrame:
        """The queries that have had no answer."""
        waiting, self._waiting = self._waiting, []
        return waiting[0].select(*NAMES) if waiting else NO_NAMES

    def _answered(self, rows: pl.DataFrame) -> pl.DataFrame:
        # The nth answer of a transaction belongs to its nth query, since ids are used again.
        is_query = (pl.col("kind") == "dns") & ~pl.col("is_answer").fill_null(False)
        rows = pl.concat([*self._waiting, rows]).with_columns(is_query=is_query)
        rows = rows.with_columns(nth=pl.int_range(pl.len()).over(*_KEY, "is_query"))
        queries, done, key = rows.filter("is_query"), rows.filter(~pl.col("is_query")), [*_KEY, "nth"]
        done = done.update(queries.select(*key, "start", "src_ip", "dst_ip", "dst_port"), on=key)
        queries = queries.join(done, key, "anti", maintain_order="left")
        recent = (pl.col("start") >= pl.lit(rows["start"]).last() - ANSWER_WITHIN).fill_null(False)
        recent &= pl.int_range(pl.len()) >= pl.len().cast(pl.Int64) - BOUNDS.waiting_queries
        self._waiting = [queries.filter(recent).drop("is_query", "nth")]
        return pl.concat([queries.filter(~recent), done]).select(*NAMES).sort("start", maintain_order=True)


def _rows(cells: Cells, columns: Columns, spelling: Spelling) -> pl.DataFrame:
    def converted(table: pl.DataFrame, inputs: list[tuple[str, str]]) -> pl.DataFrame:
        lacking = {key: pl.lit(None, pl.String) for _, key in inputs if key not in table}
        return convert_cells(table.with_columns(**lacking), inputs, spelling, cells.trimmed)

    # The other cells are converted only for the records that have a name.
    naming = inputs_of([columns["kind"], columns["name"]])
    values = converted(cells.table, naming)
    named = values.select(columns["kind"].is_not_null() & columns["name"].is_not_null()).to_series()
    others = [one for one in inputs_of(columns.values()) if one not in naming]
    table = cells.table.select(key for key in cells.table.columns if key in {key for _, key in others})
    rows = values.filter(named).hstack(converted(table.filter(named), others)).select(**columns)
    port, answers = pl.col("dst_port"), pl.col("answers")
    listed = pl.when(answers.str.contains(_JSON_MARK)).then(answers.str.replace_all(_JSON_MARK, ","))
    words = listed.otherwise(answers).str.split(",")
    return rows.with_columns(
        *(pl.lit(None, kind).alias(name) for name, kind in NAMES.items() if name not in rows),
        pl.col("name").str.to_lowercase().str.strip_chars_end("."),
        pl.when(port.is_between(0, 65_535)).then(port).cast(pl.Int32),
        words.list.filter(pl.element().str.contains(_ADDRESS))
        .list.eval(pl.element().str.strip_chars().str.to_lowercase())
        .fill_null([]),
    )

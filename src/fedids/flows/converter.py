"""Applies a format to cells, and rejects or blanks the values that are impossible.

Files, streams and data frames all pass through this step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.times import DAY
from fedids.flows.format import CORRECTED, COUNTS, Columns, Format, cell, is_joined
from fedids.flows.record import ACTIVITY_COLUMNS, COMMON, NO_FLOWS, ReadCounts, ReadOptions
from fedids.flows.shapes.shape import Cells, Header, key_of
from fedids.flows.values.cells import Locale, convert_cells, describe_unreadable, inputs_of, label
from fedids.flows.values.numbers import has_decimal_commas, has_thousands_points
from fedids.flows.values.times import (
    check_not_day_numbers,
    check_timezone,
    find_day_first,
    is_ambiguous,
    may_end_in_year,
)

AMBIGUOUS_DATE = "ambiguous date (pass --day-first or --month-first)"
LONGEST_DURATION = 30 * DAY
_POSSIBLE_TIMES = tuple(
    int(datetime(*day, tzinfo=UTC).timestamp()) * 10**6 for day in ((1969, 12, 31), (2200, 1, 1))
)
_LARGEST = {"duration": LONGEST_DURATION, "src_port": 65_535, "dst_port": 65_535, "protocol": 255}
_LARGEST_COUNT = 1e15
_NO_RECORD = "no record"
_WHOLE = ("src_port", "dst_port", *COUNTS)


@dataclass(frozen=True)
class Converted:
    table: pl.DataFrame
    ongoing: pl.DataFrame
    counts: ReadCounts
    unreadable: list[str]
    """Descriptions of some cells that could not be parsed."""


class Converter:
    """Converts the cells of one input, as its format and header say."""

    def __init__(self, format: Format, header: Header, options: ReadOptions, separator: str = ",") -> None:
        self._derived = format.derived_cells(header) if format.derived_cells else {}
        written = {key: header.written.get(key, key) for key in (*header.written, *self._derived)}
        header = replace(header, written=written, sample=header.sample.with_columns(**self._derived))
        self.header, self._activity = header, options.activity
        columns = _available_columns(format, header, options)
        self._inputs = inputs_of(columns.values())
        for key in _with_thousands_points(header, columns):
            self._derived[key] = self._derived.get(key, cell(key)).str.replace_all(".", "", literal=True)
        self.locale = _locale(format, header, options, self._inputs, separator)
        textual = {
            key
            for kind, key in self._inputs
            if self.locale.decimal_comma
            or (kind != "number" and not _is_epoch(kind, header.sample[key], format))
        }
        derived_from = {key for column in self._derived.values() for key in column.meta.root_names()}
        self.needs = {key: key not in textual for _, key in self._inputs} | dict.fromkeys(derived_from, False)
        self.measured = derived_from | {
            key for _, key in inputs_of(c for n, c in columns.items() if n != "label")
        }
        """The keys of the cells from which a flow's values come, not counting its label."""
        ignore, reject = columns.pop("ignore", pl.lit(False)), columns.pop("reject", pl.lit(None, pl.String))
        self._reject = _rejection(ignore, reject, columns)
        self.columns, self._typed = columns, [_typed(name) for name in columns]
        self._consistency_checks: list[pl.Expr] = []

    def derive(self, cells: Cells) -> Cells:
        """Add the cells that the format derives from the input's own."""
        return replace(cells, table=cells.table.with_columns(**self._derived))

    def convert(self, cells: Cells, first_row: int) -> Converted:
        """Return the usable flows, numbered from `first_row`. The cells must have been through `derive`."""
        written = cells.table
        ambiguous = self._ambiguous_dates(written)
        values = convert_cells(written, self._inputs, self.locale, cells.trimmed)
        converted = values.lazy().select(**self.columns, reject=self._reject).with_columns(self._typed)
        table, ongoing = self._reject_and_split(converted.collect(engine="in-memory"), ambiguous)
        faults, reject = cells.faults, table.drop_in_place("reject")
        if reject.count():
            faults = faults.clone().scatter(faults.is_null().arg_true(), reject)
            faults = faults.filter(faults.ne_missing(_NO_RECORD))
            table, values, written = (t.filter(reject.is_null()) for t in (table, values, written))
        self._consistency_checks = self._consistency_checks or _consistency_checks(table.schema)
        table = _with_sent_bytes(
            table.lazy().with_columns(self._consistency_checks).collect(engine="in-memory")
        )
        rows, reasons = np.arange(first_row, first_row + len(faults), dtype=np.uint64), {}
        if faults.count():
            rows = rows[faults.is_null().to_numpy()]
            reasons = dict(faults.drop_nulls().value_counts().iter_rows())
        table.insert_column(0, pl.Series("row", rows))
        missing = sum(values.null_count() for values in table if _is_measured(values))
        unreadable = (
            describe_unreadable(written[key], values[f"{kind}:{key}"], self.header.written[key])
            for kind, key in self._inputs
            if kind in ("number", "time")
        )
        return Converted(
            table, ongoing, ReadCounts(table.height, reasons, missing), list(filter(None, unreadable))
        )

    def _ambiguous_dates(self, cells: pl.DataFrame) -> pl.Series | None:
        """Return the rows whose date could be read two ways.

        Once any date shows the order, there are none.
        """
        dates = [cells[key] for kind, key in self._inputs if kind == "time" and may_end_in_year(cells[key])]
        if self.locale.day_first is not None or not dates:
            return None
        shown = next((order for order in map(find_day_first, dates) if order is not None), None)
        self.locale = replace(self.locale, day_first=shown)
        return pl.select(pl.any_horizontal(map(is_ambiguous, dates))).to_series() if shown is None else None

    def _reject_and_split(
        self, converted: pl.DataFrame, ambiguous: pl.Series | None
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Reject the records with unusable dates, and separate those of connections that are still open.

        Return all records with their `reject` column filled in, and the open connections.
        """

        def rejecting(rows: pl.Expr | pl.Series, why: str) -> pl.DataFrame:
            return converted.with_columns(pl.col("reject").fill_null(pl.when(rows).then(pl.lit(why))))

        ongoing = NO_FLOWS
        if "start" in converted:
            first, last = _POSSIBLE_TIMES
            if not all(at is None or first <= at <= last for at in _extremes(converted["start"])):
                converted = rejecting(
                    ~pl.col("start").dt.epoch("us").is_between(first, last), "impossible date"
                )
        if ambiguous is not None and ambiguous.any():
            converted = rejecting(ambiguous, AMBIGUOUS_DATE)
        if "ongoing" not in converted or is_joined(converted.columns):
            return converted, ongoing
        if converted["ongoing"].any():
            found = converted.filter(pl.col("ongoing") & pl.col("reject").is_null() & self._activity)
            kept = [*NO_FLOWS.columns, *(name for name in ACTIVITY_COLUMNS if name in found)]
            ongoing = _with_sent_bytes(pl.concat([NO_FLOWS, found], how="diagonal").select(kept))
            converted = rejecting(pl.col("ongoing"), _NO_RECORD)
        converted.drop_in_place("ongoing")
        return converted, ongoing


def _with_thousands_points(header: Header, columns: Columns) -> list[str]:
    """Return the keys of the cells that write 1800 as 1.800.

    Only a port or a count can show that an input does so, since any other number may have three decimals.
    """

    def keys_among(some: Iterable[pl.Expr]) -> list[str]:
        numbers = (key for kind, key in inputs_of(some) if kind == "number")
        return [key for key in numbers if has_thousands_points(header.sample[key])]

    shown = keys_among(columns[name] for name in _WHOLE if name in columns)
    return keys_among(columns.values()) if shown else []


def _extremes(times: pl.Series) -> tuple[Any, Any]:
    """Return the earliest and the latest time, in microseconds since 1970."""
    numbers = times.to_physical()
    return numbers.min(), numbers.max()


def _is_epoch(kind: str, sample: pl.Series, format: Format) -> bool:
    if kind != "time" or not format.clock_from_zero:
        return False
    return sample.cast(pl.Float64, strict=False).null_count() == sample.null_count()


def _rejection(ignore: pl.Expr, reject: pl.Expr, columns: Columns) -> pl.Expr:
    measured = [(kind, key) for kind, key in inputs_of(columns.values()) if kind == "number"]
    # Nothing is known about a generic table's columns, so its categories count as measurements too.
    measured += inputs_of(column for name, column in columns.items() if name.startswith("table."))
    nothing = pl.all_horizontal(
        *(pl.col(f"{kind}:{key}").is_null() for kind, key in measured), bool(measured)
    )
    return (
        pl.when(ignore)
        .then(pl.lit(_NO_RECORD))
        .when(nothing & reject.is_null())
        .then(pl.lit("no measurements"))
        .otherwise(reject)
    )


def _available_columns(format: Format, header: Header, options: ReadOptions) -> Columns:
    columns = {"label": label("label"), **format.columns(header, options)}
    if is_joined(columns):
        columns |= {"client": pl.lit(format.client), "interval": pl.lit(format.interval)}
        if format.scattered:
            columns["scattered"] = pl.lit(True)
    elif not options.activity:
        columns = {
            name: column
            for name, column in columns.items()
            if name.removeprefix(CORRECTED) not in ACTIVITY_COLUMNS
        }
    if options.label_column is not None:
        key = key_of(options.label_column)
        if not header.has(key):
            names = ", ".join(header.written.values())
            raise FedidsError(f"there is no column {options.label_column!r}. The columns are: {names[:600]}")
        # A label must not also be an input.
        columns = {name: c for name, c in columns.items() if key not in {k for _, k in inputs_of([c])}}
        columns["label"] = label(key)
    present = [name for name, c in columns.items() if header.has(*(key for _, key in inputs_of([c])))]
    return {name: columns[name] for name in [*(n for n in COMMON if n in present), *present]}


def _locale(
    format: Format, header: Header, options: ReadOptions, inputs: list[tuple[str, str]], separator: str
) -> Locale:
    check_timezone(options.timezone)
    times = [header.sample[key] for kind, key in inputs if kind == "time"]
    if not format.clock_from_zero:
        check_not_day_numbers(times)
    shown = map(find_day_first, times)
    day_first = next((o for o in (options.day_first, *shown, format.day_first) if o is not None), None)
    numbers = header.sample.select(key for kind, key in inputs if kind == "number")
    return Locale(has_decimal_commas(numbers, separator), day_first, options.timezone)


@lru_cache(256)
def _typed(name: str) -> pl.Expr:
    """Cast a common column to its type.

    Values out of range, and fractions such as port 57.086, become null.
    """
    column, name = pl.col(name), name.removeprefix(CORRECTED)
    if name == "syn":
        return column.fill_null(False)
    if name in _LARGEST or name in COUNTS:
        possible = column.is_between(0, _LARGEST.get(name, _LARGEST_COUNT))
        if not COMMON[name].is_float():
            possible &= column.floor() == column
        column = pl.when(possible).then(column)
    return column.cast(COMMON[name]) if name in COMMON else column


def _consistency_checks(schema: pl.Schema) -> list[pl.Expr]:
    """Return expressions that blank numbers too large for Float32, and counts that contradict each other."""
    checks: list[pl.Expr] = []
    for name, dtype in schema.items():
        if "." in name and dtype != pl.String:
            single = pl.col(name).cast(pl.Float32)
            checks.append(pl.when(single.is_finite()).then(single))
    for prefix in ("", CORRECTED):
        if all(prefix + name in schema for name in COUNTS):
            nothing = (pl.col(f"{prefix}src_packets") == 0) & (pl.col(f"{prefix}dst_packets") == 0)
            for side in (f"{prefix}src", f"{prefix}dst"):
                packets, size = pl.col(f"{side}_packets"), pl.col(f"{side}_bytes")
                no_packets = nothing | ((packets == 0) & (size > 0))
                checks.append(pl.when(no_packets).then(None).otherwise(packets).alias(f"{side}_packets"))
                no_size = nothing | ((packets > 0) & (size == 0))
                checks.append(pl.when(no_size).then(None).otherwise(size).alias(f"{side}_bytes"))
            if "state" in schema and not prefix:
                checks.append(pl.when(nothing).then(None).otherwise(pl.col("state")).alias("state"))
    return checks


def _with_sent_bytes(table: pl.DataFrame) -> pl.DataFrame:
    if "sent_bytes" not in table:
        return table
    return table.with_columns(
        pl.coalesce("sent_bytes", "src_bytes")
        if table["sent_bytes"].count()
        else table["src_bytes"].alias("sent_bytes")
    )


def _is_measured(values: pl.Series) -> bool:
    is_extra = values.name in ACTIVITY_COLUMNS or values.name.startswith(CORRECTED)
    return (values.dtype.is_float() or values.dtype.is_temporal()) and not is_extra

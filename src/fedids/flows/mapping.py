"""Applies a format to cells: the part of reading that files, streams and data frames share."""

from dataclasses import dataclass

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.cells import Spelling, convert_cells, describe_unreadable, inputs_of, label
from fedids.flows.format import Columns, Format, Header, key_of
from fedids.flows.numbers import has_decimal_commas
from fedids.flows.record import COMMON, NO_FLOWS, ReadOptions, Tally
from fedids.flows.times import check_not_day_numbers, check_timezone, find_day_first

LONGEST_DURATION = 30 * 86_400
_LARGEST = {"duration": LONGEST_DURATION, "src_port": 65_535, "dst_port": 65_535, "protocol": 255}
_LARGEST_COUNT = 1e15
_NO_RECORD = "no record"
_VOLUMES = ("src_packets", "dst_packets", "src_bytes", "dst_bytes")


@dataclass(frozen=True)
class Cells:
    """A batch of records cut into cells."""

    table: pl.DataFrame
    """The sound records, a column for each key of the header."""
    faults: pl.Series
    """For every record, in order: null if it is in the table, or else why it is not."""

    trimmed: bool = False
    """Whether text is known to have no padding, and empty cells are null already."""

    @staticmethod
    def sound(table: pl.DataFrame) -> "Cells":
        return Cells(table, pl.Series(dtype=pl.String).extend_constant(None, table.height))


class Mapper:
    def __init__(self, format: Format, header: Header, options: ReadOptions, separator: str = ",") -> None:
        self.format, self._names = format, header.written
        columns = _available(format, header, options)
        self._inputs = inputs_of(columns.values())
        self.spelling = _spelling(format, header, options, self._inputs, separator)
        textual = {
            key
            for kind, key in self._inputs
            if kind != "number" and not _is_epoch(kind, header.sample[key], format)
        }
        self.numeric = set() if self.spelling.decimal_comma else {key for _, key in self._inputs} - textual
        """The columns whose text is not needed where it is a plain number."""
        ignore, reject = columns.pop("ignore", pl.lit(False)), columns.pop("reject", pl.lit(None, pl.String))
        self._ongoing = "ongoing" in columns
        self._reject = _rejection(ignore, reject, columns)
        self._columns, self._typed = columns, [_typed(name) for name in columns]

    def map(self, cells: Cells, first_row: int) -> tuple[pl.DataFrame, pl.DataFrame, Tally, list[str]]:
        """The usable flows, numbered from `first_row`, the ongoing ones, and cells that made no sense."""
        values = convert_cells(cells.table, self._inputs, self.spelling, cells.trimmed)
        mapped = values.lazy().select(**self._columns, reject=self._reject).collect(engine="in-memory")
        mapped = mapped.with_columns(self._typed)
        ongoing = NO_FLOWS
        if self._ongoing:
            is_open = pl.col("ongoing").fill_null(False)
            found = mapped.filter(is_open & pl.col("reject").is_null())
            ongoing = pl.concat(
                [NO_FLOWS, found.select(n for n in NO_FLOWS.columns if n in found)], how="diagonal"
            )
            reject = pl.when(is_open).then(pl.lit(_NO_RECORD)).otherwise("reject")
            mapped = mapped.with_columns(reject=reject).drop("ongoing")
        faults, table, written = cells.faults, mapped.drop("reject"), cells.table
        if mapped["reject"].count():
            faults = faults.clone().scatter(faults.is_null().arg_true(), mapped["reject"])
            faults = faults.filter(faults.ne_missing(_NO_RECORD))
            table, values, written = (t.filter(mapped["reject"].is_null()) for t in (table, values, written))
        row = (faults.is_null().arg_true().cast(pl.UInt64) + first_row).alias("row")
        table = table.lazy().with_columns(_checks(table.schema)).collect(engine="in-memory")
        table.insert_column(0, row)
        reasons = dict(faults.drop_nulls().value_counts().iter_rows())
        missing = sum(values.null_count() for values in table if _is_measured(values))
        unreadable = (
            describe_unreadable(written[key], values[f"{kind}:{key}"], self._names[key])
            for kind, key in self._inputs
            if kind in ("number", "time")
        )
        return table, ongoing, Tally(table.height, reasons, missing), list(filter(None, unreadable))


def _is_epoch(kind: str, sample: pl.Series, format: Format) -> bool:
    if kind != "time" or not format.clock_from_zero:
        return False
    return sample.cast(pl.Float64, strict=False).null_count() == sample.null_count()


def _rejection(ignore: pl.Expr, reject: pl.Expr, columns: Columns) -> pl.Expr:
    measured = [(kind, key) for kind, key in inputs_of(columns.values()) if kind == "number"]
    # Of a generic table nothing more is known, so there a category is a measurement too.
    measured += inputs_of(column for name, column in columns.items() if name.startswith("table."))
    nothing = pl.all_horizontal(
        *(pl.col(f"{kind}:{key}").is_null() for kind, key in measured), bool(measured)
    )
    return (
        pl.when(ignore)
        .then(pl.lit(_NO_RECORD))
        .when(nothing)
        .then(pl.lit("no measurements"))
        .otherwise(reject)
    )


def _available(format: Format, header: Header, options: ReadOptions) -> Columns:
    columns = {"label": label("label"), **format.columns(header, options)}
    if not options.activity:
        columns = {name: column for name, column in columns.items() if name not in ("sensor", "ongoing")}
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


def _spelling(
    format: Format, header: Header, options: ReadOptions, inputs: list[tuple[str, str]], separator: str
) -> Spelling:
    check_timezone(options.timezone)
    times = [header.sample[key] for kind, key in inputs if kind == "time"]
    if not format.clock_from_zero:
        check_not_day_numbers(times)
    shown = map(find_day_first, times)
    day_first = next((o for o in (options.day_first, *shown, format.day_first) if o is not None), None)
    numbers = header.sample.select(key for kind, key in inputs if kind == "number")
    return Spelling(has_decimal_commas(numbers, separator), day_first, options.timezone)


def _typed(name: str) -> pl.Expr:
    """A common column in its own type, with null for values out of range and for a port such as 57.086."""
    column = pl.col(name)
    if name in _LARGEST or name in _VOLUMES:
        possible = column.is_between(0, _LARGEST.get(name, _LARGEST_COUNT))
        column = pl.when(possible if COMMON[name].is_float() else possible & (column.floor() == column)).then(
            column
        )
    return column.cast(COMMON[name]) if name in COMMON else column


def _checks(schema: pl.Schema) -> list[pl.Expr]:
    """Null for numbers beyond Float32, and for packets and bytes that contradict each other."""
    checks: list[pl.Expr] = []
    for name, dtype in schema.items():
        if "." in name and dtype != pl.String:
            single = pl.col(name).cast(pl.Float32)
            checks.append(pl.when(single.is_finite()).then(single))
    if all(name in schema for name in _VOLUMES):
        nothing = (pl.col("src_packets") == 0) & (pl.col("dst_packets") == 0)
        for side in ("src", "dst"):
            packets, size = pl.col(f"{side}_packets"), pl.col(f"{side}_bytes")
            no_packets = nothing | ((packets == 0) & (size > 0))
            checks.append(pl.when(no_packets).then(None).otherwise(packets).alias(f"{side}_packets"))
            no_size = nothing | ((packets > 0) & (size == 0))
            checks.append(pl.when(no_size).then(None).otherwise(size).alias(f"{side}_bytes"))
        if "state" in schema:
            checks.append(pl.when(nothing).then(None).otherwise(pl.col("state")).alias("state"))
    return checks


def _is_measured(values: pl.Series) -> bool:
    return values.dtype.is_float() or values.dtype.is_temporal()

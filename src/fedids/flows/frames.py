"""Reads flows from tables that already have typed columns: data frames and Parquet files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows.assembler import Assembler
from fedids.flows.formats import Catalogue
from fedids.flows.limits import check_columns
from fedids.flows.record import Flows, ReadCounts, ReadOptions
from fedids.flows.shapes.shape import Cells, Header, without_prefix

PARQUET = b"PAR1"
BATCH_ROWS = 50_000


def as_polars(frame: Any) -> pl.DataFrame:
    """Return a Polars or pandas frame as a Polars frame. The conversion does not need pyarrow."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    if not hasattr(frame, "iloc"):
        raise FedidsError(f"expected a Polars or pandas data frame, not {type(frame).__name__}.")
    columns = []
    for key, (name, values) in zip(Header.of(map(str, frame.columns)).written, frame.items(), strict=True):
        unique_name = str(name) if str(name) and list(frame.columns).count(name) == 1 else key
        if values.dtype.kind in "iuf":
            columns.append(
                pl.Series(unique_name, values.to_numpy("float64", na_value=float("nan")), nan_to_null=True)
            )
        else:
            written = values.astype("string").to_numpy(object, na_value=None)
            columns.append(pl.Series(unique_name, written.tolist(), pl.String))
    return pl.DataFrame(columns)


def parquet_batches(path: Path) -> Iterator[pl.DataFrame]:
    try:
        table = pl.scan_parquet(path, glob=False)
        yield table.head(BATCH_ROWS).collect()
        yield from table.slice(BATCH_ROWS).collect_batches(chunk_size=BATCH_ROWS)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
        raise FedidsError(f"the Parquet file is cut off or damaged ({cause}). Copy it again.") from None


def assemble(batches: Iterable[pl.DataFrame], options: ReadOptions, source: str) -> Iterator[Flows]:
    assembler, formats = None, Catalogue(options.mapping)
    for batch in batches:
        check_columns(batch.width)
        plain = list(_plain_columns(batch))
        _, header = without_prefix([values.name for values in plain], formats.hints)
        cells = pl.DataFrame(
            [_cells(values).alias(key) for key, values in zip(header.written, plain, strict=True)]
        )
        header = replace(header, sample=cells.head(5_000))
        assembler = assembler or Assembler(formats.format_of(header), header, options, source)
        flows = assembler.add(Cells.all_valid(cells))
        yield replace(flows, counts=flows.counts + ReadCounts(raw_bytes=int(batch.estimated_size())))
    if assembler and assembler.held:
        yield assembler.flush()


def _plain_columns(batch: pl.DataFrame, above: str = "") -> Iterator[pl.Series]:
    for values in batch:
        if isinstance(values.dtype, pl.Struct):
            yield from _plain_columns(values.struct.unnest(), f"{above}{values.name}.")
        elif not values.dtype.is_nested() and values.dtype not in (pl.Binary, pl.Object):
            yield values.alias(above + values.name)


def _cells(values: pl.Series) -> pl.Series:
    if isinstance(values.dtype, pl.Duration):
        return values.dt.total_microseconds() / 1e6
    return values if values.dtype.is_numeric() or values.dtype.is_temporal() else values.cast(pl.String)

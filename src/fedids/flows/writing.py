"""Writes flows to a CSV or Parquet file of the common record, for `fedids convert`."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.storage import replacing
from fedids.flows.formats.common import FORMULA_START
from fedids.flows.record import COMMON, RECORD, Flows, ReadCounts


def write_flows(batches: Iterable[Flows], path: Path) -> ReadCounts:
    """Write the common record's columns, then all others that any batch has. The suffix picks the format."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise FedidsError(f"{path}: the output's name must end in .csv or .parquet.")
    counts, schema = ReadCounts(), dict(RECORD)
    parts: list[Path] = []
    # The columns are known only once every input has been seen, so the batches wait on disk.
    with replacing(path) as stream, tempfile.TemporaryDirectory(dir=path.parent, prefix=".fedids-") as folder:
        for flows in batches:
            counts += flows.counts
            schema |= flows.table.drop("row").schema
            parts.append(Path(folder, f"{len(parts)}.arrow"))
            flows.table.drop("row").write_ipc(parts[-1], compression="lz4")
        order = list(dict.fromkeys([*(name for name in COMMON if name in schema), *schema]))
        empty = pl.DataFrame(schema={name: schema[name] for name in order})

        def padded(part: Path) -> pl.DataFrame:
            return pl.concat([empty, pl.read_ipc(part.read_bytes())], how="diagonal")

        if suffix == ".csv":
            empty.write_csv(stream)
            for part in parts:
                _for_csv(padded(part)).write_csv(stream, include_header=False, datetime_format="%FT%T%.6fZ")
        else:
            for part in parts:
                padded(part).write_ipc(part, compression="lz4")
            (pl.scan_ipc(parts, glob=False) if parts else empty.lazy()).sink_parquet(stream)
    return counts


def _for_csv(table: pl.DataFrame) -> pl.DataFrame:
    """Write counts without a decimal point, and escape text that a spreadsheet would run as a formula."""
    counts = pl.col("src_packets", "dst_packets", "src_bytes", "dst_bytes")
    return table.with_columns(
        counts.cast(pl.String).str.strip_suffix(".0"),
        pl.col(pl.String).str.replace(f"^({FORMULA_START})", "'$1"),
    )

"""The command `fedids convert`, which rewrites flows as the common record."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.outputs import check_output
from fedids.cli.reading import (
    AlertLabels,
    DayFirst,
    Home,
    LabelColumn,
    LabelFile,
    MappingFile,
    Paths,
    Timezone,
)
from fedids.core.text import counted


def convert(
    paths: Paths,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="A .csv or .parquet file.")],
    label_column: LabelColumn = None,
    label_file: LabelFile = None,
    alert_labels: AlertLabels = False,
    home: Home = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
    mapping: MappingFile = None,
) -> None:
    """Write flows of any format as the common record."""
    from fedids.flows import ReadOptions, salvaged_flows
    from fedids.flows.writing import write_flows
    from fedids.labelling.reading import labelled_flows

    check_output("--out", out, [*paths, *(label_file or ()), mapping])
    options = ReadOptions(label_column, label_file, alert_labels, timezone, day_first, mapping=mapping)
    with salvaged_flows(paths, options, partial(labelled_flows, home=home or ())) as flows:
        counts = write_flows(flows, out)
        rejected = f" Rejected {counts.rejected:,} ({counts.describe_rejected()})." if counts.rejected else ""
        print(f"Wrote {counted(counts.rows, 'flow')} to {out}.{rejected}", file=sys.stderr)

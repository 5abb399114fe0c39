"""The commands `fedids score` and `fedids evaluate`, which apply a model to flows."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.detection.detect import ModelFile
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


def score(
    model: ModelFile,
    paths: Paths,
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="A .csv or .parquet file.")],
    label_column: LabelColumn = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
    mapping: MappingFile = None,
    home: Home = None,
) -> None:
    """Write a score, attack (0/1) and family for each input row, in order."""
    from fedids.flows import ReadOptions, salvaged_flows
    from fedids.labelling.reading import with_peers
    from fedids.models.evaluation import score_rows, write_scores
    from fedids.models.file import load_model
    from fedids.models.scoring import reading_options

    loaded = load_model(model)
    check_output("--out", out, [model, *paths, mapping])
    options = ReadOptions(label_column, timezone=timezone, day_first=day_first, mapping=mapping)
    with salvaged_flows(paths, reading_options(loaded, options)) as flows:
        batches = with_peers(loaded, flows, paths, options, home or ())
        rows, attacks = write_scores(score_rows(loaded, batches), out)
        print(f"Wrote {rows:,} rows to {out}; {attacks:,} are flagged as attacks.", file=sys.stderr)


def evaluate(
    model: ModelFile,
    paths: Paths,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    label_column: LabelColumn = None,
    label_file: LabelFile = None,
    alert_labels: AlertLabels = False,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
    mapping: MappingFile = None,
    home: Home = None,
) -> None:
    """Measure a model on labelled flows."""
    from fedids.flows import ReadOptions, salvaged_flows
    from fedids.labelling.reading import with_peers
    from fedids.models.evaluation import evaluate_flows
    from fedids.models.file import load_model
    from fedids.models.scoring import reading_options
    from fedids.reports.terminal.evaluation import describe_evaluation

    loaded = load_model(model)
    options = ReadOptions(label_column, label_file, alert_labels, timezone, day_first, mapping=mapping)
    with salvaged_flows(paths, reading_options(loaded, options)) as flows:
        figures = evaluate_flows(loaded, with_peers(loaded, flows, paths, options, home or ()))
        print(json.dumps(figures, indent=2) if as_json else describe_evaluation(figures))

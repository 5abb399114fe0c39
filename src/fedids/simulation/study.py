"""Runs a study, which is a grid of settings over several seeds, and compares two finished runs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.core.settings import read_toml
from fedids.core.storage import check_format_version, write_file
from fedids.simulation import run_folder
from fedids.simulation.config import Config, make_config
from fedids.simulation.metrics import FORMAT_VERSION
from fedids.simulation.simulate import Progress, Step, Stopped, Worse, simulate

FIGURES = ("accuracy", "f1", "false_positive_rate", "family_accuracy", "macro_f1")
TABLE_FILE, RUNS_FILE = "study.csv", "runs.csv"
_MOST_RUNS = 10_000

Metrics = Mapping[str, Any]
Frames = Mapping[str | None, Any]


def run_study(
    file: Path | None,
    settings: Mapping[str, Any],
    out: Path,
    seeds: Sequence[int] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    resume: bool = False,
    progress: Progress = lambda step: None,
    frames: Frames | None = None,
) -> pl.DataFrame:
    """Return a row for each case and kind of model, with each figure's mean and standard deviation over the
    seeds.

    A run that stops without a model is counted under `stopped`, and is in no mean.
    """
    grid = grid or {}
    runs = list(_runs(file, settings, seeds, grid))  # A bad case is refused before any is trained.
    check_unused(out, resume)
    for name, _, config in runs:
        run_folder.check_folder(out / name, config, resume=True)
    rows = []
    for name, case, config in runs:
        row = {**case, "seed": config.seed, "folder": name}
        try:
            models = run_once(config, out / name, frames, progress)["models"]
        except Stopped:
            rows.append({**row, "kind": "federated", "stopped": True, **dict.fromkeys(FIGURES)})
            continue
        if not models:
            raise FedidsError("a study needs test rows; give --test, or a test_share above 0")
        for kind, tested in models.items():
            rows.append({**row, "kind": kind, "stopped": False, **{f: tested["all"][f] for f in FIGURES}})
    each = pl.DataFrame(rows, schema_overrides=dict.fromkeys(FIGURES, pl.Float64), infer_schema_length=None)
    table = each.group_by(*grid, "kind", maintain_order=True).agg(
        (~pl.col("stopped")).sum().alias("runs"),
        pl.col("stopped").sum(),
        *(column for f in FIGURES for column in (pl.mean(f), pl.std(f).alias(f"{f}_sd"))),
    )
    write_file(out / RUNS_FILE, each.write_csv().encode())
    write_file(out / TABLE_FILE, table.write_csv().encode())
    return table


def _runs(
    file: Path | None, settings: Mapping[str, Any], seeds: Sequence[int], grid: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, dict[str, str], Config]]:
    """Yield each run's folder name, case and settings."""
    count = max(1, len(seeds))
    for key, values in grid.items():
        if key == "seed":
            raise FedidsError(
                "a study takes its means over the seeds, so give them as seeds and not in the grid"
            )
        if isinstance(values, str) or not values or len(set(map(_as_text, values))) < len(values):
            raise FedidsError(f"the grid needs a list of different values for {key}, and has {values!r}")
        count *= len(values)
    if len(set(seeds)) < len(seeds):
        raise FedidsError("a seed is given twice, which would understate the spread")
    if count > _MOST_RUNS:
        raise FedidsError(f"this study has {count:,} runs, and the limit is {_MOST_RUNS:,}")
    for number, values in enumerate(product(*grid.values()), 1):
        case = dict(zip(grid, values, strict=True))
        for seeded in [{"seed": seed} for seed in seeds] or [{}]:
            config = make_config(file, {**settings, **case, **seeded})
            config.schedule.check(config.rules, config.training)
            yield f"case{number}-seed{config.seed}", {k: _as_text(v) for k, v in case.items()}, config


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def check_unused(out: Path, resume: bool) -> None:
    if out.exists() and not resume and (not out.is_dir() or any(out.iterdir())):
        raise FedidsError(f"{out} already exists. Choose another --out, or add --resume to go on with it.")


def run_once(config: Config, folder: Path, frames: Frames | None, progress: Progress) -> Metrics:
    """Return a run's metrics, after training whatever part of it the folder does not hold yet."""
    run_folder.check_folder(folder, config, resume=True)
    if not (folder / run_folder.METRICS_FILE).exists():

        def named(step: Step) -> None:
            progress(replace(step, stage=f"{folder.name}: {step.stage}"))

        with suppress(Worse):  # Leaving a withheld model's figures out would flatter the mean.
            simulate(config, folder, resume=True, progress=named, frames=frames)
    return read_metrics(folder)


def read_metrics(folder: Path) -> Metrics:
    path = folder / run_folder.METRICS_FILE
    if not path.is_file():
        raise FedidsError(f"{folder} holds no finished run: it has no {run_folder.METRICS_FILE}.")
    try:
        metrics: Metrics = json.loads(path.read_bytes())
        check_format_version(path, metrics["format_version"], FORMAT_VERSION)
    except (ValueError, KeyError, TypeError):
        raise FedidsError(f"{path} is damaged. Delete its folder, and run again.") from None
    return metrics


def compare_runs(first: Path, second: Path) -> dict[str, Any]:
    """Return the settings in which two runs differ, and the figures that both have, each as
    [first, second].
    """
    metrics = read_metrics(first), read_metrics(second)
    one, other = (dict(_flat(read_toml(run_folder.config_file(run), Config))) for run in (first, second))
    settings = {key: [one.get(key), other.get(key)] for key in one | other if one.get(key) != other.get(key)}
    deciding = ("seed", "data.test_share", "data.most_rows")
    read = [[(entry["rows"], entry["raw_bytes"], entry["families"]) for entry in m["data"]] for m in metrics]
    named_test = bool(one.get("data.test") and other.get("data.test"))
    return {
        "settings": settings,
        "same_test_rows": read[0] == read[1]
        and (named_test or not settings.keys() & {*deciding, "data.test"}),
        "figures": {
            kind: {figure: [m["models"][kind]["all"][figure] for m in metrics] for figure in FIGURES}
            for kind in metrics[0]["models"]
            if kind in metrics[1]["models"]
        },
    }


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value

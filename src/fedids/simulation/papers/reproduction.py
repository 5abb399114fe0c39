"""Runs each of a paper's cases by its recipe and by our defaults, and tabulates both beside the paper's
figures.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from fedids.core.storage import write_file
from fedids.datasets.catalogue import Found, find_data_set
from fedids.flows import Flows, read_flows
from fedids.simulation.config import Config, make_config
from fedids.simulation.simulate import Progress, Step, Stopped
from fedids.simulation.study import Metrics, check_unused, run_once

FORMAT_VERSION = 1
RESULTS_FILE = "results.json"
QUICK_ROWS = 20_000
COLUMNS = ("recipe", "defaults")

# This maps each case to its metrics, for one column and seed. A case whose training broke down is missing.
Runs = Mapping[str, Metrics]


@dataclass(frozen=True)
class Experiment:
    """`data` is a data set to deal out, or several that are a site each. `settings` hold in both columns."""

    data: tuple[str, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    reported: str | None
    measure: Callable[[Runs], float]
    unit: Literal["percent", "fraction", "number", "whole"] = "percent"


@dataclass(frozen=True)
class Paper:
    name: str
    citation: str
    cases: Mapping[str, Experiment]
    tables: Mapping[str, Sequence[Row]]
    curves: Mapping[str, str]  # This has a title for each case whose convergence is plotted.
    choices: Sequence[str]
    quick_rounds: int

    @property
    def recipe(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.toml")


def figure(case: str, kind: str, name: str, site: str | None = None) -> Callable[[Runs], float]:
    def measure(runs: Runs) -> float:
        model = runs[case]["models"][kind]
        return float((model["sites"][site] if site else model["all"])[name])

    return measure


def reproduce(
    paper: Paper,
    out: Path,
    data_dir: Path | None = None,
    seeds: Sequence[int] = (0,),
    quick: bool = False,
    resume: bool = False,
    progress: Progress = lambda step: None,
) -> dict[str, Any]:
    """Fill `out` with a run folder for each case, column and seed, and return what results.json holds."""
    check_unused(out, resume)
    found = {name: find_data_set(name, data_dir) for case in paper.cases.values() for name in case.data}
    runs: dict[str, dict[int, dict[str, Metrics]]] = {c: {seed: {} for seed in seeds} for c in COLUMNS}
    read: dict[str, Flows] = {}
    stopped = {}
    for name, case in paper.cases.items():
        progress(Step("Reading"))
        read = {data: read.get(data) or read_flows(found[data].paths) for data in case.data}
        frames = {None if len(read) == 1 else data: flows for data, flows in read.items()}
        for column, seed in ((column, seed) for column in COLUMNS for seed in seeds):
            folder = out / f"{name}-{column}-seed{seed}"
            config = _config(paper, case, column, found, seed, quick)
            try:
                runs[column][seed][name] = run_once(config, folder, frames, progress)
            except Stopped as error:
                stopped[folder.name] = str(error)
    results = {
        "format_version": FORMAT_VERSION,
        "paper": paper.citation,
        "seeds": list(runs[COLUMNS[0]]),
        "quick": {"rows": QUICK_ROWS, "rounds": paper.quick_rounds} if quick else None,
        "data": _data(paper, found, runs["defaults"][seeds[0]], quick),
        "split": next(iter(runs["defaults"][seeds[0]].values()))["setup"]["split"],
        "choices": list(paper.choices),
        "stopped": stopped,
        "tables": {title: [_filled(row, runs) for row in rows] for title, rows in paper.tables.items()},
        "curves": {
            title: {column: runs[column][seeds[0]].get(case, {}).get("rounds", []) for column in COLUMNS}
            for case, title in paper.curves.items()
        },
    }
    write_file(out / RESULTS_FILE, json.dumps(results, indent=1, allow_nan=False).encode())
    return results


def _config(
    paper: Paper, case: Experiment, column: str, found: Mapping[str, Found], seed: int, quick: bool
) -> Config:
    settings = {"seed": seed, **case.settings}
    if len(case.data) == 1:
        settings["data.pool"] = found[case.data[0]].paths
    else:
        settings["data.site"] = {name: found[name].paths for name in case.data}
    if quick:
        settings["most_rows"] = QUICK_ROWS
        if column == "recipe":
            settings["rounds"] = paper.quick_rounds
    return make_config(paper.recipe if column == "recipe" else None, settings)


def _filled(row: Row, runs: Mapping[str, Mapping[int, Runs]]) -> dict[str, Any]:
    def mean(column: str) -> float | None:
        try:
            return fmean(row.measure(of_seed) for of_seed in runs[column].values())
        except KeyError:  # The recipe has no such model, or the run broke down.
            return None

    return {"name": row.name, "unit": row.unit, "reported": row.reported, **{c: mean(c) for c in COLUMNS}}


def _data(paper: Paper, found: Mapping[str, Found], runs: Runs, quick: bool) -> dict[str, dict[str, Any]]:
    rows = {
        name: entry["rows"]
        for case, metrics in runs.items()
        for name, entry in zip(paper.cases[case].data, metrics["data"], strict=True)
    }
    return {
        name: {
            "files": [path.name for path in found[name].paths],
            "complete": found[name].complete,
            "rows": count,
            "used": min(count, QUICK_ROWS) if quick else count,
        }
        for name, count in rows.items()
    }

"""The Python API: train, load, score and evaluate, from paths or from Polars or pandas data frames."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from fedids.core.errors import FedidsError
from fedids.flows import Flows, ReadOptions, frame_flows, stream_flows
from fedids.labelling.reading import with_peers
from fedids.models.evaluation import evaluate_flows, score_rows
from fedids.models.file import load_model as load
from fedids.models.model import Model
from fedids.models.scoring import reading_options

if TYPE_CHECKING:
    from fedids.simulation.config import Config
    from fedids.simulation.simulate import Progress, Run

__all__ = ["compare", "evaluate", "load", "reproduce", "score", "study", "train"]


def train(
    config: "Config | Path | str | None" = None,
    out: Path | str = "run",
    *,
    sites: Mapping[str, Any] | int | None = None,
    data: Any = None,
    resume: bool = False,
    progress: "Progress" = lambda step: None,
    **settings: Any,
) -> "Run":
    """Run a simulated federation into the folder `out`, as `fedids simulate` does.

    Either `sites` maps each site's name to its flows, or `data` is dealt out to that number of `sites`.
    Other keywords are settings, such as `rounds=20` or `partition="label"`, on top of the `config` file.
    """
    from fedids.reports.run_report import write_report, write_stopped_report
    from fedids.simulation.config import Config, make_config
    from fedids.simulation.simulate import Stopped, Worse, simulate

    frames = _take_sources(sites, data, settings)
    if not isinstance(config, Config):
        config = make_config(None if config is None else Path(config), settings)
    elif settings:
        raise FedidsError("a Config is complete; pass settings with a file or on their own")
    try:
        run = simulate(config, Path(out), resume=resume, progress=progress, frames=frames)
    except Worse:
        write_report(out)
        raise
    except Stopped:
        write_stopped_report(out)
        raise
    write_report(run.folder)
    return run


def study(
    config: Path | str | None = None,
    out: Path | str = "study",
    *,
    seeds: Sequence[int] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    sites: Mapping[str, Any] | int | None = None,
    data: Any = None,
    resume: bool = False,
    progress: "Progress" = lambda step: None,
    **settings: Any,
) -> pl.DataFrame:
    """Run `train` for each seed and each combination of the `grid`'s values, and return what
    study.csv holds.
    """
    from fedids.simulation.study import run_study

    frames, file = _take_sources(sites, data, settings), None if config is None else Path(config)
    return run_study(file, settings, Path(out), seeds, grid, resume=resume, progress=progress, frames=frames)


def compare(first: Path | str, second: Path | str) -> dict[str, Any]:
    """Return what `fedids compare --json` prints for two run folders."""
    from fedids.simulation.study import compare_runs

    return compare_runs(Path(first), Path(second))


def reproduce(
    paper: str,
    out: Path | str,
    data_dir: Path | str | None = None,
    seeds: Sequence[int] = (0,),
    quick: bool = False,
    resume: bool = False,
    progress: "Progress" = lambda step: None,
) -> dict[str, Any]:
    """Run a paper's experiments into the folder `out`, as `fedids reproduce` does, and return the tables."""
    from fedids.reports.reproduction import write_reproduction
    from fedids.simulation.papers import PAPERS, reproduction

    if paper not in PAPERS:
        raise FedidsError(f"there is no paper {paper!r}; choose from {', '.join(PAPERS)}")
    folder = None if data_dir is None else Path(data_dir)
    results = reproduction.reproduce(PAPERS[paper], Path(out), folder, seeds, quick, resume, progress)
    write_reproduction(results, Path(out))
    return results


def score(model: Model | Path | str, flows: Any, **reading: Any) -> pl.DataFrame:
    """Return `score`, `attack` and `family` for each row. Keywords are those of `ReadOptions`."""
    model = model if isinstance(model, Model) else load(model)
    return pl.concat(score_rows(model, _batches(model, flows, reading)))


def evaluate(model: Model | Path | str, flows: Any, **reading: Any) -> dict[str, Any]:
    """Return the figures of `fedids evaluate --json`. Keywords are those of `ReadOptions`."""
    model = model if isinstance(model, Model) else load(model)
    return evaluate_flows(model, _batches(model, flows, reading))


def _take_sources(
    sites: Mapping[str, Any] | int | None, data: Any, settings: dict[str, Any]
) -> dict[str | None, Any]:
    """Put the paths among the sources into `settings`, and return the data frames."""
    sources: dict[str | None, Any] = {} if data is None else {None: data}
    if isinstance(sites, Mapping):
        sources.update(sites.items())
        if data is not None:
            raise FedidsError("give each site its own flows in `sites`, or deal `data` out; not both")
        # A data frame is no file, so the config names its site without any.
        settings["data.site"] = {site: flows if _is_paths(flows) else [] for site, flows in sites.items()}
    elif sites is not None:
        settings["data.sites"] = sites
    if _is_paths(data):
        settings["data.pool"] = data
    return {name: source for name, source in sources.items() if not _is_paths(source)}


def _is_paths(source: Any) -> bool:
    return isinstance(source, str | Path | Sequence)


def _batches(model: Model, flows: Any, reading: dict[str, Any]) -> Iterator[Flows]:
    options = reading_options(model, ReadOptions(**reading))
    if _is_paths(flows):
        return with_peers(model, stream_flows(flows, options), flows, options)
    return iter([frame_flows(flows, options)])

"""The commands `fedids simulate` and `fedids compare`, which train on one machine and compare runs."""

import gc
import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedids.cli.reading import DayFirst, Home, LabelColumn, LabelFile, MappingFile
from fedids.core.errors import FedidsError

if TYPE_CHECKING:
    from fedids.simulation.config import Config
    from fedids.simulation.simulate import Progress, Run, Step


def _option(names: str, metavar: str | None, text: str) -> Any:
    return typer.Option(names, metavar=metavar, help=text, show_default=False)


def simulate(
    out: Annotated[Path, _option("--out", "RUN", "A new folder for the model, ledger and report.")],
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG.toml]", help="A file of settings. Options override it.")
    ] = None,
    site: Annotated[
        list[str] | None, _option("--site", "NAME=PATH", "A site and its files. Repeat it.")
    ] = None,
    data: Annotated[
        list[Path] | None, _option("--data", "PATH", "One data set, to deal out. Repeatable.")
    ] = None,
    sites: Annotated[int | None, _option("--sites", "N", "Sites to deal --data to. Default: 10.")] = None,
    partition: Annotated[
        str | None, _option("--partition", "NAME", "iid (default), label or dirichlet.")
    ] = None,
    regions: Annotated[
        int | None, _option("--regions", "N", "Deal the sites into regions, each a federation of its own.")
    ] = None,
    test: Annotated[
        list[Path] | None, _option("--test", "PATH", "Test on this in place of a 20% split.")
    ] = None,
    seed: Annotated[int | None, _option("--seed", "N", "The same seed gives the same model.")] = None,
    rounds: Annotated[int | None, _option("--rounds", "N", "Default: 60.")] = None,
    model: Annotated[str | None, _option("--model", "NAME", "mlp (default) or cnn-lstm.")] = None,
    labels: Annotated[str | None, _option("--labels", "KIND", "family (default), binary or own.")] = None,
    strategy: Annotated[
        str | None, _option("--strategy", "NAME", "scaffold (default), fedavg, fedprox, fedadam or maml.")
    ] = None,
    baselines: Annotated[
        bool | None, _option("--baselines/--no-baselines", None, "Local and centralised models. Default: on.")
    ] = None,
    secure: Annotated[
        bool | None, _option("--secure/--no-secure", None, "Secure aggregation. Default: on.")
    ] = None,
    defence: Annotated[
        str | None,
        _option(
            "--defence",
            "NAME",
            "blind (default), ensemble, sketch, sketch-only or none. "
            "With --no-secure: median, trimmed-mean, krum, multi-krum, bulyan.",
        ),
    ] = None,
    epsilon: Annotated[float | None, _option("--epsilon", "E", "Train with differential privacy.")] = None,
    attack: Annotated[
        str | None, _option("--attack", "NAME", "Simulate poisoning, such as sign-flip.")
    ] = None,
    attackers: Annotated[int | None, _option("--attackers", "N", "Sites that attack. Default: 1.")] = None,
    start_from: Annotated[Path | None, _option("--from", "MODEL", "Go on training this model.")] = None,
    resume: Annotated[bool, _option("--resume", None, "Finish the interrupted run in --out.")] = False,
    settings: Annotated[list[str] | None, _option("--set", "KEY=VALUE", "Any setting. Repeatable.")] = None,
    seeds: Annotated[str | None, _option("--seeds", "N,N...", "Run a study, once for each seed.")] = None,
    grid: Annotated[
        list[str] | None, _option("--grid", "KEY=VALUE,VALUE...", "Run a study of these values. Repeatable.")
    ] = None,
    label_column: LabelColumn = None,
    label_file: LabelFile = None,
    alert_labels: Annotated[
        bool | None, _option("--alert-labels", None, "Label flows by Suricata's alerts or Zeek's notices.")
    ] = None,
    home: Home = None,
    timezone: Annotated[str | None, _option("--timezone", "ZONE", "The zone of times without one.")] = None,
    day_first: DayFirst = None,
    mapping: MappingFile = None,
) -> None:
    """Train a federation on this machine, and compare it with training alone and with pooling."""
    from rich.console import Console

    from fedids.ledger.store import LEDGER_FILE
    from fedids.reports.overview import read_overview
    from fedids.reports.terminal.summary import print_summary
    from fedids.simulation.config import make_config, parse_setting
    from fedids.simulation.run_folder import CONFIG_FILE, config_file

    # Python's collector would otherwise go through all the modules' objects again and again.
    gc.freeze()
    options = {
        "data.site": _site_paths(site or []) or None,
        "data.pool": data or None,
        "data.sites": sites,
        "partition": partition,
        "regions": regions,
        "data.test": test or None,
        "seed": seed,
        "training.rounds": rounds,
        "model": model,
        "labels": labels,
        "strategy": strategy,
        "baselines": baselines,
        "secure": secure,
        "defence": defence,
        "epsilon": epsilon,
        "attack.name": attack,
        "attackers": attackers,
        "start_from": start_from,
        "label_column": label_column,
        "label_file": label_file or None,
        "home": home or None,
        "alert_labels": alert_labels,
        "timezone": timezone,
        "day_first": day_first,
        "mapping": mapping,
    }
    changes = {key: value for key, value in options.items() if value is not None}
    changes.update(map(parse_setting, settings or []))
    if seeds or grid:
        if seeds and seed is not None:
            raise FedidsError("give --seed or --seeds; not both")
        study_with_progress(config, changes, out, seeds, grid or [], resume)
        return
    if resume and config is None and ((out / CONFIG_FILE).exists() or not (site or data)):
        config = config_file(out)
    run = train_with_progress(make_config(config, changes), out, resume)
    print_summary(run.metrics, Console(), read_overview(out / LEDGER_FILE))
    print(f"Model: {out / 'model.safetensors'}\nReport: {out / 'report.html'}", file=sys.stderr)


def _site_paths(given: list[str]) -> dict[str, list[str]]:
    paths: dict[str, list[str]] = {}
    for entry in given:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise FedidsError(f"--site takes NAME=PATH, such as north=logs/north, and got {entry!r}")
        paths.setdefault(name, []).append(path)
    return paths


def train_with_progress(config: "Config", out: Path, resume: bool = False) -> "Run":
    from fedids.api import train

    try:
        with progress_bar() as progress:
            return train(config, out, resume=resume, progress=progress)
    except KeyboardInterrupt:
        again = f" Go on with: fedids simulate --out {shlex.quote(str(out))} --resume" if out.exists() else ""
        print(f"Interrupted.{again}", file=sys.stderr)
        raise typer.Exit(130) from None


def study_with_progress(
    file: Path | None, changes: dict[str, Any], out: Path, seeds: str | None, grid: list[str], resume: bool
) -> None:
    from rich.console import Console

    from fedids.reports.terminal.study import print_study
    from fedids.simulation.config import parse_values
    from fedids.simulation.study import TABLE_FILE, run_study

    numbers, axes = parse_values(f"seed={seeds}")[1] if seeds else [], dict(map(parse_values, grid))
    if not all(type(number) is int for number in numbers):
        raise FedidsError(f"--seeds takes whole numbers, such as 0,1,2, and got {seeds!r}")
    if len(axes) < len(grid):
        raise FedidsError("--grid names a setting twice; give all its values at once, with commas")
    with progress_bar() as progress:
        table = run_study(file, changes, out, numbers, axes, resume=resume, progress=progress)
    print_study(table, Console())
    print(f"Table: {out / TABLE_FILE}", file=sys.stderr)


def compare(
    first: Annotated[Path, typer.Argument(metavar="RUN")],
    second: Annotated[Path, typer.Argument(metavar="RUN")],
    as_json: Annotated[bool, _option("--json", None, "Print it as JSON.")] = False,
) -> None:
    """Set two finished runs side by side: the settings that differ, and the figures."""
    from rich.console import Console

    from fedids.reports.terminal.study import print_comparison
    from fedids.simulation.study import compare_runs

    comparison = compare_runs(first, second)
    if as_json:
        print(json.dumps(comparison, indent=2))
    else:
        print_comparison(comparison, Console())


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Show progress as a live bar on a terminal, and elsewhere as a line for each tenth of a stage."""
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True)
    columns = rich.TextColumn("{task.description}"), rich.BarColumn(), rich.TimeRemainingColumn()
    tasks: dict[str, rich.TaskID] = {}
    with rich.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:

        def show(step: "Step") -> None:
            text = step.stage + (f" {step.done}/{step.total}" if step.total else "")
            text += "" if step.loss is None else f", loss {step.loss:.4f}"
            if step.stage not in tasks:
                for task in tasks.values():
                    bar.update(task, visible=False)
                tasks[step.stage] = bar.add_task(text, total=step.total)
            bar.update(tasks[step.stage], description=text, completed=step.done)
            if not console.is_terminal and step.done and step.done % max(1, (step.total or 0) // 10) == 0:
                print(text, file=sys.stderr, flush=True)

        yield show

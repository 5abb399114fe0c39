"""The commands `fedids detect` and `fedids calibrate`."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.detection.settings import SettingsFile
from fedids.cli.outputs import check_output
from fedids.cli.reading import DayFirst, Exporter, Home, MappingFile, Paths, Timezone
from fedids.cli.stopping import until_stopped
from fedids.core.bounds import BOUNDS
from fedids.core.errors import FedidsError
from fedids.core.memory import checked_size
from fedids.core.text import counted, printable

if TYPE_CHECKING:
    from fedids.detection.health.monitor import Status
    from fedids.detection.run import Summary

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model.safetensors file.")]
_MOST_ATTACKS_SHOWN = 20


def detect(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] PATH...",
            help="Flow logs or system logs, folders of them, - for standard input, or netflow://HOST:PORT or "
            "sflow://HOST:PORT to listen to routers. Without a model, the behaviours run alone.",
        ),
    ],
    home: Home = None,
    settings: SettingsFile = None,
    indicators: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Addresses and domains to watch for: a list, CSV, STIX or MISP. Repeat it."
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep reading as logs grow and rotate, or files arrive.")
    ] = False,
    exporter: Exporter = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="ecs, ocsf, cef, eve or text. Default: ecs, or a table on a terminal."
        ),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="FILE|URL", help="A file to append to, syslog://, syslog+tls:// or http(s)://."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keeps the position, incidents, suppressions and unsent alerts."),
    ] = None,
    metrics: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="With --follow: serve Prometheus metrics, on loopback by default."
        ),
    ] = None,
    silence: Annotated[
        float,
        typer.Option(metavar="SECONDS", min=1, help="With --follow: alert after this long without a flow."),
    ] = 900,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="The most memory that the detector's data may take. Default: a quarter of the memory.",
        ),
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The certificate authority of the TLS receiver.")
    ] = None,
    client_cert: Annotated[
        Path | None, typer.Option(metavar="PEM", help="A certificate and key to show the TLS receiver.")
    ] = None,
    mapping: MappingFile = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
) -> None:
    """Find the compromised hosts in logs, and send an alert for each explained incident."""
    if memory is not None:
        BOUNDS.fit(checked_size(memory))
    from fedids.deployment.response import open_responder
    from fedids.detection import run
    from fedids.flows import ReadOptions
    from fedids.intelligence.feeds.matching import Watchlists
    from fedids.listening.ports import is_url
    from fedids.outputs.sinks.sink import Destination

    # Python's garbage collector would otherwise go through all the modules' objects again and again.
    gc.freeze()
    urls, named = list(filter(is_url, inputs)), [Path(one) for one in inputs if not is_url(one)]
    model, paths = _model_and_logs(named)
    if not (paths or urls):
        raise FedidsError(f"{model} is a model. Name the logs after it.")
    follow = follow or bool(urls or exporter)
    if metrics and not follow:
        raise FedidsError("--metrics needs --follow")
    if to:  # alerts are only appended, so they may lie in a folder of logs
        files = [path for path in (*named, *(indicators or ())) if not path.is_dir()]
        check_output("--to", Path(to), [*files, settings])
    for_people = sys.stdout.isatty() and format is None and to is None
    destination = Destination(to or "-", ca_file, client_cert)
    options = ReadOptions(timezone=timezone, day_first=day_first, mapping=mapping, salvage=not follow)
    watchlist = Watchlists(indicators or (), state)
    if not follow:
        summary = run.detect(
            model,
            paths,
            state=state,
            to=None if for_people else destination,
            format=format or "ecs",
            watchlist=watchlist,
            options=options,
            home=home or (),
            settings=settings,
        )
        if sys.stdout.isatty() and (for_people or destination.to != "-"):
            from fedids.reports.terminal.hosts import print_hosts

            print_hosts(summary.incidents)
        _report(summary, state)
        return

    stop = until_stopped()
    status = run.follow(
        model,
        [*paths, *urls],
        stop,
        state=state,
        to=destination,
        format=format or ("text" if for_people else "ecs"),
        watchlist=watchlist,
        options=options,
        home=home or (),
        settings=settings,
        metrics=metrics,
        silence=silence,
        responder=open_responder,
        exporters=exporter or (),
    )
    _report_unsent(status, state, stop.is_set())


def _report_unsent(status: "Status", state: Path | None, was_stopped: bool) -> None:
    if status.waiting:
        fate = f"wait in {state}" if state else "were never delivered, and without --state they are not kept"
        message = f"stopped; {counted(status.waiting, 'alert')} {fate}"
        # A service that is told to stop has lost nothing, if its state keeps them.
        if not (state and was_stopped):
            raise FedidsError("; ".join(filter(None, [status.problems.get("delivery"), message])))
        print(f"fedids: {message}", file=sys.stderr)


def _model_and_logs(inputs: list[Path]) -> tuple[Path | None, list[Path]]:
    models = [path for path in inputs if _is_model(path)]
    if len(models) > 1:
        raise FedidsError(f"{models[0]} and {models[1]} are both models. Name one.")
    return next(iter(models), None), [path for path in inputs if path not in models]


def _is_model(path: Path) -> bool:
    """Recognise a safetensors file, which starts with its header's length in eight bytes and then a JSON
    object.
    """
    if not path.is_file():
        return path.suffix == ".safetensors"
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{" or path.suffix == ".safetensors"


def _report(summary: "Summary", state: Path | None) -> None:
    from fedids.flows import raise_if_damaged

    counts, status = summary.counts, summary.status
    read = counted(counts.rows - summary.skipped, "flow")
    if summary.lookups:
        read += f" and {counted(summary.lookups, 'DNS lookup')}"
    if summary.actions is not None:
        actions = f"{summary.actions:,} logins or web requests"
        read = f"{read} and {actions}" if counts.rows or summary.lookups else actions
    lines = [f"{counted(len(summary.incidents), 'incident')} in {read}."]
    if not counts.rows and summary.actions is None:
        lines.append("No connection log was found, and most behaviours need one, such as Zeek's conn.log.")
    if summary.skipped:
        lines.append(
            f"Skipped {counted(summary.skipped, 'flow')} that an earlier run with this state has read."
        )
    if summary.repeated:
        lines.append(f"Counted once {counted(summary.repeated, 'flow')} that two sensors saw.")
    if counts.rows > summary.skipped + summary.repeated and not summary.home_flows and not status.model:
        lines.append("No flow has a home address at either end. Name the site's networks with --home.")
    if summary.suppressed:
        lines.append(f"Suppressed {counted(summary.suppressed, 'flagged flow')}.")
    if counts.rejected:
        lines.append(f"Rejected {counted(counts.rejected, 'record')} ({counts.describe_rejected()}).")
    lines += [problem for kind, problem in status.problems.items() if kind != "delivery"]
    if status.model and not status.calibrated:
        lines.append("The model is not calibrated for this site. See: fedids calibrate --help")
    if state:
        lines += _respond(state)
    print("\n".join(map(printable, lines)), file=sys.stderr)
    failures = []
    if summary.undelivered:
        advice = f"wait in {state} for the next run" if state else "were not sent. Run again, or use --state"
        failures.append(f"{summary.undelivered}. {counted(status.waiting, 'alert')} {advice}.")
    try:
        raise_if_damaged(counts)
    except FedidsError as error:
        failures.append(str(error))
    if failures:
        raise FedidsError("\n".join(failures))


def _respond(state: Path) -> list[str]:
    from fedids.deployment.response import open_responder

    try:
        with open_responder(state) as responder:
            problem, proposed = responder.refresh(), responder.counts()["proposed"]
    except FedidsError as error:
        problem, proposed = str(error), 0
    lines = [f"{counted(proposed, 'proposed action')}. See: fedids response list {state}"] if proposed else []
    if problem:
        lines.append(f"Response: {problem}")
    return lines


def calibrate(
    model: ModelFile,
    paths: Paths,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="Where to write the calibrated model.")],
    incidents_per_day: Annotated[
        float, typer.Option(metavar="N", help="How many incidents your team can look at in a day.")
    ] = 10,
    home: Home = None,
    settings: SettingsFile = None,
    mapping: MappingFile = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
) -> None:
    """Fit a model's thresholds and normal ranges to a site's recent logs, which need no labels."""
    from fedids.detection import run
    from fedids.detection.model import calibration
    from fedids.detection.model.thresholds import Calibration
    from fedids.flows import ReadOptions
    from fedids.models.file import load_model, save_model

    check_output("--out", out, [*paths, settings])
    options = ReadOptions(timezone=timezone, day_first=day_first, mapping=mapping)
    calibrated = calibration.calibrate(
        load_model(model), paths, incidents_per_day, options, home or (), settings
    )
    save_model(calibrated, out)
    found = Calibration.of(calibrated)
    assert found is not None
    print(f"Calibrated on {counted(found.flows, 'flow')} over {24 * found.days:,.1f} hours. Wrote {out}")
    for family, count in found.incidents.items():
        print(f"  {family:<13} {counted(count, 'incident')} in these logs, {count / found.days:.1f} a day")
    if sum(found.incidents.values()) > max(1, incidents_per_day * found.days):
        print("That is over the budget, because strong evidence is reported whatever the budget.")
    met = run.detect(calibrated, paths, options=options, home=home or (), settings=settings).incidents
    if attacks := [incident for incident in met if incident.severity != "low"]:
        print(f"These logs seem to hold {counted(len(attacks), 'attack')}, which will still be reported:")
        for incident in attacks[:_MOST_ATTACKS_SHOWN]:
            print(printable(f"  {incident.severity:<9} {incident.title}: {counted(incident.count, 'flow')}"))
        print("  For all of them and their reasons, run fedids detect on these logs.")
    if found.days < 1:
        print("These logs cover less than a day. A week gives steadier thresholds.", file=sys.stderr)

"""`fedids detect` and `fedids calibrate`."""

import logging
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.outputs import check_output
from fedids.cli.reading import DayFirst, Paths, Timezone
from fedids.core.errors import FedidsError
from fedids.core.text import counted, printable

if TYPE_CHECKING:
    from fedids.detection.incidents import Incident
    from fedids.detection.run import Summary

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A model.safetensors file.")]

_TABLE_ROWS = 50
_COLOURS = {"low": "dim", "medium": "yellow", "high": "red", "critical": "bold red"}


def detect(
    model: ModelFile,
    paths: Paths,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep reading as the logs grow and rotate.")
    ] = False,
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
    ca_file: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The authority of the TLS receiver.")
    ] = None,
    client_cert: Annotated[
        Path | None, typer.Option(metavar="PEM", help="A certificate and key to show the TLS receiver.")
    ] = None,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
) -> None:
    """Turn logs into a few explained incidents, and send an alert for each."""
    from fedids.detection import run
    from fedids.flows import ReadOptions
    from fedids.intelligence.watchlist import Watchlist
    from fedids.outputs.sinks.sink import Destination

    if metrics and not follow:
        raise FedidsError("--metrics needs --follow")
    if to:  # alerts are only appended, so they may lie in a folder of logs
        check_output("--to", Path(to), [model, *(path for path in paths if not path.is_dir())])
    for_people = sys.stdout.isatty() and format is None and to is None
    destination = Destination(to or "-", ca_file, client_cert)
    options = ReadOptions(timezone=timezone, day_first=day_first)
    watchlist = Watchlist(state) if state else None
    if not follow:
        summary = run.detect(
            model,
            paths,
            state=state,
            to=None if for_people else destination,
            format=format or "ecs",
            watchlist=watchlist,
            options=options,
        )
        if sys.stdout.isatty() and (for_people or destination.to != "-"):
            show_incidents(summary.incidents)
        _report(summary, state)
        return

    logging.basicConfig(format="fedids: %(message)s")
    logging.getLogger("fedids").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From another thread, because the interrupted one may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    status = run.follow(
        model,
        paths,
        stop,
        state=state,
        to=destination,
        format=format or ("text" if for_people else "ecs"),
        watchlist=watchlist,
        options=options,
        metrics=metrics,
        silence=silence,
    )
    if status.waiting:
        fate = f"wait in {state}" if state else "were never delivered, and without --state they are not kept"
        print(f"fedids: stopped; {counted(status.waiting, 'alert')} {fate}", file=sys.stderr)


def show_incidents(incidents: list["Incident"]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not incidents:
        return
    columns = Column("severity", no_wrap=True), Column("flows", justify="right", no_wrap=True)
    table = Table(*columns, Column("first, last (UTC)", no_wrap=True), "incident", box=SIMPLE_HEAD, leading=1)
    for incident in incidents[:_TABLE_ROWS]:
        technique = f" ({incident.technique.id})" if incident.technique else ""
        story = Text(printable(incident.title + technique), "bold")
        for reason in (*incident.notes, *incident.drivers):
            story.append(f"\n{printable(str(reason))}", "not bold")
        story.append(f"\n{incident.id}", "dim not bold")
        times = "\n".join(f"{time:%Y-%m-%d %H:%M}" for time in (incident.first, incident.last))
        table.add_row(
            Text(incident.severity, _COLOURS[incident.severity]), f"{incident.count:,}", times, story
        )
    Console().print(table)
    if len(incidents) > _TABLE_ROWS:
        print(f"These are the {_TABLE_ROWS} most severe. --format text lists all.")


def _report(summary: "Summary", state: Path | None) -> None:
    tally, status = summary.tally, summary.status
    lines = [
        f"{counted(len(summary.incidents), 'incident')} in {counted(tally.rows - summary.skipped, 'flow')}."
    ]
    if summary.skipped:
        lines.append(
            f"Skipped {counted(summary.skipped, 'flow')} that an earlier run with this state has read."
        )
    if summary.suppressed:
        lines.append(f"Suppressed {counted(summary.suppressed, 'flagged flow')}.")
    if tally.rejected:
        lines.append(f"Rejected {counted(tally.rejected, 'record')} ({tally.describe_rejected()}).")
    lines += [problem for kind, problem in status.problems.items() if kind != "delivery"]
    if not status.calibrated:
        lines.append("The model is not calibrated for this site. See: fedids calibrate --help")
    print("\n".join(lines), file=sys.stderr)
    if summary.undelivered:
        advice = f"wait in {state} for the next run" if state else "were not sent. Run again, or use --state"
        raise FedidsError(f"{summary.undelivered}. {counted(status.waiting, 'alert')} {advice}.")


def calibrate(
    model: ModelFile,
    paths: Paths,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="Where to write the calibrated model.")],
    incidents_per_day: Annotated[
        float, typer.Option(metavar="N", help="How many your team can look at.")
    ] = 10,
    timezone: Timezone = "UTC",
    day_first: DayFirst = None,
) -> None:
    """Fit a model's thresholds and normal ranges to a site's recent logs, which need no labels."""
    from fedids.detection import calibration
    from fedids.flows import ReadOptions
    from fedids.models.file import load_model, save_model

    check_output("--out", out, paths)
    options = ReadOptions(timezone=timezone, day_first=day_first)
    calibrated = calibration.calibrate(load_model(model), paths, incidents_per_day, options)
    save_model(calibrated, out)
    found = calibration.Calibration.of(calibrated)
    assert found is not None
    print(f"Calibrated on {counted(found.flows, 'flow')} over {24 * found.days:,.1f} hours. Wrote {out}")
    for family, count in found.incidents.items():
        print(f"  {family:<13} {counted(count, 'incident')} in these logs, {count / found.days:.1f} a day")
    if found.days < 1:
        print("These logs cover less than a day. A week gives steadier thresholds.", file=sys.stderr)

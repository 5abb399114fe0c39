"""The command `fedids demo`, which shows detection and training on synthetic traffic."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.training.simulate import progress_bar, train_with_progress


def demo(
    out: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="A new folder. Default: demo-run, or the next free demo-run-N."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32, metavar="N", help="For the traffic and the model.")
    ] = 0,
) -> None:
    """See it all work in a minute, on synthetic traffic: a site alone, training, and a campaign."""
    from rich.console import Console

    from fedids.reports.terminal.demo_story import print_alone, print_gains, print_live
    from fedids.reports.terminal.summary import print_summary
    from fedids.simulation.demo import detect_alone, go_live, prepare, unused_folder, write_live_logs

    out, console = out or unused_folder(), Console(highlight=False)
    config = prepare(out, seed)
    logs = write_live_logs(out, seed)
    alone = detect_alone(logs)
    print_alone(alone, console)
    console.print(
        "Now five sites, each with synthetic Zeek logs that hold a different attack, train one detector. "
        "No flow leaves its site, and updates are masked, bounded and recorded on a ledger.\n"
    )
    run = train_with_progress(config, out, resume=True)
    print_summary(run.metrics, console)
    console.print()
    print_gains(run.metrics, console)
    with progress_bar() as progress:
        live = go_live(run, logs, alone, progress)
    print_live(live, run.metrics, console)
    print(f"\nReport: {out / 'report.html'}\nTo explore the incidents, the campaign and the ledger:\n")
    print(f"    {shlex.join([*_own_command(), 'console', str(out)])}")


def _own_command() -> list[str]:
    """Return the command that runs this fedids again. Under `make demo` it is not on the PATH."""
    program, on_path = sys.argv[0], shutil.which("fedids")
    if Path(program).name != "fedids":
        return [sys.executable, "-m", "fedids"]
    return ["fedids" if on_path and Path(on_path).samefile(program) else program]

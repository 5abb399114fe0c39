"""The command `fedids reproduce`, which runs a paper's experiments."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.training.simulate import progress_bar


def reproduce(
    paper: Annotated[
        str, typer.Argument(metavar="heterogeneous|ngn", help="Aiyyer et al., or Kum et al. (FL-DSF).")
    ],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the runs and the report.")],
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the data sets are. Default: the download cache.")
    ] = None,
    seed: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Repeat it for a mean over seeds. Default: 0.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer rows and rounds: a few minutes.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Finish the interrupted runs in --out.")] = False,
) -> None:
    """Run a paper's experiments by its recipe and by our defaults, beside the figures that it reports."""
    from rich.console import Console

    from fedids import api
    from fedids.reports.reproduction import print_reproduction

    try:
        with progress_bar() as progress:
            results = api.reproduce(paper, out, data_dir, seed or [0], quick, resume, progress)
    except KeyboardInterrupt:
        print("Interrupted. Go on with the same command and --resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    print_reproduction(results, Console())
    print(f"Report: {out / 'report.html'}", file=sys.stderr)

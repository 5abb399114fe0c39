"""The commands of `fedids ledger`, which audit, list and prune a ledger."""

import json
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Audit, read or prune a federation's ledger.", no_args_is_help=True)

Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, a coordinator's or keeper's folder, or a ledger.")
]


@app.command()
def verify(
    run: Run,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model to tie to its block. Default: the run's own.")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A checkpoint saved earlier, or another party's copy of the ledger."
        ),
    ] = None,
    federation: Annotated[
        str | None, typer.Option(metavar="ID", help="The federation that the ledger must belong to.")
    ] = None,
    parent: Annotated[
        Path | None, typer.Option(metavar="RUN", help="For a region or its site: the parent's ledger.")
    ] = None,
    save_checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the last checkpoint, for a later audit.")
    ] = None,
    complete: Annotated[
        bool, typer.Option("--complete", help="Fail if any contract cannot be rerun, as after pruning.")
    ] = False,
) -> None:
    """Check every signature and rerun every contract, offline. Names the first bad block."""
    from fedids.cli.deployment import provenance
    from fedids.ledger import audit
    from fedids.ledger.describe import describe_audit

    if (run / "site.toml").exists():
        provenance.of_site(run, parent, federation, others=(model, checkpoint, save_checkpoint))
        return
    passed = audit.verify(run, model=model, against=checkpoint, federation=federation, complete=complete)
    if save_checkpoint:
        audit.save_checkpoint(passed, save_checkpoint)
    print(describe_audit(passed))
    provenance.of_ledger(run, passed, parent)


@app.command()
def prune(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="A coordinator's, keeper's or organisation's folder, or a ledger."
        ),
    ],
    keep: Annotated[int, typer.Option(metavar="N", min=1, help="The latest trainings to keep whole.")] = 1,
) -> None:
    """Audit the ledger, then drop older trainings' sums and sketches. The party may be running."""
    from fedids.deployment.upkeep.contents import ledgers_in
    from fedids.ledger import pruning

    for ledger in ledgers_in(run):
        print(pruning.prune(ledger, keep))


@app.command()
def show(
    run: Run,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line, in full.")] = False,
) -> None:
    """List the blocks, without checking them."""
    from fedids.ledger.audit import ledger_in
    from fedids.ledger.describe import listing

    for block in listing(ledger_in(run)):
        print(json.dumps(block) if as_json else f"{block['number']:5}  {block['description']}")

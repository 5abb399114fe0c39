"""The commands under `fedids model`. Those that manage a site's models are defined with the deployment's."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.deployment.site_models import list_models, promote, rollback
from fedids.cli.detection.detect import ModelFile
from fedids.cli.outputs import check_output

app = typer.Typer(
    help="Look at, export, promote and roll back models.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def show(
    model: ModelFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print the facts as JSON.")] = False,
) -> None:
    """Describe a model file."""
    from fedids.models.file import load_model
    from fedids.reports.terminal.evaluation import describe_model, model_facts

    loaded = load_model(model)
    print(json.dumps(model_facts(loaded), indent=2) if as_json else describe_model(loaded))


@app.command()
def export(
    model: ModelFile,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: beside the model, as .onnx.")
    ] = None,
) -> None:
    """Write a model as ONNX, from encoded inputs to class probabilities."""
    from fedids.models.file import load_model
    from fedids.models.onnx_export import export_onnx

    loaded, out = load_model(model), out or model.with_suffix(".onnx")
    check_output("--out", out, [model])
    export_onnx(loaded, out)
    print(f"Wrote {out}")


app.command("list")(list_models)
app.command()(promote)
app.command()(rollback)

"""`fedids model export`."""

from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.detection.detect import ModelFile
from fedids.cli.outputs import check_output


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

"""The command `fedids settings`, and the `--settings` option of the commands that read its file."""

from pathlib import Path
from typing import Annotated

import typer

from fedids.core.errors import FedidsError

SettingsFile = Annotated[
    Path | None,
    typer.Option(
        "--settings", metavar="FILE", help="Thresholds, roles, tenants, lists and rules. See: fedids settings"
    ),
]


def settings(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A new file. Default: standard output.")
    ] = None,
) -> None:
    """Write the detector's default settings, with comments and examples, for detect --settings."""
    from fedids.detection.settings.template import template

    if file is None or str(file) == "-":
        print(template(), end="")
        return
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(template())
    except FileExistsError:
        raise FedidsError(f"{file} exists already. Name a new file.") from None
    print(f"Wrote {file}. Edit it, and then run: fedids detect PATH --settings {file}")

"""The arguments and the printing helpers that many commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedids.core.errors import FedidsError
from fedids.core.text import printable

Folder = Annotated[
    Path, typer.Argument(metavar="DIR", help="A site's folder, or the folder given to detect as --state.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(metavar="N", min=1, max=10**9, help="The most to show.")]


def state_of(folder: Path) -> Path:
    from fedids.detection.store.schema import FILE_NAME, STATE_FOLDER

    # The other imports take half a second.
    for state in (folder, folder / STATE_FOLDER):
        if (state / FILE_NAME).exists():
            return state
    from fedids.deployment.folders import require_role, role_of
    from fedids.intelligence.indicators import INDICATORS_FILE

    if role_of(folder):
        require_role(folder, "site")
        return folder / STATE_FOLDER
    for state in (folder, folder / STATE_FOLDER):
        if (state / INDICATORS_FILE).exists():
            return state
    raise FedidsError(f"{folder} is neither a site's folder nor one that was given to detect as --state")


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_json(value: object) -> None:
    from fedids.detection.incidents.incident import plain

    print(json.dumps(value, indent=2, default=plain))


def say(text: str) -> None:
    """Tell the user something on standard error, which leaves standard output for results."""
    typer.echo(printable(text), err=True)


def say_if_more(limit: int, total: int) -> None:
    if total > limit:
        say(f"These are {limit:,} of {total:,}. --limit shows more.")

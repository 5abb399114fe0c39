"""The commands `fedids data list` and `fedids data get`, for the public data sets."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="List and download the public data sets.", no_args_is_help=True)

DataDir = Annotated[
    Path | None,
    typer.Option("--data-dir", metavar="DIR", envvar="FEDIDS_DATA_DIR", help="Default: your cache folder."),
]


@app.command("list")
def list_(data_dir: DataDir = None) -> None:
    """Show the data sets, their terms, and which are here."""
    from fedids.datasets.catalogue import DATA_SETS, cache_folder, look_for

    for name, data_set in DATA_SETS.items():
        if found := look_for(name, data_dir):
            status = (
                "here" if found.complete else f"files here: {len(found.paths)}, perhaps not the whole set"
            )
        else:
            status = "not downloaded" if data_set.files else "to be downloaded by hand"
        print(f"{name} ({status})\n  {data_set.summary}\n{_credit(name)}\n")
    print(f"Folder: {data_dir or cache_folder()}")


@app.command()
def get(
    name: Annotated[str, typer.Argument(help="A name from 'fedids data list'.")],
    data_dir: DataDir = None,
    mirror: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="FEDIDS_DATA_MIRROR", help="Fetch URL/FILE in place of the usual address."
        ),
    ] = None,
) -> None:
    """Download a data set, check its hashes, and print its files' paths."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from fedids.datasets.catalogue import data_set_named, download

    data_set = data_set_named(name)
    print(f"{data_set.summary}\n{_credit(data_set.name)}", file=sys.stderr)
    with Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)) as bars:

        def show(file: str, done: int, size: int | None) -> None:
            task = next((task.id for task in bars.tasks if task.description == file), None)
            bars.update(bars.add_task(file) if task is None else task, completed=done, total=size or done)

        paths = download(data_set, data_dir, mirror, show)
    print(*paths, sep="\n")


def _credit(name: str) -> str:
    from fedids.datasets.catalogue import DATA_SETS

    data_set = DATA_SETS[name]
    return f"  Terms: {data_set.terms}. Confirm them at {data_set.page}\n  Cite: {data_set.citation}"

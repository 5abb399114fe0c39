"""The `fedids assets` commands, which tell the detector whose machine each address is."""

from pathlib import Path
from typing import Annotated

import typer

from fedids.cli.state import AsJson, Folder, print_json, print_table, say, state_of
from fedids.core.text import counted

app = typer.Typer(help="Tell the detector whose machine each address is.", no_args_is_help=True)


@app.command()
def load(
    folder: Folder,
    file: Annotated[
        Path,
        typer.Argument(metavar="CSV", help="A table with the columns address, name, owner and importance."),
    ],
) -> None:
    """Replace the list of assets. It applies at once, to stored incidents too. A missing DIR is made."""
    from fedids.detection.incidents.asset_file import read_assets
    from fedids.detection.store.database import Store

    entries, unused = read_assets(file)
    state = state_of(folder) if folder.exists() and any(folder.iterdir()) else folder
    with Store(state, create=True) as store, store.transaction():
        store.assets.replace(entries)
    print(f"Loaded {counted(len(entries), 'asset')}.")
    if unused:
        say(f"These columns were not used: {', '.join(unused)}.")


@app.command()
def clear(folder: Folder) -> None:
    """Empty the list of assets."""
    from fedids.detection.store.database import Store

    with Store(state_of(folder)) as store, store.transaction():
        store.assets.replace([])


@app.command("list")
def list_assets(folder: Folder, as_json: AsJson = False) -> None:
    """Show the list of assets."""
    from fedids.detection.store.database import Store

    with Store(state_of(folder)) as store:
        rows = [
            {"address": text, **vars(asset), "tenant": tenant}
            for text, tenant, asset in store.assets.entries()
        ]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [[cell or "-" for cell in row.values()] for row in rows])
    else:
        say("There are no assets. `fedids assets load` reads them from a CSV file.")

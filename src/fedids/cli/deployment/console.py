"""The command `fedids console`, which serves the web console."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedids.core.errors import import_extra


def console(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="A run, a site, a keeper, a coordinator, or a detector's --state."
        ),
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65_535, metavar="N", help="On 127.0.0.1. 0 takes a free one.")
    ] = 0,
    url: Annotated[
        str | None,
        typer.Option(metavar="https://NAME", help="Where people open it, when a TLS proxy is in front."),
    ] = None,
) -> None:
    """Open the web console: hosts, incidents, response, models and the federation. Prints its address."""
    for module in ("fastapi", "python_multipart", "uvicorn"):
        import_extra(module, "console")
    from fedids.console.app import serve

    def announce(address: str) -> None:
        how = "keep it to yourself" if "token=" in address else "sign in"
        typer.echo(f"Open this address in a browser, and {how}. Ctrl-C stops the console.", err=True)
        typer.echo(address)

    with suppress(KeyboardInterrupt):
        serve(folder, port, url, announce)

"""`fedids response`."""

import typer

app = typer.Typer(
    help="List, approve and undo blocks of addresses.", no_args_is_help=True, rich_markup_mode=None
)
